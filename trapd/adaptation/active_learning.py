"""Selects the unreviewed crops whose labels would improve a refit most."""

import numpy as np

from trapd.utils.arrays import Floats

# A model is confidently wrong about what it has never seen, so no crop's uncertainty counts as less.
MIN_UNCERTAINTY = 0.05


def select_informative_rows(
    embeddings: Floats, probabilities: Floats, reviewed_embeddings: Floats, count: int
) -> list[int]:
    """Return up to `count` rows that are uncertain, and unlike both each other and the reviewed crops.

    This is k-means++ seeding, with each row weighted by its uncertainty.
    """
    mean = embeddings.mean(axis=0)
    deviations = embeddings.std(axis=0)
    scales = deviations + 0.1 * np.median(deviations) + 1e-6
    points = (embeddings - mean) / scales
    uncertainties = np.maximum(1 - probabilities.max(axis=1), MIN_UNCERTAINTY)
    distances = np.full(len(points), 4.0 * points.shape[1])
    if len(reviewed_embeddings):
        distances = _compute_squared_distances(points, (reviewed_embeddings - mean) / scales).min(axis=1)

    rng = np.random.default_rng(0)
    rows: list[int] = []
    for _ in range(min(count, len(points))):
        weights = uncertainties * (distances.astype(float) + 1e-9)
        weights[rows] = 0
        rows.append(int(rng.choice(len(points), p=weights / weights.sum())))
        distances = np.minimum(distances, _compute_squared_distances(points, points[rows[-1:]])[:, 0])
    return rows


def _compute_squared_distances(first: Floats, second: Floats) -> Floats:
    norms = np.square(first).sum(axis=1)[:, None] + np.square(second).sum(axis=1)
    distances: Floats = np.maximum(norms - 2 * first @ second.T, 0)
    return distances
