"""The model page: labels, adaptation, rollback and recount."""

from collections.abc import Iterator
from datetime import date
from functools import partial

from flask import Blueprint, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from trapd.adaptation.pipeline import MIN_NEW_LABEL_SAMPLES
from trapd.bundles.registry import ModelRegistry
from trapd.core.schedule import Schedule
from trapd.errors import TrapdError
from trapd.i18n import LazyMessage, LocalizedError
from trapd.station.model_adaptation import ModelAdapter, describe_adaptation
from trapd.station.results.queries import ResultQueries
from trapd.station.review.labels import MAX_LABEL_LENGTH, LabelDetails
from trapd.station.views.context import get_station_context

blueprint = Blueprint("model", __name__, template_folder="../templates")


@blueprint.get("/model")
def show_model() -> str:
    context = get_station_context()
    # Read before the job's message, so that the page never stops refreshing before the final message.
    is_busy = context.job_runner.is_running
    model = context.get_model()
    return render_template(
        "model.html",
        model=model,
        can_roll_back=len(context.model_registry.list_directories()) > 1,
        labels=context.review_queries.get_labels(),
        site_labels=context.review_queries.get_site_labels(),
        annotation_counts=context.review_queries.count_annotations(),
        min_new_label_samples=MIN_NEW_LABEL_SAMPLES,
        max_label_length=MAX_LABEL_LENGTH,
        season_start=_find_season_start(context.result_queries, context.schedule),
        is_busy=is_busy,
        job_message=context.job_runner.latest_message,
        is_reload_pending=model.id != _find_active_model_id(context.model_registry),
    )


@blueprint.post("/model/labels")
def add_label() -> ResponseReturnValue:
    form = request.form
    get_station_context().label_service.add_label(
        form.get("name", ""), form.get("group", ""), LabelDetails.from_form(form)
    )
    return redirect(url_for(".show_model"), 303)


@blueprint.get("/model/label")
def show_label() -> str:
    queries = get_station_context().review_queries
    name = request.args.get("name", "")
    if name not in queries.get_site_labels():
        abort(404)
    return render_template(
        "label.html",
        name=name,
        labels=queries.get_labels(),
        annotation_count=queries.count_annotations().get(name, 0),
        max_label_length=MAX_LABEL_LENGTH,
    )


@blueprint.post("/model/labels/edit")
def edit_label() -> ResponseReturnValue:
    form = request.form
    get_station_context().label_service.edit_label(
        form.get("name", ""), form.get("new_name", ""), form.get("group", ""), LabelDetails.from_form(form)
    )
    return redirect(url_for(".show_model"), 303)


@blueprint.post("/model/labels/remove")
def remove_label() -> ResponseReturnValue:
    form = request.form
    get_station_context().label_service.remove_label(form.get("name", ""), form.get("replacement"))
    return redirect(url_for(".show_model"), 303)


@blueprint.post("/model/adapt")
def start_adaptation() -> ResponseReturnValue:
    return _start_job(_adapt_model(get_station_context().model_adapter))


@blueprint.post("/model/rollback")
def start_rollback() -> ResponseReturnValue:
    return _start_job(_roll_back_model(get_station_context().model_registry))


@blueprint.post("/model/recount")
def start_recount() -> ResponseReturnValue:
    first_night = request.form.get("first_night", type=date.fromisoformat)
    if first_night is None:
        raise LocalizedError("Give the first night to recount.")
    context = get_station_context()
    return _start_job(
        context.recounter.recount_nights(first_night, context.writer.write_review, context.get_time_s)
    )


def _start_job(job: Iterator[LazyMessage]) -> ResponseReturnValue:
    get_station_context().job_runner.start_job(job)
    return redirect(url_for(".show_model"), 303)


def _adapt_model(model_adapter: ModelAdapter) -> Iterator[LazyMessage]:
    yield partial(describe_adaptation, model_adapter.adapt_model())


def _roll_back_model(registry: ModelRegistry) -> Iterator[LazyMessage]:
    bundle = registry.roll_back()
    yield lambda _: _("{model} counts from the next sweep on.", model=bundle.id)


def _find_active_model_id(registry: ModelRegistry) -> str | None:
    try:
        return registry.open_active_bundle().id
    except TrapdError:
        return None


def _find_season_start(queries: ResultQueries, schedule: Schedule) -> date | None:
    """Return the first night of the latest season."""
    nights = [date.fromisoformat(night) for night in queries.get_night_statuses()]
    get_year = schedule.season.get_start_year
    return next((night for night in nights if get_year(night) == get_year(nights[-1])), None)
