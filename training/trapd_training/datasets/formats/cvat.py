"""CVAT's own XML: "CVAT for images", with shapes by image, and "CVAT for video", with shapes by track."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from trapd.errors import TrapdError
from trapd_training.datasets.annotations import RawAnnotation, compute_polygon_box, to_boxes
from trapd_training.datasets.discovery import find_split_in_filename, parse_split
from trapd_training.datasets.image_index import ImageIndex
from trapd_training.datasets.schema import WarningLog
from trapd_training.datasets.shapes import compute_ellipse_box, compute_rectangle_box

FRAME_STEM_PATTERN = re.compile(r"frame_(\d{6,9})", re.IGNORECASE)
FRAME_STEP_PATTERN = re.compile(r"step *= *([1-9]\d{0,8})")
EXPORT_ADVICE = "Export it as 'CVAT for images', with its images."


class _Shape(NamedTuple):
    element: Element
    # The element that has the label and the group: the shape's track, or else the shape itself.
    owner: Element


class _Frame(NamedTuple):
    name: str
    subset: str
    declared_wh: tuple[float, float]
    shapes: list[_Shape]


def is_cvat(root: Element) -> bool:
    return root.tag == "annotations" and any(child.tag in ("image", "track", "meta") for child in root)


def read_cvat(path: Path, root: Element, images: ImageIndex, warnings: WarningLog) -> Iterator[RawAnnotation]:
    if root.find("track") is None:
        frames = [_read_image(element, path) for element in root.iterfind("image")]
    else:
        frames = _read_tracks(root, path, images)
    if root.find(".//tag") is not None and not any(frame.shapes for frame in frames):
        raise TrapdError(f"{path} has tags, but no boxes. For whole-image classes, export it as 'ImageNet'.")
    default_split = parse_split(root.findtext("meta/*/subset", "")) or find_split_in_filename(path)
    for frame in frames:
        # A project's export has a directory for each subset.
        reference = f"{frame.subset}/{frame.name}" if frame.subset else frame.name
        if image_path := images.find_or_warn(reference, path, warnings):
            labels, boxes = _convert_shapes(frame.shapes, f"{path}, {frame.name}")
            split = parse_split(frame.subset) or default_split
            yield RawAnnotation(image_path, path, labels, to_boxes(boxes), frame.declared_wh, split=split)


def _read_image(image: Element, path: Path) -> _Frame:
    name = image.get("name", "")
    width, height = (_parse_number(image.get(key) or "0", key, path) for key in ("width", "height"))
    shapes = [_Shape(element, element) for element in image if element.tag not in ("tag", "attribute")]
    return _Frame(name, image.get("subset", ""), (width, height), shapes)


def _read_tracks(root: Element, path: Path, images: ImageIndex) -> list[_Frame]:
    """Return the frames that have a shape, and the other frames of the task's range that have an image."""
    tracks = root.findall("track")
    if len(root.findall("meta/project/tasks/task")) > 1 or root.find("image") is not None:
        raise TrapdError(
            f"{path} has the tracks of several tasks, whose frames it does not name. {EXPORT_ADVICE}"
        )
    stem_matches = (FRAME_STEM_PATTERN.fullmatch(image_path.stem) for image_path in images.paths)
    existing_numbers = sorted({int(match[1]) for match in stem_matches if match})
    if not existing_numbers:
        raise TrapdError(
            f"{path} numbers its frames, but no image is named like frame_000000. {EXPORT_ADVICE}"
        )

    task_range = _read_frame_range(root, path)
    shapes_by_number: dict[int, list[_Shape]] = {
        number: [] for number in existing_numbers if number in task_range
    }
    for track in tracks:
        elements = {
            int(_parse_number(element.get("frame", ""), "frame", path)): element
            for element in track
            if element.tag != "attribute"
        }
        _check_track_is_continuous(elements, existing_numbers, path)
        for number, element in elements.items():
            if element.get("outside") != "1":
                shapes_by_number.setdefault(number, []).append(_Shape(element, track))
    width, height = (
        _parse_number(root.findtext(f"meta//original_size/{tag}") or "0", tag, path)
        for tag in ("width", "height")
    )
    subset = tracks[0].get("subset", "")
    return [
        _Frame(f"frame_{number:06d}", subset, (width, height), shapes)
        for number, shapes in shapes_by_number.items()
    ]


