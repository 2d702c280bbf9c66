"""Rebuilds a night's tracks and audit from its stored sweeps and reviews."""

from dataclasses import dataclass, field
from sqlite3 import Connection

from trapd.core.audit import Audit, SampledTrack
from trapd.core.night_counts import NightAccumulator, NightStart, NightTracks
from trapd.core.night_coverage import NightPlan
from trapd.core.tracking import PlateKind, TrackerState
from trapd.station.db import nights, reviews, state, sweeps
from trapd.station.db.reviews import StoredAudit
from trapd.station.db.sweeps import SweepRef

MAX_CACHED_NIGHTS = 3


@dataclass
class _CacheEntry:
    initial_state_bytes: bytes | None
    accumulator: NightAccumulator
    sweep_refs: list[SweepRef] = field(default_factory=list)

    def is_prefix_of(
        self, initial_state_bytes: bytes | None, plate_kind: PlateKind, sweep_refs: list[SweepRef]
    ) -> bool:
        """Return whether the accumulator can be brought up to date by adding sweeps."""
        return (
            self.initial_state_bytes == initial_state_bytes
            and self.accumulator.plate_kind == plate_kind
            and self.sweep_refs == sweep_refs[: len(self.sweep_refs)]
        )


class AccumulatorCache:
    """An LRU cache of accumulators, because tracking a full plate again is slow. Not thread-safe."""

    def __init__(self) -> None:
        self._entries: dict[str, _CacheEntry] = {}

    def invalidate_all(self) -> None:
        self._entries.clear()

    def load_accumulator(self, connection: Connection, night: str, plate_kind: PlateKind) -> NightAccumulator:
        """Return the accumulator of all the night's stored sweeps. A later call may add sweeps to it."""
        sweep_refs = sweeps.list_night_sweeps(connection, night)
        state_bytes = nights.load_initial_state_bytes(connection, night)
        entry = self._entries.pop(night, None)
        if not entry or not entry.is_prefix_of(state_bytes, plate_kind, sweep_refs):
            initial_state = _decode_initial_state(connection, state_bytes)
            entry = _CacheEntry(state_bytes, NightAccumulator(initial_state, plate_kind))
        for sweep_ref in sweep_refs[len(entry.sweep_refs) :]:
            entry.accumulator.add_sweep(sweep_ref.number, sweeps.load_sweep(connection, sweep_ref.number))
            entry.sweep_refs.append(sweep_ref)
        self._entries[night] = entry
        if len(self._entries) > MAX_CACHED_NIGHTS:
            del self._entries[next(iter(self._entries))]
        return entry.accumulator


def _decode_initial_state(connection: Connection, state_bytes: bytes | None) -> TrackerState | None:
    """Return None if no earlier night has a state because a recovery has lost them."""
    if state_bytes:
        return TrackerState.from_bytes(state_bytes)
    return None if state.is_history_lost(connection) else TrackerState()


def load_tracks(
    connection: Connection, night: str, accumulator: NightAccumulator, plan: NightPlan | None = None
) -> NightTracks:
    """Return the accumulator's tracks with the night's annotations applied. `plan` defaults to the stored."""
    plan = plan or nights.load_night_plan(connection, night)
    previous_model_id, previous_label_counts = nights.load_previous_counts(connection, night) or (None, None)
    start = NightStart(
        lamp_on_s=plan.lamp_on_s if plan else None,
        follows_gap=nights.count_gap_nights(connection, night) > 0,
        previous_label_counts=previous_label_counts,
        previous_model_id=previous_model_id,
    )
    annotations = reviews.load_night_annotations(connection, night)
    known_groups = {}
    if annotations:
        known_groups = sweeps.load_model_labels(connection) | reviews.load_site_labels(connection)
    return accumulator.build_tracks(annotations, known_groups, start)


def build_audit(stored: StoredAudit, accumulator: NightAccumulator, tracks: NightTracks) -> Audit:
    """Return the audit, without sampled observations that have since been matched to an earlier night."""
    labels_by_row = {accumulator.find_row(key): label for key, label in stored.sample.items()}
    sample = [SampledTrack(row, label) for row, label in labels_by_row.items() if row >= 0]
    is_same_model = stored.model_id == accumulator.model.id
    return Audit(tracks, stored.stratum_sizes, sample, stored.sweep_count, is_same_model)
