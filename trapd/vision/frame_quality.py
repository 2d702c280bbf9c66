"""Checks of one frame: exposure, focus, camera shake, occlusion, and duplication of the previous frame."""

import cv2
import numpy as np

from trapd.core.boxes import compute_iou, pad_boxes
from trapd.core.detections import Detections
from trapd.core.faults import Fault, FaultCode, InvalidFrameError
from trapd.core.reliability import get_max_edge_width_mm
from trapd.core.sweep_result import CLUSTER_CELL_MM
from trapd.utils.arrays import Boxes, Floats, ImageArray
from trapd.vision.transforms import rescale_image

# A scale that averages out a cloth's weave and the sensor's noise.
COARSE_PX_PER_MM = 2.5

# Exposure. Below MIN_PLATE_LEVEL, sensor noise and 8-bit quantization hide an insect's markings.
MIN_PLATE_LEVEL = 20
SATURATED_LEVEL = 253

# Focus is measured on dark spots. Their contrast is a fraction of the plate's brightness.
MIN_SPOT_CONTRAST = 0.15
SPOT_RADIUS_MM = 3.2
MAX_SPOT_COUNT = 7
# A spot is darker than all eight points of this ring around it.
_RING_RADIUS_PX = round(SPOT_RADIUS_MM * COARSE_PX_PER_MM)
_RING_KERNEL = np.zeros((2 * _RING_RADIUS_PX + 1,) * 2, np.uint8)
_RING_KERNEL[::_RING_RADIUS_PX, ::_RING_RADIUS_PX] = 1
_RING_KERNEL[_RING_RADIUS_PX, _RING_RADIUS_PX] = 0

# Camera shake. A pixel has changed, or lies on an edge, if it differs by more than this many gray levels.
MIN_LEVEL_DIFFERENCE = 14
MAX_CHANGED_EDGE_FRACTION = 0.05

# Occlusion. Clutter is textured, relative to the brightest neighbor: a shadow, stain or hole is smooth.
MIN_CLUTTER_CONTRAST = 0.15
# It is also dark, relative to the plate: glue glints, and dust is pale.
MAX_CLUTTER_BRIGHTNESS = 0.78
# Wider than a screw or a line of print.
CLUTTER_WINDOW_MM = 13
MIN_CLUTTER_FRACTION = 0.5
_NEIGHBORHOOD_KERNEL = np.ones((3, 3), np.uint8)
_PLATE_KERNEL = np.ones((2 * round(20 * COARSE_PX_PER_MM) + 1,) * 2, np.uint8)

# Duplicate frames.
MIN_DUPLICATE_IOU = 0.75
MIN_DUPLICATE_FRACTION = 0.7
DUPLICATE_FRAME_FAULT = Fault(
    FaultCode.DUPLICATE_FRAME,
    "Frames from different stops show the same insects at the same positions.",
    "Check that the carriage moves, that the camera's image is live, and that the lens is clean.",
)


def check_frame(image: ImageArray, px_per_mm: float) -> None:
    """Raise `InvalidFrameError` if the frame could hide insects. A bare plate passes, to count as zero."""
    plate_level = measure_plate_level(image)
    if plate_level < MIN_PLATE_LEVEL:
        raise InvalidFrameError(
            FaultCode.DARK_FRAME,
            f"The frame is too dark: the plate's level is {plate_level:.0f}, "
            f"and the minimum is {MIN_PLATE_LEVEL}.",
            "Check the lamp, its contactor and the lens.",
        )
    gray = _convert_to_gray(image)
    gray_level = np.percentile(gray[::4, ::4], 60)
    if gray_level >= SATURATED_LEVEL:
        raise InvalidFrameError(
            FaultCode.BRIGHT_FRAME,
            f"The frame is overexposed: the plate's level is {gray_level:.0f}, "
            f"and must be below {SATURATED_LEVEL}.",
            "Shorten the exposure or close the iris.",
        )
    edge_width_mm = np.median(measure_edge_widths_mm(gray, px_per_mm) or [0])
    max_edge_width_mm = get_max_edge_width_mm(px_per_mm)
    if edge_width_mm > max_edge_width_mm:
        raise InvalidFrameError(
            FaultCode.BLURRED_FRAME,
            f"The frame is blurred: edges are {edge_width_mm:.2f} mm wide, "
            f"and the maximum is {max_edge_width_mm:.2f} mm.",
            "Clean the lens, and run `trapd calibrate`.",
        )


def is_black(image: ImageArray) -> bool:
    """Return whether nearly all of an image is dark. Unlike a frame, it may show dark surroundings."""
    return bool(np.percentile(image[::16, ::16], 99) < MIN_PLATE_LEVEL)


def measure_plate_level(image: ImageArray) -> float:
    """Return the 60th percentile of the brightest channel."""
    return float(np.percentile(image[::8, ::8], 60, axis=(0, 1)).max())


