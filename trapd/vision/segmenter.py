"""Assigns a label to each pixel of an image."""

from collections.abc import Sequence

import cv2
import numpy as np

from trapd.bundles.manifest import SegmenterGraph
from trapd.utils.arrays import ImageArray
from trapd.vision.runtimes import InferenceFunction
from trapd.vision.transforms import pad_to_multiple, rescale_image


def preprocess_image(image: ImageArray, graph: SegmenterGraph) -> ImageArray:
    """Rescale to the graph's size, and remove dark specks with a morphological closing."""
    rescaled = rescale_image(image, graph.longest_px / max(image.shape[:2]))
    if not graph.closing_px:
        return rescaled
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (graph.closing_px, graph.closing_px))
    return cv2.morphologyEx(rescaled, cv2.MORPH_CLOSE, kernel)


def segment_image(image: ImageArray, graph: SegmenterGraph, infer: InferenceFunction) -> ImageArray:
    """Return a mask of the image's size, with each pixel's index into the manifest's labels."""
    preprocessed = preprocess_image(image, graph)
    height, width = preprocessed.shape[:2]
    probabilities = infer(pad_to_multiple(preprocessed, graph.size_multiple_px)[None])[0]
    # The argmax runs on one uint8 label at a time, because the image may be far larger than the output.
    mask = np.zeros(image.shape[:2], np.uint8)
    max_scores = np.zeros_like(mask)
    for label_index, label_probabilities in enumerate(probabilities[0, :, :height, :width]):
        scores = cv2.resize(np.round(label_probabilities * 255).astype(np.uint8), image.shape[1::-1])
        np.putmask(mask, scores > max_scores, label_index)
        np.maximum(max_scores, scores, out=max_scores)
    return mask


def measure_areas_px(mask: ImageArray, labels: Sequence[str]) -> dict[str, int]:
    return {label: int(np.count_nonzero(mask == index)) for index, label in enumerate(labels)}
