"""The `--from` and `--to` options."""

from contextlib import suppress
from datetime import date, datetime
from typing import Annotated

import typer

from trapd.cli.options import DATE_FORMATS, DATE_METAVAR
from trapd.errors import TrapdError

MIN_YEAR = 1950
MAX_YEAR = 2999


def parse_date_option(text: str) -> date:
    for date_format in DATE_FORMATS:
        with suppress(ValueError):
            day = datetime.strptime(text, date_format).date()  # noqa: DTZ007
            if MIN_YEAR <= day.year <= MAX_YEAR:
                return day
    raise typer.BadParameter(f"{text!r} must be a date such as 2027-07-01, from {MIN_YEAR} to {MAX_YEAR}")


def validate_date_range(first: date | None, last: date | None) -> None:
    if first and last and first > last:
        raise TrapdError(f"--from {first} is after --to {last}.")


FirstNightOption = Annotated[
    date | None,
    typer.Option(
        "--from",
        parser=parse_date_option,
        metavar=DATE_METAVAR,
        help="The first night.",
        show_default="the season's first",
    ),
]
LastNightOption = Annotated[
    date | None,
    typer.Option(
        "--to",
        parser=parse_date_option,
        metavar=DATE_METAVAR,
        help="The last night.",
        show_default="the latest",
    ),
]
