"""Fits the verifier: logistic regression on the detections of the training images."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.random import Generator
from sklearn.linear_model import LogisticRegression

from trapd.bundles.manifest import VerifierSettings
from trapd.core.boxes import get_box_sizes
from trapd.utils.arrays import Floats, Mask
from trapd.vision.counter import InsectCounter
from trapd.vision.head import Head
from trapd.vision.verifier import compute_features
from trapd_training.datasets.schema import ImageRecord, LabeledImage
from trapd_training.evaluation.matching import match_boxes
from trapd_training.recipes import SetSettings

SETTINGS = VerifierSettings(head_file="verifier_head.npz", min_score=0.31, skip_above=0.66)
MAX_SAMPLES_PER_SET = 1300
MAX_SAMPLES_PER_IMAGE = 60
MAX_AREA_PER_SET_MM2 = 1e6
BOX_FEATURE_COUNT = 4
# Scaling a feature down strengthens its L2 penalty. The embedding's 768 need a strong one.
EMBEDDING_SCALE = 0.15
BOX_FEATURE_SCALE = 5.0
# A detection is kept from this probability of being an insect.
MIN_PROBABILITY = 0.55


def fit_verifier(
    counter: InsectCounter, records: Sequence[ImageRecord], sets: Mapping[str, SetSettings]
) -> Head | None:
    """Return the verifier's head, or None unless the detections hold both insects and debris."""
    features: list[Floats] = []
    targets: list[bool] = []
    rng = np.random.default_rng(0)
    for name, settings in sets.items():
        set_records = [record for record in records if record.tags["set"] == name]
        # Without boxes, insects cannot be distinguished from debris.
        if not any(record.labels for record in set_records):
            continue
        max_sample_count = len(targets) + MAX_SAMPLES_PER_SET
        area_mm2 = 0.0
        for index in rng.permutation(len(set_records)):
            if len(targets) >= max_sample_count or area_mm2 >= MAX_AREA_PER_SET_MM2:
                break
            labeled = set_records[index].load_labeled_image()
            area_mm2 += labeled.image[..., 0].size / labeled.px_per_mm**2
            image_features, is_insect = _sample_detections(counter, labeled, settings, rng)
            features.extend(image_features)
            targets += is_insect.tolist()
    if len(set(targets)) < 2:
        return None
    return _fit_head(np.array(features), np.array(targets))


def _sample_detections(
    counter: InsectCounter, labeled: LabeledImage, settings: SetSettings, rng: Generator
) -> tuple[Floats, Mask]:
    """Return the features of a sample of an image's low-scoring detections, and which are insects."""
    normalized = counter.normalize_image(labeled.image, labeled.px_per_mm)
    detector = counter.detector.with_min_score(SETTINGS.min_score)
    boxes_px, label_scores = detector.detect_insects(normalized, labeled.px_per_mm)
    scores = label_scores[:, 0]
    is_insect = np.isin(np.arange(len(boxes_px)), list(match_boxes(boxes_px, labeled.boxes_px)))
    # An unmatched detection is known to be debris only where an insect would have a box.
    is_known = is_insect | (settings.unlabeled != "insects")
    if labeled.unlabeled_below_px:
        is_known |= get_box_sizes(boxes_px).max(axis=1) >= labeled.unlabeled_below_px
    candidate_rows = np.flatnonzero(is_known & (scores < SETTINGS.skip_above))
    rows = rng.permutation(candidate_rows)[:MAX_SAMPLES_PER_IMAGE]
    if not len(rows):
        return np.empty(0), is_insect[rows]
    assert counter.classifier
    stage = counter.classifier.stages[-1]
    return compute_features(stage, normalized, labeled.px_per_mm, boxes_px, scores, rows), is_insect[rows]


def _fit_head(features: Floats, targets: Mask) -> Head:
    scales = np.full(features.shape[1], EMBEDDING_SCALE)
    scales[-BOX_FEATURE_COUNT:] = BOX_FEATURE_SCALE
    mean = features.mean(axis=0)
    model = LogisticRegression(solver="newton-cholesky").fit((features - mean) * scales, targets)
    weight = model.coef_[0] * scales
    bias = model.intercept_[0] - weight @ mean - np.log(MIN_PROBABILITY / (1 - MIN_PROBABILITY))
    return Head(np.array([np.zeros_like(weight), weight], np.float32), np.array([0, bias], np.float32))
