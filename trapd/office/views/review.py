"""Mounts the shared review and audit pages for each station, and serves its samples and review history."""

from collections import defaultdict
from itertools import chain, zip_longest

from flask import Blueprint, Flask, Response, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from trapd.office.review.backend import OfficeReviewBackend
from trapd.office.review.status import NightReviewStatus, load_review_status
from trapd.office.views.context import STATION_URL_PREFIX, get_dashboard_context, get_database, get_station_id
from trapd.vision.drawing import COLORS
from trapd.web import review_views
from trapd.web.backend import Insect
from trapd.web.context import get_night_url, get_site, get_user

blueprint = Blueprint("samples", __name__, url_prefix=STATION_URL_PREFIX, template_folder="../templates")
PREVIEW_CROP_COUNT = 12


def create_review_backend() -> OfficeReviewBackend:
    """Return the backend of the station in the request's URL."""
    return create_station_backend(get_station_id())


def create_station_backend(station_id: str) -> OfficeReviewBackend:
    return OfficeReviewBackend(
        get_database(),
        station_id,
        get_site().season,
        get_user().name,
        get_dashboard_context().get_time_s,
    )


def register_review_views(app: Flask) -> None:
    app.register_blueprint(review_views.blueprint, url_prefix=STATION_URL_PREFIX)
    app.register_blueprint(blueprint)


@blueprint.get("/nights/<night>/plate.jpg")
def send_plate(night: str) -> Response:
    return review_views.create_jpeg_response(get_database().samples.get_plate_jpeg(get_station_id(), night))


@blueprint.get("/nights/<night>/history")
def show_history(night: str) -> str:
    _require_night(night)
    return render_template("review_history.html", night=night, station_id=get_station_id())


@blueprint.post("/nights/<night>/sample")
def request_sample(night: str) -> ResponseReturnValue:
    """Request the night's sample, or more crops if the office has it."""
    _require_night(night)
    database = get_database()
    station_id = get_station_id()
    with database.transaction():
        sample = database.samples.get_sample(station_id, night)
        label = request.form.get("label", "")
        if sample and label not in ("", *sample.summary.labels):
            abort(400)
        crop_count = review_views.PAGE_SIZE if sample else 0
        database.samples.add_request(station_id, night, crop_count, label if sample else "")
    page = request.form.get("page")
    if page == "review":
        return redirect(url_for("review.show_review", night=night, label=label), 303)
    return redirect(
        url_for("review.show_audit", night=night) if page == "audit" else get_night_url(night), 303
    )


@blueprint.app_template_global()
def get_review_status(night: str) -> NightReviewStatus:
    return load_review_status(get_database(), get_station_id(), night)


@blueprint.app_template_global()
def get_review_support() -> str:
    return create_review_backend().get_review_support()


@blueprint.app_template_global()
def list_preview_insects(night: str) -> list[Insect]:
    """Return some insects of each label in turn, the most certain first."""
    insects_by_label = defaultdict(list)
    for insect in reversed(create_review_backend().list_insects(night)):
        if insect.is_counted and insect.state != "rejected":
            insects_by_label[insect.label].append(insect)
    interleaved = chain.from_iterable(zip_longest(*insects_by_label.values()))
    return sorted([*filter(None, interleaved)][:PREVIEW_CROP_COUNT], key=lambda insect: insect.label)


@blueprint.app_template_global()
def get_ring_color_index(label_index: int) -> int:
    return label_index % len(COLORS)


def _require_night(night: str) -> None:
    if create_review_backend().load_night_message(night) is None:
        abort(404)
