"""The daily air temperatures in a health message. They are sent as columns, which saves mobile data."""

from collections.abc import Sequence
from datetime import date, timedelta

from pydantic import Field

from trapd.core.air_temperature import DailyTemperature
from trapd.mqtt.payload import Payload

HISTORY_DAY_COUNT = 60


class TemperatureHistory(Payload):
    """Air temperatures by local date. A day with readings in fewer than 20 hours is null."""

    first: date = Field(description="The date of the first item of each list.")
    min_c: list[float | None] = Field(description="Each day's lowest reading.")
    mean_c: list[float | None] = Field(description="Each day's mean of its hourly means.")
    max_c: list[float | None] = Field(description="Each day's highest reading.")

    @classmethod
    def from_days(cls, days: Sequence[DailyTemperature]) -> "TemperatureHistory":
        """Return the history of `days`, which must not be empty."""
        by_date = {day.day: day for day in days}
        first = min(by_date)
        rows = [by_date.get(first + timedelta(offset)) for offset in range((max(by_date) - first).days + 1)]
        return cls(
            first=first,
            min_c=[row.min_c if row else None for row in rows],
            mean_c=[row.mean_c if row else None for row in rows],
            max_c=[row.max_c if row else None for row in rows],
        )

    def list_days(self) -> list[DailyTemperature]:
        """Return the observed days, in ascending order."""
        rows = enumerate(zip(self.min_c, self.mean_c, self.max_c, strict=True))
        return [
            DailyTemperature(self.first + timedelta(offset), min_c, mean_c, max_c)
            for offset, (min_c, mean_c, max_c) in rows
            if min_c is not None and mean_c is not None and max_c is not None
        ]
