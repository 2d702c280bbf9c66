"""Reads `--label-table`: each label's group, and the Chinese and scientific names of labels and groups."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from trapd.core.labels import (
    BUILTIN_TAXONOMY,
    MAX_CHINESE_NAME_LENGTH,
    MAX_SCIENTIFIC_NAME_LENGTH,
    SubjectInfo,
)
from trapd.utils.table_cells import format_cell, normalize_heading
from trapd.utils.table_reader import TableError, read_sheets
from trapd_training.tasks.label_groups import normalize_group

# By column, as `normalize_heading` returns them.
_HEADINGS = {
    "label": ("label", "name", "标签", "类别"),
    "group": ("group", "pestgroup", "类群", "分组", "组"),
    "chinese_name": ("chinesename", "chinese", "中文名", "中文名称"),
    "scientific_name": ("scientificname", "latinname", "学名", "拉丁名", "拉丁学名"),
}
_MAX_LENGTHS = {"chinese_name": MAX_CHINESE_NAME_LENGTH, "scientific_name": MAX_SCIENTIFIC_NAME_LENGTH}


def read_label_table(path: Path | None) -> dict[str, SubjectInfo]:
    """Return each row's entry. A row with a group and no label names that group."""
    taxonomy: dict[str, SubjectInfo] = {}
    group_by_key: dict[str, str] = {}
    for row_number, row in _read_rows(path) if path else ():
        # Spreadsheets capitalize the first letter of some cells.
        row["group"] = group_by_key.setdefault(row["group"].casefold(), normalize_group(row["group"]))
        subject = row["label"] or row["group"]
        info = SubjectInfo(row["group"], row["chinese_name"] or None, row["scientific_name"] or None)
        problem = _find_problem(subject, row)
        if taxonomy.setdefault(subject, info) != info:
            problem = f"{subject} has another row that differs"
        if problem:
            raise TableError(f"{path}, row {row_number}: {problem}.")
    return taxonomy


def _read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the number and the cells of each row below the headings that is not blank."""
    rows = enumerate((row for sheet in read_sheets(path)[:1] for row in sheet.rows), 1)
    for _, cells in rows:
        indices = {
            column: index
            for index, cell in enumerate(cells)
            for column, headings in _HEADINGS.items()
            if normalize_heading(cell) in headings
        }
        if indices.keys() >= {"label", "group"}:
            break
    else:
        raise TableError(f"{path} has no columns label and group. Its headings are: {', '.join(_HEADINGS)}.")
    for row_number, cells in rows:
        row = dict.fromkeys(_HEADINGS, "")
        row |= {name: format_cell(cells[index]) for name, index in indices.items() if index < len(cells)}
        if any(row.values()):
            yield row_number, row


def _find_problem(subject: str, row: Mapping[str, str]) -> str | None:
    if not row["group"]:
        return "group is blank. Give a pest group, or `other` for an insect that is not a pest"
    if subject in BUILTIN_TAXONOMY and row["group"] != BUILTIN_TAXONOMY[subject].group:
        return f"group is {row['group']}, but {subject} is always in {BUILTIN_TAXONOMY[subject].group}"
    for column, max_length in _MAX_LENGTHS.items():
        if len(row[column]) > max_length:
            return f"{column} has {len(row[column])} characters; the maximum is {max_length}"
    return None
