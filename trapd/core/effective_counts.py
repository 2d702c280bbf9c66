"""Combines a night's counts from a station, an import and a person into those that the office uses.

A manual count takes precedence for its subject (a label or a group), then the station's night. An import
applies only to a night that no station observed.
"""

from collections.abc import Collection, Mapping
from datetime import date
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trapd.core.labels import (
    BUILTIN_TAXONOMY,
    OTHER_GROUP,
    OTHER_LABEL,
    PLANTHOPPER_GROUP,
    Taxonomy,
    sort_by_group,
)

Origin = Literal["station", "manual", "imported"]
ORIGINS: tuple[Origin, ...] = ("station", "manual", "imported")
MAX_COUNT = 100_000_000


class _Group(NamedTuple):
    labels: tuple[str, ...]
    # Without a count of each of these, the sum of the labels is not the group's count.
    required_labels: tuple[str, ...]


# Offices that count by hand often omit the rarer labels of these groups. Other groups require all theirs.
_REQUIRED_LABELS = {PLANTHOPPER_GROUP: ("brown", "white_backed"), OTHER_GROUP: (OTHER_LABEL,)}
_Groups = Mapping[str, _Group]


class ManualCount(NamedTuple):
    # By subject. A subject that was not counted is absent.
    counts: Mapping[str, int]
    author: str
    entered_s: float
    note: str = ""


class EffectiveNight(NamedTuple):
    night: date
    status: str
    # Groups first, then labels. None if not observed.
    counts: Mapping[str, int | None]
    confirmed_labels: Collection[str]
    # "manual" if any subject has a manual count.
    origin: Origin
    # What the station reported. None if it reported nothing.
    station_counts: Mapping[str, int | None] | None
    manual: ManualCount | None
    # The subjects whose counts may be too low.
    lower_bounds: Collection[str]
    # The subjects of `manual`, and their groups.
    manual_subjects: Collection[str] = ()

    @classmethod
    def from_station(
        cls, night: date, status: str, counts: Mapping[str, int | None], confirmed_labels: Collection[str]
    ) -> "EffectiveNight":
        lower_bounds = () if status == "complete" else tuple(_select_observed(counts))
        return cls(night, status, counts, confirmed_labels, "station", counts, None, lower_bounds)

    @property
    def has_station_observation(self) -> bool:
        return bool(_select_observed(self.station_counts or {}))

    def get_subject_origin(self, subject: str) -> Origin:
        if self.manual is None:
            return self.origin
        if subject in self.manual_subjects:
            return "manual"
        return "station" if self.has_station_observation else "imported"


class CountMatrix(NamedTuple):
    """One subject's effective counts. Each array has a row for each station and a column for each night."""

    station_ids: list[str]
    # The night of column 0.
    first: date
    # NaN if not observed.
    counts: NDArray[np.float64]
    is_lower_bound: NDArray[np.bool_]
    # 0 if not observed, and otherwise 1 + the index in ORIGINS.
    origins: NDArray[np.uint8]


def combine_counts(
    night: date,
    reported: EffectiveNight | None,
    imported_counts: Mapping[str, int] | None,
    manual: ManualCount | None,
    taxonomy: Taxonomy = BUILTIN_TAXONOMY,
) -> EffectiveNight:
    """Return the effective night. `reported` is the station's, from `EffectiveNight.from_station`."""
    groups = _list_groups(taxonomy)
    effective = reported or EffectiveNight(night, "missed", {}, (), "station", None, None, ())
    if imported_counts and not effective.has_station_observation:
        effective = _override_counts(effective, imported_counts, groups)._replace(origin="imported")
    if manual:
        effective = _override_counts(effective, manual.counts, groups)._replace(
            origin="manual", manual=manual, manual_subjects=_list_affected_subjects(manual.counts, groups)
        )
    return effective


def validate_counts(counts: Mapping[str, int]) -> None:
    if not counts:
        raise ValueError("counts is empty; give the count of at least one species")
    for subject, count in counts.items():
        if not 0 <= count <= MAX_COUNT:
            raise ValueError(f"the count of {subject} is {count:,}; it must be from 0 to {MAX_COUNT:,}")


def _list_groups(taxonomy: Taxonomy) -> _Groups:
    members: dict[str, list[str]] = {}
    for subject, info in taxonomy.items():
        if subject != info.group:
            members.setdefault(info.group, []).append(subject)
    return {
        name: _Group(tuple(labels), _REQUIRED_LABELS.get(name, tuple(labels)))
        for name, labels in sort_by_group(members).items()
    }


def _override_counts(base: EffectiveNight, entered: Mapping[str, int], groups: _Groups) -> EffectiveNight:
    """Return `base` with the `entered` counts, which are exact, and with the groups that follow from them."""
    affected_subjects = _list_affected_subjects(entered, groups)
    counts = {**base.counts, **entered}
    lower_bounds = set(base.lower_bounds).difference(entered)
    group_names = [name for name in groups if name in affected_subjects]
    for name in group_names:
        if name in entered:
            # An office's total may leave out a species that has its own column.
            counts[name] = max(entered[name], sum(entered.get(label, 0) for label in groups[name].labels))
        else:
            counts[name] = _compute_group_count(name, groups[name], base.counts, counts)
            if lower_bounds.isdisjoint(groups[name].labels):
                lower_bounds.discard(name)
    confirmed_labels = [label for label in base.confirmed_labels if counts.get(label)]
    confirmed_labels += _list_affected_subjects(
        [subject for subject, count in entered.items() if count], groups
    )
    leading_subjects = base.counts if base.station_counts is not None else (*group_names, *base.counts)
    return base._replace(
        status=base.status if lower_bounds else "complete",
        counts=dict.fromkeys(leading_subjects) | counts,
        confirmed_labels=tuple(dict.fromkeys(confirmed_labels)),
        lower_bounds=tuple(subject for subject in counts if subject in lower_bounds),
    )


def _compute_group_count(
    name: str, group: _Group, old_counts: Mapping[str, int | None], new_counts: Mapping[str, int | None]
) -> int | None:
    label_sum = sum(new_counts.get(label) or 0 for label in group.labels)
    old_group_count = old_counts.get(name)
    if old_group_count is None:
        is_known = all(
            label in group.labels and new_counts.get(label) is not None for label in group.required_labels
        )
        return label_sum if is_known else None
    # The old count may include a site's own labels, or have no labels at all.
    old_labels = _select_observed({label: old_counts.get(label) for label in group.labels})
    difference = sum((new_counts[label] or 0) - count for label, count in old_labels.items())
    return max(old_group_count + difference, label_sum)


def _list_affected_subjects(subjects: Collection[str], groups: _Groups) -> list[str]:
    """Return `subjects`, and the groups that contain one of them."""
    names = [name for name, group in groups.items() if any(label in subjects for label in group.labels)]
    return [*subjects, *names]


def _select_observed(counts: Mapping[str, int | None]) -> dict[str, int]:
    return {subject: count for subject, count in counts.items() if count is not None}
