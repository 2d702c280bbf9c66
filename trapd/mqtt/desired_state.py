"""The desired state that the office signs for one station, and its Ed25519 signature."""

from base64 import b64decode, b64encode
from typing import Annotated, Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field, JsonValue, ValidationError, model_validator

from trapd.config.fleet import decode_public_key, encode_public_key
from trapd.errors import TrapdError, format_validation_error
from trapd.mqtt.payload import Payload
from trapd.mqtt.samples import Identifier
from trapd.mqtt.validation import MAX_MESSAGE_BYTES

MAX_BUNDLE_FILE_COUNT = 100
MAX_MODEL_ID_LENGTH = 200
# The largest integer that every JSON parser reads exactly.
MAX_SEQUENCE = 2**53 - 1
# Keeps a signature that the key made for another purpose from being valid here.
_STATE_CONTEXT = b"trapd/desired/1\n"
_RECEIPT_CONTEXT = b"trapd/receipt/1\n"

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ModelId = Annotated[str, Field(min_length=1, max_length=MAX_MODEL_ID_LENGTH)]
# With no path separator or leading dot, and at most 255 bytes in UTF-8 with a temporary suffix.
BundleFileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=60)]
RejectionCode = Literal["malformed", "bad_signature", "wrong_station", "wrong_nonce", "old_sequence"]


def build_fleet_topic(station_id: str, kind: Literal["desired", "fetch", "chunk"]) -> str:
    """Return a topic outside `trapd/`, whose subscribers expect only JSON about counts."""
    return f"trapd-fleet/{station_id}/{kind}"


class RejectedStateError(TrapdError):
    """A message is not the office's current desired state for this station."""

    def __init__(self, code: RejectionCode, text: str) -> None:
        super().__init__(text)
        self.code: RejectionCode = code


class BundleFile(Payload):
    size_bytes: Annotated[int, Field(alias="size")] = Field(ge=0)
    sha256: Digest


class ModelTarget(Payload):
    """The model that a station should run."""

    deployment_id: Annotated[Identifier, Field(alias="deployment")] = Field(
        description="A station acts on each id once. A new id makes it try a rejected model again."
    )
    id: ModelId = Field(description="The bundle's id.")
    files: dict[BundleFileName, BundleFile] = Field(
        default={}, max_length=MAX_BUNDLE_FILE_COUNT, description="Each file of the bundle, by name."
    )
    is_rollback: Annotated[bool, Field(alias="rollback")] = Field(
        default=False, description="True activates a model that the station has, without a comparison."
    )

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files.values())

    @model_validator(mode="after")
    def _require_files(self) -> "ModelTarget":
        if not self.files and not self.is_rollback:
            raise ValueError("files may be empty only in a rollback")
        return self


class DesiredState(Payload):
    """All that the office asks of one station. It replaces the previous state whole."""

    station: str = Field(description="The station's id.")
    nonce: Identifier = Field(description="As in the station's latest `deployment` message.")
    sequence: int = Field(ge=1, le=MAX_SEQUENCE, description="Higher than in any earlier state.")
    settings: dict[str, JsonValue] = Field(
        default={}, description="By config key. For a key that is absent, the config file applies."
    )
    model: ModelTarget | None = Field(default=None, description="Null keeps the active model.")
    receipt: str = Field(default="", description="Opaque. The station repeats it in its reports.")

    @property
    def topic(self) -> str:
        return build_fleet_topic(self.station, "desired")


class Receipt(Payload):
    """Proves to a restored office that it has signed these settings, since a report is not signed."""

    station: str
    sequence: int
    settings: dict[str, JsonValue]


class _SignedState(Payload):
    # The JSON text, so that the signed bytes need no canonical form.
    state: str
    signature: str


def format_public_key(private_key: Ed25519PrivateKey) -> str:
    """Return the value for the stations' `[fleet] public_key`."""
    return encode_public_key(private_key.public_key().public_bytes_raw())


def sign_state(state: DesiredState, private_key: Ed25519PrivateKey) -> bytes:
    """Return the payload for `state.topic`. Raise TrapdError if stations would reject its size."""
    payload = _sign_payload(state, _STATE_CONTEXT, private_key).encode()
    _check_size(payload)
    return payload


def sign_receipt(receipt: Receipt, private_key: Ed25519PrivateKey) -> str:
    return _sign_payload(receipt, _RECEIPT_CONTEXT, private_key)


def verify_receipt(text: str, public_key: str) -> Receipt | None:
    """Return the receipt in `text`, or None unless the owner of `public_key` has signed it."""
    try:
        return Receipt.from_json(_verify_payload(text.encode(), _RECEIPT_CONTEXT, public_key))
    except (RejectedStateError, ValueError):
        return None


def verify_state(payload: bytes, public_key: str, station_id: str, nonce: str) -> DesiredState:
    """Return the state in `payload`, or raise RejectedStateError. The caller checks its sequence."""
    _check_size(payload)
    try:
        state = DesiredState.from_json(_verify_payload(payload, _STATE_CONTEXT, public_key))
    except ValidationError as error:
        raise RejectedStateError(
            "malformed", f"The desired state is invalid ({format_validation_error(error)[:200]})."
        ) from None
    if state.station != station_id:
        raise RejectedStateError("wrong_station", f"The desired state is for station {state.station[:64]!r}.")
    if state.nonce != nonce:
        raise RejectedStateError(
            "wrong_nonce", "The desired state was signed before this station was restored or set up again."
        )
    return state


def _sign_payload(payload: Payload, context: bytes, private_key: Ed25519PrivateKey) -> str:
    text = payload.to_json()
    signature = private_key.sign(context + text.encode())
    return _SignedState(state=text, signature=b64encode(signature).decode()).to_json()


def _verify_payload(payload: bytes, context: bytes, public_key: str) -> str:
    """Return the signed text, or raise RejectedStateError."""
    try:
        signed = _SignedState.from_json(payload)
        signature = b64decode(signed.signature, validate=True)
    except ValueError:
        raise RejectedStateError("malformed", "The desired state is malformed, or is not signed.") from None
    try:
        key = Ed25519PublicKey.from_public_bytes(decode_public_key(public_key))
        key.verify(signature, context + signed.state.encode())
    except InvalidSignature:
        raise RejectedStateError(
            "bad_signature", "The desired state was altered, or was not signed with [fleet] public_key."
        ) from None
    return signed.state


def _check_size(payload: bytes) -> None:
    if len(payload) > MAX_MESSAGE_BYTES:
        raise RejectedStateError(
            "malformed", f"The desired state has {len(payload):,} bytes, of at most {MAX_MESSAGE_BYTES:,}."
        )
