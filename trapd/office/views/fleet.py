"""The fleet page: the deployments, and each station's model and settings."""

from collections import Counter
from contextlib import suppress

from flask import Blueprint, render_template, request

from trapd.errors import TrapdError
from trapd.office.fleet import status_text
from trapd.office.fleet.keys import load_public_key
from trapd.office.fleet.status import StationSummary, group_by_deployment, load_summaries
from trapd.office.views.arguments import select_page
from trapd.office.views.context import get_dashboard_context, get_database

blueprint = Blueprint("fleet", __name__, template_folder="../templates")
MAX_LISTED_MODEL_COUNT = 8
MAX_LISTED_DEPLOYMENT_COUNT = 6
_PHASE_RANKS = {phase: rank for rank, phase in enumerate(status_text.PHASE_NAMES)}


@blueprint.get("/fleet")
def show_fleet() -> str:
    context = get_dashboard_context()
    section = context.config.office
    public_key = None
    # `trapd doctor` explains an unusable key.
    with suppress(TrapdError):
        public_key = load_public_key(section.state_dir)
    database = get_database()
    with database.snapshot():
        summaries = load_summaries(database, section, public_key, context.get_time_s())
    if not summaries:
        return render_template("no_stations.html")
    deployments = sorted(group_by_deployment(summaries), key=lambda item: not item.deployment.is_unreleased)
    selected = [summary for summary in summaries if _matches_arguments(summary)]
    selected.sort(key=_get_sort_key)
    return render_template(
        "fleet.html",
        text=status_text,
        public_key=public_key,
        deployments=deployments[:MAX_LISTED_DEPLOYMENT_COUNT],
        station_count=len(summaries),
        model_counts=Counter(summary.model_id for summary in summaries).most_common(MAX_LISTED_MODEL_COUNT),
        phase_counts=Counter(summary.phase for summary in summaries),
        page=select_page(selected),
    )


def _matches_arguments(summary: StationSummary) -> bool:
    search = request.args.get("search", "").strip().casefold()
    names = (summary.station_id, summary.profile.display_name, summary.model_id or "")
    is_found = any(search in name.casefold() for name in names)
    return is_found and request.args.get("state", "") in ("", summary.phase)


def _get_sort_key(summary: StationSummary) -> tuple[bool, bool, int]:
    """Stations with a problem come first, and then the canaries of an unreleased deployment."""
    is_testing = summary.station.is_canary and summary.deployment and summary.deployment.is_unreleased
    return not summary.has_problem, not is_testing, _PHASE_RANKS[summary.phase]
