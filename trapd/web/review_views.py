"""The review and audit pages, their images, and the request that submits annotations."""

from collections.abc import Callable
from typing import Annotated

from flask import Blueprint, Response, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from pydantic import BaseModel, PlainValidator

from trapd.core.audit import MAX_UNDECIDED_FRACTION
from trapd.vision.image_io import ImageDecodeError, create_thumbnail
from trapd.web.backend import AnnotationResult, InsectKey, ReviewBackend, ReviewFilter
from trapd.web.context import get_home_url, get_site, get_translator, get_user

blueprint = Blueprint("review", __name__)
PAGE_SIZE = 60
THUMBNAIL_WIDTH_PX = 190
# A larger integer in a URL could overflow SQLite's.
_MAX_FRAME_INDEX = 2**53
_LabelsByKey = dict[Annotated[InsectKey, PlainValidator(InsectKey.from_string)], str | None]


class _CorrectionRequest(BaseModel):
    annotations: _LabelsByKey
    expected: _LabelsByKey = {}


@blueprint.get("/review")
def redirect_to_latest_review() -> ResponseReturnValue:
    return _redirect_to_latest_night(".show_review")


@blueprint.get("/audit")
def redirect_to_latest_audit() -> ResponseReturnValue:
    return _redirect_to_latest_night(".show_audit")


@blueprint.get("/nights/<night>/review")
def show_review(night: str) -> str:
    review_filter = ReviewFilter(
        label=request.args.get("label", ""),
        is_reviewed=bool(request.args.get("done")),
        offset=max(request.args.get("start", 0, int), 0),
        limit=PAGE_SIZE,
    )
    page = _get_backend().load_review_page(night, review_filter)
    if page is None:
        abort(404)
    return render_template(
        "review.html", night=night, review_filter=review_filter, page=page, can_annotate=_can_annotate()
    )


@blueprint.get("/nights/<night>/audit")
def show_audit(night: str) -> str:
    page = _get_backend().load_audit_page(night)
    if page is None:
        abort(404)
    return render_template(
        "audit.html",
        night=night,
        page=page,
        can_annotate=_can_annotate(),
        max_uncertain_fraction=MAX_UNDECIDED_FRACTION,
    )


@blueprint.post("/nights/<night>/audit")
def start_audit(night: str) -> ResponseReturnValue:
    _get_backend().start_audit(night)
    return redirect(url_for(".show_audit", night=night), 303)


@blueprint.post("/corrections")
def submit_annotations() -> ResponseReturnValue:
    return handle_annotation_request(_get_backend().submit_annotations)


def handle_annotation_request(
    submit: Callable[[_LabelsByKey, _LabelsByKey], AnnotationResult],
) -> ResponseReturnValue:
    """Pass the request's annotations, and those that its sender expected, to `submit`."""
    correction = _CorrectionRequest.model_validate_json(request.get_data())
    result = submit(correction.annotations, correction.expected)
    body = {"removed": [str(key) for key in result.removed_keys]}
    if result.conflict is None:
        return body
    current = {str(key): label for key, label in result.current_labels.items()}
    return {**body, "current": current, "error": result.conflict.translate(get_translator())}, 409


@blueprint.get("/crops/<key>.jpg")
def send_crop(key: str) -> Response:
    try:
        insect_key = InsectKey.from_string(key)
    except ValueError:
        abort(404)
    return create_jpeg_response(_get_backend().load_crop_jpeg(insect_key))


@blueprint.get(f"/sweeps/<sweep_id>/<int(max={_MAX_FRAME_INDEX}):frame_index>.jpg")
def send_frame(sweep_id: str, frame_index: int) -> Response:
    jpeg = _get_backend().load_frame_jpeg(sweep_id, frame_index)
    if jpeg is not None and "small" in request.args:
        try:
            jpeg = create_thumbnail(jpeg, THUMBNAIL_WIDTH_PX)
        except ImageDecodeError:
            abort(404)
    return create_jpeg_response(jpeg)


def _redirect_to_latest_night(endpoint: str) -> ResponseReturnValue:
    night = _get_backend().find_latest_observed_night()
    return redirect(url_for(endpoint, night=night) if night else get_home_url())


def _can_annotate() -> bool:
    return get_user().can_review and _get_backend().accepts_annotations()


def _get_backend() -> ReviewBackend:
    return get_site().backend


def create_jpeg_response(jpeg: bytes | None) -> Response:
    if jpeg is None:
        abort(404)
    return Response(jpeg, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})
