"""Decides how many canary stations a deployment has, and whether their counts have jumped."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

# A smaller difference is within what two equally good models disagree on.
MIN_JUMP_COUNT = 10
# Nights differ far more than two models do on the same frames.
MIN_NIGHT_JUMP_RATIO = 3.0


class CountChange(NamedTuple):
    """One station's count of one pest group, without the new model and with it."""

    station_id: str
    group: str
    before: float
    after: float


class CountJump(NamedTuple):
    station_ids: tuple[str, ...]
    group: str
    before: int
    after: int


def compute_canary_count(station_count: int, max_count: int) -> int:
    """Return a third of `station_count`, from 1 to `max_count`."""
    return min(max(station_count // 3, 1), max_count)


def list_count_changes(
    station_id: str, before: Mapping[str, float], after: Mapping[str, float]
) -> list[CountChange]:
    """Return a change for each group that has both counts."""
    return [CountChange(station_id, group, before[group], after[group]) for group in before if group in after]


def find_count_jump(changes: Sequence[CountChange], max_ratio: float) -> CountJump | None:
    """Return a rise or fall by more than `max_ratio`, at one station or in a group's sum over all of them."""
    groups = dict.fromkeys(change.group for change in changes)
    subsets = [[change] for change in changes]
    subsets += [[change for change in changes if change.group == group] for group in groups]
    for subset in subsets:
        before = sum(change.before for change in subset)
        after = sum(change.after for change in subset)
        if abs(after - before) >= MIN_JUMP_COUNT and max(before, after) > max_ratio * min(before, after):
            station_ids = tuple(change.station_id for change in subset)
            return CountJump(station_ids, subset[0].group, round(before), round(after))
    return None


def adjust_for_trend(change: CountChange, controls: Sequence[CountChange]) -> CountChange:
    """Scale `change.before` by the trend at stations that kept their model, which a migration affects too."""
    matching = [control for control in controls if control.group == change.group]
    if not matching:
        return change
    mean_before = sum(control.before for control in matching) / len(matching)
    mean_after = sum(control.after for control in matching) / len(matching)
    # Additive smoothing, since a migration may follow nights with no insects.
    expected = (change.before + 1) * (mean_after + 1) / (mean_before + 1) - 1
    return change._replace(before=max(expected, 0))
