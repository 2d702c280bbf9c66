"""Table output with Rich."""

import sys
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

# Wide enough that no cell wraps when the output is piped.
PIPE_WIDTH = 1000


def create_table(
    text_columns: Sequence[str], number_columns: Sequence[str] = (), show_header: bool = True
) -> Table:
    """Return a borderless table with left-aligned `text_columns`, then right-aligned `number_columns`."""
    return Table(
        *(Column(heading, overflow="fold") for heading in text_columns),
        *(Column(heading, justify="right") for heading in number_columns),
        box=None,
        pad_edge=False,
        show_header=show_header,
    )


def print_table(table: Table) -> None:
    """Print `table` to stdout. Its cells are plain text, and are not parsed as markup."""
    width = None if sys.stdout.isatty() else PIPE_WIDTH
    Console(width=width, markup=False, emoji=False, highlight=False).print(table)
