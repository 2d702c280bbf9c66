"""The station's recent air temperatures, in a file that survives restarts."""

import logging
from datetime import date, datetime, timedelta
from pathlib import Path

from pydantic import BaseModel, ValidationError

from trapd.core.air_temperature import DailyTemperature, summarize_day
from trapd.errors import TrapdError
from trapd.mqtt.temperature_history import HISTORY_DAY_COUNT
from trapd.utils.filesystem import write_atomically

log = logging.getLogger(__name__)
LOG_FILE = "air-temperatures.json"


class _LogContent(BaseModel):
    # The days before `current_day`, in the order in which they ended.
    days: list[DailyTemperature] = []
    current_day: date | None = None
    readings_by_hour: dict[int, list[float]] = {}


class TemperatureLog:
    """One thread adds readings. Others may list the days, since the content is replaced and never mutated."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / LOG_FILE
        self._content = _LogContent()
        try:
            self._content = _LogContent.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            pass
        except (OSError, ValidationError):
            log.warning("%s is unreadable. The log of air temperatures starts again.", self._path)

    def add_reading(self, local_time: datetime, temperature_c: float) -> None:
        content = self._content
        if content.current_day != local_time.date():
            content = _LogContent(
                days=self._summarize_days()[-HISTORY_DAY_COUNT:], current_day=local_time.date()
            )
        readings = [*content.readings_by_hour.get(local_time.hour, ()), temperature_c]
        readings_by_hour = content.readings_by_hour | {local_time.hour: readings}
        self._content = content.model_copy(update={"readings_by_hour": readings_by_hour})
        try:
            write_atomically(self._path, self._content.model_dump_json().encode())
        except (OSError, TrapdError) as error:
            # A failing disk has its own alert, and the readings stay in memory.
            log.debug("Cannot write %s: %s", self._path, error)

    def list_days(self, today: date) -> list[DailyTemperature]:
        """Return the observed days among the `HISTORY_DAY_COUNT` before `today`, in ascending order."""
        first = today - timedelta(HISTORY_DAY_COUNT)
        return sorted(day for day in self._summarize_days() if first <= day.day < today)

    def _summarize_days(self) -> list[DailyTemperature]:
        content = self._content
        latest = summarize_day(content.current_day, content.readings_by_hour) if content.current_day else None
        if latest is None:
            return content.days
        # A day repeats if the clock was set back.
        return [*(day for day in content.days if day.day != latest.day), latest]
