"""Draws one sweep of a night, with a ring around each of the night's insects."""

from sqlite3 import Connection

import numpy as np

from trapd.core.night_counts import REJECTED
from trapd.core.night_view import NightView
from trapd.core.sweep_plan import SweepPlan
from trapd.mqtt.samples import PlateInfo
from trapd.station.db import sweeps
from trapd.station.review.crops import CropProvider
from trapd.vision.drawing import Mosaic
from trapd.vision.sample_images import PLATE_SIDE_PX, MarkedPlate, draw_rings


def draw_marked_plate(connection: Connection, view: NightView, crops: CropProvider) -> MarkedPlate | None:
    """Return the sweep that shows the most of the counted insects, or None if it has no stored frame."""
    sweep_number = _select_sweep_number(view)
    sweep = sweeps.load_sweep(connection, sweep_number)
    frames = sweeps.list_frames(connection, sweep.id)
    if not any(crops.resolve_image_path(frame.image_path) for frame in frames):
        return None
    geometry = sweep.geometry
    stops = tuple((frame.x_mm, frame.z_mm) for frame in frames)
    corners_mm = geometry.to_plate(np.reshape([geometry.get_frame_bounds(stop) for stop in stops], (-1, 2)))
    plate_mm = np.concatenate([corners_mm.min(axis=0), corners_mm.max(axis=0)])
    mosaic = Mosaic(SweepPlan(geometry, plate_mm, stops), PLATE_SIDE_PX)
    for stop_mm, frame in zip(stops, frames, strict=True):
        image = crops.load_image(frame.image_path)
        if image is not None:
            mosaic.add_frame(stop_mm, image)

    tracks = view.tracks
    is_marked = tracks.is_reviewable & (tracks.annotations != REJECTED)
    boxes_mm = []
    label_indices = []
    rows = view.accumulator.rows_by_sweep[sweep_number].tolist()
    for observation, row in zip(sweep.observations, rows, strict=True):
        if row >= 0 and is_marked[row]:
            stop_mm = stops[observation.frame_index]
            boxes_mm.append(geometry.to_aligned_boxes(np.array(observation.box_px), stop_mm))
            label_indices.append(int(tracks.label_indices[row]))
    draw_rings(mosaic.image, mosaic.to_pixel_boxes(np.reshape(boxes_mm, (-1, 4))), label_indices)
    info = PlateInfo(started_s=sweep.run.started_s, labels=tracks.labels)
    return MarkedPlate(mosaic.image, mosaic.px_per_mm, info)


def _select_sweep_number(view: NightView) -> int:
    """Prefer the most counted insects, then the most stops, then the latest sweep."""
    accumulator = view.accumulator
    is_counted = view.tracks.is_counted
    rows_and_sweeps = zip(accumulator.rows_by_sweep.items(), accumulator.sweeps, strict=True)
    _, _, _, sweep_number = max(
        (int(is_counted[rows[rows >= 0]].sum()), sweep.stops_observed, sweep.run.started_s, number)
        for (number, rows), sweep in rows_and_sweeps
    )
    return sweep_number
