"""The Models page: measured accuracy, the office's candidates, and the button that refits one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta
from functools import partial
from typing import NamedTuple, cast

from flask import Blueprint, current_app, redirect, render_template, url_for
from flask.blueprints import BlueprintSetupState
from flask.typing import ResponseReturnValue

from trapd.core.model_evaluation import AuditTotals
from trapd.i18n import LazyMessage
from trapd.office.fleet import evaluation_text
from trapd.office.fleet.accuracy import ModelAccuracy, load_model_accuracies
from trapd.office.fleet.learning import FleetLearner, count_stations_by_model, load_label_groups
from trapd.office.fleet.model_store import ModelStore
from trapd.office.views.charts import select_tick_indices
from trapd.office.views.context import DashboardContext, get_dashboard_context, get_database
from trapd.web.jobs import JobRunner

blueprint = Blueprint("models", __name__, url_prefix="/models", template_folder="../templates")
# As many as have distinct colors.
MAX_CHART_MODELS = 8
MAX_CHART_WEEKS = 52
MAX_LISTED_CANDIDATES = 10
_JOBS_EXTENSION = "trapd_refit_jobs"


class ChartPoint(NamedTuple):
    # A percentage of the chart's width.
    x: float
    monday: date
    totals: AuditTotals


class AccuracyChart(NamedTuple):
    # A list for each model.
    series: list[list[ChartPoint]]
    date_ticks: list[tuple[float, date]]


@blueprint.record_once
def _install_job_runner(state: BlueprintSetupState) -> None:
    state.app.extensions[_JOBS_EXTENSION] = JobRunner()


@blueprint.get("")
def show_models() -> str:
    office = get_dashboard_context().config.office
    jobs = _get_job_runner()
    # Before the records are read, so that a page that stops refreshing has the job's result.
    is_busy = jobs.is_running
    records = ModelStore(office.state_dir).list_records()
    first_nights = {
        record.id: datetime.fromtimestamp(record.created_s, office.zone).date()
        for record in records
        if record.origin == "refit"
    }
    database = get_database()
    with database.snapshot():
        accuracies = load_model_accuracies(database, load_label_groups(database), first_nights)
        reviews = database.pool.list_reviews()
        station_counts = count_stations_by_model(database)
    return render_template(
        "models.html",
        is_busy=is_busy,
        job_message=jobs.latest_message,
        records=records[:MAX_LISTED_CANDIDATES],
        accuracies=accuracies[:MAX_CHART_MODELS],
        chart=build_accuracy_chart(accuracies[:MAX_CHART_MODELS]) if accuracies else None,
        label_counts=Counter(review.label for review in reviews).most_common(),
        review_count=len(reviews),
        reviewed_station_count=len({review.station_id for review in reviews}),
        station_counts=station_counts,
        text=evaluation_text,
    )


@blueprint.post("/adapt")
def start_refit() -> ResponseReturnValue:
    jobs = _get_job_runner()
    jobs.start_job(_refit_model(get_dashboard_context(), jobs))
    return redirect(url_for(".show_models"), 303)


def build_accuracy_chart(accuracies: Sequence[ModelAccuracy]) -> AccuracyChart:
    """Lay out the latest weeks. Within a week, the models stand side by side, the earliest first."""
    audited_mondays = [monday for accuracy in accuracies for monday in accuracy.weeks]
    last = max(audited_mondays)
    week_count = min((last - min(audited_mondays)).days // 7 + 1, MAX_CHART_WEEKS)
    mondays = [last - timedelta(weeks=age) for age in reversed(range(week_count))]
    series: list[list[ChartPoint]] = [[] for _ in accuracies]
    for week_index, monday in enumerate(mondays):
        indices = [index for index, accuracy in enumerate(accuracies) if monday in accuracy.weeks]
        for position, index in enumerate(reversed(indices), start=1):
            x = round(100 * (week_index + position / (len(indices) + 1)) / week_count, 2)
            series[index].append(ChartPoint(x, monday, accuracies[index].weeks[monday]))
    ticks = [
        (round(100 * (index + 0.5) / week_count, 2), mondays[index]) for index in select_tick_indices(mondays)
    ]
    return AccuracyChart(series, ticks)


def _refit_model(context: DashboardContext, jobs: JobRunner) -> Iterator[LazyMessage]:
    def show_progress(done_count: int, total_count: int) -> None:
        jobs.latest_message = lambda _: _(
            "Preparing new crops: {done} of {total}…", done=done_count, total=total_count
        )

    learner = FleetLearner(context.config.office.state_dir, on_progress=show_progress)
    baseline = learner.select_baseline(None, context.get_time_s())
    record = learner.refit_model(baseline.bundle, context.get_time_s())
    yield partial(evaluation_text.describe_verdict, record)


def _get_job_runner() -> JobRunner:
    return cast(JobRunner, current_app.extensions[_JOBS_EXTENSION])
