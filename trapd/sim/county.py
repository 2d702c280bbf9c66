"""A simulated county: the messages that twelve stations publish over two seasons. No image is counted."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from functools import partial
from importlib.metadata import version
from typing import NamedTuple
from uuid import uuid4
from zoneinfo import ZoneInfo

import numpy as np
from numpy.random import Generator

from trapd.core.air_temperature import DailyTemperature
from trapd.core.alert_rules import FIRST_ARRIVAL, PestRules, evaluate_pest_rules
from trapd.core.alerts import Alert
from trapd.core.faults import Component, Fault, FaultCode
from trapd.core.night_counts import Counts
from trapd.core.periods import list_periods
from trapd.core.schedule import DAY, Season
from trapd.mqtt.message_parts import EffortInfo, FaultInfo
from trapd.mqtt.messages import (
    AlertMessage,
    HealthMessage,
    NightMessage,
    OpenAlert,
    StatusMessage,
)
from trapd.mqtt.temperature_history import HISTORY_DAY_COUNT, TemperatureHistory
from trapd.mqtt.validation import StationMessage

TIMEZONE = "Asia/Shanghai"
SEASON = "05-01 to 10-15"
NORMALS_C = [5.2, 7.6, 11.8, 17.8, 22.6, 26.1, 29.2, 28.4, 24.3, 18.9, 13.1, 7.5]
MODEL_ID = "simulated"
# The mean count of a night with no migration.
BACKGROUND_COUNTS = {
    "brown": 2.0,
    "white_backed": 3.0,
    "small_brown": 3.0,
    "other_planthopper": 2.0,
    "other_insect": 45.0,
}
PEST_LABELS = ("brown", "white_backed", "small_brown", "other_planthopper")
PEST_RULES = PestRules({"brown": 300, "white_backed": 300}, surge_factor=5, surge_min_count=250)
MIN_CONFIRMED_COUNT = 15
BASELINE_NIGHT_COUNT = 7
MISSED_PROBABILITY = 0.03
RAIN_PROBABILITY = 0.04
PLANNED_MINUTES = 600
SWEEP_COUNT = 20
_RAIN_FAULT = Fault(FaultCode.RAIN, "Rain kept the lamp off for part of the night.")
_OUTAGE_FAULT = Fault(FaultCode.NOT_RUNNING, "The station was not running.")
_FOG_FAULT = Fault(FaultCode.LOW_CONTRAST, "The frames have too little contrast.", "Clean the lens.")


class _Wave(NamedTuple):
    label: str
    month: int
    day: int
    # At an average station.
    peak_count: float


class _Site(NamedTuple):
    station_id: str
    name: str
    latitude: float
    longitude: float
    # The station's catch, relative to the average.
    catch_factor: float = 1.0
    # The number of latest nights for which it has sent nothing.
    silent_night_count: int = 0
    has_fogged_lens: bool = False
    is_solar: bool = False


_WAVES_LAST_YEAR = (
    _Wave("white_backed", 6, 14, 160),
    _Wave("white_backed", 7, 8, 520),
    _Wave("white_backed", 8, 1, 140),
    _Wave("brown", 7, 24, 150),
    _Wave("brown", 8, 27, 900),
    _Wave("brown", 9, 21, 1500),
    _Wave("small_brown", 6, 2, 70),
)
_WAVES_THIS_YEAR = (
    _Wave("white_backed", 6, 9, 240),
    _Wave("white_backed", 7, 4, 850),
    _Wave("white_backed", 7, 27, 430),
    _Wave("brown", 7, 15, 170),
    _Wave("brown", 8, 6, 310),
    _Wave("small_brown", 5, 29, 60),
)
# The villages are fictitious.
_SITES = (
    _Site("donggang", "东港 Donggang", 28.31, 113.42, 1.5),
    _Site("xihu", "西湖 Xihu", 28.27, 112.96, 0.7),
    _Site("nantang", "南塘 Nantang", 28.04, 113.17, 1.7),
    _Site("beiling", "北岭 Beiling", 28.46, 113.14, 0.4, is_solar=True),
    _Site("qingshan", "青山 Qingshan", 28.39, 113.31, 0.6),
    _Site("baishui", "白水 Baishui", 28.13, 113.36, 1.2, silent_night_count=3),
    _Site("shiqiao", "石桥 Shiqiao", 28.22, 113.19, 1.0),
    _Site("longtan", "龙潭 Longtan", 28.09, 113.01, 1.3),
    _Site("meilin", "梅林 Meilin", 28.37, 113.03, 0.5, has_fogged_lens=True),
    _Site("hekou", "河口 Hekou", 28.19, 113.48, 1.1),
    _Site("zhuyuan", "竹园 Zhuyuan", 28.32, 113.17, 0.8),
    _Site("jintian", "金田 Jintian", 27.98, 113.32, 0.9),
)


@dataclass
class SimulatedStation:
    nights: list[NightMessage] = field(default_factory=list)
    # The alerts, then the health and the status.
    state_messages: list[StationMessage] = field(default_factory=list)


def get_simulated_time(today: date) -> datetime:
    """Return the county's time: the morning of the latest 8 August, when a migration has just peaked."""
    year = today.year if today >= date(today.year, 8, 8) else today.year - 1
    return datetime(year, 8, 8, 8, 30, tzinfo=ZoneInfo(TIMEZONE))


