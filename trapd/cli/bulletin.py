"""`trapd bulletin`"""

from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from trapd.cli.date_options import parse_date_option
from trapd.cli.forecast import TemperaturesOption
from trapd.cli.options import DATE_METAVAR, DEFAULT_OFFICE_CONFIG_PATH, OfficeConfigOption
from trapd.config.loader import load_office_config
from trapd.core.schedule import DAY
from trapd.errors import TrapdError
from trapd.i18n import Language, Translator
from trapd.office.analysis import get_current_date
from trapd.office.bulletin import load_bulletin
from trapd.office.db import open_database
from trapd.reports.bulletin import render_bulletin_text
from trapd.reports.bulletin_workbook import render_bulletin_workbook
from trapd.utils.filesystem import write_atomically


def write_bulletin(
    path: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="The .xlsx workbook to write. The text is printed."),
    ] = None,
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    last_night: Annotated[
        date | None,
        typer.Option(
            "--to",
            parser=parse_date_option,
            metavar=DATE_METAVAR,
            help="The last of the week's seven nights.",
            show_default="the latest night",
        ),
    ] = None,
    temperature_path: TemperaturesOption = None,
    language: Annotated[Language | None, typer.Option("--lang", help="The bulletin's language.")] = None,
) -> None:
    if path and path.suffix.lower() != ".xlsx":
        raise TrapdError(f"{path} must end in .xlsx. To save the text, redirect the output.")
    config = load_office_config(config_path)
    translator = Translator(language or config.office.language)
    yesterday = get_current_date(config.office) - DAY
    if last_night and last_night > yesterday:
        raise TrapdError(f"--to is {last_night}, but the latest finished night is {yesterday}.")
    with open_database(config.office.state_dir) as database, database.snapshot():
        default_night = database.get_latest_night(yesterday) or yesterday
        bulletin = load_bulletin(database, config, last_night or default_night, temperature_path)
        if path:
            write_atomically(path, render_bulletin_workbook(bulletin, translator))
    print(render_bulletin_text(bulletin, translator), end="")
