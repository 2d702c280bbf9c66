"""Accumulates a night's sweeps into tracks, and counts each insect once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trapd.core.counting import CountUncertainty, Selection, select_marks, select_tracks
from trapd.core.records import KEYS_PER_SWEEP, UNCERTAIN, WITHDRAWN, ModelMetadata, Observation, SweepRecord
from trapd.core.track_history import EarlierTracks, TrackHistory, find_model_switch_sweeps
from trapd.core.tracking import (
    MIN_OBSERVED_FRACTION,
    PlateKind,
    SweepObservations,
    TrackerState,
    update_tracks,
)
from trapd.utils.arrays import Floats, Indices, Mask

# The values of `NightTracks.annotations` that are not label indices.
UNREVIEWED = -1
REJECTED = -2
UNDECIDED = -3
_ANNOTATION_CODES: dict[str | None, int] = {WITHDRAWN: UNREVIEWED, None: REJECTED, UNCERTAIN: UNDECIDED}

# A sweep that starts this close to lamp-on is the baseline of what was already there.
MAX_BASELINE_DELAY_S = 600.0
# An insect that rested for this many sweeps, with a day between them, is taken to be dead.
MIN_DEAD_HITS = 5


@dataclass(frozen=True)
class Counts:
    labels: dict[str, int]
    groups: dict[str, int]

    def get_count(self, name: str) -> int:
        """Return the count of the group or label `name`, or 0 if there is none."""
        return self.groups.get(name, self.labels.get(name, 0))

    def has_count(self, name: str) -> bool:
        return name in self.groups or name in self.labels


@dataclass(frozen=True)
class NightTracks:
    """The tracks that began in one night, one row each. Label indices follow the order of `groups`."""

    # Label -> group.
    groups: dict[str, str]
    # The key of each track's first observation.
    origin_keys: Indices
    # The indices of the first and last of the night's sweeps that show it.
    first_sweep: Indices
    last_sweep: Indices
    # The model's label by majority vote over those sweeps, and its mean score.
    predicted_indices: Indices
    confidence: Floats
    # A label index, `UNREVIEWED`, `REJECTED` or `UNDECIDED`.
    annotations: Indices
    selection: Selection
    # Whether a technician added it to the count: a missed insect, or a detection that sweeps had refuted.
    is_added: Mask

    @property
    def plate_kind(self) -> PlateKind:
        """The kind by which the night is counted, which the sweeps may show to differ from the configured."""
        return self.selection.plate_kind

    @property
    def reference_sweep(self) -> int:
        """The index of the sweep that gives the labels of the first group with any insects."""
        return self.selection.reference_sweep

    @property
    def is_detected(self) -> Mask:
        """Whether the detector found it and other sweeps did not refute it, regardless of any annotation."""
        return self.selection.is_new

    @property
    def in_counted_set(self) -> Mask:
        """The detections behind the counts, rejected ones included."""
        return self.selection.in_counted_set

    @cached_property
    def labels(self) -> list[str]:
        return list(self.groups)

    @cached_property
    def label_indices(self) -> Indices:
        """The annotated label of each track that has one, and otherwise the predicted label."""
        return np.where(self.annotations >= 0, self.annotations, self.predicted_indices)

    @cached_property
    def is_reviewable(self) -> Mask:
        return self.is_detected | self.is_added | ((self.annotations >= 0) & ~self.selection.is_inherited)

    @property
    def is_counted(self) -> Mask:
        is_counted: Mask = (self.in_counted_set & (self.annotations != REJECTED)) | self.is_added
        return is_counted

    def get_counts(self) -> Counts:
        return self.count_tracks(self.is_counted)

    def get_model_counts(self) -> Counts:
        """Return the counts without any annotations."""
        return self._count_labels(self.predicted_indices[self.selection.in_model_set])

    def get_confirmed_counts(self) -> Counts:
        """Return the counts of the tracks that a technician has labeled."""
        return self.count_tracks(self.annotations >= 0)

    def count_tracks(self, selected: Mask) -> Counts:
        """Count the `selected` tracks that are part of the night's count."""
        return self._count_labels(self.label_indices[selected & self.is_counted])

    def get_label_uncertainties(self) -> dict[str, CountUncertainty]:
        """Return an entry for each of the model's labels. A site's own labels follow them, and have none."""
        return dict(zip(self.labels, self.selection.label_uncertainties, strict=False))

    def get_group_uncertainties(self) -> dict[str, CountUncertainty]:
        group_names = dict.fromkeys(self.groups.values())
        return dict(zip(group_names, self.selection.group_uncertainties, strict=False))

    def _count_labels(self, label_indices: Indices) -> Counts:
        counts = np.bincount(label_indices, minlength=len(self.labels)).tolist()
        label_counts = dict(zip(self.labels, counts, strict=True))
        group_counts = dict.fromkeys(self.groups.values(), 0)
        for label, count in label_counts.items():
            group_counts[self.groups[label]] += count
        return Counts(label_counts, group_counts)


