"""Exports a station's reviewed frames and crops as a COCO dataset."""

from datetime import date
from pathlib import Path
from sqlite3 import Connection

import numpy as np

from trapd.core.boxes import get_box_areas, intersect_boxes, translate_boxes
from trapd.core.records import KEYS_PER_SWEEP, ObservationRef
from trapd.errors import TrapdError
from trapd.mqtt.samples import format_insect_ref
from trapd.reports.coco_dataset import (
    UNREVIEWED_CATEGORY,
    Capture,
    CocoWriter,
    ExportCounts,
    InsectLabel,
    StationInfo,
    create_dataset,
)
from trapd.station.db import reviews, sweeps
from trapd.station.db.database import Database
from trapd.station.db.taxonomy import load_taxonomy
from trapd.station.review.crops import CropProvider
from trapd.station.review.queries import ReviewQueries, SweepItem, SweepView, get_origin_key
from trapd.vision.insect_crops import measure_crop

CROPS_FILE = "crops.json"
# A box that the frame's edge truncates is exported only if more than this fraction of it is visible.
MIN_VISIBLE_FRACTION = 0.25


def export_coco(
    station: StationInfo,
    database: Database,
    review_queries: ReviewQueries,
    crop_provider: CropProvider,
    output_directory: Path,
    first_night: date | None = None,
) -> ExportCounts:
    """Export the reviews from `first_night` on. `output_directory` appears only once it is complete."""
    with (
        database.read_snapshot() as connection,
        create_dataset(output_directory, load_taxonomy(connection), CROPS_FILE) as writer,
    ):
        exporter = _NightExporter(station, connection, review_queries, crop_provider, writer)
        for night in reviews.list_reviewed_nights(connection):
            if first_night is None or night >= first_night.isoformat():
                exporter.export_night(night)
        if not writer.counts.image_count and not writer.counts.crop_count:
            raise TrapdError(
                "No reviewed insect in the selected nights has an image. "
                "Review some insects in the station's web UI."
            )
    return writer.counts


class _NightExporter:
    def __init__(
        self,
        station: StationInfo,
        connection: Connection,
        queries: ReviewQueries,
        crop_provider: CropProvider,
        writer: CocoWriter,
    ) -> None:
        self._station = station
        self._connection = connection
        self._queries = queries
        self._crop_provider = crop_provider
        self._writer = writer
        # This leaves out a false positive that may be a second box of a real insect.
        self._example_keys = {example.key for example in reviews.list_examples(connection)}

    def export_night(self, night: str) -> None:
        night_view = self._queries.read_night_view(self._connection, night)
        annotated_keys = set(reviews.load_night_annotations(self._connection, night))
        annotated_sweep_numbers = {key // KEYS_PER_SWEEP for key in annotated_keys}
        for sweep in sweeps.list_night_sweeps(self._connection, night):
            if sweep.number in annotated_sweep_numbers:
                sweep_view = self._queries.read_sweep_view(self._connection, sweep, night_view)
                self._export_sweep(sweep_view, annotated_keys)

    def _export_sweep(self, sweep: SweepView, annotated_keys: set[int]) -> None:
        """Export the crop and frame of each annotated observation.

        An annotation is on an insect's first observation, so one that stays for weeks adds one frame.
        """
        started_s = sweeps.load_sweep(self._connection, sweep.number).run.started_s
        capture = Capture(self._station, sweep.night, started_s)
        frame_indices = set()
        for item in sweep.items:
            if item.review.key in annotated_keys and item.review.state in ("reviewed", "rejected"):
                frame_indices.add(item.observation.frame_index)
                self._export_crop(capture, sweep, item)
        if sweep.frames:
            self._export_frames(capture, sweep, frame_indices)

    def _export_crop(self, capture: Capture, sweep: SweepView, item: SweepItem) -> None:
        if item.review.state == "rejected" and item.review.key not in self._example_keys:
            return
        if crop := reviews.load_crop(self._connection, item.review.key):
            layout = measure_crop(np.array(item.observation.box_px), sweep.geometry.px_per_mm)
            self._writer.add_crop(capture, self._describe_insect(sweep, item), crop, layout.box_mm)

    def _export_frames(self, capture: Capture, sweep: SweepView, frame_indices: set[int]) -> None:
        geometry = sweep.geometry
        size_wh = (geometry.width_px, geometry.height_px)
        origins_mm = [geometry.get_frame_bounds((frame.x_mm, frame.z_mm))[:2] for frame in sweep.frames]
        origins_px = np.array(origins_mm) * geometry.px_per_mm
        frame_box_px = np.array([0.0, 0.0, *size_wh])

        # Frames overlap, so a frame also shows insects whose box is in another frame's coordinates.
        items = [item for item in sweep.items if item.review.state != "rejected"]
        local_boxes_px = np.array([item.observation.box_px for item in items]).reshape(-1, 4)
        item_origins_px = origins_px[[item.observation.frame_index for item in items]]
        plate_boxes_px = translate_boxes(local_boxes_px, item_origins_px)
        min_areas_px = MIN_VISIBLE_FRACTION * get_box_areas(plate_boxes_px)

        for frame_index in sorted(frame_indices):
            path = self._crop_provider.resolve_image_path(sweep.frames[frame_index].image_path)
            if not path:
                continue
            frame_id = f"{sweep.id} frame {frame_index}"
            self._writer.add_frame(capture, frame_id, path, size_wh, geometry.px_per_mm)
            boxes_px = intersect_boxes(
                translate_boxes(plate_boxes_px, -origins_px[frame_index]), frame_box_px
            )
            for row in np.flatnonzero(get_box_areas(boxes_px) > min_areas_px).tolist():
                self._writer.add_box(
                    capture, self._describe_insect(sweep, items[row]), boxes_px[row].tolist()
                )

    def _describe_insect(self, sweep: SweepView, item: SweepItem) -> InsectLabel:
        review = item.review
        sweep_number, index = divmod(get_origin_key(sweep.night_view, review.key), KEYS_PER_SWEEP)
        origin_sweep = sweeps.find_sweep_by_number(self._connection, sweep_number)
        assert origin_sweep
        labels_by_state = {"reviewed": review.label, "rejected": None}
        return InsectLabel(
            ref=format_insect_ref(ObservationRef(origin_sweep.id, index)),
            label=labels_by_state.get(review.state, UNREVIEWED_CATEGORY),
            model_label=None if item.observation.is_manual else review.model_label,
        )
