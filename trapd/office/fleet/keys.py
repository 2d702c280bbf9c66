"""The office's Ed25519 key, which signs the stations' desired states."""

from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from trapd.errors import TrapdError
from trapd.mqtt.desired_state import format_public_key
from trapd.office.db import DATABASE_FILE, open_database
from trapd.utils.filesystem import replace_atomically

# In the state directory.
KEY_FILE = "fleet.key"
KEY_FILE_MODE = 0o600


def create_key(state_dir: Path) -> Ed25519PrivateKey:
    """Generate and store a key. The caller checks that there is none."""
    key = Ed25519PrivateKey.generate()
    content = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with replace_atomically(state_dir / KEY_FILE) as temp_path:
        temp_path.touch(KEY_FILE_MODE)
        temp_path.write_bytes(content)
    return key


def load_key(state_dir: Path) -> Ed25519PrivateKey | None:
    """Return None if there is no key file. Raise TrapdError if it is unusable."""
    path = state_dir / KEY_FILE
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise TrapdError(f"Cannot read {path}: {error.strerror}. Check its owner.") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise TrapdError(f"{path} is not an unencrypted Ed25519 key in PEM format. Replace it with its copy.")
    return key


def load_public_key(state_dir: Path) -> str | None:
    """Return the value that stations pin, or None if the office has no key."""
    key = load_key(state_dir)
    return format_public_key(key) if key else None


def require_public_key(state_dir: Path) -> str:
    public_key = load_public_key(state_dir)
    if public_key is None:
        raise TrapdError(
            f"{state_dir / KEY_FILE} does not exist. Create it with `trapd fleet key`, or restore its copy."
        )
    return public_key


def is_key_lost(state_dir: Path) -> bool:
    """Return whether stations pin a key, and the office has none."""
    if (state_dir / KEY_FILE).exists() or not (state_dir / DATABASE_FILE).exists():
        return False
    with open_database(state_dir) as database:
        return database.fleet.has_pinned_key()
