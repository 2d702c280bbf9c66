"""The people who use a web UI."""

import unicodedata
from typing import Literal, NamedTuple

Role = Literal["viewer", "reviewer"]


class User(NamedTuple):
    name: str
    role: Role

    @property
    def can_review(self) -> bool:
        return self.role == "reviewer"


# Whoever uses a site that has no personal logins.
ANONYMOUS_REVIEWER = User("", "reviewer")


def normalize_user_name(name: str) -> str:
    """Return `name` without surrounding whitespace, and with full-width letters and digits as ASCII."""
    return unicodedata.normalize("NFKC", name).strip()
