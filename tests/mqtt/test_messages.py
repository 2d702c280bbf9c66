import json
from pathlib import Path

import jsonschema
import pytest

from trapd.mqtt.commands import build_command_schema
from trapd.mqtt.messages import MESSAGE_TYPES

SCHEMA_DIRECTORY = Path(__file__).parents[2] / "docs/schemas"
SCHEMAS = {message_type.kind: message_type.build_json_schema() for message_type in MESSAGE_TYPES}
SCHEMAS["command"] = build_command_schema()


@pytest.mark.parametrize("kind", SCHEMAS)
def test_published_schema_is_current(kind):
    published_schema = json.loads((SCHEMA_DIRECTORY / f"{kind}.json").read_text())
    jsonschema.Draft202012Validator.check_schema(published_schema)
    assert published_schema == SCHEMAS[kind], "run `make schemas`"


@pytest.mark.parametrize("kind", SCHEMAS)
def test_schema_describes_every_property(kind):
    for definition in (SCHEMAS[kind], *SCHEMAS[kind].get("$defs", {}).values()):
        for key, property_schema in definition.get("properties", {}).items():
            assert property_schema.get("description"), key
