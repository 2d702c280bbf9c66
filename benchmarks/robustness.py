"""Measures accuracy under other lamps, plates and lenses, and whether a wrong count is flagged.

All images are composites of `val` specimens. The perturbations share no code with training's augmentation.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from trapd.bundles.bundle import open_bundle
from trapd.core.faults import FaultCode
from trapd.core.labels import OTHER_LABEL
from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.counter import InsectCounter
from trapd.vision.evidence import count_with_evidence, find_image_warnings
from trapd.vision.transforms import rescale_image
from trapd_training.datasets.cutouts import Cutout, extract_outlined_cutout
from trapd_training.datasets.loader import load_labeled_images
from trapd_training.datasets.schema import LabeledImage
from trapd_training.evaluation.matching import DetectionMetrics, match_detections

# Only the datasets' plates with this many planthoppers are perturbed.
MIN_PLANTHOPPERS = 100
MAX_PLANTHOPPERS = 200
COUNT_TOLERANCE = 0.1

# The rendered plates.
DEFAULT_PLATE_AREA_MM2 = 400 * 400
SECTION_SIDE_MM = 100
PX_PER_MM = 10
DEFAULT_PLATE_LEVEL = 170
INSECT_WHITE_LEVEL = 230
INSECT_LENGTH_RANGE_MM = (3.5, 4.6)
SENSOR_NOISE_SIGMA = 1.5
PLATE_LEVELS = (DEFAULT_PLATE_LEVEL, 60, 30)
INSECTS_PER_PLATE = (1000, 2000, 3000, 4000, 6000, 8000, 20_000)

Perturbation = Callable[[LabeledImage], LabeledImage]


class LabeledCutout(NamedTuple):
    label: str
    cutout: Cutout


class Condition(NamedTuple):
    title: str
    # Lazy, so that a row that is not selected costs nothing.
    samples: Iterable[LabeledImage]


def map_pixels(transform: Callable[[Floats], ImageArray]) -> Perturbation:
    """Return a perturbation that applies `transform` to float pixels, and rounds the result to 8 bits."""

    def perturb_sample(sample: LabeledImage) -> LabeledImage:
        transformed = transform(sample.image.astype(np.float32))
        return replace(sample, image=transformed.clip(0, 255).round().astype(np.uint8))

    return perturb_sample


def apply_channel_gains(blue: float, green: float, red: float) -> Perturbation:
    return map_pixels(lambda image: cv2.transform(image, np.diag([blue, green, red])))


def apply_gain_field(compute_gain: Callable[[Floats, Floats], Floats]) -> Perturbation:
    """Multiply each pixel by `compute_gain(x, y)`, where both coordinates run from 0 to 1."""

    def multiply_pixels(image: Floats) -> ImageArray:
        x = np.linspace(0, 1, image.shape[1])[None, :]
        y = np.linspace(0, 1, image.shape[0])[:, None]
        return image * compute_gain(x, y).astype(np.float32)[..., None]

    return map_pixels(multiply_pixels)


def compute_grid_gain(x: Floats, y: Floats) -> Floats:
    is_on_line = (x * 20 % 1 < 0.03) | (y * 20 % 1 < 0.03)
    return np.where(is_on_line, 0.4, 1.0)


def reduce_contrast(contrast: float) -> Perturbation:
    return map_pixels(lambda image: contrast * image + (1 - contrast) * DEFAULT_PLATE_LEVEL)


def apply_blur(sigma_mm: float) -> Perturbation:
    def blur_sample(sample: LabeledImage) -> LabeledImage:
        sigma_px = sigma_mm * sample.px_per_mm
        return map_pixels(lambda image: cv2.GaussianBlur(image, (0, 0), sigma_px))(sample)

    return blur_sample


def misstate_scale(factor: float) -> Perturbation:
    return lambda sample: replace(sample, px_per_mm=sample.px_per_mm * factor)


def shift_channels(image: Floats) -> ImageArray:
    return np.dstack([np.roll(image[..., 0], 2, 1), image[..., 1], np.roll(image[..., 2], -2, 1)])


PERTURBATIONS: dict[str, Perturbation] = {
    "unchanged": lambda sample: sample,
    "mercury green: B, G, R × 0.95, 1.2, 0.75": apply_channel_gains(0.95, 1.2, 0.75),
    "yellow: × 0.25, 1.1, 1.3": apply_channel_gains(0.25, 1.1, 1.3),
    "violet: × 1.3, 0.25, 0.8": apply_channel_gains(1.3, 0.25, 0.8),
    "cyan: × 1.3, 1, 0.25": apply_channel_gains(1.3, 1, 0.25),
    "dim: × 0.25": apply_channel_gains(0.25, 0.25, 0.25),
    "gradient: × 0.3 to 1.3": apply_gain_field(lambda x, y: 0.3 + (x + y) / 2),
    "grid: 0.3 mm lines every 10 mm": apply_gain_field(compute_grid_gain),
    "flicker bands, not trained on": apply_gain_field(lambda _, y: 1 + 0.25 * np.sin(120 * y)),
    "color fringes, not trained on": map_pixels(shift_channels),
    "16 levels, not trained on": map_pixels(lambda image: image // 16 * 16 + 8),
    "negative, not trained on": map_pixels(lambda image: 255 - image),
    **{f"contrast {contrast:.0%}": reduce_contrast(contrast) for contrast in (0.6, 0.4, 0.3, 0.2, 0.1)},
    **{f"blur {sigma_mm} mm": apply_blur(sigma_mm) for sigma_mm in (0.1, 0.15, 0.2, 0.3, 0.5, 1)},
    **{f"scale stated × {factor}": misstate_scale(factor) for factor in (0.33, 0.6, 0.8, 1.25, 1.6, 3, 10)},
}


def render_sprite(cutout: Cutout, rng: Generator) -> Floats:
    """Return the insect at a random rotation and length, as tightly cropped premultiplied BGRA."""
    assert cutout.mask is not None
    sprite = np.dstack([cutout.mask[..., None] - cutout.absorbance, cutout.mask])
    height_px, width_px = sprite.shape[:2]
    canvas_px = 2 * max(sprite.shape)
    rotation = cv2.getRotationMatrix2D((width_px / 2, height_px / 2), rng.uniform(0, 360), 1)
    rotation[:, 2] += (canvas_px - np.array([width_px, height_px])) / 2
    ratio = rng.uniform(*INSECT_LENGTH_RANGE_MM) / cutout.length_mm * PX_PER_MM / cutout.px_per_mm
    sprite = rescale_image(cv2.warpAffine(sprite, rotation, (canvas_px, canvas_px)), ratio)
    left, top, width_px, height_px = cv2.boundingRect((sprite[..., 3] > 0.3).astype(np.uint8))
    return sprite[top : top + height_px, left : left + width_px]


def render_plate(cutouts: Sequence[LabeledCutout], plate_level: int, insect_count: int) -> LabeledImage:
    """Paste opaque insects uniformly at random on a section of a uniform plate. Only pests get boxes."""
    rng = np.random.default_rng(insect_count)
    side_px = SECTION_SIDE_MM * PX_PER_MM
    plate = np.full((side_px, side_px, 3), plate_level, np.float32)
    boxes_px = []
    labels = []
    for index in rng.integers(len(cutouts), size=insect_count).tolist():
        label, cutout = cutouts[index]
        sprite = render_sprite(cutout, rng)
        height_px, width_px = sprite.shape[:2]
        left, top = rng.integers(0, side_px - np.array([width_px, height_px]))
        region = plate[top : top + height_px, left : left + width_px]
        region[:] = region * (1 - sprite[..., 3:]) + INSECT_WHITE_LEVEL * sprite[..., :3]
        if label != OTHER_LABEL:
            boxes_px.append([left, top, left + width_px, top + height_px])
            labels.append(label)
    noisy = plate + rng.normal(0, SENSOR_NOISE_SIGMA, plate.shape)
    image = noisy.clip(0, 255).astype(np.uint8)
    return LabeledImage(image, PX_PER_MM, np.array(boxes_px, float), tuple(labels))


def load_cutouts(directory: Path, label: str | None = None) -> list[LabeledCutout]:
    """Return the first insect of each image. `label` overrides the dataset's labels."""
    cutouts = []
    for sample in load_labeled_images(directory):
        cutout = extract_outlined_cutout(sample, sample.boxes_px[0], sample.outlines_px[0])
        cutouts.append(LabeledCutout(label or sample.labels[0], cutout))
    return cutouts


