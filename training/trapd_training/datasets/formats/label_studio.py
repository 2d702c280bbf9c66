"""Label Studio: its JSON, JSON-MIN and CSV exports. Coordinates are percentages of the image's size."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, NonNegativeFloat, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from trapd.errors import TrapdError, format_validation_error
from trapd_training.datasets.annotations import LENIENT_CONFIG, RawAnnotation, compute_polygon_box, to_boxes
from trapd_training.datasets.discovery import find_split_in_filename
from trapd_training.datasets.image_index import ImageIndex, is_image_reference
from trapd_training.datasets.schema import WarningLog
from trapd_training.datasets.shapes import compute_ellipse_box, compute_rectangle_box
from trapd_training.datasets.tables import ImageTable

GEOMETRY_KEYS = frozenset(("x", "y", "width", "height", "points", "rle"))
LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
REGION_CELL_PATTERN = re.compile(r'\[\s*\{.*"(?:\w*labels|original_width)"')


@dataclass(config=LENIENT_CONFIG, slots=True)
class Region:
    x: float | None = None
    y: float | None = None
    width: NonNegativeFloat | None = None
    height: NonNegativeFloat | None = None
    radius_x: float | None = Field(default=None, validation_alias="radiusX")
    radius_y: float | None = Field(default=None, validation_alias="radiusY")
    rotation: float | None = None
    points: tuple[tuple[float, float], ...] = ()
    labels: tuple[str, ...] = Field(default=(), validation_alias=AliasChoices(*LABEL_KEYS))
    choices: tuple[str, ...] = ()
    original_width: float | None = None
    original_height: float | None = None

    @property
    def declared_wh(self) -> tuple[float, float] | None:
        size_wh = (self.original_width or 0, self.original_height or 0)
        # A region that is saved before its image has loaded declares 1 × 1.
        return size_wh if min(size_wh) > 1 else None


@dataclass(config=LENIENT_CONFIG, slots=True)
class Result:
    value: dict[str, Any] = Field(default_factory=dict)
    type: str = ""
    from_name: str = ""
    original_width: float | None = None
    original_height: float | None = None


class Annotation(BaseModel):
    result: list[Result]
    is_cancelled: bool | None = Field(default=None, validation_alias=AliasChoices("was_cancelled", "skipped"))
    ground_truth: bool | None = None
    updated_at: str | float | None = None


class Task(BaseModel):
    data: dict[str, Any]
    annotations: list[Annotation] = Field(
        default=[], validation_alias=AliasChoices("annotations", "completions")
    )


class _Submission(NamedTuple):
    """One annotator's results for one task."""

    # The values that each control of the labeling interface produced, as JSON-MIN lists them.
    values_by_control: Mapping[str, Sequence[Any]]
    is_ground_truth: bool
    updated_at: str


class _TaskSubmissions(NamedTuple):
    image_reference: str
    submissions: list[_Submission]


TASKS_ADAPTER = TypeAdapter(list[Task])
RECORDS_ADAPTER = TypeAdapter(list[dict[str, Any]])
REGIONS_ADAPTER = TypeAdapter(list[Region])


def is_label_studio(entries: list[Any]) -> bool:
    return any(_is_task(entry) or _is_flat_record(entry) for entry in entries)


def read_label_studio(
    path: Path, entries: list[Any], images: ImageIndex, warnings: WarningLog
) -> Iterator[RawAnnotation]:
    if any(map(_is_task, entries)):
        tasks = [_read_task(task, path) for task in TASKS_ADAPTER.validate_python(entries)]
        values = [
            values
            for task in tasks
            for item in task.submissions
            for values in item.values_by_control.values()
        ]
    else:
        tasks = _group_flat_records(RECORDS_ADAPTER.validate_python(entries), path)
        values = [values for record in entries for values in record.values()]
    # The images of a classification project must not be trained as empty plates.
    if values and not any(map(_list_geometries, values)):
        raise TrapdError(
            f"{path} has no rectangles, polygons or ellipses. For whole-image classes, export CSV."
        )
    return _convert_tasks(tasks, path, images, warnings)


def is_label_studio_table(table: ImageTable) -> bool:
    return bool(_find_region_columns(table))


def read_label_studio_table(
    table: ImageTable, images: ImageIndex, warnings: WarningLog
) -> Iterator[RawAnnotation]:
    """Read the CSV export, which has JSON-MIN's records as rows."""
    region_columns = _find_region_columns(table)
    records = []
    for row in table.rows:
        record: dict[str, Any] = {**row.cells, "image": row.image_reference}
        for column in region_columns:
            if row.cells[column]:
                record[column] = table.parse_json_cell(row, column)
        records.append(record)
    return _convert_tasks(_group_flat_records(records, table.path), table.path, images, warnings)


def _find_region_columns(table: ImageTable) -> list[str]:
    return [
        name
        for name in table.columns
        if any(REGION_CELL_PATTERN.match(row.cells[name]) for row in table.rows)
    ]


def _is_task(entry: Any) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(entry.get("data"), dict)
        and any(key in entry for key in ("annotations", "completions", "predictions"))
    )


