"""A daemon's config in effect, which the office's settings change while it runs."""

import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import date

from trapd.config.overrides import (
    Settings,
    apply_settings,
    format_settings,
    load_schedule,
    load_usable_settings,
    save_settings,
)
from trapd.config.station import StationConfig
from trapd.core.schedule import Schedule
from trapd.errors import TrapdError

log = logging.getLogger(__name__)
# The shortest `[sweep] interval_s` that the office may set, unless the config file's is below it too.
MIN_RIG_INTERVAL_S = 600
MIN_FIXED_CAMERA_INTERVAL_S = 60
# Sunset and sunrise have their extremes near these nights.
_SAMPLE_NIGHTS = tuple(date(2028, month, 21) for month in (3, 6, 9, 12))


class LiveConfig:
    """Any thread may read it. Only the receiver's may change it."""

    def __init__(
        self, file_config: StationConfig, on_change: Callable[[StationConfig, Schedule], None]
    ) -> None:
        """`on_change` must pass the config to the services, and copy the new schedule into `schedule`."""
        self._file_config = file_config
        self._on_change = on_change
        self.settings = load_usable_settings(file_config)
        self._config = self.build_config(self.settings)
        # While a model is being installed: the config that follows if that succeeds.
        self.next_config: StationConfig | None = None
        # The one instance that all services share.
        self.schedule = load_schedule(self._config)
        if self.settings:
            self._log_settings()

    def get_config(self) -> StationConfig:
        return self._config

    def get_model_config(self) -> StationConfig:
        """Return the config whose thresholds a model that becomes active now must fit."""
        return self.next_config or self._config

    def build_config(self, settings: Settings) -> StationConfig:
        """Return the config that `settings` would give, or raise TrapdError."""
        return apply_settings(self._file_config, settings)

    def ignore_stored_thresholds(self) -> bool:
        """Use the config file's, and return whether the office had set any. Call this only at the start."""
        if "thresholds" not in self.settings:
            return False
        log.warning("No model loads with the office's thresholds, so the config file's apply.")
        self.settings = {key: value for key, value in self.settings.items() if key != "thresholds"}
        self._config = self.build_config(self.settings)
        return True

    def replace_settings(self, settings: Settings, now_s: float | None) -> None:
        """Store and apply `settings`, or raise and change nothing. `now_s` is None if the time is unknown."""
        config = self.build_config(settings)
        _validate_interval(self._file_config, config.sweep.interval_s)
        if "windows" in settings:
            _validate_windows(config)
        schedule = replace(config.build_schedule(), change=self.schedule.change)
        # A directory's schedule only describes another trap, and so holds for the whole night.
        if schedule != self.schedule and now_s is not None and not config.is_directory:
            schedule.change = self.schedule.record_change(now_s)
        save_settings(config, settings, schedule.change)
        self.settings = settings
        self._config = config
        self._on_change(config, schedule)
        self._log_settings()

    def _log_settings(self) -> None:
        log.info("The office overrides the config file with %s", format_settings(self.settings) or "nothing")


def _validate_interval(file_config: StationConfig, interval_s: float) -> None:
    min_interval_s = MIN_RIG_INTERVAL_S if file_config.plc else MIN_FIXED_CAMERA_INTERVAL_S
    if not file_config.is_directory and interval_s < min_interval_s <= file_config.sweep.interval_s:
        raise TrapdError(
            f"interval_s is {interval_s:g} s; the office may set no less than {min_interval_s} s at this "
            "station. Set a shorter interval in the station's own config."
        )


def _validate_windows(config: StationConfig) -> None:
    """Raise TrapdError if the station would never sweep, and so would never report a missed night."""
    if not any(map(config.build_schedule().get_spans, _SAMPLE_NIGHTS)):
        raise TrapdError(
            f"windows is {config.schedule.windows}, and none of them ends after it starts at this station. "
            "A night runs from noon to noon."
        )
