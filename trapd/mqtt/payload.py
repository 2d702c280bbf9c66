"""The base class of everything that is sent over MQTT, and the naming rules of its JSON Schemas."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

PayloadT = TypeVar("PayloadT", bound="Payload")
JSON_SCHEMA_DIALECT = "https://json-schema.org/draft/2020-12/schema"


class Payload(BaseModel):
    """A JSON object on the wire.

    The class docstring and each field's description go into the JSON Schema. Where a field has an alias, the
    alias is the JSON key. Python code uses the field name; an alias goes inside `Annotated` so that type
    checkers expect that name too. Where a class has a title, the title is its name in the schema.
    """

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    @classmethod
    def from_json(cls: type[PayloadT], text: str | bytes) -> PayloadT:
        """Parse `text`, accepting only the public keys."""
        return cls.model_validate_json(text, by_alias=True, by_name=False)

    def to_json(self) -> str:
        return self.model_dump_json()

    def to_dict(self) -> dict[str, Any]:
        """Return the public keys with their values as JSON types."""
        return self.model_dump(mode="json")


def finalize_json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Declare the dialect, and name each definition by its title instead of its Python class."""
    definitions = schema.get("$defs", {})
    if definitions:
        titles = {name: definition.get("title", name) for name, definition in definitions.items()}
        text = json.dumps(schema | {"$defs": {titles[name]: definitions[name] for name in definitions}})
        for class_name, title in titles.items():
            text = text.replace(f'"#/$defs/{class_name}"', f'"#/$defs/{title}"')
        schema = json.loads(text)
    return {"$schema": JSON_SCHEMA_DIALECT, **schema}
