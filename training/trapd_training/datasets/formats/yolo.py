"""YOLO: a text file per image, and one file that names the classes."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml
from pydantic import BaseModel

from trapd.errors import TrapdError
from trapd_training.datasets.annotations import RawAnnotation, compute_polygon_box, to_boxes
from trapd_training.datasets.discovery import (
    YAML_SUFFIXES,
    FileIndex,
    clean_label,
    normalize_name,
    parse_split,
    read_text,
    translate_read_errors,
)
from trapd_training.datasets.image_index import MISSING_IMAGE_WARNING, ImageIndex
from trapd_training.datasets.schema import Split, WarningLog

ClassNames = dict[int, str]

CLASS_LIST_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
# A box may extend beyond the image, but a larger value must be in pixels.
MAX_NORMALIZED_COORDINATE = 4
# The class id, then center x, center y, width and height.
BOX_FIELD_COUNT = 5


class DataYaml(BaseModel):
    names: list[str] | ClassNames
    train: str | list[str] = ""
    val: str | list[str] = ""
    test: str | list[str] = ""
    kpt_shape: list[int] | None = None

    @property
    def class_names(self) -> ClassNames:
        return self.names if isinstance(self.names, dict) else dict(enumerate(self.names))

    def get_split_references(self, split: Split) -> list[str]:
        """Return the paths that the file lists for `split`."""
        value = {"train": self.train, "val": self.val, "test": self.test}[split]
        references = [value] if isinstance(value, str) else value
        return [reference for reference in references if reference]


def read_data_yamls(files: FileIndex) -> dict[Path, DataYaml]:
    """Return the YAML file that `files` was created for, or else each one that describes a dataset."""
    is_explicit = files.path.suffix.lower() in YAML_SUFFIXES
    paths = [files.path] if is_explicit else files.list_metadata_files(*YAML_SUFFIXES)
    data_yamls = {}
    for path in paths:
        try:
            # BaseLoader keeps every scalar a string, so that a class called `no` or `01` keeps its name.
            document = yaml.load(read_text(path), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise TrapdError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
        if is_explicit or path.stem == "data" or (isinstance(document, dict) and "names" in document):
            with translate_read_errors(path):
                data_yamls[path] = DataYaml.model_validate(document or {})
    return data_yamls


def read_yolo(files: FileIndex, images: ImageIndex, warnings: WarningLog) -> Iterator[RawAnnotation]:
    image_by_annotation = {
        path: images.find_by_stem(path, path.stem)
        for path in files.list_annotation_files(".txt")
        if normalize_name(path.name) not in CLASS_LIST_NAMES and not parse_split(path.stem)
    }
    label_directories = {path.parent for path, image_path in image_by_annotation.items() if image_path}
    if not label_directories:
        return
    data_yamls = read_data_yamls(files)
    has_keypoints = any(data_yaml.kpt_shape for data_yaml in data_yamls.values())
    class_lists = _read_class_lists(files, data_yamls)
    names_by_directory: dict[Path, ClassNames | None] = {}
    for path, image_path in image_by_annotation.items():
        if image_path:
            if path.parent not in names_by_directory:
                names_by_directory[path.parent] = _find_nearest_class_list(path.parent, class_lists, warnings)
            yield _read_annotation(path, image_path, names_by_directory[path.parent], has_keypoints)
        elif path.parent in label_directories and not normalize_name(path.name).startswith("readme"):
            warnings.add_warning(MISSING_IMAGE_WARNING, path)


def _read_class_lists(files: FileIndex, data_yamls: Mapping[Path, DataYaml]) -> dict[Path, ClassNames]:
    class_lists = {path: data_yaml.class_names for path, data_yaml in data_yamls.items()}
    if files.path not in class_lists:
        for path in files.list_metadata_files(".txt", ".names", ".labels"):
            if normalize_name(path.name) in CLASS_LIST_NAMES:
                class_lists[path] = dict(enumerate(read_text(path).rstrip().splitlines()))
    return {
        path: {class_id: clean_label(name) for class_id, name in class_names.items()}
        for path, class_names in class_lists.items()
    }


def _find_nearest_class_list(
    directory: Path, class_lists: Mapping[Path, ClassNames], warnings: WarningLog
) -> ClassNames | None:
    """Return the class list nearest to `directory`, since LabelImg numbers classes per directory."""
    for ancestor in (directory, *directory.parents):
        paths = [path for path in class_lists if path.parent == ancestor]
        if not paths:
            paths = [path for path in class_lists if ancestor in path.parents]
        for path in paths[1:]:
            if class_lists[path] != class_lists[paths[0]]:
                raise TrapdError(f"{paths[0]} and {path} define different classes. Remove one.")
        if paths:
            return class_lists[paths[0]]
    warnings.add_warning("Named classes by id, because no data.yaml or classes.txt names them", directory)
    return None


def _read_annotation(
    path: Path, image_path: Path, class_names: ClassNames | None, has_keypoints: bool
) -> RawAnnotation:
    labels = []
    boxes = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        fields = line.split()
        if not fields or line.startswith("#"):
            continue
        try:
            class_id, box = _parse_fields(fields[:BOX_FIELD_COUNT] if has_keypoints else fields)
        except ValueError:
            raise TrapdError(
                f"{path}, line {line_number}: {line[:80]!r} is not a class id followed by normalized x, y, "
                "width and height, such as '0 0.5 0.5 0.1 0.2'."
            ) from None
        label = f"class {class_id}" if class_names is None else class_names.get(class_id)
        if not label:
            raise TrapdError(
                f"{path}, line {line_number}: class {class_id} has no name. Add it to data.yaml or "
                "classes.txt, which count from 0."
            )
        labels.append(label)
        boxes.append(box)
    return RawAnnotation(image_path, path, labels, to_boxes(boxes), is_normalized=True)


def _parse_fields(fields: list[str]) -> tuple[int, list[float]]:
    """Return the class id and the normalized corners of a box or polygon, or raise `ValueError`."""
    class_id, *coordinates = map(float, fields)
    if len(coordinates) % 2:
        # The last value is a confidence.
        coordinates.pop()
    if class_id < 0 or not class_id.is_integer():
        raise ValueError(f"invalid class id {class_id}")
    if len(coordinates) < 4 or not all(abs(value) <= MAX_NORMALIZED_COORDINATE for value in coordinates):
        raise ValueError(f"invalid coordinates {coordinates}")
    if len(coordinates) > 4:
        return int(class_id), compute_polygon_box(coordinates)
    x, y, width, height = coordinates
    return int(class_id), [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
