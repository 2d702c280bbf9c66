"""The weekly bulletin's page, with its text to paste, and its workbook."""

import io
from datetime import date

from flask import Blueprint, render_template, send_file
from werkzeug import Response

from trapd.core.schedule import DAY
from trapd.office.bulletin import WEEK, load_bulletin
from trapd.office.views.arguments import get_date_argument, get_last_finished_night
from trapd.office.views.context import get_dashboard_context, get_database, get_today
from trapd.reports.bulletin import render_bulletin_text
from trapd.reports.bulletin_workbook import render_bulletin_workbook
from trapd.reports.night_report import NoNightsError
from trapd.web.context import get_translator

blueprint = Blueprint("bulletin", __name__)


@blueprint.get("/bulletin")
def show_bulletin() -> str:
    last_night = _get_last_night()
    try:
        bulletin = load_bulletin(get_database(), get_dashboard_context().config, last_night)
    except NoNightsError:
        bulletin = None
    return render_template(
        "bulletin.html",
        first_night=last_night - WEEK + DAY,
        last_night=last_night,
        previous_night=last_night - WEEK,
        next_night=last_night + WEEK if last_night + WEEK < get_today() else None,
        text=render_bulletin_text(bulletin, get_translator()) if bulletin else None,
    )


@blueprint.get("/bulletin.xlsx")
def send_bulletin() -> Response:
    last_night = _get_last_night()
    bulletin = load_bulletin(get_database(), get_dashboard_context().config, last_night)
    content = render_bulletin_workbook(bulletin, get_translator())
    return send_file(io.BytesIO(content), as_attachment=True, download_name=f"bulletin-{last_night}.xlsx")


def _get_last_night() -> date:
    yesterday = get_today() - DAY
    return min(get_date_argument("to") or get_last_finished_night() or yesterday, yesterday)