def generate_conditions(data_directory: Path) -> Iterator[Condition]:
    plates = [
        sample
        for set_name in ("live-plates", "mixed-plates")
        for sample in load_labeled_images(data_directory / set_name / "val")
        if MIN_PLANTHOPPERS <= len(sample.labels) <= MAX_PLANTHOPPERS
    ]
    for title, perturb_sample in PERTURBATIONS.items():
        yield Condition(title, map(perturb_sample, plates))

    planthoppers = load_cutouts(data_directory / "live-planthoppers/val")
    mixture = planthoppers * 6 + load_cutouts(data_directory / "live-lookalikes/val", OTHER_LABEL)
    for level in PLATE_LEVELS:
        samples = map(partial(render_plate, mixture, level), range(60, 66))
        yield Condition(f"even plate at level {level}", samples)
    for plate_count in INSECTS_PER_PLATE:
        section_count = plate_count * SECTION_SIDE_MM**2 // DEFAULT_PLATE_AREA_MM2
        # The count is also the seed, so these are two different plates.
        insect_counts = (section_count, section_count + 1)
        samples = map(partial(render_plate, planthoppers, DEFAULT_PLATE_LEVEL), insect_counts)
        yield Condition(f"density of {plate_count:,} a plate", samples)


def evaluate_condition(counter: InsectCounter, condition: Condition) -> str:
    """Return the condition's table row."""
    pest_labels = [label for label in counter.labels if label != OTHER_LABEL]
    metrics = DetectionMetrics()
    warning_codes: set[FaultCode] = set()
    flagged_count = 0
    unflagged_error_count = 0
    for sample in condition.samples:
        detections, evidence = count_with_evidence(counter, sample.image, sample.px_per_mm)
        warnings = find_image_warnings(sample.image, detections, evidence)
        match = match_detections(
            detections, sample.boxes_px, sample.labels, pest_labels, unlabeled_below_px=0
        )
        metrics.add_match(match)
        relative_error = abs(len(match.detections.labels) / len(sample.labels) - 1)
        if warnings:
            flagged_count += 1
            warning_codes.update(warning.code for warning in warnings)
        elif relative_error > COUNT_TOLERANCE:
            unflagged_error_count += 1
    counted_fraction = (metrics.true_positive_count + metrics.false_positive_count) / metrics.true_count
    flags = " ".join(
        [f"{flagged_count} of {metrics.image_count}", *(f"`{code}`" for code in sorted(warning_codes))]
    )
    return (
        f"| {condition.title} | {metrics.f1:.3f} | {counted_fraction:.0%} | {flags} "
        f"| {unflagged_error_count} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--model", type=Path, help="a bundle directory; the default is the starter")
    parser.add_argument("--fast", action="store_true")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="rows whose title contains one of these words"
    )
    arguments = parser.parse_args()
    counter = InsectCounter(open_bundle(arguments.model), fast=arguments.fast)
    print("| Change | F1 | Counted | Images flagged | Over 10% off, unflagged |\n|---|---|---|---|---|")
    for condition in generate_conditions(arguments.data_directory):
        if any(word in condition.title for word in arguments.only):
            print(evaluate_condition(counter, condition), flush=True)


if __name__ == "__main__":
    main()
