import numpy as np

from trapd.adaptation.active_learning import select_informative_rows

CERTAIN = [1.0, 0.0]


def test_selection_prefers_crops_unlike_the_reviewed_ones():
    rng = np.random.default_rng(0)
    embeddings = rng.normal(0, 0.05, (200, 8))
    embeddings[:5] += 5 * np.eye(5, 8)

    rows = select_informative_rows(embeddings, np.array([CERTAIN] * 200), embeddings[5:] + 0.001, 5)

    assert sorted(rows) == [0, 1, 2, 3, 4]


def test_selection_prefers_uncertain_crops():
    embeddings = np.random.default_rng(0).normal(0, 1, (400, 50))
    probabilities = np.array([[0.5, 0.5]] * 100 + [CERTAIN] * 300)

    rows = select_informative_rows(embeddings, probabilities, np.empty(0), 40)

    assert len(set(rows)) == 40
    assert sum(row < 100 for row in rows) > 22
