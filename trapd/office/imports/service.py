"""Reads a file of counts, and stores it in the office's database."""

import time
from collections import Counter
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from trapd.office.db import OfficeDatabase
from trapd.office.db.counts import ImportOutcome
from trapd.office.imports.headings import index_subject_names
from trapd.office.imports.parser import CountParser, ImportOptions, ParsedCounts
from trapd.office.imports.stations import StationResolver
from trapd.utils.sorting import get_match_key
from trapd.utils.table_reader import Sheet, TableError, read_sheets

# SQLite's write lock has no queue: a waiting daemon retries every 0.1 s, so a long import pauses for it.
WRITE_INTERVAL_S = 1.0
WRITE_PAUSE_S = 0.15


def read_counts(
    database: OfficeDatabase, path: Path, options: ImportOptions, sheet_name: str | None = None
) -> ParsedCounts:
    """Return the counts in the file, or raise TableError if any row is invalid or ambiguous."""
    sheets = _select_sheets(path, read_sheets(path), sheet_name)
    stations = StationResolver(database.profiles.list_all())
    subjects = database.counts.list_subjects(date.min, date.max)
    parser = CountParser(options, stations, index_subject_names(subjects, database.labels.load_taxonomy()))
    try:
        return parser.parse_sheets(sheets)
    except TableError as error:
        raise TableError(f"Nothing was imported from {path}.\n{error}") from None


def store_counts(database: OfficeDatabase, parsed: ParsedCounts, is_removal: bool) -> Counter[ImportOutcome]:
    """Store or remove the counts, one station in each transaction. Return the nights with each outcome."""
    write_counts = (
        database.counts.delete_imported_counts if is_removal else database.counts.save_imported_counts
    )
    outcomes = Counter[ImportOutcome]()
    next_pause_s = time.monotonic() + WRITE_INTERVAL_S
    for station_id, nights in parsed.counts.items():
        with database.transaction():
            outcomes += write_counts(station_id, nights)
        if time.monotonic() > next_pause_s:
            time.sleep(WRITE_PAUSE_S)
            next_pause_s = time.monotonic() + WRITE_INTERVAL_S
    return outcomes


def _select_sheets(path: Path, sheets: Sequence[Sheet], name: str | None) -> Sequence[Sheet]:
    if name is None:
        return sheets
    selected = [sheet for sheet in sheets if get_match_key(sheet.name) == get_match_key(name)]
    if not selected:
        names = ", ".join(sheet.name for sheet in sheets) or "none"
        raise TableError(f"{path} has no sheet {name!r}. Its sheets are: {names}.")
    return selected
