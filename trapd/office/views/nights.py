"""A night's page, and its manual count."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import date

from flask import Blueprint, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from trapd.core.effective_counts import MAX_COUNT, ManualCount
from trapd.core.labels import OTHER_GROUP, list_member_labels
from trapd.core.peaks import MIGRANT_LABELS
from trapd.core.schedule import DAY
from trapd.i18n import LocalizedError
from trapd.i18n.display_names import get_label_name
from trapd.office.views.arguments import get_date_argument, require_date
from trapd.office.views.context import (
    STATION_URL_PREFIX,
    get_dashboard_context,
    get_database,
    get_station_id,
    get_today,
)
from trapd.utils.table_cells import parse_number
from trapd.web.context import get_night_url, get_translator, get_user

blueprint = Blueprint("nights", __name__, url_prefix=STATION_URL_PREFIX)
MAX_NOTE_LENGTH = 500


@blueprint.get("/nights")
def redirect_to_night() -> ResponseReturnValue:
    """Open the night that a date field names."""
    return redirect(get_night_url(get_date_argument("night") or get_today() - DAY))


@blueprint.get("/nights/<night>")
def show_night(night: str) -> str:
    return _render_night(_require_past_night(night))


@blueprint.post("/nights/<night>")
def change_manual_count(night: str) -> ResponseReturnValue:
    """Save or delete the manual count, unless it has changed since the form was shown."""
    _ = get_translator()
    day = _require_past_night(night)
    try:
        manual = None if "delete" in request.form else _parse_manual_count(_list_form_labels(day))
    except LocalizedError as error:
        return _render_night(day, error.translate(_)), 400
    database = get_database()
    with database.transaction():
        is_conflict = request.form.get("version", "") != _get_manual_version(day)
        if manual and not is_conflict:
            database.counts.save_manual_count(get_station_id(), day, manual)
        elif not is_conflict:
            database.counts.delete_manual_count(get_station_id(), day)
    if is_conflict:
        error_text = _(
            "This night's manual count has changed since you opened the page. Check it, and try again."
        )
        return _render_night(day, error_text), 409
    return redirect(url_for(".show_night", night=day), 303)


def _require_past_night(text: str) -> date:
    night = require_date(text)
    return night if night <= get_today() else abort(404)


def _render_night(night: date, form_error: str | None = None) -> str:
    database = get_database()
    station_id = get_station_id()
    effective = database.counts.get_night(station_id, night)
    return render_template(
        "station_night.html",
        station_id=station_id,
        night=night.isoformat(),
        previous_night=night - DAY,
        next_night=night + DAY if night < get_today() else None,
        effective=effective,
        subjects=[subject for subject in effective.counts if subject != OTHER_GROUP] if effective else [],
        message=database.get_night_message(station_id, night),
        alerts=database.list_open_night_alerts(station_id, night),
        form_labels=_list_form_labels(night),
        form_error=form_error,
        manual_version=_get_manual_version(night),
        max_note_length=MAX_NOTE_LENGTH,
    )


def _list_form_labels(night: date) -> list[str]:
    """Return the labels that the night has, or the county's pests if the station did not report it."""
    database = get_database()
    message = database.get_night_message(get_station_id(), night)
    effective = database.counts.get_night(get_station_id(), night)
    manual_labels = effective.manual.counts if effective and effective.manual else ()
    if message:
        return list(dict.fromkeys([*message.counts, *MIGRANT_LABELS, *manual_labels]))
    taxonomy = database.labels.load_taxonomy()
    extra_labels = [
        label
        for group in database.counts.list_extra_pest_groups(night, night)
        for label in list_member_labels(taxonomy, group)
    ]
    return list(dict.fromkeys([*MIGRANT_LABELS, *extra_labels, *manual_labels]))


def _get_manual_version(night: date) -> str:
    effective = get_database().counts.get_night(get_station_id(), night)
    manual = effective.manual if effective else None
    return f"{manual.entered_s}:{sum(manual.counts.values())}" if manual else ""


def _parse_manual_count(labels: Sequence[str]) -> ManualCount:
    parsed = {label: _parse_count(label, request.form.get(f"count:{label}", "")) for label in labels}
    counts = {label: count for label, count in parsed.items() if count is not None}
    if not counts:
        raise LocalizedError("Enter the count of at least one species.")
    note = request.form.get("note", "").strip()
    if len(note) > MAX_NOTE_LENGTH:
        raise LocalizedError("The note has more than {limit} characters.", limit=MAX_NOTE_LENGTH)
    return ManualCount(counts, get_user().name, get_dashboard_context().get_time_s(), note)


def _parse_count(label: str, text: str) -> int | None:
    """Return the whole number in `text`, or None if it is blank."""
    with suppress(ValueError):
        number = parse_number(unicodedata.normalize("NFKC", text).strip() or None)
        if number is None:
            return None
        if 0 <= number <= MAX_COUNT and number == int(number):
            return int(number)
    raise LocalizedError(
        "{name}: {text} is not a whole number from 0 to {limit}.",
        name=lambda _: get_label_name(label, _),
        text=text[:40],
        limit=f"{MAX_COUNT:,}",
    )
