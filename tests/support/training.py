"""Small synthetic data sets, and `trapd-train` run within the test's process."""

import json
import logging
import os
from contextlib import redirect_stdout
from io import StringIO

import cv2
import numpy as np
import typer

from support.dataset_writers import save_image, write_text
from support.stations import run_trapd
from trapd.sim.synthetic_plate import generate_plate
from trapd_training.cli.main import app

LESION_COLORS = {"rust": (20, 90, 210), "blight": (40, 40, 40), "白叶枯": (235, 235, 235)}


def run_trapd_train(*arguments):
    """Return the command's stdout. A subprocess would spend longer importing torch than running it."""
    logger = logging.getLogger("trapd_training")
    handlers = list(logger.handlers)
    try:
        with redirect_stdout(StringIO()) as stdout:
            typer.main.get_command(app)(list(map(str, arguments)), standalone_mode=False)
    finally:
        # Each command adds a handler.
        logger.handlers = handlers
    return stdout.getvalue()


def format_overrides(**values):
    return [f"--set={key}={value}" for key, value in values.items()]


def run_trapd_without_torch(directory, *arguments):
    """Run `trapd` in `directory`, in an environment where the training libraries cannot be imported."""
    stub_directory = directory / "stubs"
    for name in ("torch", "torchvision", "timm", "onnx", "scipy"):
        write_text(stub_directory / f"{name}.py", "raise ImportError")
    return run_trapd(*arguments, cwd=directory, env=os.environ | {"PYTHONPATH": str(stub_directory)})


def write_plate_dataset(directory, counter, count=5, size_mm=(70, 50), label_renames=None):
    """Write synthetic plates as COCO. `counter` annotates the planthoppers; other insects get no box."""
    images = []
    annotations = []
    for index in range(count):
        image = generate_plate(100 + index, size_mm).image
        save_image(directory / f"{index}.png", image[..., ::-1])
        images.append({"id": index, "file_name": f"{index}.png"})
        detections = counter.count_insects(image, 10)
        for (left, top, right, bottom), label in zip(
            detections.boxes_px.tolist(), detections.labels, strict=True
        ):
            if label != "other_insect":
                box = [left, top, right - left, bottom - top]
                annotations.append(
                    {"image_id": index, "bbox": box, "category_id": counter.labels.index(label)}
                )
    renames = label_renames or {}
    categories = [{"id": index, "name": renames.get(name, name)} for index, name in enumerate(counter.labels)]
    coco = {"info": {"px_per_mm": 10}, "images": images, "annotations": annotations, "categories": categories}
    write_text(directory / "annotations.json", json.dumps(coco))
    return directory


def generate_leaf(seed, lesion_color=LESION_COLORS["rust"], lesion_count=2):
    """Return an image and its mask, which is 1 on the leaf and 2 on lesions."""
    rng = np.random.default_rng(seed)
    mask = np.zeros((96, 128), np.uint8)
    cv2.ellipse(mask, (64, 48), (int(rng.integers(48, 62)), 36), int(rng.integers(-25, 25)), 0, 360, 1, -1)
    for center in rng.integers((36, 30), (92, 66), (lesion_count, 2)).tolist():
        cv2.circle(mask, center, 13, 2, -1)
    image = np.array([(200, 190, 180), (50, 140, 60), lesion_color])[mask] + rng.normal(0, 6, (96, 128, 3))
    return image.clip(0, 255).astype(np.uint8), mask


def write_leaf_classes(directory, images_per_label=8):
    for label_index, (label, color) in enumerate(LESION_COLORS.items()):
        for index in range(images_per_label):
            image, _ = generate_leaf(100 * label_index + index, color)
            save_image(directory / label / f"{index}.png", image[..., ::-1])
    return directory


def write_leaf_masks(directory, count=10):
    for index in range(count):
        image, mask = generate_leaf(index)
        save_image(directory / f"images/{index}.png", image[..., ::-1])
        save_image(directory / f"masks/{index}.png", mask)
    write_text(directory / "classes.txt", "background\nleaf\nlesion\n")
    return directory
