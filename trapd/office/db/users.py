"""The dashboard's logins."""

import sqlite3

from trapd.core.users import Role, User


class UserRepository:
    """Names are compared without regard to ASCII case."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def list_users(self) -> list[User]:
        return [User(*row) for row in self._connection.execute("SELECT name, role FROM users ORDER BY name")]

    def get_user(self, name: str) -> User | None:
        row = self._connection.execute("SELECT name, role FROM users WHERE name = ?", (name,)).fetchone()
        return User(*row) if row else None

    def get_user_by_password_hash(self, password_hash: str) -> User | None:
        query = "SELECT name, role FROM users WHERE password_hash = ?"
        row = self._connection.execute(query, (password_hash,)).fetchone()
        return User(*row) if row else None

    def get_password_hash(self, name: str) -> str | None:
        row = self._connection.execute("SELECT password_hash FROM users WHERE name = ?", (name,)).fetchone()
        return str(row[0]) if row else None

    def save_user(self, user: User, password_hash: str) -> None:
        query = "INSERT INTO users (name, role, password_hash) VALUES (?, ?, ?)"
        self._connection.execute(query, (*user, password_hash))

    def update_user(self, name: str, role: Role | None, password_hash: str | None) -> None:
        """Change the values that are not None."""
        query = """
            UPDATE users SET role = coalesce(?, role), password_hash = coalesce(?, password_hash)
            WHERE name = ?
        """
        self._connection.execute(query, (role, password_hash, name))

    def delete_user(self, name: str) -> None:
        self._connection.execute("DELETE FROM users WHERE name = ?", (name,))
