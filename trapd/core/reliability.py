"""Detects image conditions that make a count unreliable.

The evidence of a sweep's frames is pooled, so that one outlier frame neither raises nor hides a warning.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trapd.core.faults import Fault, FaultCode

MIN_INSECTS = 3
# The count's tolerance: up to this fraction of its pests may be affected without a warning.
MAX_AFFECTED_FRACTION = 0.1
# Real frames in focus measure up to 0.5 mm, and a Gaussian blur of 0.3 mm gives about 0.8.
MAX_EDGE_WIDTH_MM = 0.65
MAX_EDGE_WIDTH_PX = 4
MIN_PESTS_FOR_LENGTH = 8
MAX_UNEXPLAINED_FRACTION = 0.25
MIN_AMBIGUOUS_INSECTS = 8
# Ambiguous insects: as a ratio to the pests, and as a fraction of all insects.
MAX_AMBIGUOUS_RATIO = 0.5
MAX_AMBIGUOUS_FRACTION = 0.25


@dataclass(frozen=True)
class FrameEvidence:
    px_per_mm: float
    insect_count: int
    pest_lengths_mm: Sequence[float]
    # The median pest's length must lie in this range. None where the bundle states none.
    expected_length_mm: tuple[float, float] | None = None
    # Insects that were not classified as pests, but have a high pest probability.
    ambiguous_count: int = 0
    # Too dark for a bundle that does not normalize its input.
    is_dark: bool = False
    # Detections after contrast stretching, for a frame with no high-contrast object.
    faint_insect_count: int = 0
    faint_pest_count: int = 0
    # The edge width at each of the highest-contrast spots.
    edge_widths_mm: Sequence[float] = ()
    # The number of insects detected only at another scale, and that scale.
    rescaled_count: int = 0
    better_px_per_mm: float | None = None
    # The fraction of the area that is neither bare plate nor a detected insect.
    unexplained_fraction: float = 0


def find_warnings(frames: Sequence[FrameEvidence]) -> list[Fault]:
    """Return the reasons why the count of `frames` is unreliable, the most specific first."""
    if not frames:
        return []
    checks = (_check_brightness, _check_scale, _check_contrast, _check_focus, _check_familiarity)
    return [fault for fault in (check(frames) for check in checks) if fault]


def get_max_edge_width_mm(px_per_mm: float) -> float:
    return max(MAX_EDGE_WIDTH_MM, MAX_EDGE_WIDTH_PX / px_per_mm)


def _check_brightness(frames: Sequence[FrameEvidence]) -> Fault | None:
    if not any(frame.is_dark for frame in frames):
        return None
    cause = "The plate is too dark for this model."
    return Fault(FaultCode.DARK_FRAME, cause, "Check the lamp, or lengthen the exposure.")


def _check_scale(frames: Sequence[FrameEvidence]) -> Fault | None:
    cause = _check_rescaled_detections(frames) or _check_pest_length(frames)
    if cause is None:
        return None
    return Fault(FaultCode.WRONG_SCALE, cause, "Check the scale with a ruler, or run `trapd calibrate`.")


def _check_rescaled_detections(frames: Sequence[FrameEvidence]) -> str | None:
    rescaled_count = sum(frame.rescaled_count for frame in frames)
    if rescaled_count < max(MIN_INSECTS + 1, _count_pests(frames) / 2):
        return None
    better_px_per_mm = max(frames, key=lambda frame: frame.rescaled_count).better_px_per_mm
    return f"Insects appear at about {better_px_per_mm:.2g} px/mm that are missed at {frames[0].px_per_mm:g}."


def _check_pest_length(frames: Sequence[FrameEvidence]) -> str | None:
    lengths_mm = [length_mm for frame in frames for length_mm in frame.pest_lengths_mm]
    if frames[0].expected_length_mm is None or len(lengths_mm) < MIN_PESTS_FOR_LENGTH:
        return None
    min_length_mm, max_length_mm = frames[0].expected_length_mm
    median_length_mm = float(np.median(lengths_mm))
    if min_length_mm <= median_length_mm <= max_length_mm:
        return None
    return (
        f"At {frames[0].px_per_mm:g} px/mm the median pest is {median_length_mm:.1f} mm long, "
        f"outside the model's {min_length_mm:g} to {max_length_mm:g} mm."
    )


def _check_contrast(frames: Sequence[FrameEvidence]) -> Fault | None:
    faint_insect_count = sum(frame.faint_insect_count for frame in frames)
    faint_pest_count = sum(frame.faint_pest_count for frame in frames)
    if faint_insect_count < MIN_INSECTS or faint_pest_count <= MAX_AFFECTED_FRACTION * _count_pests(frames):
        return None
    cause = "The insects are too faint to count reliably."
    return Fault(FaultCode.LOW_CONTRAST, cause, "Clean and dry the lens and its window.")


def _check_focus(frames: Sequence[FrameEvidence]) -> Fault | None:
    widths_mm = [width_mm for frame in frames for width_mm in frame.edge_widths_mm]
    if not widths_mm:
        return None
    median_width_mm = float(np.median(widths_mm))
    max_width_mm = get_max_edge_width_mm(frames[0].px_per_mm)
    if median_width_mm <= max_width_mm:
        return None
    cause = f"Edges are {median_width_mm:.2f} mm wide, over the limit of {max_width_mm:.2f}."
    return Fault(FaultCode.BLURRED_FRAME, cause, "Clean and focus the lens.")


def _check_familiarity(frames: Sequence[FrameEvidence]) -> Fault | None:
    """Check for out-of-distribution content: unexplained area, or many ambiguous classifications."""
    unexplained = float(np.mean([frame.unexplained_fraction for frame in frames]))
    ambiguous_count = sum(frame.ambiguous_count for frame in frames)
    insect_count = sum(frame.insect_count for frame in frames)
    ambiguous_threshold = max(
        MIN_AMBIGUOUS_INSECTS,
        MAX_AMBIGUOUS_RATIO * _count_pests(frames),
        MAX_AMBIGUOUS_FRACTION * insect_count,
    )
    if unexplained > MAX_UNEXPLAINED_FRACTION:
        cause = f"{unexplained:.0%} of the view is neither bare plate nor an insect that the model knows."
    elif ambiguous_count >= ambiguous_threshold:
        cause = f"The model cannot tell whether {ambiguous_count} of {insect_count} insects are pests."
    else:
        return None
    action = "Check the plate, the lamp and the lens, and review the images."
    return Fault(FaultCode.UNFAMILIAR_FRAME, cause, action)


def _count_pests(frames: Sequence[FrameEvidence]) -> int:
    return sum(len(frame.pest_lengths_mm) for frame in frames)
