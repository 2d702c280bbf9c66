"""Exports every station's reviewed crops as a COCO dataset."""

from datetime import date
from pathlib import Path
from typing import NamedTuple

from trapd.core.labels import build_taxonomy
from trapd.errors import TrapdError
from trapd.office.db import OfficeDatabase
from trapd.office.fleet.learning import load_valid_crop
from trapd.reports.coco_dataset import Capture, InsectLabel, StationInfo, create_dataset


class PoolExport(NamedTuple):
    crop_count: int
    station_count: int


def export_pool(database: OfficeDatabase, output_directory: Path, first_night: date | None) -> PoolExport:
    """Export the reviews from `first_night` on, and record their nights as ones that a model may learn."""
    with database.snapshot():
        reviews = [
            review
            for review in database.pool.list_reviews()
            if not review.is_duplicate_box
            and (not first_night or review.night >= first_night.isoformat())
            and load_valid_crop(database, review.station_id, review.ref)
        ]
        if not reviews:
            raise TrapdError(
                "No reviewed insect in the selected nights has a crop at the office. "
                "Review some insects in the dashboard or at a station."
            )
        stations = {
            profile.station_id: StationInfo(
                profile.station_id, profile.name, profile.latitude, profile.longitude
            )
            for profile in database.profiles.list_all()
        }
        known = database.labels.load_taxonomy()
        taxonomy = {**build_taxonomy(database.pool.load_label_groups(), known), **known}
        with create_dataset(output_directory, taxonomy) as writer:
            for review in reviews:
                crop = database.pool.load_crop(review.station_id, review.ref)
                assert crop
                station = stations.get(review.station_id, StationInfo(review.station_id))
                insect = InsectLabel(review.ref, review.label, review.model_label)
                writer.add_crop(Capture(station, review.night, review.seen_s), insect, crop, review.box_mm)
    with database.transaction():
        database.pool.mark_training_nights({(review.station_id, review.night) for review in reviews})
    return PoolExport(len(reviews), len({review.station_id for review in reviews}))
