"""Pascal VOC, as LabelImg writes it: an XML file per image."""

from pathlib import Path
from xml.etree import ElementTree

from trapd.errors import TrapdError
from trapd.utils.arrays import Boxes
from trapd_training.datasets.annotations import RawAnnotation, to_boxes
from trapd_training.datasets.discovery import read_text

COORDINATE_TAGS = ("xmin", "ymin", "xmax", "ymax")


def parse_xml(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(read_text(path).lstrip())
    except (ElementTree.ParseError, ValueError) as error:
        raise TrapdError(f"{path} is not valid XML: {error}. Fix it, or save it again.") from None


def is_voc(root: ElementTree.Element) -> bool:
    return root.tag == "annotation"


def read_voc(path: Path, root: ElementTree.Element, image_path: Path) -> RawAnnotation:
    labels = []
    boxes = []
    for element in root.iter("object"):
        label = element.findtext("name", "")
        # Only a direct child counts: each <part> of an object has a <bndbox> too.
        box = element.find("bndbox")
        if box is None:
            raise TrapdError(
                f"{path}: the object {label!r} has no <bndbox>. Draw an axis-aligned box for it."
            )
        labels.append(label)
        boxes.append([_parse_number(box.findtext(tag, ""), tag, path) for tag in COORDINATE_TAGS])
    corners = _convert_to_zero_based(to_boxes(boxes), root.findtext("source/database", ""))
    width = _read_dimension(root, "width", path)
    height = _read_dimension(root, "height", path)
    return RawAnnotation(image_path, path, labels, corners, declared_wh=(width, height))


def _convert_to_zero_based(corners: Boxes, database_name: str) -> Boxes:
    """Return pixel edges counted from 0, which is what LabelImg writes."""
    if not (corners >= 1).all():
        # A tool that counts from 1 never writes a smaller value.
        return corners
    if "roboflow" in database_name:
        return corners - 1
    if "VOC20" in database_name:
        # The VOC challenge gives the first and the last pixel inside the box, counted from 1.
        return to_boxes(corners - (1, 1, 0, 0))
    return corners


def _read_dimension(root: ElementTree.Element, tag: str, path: Path) -> float:
    text = root.findtext(f"size/{tag}", "").strip()
    return _parse_number(text, tag, path) if text else 0


def _parse_number(text: str, tag: str, path: Path) -> float:
    try:
        return float(text)
    except ValueError:
        raise TrapdError(f"{path}: <{tag}> is {text!r}; expected a number, such as 12 or 12.5.") from None
