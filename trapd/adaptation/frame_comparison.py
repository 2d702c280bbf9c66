"""Counts the same unlabeled frames with a candidate model and the active one, and pairs their detections."""

import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from trapd.bundles.manifest import DEFAULT_FLAT_FIELD
from trapd.core.boxes import get_box_centers, get_box_sizes
from trapd.core.detections import Detections
from trapd.core.model_differences import Discordance
from trapd.core.registration import Matches, find_pairs_within_radius, match_nearest
from trapd.utils.arrays import Floats, ImageArray, Mask
from trapd.vision.counter import InsectCounter
from trapd.vision.evidence import CLUTTER_CONTRAST
from trapd.vision.frame_quality import scale_to_pixel_bounds
from trapd.vision.normalization import PLATE_LEVEL, normalize_image

# No further frame is counted once either limit is reached.
MAX_INSECT_COUNT = 400
MAX_CPU_TIME_S = 90.0
MATCH_RADIUS_MM = 1.5
# Two insects' centers are seldom this close, even if they touch.
DUPLICATE_RADIUS_MM = 0.8


class ScaledImage(NamedTuple):
    image: ImageArray
    px_per_mm: float


class ModelOutput(NamedTuple):
    """One model's detections in one frame."""

    detections: Detections
    centers_mm: Floats
    lengths_mm: Floats
    # The box holds only bare plate, or repeats another box.
    is_spurious: Mask
    cpu_time_s: float

    def select_labels(self, labels: Collection[str]) -> Mask:
        return np.array([label in labels for label in self.detections.labels], bool)


class CountedFrame(NamedTuple):
    active: ModelOutput
    candidate: ModelOutput
    # The candidate classifier's label for each of the active model's boxes.
    reclassified_labels: tuple[str, ...]
    megapixel_count: float
    area_mm2: float

    def match_detections(self) -> Matches:
        return match_nearest(self.active.centers_mm, self.candidate.centers_mm, MATCH_RADIUS_MM)


class GroupCounts(NamedTuple):
    """The two models' counts of one group of labels."""

    active: int
    candidate: int
    shared: int

    @property
    def discordance(self) -> Discordance:
        return Discordance(self.active - self.shared, self.candidate - self.shared)


@dataclass(frozen=True)
class FrameComparison:
    frames: list[CountedFrame]

    @property
    def insect_count(self) -> int:
        """The number of the active model's detections, of any label."""
        return sum(len(frame.reclassified_labels) for frame in self.frames)

    def count_active_labels(self) -> Counter[str]:
        return Counter(label for frame in self.frames for label in frame.active.detections.labels)

    def count_group(self, labels: Collection[str], reclassify: bool = False) -> GroupCounts:
        """Count the detections with one of `labels`.

        With `reclassify`, the candidate labels the active model's boxes too, so only the detectors differ.
        """
        totals = np.zeros(3, int)
        for frame in self.frames:
            active_labels = frame.reclassified_labels if reclassify else frame.active.detections.labels
            by_active = np.array([label in labels for label in active_labels], bool)
            by_candidate = frame.candidate.select_labels(labels)
            matches = frame.match_detections()
            by_both = by_active[matches.first_indices] & by_candidate[matches.second_indices]
            totals += (by_active.sum(), by_candidate.sum(), by_both.sum())
        return GroupCounts(*totals.tolist())

    def count_implausible(
        self, labels: Collection[str], length_range_mm: tuple[float, float]
    ) -> tuple[int, int]:
        """Count each model's detections of `labels` that are spurious, or outside `length_range_mm`."""
        min_length_mm, max_length_mm = length_range_mm

        def count_in_output(output: ModelOutput) -> int:
            has_wrong_length = (output.lengths_mm < min_length_mm) | (output.lengths_mm > max_length_mm)
            return int((output.select_labels(labels) & (output.is_spurious | has_wrong_length)).sum())

        active_count = sum(count_in_output(frame.active) for frame in self.frames)
        return active_count, sum(count_in_output(frame.candidate) for frame in self.frames)

    def list_label_pairs(self) -> list[tuple[str, str]]:
        """Return the active model's and the candidate's label of each insect that both detect."""
        return [
            (frame.active.detections.labels[first], frame.candidate.detections.labels[second])
            for frame in self.frames
            for first, second in zip(*frame.match_detections(), strict=True)
        ]


def compare_on_frames(
    active: InsectCounter, candidate: InsectCounter, images: Iterable[ScaledImage]
) -> FrameComparison:
    """Count `images` in order, up to `MAX_INSECT_COUNT` insects or `MAX_CPU_TIME_S`."""
    deadline_s = time.process_time() + MAX_CPU_TIME_S
    comparison = FrameComparison([])
    for image in images:
        comparison.frames.append(_count_frame(active, candidate, image))
        if comparison.insect_count >= MAX_INSECT_COUNT or time.process_time() > deadline_s:
            break
    return comparison


def _count_frame(active: InsectCounter, candidate: InsectCounter, scaled: ScaledImage) -> CountedFrame:
    image, px_per_mm = scaled
    smoothed = cv2.blur(normalize_image(image, px_per_mm, DEFAULT_FLAT_FIELD), (3, 3))
    contrast = cv2.absdiff(smoothed, np.full_like(smoothed, PLATE_LEVEL))
    active_output = _run_model(active, scaled, contrast)
    candidate_output = _run_model(candidate, scaled, contrast)

    labels = np.array(active_output.detections.labels, object)
    matches = match_nearest(active_output.centers_mm, candidate_output.centers_mm, MATCH_RADIUS_MM)
    labels[matches.first_indices] = np.array(candidate_output.detections.labels, object)[
        matches.second_indices
    ]
    unmatched_rows = np.delete(np.arange(len(labels)), matches.first_indices)
    if candidate.classifier and len(unmatched_rows):
        boxes_px = active_output.detections.boxes_px[unmatched_rows]
        labels[unmatched_rows] = candidate.classify_boxes(image, px_per_mm, boxes_px).labels
    pixel_count = image.shape[0] * image.shape[1]
    return CountedFrame(
        active_output, candidate_output, tuple(labels), pixel_count / 1e6, pixel_count / px_per_mm**2
    )


def _run_model(counter: InsectCounter, scaled: ScaledImage, contrast: ImageArray) -> ModelOutput:
    started_s = time.process_time()
    detections = counter.count_insects(*scaled)
    cpu_time_s = time.process_time() - started_s

    centers_mm = get_box_centers(detections.boxes_px) / scaled.px_per_mm
    peak_contrasts = [
        contrast[top:bottom, left:right].max(initial=0)
        for left, top, right, bottom in scale_to_pixel_bounds(detections.boxes_px, 1)
    ]
    is_spurious = np.array(peak_contrasts) <= CLUTTER_CONTRAST
    pairs = find_pairs_within_radius(centers_mm, centers_mm, DUPLICATE_RADIUS_MM)
    is_spurious[pairs.first_indices[pairs.first_indices > pairs.second_indices]] = True
    lengths_mm = get_box_sizes(detections.boxes_px).max(axis=1) / scaled.px_per_mm
    return ModelOutput(detections, centers_mm, lengths_mm, is_spurious, cpu_time_s)
