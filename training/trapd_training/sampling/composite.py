"""A square patch of plate, onto which cutouts are pasted."""

from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.random import Generator

from trapd.core.boxes import translate_boxes
from trapd.utils.arrays import Boxes, Floats, ImageArray
from trapd.vision.transforms import resize_image
from trapd_training.datasets.cutouts import Cutout

# The optical density of a brown body in each channel, relative to a gray one.
BROWN_DENSITY = np.array([1.22, 1.0, 0.8], np.float32)
# Multiplication would make an insect invisible on a darker plate.
MIN_LEVEL_FOR_MULTIPLY = 95
MARGIN_PX = 6


@dataclass
class Composite:
    image: ImageArray
    px_per_mm: float
    boxes_px: Boxes = field(default_factory=lambda: np.empty((0, 4)))
    labels: list[str] = field(default_factory=list)
    # Nonzero on insects that have no box.
    ignore_mask: ImageArray | None = None

    def paste_cutout(
        self, cutout: Cutout, center_px: Floats, scale_xy: Floats, rng: Generator
    ) -> Boxes | None:
        """Paste `cutout` in a random pose and color, and return its box. None if it lies outside the patch.

        Every label is pasted by both methods, opaque and multiplied, so that no artifact predicts one.
        """
        layers, box = _transform_cutout(cutout, scale_xy * self.px_per_mm / cutout.px_per_mm, rng)
        if rng.random() < 0.25:
            layers = cv2.GaussianBlur(layers, (0, 0), rng.uniform(0.02, 0.08) * self.px_per_mm)
        corner = np.round(center_px - (box[:2] + box[2:]) / 2).astype(int)
        left, top = np.maximum(corner, 0)
        right, bottom = np.minimum(corner + layers.shape[1::-1], len(self.image))
        if right <= left or bottom <= top:
            return None
        layers = layers[top - corner[1] : bottom - corner[1], left - corner[0] : right - corner[0]]
        region = self.image[top:bottom, left:right]
        has_true_color = cutout.mask is not None
        alpha = cv2.merge([np.ascontiguousarray(layers[..., 3])] * 3)
        color = _jitter_color(1 - layers[..., :3] / np.maximum(alpha, 0.02), has_true_color, rng)
        is_dark_plate = max(cv2.mean(region)) < MIN_LEVEL_FOR_MULTIPLY
        if is_dark_plate or rng.random() < (0.8 if has_true_color else 0.3):
            background = region * self._render_shadow(alpha, rng)
            white_level = rng.uniform(170, 280) if has_true_color else rng.uniform(140, 250)
            blended = background + alpha * (color * np.float32(white_level) - background)
        else:
            blended = region * (1 + alpha * (color - 1))
        region[:] = cv2.convertScaleAbs(blended)
        return translate_boxes(box, corner.astype(float))

    def add_box(self, box_px: Boxes, label: str) -> None:
        self.boxes_px = np.vstack([self.boxes_px, box_px])
        self.labels.append(label)

    def _render_shadow(self, alpha: ImageArray, rng: Generator) -> ImageArray:
        """Return the fraction of light that reaches the plate around an opaque insect."""
        if rng.random() < 0.3:
            return np.ones(1, np.float32)
        translation = np.column_stack([np.eye(2), rng.normal(0, 0.18 * self.px_per_mm, 2)])
        shadow = cv2.warpAffine(alpha, translation, alpha.shape[1::-1])
        kernel_px = 1 + round(rng.uniform(0.1, 0.5) * self.px_per_mm)
        darkness: ImageArray = cv2.blur(shadow, (kernel_px, kernel_px)) * np.float32(rng.uniform(0.1, 0.5))
        return 1 - darkness


def _transform_cutout(cutout: Cutout, scale_xy: Floats, rng: Generator) -> tuple[ImageArray, Boxes]:
    """Return absorbance and alpha as four channels, mirrored, rotated and scaled; and the insect's box."""
    alpha = cutout.mask
    if alpha is None:
        # Clear wings stay translucent.
        alpha = np.minimum(_get_channel_maximum(cutout.absorbance) * np.float32(rng.uniform(2, 8)), 1)
    layers = cv2.merge([cutout.absorbance, alpha])
    # A warp aliases when it shrinks, so shrinking is a separate, later step.
    shrink = min(float(scale_xy.mean()), 1)
    mirrored_scale = scale_xy / shrink * [1 if rng.random() < 0.5 else -1, 1]
    linear = _draw_rotation(rng) @ np.diag(mirrored_scale) @ _draw_rotation(rng)
    outline = cutout.outline_px @ linear.T
    margin_px = MARGIN_PX / shrink
    offset = margin_px - outline.min(axis=0)
    far_corner = outline.max(axis=0) + offset
    size = np.ceil(far_corner + margin_px).astype(int)
    warped = cv2.warpAffine(layers, np.column_stack([linear, offset]), size.tolist())
    width, height = np.round(size * shrink).astype(int).tolist()
    box = np.array([margin_px, margin_px, *far_corner]) * np.tile((width, height) / size, 2)
    return resize_image(warped, (width, height)), box


def _get_channel_maximum(image: Floats) -> Floats:
    return np.maximum(np.maximum(image[..., 0], image[..., 1]), image[..., 2])


def _draw_rotation(rng: Generator) -> Floats:
    angle = rng.uniform(0, 2 * np.pi)
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def _jitter_color(reflectance: Floats, has_true_color: bool, rng: Generator) -> ImageArray:
    """Vary saturation, tint and darkness: mildly for a body photographed in white light, else strongly."""
    if has_true_color and rng.random() < 0.8:
        saturation = rng.uniform(0.55, 1.2)
        density = BROWN_DENSITY ** rng.normal(0, 0.4) * rng.normal(1, 0.04, 3) * rng.uniform(0.75, 1.35)
        veil = 0.0
    else:
        saturation = 0.0 if rng.random() < 0.15 else rng.uniform(0.2, 1.3)
        density = BROWN_DENSITY ** rng.uniform(-0.4, 1.6) * rng.normal(1, 0.04, 3) * rng.uniform(0.55, 1.25)
        veil = rng.uniform(-0.03, 0.25)
    mix = (saturation * np.eye(3) + (1 - saturation) / 3) * (1 - veil)
    mixed = np.clip(cv2.transform(reflectance, np.column_stack([mix, np.full(3, veil)])), 0.01, 1)
    return cv2.exp(cv2.transform(cv2.log(mixed), np.diag(density)))
