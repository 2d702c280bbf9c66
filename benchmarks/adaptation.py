"""Measures how much adaptation lowers the error rate, under lighting and optics that training never had.

The corrections are of `train` specimens, and the errors are counted on `val` specimens. All specimens are
real; the lighting and the blur are simulated.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from trapd.adaptation.pipeline import LabeledCrop, adapt_bundle
from trapd.bundles.bundle import Bundle, open_bundle
from trapd.core.boxes import get_box_centers
from trapd.core.labels import OTHER_GROUP, OTHER_LABEL
from trapd.core.records import Crop, LabeledObservation
from trapd.i18n import LocalizedError
from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.counter import InsectCounter
from trapd.vision.image_io import decode_image, encode_jpeg
from trapd.vision.runtimes.cpu import get_default_thread_count
from trapd.vision.transforms import crop_and_resize, resize_image
from trapd_training.datasets.loader import load_labeled_images
from trapd_training.export.onnx_export import write_bundle
from trapd_training.starter.cross_validation import SPECIES_SETS

CROP_SIDE_MM = 8
# Lighting and blur are simulated at twice the camera's scale.
SOURCE_PX_PER_MM = 20
CAMERA_PX_PER_MM = 10
SENSOR_NOISE_SIGMA = 2
# Far enough apart that cross-validation treats two specimens as distinct insects.
SPECIMEN_SPACING_MM = 10.0
CORRECTION_COUNTS = (50, 150)
NEW_LABEL = "leafhopper"

# Maps a BGR image with intensities from 0 to 1 to its appearance at a site.
Degradation = Callable[[Floats], Floats]


class Specimen(NamedTuple):
    label: str
    # A square of `CROP_SIDE_MM` at `SOURCE_PX_PER_MM`.
    image: ImageArray


class TrialResult(NamedTuple):
    # One per validation specimen.
    predicted_labels: NDArray[np.str_]
    is_adopted: bool


def create_disk_kernel(radius_mm: float) -> Floats:
    offsets_px = np.indices((21, 21)) - 10
    return np.asarray(np.clip(radius_mm * SOURCE_PX_PER_MM + 0.5 - np.hypot(*offsets_px), 0, 1))


def blur_image(image: Floats, kernel: Floats) -> Floats:
    return np.asarray(cv2.filter2D(image.astype(np.float32), -1, kernel / kernel.sum()))


def simulate_violet_lamp(image: Floats) -> Floats:
    blue_with_glare = image[..., :1] / 2 + 0.35
    return blur_image(blue_with_glare * (1, 0.35, 0.6), np.ones((1, 13)))


def simulate_sodium_lamp(image: Floats) -> Floats:
    return blur_image(image[..., 2:] * (0.12, 0.6, 1), create_disk_kernel(0.25))


def simulate_side_light(image: Floats) -> Floats:
    gray = np.minimum(image.mean(axis=2) / np.median(image), 1)
    shadow = 1 - cv2.GaussianBlur(np.roll(gray, (6, 10), (0, 1)), (0, 0), 3)
    shaded = image * (1 - 0.6 * shadow * gray)[..., None]
    return blur_image(shaded * (0.8, 0.95, 1), create_disk_kernel(0.2))


def simulate_backlight(image: Floats) -> Floats:
    transmittance = image / np.median(image, (0, 1))
    silhouette = np.minimum(transmittance, 1.05) ** 2.5 * 0.85
    return blur_image(silhouette, create_disk_kernel(0.25))


class Scenario(NamedTuple):
    title: str
    degrade: Degradation
    leafhopper_label: str = OTHER_LABEL


SCENARIOS = (
    Scenario("violet lamp with glare, motion blur", simulate_violet_lamp),
    Scenario("sodium lamp, out of focus", simulate_sodium_lamp),
    Scenario("side light, out of focus", simulate_side_light),
    Scenario("backlight, out of focus", simulate_backlight),
    Scenario("a new label", lambda image: image, NEW_LABEL),
)


def extract_specimens(directory: Path) -> list[Specimen]:
    """Return a square around each box of a dataset."""
    specimens = []
    for sample in load_labeled_images(directory):
        side_px = CROP_SIDE_MM * sample.px_per_mm
        for label, center_px in zip(sample.labels, get_box_centers(sample.boxes_px), strict=True):
            image = crop_and_resize(sample.image, center_px, side_px, CROP_SIDE_MM * SOURCE_PX_PER_MM)
            specimens.append(Specimen(label, image))
    return specimens


def load_lookalikes(directory: Path, leafhopper_label: str) -> list[Specimen]:
    """Return the specimens of a dataset with one per image. All but the leafhoppers get `OTHER_LABEL`."""
    coco = json.loads((directory / "annotations.json").read_text(encoding="utf-8"))
    taxa = {annotation["image_id"]: annotation["attributes"]["taxon"] for annotation in coco["annotations"]}
    # The dataset loader sorts images by path.
    images = sorted(coco["images"], key=lambda image: image["file_name"])
    labels = [leafhopper_label if taxa[image["id"]] == "leafhopper" else OTHER_LABEL for image in images]
    return [
        Specimen(label, specimen.image)
        for label, specimen in zip(labels, extract_specimens(directory), strict=True)
    ]


def load_specimens(data_directory: Path, split: str, leafhopper_label: str) -> list[Specimen]:
    specimens = []
    for set_name in SPECIES_SETS.values():
        specimens += extract_specimens(data_directory / set_name / split)
    return specimens + load_lookalikes(data_directory / "live-lookalikes" / split, leafhopper_label)


def render_crop(image: ImageArray, degrade: Degradation, rng: Generator) -> Crop:
    """Return a specimen as the site's camera would capture it, at a random rotation."""
    side_px = len(image)
    rotation = cv2.getRotationMatrix2D((side_px / 2, side_px / 2), rng.uniform(0, 360), 1)
    rotated: ImageArray = cv2.warpAffine(image, rotation, (side_px, side_px), borderMode=cv2.BORDER_REFLECT)
    output_px = CROP_SIDE_MM * CAMERA_PX_PER_MM
    captured = resize_image(degrade(rotated / 255) * 255, (output_px, output_px))
    noisy = captured + rng.normal(0, SENSOR_NOISE_SIGMA, captured.shape)
    return Crop(encode_jpeg(np.clip(noisy, 0, 255).astype(np.uint8)), CAMERA_PX_PER_MM)


