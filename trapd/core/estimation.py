"""Estimates a night's counts and intervals from the best available calibration."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from trapd.core.audit import Audit
from trapd.core.counting import CountUncertainty
from trapd.core.intervals import (
    ConfusionCounts,
    Interval,
    compute_false_positive_bound,
    estimate_intervals,
    estimate_site_error_rates,
)
from trapd.core.night_counts import Counts, NightTracks
from trapd.core.records import ModelMetadata

# Where the error rates come from: the bundle's validation, the site's audits, or this night's audit.
CalibrationSource = Literal["bundle", "site", "night"]
# A site's audits replace the bundle's error rates once they cover this many insects.
MIN_AUDITED_COUNT = 30


@dataclass(frozen=True)
class NightEstimate:
    counts: Counts
    intervals: dict[str, Interval]
    group_intervals: dict[str, Interval]
    calibration_source: CalibrationSource
    # The labels and groups that a technician confirmed, or whose count misclassification cannot explain.
    confirmed_labels: list[str]


class Uncertainties(NamedTuple):
    labels: dict[str, CountUncertainty]
    groups: dict[str, CountUncertainty]


def has_enough_audited(confusions: Sequence[ConfusionCounts]) -> bool:
    audited_count = sum(sum(row.values()) for confusion in confusions for row in confusion.values())
    return round(audited_count) >= MIN_AUDITED_COUNT


def estimate_night(
    tracks: NightTracks, model: ModelMetadata, audit: Audit | None, site_confusions: Sequence[ConfusionCounts]
) -> NightEstimate:
    """Estimate from `audit` if it is valid, else from `site_confusions`, else from the bundle's error rates.

    `site_confusions` are the results of all of the site's audits of `model`.
    """
    if audit and audit.is_valid:
        estimate = _estimate_from_audit(
            tracks, audit, model.error_rates.miss_rate if model.error_rates else 0
        )
    elif has_enough_audited(site_confusions):
        site_model = replace(model, error_rates=estimate_site_error_rates(model, site_confusions))
        estimate = _estimate_from_error_rates(tracks, site_model, "site")
    else:
        estimate = _estimate_from_error_rates(tracks, model, "bundle")
    counts = estimate.counts
    labels, groups = scale_uncertainties(tracks, counts)
    # A label that peaked in another sweep was present, whatever the reference sweep and its audit show.
    unrefuted_labels = [
        label
        for label, uncertainty in labels.items()
        if uncertainty.peak_excess > compute_false_positive_bound(tracks.groups[label], counts.labels, model)
    ]
    return replace(
        estimate,
        confirmed_labels=list(dict.fromkeys([*estimate.confirmed_labels, *unrefuted_labels])),
        intervals=_add_margins(estimate.intervals, counts.labels, labels),
        group_intervals=_add_margins(estimate.group_intervals, counts.groups, groups),
    )


def scale_uncertainties(tracks: NightTracks, counts: Counts) -> Uncertainties:
    """Return the uncertainties of `counts`, reduced as far as reviews reduced the model's counts."""
    model_counts = tracks.get_model_counts()
    model_labels = tracks.get_label_uncertainties()
    model_groups = tracks.get_group_uncertainties()
    scaled = Uncertainties({}, {})
    for label, group in tracks.groups.items():
        factor = _compute_kept_fraction(counts.groups[group], model_counts.groups[group])
        scaled.groups[group] = model_groups.get(group, CountUncertainty()).scale(factor)
        uncertainty = model_labels.get(label, CountUncertainty())
        # The reference sweep's few insects of a label say little about those at its own peak.
        if not uncertainty.peak_excess:
            factor = _compute_kept_fraction(counts.labels[label], model_counts.labels[label])
        scaled.labels[label] = uncertainty.scale(factor)
    return scaled


def _compute_kept_fraction(count: int, model_count: int) -> float:
    return min(count / model_count, 1) if model_count else 1


def _add_margins(
    intervals: Mapping[str, Interval],
    counts: Mapping[str, int],
    uncertainties: Mapping[str, CountUncertainty],
) -> dict[str, Interval]:
    """Widen the intervals of the model's errors by the margins of the sweeps, which are independent."""
    widened_intervals = {}
    for name, (lower, upper) in intervals.items():
        count = counts[name]
        below, above = uncertainties[name].margin
        widened_intervals[name] = (
            max(count - round(math.hypot(count - lower, below)), 0),
            count + round(math.hypot(upper - count, above)),
        )
    return widened_intervals


def _estimate_from_audit(tracks: NightTracks, audit: Audit, miss_rate: float) -> NightEstimate:
    labels_by_group: dict[str, list[str]] = {}
    for label, group in tracks.groups.items():
        labels_by_group.setdefault(group, []).append(label)
    by_label = {label: audit.estimate_count([label]) for label in tracks.labels}
    by_group = {group: audit.estimate_count(labels) for group, labels in labels_by_group.items()}
    return NightEstimate(
        counts=Counts(
            labels={label: estimate.count for label, estimate in by_label.items()},
            groups={group: estimate.count for group, estimate in by_group.items()},
        ),
        intervals={label: estimate.interval for label, estimate in by_label.items()},
        group_intervals={
            group: _widen_for_misses(estimate.interval, miss_rate) for group, estimate in by_group.items()
        },
        calibration_source="night",
        confirmed_labels=_list_nonzero_names(tracks.get_confirmed_counts()),
    )


def _estimate_from_error_rates(
    tracks: NightTracks, model: ModelMetadata, calibration_source: CalibrationSource
) -> NightEstimate:
    counts = tracks.get_counts()
    confirmed_counts = tracks.get_confirmed_counts()
    # Only the tracks that no technician has labeled can be misclassified.
    unlabeled = tracks.count_tracks(tracks.annotations < 0)
    unlabeled_by_group = {group: unlabeled.groups[group] for group in model.groups.values()}
    intervals = estimate_intervals(unlabeled.labels, unlabeled_by_group, model)
    confirmed_labels = [
        name
        for name in _list_nonzero_names(counts)
        if confirmed_counts.get_count(name)
        or counts.get_count(name) > compute_false_positive_bound(name, unlabeled.labels, model)
    ]
    return NightEstimate(
        counts=counts,
        intervals=_add_labeled_counts(intervals.labels, unlabeled.labels, counts.labels),
        group_intervals=_add_labeled_counts(intervals.groups, unlabeled.groups, counts.groups),
        calibration_source=calibration_source,
        confirmed_labels=confirmed_labels,
    )


def _widen_for_misses(interval: Interval, miss_rate: float) -> Interval:
    """Raise the upper bound by twice `miss_rate`, because an audit samples only detected insects."""
    lower, upper = interval
    return lower, upper + round(2 * miss_rate * upper)


def _add_labeled_counts(
    intervals: Mapping[str, Interval], unlabeled_counts: Mapping[str, int], total_counts: Mapping[str, int]
) -> dict[str, Interval]:
    """Shift the intervals of the unlabeled tracks by the number of labeled ones, which is exact."""
    shifted_intervals = {}
    for name, (lower, upper) in intervals.items():
        labeled_count = total_counts[name] - unlabeled_counts[name]
        shifted_intervals[name] = (lower + labeled_count, upper + labeled_count)
    return shifted_intervals


def _list_nonzero_names(counts: Counts) -> list[str]:
    return [name for name, count in (counts.groups | counts.labels).items() if count]
