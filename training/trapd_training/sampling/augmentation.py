"""Photometric augmentation: other lamps, lenses and sensors."""

import cv2
import numpy as np
from numpy.random import Generator

from trapd.utils.arrays import Floats, ImageArray
from trapd_training.sampling import draw_log_uniform

UNCHANGED_PROBABILITY = 0.25
_LUMINANCE = np.array([0.11, 0.59, 0.3])


def augment_photometry(image: ImageArray, px_per_mm: float, rng: Generator, extreme: bool) -> ImageArray:
    """Return `image` as another camera would capture it. `extreme` adds colored lamps, shade, fog, blur."""
    if rng.random() < UNCHANGED_PROBABILITY:
        return image
    image = _change_lamp(image, rng, extreme)
    if extreme and rng.random() < 0.3:
        image = _shade_unevenly(image, px_per_mm, rng)
    if extreme and rng.random() < 0.2:
        image = _add_fog(image, rng)
    return _add_sensor_artifacts(_change_focus(image, px_per_mm, rng, extreme), rng)


def recolor_insects(image: ImageArray, saturation: float, contrast: float | Floats) -> ImageArray:
    """Scale the saturation, then each channel's contrast, of whatever differs from the plate's color."""
    plate = np.median(image[::8, ::8], (0, 1)) + 1
    mix = (saturation * np.eye(3) + (1 - saturation) / 3) * np.reshape(contrast, (-1, 1))
    linear = plate[:, None] * mix / plate
    return cv2.transform(image, np.column_stack([linear, plate - linear @ plate]))


def _change_lamp(image: ImageArray, rng: Generator, extreme: bool) -> ImageArray:
    saturation = 0.0 if rng.random() < 0.08 else rng.uniform(0.65, 1.3)
    if extreme and rng.random() < 0.3:
        gains = rng.uniform(0.22, 1.4, 3)
    else:
        cast = np.exp(rng.normal(0, 0.13) * np.array([-1, 0, 1]) + rng.normal(0, 0.03, 3))
        gains = cast * (rng.uniform(0.25, 0.8) if rng.random() < 0.15 else rng.uniform(0.8, 1.25))
    # No station runs with a black or a clipped plate.
    brightest = (gains * cv2.mean(image)[:3]).max() + 1
    gains *= np.clip(brightest, 16, 300) / brightest
    mix = np.diag(gains) @ (saturation * np.eye(3) + (1 - saturation) * _LUMINANCE)
    image = cv2.transform(image, np.column_stack([mix, np.full(3, rng.uniform(-5, 8))]))
    if rng.random() < 0.25:
        gamma = draw_log_uniform(0.55, 1.7, rng)
        image = cv2.LUT(image, (255 * np.linspace(0, 1, 256) ** gamma).round().astype(np.uint8))
    return image


def _shade_unevenly(image: ImageArray, px_per_mm: float, rng: Generator) -> ImageArray:
    """Multiply by a smooth random field, or by the soft edge of a shadow."""
    side_mm = len(image) / px_per_mm
    if rng.random() < 0.7:
        knot_count = 2 + int(side_mm / rng.uniform(12, 40))
        gains = np.exp(
            rng.normal(0, 0.18, (knot_count, knot_count, 1))
            + rng.normal(0, 0.03, (knot_count, knot_count, 3))
        )
    else:
        rows, columns = (np.indices((32, 32)) / 32 - rng.random((2, 1, 1))) * side_mm
        angle = rng.uniform(0, 2 * np.pi)
        edge = np.tanh((np.cos(angle) * columns + np.sin(angle) * rows) / rng.uniform(0.5, 4))
        gains = np.dstack([1 - rng.uniform(0.1, 0.3) * (1 + edge)] * 3)
    field = cv2.resize((128 * gains).clip(0, 255).astype(np.uint8), image.shape[1::-1])
    return cv2.multiply(image, field, scale=1 / 128)


def _add_fog(image: ImageArray, rng: Generator) -> ImageArray:
    contrast = rng.uniform(0.22, 0.9)
    airlight = np.array(cv2.mean(image)[:3]) * rng.uniform(1, 1.35)
    return cv2.transform(image, np.column_stack([contrast * np.eye(3), (1 - contrast) * airlight]))


def _change_focus(image: ImageArray, px_per_mm: float, rng: Generator, extreme: bool) -> ImageArray:
    max_sigma_mm, max_smear_mm = (0.26, 0.6) if extreme else (0.09, 0.25)
    draw = rng.random()
    if draw < 0.3:
        return cv2.GaussianBlur(image, (0, 0), draw_log_uniform(0.04, max_sigma_mm, rng) * px_per_mm)
    if draw < 0.36:
        smear_px = 1 + round(rng.uniform(0.1, max_smear_mm) * px_per_mm)
        return cv2.blur(image, (smear_px, 1) if rng.random() < 0.5 else (1, smear_px))
    if draw < 0.46:
        amount = rng.uniform(0.3, 1.5)
        return cv2.addWeighted(image, 1 + amount, cv2.GaussianBlur(image, (5, 5), 0), -amount, 0)
    return image


def _add_sensor_artifacts(image: ImageArray, rng: Generator) -> ImageArray:
    if rng.random() < 0.35:
        # Noise grows with the root of the signal. The difference of two uniform draws has a deviation of 104.
        sigma = draw_log_uniform(1, 10, rng) * (max(cv2.mean(image)) / 200) ** 0.5
        first, second = np.frombuffer(rng.bytes(2 * image.size), np.uint8).reshape(2, *image.shape)
        image = cv2.add(
            image,
            cv2.addWeighted(first, sigma / 104, second, -sigma / 104, 0, dtype=cv2.CV_16S),
            dtype=cv2.CV_8U,
        )
    if rng.random() < 0.6:
        jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(40, 96))])[1]
        return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    return image
