import numpy as np

from support.bundle_variants import STARTER
from trapd.adaptation.embedding_cache import EmbeddingCache
from trapd.core.records import Crop

CROPS = [Crop(b"a", 10), Crop(b"b", 10), Crop(b"a", 10)]


def count_embedded(path, augment=False, graph=STARTER.manifest.crop_classifier):
    """Load `CROPS`, and return how many were embedded."""
    embedded = []
    view_count = 4 if augment else 1

    def embed(crops):
        embedded.extend(crops)
        return np.array([np.full((view_count, 3), crop.jpeg[0]) for crop in crops], float)

    with EmbeddingCache(path) as cache:
        views = cache.load_embeddings(STARTER, graph, CROPS, augment, embed)
    assert views.shape == (3, view_count, 3)
    assert views[:, 0, 0].tolist() == list(b"aba")
    return len(embedded)


def test_cache_embeds_each_crop_once_for_each_preprocessing(tmp_path):
    path = tmp_path / "cache.sqlite"
    rescaled = STARTER.manifest.crop_classifier.model_copy(update={"px_per_mm": 5})

    assert [count_embedded(path, augment) for augment in (False, False, True, True, False)] == [2, 0, 2, 0, 0]
    assert count_embedded(path, graph=rescaled) == 2


def test_cache_replaces_corrupt_file(tmp_path):
    path = tmp_path / "cache.sqlite"
    path.write_bytes(b"corrupt" * 1000)

    assert count_embedded(path) == 2
