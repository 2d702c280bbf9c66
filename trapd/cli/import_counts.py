"""`trapd import`"""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from trapd.cli.options import DEFAULT_OFFICE_CONFIG_PATH, OfficeConfigOption
from trapd.config.loader import load_office_config
from trapd.i18n import format_count
from trapd.office.analysis import get_current_date
from trapd.office.db import DATABASE_FILE, initialize_database, open_database
from trapd.office.db.counts import ImportOutcome
from trapd.office.imports.parser import ImportOptions, ParsedCounts
from trapd.office.imports.service import read_counts, store_counts
from trapd.utils.filesystem import lock_state_directory
from trapd.utils.table_cells import DateOrder

MAX_LISTED_NAME_COUNT = 20
_OUTCOME_TEXTS: dict[ImportOutcome, str] = {
    "added": "added",
    "updated": "updated from an earlier import",
    "removed": "removed",
    "unchanged": "unchanged",
    "superseded": "not used, because the station observed them",
}


def import_counts(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A CSV or XLSX file of counts.")],
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    station: Annotated[
        str | None,
        typer.Option("--station", metavar="NAME", help="The station, if the table has no column for it."),
    ] = None,
    has_station_columns: Annotated[
        bool, typer.Option("--station-columns", help="The headings are stations, also those that are new.")
    ] = False,
    species: Annotated[
        str | None,
        typer.Option("--species", metavar="NAME", help="The species, if the table does not name it."),
    ] = None,
    sheet_name: Annotated[
        str | None, typer.Option("--sheet", metavar="NAME", help="Read only this sheet of the workbook.")
    ] = None,
    year: Annotated[
        int | None, typer.Option("--year", min=1950, max=2199, help="The year of dates that have none.")
    ] = None,
    date_order: Annotated[
        DateOrder | None, typer.Option("--date-order", help="The order in dates such as 03/07/25.")
    ] = None,
    has_morning_dates: Annotated[
        bool, typer.Option("--morning-dates", help="Each date is the morning after its night.")
    ] = False,
    is_dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what the file holds, and store nothing.")
    ] = False,
    is_removal: Annotated[
        bool, typer.Option("--remove", help="Remove the counts that this file imported.")
    ] = False,
) -> None:
    office = load_office_config(config_path).office
    today = get_current_date(office)
    options = ImportOptions(today, station, year, date_order, has_morning_dates, species, has_station_columns)
    if not (office.state_dir / DATABASE_FILE).exists():
        with lock_state_directory(office.state_dir, "office"):
            initialize_database(office.state_dir)
    with open_database(office.state_dir) as database:
        parsed = read_counts(database, path, options, sheet_name)
        _print_contents(parsed)
        if is_dry_run:
            print("Nothing was stored, because of --dry-run.")
        else:
            outcomes = store_counts(database, parsed, is_removal)
            texts = [f"{outcomes[key]:,} {text}" for key, text in _OUTCOME_TEXTS.items() if outcomes[key]]
            print(f"Nights: {'; '.join(texts)}.")
        connected_ids = {record.station_id for record in database.list_stations()}
    if not is_removal:
        _print_unknown_stations(
            [station_id for station_id in parsed.counts if station_id not in connected_ids]
        )


def _print_contents(parsed: ParsedCounts) -> None:
    nights = [night for station_nights in parsed.counts.values() for night in station_nights]
    totals = Counter[str]()
    for station_nights in parsed.counts.values():
        for counts in station_nights.values():
            totals.update(counts)
    print(
        f"Read {format_count(len(nights), 'night')} of {format_count(len(parsed.counts), 'station')}, "
        f"from {min(nights)} to {max(nights)}."
    )
    print(f"Totals: {'; '.join(f'{subject} {total:,}' for subject, total in sorted(totals.items()))}.")
    for description in parsed.ignored[:MAX_LISTED_NAME_COUNT]:
        print(f"Ignored {description}.")
    if len(parsed.ignored) > MAX_LISTED_NAME_COUNT:
        print(f"Ignored {len(parsed.ignored) - MAX_LISTED_NAME_COUNT:,} more columns, rows or sheets.")


def _print_unknown_stations(names: Collection[str]) -> None:
    if names:
        listed = sorted(names)[:MAX_LISTED_NAME_COUNT]
        suffix = f" and {len(names) - len(listed):,} more" if len(names) > len(listed) else ""
        print(
            f"No connected station has these ids or names: {', '.join(listed)}{suffix}. Each is listed as a "
            "station of its own, until one connects with that id or [station] name."
        )
