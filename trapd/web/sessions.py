"""Login sessions. They are kept on the server, so that logging out revokes every copy of a cookie."""

import secrets
import time
from collections.abc import Callable
from threading import Lock
from typing import NamedTuple

SESSION_LIFETIME_S = 31 * 86_400
MAX_SESSIONS = 1000


class _Session(NamedTuple):
    credential: str
    deadline_s: float


class SessionStore:
    """The tokens of open sessions. They are in memory, so a restart ends every session."""

    def __init__(self, get_monotonic_s: Callable[[], float] = time.monotonic) -> None:
        self._get_monotonic_s = get_monotonic_s
        # Oldest first.
        self._sessions_by_token: dict[str, _Session] = {}
        self._lock = Lock()

    def create_session(self, credential: str) -> str:
        """Return a new session's token. At `MAX_SESSIONS`, the oldest session is revoked."""
        token = secrets.token_urlsafe()
        with self._lock:
            if len(self._sessions_by_token) >= MAX_SESSIONS:
                del self._sessions_by_token[next(iter(self._sessions_by_token))]
            self._sessions_by_token[token] = _Session(
                credential, self._get_monotonic_s() + SESSION_LIFETIME_S
            )
        return token

    def revoke_session(self, token: str) -> None:
        with self._lock:
            self._sessions_by_token.pop(token, None)

    def get_credential(self, token: str) -> str | None:
        """Return the credential that opened the session, or None if there is no such session."""
        with self._lock:
            session = self._sessions_by_token.get(token)
        return session.credential if session and self._get_monotonic_s() < session.deadline_s else None
