"""The dimensions of an insect's crop, from which its marker and scale bar are drawn."""

from typing import NamedTuple

SCALE_BAR_LENGTHS_MM = (1, 2, 5, 10, 20, 50)
MAX_SCALE_BAR_FRACTION = 0.3


class CropLayout(NamedTuple):
    side_mm: float
    # The width and height of the insect's box, which is at the center.
    box_mm: tuple[float, float]

    @property
    def scale_bar_mm(self) -> int:
        max_length_mm = MAX_SCALE_BAR_FRACTION * self.side_mm
        return max((length for length in SCALE_BAR_LENGTHS_MM if length <= max_length_mm), default=1)
