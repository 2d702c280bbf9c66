"""The counts that the pest rules judge: only insects that are new, and that later sweeps cannot refute."""

from collections.abc import Mapping
from typing import NamedTuple

from trapd.core.counting import CountUncertainty
from trapd.core.estimation import scale_uncertainties
from trapd.core.labels import Taxonomy
from trapd.core.night_counts import Counts, NightTracks


class AlertCounts(NamedTuple):
    # What an alert reports, and the part of that which may have arrived in an earlier night.
    reported: Counts
    carried_over: Counts
    # A rule must also hold for these before its alert is raised.
    certain: Counts


def compute_alert_counts(
    tracks: NightTracks, counts: Counts, carried_over: Counts, gap_night_count: int, is_over: bool
) -> AlertCounts:
    """`gap_night_count` is the number of incomplete nights that directly precede this one.

    Insects that the baseline shows after such a gap arrived in it. They are judged apart from the night's
    own, as if spread evenly over the gap: an outbreak in it still alerts, and a sum of quiet nights does not.
    """
    uncertainties = scale_uncertainties(tracks, counts)
    # A label that clearly peaked in another sweep than its group is judged at its own peak.
    label_peaks = {
        label: count + round(uncertainties.labels[label].peak_excess)
        for label, count in counts.labels.items()
    }
    reported = Counts(label_peaks, counts.groups)
    is_gap_catch = gap_night_count > 0 and tracks.selection.has_baseline

    def count_certain(
        totals: Mapping[str, int], carried: Mapping[str, int], by_name: Mapping[str, CountUncertainty]
    ) -> dict[str, int]:
        certain_counts = {}
        for name, total in totals.items():
            count = total if is_over else total - by_name[name].unsettled_count
            if is_gap_catch:
                count = max(count - carried[name], min(count, carried[name]) / gap_night_count)
            certain_counts[name] = max(round(count), 0)
        return certain_counts

    certain = Counts(
        count_certain(reported.labels, carried_over.labels, uncertainties.labels),
        count_certain(reported.groups, carried_over.groups, uncertainties.groups),
    )
    return AlertCounts(reported, carried_over, certain)


def restore_alert_counts(
    label_counts: Mapping[str, int | None],
    group_counts: Mapping[str, int | None],
    carried_over: Mapping[str, int],
    taxonomy: Taxonomy,
) -> AlertCounts:
    """Return the alert counts of a published night, which has its carry-over by group only.

    A label is taken to have its group's fraction of it. No carry-over is certain, so it raises no new alert.
    """
    labels = {label: count or 0 for label, count in label_counts.items()}
    groups = {group: count or 0 for group, count in group_counts.items()}

    def count_carried(label: str) -> int:
        # Release 0.1.0 did not publish the group of a site's label.
        names = [taxonomy[label].group] if label in taxonomy else groups
        total = sum(groups.get(name, 0) for name in names)
        return round(labels[label] * min(sum(carried_over.get(name, 0) for name in names) / max(total, 1), 1))

    carried = Counts({label: count_carried(label) for label in labels}, dict(carried_over))
    certain = Counts(
        {label: count - carried.labels[label] for label, count in labels.items()},
        {group: count - carried_over.get(group, 0) for group, count in groups.items()},
    )
    return AlertCounts(Counts(labels, groups), carried, certain)
