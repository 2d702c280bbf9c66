"""Personal logins for the dashboard."""

from collections.abc import Callable

from werkzeug.security import check_password_hash, generate_password_hash

from trapd.config.common import MIN_WEB_PASSWORD_LENGTH, is_loopback
from trapd.config.office import DashboardConfig
from trapd.core.users import User
from trapd.errors import TrapdError
from trapd.office.db import OfficeDatabase


def hash_password(password: str) -> str:
    """Return the salted scrypt hash of `password` without its surrounding whitespace."""
    password = password.strip()
    if len(password) < MIN_WEB_PASSWORD_LENGTH:
        raise TrapdError(
            f"The password has {len(password)} characters. Use at least {MIN_WEB_PASSWORD_LENGTH}."
        )
    return generate_password_hash(password)


class UserAuthenticator:
    """Looks up the user for each request, so that a change to a login applies at once.

    A session's credential is the password's salted hash, so a new password ends the user's sessions.
    """

    has_user_names = True

    def __init__(self, config: DashboardConfig, get_database: Callable[[], OfficeDatabase]) -> None:
        self._is_exposed = config.tls_proxy or not is_loopback(config.host)
        self._get_database = get_database

    def is_login_required(self) -> bool:
        return self._is_exposed or bool(self._get_database().users.list_users())

    def verify_password(self, name: str, password: str) -> str | None:
        password_hash = self._get_database().users.get_password_hash(name)
        if password_hash is None:
            # Takes as long as a check, so that the response time does not reveal which names exist.
            generate_password_hash(password)
            return None
        return password_hash if check_password_hash(password_hash, password) else None

    def find_user(self, credential: str) -> User | None:
        return self._get_database().users.get_user_by_password_hash(credential)
