"""Embeds the pool's new crops, and selects the crops to review next. The collector runs it as a process."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from trapd.adaptation.active_learning import select_informative_rows
from trapd.adaptation.embedding_cache import EmbeddingCache
from trapd.adaptation.embeddings import load_embeddings
from trapd.adaptation.pooled import cache_pool_embeddings
from trapd.bundles.bundle import Bundle
from trapd.core.records import Crop
from trapd.errors import TrapdError
from trapd.office.db import open_database
from trapd.office.fleet import learning
from trapd.office.fleet.model_store import ModelStore
from trapd.utils.filesystem import write_atomically
from trapd.vision.crop_classifier import load_stages
from trapd.vision.runtimes.cpu import CpuRuntime

SUGGESTION_COUNT = 180
# The suggestions are chosen among this many unreviewed crops, in view of this many of the latest reviews.
MAX_CANDIDATE_COUNT = 1500
MAX_REFERENCE_COUNT = 2000
NICENESS = 19
# Each is a station and an insect's "SWEEP:INDEX".
_SUGGESTIONS_ADAPTER = TypeAdapter(list[tuple[str, str]])


def update_pool(state_dir: Path) -> None:
    store = ModelStore(state_dir)
    with open_database(state_dir) as database, database.snapshot():
        bundle = learning.find_model_in_use(store, learning.count_stations_by_model(database))
        reviewed = [sample.crop for sample in learning.load_pool_samples(database, bundle)]
        candidates = {
            key: crop
            for key in database.pool.list_unreviewed_insects(MAX_CANDIDATE_COUNT)
            if (crop := learning.load_valid_crop(database, *key))
        }
    if not bundle.manifest.crop_classifier:
        return
    # What the recommended model is unsure of is still to be learned.
    record = store.find_recommended_record()
    ranking_bundle = (store.find_bundle(record.id) if record and record.origin == "refit" else None) or bundle
    with learning.open_cache(state_dir) as cache:
        keys = list(candidates)
        rows = _rank_crops(ranking_bundle, list(candidates.values()), reviewed[-MAX_REFERENCE_COUNT:], cache)
        write_atomically(
            _get_suggestions_path(state_dir), _SUGGESTIONS_ADAPTER.dump_json([keys[row] for row in rows])
        )
        cache_pool_embeddings(bundle, reviewed, cache)
        cache.delete_unused()


def load_suggestions(state_dir: Path) -> list[tuple[str, str]]:
    """Return the station and ref of each crop that the latest update selected."""
    try:
        return _SUGGESTIONS_ADAPTER.validate_json(_get_suggestions_path(state_dir).read_bytes())
    except (FileNotFoundError, ValidationError):
        return []


def _rank_crops(
    bundle: Bundle, crops: Sequence[Crop], reviewed: Sequence[Crop], cache: EmbeddingCache
) -> list[int]:
    """Return the rows of `crops` to review, by the first stage alone."""
    if not crops:
        return []
    [stage] = load_stages(bundle, CpuRuntime(bundle, bundle.cpu_runtime, thread_count=1), fast=True)
    # Unreviewed crops are soon replaced by later nights', so they are not cached.
    embeddings = load_embeddings(bundle, stage, crops, augment=False, cache=None)[:, 0]
    references = load_embeddings(bundle, stage, reviewed, False, cache)[:, 0] if reviewed else np.empty(0)
    probabilities = stage.head.compute_probabilities(embeddings)
    return select_informative_rows(embeddings, probabilities, references, SUGGESTION_COUNT)


def _get_suggestions_path(state_dir: Path) -> Path:
    return state_dir / learning.CACHE_DIRECTORY / "suggestions.json"


if __name__ == "__main__":
    os.nice(NICENESS)
    try:
        update_pool(Path(sys.argv[1]))
    except TrapdError as error:
        sys.exit(str(error))
