"""Writes the starter detector's training patches, real and composite, as a YOLO dataset for the peer.

python benchmarks/peer_data.py DATA OUT
"""

import json
import sys
from pathlib import Path

import numpy as np

from frames import PX_PER_MM
from trapd.bundles.bundle import open_bundle
from trapd.core.boxes import get_box_areas, get_box_centers, get_box_sizes, intersect_boxes
from trapd.core.labels import OTHER_LABEL
from trapd.utils.arrays import Boxes, Floats
from trapd.vision.image_io import write_image
from trapd_training.datasets.loader import load_dataset
from trapd_training.recipes import PlateRecipe
from trapd_training.sampling import MIN_VISIBLE_FRACTION
from trapd_training.sampling.composite import Composite
from trapd_training.sampling.detection import render_patch
from trapd_training.sampling.instance_pool import InstancePool
from trapd_training.sampling.source_images import load_source_images
from trapd_training.starter.pipeline import create_request

PATCH_COUNT = 16_000
VALIDATION_PATCH_COUNT = 16


def encode_yolo_labels(patch: Composite, view_px: Boxes, label_names: list[str]) -> Floats:
    """Return a class index, a normalized center and a normalized size for each insect within `view_px`."""
    side_px = len(patch.image)
    visible_px = intersect_boxes(patch.boxes_px, view_px)
    class_indices = [
        label_names.index(label if label in label_names else OTHER_LABEL) for label in patch.labels
    ]
    rows = np.column_stack(
        [class_indices, get_box_centers(visible_px) / side_px, get_box_sizes(visible_px) / side_px]
    )
    is_target = get_box_areas(visible_px) >= MIN_VISIBLE_FRACTION * get_box_areas(patch.boxes_px)
    return rows[is_target]


def write_dataset_config(directory: Path, label_names: list[str]) -> None:
    # Ultralytics requires a validation set. No checkpoint or threshold is selected on it.
    validation_paths = [f"./images/{index}.jpg\n" for index in range(VALIDATION_PATCH_COUNT)]
    (directory / "val.txt").write_text("".join(validation_paths))
    config = {"path": str(directory.absolute()), "train": "images", "val": "val.txt", "names": label_names}
    (directory / "data.yaml").write_text(json.dumps(config))


def write_peer_dataset(data_directory: Path, output_directory: Path) -> None:
    request = create_request(data_directory)
    recipe = request.recipe
    assert isinstance(recipe, PlateRecipe)
    starter = open_bundle()
    (output_directory / "labels").mkdir(parents=True, exist_ok=True)
    sources = load_source_images(
        load_dataset(request.dataset_spec).records,
        recipe.sets,
        max_px_per_mm=2 * PX_PER_MM,
        cutout_method=recipe.cutout_method,
        cache_directory=output_directory,
        seed=0,
    )
    pool = InstancePool(sources, recipe.sets, starter.metadata.get_member_labels("planthopper"))
    # The peer's input is the camera's frame, at full scale and without flat-field normalization.
    detector = starter.manifest.detector.model_copy(update={"px_per_mm": PX_PER_MM})
    manifest = starter.manifest.model_copy(update={"flat_field": None, "detector": detector})
    for index in range(PATCH_COUNT):
        patch, view_px = render_patch(pool, recipe, manifest, np.random.default_rng(index))
        write_image(output_directory / "images" / f"{index}.jpg", patch.image)
        rows = encode_yolo_labels(patch, view_px, manifest.label_names)
        np.savetxt(output_directory / "labels" / f"{index}.txt", rows, "%.5g")
    write_dataset_config(output_directory, manifest.label_names)


if __name__ == "__main__":
    write_peer_dataset(Path(sys.argv[1]), Path(sys.argv[2]))
