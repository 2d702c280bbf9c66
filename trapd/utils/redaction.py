"""Removes passwords and tokens from a TOML file or a log, and keeps the rest of the text as it was."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

import tomlkit

PLACEHOLDER = "REDACTED"
# A shorter secret is not searched for in comments, where it would match ordinary words.
_MIN_SEARCHED_LENGTH = 4
_SECRET_NAME = r"(?:pas|pass|passwd|password|passphrase|pwd|pw|token|secret|key|auth|sig|signature|密码|口令)"
_TOML_TOKEN = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}' r"|'''.*?'{3,5}" r'|"(?:\\.|[^"\\])*"' r"|'[^']*'|#[^\r\n]*", re.DOTALL
)
# The group `secret` is replaced.
_VALUE_PATTERNS = (
    # A URL's password, which may contain unescaped delimiters. `host:port/` is no user name and password.
    re.compile(r"://[^:/?#\[]*:(?!\d+[/?#])(?P<secret>[^/?#]*(?=@)|.*(?=@))"),
    # A token in the user name's position.
    re.compile(r"://(?P<secret>[^:/?#]+)@(?![^/?#]*@)"),
    # A parameter in a URL's query or path. Some cameras separate them with underscores.
    re.compile(rf"(?i){_SECRET_NAME}=(?P<secret>.+?)(?=[&;]\w+=|_channel=|$)"),
)
_COMMENT_PATTERN = re.compile(rf"(?i){_SECRET_NAME}\s*[=:：]\s*(?P<secret>\S.*)")

# An error message may truncate a secret. A prefix of this length is replaced, with the rest of its word.
_PREFIX_LENGTH = 8
# Secrets in free text that have a recognizable form. The group `secret` is replaced.
_TEXT_PATTERNS = (
    re.compile(r"(?s)(?P<secret>-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.*?(?:-----END[A-Z ]{0,32}-----|$))"),
    # A URL's credentials; then all that follows its host, since a token may be anywhere in the path.
    re.compile(r"://(?P<secret>\S{1,500})@"),
    re.compile(r"://[^\s/?#]{1,500}[/?#](?P<secret>[^\s'\"]*[^\s'\".,:)])"),
    re.compile(r"\b(?:Bearer|Basic) +(?P<secret>[\w.~+/=-]{8,})"),
    re.compile(rf"""(?i){_SECRET_NAME}["']? ?[=:：] ?(?P<secret>"[^"]{{1,500}}"|'[^']{{1,500}}'|\S+)"""),
)


class TextRedactor:
    """Replaces known secrets, in the encodings that messages give them, and whatever looks like a secret."""

    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {form for secret in secrets if secret for form in _list_encodings(secret)}
        patterns = [_build_secret_pattern(form) for form in sorted(forms, key=len, reverse=True)]
        # Paths have their prefixes in common.
        long_forms = [form for form in forms if len(form) > _PREFIX_LENGTH and not form.startswith("/")]
        patterns += [rf"{re.escape(form[:_PREFIX_LENGTH])}\S*" for form in long_forms]
        # The placeholder keeps the pattern from being empty.
        self._known_pattern = re.compile("|".join([*patterns, PLACEHOLDER]))

    def redact_text(self, text: str) -> str:
        text = self._known_pattern.sub(PLACEHOLDER, text)
        for pattern in _TEXT_PATTERNS:
            text = pattern.sub(_replace_secret, text)
        return text


def redact_toml(text: str) -> str:
    """Return `text` with `PLACEHOLDER` for each secret in a URL, in values and comments alike."""
    tokens = _TOML_TOKEN.findall(text)
    values = [_parse_string(token) for token in tokens if not token.startswith("#")]
    found = {secret for value in values for secret in find_url_secrets(value)}
    secrets = sorted(found | set(map(unquote, found)), key=len, reverse=True)
    return _TOML_TOKEN.sub(lambda match: _redact_token(match[0], secrets), text)


def list_redacted_keys(text: str) -> list[str]:
    """Return `[table] key` for each value in the TOML `text` that contains `PLACEHOLDER`."""
    return [
        f"[{table_name}] {key}"
        for table_name, table in tomlkit.parse(text).unwrap().items()
        if isinstance(table, Mapping)
        for key, value in table.items()
        if PLACEHOLDER in str(value)
    ]


def _list_encodings(secret: str) -> set[str]:
    encodings = {
        secret,
        unquote(secret),
        quote(secret, safe="", errors="replace"),
        quote_plus(secret, errors="replace"),
        repr(secret)[1:-1],
        json.dumps(secret)[1:-1],
        " ".join(secret.split()),
    }
    return encodings - {""}


def _build_secret_pattern(secret: str) -> str:
    """A short secret matches only as a whole word."""
    escaped = re.escape(secret)
    return escaped if len(secret) >= _MIN_SEARCHED_LENGTH else rf"(?<![A-Za-z0-9]){escaped}(?![A-Za-z0-9])"


def _redact_token(token: str, secrets: list[str]) -> str:
    if token.startswith("#"):
        for secret in secrets:
            if len(secret) >= _MIN_SEARCHED_LENGTH:
                token = token.replace(secret, PLACEHOLDER)
        return _COMMENT_PATTERN.sub(_replace_secret, _redact_value(token))
    value = _parse_string(token)
    redacted = _redact_value(value)
    return token if redacted == value else tomlkit.string(redacted).as_string()


def _parse_string(token: str) -> str:
    return str(tomlkit.value(token).unwrap())


def find_url_secrets(value: str) -> Iterator[str]:
    """Yield the password, and the parameters with a secret's name, of the URL `value`."""
    for pattern in _VALUE_PATTERNS:
        for match in pattern.finditer(value):
            yield match["secret"]


def _redact_value(value: str) -> str:
    if "://" in value:
        for pattern in _VALUE_PATTERNS:
            value = pattern.sub(_replace_secret, value)
    return value


def _replace_secret(match: re.Match[str]) -> str:
    if not match["secret"]:
        return match[0]
    prefix = match.string[match.start() : match.start("secret")]
    return prefix + PLACEHOLDER + match.string[match.end("secret") : match.end()]
