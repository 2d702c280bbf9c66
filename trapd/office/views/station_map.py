"""Lays out the stations on an equirectangular map, which needs no tiles. Lengths are SVG user units."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from trapd.office.views.charts import Bar, round_up_step
from trapd.office.views.station_status import StationStatus

WIDTH = 440
HEIGHT = 300
MARGIN = 44
KM_PER_DEGREE = 111.2
# A lone station is shown with about 5 km around it.
MIN_SPAN_DEG = 0.05
MIN_RADIUS = 4.0
MAX_RADIUS = 20.0
# With more stations, circles shrink and have no labels.
MAX_LABELED_STATIONS = 40
LABEL_HEIGHT = 12
MAX_LABEL_LENGTH = 16
MAX_GRID_STEPS = 5


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Box") -> bool:
        is_x_shared = self.left < other.right and other.left < self.right
        return is_x_shared and self.top < other.bottom and other.top < self.bottom


class Marker(NamedTuple):
    status: StationStatus
    insect_count: int | None
    is_lower_bound: bool
    x: float
    y: float
    radius: float

    @property
    def label(self) -> str:
        name = self.status.profile.display_name
        return name if len(name) <= MAX_LABEL_LENGTH else f"{name[: MAX_LABEL_LENGTH - 1]}…"


class GridLine(NamedTuple):
    position: float
    degrees: float


class StationMap(NamedTuple):
    # In drawing order: the largest first.
    markers: list[Marker]
    labels: list[tuple[str, Box]]
    meridians: list[GridLine]
    parallels: list[GridLine]
    scale_km: float
    scale_length: float
    width: int = WIDTH
    height: int = HEIGHT


class _Axis(NamedTuple):
    size: int
    center_deg: float
    # Negative for latitude, which grows upward.
    units_per_deg: float

    def project(self, degrees: float) -> float:
        return round(self.size / 2 + (degrees - self.center_deg) * self.units_per_deg, 1)

    def list_grid_lines(self) -> list[GridLine]:
        span_deg = self.size / abs(self.units_per_deg)
        step_deg = round_up_step(span_deg / MAX_GRID_STEPS)
        first = math.ceil((self.center_deg - span_deg / 2) / step_deg)
        last = math.floor((self.center_deg + span_deg / 2) / step_deg)
        degrees = (round(index * step_deg, 4) for index in range(first, last + 1))
        return [GridLine(self.project(value), value) for value in degrees]


def build_station_map(statuses: Sequence[StationStatus], bars: Sequence[Bar]) -> StationMap | None:
    """Map each station that has coordinates, as a circle whose area grows with the value of its bar."""
    located = [
        (status, bar, status.profile.longitude, status.profile.latitude)
        for status, bar in zip(statuses, bars, strict=True)
        if status.profile.longitude is not None and status.profile.latitude is not None
    ]
    if not located:
        return None
    _statuses, located_bars, longitudes, latitudes = zip(*located, strict=True)
    x_axis, y_axis = _fit_axes(longitudes, latitudes)
    highest_count = max([1, *(bar.value or 0 for bar in located_bars)])
    shrink_factor = max(min(math.sqrt(MAX_LABELED_STATIONS / len(located)), 1), 0.4)
    markers = []
    for status, bar, longitude, latitude in located:
        radius = max(MAX_RADIUS * math.sqrt((bar.value or 0) / highest_count), MIN_RADIUS) * shrink_factor
        center = (x_axis.project(longitude), y_axis.project(latitude))
        markers.append(Marker(status, bar.value, bar.is_lower_bound, *center, round(radius, 1)))
    markers.sort(key=lambda marker: -marker.radius)
    units_per_km = -y_axis.units_per_deg / KM_PER_DEGREE
    scale_km = round_up_step(MARGIN / units_per_km)
    return StationMap(
        markers=markers,
        labels=_place_labels(markers) if len(markers) <= MAX_LABELED_STATIONS else [],
        meridians=x_axis.list_grid_lines(),
        parallels=y_axis.list_grid_lines(),
        scale_km=scale_km,
        scale_length=round(scale_km * units_per_km, 1),
    )


def _fit_axes(longitudes: Sequence[float], latitudes: Sequence[float]) -> tuple[_Axis, _Axis]:
    """Return the x and y axes, with one scale in km, that show all points inside the margin."""
    center_longitude = (min(longitudes) + max(longitudes)) / 2
    center_latitude = (min(latitudes) + max(latitudes)) / 2
    aspect = max(math.cos(math.radians(center_latitude)), 0.01)
    units_per_deg = min(
        (WIDTH - 2 * MARGIN) / max((max(longitudes) - min(longitudes)) * aspect, MIN_SPAN_DEG),
        (HEIGHT - 2 * MARGIN) / max(max(latitudes) - min(latitudes), MIN_SPAN_DEG),
    )
    x_axis = _Axis(WIDTH, center_longitude, units_per_deg * aspect)
    return x_axis, _Axis(HEIGHT, center_latitude, -units_per_deg)


def _place_labels(markers: Sequence[Marker]) -> list[tuple[str, Box]]:
    """Greedily put each label on the first side of its circle that is free. Omit it if none is."""
    occupied = [Box(x - radius, y - radius, x + radius, y + radius) for *_, x, y, radius in markers]
    labels = []
    for marker in markers:
        for box in _list_label_boxes(marker):
            if box.left >= 0 and box.right <= WIDTH and not any(map(box.overlaps, occupied)):
                occupied.append(box)
                labels.append((marker.label, box))
                break
    return labels


def _list_label_boxes(marker: Marker) -> list[Box]:
    """Return the candidate boxes: below, above, right and left."""
    width = sum(LABEL_HEIGHT / 2 if character.isascii() else LABEL_HEIGHT for character in marker.label)
    distance = marker.radius + 3
    corners = (
        (marker.x - width / 2, marker.y + distance),
        (marker.x - width / 2, marker.y - distance - LABEL_HEIGHT),
        (marker.x + distance, marker.y - LABEL_HEIGHT / 2),
        (marker.x - distance - width, marker.y - LABEL_HEIGHT / 2),
    )
    return [Box(left, top, left + width, top + LABEL_HEIGHT) for left, top in corners]
