"""Refits and evaluates the office's models on the pool of reviews."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import simplejpeg

from trapd.adaptation.embedding_cache import EmbeddingCache, ProgressCallback
from trapd.adaptation.pooled import PoolSample, evaluate_bundle, refit_pool
from trapd.bundles.bundle import Bundle, open_bundle
from trapd.core.model_evaluation import is_candidate_recommended
from trapd.core.records import Crop
from trapd.errors import TrapdError
from trapd.office.db import OfficeDatabase, open_database
from trapd.office.fleet.model_store import ModelRecord, ModelStore
from trapd.vision.runtimes.cpu import get_default_thread_count

# In the office's state directory. It may be deleted at any time.
CACHE_DIRECTORY = "cache"
# Bounds the memory of a refit. Beyond it, the earliest nights are left out.
MAX_POOL_SIZE = 60_000
# No station sends a crop outside these limits.
MAX_CROP_SIDE_PX = 1024
MIN_CROP_PX_PER_MM = 0.5
MAX_CROP_PX_PER_MM = 100


class Baseline(NamedTuple):
    """The model that a candidate is compared with."""

    bundle: Bundle
    # How many stations run it.
    station_count: int


class FleetLearner:
    def __init__(
        self, state_dir: Path, fast: bool = False, on_progress: ProgressCallback | None = None
    ) -> None:
        """With `fast`, models are compared as in that `[model] mode`. `on_progress` reports the embedding."""
        self._state_dir = state_dir
        self._store = ModelStore(state_dir)
        self._fast = fast
        self._on_progress = on_progress

    def select_baseline(self, name: str | None, now_s: float) -> Baseline:
        """Return the model with the id or path `name`, or by default the one in use."""
        with open_database(self._state_dir) as database:
            station_counts = count_stations_by_model(database)
        if name is None:
            bundle = find_model_in_use(self._store, station_counts)
        else:
            bundle = self._store.resolve_bundle(name, now_s)
        return Baseline(bundle, station_counts[bundle.id])

    def refit_model(self, baseline: Bundle, now_s: float) -> ModelRecord:
        """Store `baseline` with its heads refitted to the pool, whether or not it is recommended."""
        with self._store.acquire_lock():
            with open_database(self._state_dir) as database, database.snapshot():
                samples = load_pool_samples(database, baseline)
                taxonomy = database.labels.load_taxonomy()
                groups = load_label_groups(database)
            with open_cache(self._state_dir, self._on_progress) as cache:
                thread_count = get_default_thread_count()
                refit = refit_pool(baseline, samples, groups, self._fast, thread_count, cache, taxonomy)
            record = ModelRecord(
                id=self._store.add_bundle(refit.files, now_s).id,
                created_s=now_s,
                origin="refit",
                parent_id=baseline.id,
                review_count=refit.sample_count,
                station_count=refit.station_count,
                baseline_id=baseline.id,
                evaluated_s=now_s,
                evaluations=refit.evaluations,
                is_recommended=refit.is_recommended,
            )
            self._store.save_record(record)
            with open_database(self._state_dir) as database:
                used_ids = {*database.fleet.list_referenced_model_ids(), *count_stations_by_model(database)}
            self._store.delete_unused_refits(used_ids)
        return record

    def evaluate_model(self, name: str, baseline: Bundle, now_s: float) -> ModelRecord:
        """Compare the model with the id or path `name` with `baseline`, and store the result."""
        with self._store.acquire_lock():
            candidate = self._store.resolve_bundle(name, now_s)
            if candidate.id == baseline.id:
                raise TrapdError(
                    f"{candidate.id} would be compared with itself. Name another with --against."
                )
            with open_database(self._state_dir) as database, database.snapshot():
                # An adapted bundle lists the reviews that it learned. Another may have learned any export.
                is_adapted = candidate.manifest.adaptation is not None
                training_nights = set() if is_adapted else database.pool.load_training_nights()
                samples = load_pool_samples(database, baseline)
            samples = [
                sample for sample in samples if (sample.station_id, sample.night) not in training_nights
            ]
            with open_cache(self._state_dir, self._on_progress) as cache:
                thread_count = get_default_thread_count()
                evaluation = evaluate_bundle(baseline, candidate, samples, self._fast, thread_count, cache)
            changes = {
                "baseline_id": baseline.id,
                "evaluated_s": now_s,
                "evaluations": (evaluation,),
                "is_recommended": is_candidate_recommended([evaluation]),
            }
            record = self._store.find_record(candidate.id) or ModelRecord(id=candidate.id, created_s=now_s)
            record = record.model_copy(update=changes)
            self._store.save_record(record)
        return record


def open_cache(state_dir: Path, on_progress: ProgressCallback | None = None) -> EmbeddingCache:
    return EmbeddingCache(state_dir / CACHE_DIRECTORY / "embeddings.sqlite", on_progress)


def count_stations_by_model(database: OfficeDatabase) -> Counter[str]:
    return Counter(health.model_id for health in database.fleet.load_health_models().values())


def find_model_in_use(store: ModelStore, station_counts: Mapping[str, int]) -> Bundle:
    """Return the office's model that most stations run, or the starter if none runs any."""
    starter = open_bundle()
    known_ids = [*(record.id for record in store.list_records()), starter.id]
    model_id = max(known_ids, key=lambda known_id: station_counts.get(known_id, 0))
    return (store.find_bundle(model_id) if station_counts.get(model_id) else None) or starter


def load_label_groups(database: OfficeDatabase) -> dict[str, str]:
    """Return the group of each label that a station has reported."""
    taxonomy = database.labels.load_taxonomy()
    return {name: info.group for name, info in taxonomy.items()} | database.pool.load_label_groups()


def load_pool_samples(database: OfficeDatabase, bundle: Bundle) -> list[PoolSample]:
    """Return the reviews that can be trained on. False positives get the debris label of `bundle`."""
    debris_label = bundle.metadata.debris_label
    audited_insects = {
        (audit.station_id, ref)
        for audit in database.pool.list_audits()
        for ref in audit.draw.predicted_labels
    }
    samples = []
    for review in database.pool.list_reviews()[-MAX_POOL_SIZE:]:
        label = review.label or debris_label
        crop = load_valid_crop(database, review.station_id, review.ref)
        if label and crop and not review.is_duplicate_box:
            is_audited = (review.station_id, review.ref) in audited_insects
            samples.append(PoolSample(review.station_id, review.night, review.ref, label, crop, is_audited))
    return samples


def load_valid_crop(database: OfficeDatabase, station_id: str, ref: str) -> Crop | None:
    """Return None for a corrupt or oversized crop, so that one station cannot block every refit."""
    crop = database.pool.load_crop(station_id, ref)
    if crop is None or not MIN_CROP_PX_PER_MM <= crop.px_per_mm <= MAX_CROP_PX_PER_MM:
        return None
    try:
        if max(simplejpeg.decode_jpeg_header(crop.jpeg)[:2]) > MAX_CROP_SIDE_PX:
            return None
        simplejpeg.decode_jpeg(crop.jpeg, "GRAY", min_width=1, min_height=1)
    except ValueError:
        return None
    return crop
