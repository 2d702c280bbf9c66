"""Compares canaries' nights before and after a deployment, if they had no frames to compare models on."""

from collections.abc import Sequence
from datetime import date, datetime, timedelta
from statistics import mean
from typing import NamedTuple
from zoneinfo import ZoneInfo

from trapd.core.canary import CountChange, adjust_for_trend, list_count_changes
from trapd.core.labels import OTHER_GROUP
from trapd.core.schedule import DAY
from trapd.mqtt.messages import NightMessage
from trapd.office.db import OfficeDatabase
from trapd.office.fleet.status import DeploymentSummary, StationSummary

BASELINE_PERIOD = 4 * DAY
NIGHT_TIMEOUT_S = 48 * 3600
MAX_CONTROL_COUNT = 50
# A model that is installed by 16:00 counts all of that date's night.
_NEXT_NIGHT_OFFSET = timedelta(hours=8)


class NightEvidence(NamedTuple):
    changes: list[CountChange]
    # False while a canary's first night with the new model is still expected.
    is_complete: bool
    # The canaries that had complete nights before the deployment, and none within `NIGHT_TIMEOUT_S` after it.
    overdue_ids: tuple[str, ...]


def collect_night_evidence(
    database: OfficeDatabase, summary: DeploymentSummary, zone: ZoneInfo, now_s: float
) -> NightEvidence:
    """Return each canary's first complete night, against what its earlier nights and the others predict."""
    model_id = summary.deployment.model_id
    controls = [member for member in summary.members if member.phase == "waiting"][:MAX_CONTROL_COUNT]
    changes = []
    is_complete = True
    overdue_ids = []
    for canary in summary.canaries:
        if canary.phase != "installed":
            continue
        installed_s = canary.station.progress_s
        first_night = (datetime.fromtimestamp(installed_s, zone) + _NEXT_NIGHT_OFFSET).date()
        nights = _load_complete_nights(database, canary, first_night - BASELINE_PERIOD, date.max)
        baseline = [item for item in nights if item.night < first_night and item.model != model_id]
        latest = next((item for item in nights if item.night >= first_night and item.model == model_id), None)
        if baseline and latest:
            trend = _list_control_changes(database, controls, baseline, latest.night)
            changes += [adjust_for_trend(change, trend) for change in _compare_nights(baseline, latest)]
        elif baseline and now_s < installed_s + NIGHT_TIMEOUT_S:
            is_complete = False
        elif baseline:
            overdue_ids.append(canary.station_id)
    return NightEvidence(changes, is_complete, tuple(overdue_ids))


def _list_control_changes(
    database: OfficeDatabase,
    controls: Sequence[StationSummary],
    baseline: Sequence[NightMessage],
    night: date,
) -> list[CountChange]:
    baseline_dates = {item.night for item in baseline}
    changes = []
    for control in controls:
        nights = _load_complete_nights(database, control, min(baseline_dates), night + DAY)
        control_baseline = [item for item in nights if item.night in baseline_dates]
        if control_baseline and nights[-1].night == night:
            changes += _compare_nights(control_baseline, nights[-1])
    return changes


def _load_complete_nights(
    database: OfficeDatabase, station: StationSummary, start: date, end: date
) -> list[NightMessage]:
    messages = database.iter_night_messages(station.station_id, start.isoformat(), end.isoformat())
    return [message for message in messages if message.status == "complete"]


def _compare_nights(baseline: Sequence[NightMessage], latest: NightMessage) -> list[CountChange]:
    after = {key: count for key, count in latest.groups.items() if count is not None and key != OTHER_GROUP}
    before = {}
    for group in after:
        if counts := [count for item in baseline if (count := item.groups.get(group)) is not None]:
            before[group] = mean(counts)
    return list_count_changes(latest.station, before, after)
