"""Validates technicians' requests, and submits them to the writer as reviews."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from sqlite3 import Connection
from typing import NamedTuple
from uuid import uuid4

from trapd.core.geometry import PointMm
from trapd.core.night_view import NightView
from trapd.core.records import (
    KEYS_PER_SWEEP,
    UNCERTAIN,
    WITHDRAWN,
    Annotation,
    Correction,
    Observation,
    ObservationRef,
)
from trapd.i18n import LocalizedError
from trapd.station.db import reviews, sweeps
from trapd.station.db.database import Database
from trapd.station.db.sweeps import SweepRef
from trapd.station.results.writer import DurableWriter
from trapd.station.review.audit_draws import draw_audit, to_audit_sample
from trapd.station.review.crops import CropProvider
from trapd.station.review.labels import require_label
from trapd.station.review.markers import build_manual_observation, find_observation_at
from trapd.station.review.queries import ReviewQueries, get_origin_key

MAX_ANNOTATIONS = 1000
# Keys come from requests, and must fit in both SQLite's and JavaScript's integers.
_KEY_LIMIT = 2**53


class AnnotationConflictError(LocalizedError):
    """Some insects no longer have the annotations that the submitter expected. Nothing was stored."""

    def __init__(self, current_labels: Mapping[int, str | None], removed_keys: list[int]) -> None:
        super().__init__(
            "Not saved: someone else has changed {count} of these. The page now shows their change.",
            count=len(current_labels) + len(removed_keys),
        )
        self.current_labels = current_labels
        # The keys of manual observations that were withdrawn.
        self.removed_keys = removed_keys


class DuplicateObservationError(LocalizedError):
    """A manual observation would duplicate the observation with `key`."""

    def __init__(self, key: int) -> None:
        super().__init__("An insect is marked there already. Select it to change its label.")
        self.key = key


class _Target(NamedTuple):
    """A stored observation."""

    key: int
    sweep: SweepRef
    observation: Observation

    @property
    def ref(self) -> ObservationRef:
        return ObservationRef(self.sweep.id, self.key % KEYS_PER_SWEEP)


class ReviewService:
    """Every method raises LocalizedError if the request is invalid or cannot be stored."""

    def __init__(
        self,
        database: Database,
        writer: DurableWriter,
        queries: ReviewQueries,
        crop_provider: CropProvider,
        get_time_s: Callable[[], float],
    ) -> None:
        self._database = database
        self._writer = writer
        self._queries = queries
        self._crop_provider = crop_provider
        self._get_time_s = get_time_s

    def submit_annotations(
        self,
        labels_by_key: Mapping[int, str | None],
        expected_labels: Mapping[int, str | None] | None = None,
        review_outcomes: Mapping[str, str] | None = None,
    ) -> list[int]:
        """Annotate insects by the key of any observation. Each changes the night that its insect arrived.

        WITHDRAWN removes a manual observation; return the keys of those. With `expected_labels`, raise
        AnnotationConflictError if an insect's annotation is neither the expected nor the submitted one.
        `review_outcomes`, of the office's reviews, are stored in the same transaction.
        """
        if len(labels_by_key) > MAX_ANNOTATIONS:
            raise LocalizedError("Correct at most {most} insects at once.", most=MAX_ANNOTATIONS)
        with self._lock_and_read() as connection:
            # Key order is frame order, so each frame is decoded once.
            targets = [_require_target(connection, key) for key in sorted(labels_by_key)]
            get_night_view = cache(partial(self._queries.read_night_view, connection))
            if expected_labels is not None:
                self._check_conflicts(connection, get_night_view, targets, labels_by_key, expected_labels)
            for label in set(labels_by_key.values()):
                if label and label != UNCERTAIN:
                    require_label(connection, self._queries, label)
            annotations = []
            for target in targets:
                view = get_night_view(target.sweep.night)
                annotations += self._build_annotations(connection, view, target, labels_by_key[target.key])
            self._write_correction(annotations, review_outcomes)
        return [
            target.key
            for target in targets
            if target.observation.is_manual and labels_by_key[target.key] == WITHDRAWN
        ]

    def add_missed_insect(self, sweep_id: str, frame_index: int, aligned_mm: PointMm, label: str) -> int:
        """Add a manual observation at `aligned_mm` in one frame of a sweep, and return its key."""
        with self._writer.lock:
            target = self._add_manual_observation(sweep_id, frame_index, aligned_mm, label)
            # Only the tracker can tell whether the insect was observed before, and so has an origin.
            if get_origin_key(self._queries.load_night_view(target.sweep.night), target.key) != target.key:
                self.submit_annotations({target.key: label})
        return target.key

    def start_audit(self, night: str) -> None:
        """Sample the night's insects. An audit that is not stale is kept, so a result cannot be resampled."""
        with self._lock_and_read() as connection:
            view = self._queries.read_night_view(connection, night)
            if view.audit and not view.audit.is_stale:
                return
            draw = draw_audit(view, reviews.load_audit(connection, night))
            if draw is None:
                raise LocalizedError("This night has no insects to audit.")
            self._writer.write_review(to_audit_sample(draw, self._get_time_s()))

    @contextmanager
    def _lock_and_read(self) -> Iterator[Connection]:
        """Yield a snapshot under the writer's lock, so that it is still current when a review is written."""
        with self._writer.lock, self._database.read_snapshot() as connection:
            yield connection

    def _add_manual_observation(
        self, sweep_id: str, frame_index: int, aligned_mm: PointMm, label: str
    ) -> _Target:
        with self._lock_and_read() as connection:
            require_label(connection, self._queries, label)
            sweep = sweeps.find_sweep(connection, sweep_id)
            frames = sweeps.list_frames(connection, sweep_id)
            if not sweep or not 0 <= frame_index < len(frames):
                raise LocalizedError("Tap a place that the sweep shows.")
            record = sweeps.load_sweep(connection, sweep.number)
            first_key = sweep.number * KEYS_PER_SWEEP
            observation = build_manual_observation(
                record.geometry, frames[frame_index], frame_index, aligned_mm, label
            )
            existing_index = find_observation_at(record.geometry, record.observations, aligned_mm)
            if existing_index is not None:
                raise DuplicateObservationError(first_key + existing_index)
            index = len(record.observations)
            crop = self._crop_provider.extract_crop(connection, sweep.number, observation)
            self._write_correction([Annotation(sweep_id, index, label, crop, manual_observation=observation)])
        return _Target(first_key + index, sweep, observation)

    def _check_conflicts(
        self,
        connection: Connection,
        get_night_view: Callable[[str], NightView],
        targets: Iterable[_Target],
        labels_by_key: Mapping[int, str | None],
        expected_labels: Mapping[int, str | None],
    ) -> None:
        current_labels = {}
        removed_keys = []
        for key, sweep, observation in targets:
            current = self._queries.read_annotation(connection, get_night_view(sweep.night), key)
            # An annotation that equals the submitted one is no conflict, so a request can be retried.
            if current == labels_by_key[key]:
                continue
            if observation.is_withdrawn:
                removed_keys.append(key)
            elif current != expected_labels.get(key, WITHDRAWN):
                current_labels[key] = current
        if current_labels or removed_keys:
            raise AnnotationConflictError(current_labels, removed_keys)

    def _build_annotations(
        self, connection: Connection, view: NightView, target: _Target, label: str | None
    ) -> list[Annotation]:
        """Return the annotations that give `label` to the insect that `target` shows."""
        origin = _require_target(connection, get_origin_key(view, target.key))
        is_manual = target.observation.is_manual
        if label == WITHDRAWN:
            if is_manual:
                return [Annotation(*target.ref, WITHDRAWN)]
            # The insect's manual observations are annotations of it too.
            manual_keys = reviews.list_overriding_keys(connection, origin.key)
            manual_targets = [_require_target(connection, key) for key in manual_keys]
            return [Annotation(*withdrawn.ref, WITHDRAWN) for withdrawn in [origin, *manual_targets]]
        if target.observation.is_withdrawn:
            raise LocalizedError("There is no insect {key}. Load the page again.", key=target.key)

        row = view.accumulator.find_row(target.key)
        last_sweep = view.accumulator.sweeps[view.tracks.last_sweep[row] if row >= 0 else -1]
        sweep_id, index = target.ref if is_manual else origin.ref
        annotation = Annotation(
            sweep_id=sweep_id,
            observation_index=index,
            label=label,
            crop=None if label == UNCERTAIN else self._crop_provider.read_crop(connection, target.key),
            last_seen_s=last_sweep.run.started_s,
            origin=origin.ref if is_manual and origin.key != target.key else None,
        )
        return [annotation]

    def _write_correction(
        self, annotations: Iterable[Annotation], review_outcomes: Mapping[str, str] | None = None
    ) -> None:
        correction = Correction(str(uuid4()), self._get_time_s(), tuple(annotations), review_outcomes or {})
        self._writer.write_review(correction)


def _require_target(connection: Connection, key: int) -> _Target:
    """Return the observation with `key`. Raise LocalizedError if there is none."""
    sweep_number, index = divmod(key, KEYS_PER_SWEEP)
    sweep = sweeps.find_sweep_by_number(connection, sweep_number) if 0 <= key < _KEY_LIMIT else None
    observation = sweeps.load_observation(connection, sweep_number, index) if sweep else None
    if not sweep or not observation:
        raise LocalizedError("There is no insect {key}. Load the page again.", key=key)
    return _Target(key, sweep, observation)