def measure_edge_widths_mm(gray: ImageArray, px_per_mm: float) -> list[float]:
    """Return the edge width of each of the darkest spots: its contrast over its weakest directional gradient.

    Lines, such as the plate's rim, are excluded: a sharp line looks the same as a motion-blurred spot.
    """
    coarse = cv2.GaussianBlur(rescale_image(gray, COARSE_PX_PER_MM / px_per_mm), (0, 0), 0.5)
    contrast = cv2.subtract(cv2.erode(coarse, _RING_KERNEL, borderType=cv2.BORDER_REPLICATE), coarse)
    min_contrast = max(MIN_SPOT_CONTRAST * float(np.median(coarse)), 1)
    radius_px = round(SPOT_RADIUS_MM * px_per_mm)
    widths_mm: list[float] = []
    while len(widths_mm) < MAX_SPOT_COUNT:
        _, peak_contrast, _, peak_position = cv2.minMaxLoc(contrast)
        if peak_contrast < min_contrast:
            break
        cv2.circle(contrast, peak_position, _RING_RADIUS_PX, 0, cv2.FILLED)
        x, y = (np.array(peak_position) * px_per_mm / COARSE_PX_PER_MM).astype(int)
        patch = gray[max(y - radius_px, 0) : y + radius_px, max(x - radius_px, 0) : x + radius_px]
        dx, dy = _compute_gradients(patch, px_per_mm)
        gradients = (dx, dy, (dx + dy) * 0.5**0.5, (dx - dy) * 0.5**0.5)
        weakest_gradient = min(np.abs(gradient).max() for gradient in gradients)
        widths_mm.append(peak_contrast / max(weakest_gradient * px_per_mm, 1e-6))
    return widths_mm


def measure_sharpness(image: ImageArray, px_per_mm: float) -> float:
    """Return the Tenengrad focus measure. It is comparable only between frames of the same scene."""
    dx, dy = _compute_gradients(_convert_to_gray(image), px_per_mm)
    return float(np.mean(dx**2 + dy**2))


def is_steady(previous: ImageArray, current: ImageArray) -> bool:
    """Return whether the camera has settled. Shake changes every edge; a walking insect, only a few."""
    previous_gray = cv2.GaussianBlur(_convert_to_gray(previous), (3, 3), 0)
    current_gray = cv2.GaussianBlur(_convert_to_gray(current), (3, 3), 0)
    gradient = cv2.morphologyEx(current_gray, cv2.MORPH_GRADIENT, np.ones((3, 3)))
    edge_pixel_count = np.count_nonzero(gradient > MIN_LEVEL_DIFFERENCE)
    changed_pixel_count = np.count_nonzero(cv2.absdiff(previous_gray, current_gray) > MIN_LEVEL_DIFFERENCE)
    return bool(changed_pixel_count <= MAX_CHANGED_EDGE_FRACTION * edge_pixel_count)


def find_occlusion_points(image: ImageArray, px_per_mm: float, boxes_px: Boxes) -> Floats:
    """Return the grid points, in pixels, whose surroundings are mostly dark clutter outside `boxes_px`.

    The detector finds few of the insects in a pile, so its boxes alone cannot show one.
    """
    zoom = COARSE_PX_PER_MM / px_per_mm
    green = rescale_image(cv2.extractChannel(image, 1), zoom)
    local_minimum = cv2.erode(green, _NEIGHBORHOOD_KERNEL)
    local_maximum = cv2.dilate(green, _NEIGHBORHOOD_KERNEL)
    is_textured = local_minimum + np.float32(4) < (1 - MIN_CLUTTER_CONTRAST) * local_maximum
    plate = cv2.morphologyEx(cv2.blur(green, (3, 3)), cv2.MORPH_CLOSE, _PLATE_KERNEL)
    is_clutter = is_textured & (green < MAX_CLUTTER_BRIGHTNESS * plate)
    for left, top, right, bottom in scale_to_pixel_bounds(boxes_px, zoom):
        is_clutter[top:bottom, left:right] = False
    window_px = round(CLUTTER_WINDOW_MM * COARSE_PX_PER_MM)
    step_px = round(CLUSTER_CELL_MM * COARSE_PX_PER_MM)
    fractions = cv2.blur(
        is_clutter.astype(np.float32), (window_px, window_px), borderType=cv2.BORDER_CONSTANT
    )
    rows, columns = np.nonzero(fractions[::step_px, ::step_px] > MIN_CLUTTER_FRACTION)
    points_px: Floats = np.column_stack([columns, rows]) * step_px / zoom
    return points_px


def scale_to_pixel_bounds(boxes_px: Boxes, zoom: float) -> list[list[int]]:
    """Return the slice bounds of each box in an image rescaled by `zoom`, with a margin of one pixel."""
    bounds: list[list[int]] = np.maximum(pad_boxes(boxes_px * zoom, 1), 0).round().astype(int).tolist()
    return bounds


def is_duplicate_frame(previous: Detections, current: Detections) -> bool:
    """Return whether the view did not move with the rig, so that its insects would count at every stop."""
    if not previous.labels or not current.labels:
        return False
    best_ious = compute_iou(previous.boxes_px[:, None], current.boxes_px).max(axis=0)
    duplicate_count = np.count_nonzero(best_ious > MIN_DUPLICATE_IOU)
    return bool(duplicate_count >= MIN_DUPLICATE_FRACTION * max(len(previous.labels), len(current.labels)))


def _convert_to_gray(image: ImageArray) -> ImageArray:
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


def _compute_gradients(gray: ImageArray, px_per_mm: float) -> tuple[ImageArray, ImageArray]:
    """Return the x and y Sobel derivatives of the smoothed image, in gray levels per pixel."""
    smoothed = cv2.GaussianBlur(gray.astype(np.float32), (0, 0), 0.08 * px_per_mm)
    return cv2.Sobel(smoothed, -1, 1, 0, scale=1 / 8), cv2.Sobel(smoothed, -1, 0, 1, scale=1 / 8)
