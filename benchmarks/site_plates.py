"""Composites plates for simulated stations: outlined specimens on a trap's bycatch, under several lamps."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from trapd.core.labels import OTHER_LABEL
from trapd.utils.arrays import Boxes, Floats, ImageArray
from trapd.vision.image_io import read_image
from trapd_training.datasets.cutouts import Cutout, extract_outlined_cutout
from trapd_training.datasets.loader import load_labeled_images
from trapd_training.evaluation.matching import match_boxes
from trapd_training.sampling import choose_item
from trapd_training.sampling.composite import Composite

PX_PER_MM = 11.8
PLATE_SIDE_PX = 900
INSECT_LENGTH_MM = (3.5, 4.6)
TOUCHING_PROBABILITY = 0.125
SENSOR_NOISE_SIGMA = 1.5
# How many specimens of each data set a plate has.
INSECT_COUNTS = {"live-planthoppers": 40, "live-lookalikes": 30, "pinned-specimens": 10}
PEST_SET = "live-planthoppers"
NIGHTS = tuple(date(2024, 7, day) for day in range(1, 11))


class Specimen(NamedTuple):
    label: str
    cutout: Cutout


class Plate(NamedTuple):
    image: ImageArray
    # Of the pasted specimens. The bycatch has no boxes.
    boxes_px: Boxes
    labels: list[str]


class Lighting(NamedTuple):
    name: str
    bgr_gains: tuple[float, float, float]
    blur_sigma_px: float


LIGHTINGS = (
    Lighting("white", (1, 1, 1), 0.3),
    Lighting("warm", (0.7, 1, 1.15), 0.3),
    Lighting("cool", (1.2, 1, 0.8), 0.6),
    Lighting("dim", (0.5, 0.5, 0.5), 0.3),
    Lighting("green", (0.8, 1.1, 0.8), 0.9),
)


def load_specimens(data_directory: Path) -> dict[str, list[Specimen]]:
    """Return the specimens of each data set's `train` split."""
    specimens: dict[str, list[Specimen]] = {}
    for set_name in INSECT_COUNTS:
        specimens[set_name] = [
            Specimen(
                label if set_name == PEST_SET else OTHER_LABEL, extract_outlined_cutout(image, box, outline)
            )
            for image in load_labeled_images(data_directory / set_name / "train")
            for label, box, outline in zip(image.labels, image.boxes_px, image.outlines_px, strict=True)
            if outline
        ]
    return specimens


def render_plate(
    specimens: dict[str, list[Specimen]], background_paths: Sequence[Path], lighting: Lighting, rng: Generator
) -> Plate:
    background = read_image(choose_item(background_paths, rng))
    top, left = rng.integers(np.array(background.shape[:2]) - PLATE_SIDE_PX)
    scene = Composite(background[top : top + PLATE_SIDE_PX, left : left + PLATE_SIDE_PX].copy(), PX_PER_MM)
    chosen = [
        choose_item(specimens[name], rng) for name, count in INSECT_COUNTS.items() for _ in range(count)
    ]
    chosen = [chosen[index] for index in rng.permutation(len(chosen))]
    for specimen, center_px in zip(chosen, _draw_centers(len(chosen), rng), strict=True):
        scale = rng.uniform(*INSECT_LENGTH_MM) / specimen.cutout.length_mm
        box_px = scene.paste_cutout(specimen.cutout, center_px, np.full(2, scale), rng)
        assert box_px is not None
        scene.add_box(box_px, specimen.label)
    image = cv2.GaussianBlur(scene.image, (0, 0), lighting.blur_sigma_px) * np.float32(lighting.bgr_gains)
    image += SENSOR_NOISE_SIGMA * rng.standard_normal(image.shape, np.float32)
    return Plate(image.clip(0, 255).astype(np.uint8), scene.boxes_px, scene.labels)


def _draw_centers(count: int, rng: Generator) -> list[Floats]:
    length_px = max(INSECT_LENGTH_MM) * PX_PER_MM
    centers_px: list[Floats] = []
    while len(centers_px) < count:
        center_px: Floats = rng.uniform(0, PLATE_SIDE_PX, 2)
        min_distance_px = length_px
        if centers_px and rng.random() < TOUCHING_PROBABILITY:
            min_distance_px = 0.5 * length_px
            angle = rng.uniform(0, 2 * np.pi)
            center_px = centers_px[-1] + 0.6 * length_px * np.array([np.cos(angle), np.sin(angle)])
        is_inside = length_px < center_px.min() and center_px.max() < PLATE_SIDE_PX - length_px
        if is_inside and all(np.hypot(*(center_px - other)) > min_distance_px for other in centers_px):
            centers_px.append(center_px)
    return centers_px


def render_station_plates(data_directory: Path) -> dict[str, list[Plate]]:
    """Return a plate for each night of each station, which is named after its lighting."""
    specimens = load_specimens(data_directory)
    background_paths = sorted((data_directory / "bycatch/train").glob("*.jpg"))
    rng = np.random.default_rng(0)
    return {
        lighting.name: [render_plate(specimens, background_paths, lighting, rng) for _ in NIGHTS]
        for lighting in LIGHTINGS
    }


def review_detections(plate: Plate, boxes_px: Boxes, count: int) -> dict[int, str]:
    """Return the true labels of `count` random detections, by index. A smaller sample is part of a larger."""
    pest_rows = [row for row, label in enumerate(plate.labels) if label != OTHER_LABEL]
    matches = match_boxes(boxes_px, plate.boxes_px[pest_rows])
    indices = np.random.default_rng(len(boxes_px)).permutation(len(boxes_px))[:count].tolist()
    return {
        index: plate.labels[pest_rows[matches[index]]] if index in matches else OTHER_LABEL
        for index in indices
    }
