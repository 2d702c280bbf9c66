"""An audit in a file manager: the user moves each crop into the subdirectory of its label."""

import re
from base64 import b64decode
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trapd.core.labels import SubjectInfo
from trapd.core.records import UNCERTAIN
from trapd.errors import TrapdError
from trapd.i18n import Translator
from trapd.i18n.display_names import get_label_name
from trapd.utils.filesystem import sanitize_filename

INDEX_FILE = "audit.json"


class AuditCrops(BaseModel):
    """The result of the `audit` command."""

    labels: list[str]
    # JPEG images in base64, by the insect's key.
    crops: dict[int, str]
    # By label, except the starter's.
    chinese_names: dict[str, str] = {}


class AuditAnnotations(NamedTuple):
    # By the insect's key: a label, None for a false positive, or UNCERTAIN.
    annotations: dict[int, str | None]
    unsorted_count: int


class _AuditIndex(BaseModel):
    """The content of INDEX_FILE. The field names and the alias are its keys."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    station: str
    keys: list[int]
    annotations_by_directory: Annotated[dict[str, str | None], Field(alias="folders")]


def write_audit_directory(directory: Path, station_id: str, audit: AuditCrops, _: Translator) -> None:
    """Write the crops, an empty subdirectory for each possible annotation, and the index."""
    _ = _.with_taxonomy({label: SubjectInfo("", name) for label, name in audit.chinese_names.items()})
    choices: list[tuple[str, str | None]] = [(get_label_name(label, _), label) for label in audit.labels]
    choices += [(_("Not an insect"), None), (_("Cannot tell"), UNCERTAIN)]
    annotations_by_directory = {
        sanitize_filename(f"{position} {name}"): annotation
        for position, (name, annotation) in enumerate(choices, 1)
    }
    for name in annotations_by_directory:
        (directory / name).mkdir(parents=True)
    for key, jpeg in audit.crops.items():
        (directory / f"{key}.jpg").write_bytes(b64decode(jpeg))
    index = _AuditIndex(
        station=station_id, keys=list(audit.crops), annotations_by_directory=annotations_by_directory
    )
    (directory / INDEX_FILE).write_text(index.model_dump_json(indent=1), encoding="utf-8")


def read_audit_directory(directory: Path, station_id: str) -> AuditAnnotations:
    """Return the annotation of each crop that was moved or copied into a subdirectory."""
    index = _load_index(directory, station_id)
    subdirectories_by_key = _locate_crops(directory, index)
    if not subdirectories_by_key:
        raise TrapdError(f"No crop in {directory} has been moved into a label's directory.")
    annotations = {key: index.annotations_by_directory[name] for key, name in subdirectories_by_key.items()}
    return AuditAnnotations(annotations, unsorted_count=len(index.keys) - len(annotations))


def _load_index(directory: Path, station_id: str) -> _AuditIndex:
    try:
        index = _AuditIndex.model_validate_json((directory / INDEX_FILE).read_bytes())
    except (OSError, ValidationError):
        raise TrapdError(
            f"{directory} has no valid {INDEX_FILE}, which `trapd send {station_id} audit` writes."
        ) from None
    if index.station != station_id:
        raise TrapdError(f"{directory} contains the crops of {index.station}, not of {station_id}.")
    return index


def _locate_crops(directory: Path, index: _AuditIndex) -> dict[int, str]:
    """Return the subdirectory that contains each sorted crop, by key."""
    subdirectories_by_key: dict[int, str] = {}
    for path in sorted(directory.glob("*/**/*")):
        # A file manager may append text to the name of a copy.
        key_match = re.match(r"\d+", path.name)
        if not key_match or not path.is_file():
            continue
        key = int(key_match[0])
        if key not in index.keys:
            continue
        subdirectory = path.relative_to(directory).parts[0]
        if subdirectory not in index.annotations_by_directory:
            raise TrapdError(
                f"{directory / subdirectory} is not one of the station's labels. "
                "Add the label in the station's web UI first."
            )
        first_subdirectory = subdirectories_by_key.setdefault(key, subdirectory)
        if first_subdirectory != subdirectory:
            raise TrapdError(f"{key}.jpg is in both {first_subdirectory} and {subdirectory}. Keep only one.")
    return subdirectories_by_key
