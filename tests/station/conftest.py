import numpy as np
import pytest

from trapd.adaptation import embeddings

EMBEDDING_CACHE = {}


@pytest.fixture
def cached_embeddings(monkeypatch):
    """Embed each crop once for each network. These tests review the same plate, and embedding is slow."""
    embed_crops = embeddings._embed_crops

    def embed_with_cache(bundle, stage, crops, augment):
        keys = [(bundle.manifest.sha256[stage.graph.file], augment, crop) for crop in crops]
        missing_keys = [key for key in keys if key not in EMBEDDING_CACHE]
        if missing_keys:
            rows = embed_crops(bundle, stage, [crop for *_, crop in missing_keys], augment)
            EMBEDDING_CACHE.update(zip(missing_keys, rows, strict=True))
        return np.array([EMBEDDING_CACHE[key] for key in keys])

    monkeypatch.setattr(embeddings, "_embed_crops", embed_with_cache)
