"""Measures a bundle on the starter's validation sets."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trapd.core.detections import Detections
from trapd.utils.arrays import ImageArray
from trapd.vision.counter import InsectCounter
from trapd_training.datasets.loader import load_labeled_images
from trapd_training.datasets.schema import LabeledImage
from trapd_training.evaluation.matching import DetectionMetrics, evaluate_counter
from trapd_training.starter.error_rates import GroupErrors

COMPOSITE_SETS = ("live-plates", "mixed-plates")
# In these, only planthoppers have boxes, if there are any.
PLANTHOPPER_SETS = (*COMPOSITE_SETS, "live-planthoppers", "planthoppers", "bycatch")
# In these, every insect has a box, and none is a planthopper.
INSECT_SETS = ("live-lookalikes", "sticky-cards", "light-trap-plates", "sticky-pi", "petri-dishes", "mirids")
# Live and dead planthoppers among other insects.
GROUP_ERROR_SETS = (*COMPOSITE_SETS, "bycatch")
QUANTIZATION_CARD_STEP = 4


@dataclass(frozen=True)
class CountingResults:
    # By set name, in the default mode and in fast mode.
    metrics: dict[str, DetectionMetrics]
    fast_metrics: dict[str, DetectionMetrics]
    group_errors: GroupErrors


class _CachingCounter:
    """Counts each image once. Images are identified by `id`, so they must outlive this object."""

    def __init__(self, counter: InsectCounter) -> None:
        self._counter = counter
        self._detections: dict[int, Detections] = {}

    def count_insects(self, image: ImageArray, px_per_mm: float) -> Detections:
        if id(image) not in self._detections:
            self._detections[id(image)] = self._counter.count_insects(image, px_per_mm)
        return self._detections[id(image)]


@dataclass(frozen=True)
class ValidationSets:
    images: dict[str, list[LabeledImage]]
    species: list[str]

    @classmethod
    def from_directory(cls, data_directory: Path, species: list[str]) -> "ValidationSets":
        names = (*PLANTHOPPER_SETS, *INSECT_SETS)
        return cls({name: load_labeled_images(data_directory / name / "val") for name in names}, species)

    def evaluate_set(self, counter: InsectCounter, name: str) -> DetectionMetrics:
        return evaluate_counter(counter, self.images[name], self._select_labels(name, counter))

    def evaluate_all_sets(self, counter: InsectCounter) -> CountingResults:
        metrics = {name: self.evaluate_set(counter, name) for name in self.images}
        fast_counter = _CachingCounter(counter.create_fast_view())
        fast_metrics = {
            name: evaluate_counter(fast_counter, images, self._select_labels(name, counter))
            for name, images in self.images.items()
        }
        # The verifier rejects no pest, so the detector alone determines what is missed.
        plates = [image for name in GROUP_ERROR_SETS for image in self.images[name]]
        detector_metrics = evaluate_counter(fast_counter, plates, counter.labels)
        return CountingResults(metrics, fast_metrics, compute_group_errors(detector_metrics, metrics))

    def compute_quantization_metrics(self, counter: InsectCounter) -> list[float]:
        """Return species recall, and F1 on the sets in which half a point is more than a few insects."""
        cards = self.images["sticky-cards"][::QUANTIZATION_CARD_STEP]
        f1_scores = [self.evaluate_set(counter, name).f1 for name in COMPOSITE_SETS]
        f1_scores.append(evaluate_counter(counter, cards, counter.labels).f1)
        return [self._measure_species_recall(counter), *f1_scores]

    def _select_labels(self, set_name: str, counter: InsectCounter) -> list[str]:
        """Return the labels whose detections are evaluated on a set."""
        return self.species if set_name in PLANTHOPPER_SETS else counter.labels

    def _measure_species_recall(self, counter: InsectCounter) -> float:
        """Return the mean recall on annotated boxes. Detected boxes vary it by a point per pixel."""
        plates = [image for name in COMPOSITE_SETS for image in self.images[name]]
        predicted = np.concatenate(
            [counter.classify_boxes(plate.image, plate.px_per_mm, plate.boxes_px).labels for plate in plates]
        )
        truth = np.array([label for plate in plates for label in plate.labels])
        return float(np.mean([(predicted[truth == label] == label).mean() for label in np.unique(truth)]))


def compute_group_errors(
    detected: DetectionMetrics, pest_metrics: Mapping[str, DetectionMetrics]
) -> GroupErrors:
    """Compare detections of any label on `GROUP_ERROR_SETS` with each set's planthopper detections."""
    true_positive_count = sum(pest_metrics[name].true_positive_count for name in GROUP_ERROR_SETS)
    false_positive_count = sum(pest_metrics[name].false_positive_count for name in GROUP_ERROR_SETS)
    return GroupErrors(
        miss_rate=1 - detected.recall,
        pest_as_other_rate=max(1 - true_positive_count / max(detected.true_positive_count, 1), 0),
        other_as_pest_rate=min(false_positive_count / max(detected.false_positive_count, 1), 1),
        other_support=detected.false_positive_count,
    )
