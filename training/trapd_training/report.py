"""Renders report sections for the terminal, and as HTML, Markdown and JSON."""

import html
import json
import math
import re
import sys
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import rich.box
import rich.table
from jinja2 import Environment
from rich.console import Console
from rich.text import Text
from tqdm import tqdm

from trapd.utils.arrays import ImageArray
from trapd.vision.image_io import encode_jpeg

T = TypeVar("T")

JPEG_QUALITY = 88
# Rich truncates the cells of a table that is wider than its console.
CONSOLE_WIDTH = 10_000


@dataclass(frozen=True)
class Table:
    """The title, each row's first cell and the other column names are the keys of the `--json` output."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    @classmethod
    def from_named_rows(
        cls, title: str, rows: Mapping[str, Mapping[str, object]], name_column: str = ""
    ) -> "Table":
        """Create a table from cells that are keyed by row name and column name. `rows` must not be empty."""
        columns = list(next(iter(rows.values())))
        cell_rows = [[name, *(cells[column] for column in columns)] for name, cells in rows.items()]
        return cls(title, [name_column, *columns], cell_rows)


@dataclass(frozen=True)
class Gallery:
    title: str
    # (image, caption)
    images: Sequence[tuple[ImageArray, str]]


# A string is a paragraph.
ReportSection = Table | Gallery | str


def track_progress(items: Sequence[T], description: str) -> Iterable[T]:
    """Iterate over `items`, with a progress bar if stderr is a terminal."""
    progress_bar: Iterable[T] = tqdm(items, description, leave=False, disable=None, unit="")
    return progress_bar


def publish_report(title: str, sections: Sequence[ReportSection], path: Path, as_json: bool = False) -> None:
    """Write a self-contained HTML report to `path`, and print its tables and paragraphs.

    With `as_json`, the tables go to stdout as JSON and the paragraphs to stderr.
    """
    page = _render_html(title, sections)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, "utf-8", "backslashreplace")
    if as_json:
        sys.stderr.writelines(f"{section}\n" for section in sections if isinstance(section, str))
        print(json.dumps(convert_tables_to_dict(sections)))
    else:
        print_sections([*sections, f"Wrote {path}"])


def print_sections(sections: Sequence[ReportSection]) -> None:
    """Print the tables and paragraphs."""
    console = Console(width=CONSOLE_WIDTH)
    for section in sections:
        if isinstance(section, str):
            print(section)
        elif isinstance(section, Table):
            print(f"\n{section.title}")
            console.print(_create_rich_table(section))


def format_markdown(sections: Sequence[ReportSection]) -> str:
    """Return the tables and paragraphs as Markdown."""
    blocks = []
    for section in sections:
        if isinstance(section, str):
            blocks.append(html.escape(section, quote=False))
        elif isinstance(section, Table):
            separator = "|---" * len(section.header) + "|"
            lines = [
                _format_markdown_row(section.header),
                separator,
                *map(_format_markdown_row, section.rows),
            ]
            blocks += [f"## {section.title}", "\n".join(lines)]
    return "".join(f"{block}\n\n" for block in blocks)


def convert_tables_to_dict(sections: Sequence[ReportSection]) -> dict[str, Any]:
    """Return the cells of the tables, keyed by title, row name and column name."""
    return {
        section.title: {
            str(row_name): dict(zip(section.header[1:], map(_to_builtin, cells), strict=True))
            for row_name, *cells in section.rows
        }
        for section in sections
        if isinstance(section, Table)
    }


def format_cell(value: object) -> str:
    value = _to_builtin(value)
    if value is None:
        return "–"
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def _to_builtin(value: object) -> object:
    """Convert a NumPy scalar to a Python one, and NaN to None."""
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and math.isnan(value) else value


def _create_rich_table(table: Table) -> rich.table.Table:
    # Wrapping each cell in `Text` keeps Rich from parsing a label as markup.
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False)
    for index, name in enumerate(table.header):
        rich_table.add_column(Text(name), justify="left" if index == 0 else "right")
    for row in table.rows:
        rich_table.add_row(*(Text(format_cell(value)) for value in row))
    return rich_table


def _format_markdown_row(cells: Sequence[object]) -> str:
    escaped_cells = (re.sub(r"([|<\[\\])", r"\\\1", format_cell(cell)) for cell in cells)
    return f"| {' | '.join(escaped_cells)} |"


def _encode_base64_jpeg(image: ImageArray) -> str:
    return b64encode(encode_jpeg(image, JPEG_QUALITY)).decode()


def _render_html(title: str, sections: Sequence[ReportSection]) -> str:
    environment = Environment(autoescape=True)
    environment.filters |= {"format_cell": format_cell, "encode_base64_jpeg": _encode_base64_jpeg}
    template = (resources.files("trapd_training") / "report.html").read_text("utf-8")
    return environment.from_string(template).render(title=title, sections=sections)
