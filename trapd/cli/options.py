"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer
from platformdirs import user_cache_path

from trapd.core.detections import MAX_PX_PER_MM, MIN_PX_PER_MM

DEFAULT_CONFIG_PATH = Path("trapd.toml")
DEFAULT_OFFICE_CONFIG_PATH = Path("office.toml")
DATE_FORMATS = ["%Y-%m-%d", "%Y/%m/%d"]
DATE_METAVAR = "YYYY-MM-DD"

ConfigOption = Annotated[Path, typer.Option("--config", metavar="FILE", help="The station's config file.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OfficeConfigOption = Annotated[
    Path, typer.Option("--config", metavar="FILE", help="The office's config file.")
]
AnyConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help="A station's or an office's config file.",
        show_default="trapd.toml or office.toml",
    ),
]
FastOption = Annotated[
    bool, typer.Option("--fast", help="Classify with the small first-stage network alone.")
]
ModelOption = Annotated[
    Path | None, typer.Option("--model", metavar="DIR", help="A bundle to use in place of the starter.")
]


def find_default_config() -> Path:
    is_office = DEFAULT_OFFICE_CONFIG_PATH.exists() and not DEFAULT_CONFIG_PATH.exists()
    return DEFAULT_OFFICE_CONFIG_PATH if is_office else DEFAULT_CONFIG_PATH


def validate_scale(px_per_mm: float | None) -> float | None:
    if px_per_mm is not None and not MIN_PX_PER_MM <= px_per_mm <= MAX_PX_PER_MM:
        raise typer.BadParameter(
            f"{px_per_mm:g} is outside the range of {MIN_PX_PER_MM:g} to {MAX_PX_PER_MM:g} px/mm"
        )
    return px_per_mm


def get_user_engine_directory() -> Path:
    """Return the TensorRT engine cache for commands that run without a station's config."""
    return user_cache_path("trapd") / "engines"
