"""Splits a camera's URL from its credentials. Error messages never quote the URL, which may hold a password.

People paste passwords as they are, so `urlsplit` would end the host at a password's first `/`, `?` or `#`.
"""

import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
# A fragment is never sent, so a "#" that precedes an "@" is part of a password.
_HOST_AND_PORT = re.compile(r"(?P<host>[\w.-]+|\[[\w:.%]+\])(:\d{0,5})?(?=[/?]|#[^@]*$|$)")
# Unlike a single word, these cannot be mistaken for a username or for part of a password.
_QUALIFIED_HOST = re.compile(r"localhost|\[.+|.+\..+")
ENCODING_HINT = "percent-encode @ as %40, / as %2F, ? as %3F, # as %23 and % as %25"


@dataclass(frozen=True)
class CameraUrl:
    # In lower case. Empty if the source is a path.
    scheme: str
    host: str = ""
    # All that follows the credentials: host, port, path and query.
    location: str = field(default="", repr=False)
    username: str = ""
    password: str = field(default="", repr=False)

    def format_without_credentials(self) -> str:
        return f"{self.scheme}://{self.location}"

    def format_with_credentials(self) -> str:
        if not self.username:
            return self.format_without_credentials()
        credentials = f"{quote(self.username, safe='')}:{quote(self.password, safe='')}"
        return f"{self.scheme}://{credentials}@{self.location}"


def parse_camera_url(source: str) -> CameraUrl:
    """Parse `source`, whose password may be percent-encoded or not. Raise ValueError if that is ambiguous."""
    scheme_match = _SCHEME.match(source)
    if not scheme_match:
        return CameraUrl(scheme="")
    scheme = scheme_match[1].lower()
    remainder = source[scheme_match.end() :].strip()
    host_matches = _find_hosts(remainder)
    if not host_matches:
        raise ValueError(
            "source is not a valid URL; write it as http://user:password@host:port/path, "
            "with no full-width punctuation"
        )
    host_match = host_matches[0]
    if len(host_matches) > 1 and not _QUALIFIED_HOST.fullmatch(host_match["host"]):
        raise ValueError(f"source has more than one possible host; in its password, {ENCODING_HINT}")
    username, _, password = remainder[: host_match.start()].removesuffix("@").partition(":")
    location = remainder[host_match.start() :]
    return CameraUrl(scheme, host_match["host"].strip("[]"), location, unquote(username), unquote(password))


def _find_hosts(remainder: str) -> list[re.Match[str]]:
    """Return each place in the text after `://` at which the host could begin."""
    starts = [0, *(match.end() for match in re.finditer("@", remainder))]
    # Only a password, not a username, may contain a delimiter.
    matches = (
        _HOST_AND_PORT.match(remainder, start)
        for start in starts
        if not re.search("[/?#]", remainder[:start].partition(":")[0])
    )
    return [match for match in matches if match]
