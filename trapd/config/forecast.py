"""The tables of `office.toml` for the forecast."""

from typing import Annotated

from pydantic import AfterValidator, Field, model_validator

from trapd.config.common import ConfigSection
from trapd.core.forecast import DevelopmentModel, StageConstants
from trapd.core.temperature_sources import MAX_AIR_TEMPERATURE_C, MIN_AIR_TEMPERATURE_C

MONTH_COUNT = 12


def _validate_normals(normals_c: list[float]) -> list[float]:
    if len(normals_c) not in (0, MONTH_COUNT):
        raise ValueError(f"list {MONTH_COUNT} temperatures, January first, not {len(normals_c)}")
    return normals_c


AirTemperature = Annotated[float, Field(ge=MIN_AIR_TEMPERATURE_C, le=MAX_AIR_TEMPERATURE_C)]
MinPreovipositionDays = Annotated[
    int, Field(ge=0, le=60, description="The fewest days from the flight to egg laying.")
]
MaxPreovipositionDays = Annotated[
    int, Field(ge=0, le=60, description="The most days from the flight to egg laying.")
]
Threshold = Annotated[float, Field(ge=0, le=25, description="The stage develops above this temperature.")]
DegreeDays = Annotated[
    float, Field(ge=0, le=2000, description="The degree-days that the stage takes. 0 gives no forecast.")
]
UpperLimit = Annotated[
    float, Field(gt=25, le=45, description="Development is no faster above this temperature.")
]
Source = Annotated[str, Field(description="Where these constants come from. It is shown with the forecast.")]


class ForecastSection(ConfigSection):
    """Air temperatures for the forecast, besides those that stations measure."""

    temperatures: str = Field(
        default="",
        description="A CSV or XLSX file of daily temperatures, with the columns date and mean_c, or date, "
        "min_c and max_c. A relative path starts at this file.",
    )
    normals_c: Annotated[list[AirTemperature], AfterValidator(_validate_normals)] = Field(
        default=[],
        description="The twelve monthly mean temperatures, January first, for days with no other value.",
    )


class SpeciesSection(ConfigSection):
    """The white-backed planthopper's development."""

    min_preoviposition_days: MinPreovipositionDays = 4
    max_preoviposition_days: MaxPreovipositionDays = 5
    egg_threshold_c: Threshold = 10.2
    egg_degree_days: DegreeDays = 122.0
    nymph_threshold_c: Threshold = 12.3
    nymph_degree_days: DegreeDays = 156.3
    upper_limit_c: UpperLimit = 30.0
    source: Source = (
        "Park et al. 2013, doi:10.5656/KSAE.2013.02.1.070; days to laying: Fukuoka's plant protection guide"
    )

    def build_model(self) -> DevelopmentModel | None:
        """Return None if a stage has no degree-days."""
        if not (self.egg_degree_days and self.nymph_degree_days):
            return None
        return DevelopmentModel(
            min_preoviposition_days=self.min_preoviposition_days,
            max_preoviposition_days=self.max_preoviposition_days,
            egg=StageConstants(self.egg_threshold_c, self.upper_limit_c, self.egg_degree_days),
            nymph=StageConstants(self.nymph_threshold_c, self.upper_limit_c, self.nymph_degree_days),
            source=self.source,
        )

    @model_validator(mode="after")
    def _require_ordered_days(self) -> "SpeciesSection":
        if self.min_preoviposition_days > self.max_preoviposition_days:
            raise ValueError(
                f"min_preoviposition_days ({self.min_preoviposition_days}) must not exceed "
                f"max_preoviposition_days ({self.max_preoviposition_days})"
            )
        return self


class BrownSection(SpeciesSection):
    """The brown planthopper's development. Its degree-days are derived from durations at 25 °C."""

    max_preoviposition_days: MaxPreovipositionDays = 4
    # 9 days at 25 °C. The threshold is assumed to be that of instars 1 to 3.
    egg_threshold_c: Threshold = 12.2
    egg_degree_days: DegreeDays = 115.2
    # 14 days at 25 °C.
    nymph_threshold_c: Threshold = 12.2
    nymph_degree_days: DegreeDays = 179.2
    source: Source = (
        "Derived from durations at 25 °C (Fukuoka's plant protection guide) and the threshold of young "
        "nymphs (ESA 2001, paper 3564)"
    )


class SmallBrownSection(SpeciesSection):
    """The small brown planthopper's development. It has no forecast until you enter trusted constants."""

    egg_degree_days: DegreeDays = 0.0
    nymph_threshold_c: Threshold = 10.7
    nymph_degree_days: DegreeDays = 238.1
    source: Source = ""


class DevelopmentConfig(ConfigSection):
    """Each species' development, by its label."""

    brown: BrownSection = BrownSection()
    white_backed: SpeciesSection = SpeciesSection()
    small_brown: SmallBrownSection = SmallBrownSection()

    def build_models(self) -> dict[str, DevelopmentModel]:
        """Return the models of the species that have constants."""
        return {label: model for label, section in self if (model := section.build_model())}
