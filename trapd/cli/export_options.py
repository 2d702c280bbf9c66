"""The arguments that `trapd export` and `trapd fleet export` share."""

from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from trapd.cli.date_options import parse_date_option
from trapd.cli.options import DATE_METAVAR

OutputDirectory = Annotated[Path, typer.Argument(metavar="DIR", help="The directory to create.")]
FirstNightOption = Annotated[
    date | None,
    typer.Option("--from", parser=parse_date_option, metavar=DATE_METAVAR, help="The first night to export."),
]
