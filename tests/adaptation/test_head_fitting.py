import numpy as np

from trapd.adaptation.head_fitting import fit_head
from trapd.bundles.manifest import Label
from trapd.vision.head import Head


def test_fit_on_one_label_preserves_recall_of_absent_labels():
    rng = np.random.default_rng(0)
    class_means = rng.normal(0, 0.3, (3, 20))
    original = Head(class_means, -np.square(class_means).sum(axis=1) / 2)
    labels = [Label(name=name, group="g") for name in "abc"]
    embeddings = class_means[0] + rng.normal(0, 1, (100, 1, 20))

    fitted = fit_head(original, labels, embeddings, np.zeros(100, int))

    absent_label_embeddings = class_means[2] + rng.normal(0, 1, (2000, 20))

    def measure_recall(head):
        return (head.compute_probabilities(absent_label_embeddings).argmax(axis=1) == 2).mean()

    assert measure_recall(fitted) > measure_recall(original) - 0.05


def test_fit_learns_a_confident_mistake_despite_wrong_labels():
    rng = np.random.default_rng(0)
    labels = [Label(name="pest", group="pests"), Label(name="other_insect", group="other")]
    # The original reads feature 0. The site's pests differ from other insects in feature 1 alone.
    original = Head(np.outer([2.0, -2.0], np.eye(30)[0]), np.zeros(2))

    def draw_insects(targets):
        embeddings = rng.normal(0, 0.5, (len(targets), 30))
        embeddings[:, 0] -= 2
        embeddings[:, 1] += 3 * (targets == 0)
        return embeddings

    targets = rng.integers(2, size=500)
    noisy_targets = np.where(rng.random(500) < 0.1, 1 - targets, targets)
    fitted = fit_head(original, labels, draw_insects(targets)[:, None], noisy_targets)

    assert (fitted.compute_probabilities(draw_insects(targets)).argmax(axis=1) == targets).mean() > 0.95
    known_pests = rng.normal(0, 0.5, (500, 30)) + 2 * np.eye(30)[0]
    assert (fitted.compute_probabilities(known_pests).argmax(axis=1) == 0).mean() > 0.95