def _is_flat_record(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    return "lead_time" in entry or any(
        "original_width" in item or any(key in item for key in LABEL_KEYS[:-1])
        for values in entry.values()
        for item in _list_geometries(values)
    )


def _list_geometries(values: Any) -> list[dict[str, Any]]:
    """Return the regions among a control's `values`, without whole-image choices and relations."""
    if not isinstance(values, list):
        return []
    return [value for value in values if isinstance(value, dict) and not GEOMETRY_KEYS.isdisjoint(value)]


def _read_task(task: Task, path: Path) -> _TaskSubmissions:
    submissions = []
    for annotation in task.annotations:
        if annotation.is_cancelled:
            continue
        values_by_control = defaultdict(list)
        for result in annotation.result:
            size = {"original_width": result.original_width, "original_height": result.original_height}
            values_by_control[f"{result.from_name} {result.type}"].append(size | result.value)
        submissions.append(
            _Submission(values_by_control, bool(annotation.ground_truth), str(annotation.updated_at or ""))
        )
    return _TaskSubmissions(_find_image_reference(task.data, path), submissions)


def _group_flat_records(records: Iterable[Mapping[str, Any]], path: Path) -> list[_TaskSubmissions]:
    """JSON-MIN has a record for each annotation, and one without `annotation_id` for a task with none."""
    tasks: dict[tuple[str, str], _TaskSubmissions] = {}
    for record in records:
        reference = _find_image_reference(record, path)
        task = tasks.setdefault((reference, str(record.get("id"))), _TaskSubmissions(reference, []))
        values_by_control = {key: values for key, values in record.items() if _list_geometries(values)}
        if values_by_control or record.get("annotation_id"):
            task.submissions.append(
                _Submission(values_by_control, False, str(record.get("updated_at") or ""))
            )
    return list(tasks.values())


def _find_image_reference(fields: Mapping[str, Any], path: Path) -> str:
    if isinstance(fields.get("image"), str):
        return str(fields["image"])
    references = [value for value in fields.values() if isinstance(value, str) and is_image_reference(value)]
    if len(references) != 1:
        raise TrapdError(
            f"{path}: a task with the keys {', '.join(fields)} names {len(references)} images; "
            "expected one, or one under the key 'image'."
        )
    return references[0]


def _convert_tasks(
    tasks: Sequence[_TaskSubmissions], path: Path, images: ImageIndex, warnings: WarningLog
) -> Iterator[RawAnnotation]:
    for reference, submissions in tasks:
        if not submissions:
            warnings.add_warning(
                "Skipped Label Studio tasks that were cancelled, or have only predictions or drafts",
                reference,
            )
        elif image_path := images.find_or_warn(reference, path, warnings):
            if len(submissions) > 1:
                warnings.add_warning(
                    "Used the ground truth, or else the latest, of a task's several annotations", image_path
                )
            latest = max(reversed(submissions), key=lambda item: (item.is_ground_truth, item.updated_at))
            yield _convert_submission(latest, image_path, path)


def _convert_submission(submission: _Submission, image_path: Path, path: Path) -> RawAnnotation:
    location = f"{path}, {image_path.name}"
    try:
        regions_by_instance = _group_regions(submission)
    except ValidationError as error:
        raise TrapdError(f"{location}: region {format_validation_error(error)}. Fix or delete it.") from None
    sizes = (region.declared_wh for regions in regions_by_instance for region in regions)
    declared_wh = next(filter(None, sizes), None)
    return RawAnnotation(
        image_path,
        path,
        labels=[_select_label(regions, location) for regions in regions_by_instance],
        corners=to_boxes(
            [_compute_box(regions[0], declared_wh, location) for regions in regions_by_instance]
        ),
        declared_wh=declared_wh or (0, 0),
        is_normalized=declared_wh is None,
        split=find_split_in_filename(path),
    )


def _group_regions(submission: _Submission) -> list[list[Region]]:
    """Group the regions by insect. Each control, such as Rectangle and Labels, repeats its geometry."""
    regions_by_instance: dict[object, list[Region]] = defaultdict(list)
    for values in submission.values_by_control.values():
        occurrences: Counter[object] = Counter()
        for region in REGIONS_ADAPTER.validate_python(_list_geometries(values)):
            geometry = (region.x, region.y, region.width, region.height, region.radius_x, region.points)
            occurrences[geometry] += 1
            regions_by_instance[geometry, occurrences[geometry]].append(region)
    return list(regions_by_instance.values())


def _select_label(regions: Sequence[Region], location: str) -> str:
    labels = {label for region in regions for label in region.labels}
    labels = labels or {choice for region in regions for choice in region.choices}
    if len(labels) > 1:
        raise TrapdError(f"{location}: a region has the labels {', '.join(sorted(labels))}. Give it one.")
    return next(iter(labels), "")


def _compute_box(region: Region, declared_wh: tuple[float, float] | None, location: str) -> list[float]:
    """Return the corners in pixels of `declared_wh`, or normalized if that is None."""
    if region.rotation and not declared_wh:
        raise TrapdError(f"{location}: a rotated region needs original_width and original_height.")
    width, height = declared_wh or (1, 1)
    if region.points:
        return compute_polygon_box(
            [value for x, y in region.points for value in (x * width / 100, y * height / 100)]
        )
    if region.x is not None and region.y is not None:
        x = region.x * width / 100
        y = region.y * height / 100
        if region.width is not None and region.height is not None:
            corners = (x, y, x + region.width * width / 100, y + region.height * height / 100)
            return compute_rectangle_box(corners, region.rotation or 0, pivot=(x, y))
        if region.radius_x is not None and region.radius_y is not None:
            radius_x = region.radius_x * width / 100
            radius_y = region.radius_y * height / 100
            return compute_ellipse_box((x, y), radius_x, radius_y, region.rotation or 0)
    raise TrapdError(
        f"{location}: a region has no x, y, width and height; a keypoint or a brush stroke defines no box. "
        "Draw a rectangle, a polygon or an ellipse, or delete it."
    )
