"""Reclassifies the insects of past nights with the active model. Boxes and reviews do not change."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import date
from functools import partial
from sqlite3 import Connection
from uuid import uuid4

import numpy as np

from trapd.bundles.registry import ModelRegistry
from trapd.core.records import Prediction, Recount, SweepRecord
from trapd.i18n import LazyMessage, Translator
from trapd.station.db import nights, reviews, sweeps
from trapd.station.db.database import Database
from trapd.station.review.crops import CropProvider
from trapd.station.review.queries import ReviewQueries
from trapd.vision.counter import InsectCounter
from trapd.vision.runtimes.cpu import CpuRuntime


class Recounter:
    def __init__(
        self,
        registry: ModelRegistry,
        database: Database,
        queries: ReviewQueries,
        crop_provider: CropProvider,
        fast: bool,
    ) -> None:
        self._registry = registry
        self._database = database
        self._queries = queries
        self._crop_provider = crop_provider
        self._fast = fast

    def recount_nights(
        self, first_night: date, submit: Callable[[Recount], object], get_time_s: Callable[[], float]
    ) -> Iterator[LazyMessage]:
        """Submit a `Recount` for each night from the latest back to `first_night`, and yield the progress.

        A night is skipped if it has a valid audit, or if any of the frames that it needs is missing.
        """
        bundle = self._registry.open_active_bundle()
        # One thread leaves a core free for sweeps.
        counter = InsectCounter(bundle, CpuRuntime(bundle, bundle.cpu_runtime, thread_count=1), self._fast)
        with self._database.read_snapshot() as connection:
            night_names = list(nights.get_night_statuses(connection, first_night.isoformat()))
        recounted_count = 0
        audited_count = 0
        incomplete_count = 0
        for remaining_count, night in reversed(list(enumerate(night_names, 1))):
            yield partial(_describe_progress, night, remaining_count)
            with self._database.read_snapshot() as connection:
                # An audit is more accurate than any model, and applies only to the predictions it checked.
                if self._has_valid_audit(connection, night):
                    audited_count += 1
                    continue
                predictions = self._predict_night(connection, counter, night)
            if predictions is None:
                incomplete_count += 1
            elif predictions:
                submit(Recount(str(uuid4()), get_time_s(), bundle.metadata, predictions))
                recounted_count += 1
        yield lambda _: _(
            "Nights recounted: {done}. Left as they were: {audited} audited, {lacking} without pictures.",
            done=recounted_count,
            audited=audited_count,
            lacking=incomplete_count,
        )

    def _has_valid_audit(self, connection: Connection, night: str) -> bool:
        # This check avoids tracking a night that has no audit at all.
        if not reviews.load_audit(connection, night):
            return False
        audit = self._queries.load_night_view(night).audit
        return audit is not None and audit.is_valid

    def _predict_night(
        self, connection: Connection, counter: InsectCounter, night: str
    ) -> dict[str, tuple[Prediction, ...]] | None:
        """Return predictions, by sweep id, for the sweeps of another model; None if a frame is missing."""
        model_id = counter.bundle.id
        predictions_by_sweep = {}
        for sweep_ref in sweeps.list_night_sweeps(connection, night):
            sweep = sweeps.load_sweep(connection, sweep_ref.number)
            if sweep.model.id == model_id:
                continue
            # After a rollback, this model's original predictions are still stored.
            stored_predictions = sweeps.load_original_predictions(connection, sweep_ref.number, model_id)
            predictions = stored_predictions or self._classify_sweep(connection, counter, sweep)
            if predictions is None:
                return None
            predictions_by_sweep[sweep.id] = predictions
        return predictions_by_sweep

    def _classify_sweep(
        self, connection: Connection, counter: InsectCounter, sweep: SweepRecord
    ) -> tuple[Prediction, ...] | None:
        """Return a prediction for each of the sweep's observations; None if a frame is missing."""
        indices_by_frame = defaultdict(list)
        for index, observation in enumerate(sweep.observations):
            indices_by_frame[observation.frame_index].append(index)
        predictions = {}
        for frame_index, indices in indices_by_frame.items():
            image = self._crop_provider.load_image(sweeps.get_image_path(connection, sweep.id, frame_index))
            if image is None:
                return None
            boxes_px = np.array([sweep.observations[index].box_px for index in indices])
            detections = counter.classify_boxes(image, sweep.geometry.px_per_mm, boxes_px)
            scores = detections.scores.round(3).tolist()
            for index, label, score in zip(indices, detections.labels, scores, strict=True):
                predictions[index] = Prediction(label, score)
        return tuple(predictions[index] for index in range(len(predictions)))


def _describe_progress(night: str, remaining_count: int, _: Translator) -> str:
    return _("Recounting {night}. Nights left: {left}.", night=night, left=remaining_count)
