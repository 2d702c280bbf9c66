"""The peer model, YOLO26n, on ONNX Runtime with minimal overhead: none of Ultralytics' code runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime

from frames import FRAME_WIDTH_PX
from trapd.core.boxes import get_box_sizes
from trapd.core.detections import Detections
from trapd.utils.arrays import ImageArray
from trapd.vision.transforms import rescale_image
from trapd_training.export.quantization import quantize_to_qoperators

INPUT_WIDTHS_PX = (800, 640)
LETTERBOX_COLOR = (114, 114, 114)
NMS_IOU_THRESHOLD = 0.45


@dataclass(frozen=True)
class PeerDetector:
    name: str
    session: onnxruntime.InferenceSession
    labels: Sequence[str]
    min_score: float = 0.25

    def preprocess_frame(self, frame: ImageArray) -> tuple[ImageArray, float]:
        """Return the letterboxed input tensor, and the ratio by which `frame` was scaled."""
        height_px, width_px = self.session.get_inputs()[0].shape[2:]
        ratio = min(width_px / FRAME_WIDTH_PX, 1)
        resized = frame if ratio == 1 else rescale_image(frame, ratio)
        bottom_px = height_px - resized.shape[0]
        right_px = width_px - resized.shape[1]
        padded = cv2.copyMakeBorder(
            resized, 0, bottom_px, 0, right_px, cv2.BORDER_CONSTANT, value=LETTERBOX_COLOR
        )
        return cv2.dnn.blobFromImage(padded, 1 / 255, swapRB=True), ratio

    def count_insects(self, image: ImageArray, px_per_mm: float) -> Detections:
        """Detect the insects in one frame. The peer has one fixed scale, so it ignores `px_per_mm`."""
        tensor, ratio = self.preprocess_frame(image)
        # Each row is a box, a score and a class index.
        rows = self.session.run(None, {"images": tensor})[0][0]
        rows = rows[rows[:, 4] > self.min_score]
        # Class-agnostic NMS: a second label on one insect would count as a false positive.
        boxes_xywh = np.hstack([rows[:, :2], get_box_sizes(rows[:, :4])])
        kept_indices = cv2.dnn.NMSBoxes(boxes_xywh.tolist(), rows[:, 4].tolist(), 0, NMS_IOU_THRESHOLD)
        rows = rows[np.asarray(kept_indices, np.intp)]
        labels = tuple(self.labels[int(class_index)] for class_index in rows[:, 5])
        return Detections(rows[:, :4] / ratio, labels, rows[:, 4])


def load_peer_detectors(
    directory: Path, labels: Sequence[str], thread_count: int, calibration_frames: Sequence[ImageArray]
) -> list[PeerDetector]:
    """Return an FP32 and an INT8 detector for each input width.

    A missing INT8 graph is quantized as trapd's graphs are, on `calibration_frames`, and saved.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.set_denormal_as_zero", "1")

    def load_detector(path: Path, variant: str) -> PeerDetector:
        return PeerDetector(f"YOLO26n, {variant}", onnxruntime.InferenceSession(path, options), labels)

    detectors = []
    for width_px in INPUT_WIDTHS_PX:
        fp32_path = directory / f"yolo26n-{width_px}.onnx"
        int8_path = directory / f"yolo26n-{width_px}-int8.onnx"
        fp32_detector = load_detector(fp32_path, f"{width_px} px, FP32")
        if not int8_path.exists():
            batches = [fp32_detector.preprocess_frame(frame)[0] for frame in calibration_frames]
            onnx.save(quantize_to_qoperators(onnx.load(fp32_path), batches, {}), int8_path)
        detectors += [fp32_detector, load_detector(int8_path, f"{width_px} px, INT8")]
    return detectors
