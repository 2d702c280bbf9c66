"""Read-only queries of nights and sweeps, for review."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from sqlite3 import Connection
from threading import Lock
from typing import NamedTuple

from trapd.core.geometry import Geometry
from trapd.core.night_view import NightView, ReviewItem, build_earlier_night_item
from trapd.core.records import KEYS_PER_SWEEP, WITHDRAWN, FrameRecord, ModelMetadata, Observation
from trapd.core.tracking import PlateKind
from trapd.station.db import nights, reviews, sweeps
from trapd.station.db.database import Database
from trapd.station.db.sweeps import SweepRef
from trapd.station.results.night_loader import AccumulatorCache, build_audit, load_tracks


class SweepItem(NamedTuple):
    observation: Observation
    # It has the observation's own key, and the label of its track.
    review: ReviewItem


@dataclass(frozen=True)
class SweepView:
    number: int
    id: str
    night: str
    geometry: Geometry
    frames: list[FrameRecord]
    # In index order, without withdrawn observations.
    items: list[SweepItem]
    night_view: NightView


class ReviewQueries:
    """A `read_*` method uses the caller's snapshot, and every other method opens its own. Thread-safe."""

    def __init__(
        self, database: Database, plate_kind: PlateKind, get_model: Callable[[], ModelMetadata]
    ) -> None:
        self._database = database
        self._plate_kind = plate_kind
        self._get_model = get_model
        self._cache = AccumulatorCache()
        self._cache_lock = Lock()

    def load_night_view(self, night: str) -> NightView:
        """Return the night's tracks and audit. An unknown night has no tracks."""
        with self._database.read_snapshot() as connection:
            return self.read_night_view(connection, night)

    def load_sweep_view(self, sweep_id: str) -> SweepView | None:
        with self._database.read_snapshot() as connection:
            sweep = sweeps.find_sweep(connection, sweep_id)
            if not sweep:
                return None
            return self.read_sweep_view(connection, sweep, self.read_night_view(connection, sweep.night))

    def find_sweep(self, id_or_number: str | int) -> SweepRef | None:
        with self._database.read_snapshot() as connection:
            if isinstance(id_or_number, str):
                return sweeps.find_sweep(connection, id_or_number)
            return sweeps.find_sweep_by_number(connection, id_or_number)

    def get_labels(self) -> dict[str, str]:
        """Return the labels that a technician can assign, each mapped to its group."""
        with self._database.read_snapshot() as connection:
            return self.read_labels(connection)

    def get_model_id(self) -> str:
        return self._get_model().id

    def get_model_labels(self) -> list[str]:
        return list(self._get_model().groups)

    def get_site_labels(self) -> dict[str, str]:
        with self._database.read_snapshot() as connection:
            return reviews.load_site_labels(connection)

    def count_annotations(self) -> dict[str | None, int]:
        with self._database.read_snapshot() as connection:
            return reviews.count_annotations(connection)

    def read_night_view(self, connection: Connection, night: str) -> NightView:
        plan = nights.load_night_plan(connection, night)
        plate_kind = plan.kind if plan else self._plate_kind
        with self._cache_lock:
            # A copy, because another thread may add sweeps to the cached accumulator.
            accumulator = copy(self._cache.load_accumulator(connection, night, plate_kind))
            tracks = load_tracks(connection, night, accumulator)
        stored_audit = reviews.load_audit(connection, night)
        audit = build_audit(stored_audit, accumulator, tracks) if stored_audit else None
        return NightView(accumulator, tracks, audit)

    def read_sweep_view(self, connection: Connection, sweep: SweepRef, night_view: NightView) -> SweepView:
        record = sweeps.load_sweep(connection, sweep.number)
        rows = night_view.accumulator.rows_by_sweep[sweep.number].tolist()
        origin_keys = night_view.accumulator.origin_keys_by_sweep[sweep.number].tolist()
        annotations = reviews.load_annotations(connection, origin_keys)
        items = []
        for index, observation in enumerate(record.observations):
            if observation.is_withdrawn:
                continue
            key = sweep.number * KEYS_PER_SWEEP + index
            if rows[index] >= 0:
                item = night_view.get_item(rows[index])._replace(key=key)
            else:
                annotation = annotations.get(origin_keys[index], WITHDRAWN)
                item = build_earlier_night_item(key, observation, annotation)
            items.append(SweepItem(observation, item))
        frames = sweeps.list_frames(connection, sweep.id)
        return SweepView(sweep.number, sweep.id, sweep.night, record.geometry, frames, items, night_view)

    def read_annotation(self, connection: Connection, night_view: NightView, key: int) -> str | None:
        """Return the annotation of the insect that observation `key` shows, or WITHDRAWN if it has none."""
        row = night_view.accumulator.find_row(key)
        if row >= 0:
            return night_view.get_item(row).annotation
        origin_key = get_origin_key(night_view, key)
        return reviews.load_annotations(connection, [origin_key]).get(origin_key, WITHDRAWN)

    def read_labels(self, connection: Connection) -> dict[str, str]:
        labels = dict(self._get_model().groups)
        for label, group in reviews.load_site_labels(connection).items():
            labels.setdefault(label, group)
        return labels


def get_origin_key(night_view: NightView, key: int) -> int:
    """Return the key of the first observation of the insect that observation `key` shows."""
    sweep_number, index = divmod(key, KEYS_PER_SWEEP)
    return int(night_view.accumulator.origin_keys_by_sweep[sweep_number][index])