def _read_frame_range(root: Element, path: Path) -> range:
    """Return the frame numbers of the exported task or job, which are empty if the file states none."""
    first = _parse_number(root.findtext("meta//start_frame") or "0", "start_frame", path)
    last = _parse_number(root.findtext("meta//stop_frame") or "-1", "stop_frame", path)
    step_match = FRAME_STEP_PATTERN.search(root.findtext("meta//frame_filter", ""))
    return range(int(first), int(last) + 1, int(step_match[1]) if step_match else 1)


def _check_track_is_continuous(
    element_by_number: dict[int, Element], existing_numbers: Sequence[int], path: Path
) -> None:
    """CVAT exports a track's shape for every frame. A frame in a gap would be trained as background."""
    for number, next_number in pairwise(sorted(element_by_number)):
        index = bisect_right(existing_numbers, number)
        has_gap = index < len(existing_numbers) and existing_numbers[index] < next_number
        if has_gap and element_by_number[number].get("outside") != "1":
            raise TrapdError(
                f"{path}: a track has shapes in frames {number} and {next_number}, but none in frame "
                f"{existing_numbers[index]}. {EXPORT_ADVICE}"
            )


def _convert_shapes(shapes: Sequence[_Shape], location: str) -> tuple[list[str], list[list[float]]]:
    """Return the label and the box of each insect."""
    coordinates_by_instance: dict[tuple[str, str | int], list[float]] = defaultdict(list)
    for index, (element, owner) in enumerate(shapes):
        # Polygons and masks with the same label and group are the visible parts of one insect.
        group_id = owner.get("group_id", "0") if element.tag in ("polygon", "mask") else "0"
        key = (owner.get("label", ""), index if group_id == "0" else group_id)
        coordinates_by_instance[key] += _compute_box(element, location)
    labels = [label for label, _ in coordinates_by_instance]
    return labels, list(map(compute_polygon_box, coordinates_by_instance.values()))


def _compute_box(shape: Element, location: str) -> list[float]:
    def read_numbers(*keys: str) -> list[float]:
        return [_parse_number(shape.get(key, ""), key, location) for key in keys]

    rotation_deg = _parse_number(shape.get("rotation") or "0", "rotation", location)
    if shape.tag == "box":
        left, top, right, bottom = read_numbers("xtl", "ytl", "xbr", "ybr")
        center = ((left + right) / 2, (top + bottom) / 2)
        return compute_rectangle_box((left, top, right, bottom), rotation_deg, center)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = read_numbers("cx", "cy", "rx", "ry")
        return compute_ellipse_box((x, y), radius_x, radius_y, rotation_deg)
    if shape.tag == "mask":
        left, top, width, height = read_numbers("left", "top", "width", "height")
        return [left, top, left + width, top + height]
    if shape.tag == "polygon":
        points = [point.split(",") for point in shape.get("points", "").strip("; ").split(";")]
        if len(points) < 3 or any(len(point) != 2 for point in points):
            raise TrapdError(
                f"{location}: a polygon has points {shape.get('points', '')[:80]!r}; "
                "expected three or more, such as '1,2;9,2;5,8'."
            )
        return compute_polygon_box(
            [_parse_number(text, "points", location) for point in points for text in point]
        )
    raise TrapdError(
        f"{location}: <{shape.tag}> defines no box. Draw a rectangle, polygon, ellipse or mask, or delete it."
    )


def _parse_number(text: str, name: str, location: object) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise TrapdError(f"{location}: {name} is {text[:80]!r}; expected a number, such as 12 or 12.5.")
    return value
