"""Synthetic labeled plates for the tests of sparse coding and its baselines."""

import cv2
import numpy as np

from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.image_io import write_image
from trapd_training.datasets.schema import ImageRecord, LabeledImage

# The tight box of the unrotated ellipse.
ELLIPSE_BOX = np.array([160.0, 162, 201, 179])
ELLIPSE_ABSORBANCE = 0.7
PEST_BOX_MM = np.array([-2.3, -2.3, 2.3, 2.3])


def create_ellipse_image(plate_color=(200, 200, 200), angle_deg=0):
    """Return a uniform plate at 10 px/mm, with one dark ellipse in a loose box."""
    image = np.full((340, 360, 3), plate_color, np.uint8)
    ellipse_color = [0.3 * channel for channel in plate_color]
    cv2.ellipse(image, (180, 170), (20, 8), angle_deg, 0, 360, ellipse_color, cv2.FILLED)
    return LabeledImage(image, 10, np.array([[150.0, 150, 210, 190]]), ("brown",))


def write_plate_record(directory, seed):
    """Write a synthetic plate on which only the planthoppers have boxes."""
    plate = generate_plate(seed, (110, 70))
    path = directory / f"{seed}.png"
    write_image(path, plate.image)
    labels = tuple(
        label for label, count in plate.true_counts.items() if label != "other_insect" for _ in range(count)
    )
    boxes_px = (np.tile(plate.positions_mm[: len(labels)], 2) + PEST_BOX_MM) * plate.px_per_mm
    return ImageRecord(
        path, (1100, 700), labels, boxes_px, tags={"set": "synthetic"}, px_per_mm=plate.px_per_mm
    )
