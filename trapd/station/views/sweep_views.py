"""The page of one sweep, on which a technician marks missed insects."""

from typing import NamedTuple

from flask import Blueprint, abort, render_template, request
from flask.typing import ResponseReturnValue
from pydantic import BaseModel, FiniteFloat

from trapd.core.night_view import ReviewState
from trapd.core.records import KEYS_PER_SWEEP
from trapd.station.review.markers import compute_marker_circles
from trapd.station.review.queries import SweepView
from trapd.station.review.service import DuplicateObservationError
from trapd.station.views.context import get_station_context
from trapd.station.views.review_backend import build_reference_link, list_labels
from trapd.web.backend import format_key_prefix
from trapd.web.context import get_translator

blueprint = Blueprint("sweep", __name__, template_folder="../templates")


class _Marker(NamedTuple):
    """An insect on the plate view. It is sent as a JSON array, since a sweep may have thousands."""

    observation_index: int
    x_mm: float
    y_mm: float
    radius_mm: float
    label: str
    model_label: str | None
    state: ReviewState
    is_in_night: bool


class _MissedInsectRequest(BaseModel):
    frame_index: int
    position_mm: tuple[FiniteFloat, FiniteFloat]
    label: str


@blueprint.get("/sweeps/<sweep_id>")
def show_sweep(sweep_id: str) -> str:
    context = get_station_context()
    view = context.review_queries.load_sweep_view(sweep_id)
    if view is None:
        abort(404)
    sweep = next(sweep for sweep in view.night_view.accumulator.sweeps if sweep.id == sweep_id)
    frames = [
        {
            "boundsMm": view.geometry.get_frame_bounds((frame.x_mm, frame.z_mm)).round(3).tolist(),
            "hasImage": context.crop_provider.resolve_image_path(frame.image_path) is not None,
        }
        for frame in view.frames
    ]
    key_prefix = format_key_prefix(context.station_id, sweep_id)
    return render_template(
        "sweep.html",
        night=view.night,
        sweep=sweep,
        reference_sweep=build_reference_link(view.night_view),
        plate={"frames": frames, "markers": _build_markers(view), "keyPrefix": key_prefix},
        labels=list_labels(view.night_view, context.review_queries),
    )


@blueprint.post("/sweeps/<sweep_id>/missed")
def add_missed_insect(sweep_id: str) -> ResponseReturnValue:
    context = get_station_context()
    insect = _MissedInsectRequest.model_validate_json(request.get_data())
    try:
        key = context.review_service.add_missed_insect(
            sweep_id, insect.frame_index, insect.position_mm, insect.label
        )
    except DuplicateObservationError as error:
        return {"error": error.translate(get_translator()), "marker": _load_marker(sweep_id, error.key)}, 409
    return {"marker": _load_marker(sweep_id, key)}


def _load_marker(sweep_id: str, key: int) -> _Marker | None:
    """Return the marker of the observation `key`, or None if that has just been withdrawn."""
    view = get_station_context().review_queries.load_sweep_view(sweep_id)
    markers = _build_markers(view) if view else []
    return next((marker for marker in markers if marker.observation_index == key % KEYS_PER_SWEEP), None)


def _build_markers(view: SweepView) -> list[_Marker]:
    """Return a marker for each item, in the frames' aligned coordinates."""
    circles = compute_marker_circles(view.geometry, [item.observation for item in view.items]).round(2)
    return [
        _Marker(
            review.key % KEYS_PER_SWEEP,
            x_mm,
            y_mm,
            radius_mm,
            review.label,
            review.model_label,
            review.state,
            review.is_in_night,
        )
        for (x_mm, y_mm, radius_mm), (_, review) in zip(circles.tolist(), view.items, strict=True)
    ]
