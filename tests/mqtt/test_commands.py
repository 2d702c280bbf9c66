import json

import pytest
from pydantic import ValidationError

from trapd.mqtt.commands import parse_command, parse_command_id

RESEND_FIELDS = {"command": "resend", "first": "2026-07-01", "last": "2026-07-02"}


def encode_command(fields):
    return json.dumps({"id": "c1", "expires": "2026-07-01T00:00:00Z"} | fields)


def test_parse_command_maps_public_key_to_field():
    command = parse_command(encode_command({"command": "corrections", "verdicts": {"10": None}}))
    assert command.annotations == {10: None}


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param({"command": "corrections", "annotations": {"10": None}}, id="required_field_name"),
        pytest.param(RESEND_FIELDS | {"known_revisions": {}}, id="optional_field_name"),
        pytest.param({"command": "corrections", "verdicts": {"1_0": None}}, id="underscore_in_key"),
        pytest.param({"command": "corrections", "verdicts": {"01": None}}, id="leading_zero_in_key"),
        pytest.param(RESEND_FIELDS | {"first": "2026-07-03"}, id="reversed_range"),
    ],
)
def test_parse_command_rejects_invalid_fields(fields):
    with pytest.raises(ValidationError):
        parse_command(encode_command(fields))


@pytest.mark.parametrize(
    ("payload", "expected_id"),
    [(b'{"id": "c1", "command": "unknown"}', "c1"), (b'{"id": "a b"}', None), (b"\xff", None)],
)
def test_parse_command_id_ignores_other_fields(payload, expected_id):
    assert parse_command_id(payload) == expected_id