def simulate_county(now: datetime, seed: int = 0) -> list[SimulatedStation]:
    """Return what each station has published by `now`, which is from `get_simulated_time`."""
    rng = np.random.default_rng(seed)
    temperatures = _simulate_temperatures(now.date(), rng)
    return [_simulate_station(site, now, temperatures, rng) for site in _SITES]


def _simulate_station(
    site: _Site, now: datetime, temperatures: TemperatureHistory, rng: Generator
) -> SimulatedStation:
    last_seen = now - site.silent_night_count * DAY - timedelta(minutes=int(rng.integers(1, 14)))
    season = Season.from_string(SEASON)
    station = SimulatedStation()
    for year, waves in ((now.year - 1, _WAVES_LAST_YEAR), (now.year, _WAVES_THIS_YEAR)):
        last_night = min(date(year, *season.last), last_seen.date() - DAY)
        nights = [period.first for period in list_periods("night", date(year, *season.first), last_night)]
        counts = _simulate_counts(nights, waves, site.catch_factor, rng)
        for index, night in enumerate(nights):
            # The latest nights have no random gaps, so that each station has something to audit.
            fault = _draw_fault(rng) if night < now.date() - 3 * DAY else None
            if site.has_fogged_lens and night == now.date() - DAY:
                fault = _FOG_FAULT
            night_counts = {label: values[index] for label, values in counts.items()}
            station.nights.append(_build_night(site, night, night_counts, fault, now))
    alerts = list(_generate_alerts(site, station.nights))
    station.state_messages += alerts
    station.state_messages.append(_build_health(site, last_seen, alerts, temperatures, rng))
    station.state_messages.append(_build_status(site, last_seen))
    return station


def _simulate_counts(
    nights: Sequence[date], waves: Sequence[_Wave], catch_factor: float, rng: Generator
) -> dict[str, list[int]]:
    """Return each label's nightly counts: Poisson draws around Gaussian waves, with log-normal noise."""
    means = {label: np.full(len(nights), count) for label, count in BACKGROUND_COUNTS.items()}
    for wave in waves:
        center = (date(nights[0].year, wave.month, wave.day) - nights[0]).days + rng.normal(0, 0.5)
        offsets = (np.arange(len(nights)) - center) / rng.uniform(1.1, 1.9)
        means[wave.label] += wave.peak_count * rng.lognormal(0, 0.25) * np.exp(-0.5 * offsets**2)
    return {
        label: rng.poisson(catch_factor * values * rng.lognormal(0, 0.18, len(nights))).tolist()
        for label, values in means.items()
    }


def _draw_fault(rng: Generator) -> Fault | None:
    draw = rng.random()
    if draw < MISSED_PROBABILITY:
        return _OUTAGE_FAULT
    return _RAIN_FAULT if draw < MISSED_PROBABILITY + RAIN_PROBABILITY else None


