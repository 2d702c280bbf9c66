"""The MQTT payloads and JSON Schemas of 0.1.0. A later release may only add to them."""

import json

import pytest

from compatibility.release import FIXTURES, assert_contains, read_json
from trapd.mqtt.commands import build_command_schema, parse_command
from trapd.mqtt.messages import MESSAGE_TYPES

MESSAGE_TYPES_BY_KIND = {message_type.kind: message_type for message_type in MESSAGE_TYPES}


def parametrize_files(directory):
    paths = sorted((FIXTURES / "mqtt" / directory).iterdir())
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def assert_schema_extends(actual, expected, is_input, path="$"):
    """Assert that `actual` only adds to `expected`. An input schema may not require more properties."""
    for keyword, value in expected.items():
        location = f"{path}.{keyword}"
        if keyword == "description":
            continue
        assert keyword in actual, f"{location} is missing"
        current = actual[keyword]
        if keyword in ("properties", "$defs"):
            for name, subschema in value.items():
                assert name in current, f"{location}.{name} is missing"
                assert_schema_extends(current[name], subschema, is_input, f"{location}.{name}")
        elif keyword == "required" and is_input:
            assert set(current) <= set(value), location
        elif keyword in ("required", "enum", "oneOf"):
            assert [item for item in value if item not in current] == [], location
        elif keyword in ("anyOf", "prefixItems"):
            assert len(current) == len(value), location
            for index, subschema in enumerate(value):
                assert_schema_extends(current[index], subschema, is_input, f"{location}[{index}]")
        elif keyword in ("items", "additionalProperties") and isinstance(value, dict):
            assert_schema_extends(current, value, is_input, location)
        else:
            assert_contains(current, value, location)


@parametrize_files("messages")
def test_message_round_trip_keeps_every_field(path):
    expected = read_json(path)
    kind = expected["schema"].split("/")[1]
    message = MESSAGE_TYPES_BY_KIND[kind].from_json(path.read_bytes())
    assert message.topic == f"trapd/paddy-7/{kind}"
    assert_contains(json.loads(message.to_json()), expected)


@parametrize_files("commands")
def test_command_round_trip_keeps_every_field(path):
    command = parse_command(path.read_bytes())
    assert command.command == path.stem
    assert_contains(json.loads(command.to_json()), read_json(path))


@parametrize_files("schemas")
def test_schema_has_only_additions(path):
    is_input = path.stem == "command"
    actual = build_command_schema() if is_input else MESSAGE_TYPES_BY_KIND[path.stem].build_json_schema()
    assert_schema_extends(actual, read_json(path), is_input)
