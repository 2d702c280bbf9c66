"""Audits: a stratified random sample of a night's insects, labeled by a technician, corrects the counts."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trapd.core.intervals import ConfusionCounts, Interval, find_shortest_interval
from trapd.core.labels import OTHER_GROUP
from trapd.core.night_counts import REJECTED, UNDECIDED, UNREVIEWED, NightTracks
from trapd.utils.arrays import Floats, Indices, Mask

AUDIT_SIZE = 100
# Other insects may outnumber the pests a hundredfold, and must not fill the sample.
MAX_OTHER_GROUP_SAMPLES = 25
MIN_SAMPLES_PER_LABEL = 3
# An audit is stale once any label has gained more tracks than both of these allow.
MAX_GROWTH_FRACTION = 0.2
MAX_GROWTH_COUNT = 5
MAX_UNDECIDED_FRACTION = 0.25
POSTERIOR_SAMPLE_COUNT = 1000
# Dirichlet pseudocounts for a true label in the predicted label's group, and for any other.
SAME_GROUP_PSEUDOCOUNT = 0.3
OTHER_GROUP_PSEUDOCOUNT = 0.03


class StratifiedSample(NamedTuple):
    # Predicted label -> number of tracks with it.
    stratum_sizes: dict[str, int]
    rows: Indices


class SampledTrack(NamedTuple):
    row: int
    # At the time of sampling.
    predicted_label: str


@dataclass(frozen=True)
class CountEstimate:
    count: int
    interval: Interval


def select_audit_sample(tracks: NightTracks, salt: str) -> StratifiedSample:
    """Sample up to `AUDIT_SIZE` rows of the counted set, stratified by predicted label.

    Rows are ordered by a salted hash of their keys, so a later sample with the same `salt` overlaps this one.
    """
    rows = np.flatnonzero(tracks.in_counted_set)
    random_keys = [
        hashlib.sha256(f"{salt} {key}".encode()).digest() for key in tracks.origin_keys[rows].tolist()
    ]
    rows = rows[sorted(range(len(rows)), key=random_keys.__getitem__)]
    strata = {
        label: rows[tracks.predicted_indices[rows] == index] for index, label in enumerate(tracks.labels)
    }
    stratum_sizes = {label: len(stratum) for label, stratum in strata.items() if len(stratum)}
    allocation = _allocate_sample(stratum_sizes, tracks.groups)
    sampled_rows = [row for label, count in allocation.items() for row in strata[label][:count].tolist()]
    return StratifiedSample(stratum_sizes, rows[np.isin(rows, sampled_rows)])


def _allocate_sample(stratum_sizes: Mapping[str, int], groups: Mapping[str, str]) -> dict[str, int]:
    """Apportion the sample among the strata by the Sainte-Laguë method, within the per-label limits."""
    allocation = dict.fromkeys(stratum_sizes, 0)
    other_labels = [label for label in stratum_sizes if groups[label] == OTHER_GROUP]

    def get_priority(label: str) -> tuple[bool, bool, float]:
        is_below_minimum = allocation[label] < MIN_SAMPLES_PER_LABEL
        other_count = sum(allocation[other_label] for other_label in other_labels)
        is_within_quota = label not in other_labels or other_count < MAX_OTHER_GROUP_SAMPLES
        return is_below_minimum, is_within_quota, stratum_sizes[label] / (allocation[label] + 0.5)

    for _ in range(min(AUDIT_SIZE, sum(stratum_sizes.values()))):
        available_labels = [label for label, size in stratum_sizes.items() if allocation[label] < size]
        allocation[max(available_labels, key=get_priority)] += 1
    return allocation


@dataclass(frozen=True)
class Audit:
    """A sample and its annotations so far.

    Contingency tables here have a row for each predicted label. They have a column for each true label, then
    one for false positives, and then, where stated, one for the tracks with no usable annotation.
    """

    tracks: NightTracks
    stratum_sizes: Mapping[str, int]
    sample: Sequence[SampledTrack]
    # The night's number of sweeps at the time of sampling, and whether its model is still the same.
    sweep_count: int
    is_same_model: bool

    @property
    def pending_rows(self) -> list[int]:
        return [row for row, _ in self.sample if self.tracks.annotations[row] == UNREVIEWED]

    @property
    def is_complete(self) -> bool:
        """Whether all are annotated. Undecided insects are not a random subset, so only a few are allowed."""
        if not self.sample or self.pending_rows:
            return False
        undecided_count = sum(self.tracks.annotations[row] == UNDECIDED for row, _ in self.sample)
        return bool(undecided_count <= MAX_UNDECIDED_FRACTION * len(self.sample))

    @property
    def is_stale(self) -> bool:
        """Whether the model changed, or an influx may have changed the species mix behind each label."""
        if not self.is_same_model:
            return True
        is_new = self.tracks.in_counted_set & (self.tracks.first_sweep >= self.sweep_count)
        new_label_indices = self.tracks.predicted_indices[is_new]
        return any(
            (new_label_indices == index).sum()
            > max(MAX_GROWTH_FRACTION * self.stratum_sizes.get(label, 0), MAX_GROWTH_COUNT)
            for index, label in enumerate(self.tracks.labels)
        )

    @property
    def is_valid(self) -> bool:
        return self.is_complete and not self.is_stale

    def compute_confusion(self, debris_label: str | None) -> ConfusionCounts:
        """Return the confusion counts, weighted by stratum size. False positives count as `debris_label`.

        Each true label's counts are scaled to sum to the number of sampled insects with that true label.
        """
        labels = self.tracks.labels
        sample_table = self._sample_table
        stratum_sizes = np.array([self.stratum_sizes.get(label, 0) for label in labels])
        weighted_table = sample_table * (stratum_sizes / np.maximum(sample_table.sum(axis=1), 1))[:, None]
        column_labels = np.array([*labels, debris_label or ""])
        confusion = ConfusionCounts()
        for true_label in filter(None, dict.fromkeys(column_labels.tolist())):
            columns = column_labels == true_label
            support = sample_table[:, columns].sum()
            if support:
                weights = weighted_table[:, columns].sum(axis=1)
                counts = zip(labels, (support * weights / weights.sum()).tolist(), strict=True)
                confusion[true_label] = {label: count for label, count in counts if count}
        return confusion

    def estimate_count(self, labels: Sequence[str]) -> CountEstimate:
        """Estimate the total of `labels`, by extrapolating each stratum of the counted set."""
        columns = [self.tracks.labels.index(label) for label in labels]
        count = int(_round_by_largest_remainder(self._expected_counts)[columns].sum())
        return CountEstimate(count, find_shortest_interval(self._posterior[:, columns].sum(axis=1), count))

    @cached_property
    def _track_columns(self) -> Indices:
        """Each track's column in a table that includes the unannotated column."""
        annotations = self.tracks.annotations
        label_count = len(self.tracks.labels)
        special_columns = np.where(annotations == REJECTED, label_count, label_count + 1)
        return np.where(annotations >= 0, annotations, special_columns)

    @cached_property
    def _sample_table(self) -> Floats:
        """The contingency table of the sample, by the labels predicted at the time of sampling."""
        labels = self.tracks.labels
        table = np.zeros((len(labels), len(labels) + 2))
        for row, predicted_label in self.sample:
            # A recount with another model may have removed the label.
            if predicted_label in labels:
                table[labels.index(predicted_label), self._track_columns[row]] += 1
        return table[:, :-1]

    @cached_property
    def _detected_table(self) -> Floats:
        """The table of the counted set, with the unannotated column."""
        return self._tabulate_tracks(self.tracks.in_counted_set)

    @cached_property
    def _annotated_counts(self) -> Floats:
        """The number of annotated tracks in each column, manual observations included."""
        added_table = self._tabulate_tracks(self.tracks.is_added)
        return np.asarray((self._detected_table + added_table)[:, :-1].sum(axis=0))

    @cached_property
    def _expected_counts(self) -> Floats:
        """The expected number of tracks in each column."""
        table = self._sample_table
        # For a stratum with no usable annotation, the prediction is assumed to be correct.
        table = np.where(table.any(axis=1, keepdims=True), table, np.eye(*table.shape))
        stratum_totals = self._detected_table.sum(axis=1, keepdims=True)
        expected_table = stratum_totals * table / table.sum(axis=1, keepdims=True)
        return self._annotated_counts + _distribute_unannotated(self._detected_table, expected_table)

    @cached_property
    def _posterior(self) -> Floats:
        """Samples of the counts per column, with a Dirichlet-multinomial for the unsampled tracks."""
        groups = np.array([*self.tracks.groups.values(), ""])
        prior = np.where(groups[:-1, None] == groups, SAME_GROUP_PSEUDOCOUNT, OTHER_GROUP_PSEUDOCOUNT)
        concentrations = self._sample_table + prior
        in_counted_set = self.tracks.in_counted_set
        is_sampled = np.isin(np.arange(len(in_counted_set)), [row for row, _ in self.sample])
        sampled_table = self._tabulate_tracks(in_counted_set & is_sampled)[:, :-1]
        unsampled_counts = (self._detected_table.sum(axis=1) - sampled_table.sum(axis=1)).astype(int)

        rng = np.random.default_rng(0)
        tables = np.tile(sampled_table, (POSTERIOR_SAMPLE_COUNT, 1, 1))
        for stratum in np.flatnonzero(unsampled_counts > 0):
            probabilities = rng.dirichlet(concentrations[stratum], POSTERIOR_SAMPLE_COUNT)
            tables[:, stratum] += rng.multinomial(unsampled_counts[stratum], probabilities)
        return np.asarray(self._annotated_counts + _distribute_unannotated(self._detected_table, tables))

    def _tabulate_tracks(self, selected: Mask) -> Floats:
        """Return the table of the `selected` tracks, with the unannotated column."""
        label_count = len(self.tracks.labels)
        table = np.zeros((label_count, label_count + 2))
        np.add.at(table, (self.tracks.predicted_indices[selected], self._track_columns[selected]), 1)
        return table


def _distribute_unannotated(detected_tables: Floats, expected_tables: Floats) -> Floats:
    """Distribute each stratum's unannotated tracks over the columns, and return the sum over the strata.

    They are distributed in proportion to the deficit against `expected_tables`. Those already include the
    misclassifications, so one that a technician has corrected is not counted twice.
    """
    annotated = detected_tables[..., :-1]
    unannotated = detected_tables[..., -1:]
    deficits = np.maximum(expected_tables - annotated, 1e-9)
    return np.asarray((unannotated * deficits / deficits.sum(axis=-1, keepdims=True)).sum(axis=-2))


def _round_by_largest_remainder(values: Floats) -> Indices:
    """Round `values` to integers with the same sum."""
    rounded: Indices = np.floor(values + 1e-6).astype(int)
    by_largest_remainder = (rounded - values).argsort(kind="stable")
    deficit = round(math.fsum(values)) - rounded.sum()
    rounded[by_largest_remainder[:deficit]] += 1
    return rounded
