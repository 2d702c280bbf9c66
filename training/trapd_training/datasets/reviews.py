"""Handles the exports of `trapd export` and `trapd fleet export`: repeated insects, and the split."""

from collections import Counter
from collections.abc import Iterable, Sequence

from trapd.core.labels import SubjectInfo
from trapd_training.datasets.schema import ImageRecord, WarningLog

STATION_TAG = "station"
NIGHT_TAG = "night"
INSECT_TAG = "insect"
EXPORT_TIME_TAG = "exported"
# Holding out one of two stations would waste too much of the data.
MIN_STATIONS_FOR_HOLDOUT = 3
# Validation takes at most half of the crops of each label that has this many.
MIN_PROTECTED_CROPS = 5


def is_exported(record: ImageRecord) -> bool:
    return EXPORT_TIME_TAG in record.tags


def collect_taxonomy(records: Iterable[ImageRecord]) -> dict[str, SubjectInfo]:
    """Return the group and names of each label that the annotation files describe."""
    taxonomies = {record.annotation_path: record.taxonomy for record in records}
    return {name: info for taxonomy in taxonomies.values() for name, info in taxonomy.items()}


def drop_superseded_crops(records: Sequence[ImageRecord], warnings: WarningLog) -> list[ImageRecord]:
    """Keep one crop of each insect: that of the latest export, since a review can be changed."""
    crops = sorted(
        (record for record in records if record.is_crop), key=lambda crop: crop.tags[EXPORT_TIME_TAG]
    )
    latest_crops = {crop.tags[INSECT_TAG]: crop for crop in crops}
    superseded = dict.fromkeys(crop for crop in crops if latest_crops[crop.tags[INSECT_TAG]] is not crop)
    warnings.add_warning("Used a later export of the insects in", *(crop.path for crop in superseded))
    return [record for record in records if record not in superseded]


def select_held_out(records: Sequence[ImageRecord], fraction: float) -> list[ImageRecord]:
    """Return the images of whole stations and of the latest nights, each about half of `fraction`.

    A random split would put one night's light, or one insect's frame and crop, on both sides.
    """
    crops = [record for record in records if record.is_crop]
    holdout = _Holdout(crops)
    station_sizes = Counter(crop.tags[STATION_TAG] for crop in crops)
    stations: set[str] = set()
    if len(station_sizes) >= MIN_STATIONS_FOR_HOLDOUT:
        target_count = fraction / 2 * len(crops)
        candidates = sorted(station_sizes, key=lambda name: (abs(station_sizes[name] - target_count), name))
        stations = holdout.add_groups(STATION_TAG, candidates, target_count)
        fraction /= 2
    latest_nights = sorted({crop.tags[NIGHT_TAG] for crop in crops}, reverse=True)
    nights = holdout.add_groups(NIGHT_TAG, latest_nights, fraction * len(crops))
    if not stations and not nights:
        stations = holdout.add_groups(STATION_TAG, sorted(station_sizes), fraction * len(crops))
    return [
        record
        for record in records
        if record.tags[STATION_TAG] in stations or record.tags[NIGHT_TAG] in nights
    ]


class _Holdout:
    """Moves groups of crops out of the training set, as long as enough of each label remain."""

    def __init__(self, crops: Sequence[ImageRecord]) -> None:
        self._remaining = list(crops)
        self._min_counts = Counter(
            {
                labels: (count + 1) // 2
                for labels, count in _count_labels(crops).items()
                if count >= MIN_PROTECTED_CROPS
            }
        )

    def add_groups(self, tag: str, values: Iterable[str], target_count: float) -> set[str]:
        """Hold out the first feasible of `values`, and each further one that approaches `target_count`."""
        selected: set[str] = set()
        selected_count = 0
        for value in values:
            remaining = [crop for crop in self._remaining if crop.tags[tag] != value]
            size = len(self._remaining) - len(remaining)
            if selected and selected_count + size / 2 > target_count:
                break
            if size and remaining and _count_labels(remaining) >= self._min_counts:
                selected.add(value)
                selected_count += size
                self._remaining = remaining
        return selected


def _count_labels(crops: Iterable[ImageRecord]) -> Counter[tuple[str, ...]]:
    return Counter(crop.labels for crop in crops)
