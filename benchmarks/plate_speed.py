"""Times whole plates: against SAHI with the peer, and through `trapd count` as pixels and insects grow."""

import argparse
import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction

from frames import FRAME_HEIGHT_PX, FRAME_WIDTH_PX, PX_PER_MM
from peer import PeerDetector, load_peer_detectors
from processes import TRAPD_EXECUTABLE
from timing import measure_median_s
from trapd.bundles.bundle import open_bundle
from trapd.utils.arrays import ImageArray
from trapd.vision.counter import InsectCounter
from trapd.vision.image_io import read_image, write_image
from trapd.vision.runtimes.cpu import get_default_thread_count
from trapd.vision.transforms import rescale_image

REPEAT_COUNT = 3
COMPOSITE_PX_PER_MM = 11.8
EMPTY_PLATE_LEVEL = 165
COPY_COUNTS = (1, 3, 10)


class SahiAdapter(DetectionModel):  # type: ignore[misc]
    """Runs a `PeerDetector` in SAHI, whose own YOLO adapter calls Ultralytics' code and is slower."""

    def set_model(self, model: PeerDetector, **_: Any) -> None:
        self.model = model

    def perform_inference(self, image: ImageArray) -> None:
        self._detections = self.model.count_insects(np.ascontiguousarray(image), PX_PER_MM)

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list: Any, full_shape_list: Any
    ) -> None:
        shift_px = np.ravel(shift_amount_list).tolist()
        full_shape = np.ravel(full_shape_list).tolist()
        detections = self._detections
        rows = zip(detections.boxes_px.clip(0).tolist(), detections.labels, detections.scores, strict=True)
        predictions = [
            ObjectPrediction(box_px, self.model.labels.index(label), label, None, score, shift_px, full_shape)
            for box_px, label, score in rows
        ]
        self._object_prediction_list_per_image = [predictions]


def predict_with_sahi(peer: PeerDetector, image: ImageArray) -> object:
    """Predict with frame-sized slices, SAHI's default overlap, and no extra pass over the whole image."""
    return get_sliced_prediction(
        image,
        SahiAdapter(model=peer, device="cpu"),
        slice_height=FRAME_HEIGHT_PX,
        slice_width=FRAME_WIDTH_PX,
        perform_standard_pred=False,
        verbose=0,
    )


def compute_megapixels(image: ImageArray) -> float:
    return float(image.shape[0] * image.shape[1] / 1e6)


def compare_with_sahi(plate: ImageArray, peer_directory: Path) -> None:
    counter = InsectCounter(open_bundle())
    trapd_s = measure_median_s(partial(counter.count_insects, plate, PX_PER_MM), REPEAT_COUNT)
    print(f"| | {compute_megapixels(plate):.0f} MP plate |\n|---|---|\n| trapd | {trapd_s:.2f} s |")
    # frame_speed.py has already quantized the graphs.
    peers = load_peer_detectors(
        peer_directory, counter.labels, get_default_thread_count(), calibration_frames=[]
    )
    for peer in peers:
        peer_s = measure_median_s(partial(predict_with_sahi, peer, plate), REPEAT_COUNT)
        print(f"| SAHI with {peer.name} | {peer_s:.2f} s, {peer_s / trapd_s:.1f}× |", flush=True)


def build_scaling_images(real_plate: ImageArray, composite_plate: ImageArray) -> dict[str, ImageArray]:
    """Return images by row title: first with more and more pixels, then with more insects at one size."""
    images = {
        "one crowded frame, composite": composite_plate[:FRAME_HEIGHT_PX, :FRAME_WIDTH_PX],
        "light-trap plate, real": real_plate,
        "the same, tiled ten times": np.tile(real_plate, (2, 5, 1)),
    }
    height_px, width_px, channel_count = composite_plate.shape
    for copy_count in COPY_COUNTS:
        canvas = np.full((max(COPY_COUNTS) * height_px, width_px, channel_count), EMPTY_PLATE_LEVEL, np.uint8)
        canvas[: copy_count * height_px] = np.tile(composite_plate, (copy_count, 1, 1))
        images[f"{copy_count} × `plate-6.jpg` on an empty plate, composite"] = canvas
    return images


def measure_count_command(image: ImageArray) -> str:
    """Run `trapd count` on `image`, and return the table cells for its size, count, time and peak memory."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "plate.jpg")
        write_image(path, image)
        command = [str(TRAPD_EXECUTABLE), "count", str(path), "--px-per-mm", str(PX_PER_MM), "--json"]
        # GNU time prints the peak resident set size in KiB, as the last line of the standard error.
        run_count = partial(
            subprocess.run, ["time", "--format=%M", *command], capture_output=True, check=True
        )
        result = run_count()
        duration_s = measure_median_s(run_count, REPEAT_COUNT)
    insect_count = len(json.loads(result.stdout)["insects"])
    peak_memory_mb = int(result.stderr.splitlines()[-1]) * 1024 // 10**6
    return f"{compute_megapixels(image):.1f} | {insect_count:,} | {duration_s:.2f} s | {peak_memory_mb} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument(
        "peer_directory", type=Path, help="the directory in which peer_train.py and frame_speed.py ran"
    )
    arguments = parser.parse_args()
    real_plate = read_image(min(arguments.data_directory.glob("light-trap-plates/val/*.jpg")))
    compare_with_sahi(real_plate, arguments.peer_directory)

    composite_plate = read_image(arguments.data_directory / "mixed-plates/val/plate-6.jpg")
    composite_plate = rescale_image(composite_plate, PX_PER_MM / COMPOSITE_PX_PER_MM)
    print("\n| Image | MP | Insects | Time | Peak memory |\n|---|---|---|---|---|")
    for title, image in build_scaling_images(real_plate, composite_plate).items():
        print(f"| {title} | {measure_count_command(image)} |", flush=True)


if __name__ == "__main__":
    main()
