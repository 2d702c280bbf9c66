import json

import pytest

from support.office import make_health_payload, make_night_payload, make_payload, parse_payload
from trapd.mqtt.validation import MAX_MESSAGE_BYTES, InvalidMessageError, parse_message

TOPIC = "trapd/a/night"
VALID_PAYLOAD = make_night_payload("a", "2026-07-01", 1)


def encode_payload(**overrides):
    return json.dumps(VALID_PAYLOAD | overrides).encode()


INVALID_PAYLOADS = {
    "not_utf8": b"\xff\xfe",
    "deeply_nested": b"[" * 50_000,
    "not_object": b"null",
    "oversized": encode_payload(model="x" * MAX_MESSAGE_BYTES),
    "truncated": encode_payload()[:-5],
    "other_station": encode_payload(station="b"),
    "newer_schema": encode_payload(schema="trapd/night/2"),
    "huge_revision": encode_payload(revision=10**30),
    "negative_count": encode_payload(counts={"brown": -1}),
    "huge_count": encode_payload(counts={"brown": 10**400}),
    "huge_interval": encode_payload(ranges={"brown": [0, 10**30]}),
    "too_many_labels": encode_payload(counts=dict.fromkeys(map(str, range(300)), 1)),
    "surrogate_label": encode_payload(counts={"\ud800": 1}),
    "distant_night": encode_payload(night="9999-12-31"),
    "distant_time": encode_payload(time="0001-01-01T00:00:00+08:00"),
    "huge_effort": encode_payload(effort=VALID_PAYLOAD["effort"] | {"sweeps": 10**400}),
    "nan_coverage": encode_payload(effort=VALID_PAYLOAD["effort"] | {"imaged_share": float("nan")}),
    "field_name_as_key": encode_payload().replace(b'"at_least"', b'"is_lower_bound"'),
}


def test_parse_message_accepts_fields_and_fault_codes_of_newer_station():
    payload = encode_payload(new_field=1, lacks=[{"code": "new_code", "text": "New."}])
    assert parse_message(TOPIC, payload).incomplete_reasons[0].code == "new_code"


@pytest.mark.parametrize("name", INVALID_PAYLOADS)
def test_parse_message_rejects_invalid_payload(name):
    with pytest.raises(InvalidMessageError):
        parse_message(TOPIC, INVALID_PAYLOADS[name])


def test_parse_message_rejects_invalid_station_id():
    with pytest.raises(InvalidMessageError):
        parse_message("trapd/b d/night", encode_payload(station="b d"))


HISTORY = {"first": "2027-07-01", "min_c": [20.0], "mean_c": [25.0], "max_c": [30.0]}


@pytest.mark.parametrize(
    "payload",
    [
        make_health_payload("a", name="x" * 101),
        make_health_payload("a", latitude=91),
        make_health_payload("a", longitude=float("nan")),
        make_health_payload("a", supply_voltage_v=float("inf")),
        make_health_payload("a", air_temperatures=HISTORY | {"mean_c": [1e9]}),
        make_health_payload("a", air_temperatures=HISTORY | {"mean_c": []}),
        make_health_payload("a", air_temperatures=HISTORY | {"first": "9999-12-31"}),
        make_payload("status", "a", state="offline", sleeping_until="9999-12-31T23:00:00-08:00"),
    ],
)
def test_parse_message_rejects_invalid_station_values(payload):
    with pytest.raises(InvalidMessageError):
        parse_payload(payload)
