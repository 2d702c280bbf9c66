"""From an image to classified insects: normalize, detect, classify."""

from copy import copy

import numpy as np

from trapd.bundles.bundle import Bundle
from trapd.core.detections import Detections
from trapd.errors import TrapdError
from trapd.utils.arrays import Boxes, Floats, ImageArray, Mask
from trapd.vision.crop_classifier import CropClassifier, create_no_classifier_error, load_stages
from trapd.vision.detector import Detector
from trapd.vision.head import Head, LabelGroups
from trapd.vision.normalization import normalize_image
from trapd.vision.runtimes import Runtime
from trapd.vision.runtimes.cpu import CpuRuntime
from trapd.vision.verifier import Verifier


class InsectCounter:
    def __init__(self, bundle: Bundle, runtime: Runtime | None = None, fast: bool = False) -> None:
        """The default runtime is the bundle's fastest on the CPU. `fast` omits the second stage."""
        runtime = runtime or CpuRuntime(bundle, bundle.cpu_runtime)
        manifest = bundle.manifest
        self.bundle = bundle
        self.runtime_name = runtime.name
        self.fast = fast
        self.labels = manifest.label_names
        self._groups = LabelGroups(manifest.labels)
        self.classifier: CropClassifier | None = None
        self.verifier: Verifier | None = None
        if manifest.crop_classifier:
            stages = load_stages(bundle, runtime, fast)
            self.classifier = CropClassifier(stages)
            if not fast and manifest.second_stage and manifest.second_stage.verifier:
                settings = manifest.second_stage.verifier
                self.verifier = Verifier(settings, Head.from_file(bundle, settings.head_file), stages[1])
        self.detector = Detector(manifest.detector, runtime.load_graph(manifest.detector))

    def create_fast_view(self) -> "InsectCounter":
        """Return a counter that shares the loaded graphs, but uses no second stage or verifier."""
        view = copy(self)
        view.fast = True
        view.verifier = None
        if self.classifier:
            view.classifier = CropClassifier(self.classifier.stages[:1])
        return view

    def count_insects(self, image: ImageArray, px_per_mm: float) -> Detections:
        return self.count_normalized(self.normalize_image(image, px_per_mm), px_per_mm)

    def classify_boxes(self, image: ImageArray, px_per_mm: float, boxes_px: Boxes) -> Detections:
        """Classify insects that were detected earlier."""
        if not self.classifier:
            raise create_no_classifier_error()
        normalized = self.normalize_image(image, px_per_mm)
        probabilities = self.classifier.compute_probabilities(normalized, px_per_mm, boxes_px)
        return self.assign_labels(boxes_px, probabilities)

    def normalize_image(self, image: ImageArray, px_per_mm: float) -> ImageArray:
        """Return the input of the detector and the classifier."""
        return normalize_image(image, px_per_mm, self.bundle.manifest.flat_field)

    def count_normalized(self, normalized: ImageArray, px_per_mm: float) -> Detections:
        if self.verifier:
            return self._count_with_verifier(self.verifier, normalized, px_per_mm)
        boxes_px, scores = self.detector.detect_insects(normalized, px_per_mm)
        return self.assign_labels(
            boxes_px, self.compute_probabilities(normalized, px_per_mm, boxes_px, scores)
        )

    def compute_probabilities(
        self, normalized: ImageArray, px_per_mm: float, boxes_px: Boxes, detector_scores: Floats
    ) -> Floats:
        """Return a row per box and a column per label."""
        if self.classifier:
            return self.classifier.compute_probabilities(normalized, px_per_mm, boxes_px)
        score_count = detector_scores.shape[1]
        if score_count != len(self.labels):
            path = self.bundle.directory / self.bundle.manifest.detector.file
            raise TrapdError(f"{path} scores {score_count} labels, but the manifest has {len(self.labels)}.")
        return detector_scores

    def assign_labels(self, boxes_px: Boxes, probabilities: Floats) -> Detections:
        indices = self._groups.select_labels(probabilities)
        labels = tuple(self.labels[index] for index in indices)
        return Detections(boxes_px, labels, probabilities[np.arange(len(indices)), indices])

    def select_pests(self, detections: Detections) -> Mask:
        other_labels = self.bundle.manifest.other_labels
        return np.array([label not in other_labels for label in detections.labels], bool)

    def _count_with_verifier(
        self, verifier: Verifier, normalized: ImageArray, px_per_mm: float
    ) -> Detections:
        """The verifier adds faint insects and removes debris, but never a pest that the detector accepts."""
        detector = self.detector.with_min_score(verifier.settings.min_score)
        boxes_px, scores = detector.detect_insects(normalized, px_per_mm)
        probabilities = np.zeros((len(boxes_px), len(self.labels)))

        def classify_rows(selected: Mask) -> None:
            probabilities[selected] = self.compute_probabilities(
                normalized, px_per_mm, boxes_px[selected], scores[selected]
            )

        is_accepted = scores[:, 0] >= self.bundle.manifest.detector.min_score
        classify_rows(is_accepted)
        is_pest = is_accepted & self.select_pests(self.assign_labels(boxes_px, probabilities))
        is_insect = verifier.select_insects(normalized, px_per_mm, boxes_px, scores[:, 0], is_pest)
        classify_rows(is_insect & ~is_accepted)
        return self.assign_labels(boxes_px[is_insect], probabilities[is_insect])
