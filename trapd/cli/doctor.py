"""`trapd doctor`"""

import typer

from trapd.cli.options import AnyConfigOption, find_default_config
from trapd.config.loader import load_any_config
from trapd.config.office import OfficeConfig
from trapd.office.diagnostics import run_office_diagnostics
from trapd.station.diagnostics import run_diagnostics


def diagnose_station(config_path: AnyConfigOption = None) -> None:
    config = load_any_config(config_path or find_default_config())
    diagnostics = (
        run_office_diagnostics(config) if isinstance(config, OfficeConfig) else run_diagnostics(config)
    )
    exit_status = 0
    # Each result is printed as it arrives, because a check can take several seconds to time out.
    for diagnostic in diagnostics:
        print(diagnostic.format_line(), flush=True)
        if diagnostic.status == "failed":
            exit_status = 1
    raise typer.Exit(exit_status)
