"""Error messages for config files. Each names the table, the key as the user types it, and the fix."""

import re
import unicodedata
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, cast, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

# By pydantic's error type.
_TYPE_REQUIREMENTS = {
    "float_type": "must be a number, without quotes or a unit",
    "int_type": "must be an integer, without quotes or a unit",
    "bool_type": "must be true or false, without quotes",
    "string_type": "must be a string in quotes",
    "list_type": 'must be a list, such as ["first", "second"]',
    "dict_type": "must map names to numbers, such as {planthopper = 100}",
    "path_type": "must be a path in quotes",
    "model_type": "must be a table: put its name in [brackets], with its keys below",
}
# Only these errors quote the value. Any other value may be a secret in the wrong key.
_RANGE_ERROR_TYPES = {"greater_than", "greater_than_equal", "less_than", "less_than_equal"}
_RECIPIENT_TABLE_HINT = "give each recipient a named table, such as [notify.staff]."


def describe_validation_error(error: ErrorDetails, root: type[BaseModel]) -> str:
    """Return one line that explains `error`, which came from validating a config of type `root`."""
    if not error["loc"]:
        # A conflict between tables. Its message names them.
        return f"{error['ctx']['error']}."
    *table_path, key = (part for part in error["loc"] if isinstance(part, str))
    if table_path == ["notify"]:
        if error["type"] == "value_error":
            return f"[notify.{key}]: {error['ctx']['error']}."
        return f"[notify] {key}: {_RECIPIENT_TABLE_HINT}"
    if not table_path and key == "notify" and error["type"] == "dict_type":
        return f"[notify]: {_RECIPIENT_TABLE_HINT}"
    if table_path and not _is_section(_get_section_type(root, table_path)):
        # The error is in an entry of an inline table, such as one threshold. Report the table's key.
        key = table_path.pop()
    return _describe_key_error(error, root, table_path, key)


def describe_syntax_error(line: str) -> str:
    """Return a fix for a line that is not valid TOML, without quoting it: it may contain a password."""
    unquoted_text = re.sub(r"\"[^\"]*\"|'[^']*'|#.*", "", line)
    for character in unquoted_text:
        if not character.isascii():
            return (
                f"That line has {character!r} ({unicodedata.name(character, 'unknown').lower()}). "
                "Type punctuation, spaces and digits with an English keyboard, "
                'and put Chinese in "straight quotes".'
            )
    return 'Write each setting once, as key = 1.5, key = true or key = "text".'


def get_fields_by_key(section_type: type[BaseModel]) -> dict[str, FieldInfo]:
    """Return the fields of a config table by their TOML keys."""
    return {field.alias or name: field for name, field in section_type.model_fields.items()}


def _describe_key_error(error: ErrorDetails, root: type[BaseModel], table_path: list[str], key: str) -> str:
    fields = _get_table_fields(root, table_path)
    if key == "password" and "password_file" in fields:
        return (
            f"[{table_path[0]}] password: keep it out of the config. "
            "Put it in a file, and set password_file to that file's path."
        )
    is_table = _is_section(_get_type(fields[key])) if key in fields else isinstance(error["input"], dict)
    if is_table:
        location = _format_table([*table_path, key])
    else:
        location = f"{_format_table(table_path)} {key}" if table_path else key

    match error["type"]:
        case "extra_forbidden":
            return f"{location} is unknown. {_suggest_known_key(root, table_path, key)}"
        case "missing" if is_table:
            table_fields = _get_table_fields(root, [*table_path, key])
            required_keys = [name for name, field in table_fields.items() if field.is_required()]
            return f"{location} is missing. Add it, with {' and '.join(required_keys)}."
        case "missing":
            return f"{location} is missing or incomplete. {fields[key].description}"
        case "value_error":
            return f"{location}: {error['ctx']['error']}."
    requirement = _TYPE_REQUIREMENTS.get(error["type"]) or error["msg"].replace("Input should", "must")
    if error["type"] in _RANGE_ERROR_TYPES:
        return f"{location} {requirement}, not {error['input']}."
    return f"{location} {requirement}."


def _suggest_known_key(root: type[BaseModel], table_path: list[str], unknown_key: str) -> str:
    tables_with_key = [
        _format_table(path) for path in _walk_tables(root, []) if unknown_key in _get_table_fields(root, path)
    ]
    if tables_with_key:
        return f"Move it under {' or '.join(tables_with_key)}."
    known_keys = list(_get_table_fields(root, table_path))
    close_matches = get_close_matches(unknown_key.lower(), known_keys, n=1)
    if close_matches:
        return f"Did you mean {close_matches[0]}?"
    return f"Remove it, or use one of: {', '.join(known_keys)}."


def _format_table(table_path: list[str]) -> str:
    return f"[{'.'.join(table_path)}]"


def _walk_tables(root: type[BaseModel], table_path: list[str]) -> Iterator[list[str]]:
    """Yield the path of each table below `table_path`. [notify.staff] stands for every recipient."""
    for key, field in _get_table_fields(root, table_path).items():
        if _is_section(_get_type(field)):
            yield [*table_path, key]
            yield from _walk_tables(root, [*table_path, key])
        elif key == "notify":
            yield [key, "staff"]


def _get_table_fields(root: type[BaseModel], table_path: list[str]) -> dict[str, FieldInfo]:
    return get_fields_by_key(_get_section_type(root, table_path))


def _get_section_type(root: type[BaseModel], table_path: list[str]) -> type[BaseModel]:
    annotation: Any = root
    for table_name in table_path:
        if _is_section(annotation):
            annotation = _get_type(get_fields_by_key(annotation)[table_name])
        else:
            # A dict of tables that the user names, such as [notify]: take its value type.
            annotation = get_args(annotation)[1]
    return cast(type[BaseModel], annotation)


def _get_type(field: FieldInfo) -> Any:
    """Return the type of `field`, without the None of an optional table such as [plc]."""
    arguments = get_args(field.annotation)
    return arguments[0] if type(None) in arguments else field.annotation


def _is_section(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)