class NightStart(NamedTuple):
    # The start of the night's first window, or None if it has none.
    lamp_on_s: float | None
    # Whether the previous night's end was not observed, so that insects may have arrived unseen.
    follows_gap: bool
    # The detections by label in the last complete sweep before this night. None if there is none.
    previous_label_counts: Mapping[str, int] | None = None
    # The model that detected those insects.
    previous_model_id: str | None = None


class NightAccumulator:
    """Runs the tracker over a night's sweeps, and keeps a row for each track that begins in that night.

    `add_sweep` rebinds attributes and never mutates their values, so `copy.copy` gives a snapshot.
    """

    def __init__(self, initial_state: TrackerState | None, plate_kind: PlateKind) -> None:
        """`initial_state` is None if it was lost, so that the first sweep's insects may be of any night."""
        self.is_initial_state_lost = initial_state is None
        initial_state = initial_state or TrackerState()
        self.tracker_state = initial_state
        self.plate_kind = plate_kind
        # Without their observations and frames.
        self.sweeps: list[SweepRecord] = []
        self.plate_changed = False
        self.plate_changed_at_start = False
        # The number of sweeps before the latest in which many insects were hidden.
        self.obscured_sweep_count = 0
        # Whether any sweep showed the plate, or some insects through haze.
        self.is_observed = False
        # Sweep number -> the row of each observation's track. Negative for a track of an earlier night.
        self.rows_by_sweep: dict[int, Indices] = {}
        self.origin_keys_by_sweep: dict[int, Indices] = {}

        self._first_track_id = initial_state.next_track_id
        self._groups: dict[str, str] = {}
        # By sweep index.
        self._is_full_view: list[bool] = []
        self._lost_fractions: list[float] = []
        # By row. The first and last sweep are those of its detections, if it has any.
        self._origin_keys = np.empty(0, np.intp)
        self._first_sweep = np.empty(0, np.intp)
        self._last_sweep = np.empty(0, np.intp)
        # The last sweep in which a technician marked it, or -1.
        self._marked_sweep = np.empty(0, np.intp)
        # By track of an earlier night, in order of id: its last sweep in this night, or -1, and label there.
        all_tracks = np.concatenate([initial_state.active_tracks, initial_state.archived_tracks])
        self._earlier_ids, first_indices = np.unique(all_tracks["id"], return_index=True)
        self._earlier_tracks = all_tracks[first_indices]
        self._was_visible = (first_indices < len(initial_state.active_tracks)) & (
            self._earlier_tracks["miss_count"] == 0
        )
        self._earlier_last_sweep = np.full(len(self._earlier_ids), -1)
        self._is_earlier_at_start = np.zeros(len(self._earlier_ids), bool)
        self._earlier_labels = np.zeros(len(self._earlier_ids), np.intp)
        # By row and label index.
        self._vote_counts = np.empty((0, 0))
        self._score_sums = np.empty((0, 0))

    @property
    def model(self) -> ModelMetadata:
        """The latest sweep's model, with the labels of every model used in this night."""
        return replace(self.sweeps[-1].model, groups=dict(self._groups))

    def add_sweep(self, sweep_number: int, sweep: SweepRecord) -> None:
        indices = np.flatnonzero([not insect.is_withdrawn for insect in sweep.observations])
        keys = sweep_number * KEYS_PER_SWEEP + np.arange(len(sweep.observations))
        observations = [sweep.observations[index] for index in indices.tolist()]
        tracker_input = _build_tracker_input(sweep, observations, keys[indices])
        update = update_tracks(self.tracker_state, tracker_input, self.plate_kind, self._first_track_id)
        self.tracker_state = update.state
        self.obscured_sweep_count = update.obscured_sweep_count
        self.is_observed |= bool(observations) if sweep.is_obscured else sweep.stops_observed > 0
        if update.plate_changed:
            self.plate_changed = True
            self.plate_changed_at_start |= not any(self._is_full_view)

        rows = update.track_ids - self._first_track_id
        # A withdrawn mark keeps its index, but has no track.
        all_rows = np.full(len(keys), -1)
        all_rows[indices] = rows
        keys[indices] = update.origin_keys
        self.rows_by_sweep = self.rows_by_sweep | {sweep_number: all_rows}
        self.origin_keys_by_sweep = self.origin_keys_by_sweep | {sweep_number: keys}

        self._groups = self._groups | sweep.model.groups
        index_by_label = {label: index for index, label in enumerate(self._groups)}
        label_indices = np.array(
            [-1 if insect.is_manual else index_by_label[insect.label] for insect in observations], np.intp
        )
        self._append_rows(update.origin_keys[rows >= len(self._origin_keys)])
        self._extend_rows(rows, tracker_input.is_manual)
        self._add_votes(rows, label_indices, np.array([insect.score for insect in observations]))
        self._extend_earlier_tracks(update.track_ids, label_indices)

        self.sweeps = [*self.sweeps, replace(sweep, observations=(), frames=())]
        self._is_full_view = [*self._is_full_view, tracker_input.is_full_view]
        self._lost_fractions = [*self._lost_fractions, update.lost_fraction]

    def find_row(self, key: int) -> int:
        """Return the row of an observation's track, or a negative value if it began in another night."""
        sweep_number, observation_index = divmod(key, KEYS_PER_SWEEP)
        if sweep_number not in self.rows_by_sweep:
            return -1
        return int(self.rows_by_sweep[sweep_number][observation_index])

    def build_tracks(
        self, annotations: Mapping[int, str | None], known_groups: Mapping[str, str], start: NightStart
    ) -> NightTracks:
        """Combine the tracks with `annotations`, by observation key. The last one for a track applies.

        `known_groups` supplies the groups of annotated labels that none of the night's models has.
        """
        labels_by_row = {}
        for key, label in annotations.items():
            row = self.find_row(key)
            if row >= 0:
                labels_by_row[row] = label
        annotated_labels = {label for label in labels_by_row.values() if label and label != UNCERTAIN}
        extra_labels = sorted(annotated_labels - self._groups.keys())
        groups = self._groups | {label: known_groups.get(label, label) for label in extra_labels}
        codes = _ANNOTATION_CODES | {label: index for index, label in enumerate(groups)}
        annotation_codes: Indices = np.full(len(self._origin_keys), UNREVIEWED, np.intp)
        annotation_codes[list(labels_by_row)] = [codes[label] for label in labels_by_row.values()]

        history = self._build_history(start)
        is_marked = self._marked_sweep >= 0
        # A mark adds to the count, so it must not replace a detection as other annotations do.
        is_annotated = (annotation_codes != UNREVIEWED) & ~is_marked
        is_corrected = (
            is_annotated & (annotation_codes != UNDECIDED) & (annotation_codes != history.label_indices)
        )
        selection = select_tracks(history, self.plate_kind, is_corrected, is_annotated & ~is_corrected)
        voted_score_sums = self._score_sums[np.arange(len(is_marked)), history.label_indices]
        return NightTracks(
            groups=groups,
            origin_keys=self._origin_keys,
            first_sweep=self._first_sweep,
            last_sweep=self._last_sweep,
            predicted_indices=np.where(
                history.is_detected, history.label_indices, np.maximum(annotation_codes, 0)
            ),
            confidence=voted_score_sums / np.maximum(self._vote_counts.sum(axis=1), 1),
            annotations=annotation_codes,
            selection=selection,
            is_added=self._find_added(history, selection, annotation_codes),
        )

    def _build_history(self, start: NightStart) -> TrackHistory:
        group_names = list(dict.fromkeys(self._groups.values()))
        start_sweep, is_on_time = self._find_start_sweep(start.lamp_on_s)
        is_carried = self._is_earlier_at_start & (
            self._earlier_last_sweep >= min(start_sweep, len(self.sweeps) - 1)
        )
        resting_sweep_counts = self._earlier_tracks["hit_count"] + self._earlier_last_sweep + 1
        return TrackHistory(
            group_indices=np.array([group_names.index(group) for group in self._groups.values()], np.intp),
            is_full_view=np.array(self._is_full_view, bool),
            is_rainy=np.array([bool(sweep.run.rain_s) for sweep in self.sweeps], bool),
            lost_fractions=np.array(self._lost_fractions),
            first_sweep=self._first_sweep,
            last_sweep=self._last_sweep,
            label_indices=self._select_labels_by_vote(),
            is_detected=self._vote_counts.sum(axis=1) > 0,
            earlier=EarlierTracks(
                last_sweep=self._earlier_last_sweep[is_carried],
                label_indices=self._earlier_labels[is_carried],
                is_dead=resting_sweep_counts[is_carried] >= MIN_DEAD_HITS,
            ),
            vanished_count=self._count_vanished(start, start_sweep if is_on_time else 0),
            previous_group_counts=self._count_previous_groups(start, group_names),
            start_sweep=start_sweep,
            has_baseline=is_on_time or self.is_initial_state_lost,
            is_initial_state_lost=self.is_initial_state_lost,
            model_switch_sweeps=find_model_switch_sweeps(
                start.previous_model_id,
                [sweep.original_model_id or sweep.model.id for sweep in self.sweeps],
                self._is_full_view,
            ),
        )

    def _find_start_sweep(self, lamp_on_s: float | None) -> tuple[int, bool]:
        """Return the index of the sweep at lamp-on, or else of the first full one, and whether it is on time.

        The index is the number of sweeps if there is neither.
        """
        first_full_sweep = [*self._is_full_view, True].index(True)
        if lamp_on_s is None:
            return first_full_sweep, False
        for index, sweep in enumerate(self.sweeps):
            is_nearly_full = MIN_OBSERVED_FRACTION <= sweep.stops_observed / sweep.stops_planned < 1
            is_usable = self._is_full_view[index] or (
                is_nearly_full and not sweep.is_obscured and not sweep.is_occluded
            )
            if is_usable and abs(sweep.run.started_s - lamp_on_s) <= MAX_BASELINE_DELAY_S:
                return index, True
        early_sweeps = [sweep for sweep in self.sweeps[first_full_sweep:] if sweep.run.started_s < lamp_on_s]
        return first_full_sweep, bool(early_sweeps)

    def _count_previous_groups(self, start: NightStart, group_names: Sequence[str]) -> Indices:
        """Return an upper bound for each group. A label that this night's models lack may be of any."""
        if start.previous_label_counts is None:
            return np.full(len(group_names), len(self._origin_keys))
        label_counts = start.previous_label_counts.items()
        return np.array(
            [
                sum(count for label, count in label_counts if self._groups.get(label, group) == group)
                for group in group_names
            ],
            np.intp,
        )

    def _count_vanished(self, start: NightStart, baseline_sweep: int) -> int:
        """Return how many insects of earlier nights may be on the plate at unknown positions."""
        if self.is_initial_state_lost:
            return len(self._origin_keys)
        if self.plate_kind == "retaining" and start.follows_gap:
            # Unknown insects on a sticky plate are then the catch of the gap, which nothing has reported.
            return 0
        is_vanished = self._was_visible & (self._earlier_last_sweep < baseline_sweep)
        return int((is_vanished & ~self._earlier_tracks["is_manual"]).sum())

    def _find_added(self, history: TrackHistory, selection: Selection, annotation_codes: Indices) -> Mask:
        """Return the labeled rows that add to the counted set."""
        is_extra = (annotation_codes >= 0) & ~selection.in_counted_set & ~selection.is_inherited
        if selection.plate_kind != "live":
            return is_extra
        rows = np.flatnonzero(is_extra & (self._marked_sweep >= 0))
        is_added = np.zeros_like(is_extra)
        is_added[select_marks(history, rows, annotation_codes[rows], self._marked_sweep[rows])] = True
        return is_added

    def _append_rows(self, origin_keys: Indices) -> None:
        sweep_indices = np.full(len(origin_keys), len(self.sweeps))
        self._origin_keys = np.append(self._origin_keys, origin_keys)
        self._first_sweep = np.append(self._first_sweep, sweep_indices)
        self._last_sweep = np.append(self._last_sweep, sweep_indices)
        self._marked_sweep = np.append(self._marked_sweep, np.full(len(origin_keys), -1))
        padding = ((0, len(origin_keys)), (0, len(self._groups) - self._vote_counts.shape[1]))
        self._vote_counts = np.pad(self._vote_counts, padding)
        self._score_sums = np.pad(self._score_sums, padding)

    def _extend_rows(self, rows: Indices, is_manual: Mask) -> None:
        """Extend the observed rows to the current sweep. Call it after `_append_rows`, which copies them."""
        detected_rows = rows[(rows >= 0) & ~is_manual]
        self._first_sweep[detected_rows[~self._vote_counts[detected_rows].any(axis=1)]] = len(self.sweeps)
        self._last_sweep[detected_rows] = len(self.sweeps)
        self._marked_sweep[rows[(rows >= 0) & is_manual]] = len(self.sweeps)

    def _add_votes(self, rows: Indices, label_indices: Indices, scores: Floats) -> None:
        """Add each detection's vote for its label. A manual observation has the label index -1."""
        has_vote = (rows >= 0) & (label_indices >= 0)
        self._vote_counts[rows[has_vote], label_indices[has_vote]] += 1
        self._score_sums[rows[has_vote], label_indices[has_vote]] += scores[has_vote]

    def _extend_earlier_tracks(self, track_ids: Indices, label_indices: Indices) -> None:
        is_earlier = (track_ids < self._first_track_id) & (label_indices >= 0)
        indices = np.searchsorted(self._earlier_ids, track_ids[is_earlier])
        self._earlier_last_sweep = self._earlier_last_sweep.copy()
        self._earlier_last_sweep[indices] = len(self.sweeps)
        if not any(self._is_full_view):
            self._is_earlier_at_start = self._earlier_last_sweep >= 0
        self._earlier_labels = self._earlier_labels.copy()
        self._earlier_labels[indices] = label_indices[is_earlier]

    def _select_labels_by_vote(self) -> Indices:
        """Return each row's label by majority vote: first the group, then within it. Scores break ties."""
        if not len(self._vote_counts):
            return np.empty(0, np.intp)
        votes = self._vote_counts + self._score_sums / 100
        label_groups = np.array(list(self._groups.values()))
        group_votes = np.einsum("nl,lm->nm", votes, label_groups[:, None] == label_groups)
        in_top_group = group_votes == group_votes.max(axis=1, keepdims=True)
        return np.asarray(np.where(in_top_group, votes, -1).argmax(axis=1))


def _build_tracker_input(
    sweep: SweepRecord, observations: Sequence[Observation], keys: Indices
) -> SweepObservations:
    return SweepObservations(
        positions_mm=np.array([(insect.x_mm, insect.z_mm) for insect in observations]).reshape(-1, 2),
        is_manual=np.array([insect.is_manual for insect in observations], bool),
        keys=keys,
        is_full_view=sweep.is_complete and not sweep.is_occluded,
        observed_fraction=0 if sweep.is_obscured else sweep.stops_observed / sweep.stops_planned,
    )
