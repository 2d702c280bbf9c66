"""The pages of tonight and of earlier nights."""

from typing import Any

from flask import Blueprint, abort, render_template

from trapd.mqtt.messages import NightMessage
from trapd.reports.night_report import list_subjects
from trapd.station.views.context import get_station_context

blueprint = Blueprint("night", __name__, template_folder="../templates")
MAX_LISTED_SWEEPS = 50


@blueprint.get("/")
def show_tonight() -> str:
    context = get_station_context()
    queries = context.result_queries
    now_s = context.get_time_s()
    nights = queries.list_night_names()
    return render_template(
        "tonight.html",
        **(_load_night_details(nights[-1]) if nights else {}),
        is_tonight=not nights or nights[-1] >= context.schedule.get_night(now_s).isoformat(),
        alerts=queries.list_active_alerts(now_s),
        is_disk_failing=context.writer.is_disk_failing,
        health=context.health_monitor.latest_message,
        progress=context.get_progress(),
        model_id=context.get_model().id,
        pending_message_count=queries.count_pending_messages(),
        is_directory=context.is_directory,
        is_broker_connected=context.is_broker_connected(),
    )


@blueprint.get("/nights/<night>")
def show_night(night: str) -> str:
    nights = get_station_context().result_queries.list_night_names()
    if night not in nights:
        abort(404)
    index = nights.index(night)
    return render_template(
        "night.html",
        **_load_night_details(night),
        previous_night=nights[index - 1] if index > 0 else None,
        next_night=nights[index + 1] if index + 1 < len(nights) else None,
    )


def _load_night_details(night: str) -> dict[str, Any]:
    """Return the variables of night_details.html. An undated night has no message."""
    queries = get_station_context().result_queries
    stored_night = queries.get_night(night)
    message = stored_night.message if stored_night else None
    return {
        "night": night,
        "message": message,
        "subjects": list_subjects([message]) if message else [],
        "sweeps": queries.list_recent_sweeps(night, MAX_LISTED_SWEEPS),
        "is_audit_stale": message is not None and _is_audit_stale(night, message),
    }


def _is_audit_stale(night: str, message: NightMessage) -> bool:
    context = get_station_context()
    # Loading the tracks is slow, and the tonight page reloads every few seconds.
    if message.calibration_source == "night" or not context.result_queries.has_audit(night):
        return False
    audit = context.review_queries.load_night_view(night).audit
    return audit is not None and audit.is_stale