def _build_night(
    site: _Site, night: date, true_counts: Mapping[str, int], fault: Fault | None, now: datetime
) -> NightMessage:
    is_missed = fault is _OUTAGE_FAULT
    observed_fraction = 0 if is_missed else 0.5 if fault else 1
    counts = {label: round(count * observed_fraction) for label, count in true_counts.items()}
    groups = {"planthopper": sum(counts[label] for label in PEST_LABELS), "other": counts["other_insect"]}

    def build_intervals(values: Mapping[str, int]) -> dict[str, tuple[int, int | None] | None]:
        return {
            name: None if is_missed else (round(0.85 * count), None if fault else round(1.15 * count) + 3)
            for name, count in values.items()
        }

    return NightMessage(
        station=site.station_id,
        time=datetime.combine(night + DAY, time(6), now.tzinfo),
        night=night,
        revision=1,
        status="missed" if is_missed else "partial" if fault else "complete",
        method="live",
        counts=dict.fromkeys(counts) if is_missed else dict(counts),
        groups=dict.fromkeys(groups) if is_missed else dict(groups),
        is_lower_bound=fault is not None,
        intervals=build_intervals(counts),
        group_intervals=build_intervals(groups),
        calibration_source="bundle",
        site_audited=False,
        reviewed=0,
        model_counts=None,
        confirmed_labels=[name for name, count in (groups | counts).items() if count >= MIN_CONFIRMED_COUNT],
        carried_over={},
        incomplete_reasons=[FaultInfo.from_fault(fault)] if fault else [],
        plate_changed=False,
        effort=EffortInfo(
            planned_minutes=PLANNED_MINUTES,
            lamp_minutes=round(PLANNED_MINUTES * observed_fraction),
            rain_minutes=PLANNED_MINUTES // 2 if fault is _RAIN_FAULT else 0,
            sweeps=0 if is_missed else SWEEP_COUNT,
            complete_sweeps=round(SWEEP_COUNT * observed_fraction),
            coverage=0 if is_missed else 1,
            clock_trusted=True,
        ),
        model=None if is_missed else MODEL_ID,
        runtime=None if is_missed else MODEL_ID,
    )


def _generate_alerts(site: _Site, nights: Sequence[NightMessage]) -> Iterator[AlertMessage]:
    """Yield the alerts of the latest night, by the station's own rules."""
    *earlier, latest = [night for night in nights if night.status != "missed"]
    baseline = [_get_counts(night) for night in earlier[-BASELINE_NIGHT_COUNT:]]
    build_message = partial(AlertMessage.from_alert, station=site.station_id, time=latest.time)
    for alert in evaluate_pest_rules(PEST_RULES, _get_counts(latest), latest.confirmed_labels, baseline):
        if alert.code != FIRST_ARRIVAL:
            yield build_message(alert, str(uuid4()), latest.night)
    if site.has_fogged_lens:
        code = _FOG_FAULT.code.value
        alert = Alert(
            Component.CAMERA.value, "critical", _FOG_FAULT.cause, _FOG_FAULT.action, fault_code=code
        )
        yield build_message(alert, str(uuid4()), None)


def _get_counts(night: NightMessage) -> Counts:
    return Counts(
        {label: count or 0 for label, count in night.counts.items()},
        {group: count or 0 for group, count in night.groups.items()},
    )


def _simulate_temperatures(today: date, rng: Generator) -> TemperatureHistory:
    days = []
    anomaly_c = 0.0
    for age_days in range(HISTORY_DAY_COUNT, 0, -1):
        day = today - age_days * DAY
        anomaly_c = 0.7 * anomaly_c + rng.normal(0, 1)
        mean_c = round(NORMALS_C[day.month - 1] + anomaly_c, 1)
        days.append(DailyTemperature(day, round(mean_c - 4, 1), mean_c, round(mean_c + 4, 1)))
    return TemperatureHistory.from_days(days)


def _build_health(
    site: _Site,
    sent_at: datetime,
    alerts: Sequence[AlertMessage],
    temperatures: TemperatureHistory,
    rng: Generator,
) -> HealthMessage:
    return HealthMessage(
        station=site.station_id,
        time=sent_at,
        version=version("trapd"),
        uptime_s=int(rng.integers(3, 90)) * 86_400,
        clock="network",
        next_sweep=sent_at.replace(hour=19, minute=30),
        free_mb=int(rng.integers(9_000, 48_000)),
        temperature_c=round(rng.uniform(44, 58)),
        pending_message_count=0,
        open_alerts=[alert.code for alert in alerts if alert.night is None],
        alerts=[OpenAlert.from_message(alert, is_acknowledged=False) for alert in alerts],
        model=MODEL_ID,
        runtime=MODEL_ID,
        name=site.name,
        latitude=site.latitude,
        longitude=site.longitude,
        air_temperature_c=round(rng.uniform(26, 29), 1),
        supply_voltage_v=round(rng.uniform(12.3, 13.1), 1),
        signal_dbm=round(rng.uniform(-98, -66)),
        temperature_history=None if site.silent_night_count or site.is_solar else temperatures,
        accepts_reviews=True,
    )


def _build_status(site: _Site, sent_at: datetime) -> StatusMessage:
    status = StatusMessage(station=site.station_id, time=sent_at, state="online")
    if site.silent_night_count:
        return status.model_copy(update={"state": "offline", "reason": "connection_lost"})
    if site.is_solar:
        wake_time = sent_at.replace(hour=19, minute=15)
        return status.model_copy(
            update={"state": "offline", "reason": "sleeping", "sleeping_until": wake_time}
        )
    return status
