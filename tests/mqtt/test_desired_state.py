import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from support.scripted_office import FOREIGN_KEY, OFFICE_KEY, PUBLIC_KEY
from trapd.mqtt.broker_limits import BrokerLimits
from trapd.mqtt.chunks import ChunkRequest, describe_files, parse_chunk, parse_chunk_request, read_chunk
from trapd.mqtt.desired_state import DesiredState, ModelTarget, RejectedStateError, sign_state, verify_state
from trapd.mqtt.validation import MAX_MESSAGE_BYTES, InvalidMessageError

FILES = describe_files({"manifest.json": b"{}"})
STATE = DesiredState(
    station="东湖-1",
    nonce="nonce",
    sequence=7,
    settings={"thresholds": {"褐飞虱": 5}},
    model=ModelTarget(deployment_id="first", id="model", files=FILES),
)
PAYLOAD = sign_state(STATE, OFFICE_KEY)


def get_rejection_code(payload, station_id=STATE.station, nonce=STATE.nonce):
    """Return None if `payload` is accepted, in which case it must hold the state that was signed."""
    try:
        state = verify_state(payload, PUBLIC_KEY, station_id, nonce)
    except RejectedStateError as error:
        return error.code
    assert state == STATE
    return None


def test_state_is_accepted_only_for_its_key_station_and_nonce():
    assert get_rejection_code(PAYLOAD) is None
    assert get_rejection_code(sign_state(STATE, FOREIGN_KEY)) == "bad_signature"
    assert get_rejection_code(PAYLOAD, station_id="东湖-2") == "wrong_station"
    assert get_rejection_code(PAYLOAD, nonce="other") == "wrong_nonce"


@pytest.mark.parametrize(
    "payload",
    [STATE.to_json().encode(), b"\xff", b"[" * 50_000, PAYLOAD + b" " * MAX_MESSAGE_BYTES],
    ids=["unsigned", "binary", "nested", "oversized"],
)
def test_malformed_state_is_rejected(payload):
    assert get_rejection_code(payload) == "malformed"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, len(PAYLOAD)), st.integers(0, 4), st.binary(max_size=4))
def test_mutated_payload_never_yields_another_state(index, length, replacement):
    payload = PAYLOAD[:index] + replacement + PAYLOAD[index + length :]
    assert get_rejection_code(payload) in (None, "malformed", "bad_signature")


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(list(STATE.to_dict())), st.none() | st.integers() | st.text(max_size=5))
def test_edited_field_fails_signature(key, value):
    envelope = json.loads(PAYLOAD) | {"state": json.dumps(STATE.to_dict() | {key: value})}
    assert get_rejection_code(json.dumps(envelope).encode()) == "bad_signature"


@pytest.mark.parametrize("name", ["../a.json", "/a.json", "a/b.json", ".a.json", "a.json\n", "", "a" * 61])
def test_target_rejects_unsafe_file_name(name):
    with pytest.raises(ValidationError):
        ModelTarget(deployment_id="first", id="model", files={name: FILES["manifest.json"]})


@pytest.mark.parametrize("max_packet_bytes", [200, 16_500, 10**6])
def test_chunk_fits_broker_limit(tmp_path, max_packet_bytes):
    content = bytes(range(256)) * 100
    (tmp_path / "file").write_bytes(content)
    limits = BrokerLimits(max_packet_bytes=max_packet_bytes)
    request = ChunkRequest(sha256="0" * 64, offset=5, length_bytes=20_000)
    payload = read_chunk(
        tmp_path / "file", parse_chunk_request(request.to_json().encode()), "a", limits
    ).to_bytes()
    limits.check_packet_size("trapd-fleet/a/chunk", payload)
    chunk = parse_chunk(payload)
    assert len(chunk.data) >= min(20_000, max_packet_bytes - 70)
    assert chunk == (request.sha256, 5, content[5 : 5 + len(chunk.data)])


@pytest.mark.parametrize("changes", [{"sha256": "../key"}, {"offset": -1}, {"length": 10**9}])
def test_invalid_chunk_request_is_rejected(changes):
    with pytest.raises(InvalidMessageError):
        parse_chunk_request(json.dumps({"sha256": "0" * 64, "offset": 0, "length": 1} | changes).encode())
