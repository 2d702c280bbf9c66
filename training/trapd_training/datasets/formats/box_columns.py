"""Interprets the headings of a table of boxes, in English and Chinese."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from trapd.bundles.manifest import ATTRIBUTE_SEPARATOR
from trapd.errors import TrapdError
from trapd.utils.table_cells import normalize_heading
from trapd.utils.table_reader import normalize_text
from trapd_training.datasets.discovery import normalize_name
from trapd_training.datasets.tables import ImageTable, clean_cell

_TOP_LEFT = "(?:topleft|lefttop|upperleft|tl|min|start|左上角?|最小值?|起)"
_BOTTOM_RIGHT = "(?:bottomright|rightbottom|lowerright|br|max|end|右下角?|最大值?|终)"
_CENTER = "(?:center|centre|centroid|mid|c|中心?)"
_BOX = "(?:(?:b|bb|bnd|bounding)?box(?:es)?|bb|rect|roi|(?:边界?|标注|目标|矩形|检测)?框)"
_IMAGE = "(?:image|img|original|图片|图像|照片|原图)"
_WIDTH = "(?:width|w|宽度?)"
_HEIGHT = "(?:height|h|高度?)"
# The fields of a column, by its normalized heading. The cells of a column with several fields are packed.
FIELDS_BY_PATTERN = {
    f"x{_TOP_LEFT}|{_TOP_LEFT}x|x?left|左(?:边界?)?": ("left",),
    f"y{_TOP_LEFT}|{_TOP_LEFT}y|y?top|上(?:边界?)?": ("top",),
    f"x{_BOTTOM_RIGHT}|{_BOTTOM_RIGHT}x|x?right|右(?:边界?)?": ("right",),
    f"y{_BOTTOM_RIGHT}|{_BOTTOM_RIGHT}y|y?bottom|下(?:边界?)?": ("bottom",),
    f"x{_CENTER}|{_CENTER}x": ("center_x",),
    f"y{_CENTER}|{_CENTER}y": ("center_y",),
    f"{_BOX}x": ("box_x",),
    f"{_BOX}y": ("box_y",),
    f"{_BOX}{_WIDTH}|bw": ("box_width",),
    f"{_BOX}{_HEIGHT}|bh": ("box_height",),
    f"{_IMAGE}{_WIDTH}": ("image_width",),
    f"{_IMAGE}{_HEIGHT}": ("image_height",),
    "width|宽度?": ("width",),
    "height|高度?": ("height",),
    **{field: (field,) for field in ("x", "y", "w", "h")},
    **{f"{axis}{index}": (f"{axis}{index}",) for axis in "xy" for index in range(5)},
    "topleft|lefttop|upperleft|左上角?": ("left", "top"),
    "bottomright|rightbottom|lowerright|右下角?": ("right", "bottom"),
    "center|centre|中心": ("center_x", "center_y"),
    "xyxy|x1y1x2y2|xminyminxmaxymax|ltrb": ("left", "top", "right", "bottom"),
    "xywh|ltwh": ("left", "top", "box_width", "box_height"),
    "cxcywh": ("center_x", "center_y", "box_width", "box_height"),
    _BOX: ("box",),
    "angle|rotation|theta|(?:旋转)?角度": ("rotation",),
}
NON_POSITION_FIELDS = {"width", "height", "w", "h", "image_width", "image_height", "rotation"}
BOX_FIELD_COUNT = 4
# Unless they make up a whole box, these are as likely to be tags.
PLAIN_HEADING_PATTERN = re.compile("[xy左右上下]|left|top|right|bottom|center|centre|中心|box|roi")
QUALIFIER_PATTERN = re.compile(
    r"px|pixels?|norm(?:ali[sz]ed)?|rel(?:ative)?|percent(?:age)?|pct|coord(?:inate)?s?|%|像素|归一化|百分比|坐标|点|的"
)
PERCENT_PATTERN = re.compile(r"%|percent|pct|百分比", re.IGNORECASE)
# In order of preference: names, then ids.
LABEL_HEADING_PATTERNS = (
    re.compile(
        r"(?:label|class|cls|category|species)(?:name)?|labels|classes|标签名?称?|类别名?称?|种类|物种|虫名|虫种"
        r"|(?:虫子|昆虫|害虫|目标)(?:名称?|种类|类别)"
    ),
    re.compile(r"name|type|tag|object|名称|类型|分类"),
    re.compile(r"(?:label|class|cls|category|species)(?:id|index)|(?:虫子|昆虫|害虫|类别|标签)(?:编号|id)"),
)
NUMBER_SEPARATOR_PATTERN = re.compile(r"[\s,;()\[\]\uff0c\uff1b（）]+")
NUMBER_PATTERN = re.compile(r"-?\d+(?:\.\d+)?")
JSON_COORDINATE_PATTERN = re.compile(r"""["'](?:[xy](?:_?min|1)?|left|bbox)["']+\s*:""")
# Beside a column of class ids, these have the classes' names.
NAME_HEADINGS = ("name", "名称")
SAMPLE_ROW_COUNT = 100


class FieldSource(NamedTuple):
    column: str
    # The index of the field's number in a cell of `packed_count` numbers.
    packed_index: int
    packed_count: int

    @property
    def is_percent(self) -> bool:
        return bool(PERCENT_PATTERN.search(str(normalize_text(self.column))))


def is_box_table(table: ImageTable) -> bool:
    """Return whether a heading can only be a box's coordinate, or the others are enough for a box."""
    columns = _list_position_columns(table)
    if not all(PLAIN_HEADING_PATTERN.fullmatch(normalize_name(name)) for name in columns):
        return True
    fields = {field for column in table.columns for field in _parse_heading(column)}
    return len(columns) > 1 and len(fields - {"image_width", "image_height", "rotation"}) >= BOX_FIELD_COUNT


def find_field_sources(table: ImageTable) -> dict[str, FieldSource]:
    """Return the column of each field. A column with one field takes precedence over a packed one."""
    sources: dict[str, FieldSource] = {}
    for column in sorted(table.columns, key=lambda column: len(_parse_heading(column))):
        fields = _parse_heading(column)
        for index, field in enumerate(fields):
            first = sources.setdefault(field, FieldSource(column, index, len(fields)))
            # Pixels and normalized values may both be listed; either gives the same boxes.
            if first.column != column and first.packed_count == len(fields) and not _has_qualifier(column):
                if not _has_qualifier(first.column):
                    raise TrapdError(
                        f"{table.path}: the columns {first.column!r} and {column!r} both give a box's "
                        f"{field}. Remove one."
                    )
                sources[field] = FieldSource(column, index, len(fields))
    return sources


def find_requested_columns(path: Path, columns: Sequence[str], requested_columns: Sequence[str]) -> list[str]:
    """Return `requested_columns` as `columns` spells them."""
    column_by_key = {normalize_name(column): column for column in columns}
    for name in requested_columns:
        if normalize_name(name) not in column_by_key:
            raise TrapdError(f"{path} has no column {name!r}. Its columns are: {', '.join(columns)}.")
    return [column_by_key[normalize_name(name)] for name in requested_columns]


def select_label_columns(
    path: Path, columns: Sequence[str], rows: Sequence[Mapping[str, str]], requested_columns: Sequence[str]
) -> list[str]:
    """Return `requested_columns`, or else the one column whose heading names a label."""
    if requested_columns:
        return find_requested_columns(path, columns, requested_columns)
    for pattern in LABEL_HEADING_PATTERNS:
        candidates = [name for name in columns if pattern.fullmatch(normalize_heading(normalize_text(name)))]
        # Beside a column of names, one such as `class` may hold their ids.
        names = [name for name in candidates if _has_text(rows, name)]
        if len(candidates) == 1 and not names:
            names = [name for name in columns if _has_class_names(rows, name, id_column=candidates[0])]
        if len(names or candidates) == 1:
            return names or candidates
        if candidates:
            break
    raise TrapdError(
        f"{path} has boxes, but not exactly one column of labels. Add one named label, or select one with "
        f"--column: {', '.join(columns) or 'it has no other'}."
    )


def join_label(cells: Mapping[str, str], label_columns: Sequence[str]) -> str:
    """Return the label in `label_columns`, which is empty if any of them is."""
    values = [clean_cell(cells.get(column, "")) for column in label_columns]
    return ATTRIBUTE_SEPARATOR.join(values) if all(values) else ""


def split_numbers(cell: str) -> list[str]:
    """Split a packed cell, such as "20,30" or "[20, 30, 60, 50]"."""
    return list(filter(None, NUMBER_SEPARATOR_PATTERN.split(cell)))


def could_hold_boxes(table: ImageTable) -> bool:
    """Return whether the headings name a point, or a row has JSON coordinates or four adjacent numbers."""
    if len(_list_position_columns(table)) > 1:
        return True
    for row in table.rows[:SAMPLE_ROW_COUNT]:
        if any(map(JSON_COORDINATE_PATTERN.search, row.cells.values())):
            return True
        tokens = [token for cell in row.cells.values() for token in split_numbers(cell) or [""]]
        runs = groupby(tokens, key=lambda token: bool(NUMBER_PATTERN.fullmatch(token)))
        if any(is_number and _could_be_box(list(run)) for is_number, run in runs):
            return True
    return False


def _could_be_box(numbers: Sequence[str]) -> bool:
    """Columns of 0 and 1 are flags."""
    return len(numbers) >= BOX_FIELD_COUNT and not set(numbers) <= {"0", "1"}


def _list_position_columns(table: ImageTable) -> list[str]:
    return [column for column in table.columns if set(_parse_heading(column)) - NON_POSITION_FIELDS]


def _has_text(rows: Sequence[Mapping[str, str]], column: str) -> bool:
    return any(row.get(column, "").strip("0123456789.") for row in rows)


def _has_class_names(rows: Sequence[Mapping[str, str]], column: str, id_column: str) -> bool:
    """Return whether `column` has one distinct name for each value of `id_column`."""
    if normalize_name(column) not in NAME_HEADINGS or not _has_text(rows, column):
        return False
    pairs = {(row.get(id_column), row.get(column)) for row in rows}
    return all(len(set(values)) == len(pairs) for values in zip(*pairs, strict=True))


def _has_qualifier(column: str) -> bool:
    return bool(re.search("norm|rel|归一化", column.casefold()) or PERCENT_PATTERN.search(column))


def _parse_heading(column: str) -> tuple[str, ...]:
    # Brackets may hold the axis, as in 左上角(x), or a unit or a comment.
    for keep_brackets in (True, False):
        heading = QUALIFIER_PATTERN.sub("", normalize_heading(normalize_text(column), keep_brackets))
        heading = heading.replace("横", "x").replace("纵", "y")
        for name in (heading, re.sub(f"^{_BOX}", "", heading)):
            for pattern, fields in FIELDS_BY_PATTERN.items():
                if re.fullmatch(pattern, name):
                    return fields
    return ()