class SimulatedSite:
    def __init__(
        self,
        bundle: Bundle,
        degrade: Degradation,
        train_specimens: Sequence[Specimen],
        validation_specimens: Sequence[Specimen],
    ) -> None:
        self._bundle = bundle
        self._degrade = degrade
        self._train_specimens = train_specimens
        self._rng = np.random.default_rng(0)
        self._validation_images = [
            decode_image(render_crop(specimen.image, degrade, self._rng).jpeg)
            for specimen in validation_specimens
        ]
        self.true_labels = np.array([specimen.label for specimen in validation_specimens])
        self.baseline = TrialResult(self._predict_labels(bundle), is_adopted=False)

    def run_trial(self, correction_count: int) -> TrialResult:
        """Adapt the bundle to random corrections, and predict with the bundle that the station then uses."""
        samples = self._sample_corrections(correction_count)
        site_labels = {NEW_LABEL: OTHER_GROUP}
        try:
            result = adapt_bundle(
                self._bundle, samples, site_labels, fast=False, thread_count=get_default_thread_count()
            )
        except LocalizedError:
            return self.baseline
        if not result.manifest:
            return self.baseline
        with tempfile.TemporaryDirectory() as directory:
            adapted = write_bundle(result.manifest, result.files, Path(directory))
            return TrialResult(self._predict_labels(adapted), is_adopted=True)

    def _sample_corrections(self, count: int) -> list[LabeledCrop]:
        """If there are fewer than `count` specimens, some are rendered again, at the same plate position."""
        indices = np.resize(self._rng.permutation(len(self._train_specimens)), count).tolist()
        samples = []
        for key, index in enumerate(indices):
            label, image = self._train_specimens[index]
            observation = LabeledObservation(
                key=key,
                label=label,
                night="",
                is_live_plate=False,
                x_mm=SPECIMEN_SPACING_MM * index,
                z_mm=0,
                first_seen_s=0,
                last_seen_s=0,
            )
            crop = render_crop(image, self._degrade, self._rng)
            samples.append(LabeledCrop(observation, label, crop, is_audited=True))
        return samples

    def _predict_labels(self, bundle: Bundle) -> NDArray[np.str_]:
        counter = InsectCounter(bundle)
        boxes_px = np.array([[0.0, 0, 1, 1]]) * CROP_SIDE_MM * CAMERA_PX_PER_MM
        return np.array(
            [
                counter.classify_boxes(image, CAMERA_PX_PER_MM, boxes_px).labels[0]
                for image in self._validation_images
            ]
        )


def print_row(correction_count: int, true_labels: NDArray[np.str_], trials: Sequence[TrialResult]) -> None:
    """Print the error rate, the adoption rate and each label's recall, averaged over `trials`."""
    is_correct = np.array([trial.predicted_labels == true_labels for trial in trials])
    error_rate = 1 - is_correct.mean()
    adoption_rate = np.mean([trial.is_adopted for trial in trials])
    recalls = " ".join(
        f"{label} {is_correct[:, true_labels == label].mean():.2f}" for label in np.unique(true_labels)
    )
    print(
        f"{correction_count:>24}  errors {error_rate:.3f}  adopted {adoption_rate:4.0%}  {recalls}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--repeats", type=int, default=3, help="the number of trials in each row")
    arguments = parser.parse_args()
    bundle = open_bundle()
    for scenario in SCENARIOS:
        train_specimens = load_specimens(arguments.data_directory, "train", scenario.leafhopper_label)
        validation_specimens = load_specimens(arguments.data_directory, "val", scenario.leafhopper_label)
        site = SimulatedSite(bundle, scenario.degrade, train_specimens, validation_specimens)
        print(scenario.title)
        print_row(0, site.true_labels, [site.baseline])
        for correction_count in CORRECTION_COUNTS:
            trials = [site.run_trial(correction_count) for _ in range(arguments.repeats)]
            print_row(correction_count, site.true_labels, trials)


if __name__ == "__main__":
    main()
