"""Classifies a whole image."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from trapd.bundles.bundle import GenericBundle
from trapd.bundles.manifest import ATTRIBUTE_SEPARATOR, ClassifierManifest
from trapd.utils.arrays import ImageArray
from trapd.vision.head import Head
from trapd.vision.runtimes import Runtime
from trapd.vision.transforms import resize_image


class AttributePrediction(NamedTuple):
    value: str
    probability: float


class ImageClassifier:
    def __init__(self, bundle: GenericBundle[ClassifierManifest], runtime: Runtime) -> None:
        self.manifest = bundle.manifest
        self._head = Head.from_bundle(bundle, self.manifest.classifier)
        self._infer = runtime.load_graph(self.manifest.classifier)

    def compute_probabilities(self, image: ImageArray) -> dict[str, float]:
        """Return each label's probability, in descending order."""
        # The aspect ratio is not preserved, so that nothing is cropped.
        batch = resize_image(image, self.manifest.classifier.crop_wh_px)[None]
        probabilities = self._head.compute_probabilities(self._infer(batch)[0])[0]
        order = np.argsort(-probabilities, kind="stable")
        return {self.manifest.labels[index].name: float(probabilities[index]) for index in order}

    def predict_attributes(self, probabilities: dict[str, float]) -> dict[str, AttributePrediction]:
        """Return each attribute's most probable value, marginalized over the other attributes."""
        predictions = {}
        for index, attribute in enumerate(self.manifest.attributes):
            marginals: dict[str, float] = defaultdict(float)
            for label, probability in probabilities.items():
                marginals[label.split(ATTRIBUTE_SEPARATOR)[index]] += probability
            value = max(marginals, key=marginals.__getitem__)
            predictions[attribute] = AttributePrediction(value, marginals[value])
        return predictions
