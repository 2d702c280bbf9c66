"""The page of the crops, from all stations, whose reviews would improve the next refit most."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any

from flask import Blueprint, render_template
from flask.typing import ResponseReturnValue

from trapd.office.fleet.pool_update import load_suggestions
from trapd.office.review.backend import submit_fleet_annotations
from trapd.office.views.context import get_dashboard_context, get_database
from trapd.office.views.review import create_station_backend
from trapd.web.backend import AnnotationResult, InsectKey
from trapd.web.context import get_user
from trapd.web.review_views import PAGE_SIZE, handle_annotation_request

blueprint = Blueprint("suggestions", __name__, url_prefix="/models/review", template_folder="../templates")


@blueprint.get("")
def show_suggestions() -> str:
    get_backend = cache(create_station_backend)
    with get_database().snapshot():
        suggestions = (
            suggestion
            for station_id, ref in load_suggestions(get_dashboard_context().config.office.state_dir)
            if (suggestion := get_backend(station_id).find_reviewable_insect(ref))
        )
        page = list(islice(suggestions, PAGE_SIZE))
    return render_template(
        "suggestions.html",
        # Whether a night counts an insect does not matter here.
        insects=[replace(insect, is_counted=True) for insect, _ in page],
        labels=list(dict.fromkeys(label for _, labels in page for label in labels)),
        can_annotate=get_user().can_review,
    )


@blueprint.post("/corrections")
def submit_annotations() -> ResponseReturnValue:
    def submit(
        labels: Mapping[InsectKey, str | None], expected: Mapping[InsectKey, str | None]
    ) -> AnnotationResult:
        return submit_fleet_annotations(get_database(), create_station_backend, labels, expected)

    return handle_annotation_request(submit)


@blueprint.app_url_defaults
def _insert_crop_station(endpoint: str, values: dict[str, Any]) -> None:
    if endpoint == "review.send_crop" and isinstance(key := values.get("key"), InsectKey):
        values.setdefault("station_id", key.station_id)
