"""Sort and match keys for names that users type."""

import re
import unicodedata
from functools import lru_cache


# A page sorts the same station ids many times.
@lru_cache(maxsize=10_000)
def get_natural_sort_key(text: str) -> str:
    """Return a key that sorts paddy-2 before paddy-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(64), text)


def get_match_key(name: str) -> str:
    """Return a key that is equal for names that differ only in case, character width or spaces."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())
