"""`trapd user`"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from trapd.cli.options import DEFAULT_OFFICE_CONFIG_PATH, OfficeConfigOption
from trapd.cli.tables import create_table, print_table
from trapd.config.loader import load_office_config
from trapd.core.users import Role, User, normalize_user_name
from trapd.errors import TrapdError
from trapd.office.db import OfficeDatabase, initialize_database, open_database
from trapd.office.logins import hash_password
from trapd.utils.filesystem import LockHeldError, lock_state_directory

MAX_NAME_LENGTH = 64
_ROLE_HELP = "A viewer reads every page. A reviewer can also review, audit and enter manual counts."
_NameArgument = Annotated[str, typer.Argument(help="The name that the person logs in with, in any script.")]


def add_user(
    name: _NameArgument,
    role: Annotated[Role, typer.Option(help=_ROLE_HELP)] = "viewer",
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
) -> None:
    name = normalize_user_name(name)
    if not name.isprintable() or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise TrapdError(f"The name {name!r} must have 1 to {MAX_NAME_LENGTH} printable characters.")
    with _open_office_database(config_path) as database:
        if database.users.get_user(name):
            raise TrapdError(f"{name} already has a login. Change it with `trapd user set`.")
        password_hash = hash_password(_read_new_password(name))
        with database.transaction():
            database.users.save_user(User(name, role), password_hash)
    print(f"Added {name} as a {role}.")


def change_user(
    name: _NameArgument,
    role: Annotated[Role | None, typer.Option(help=_ROLE_HELP)] = None,
    has_new_password: Annotated[
        bool, typer.Option("--password", help="Ask for a new password, which ends the person's sessions.")
    ] = False,
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
) -> None:
    if role is None and not has_new_password:
        raise TrapdError("Nothing to change. Give --role, --password or both.")
    with _open_office_database(config_path) as database:
        user = _require_user(database, name)
        password_hash = hash_password(_read_new_password(user.name)) if has_new_password else None
        with database.transaction():
            database.users.update_user(user.name, role, password_hash)
    print(f"Changed {user.name}, who is a {role or user.role}.")


def remove_user(name: _NameArgument, config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH) -> None:
    with _open_office_database(config_path) as database, database.transaction():
        user = _require_user(database, name)
        database.users.delete_user(user.name)
        has_other_users = bool(database.users.list_users())
    print(f"Removed {user.name}.")
    if not has_other_users:
        print("No login is left. A dashboard on loopback now needs none, and any other admits nobody.")


def list_users(config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH) -> None:
    with _open_office_database(config_path) as database:
        users = database.users.list_users()
    if not users:
        print("There are no logins. Create one with `trapd user add NAME`.")
        return
    table = create_table(["Name", "Role"])
    for user in users:
        table.add_row(*user)
    print_table(table)


@contextmanager
def _open_office_database(config_path: Path) -> Iterator[OfficeDatabase]:
    state_dir = load_office_config(config_path).office.state_dir
    # A running office holds the lock, and has already created the database.
    with suppress(LockHeldError), lock_state_directory(state_dir, "office"):
        initialize_database(state_dir)
    with open_database(state_dir) as database:
        yield database


def _require_user(database: OfficeDatabase, name: str) -> User:
    user = database.users.get_user(normalize_user_name(name))
    if user is None:
        raise TrapdError(f"There is no login named {name!r}. `trapd user list` shows them all.")
    return user


def _read_new_password(name: str) -> str:
    """Ask twice on a terminal, and otherwise read one line from standard input."""
    if not sys.stdin.isatty():
        return sys.stdin.readline()
    return str(typer.prompt(f"Password for {name}", hide_input=True, confirmation_prompt=True))
