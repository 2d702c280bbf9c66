"""The `[fleet]` table, and the allow-list of settings that the office may change."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, Field

from trapd.config.common import ConfigSection

PUBLIC_KEY_PREFIX = "ed25519:"
PUBLIC_KEY_BYTES = 32
# The allow-list: the table of each key that the office may set. No key has another name in its table.
TABLES_BY_SETTING: Mapping[str, str] = {
    "thresholds": "alerts",
    "surge_factor": "alerts",
    "surge_least": "alerts",
    "windows": "schedule",
    "season": "schedule",
    "interval_s": "sweep",
}


def encode_public_key(raw_key: bytes) -> str:
    return PUBLIC_KEY_PREFIX + b64encode(raw_key).decode()


def decode_public_key(text: str) -> bytes:
    """Return the raw Ed25519 key, or raise ValueError."""
    with suppress(ValueError):
        raw_key = b64decode(text.removeprefix(PUBLIC_KEY_PREFIX), validate=True)
        if text.startswith(PUBLIC_KEY_PREFIX) and len(raw_key) == PUBLIC_KEY_BYTES:
            return raw_key
    # The value is omitted, because it may be the private key.
    raise ValueError(f'expected the office\'s public key: "{PUBLIC_KEY_PREFIX}" and 44 characters of Base64')


def _normalize_public_key(text: str) -> str:
    compact_text = "".join(text.split())
    return encode_public_key(decode_public_key(compact_text)) if compact_text else ""


class FleetConfig(ConfigSection):
    """Management by the office: the model, the alert thresholds and the schedule."""

    public_key: Annotated[str, AfterValidator(_normalize_public_key)] = Field(
        default="",
        description="The office's public key. Settings signed with it override this file's; `trapd doctor` "
        "lists them. Empty accepts no settings and no model.",
    )
