"""A station's diagnostics page, which fetches its `doctor` output or its recent log over the broker."""

from threading import BoundedSemaphore

from flask import Blueprint, abort, render_template, request
from flask.typing import ResponseReturnValue

from trapd.errors import TrapdError
from trapd.mqtt.commands import MAX_LOG_LINES
from trapd.office.command_client import NoReplyError, get_reply_lines, is_unsupported, send_command
from trapd.office.notifications.formatting import sanitize_text
from trapd.office.views.context import STATION_URL_PREFIX, get_dashboard_context, get_station_id
from trapd.web.context import get_translator

blueprint = Blueprint("diagnostics", __name__, url_prefix=STATION_URL_PREFIX)
REPLY_TIMEOUT_S = 30.0
_COMMANDS: dict[str, dict[str, object]] = {
    "doctor": {"command": "doctor"},
    "log": {"command": "log", "lines": MAX_LOG_LINES},
}
# A request holds one of the server's threads while it waits for the station.
_request_slots = BoundedSemaphore(3)


@blueprint.get("/diagnostics")
def show_diagnostics() -> str:
    return render_template("diagnostics.html")


@blueprint.post("/diagnostics")
def fetch_diagnostics() -> ResponseReturnValue:
    _ = get_translator()
    command = _COMMANDS.get(request.form.get("command", "")) or abort(400)
    if not _request_slots.acquire(blocking=False):
        return _render_error(_("Too many tries. Wait a minute."), 429)
    try:
        reply = send_command(get_dashboard_context().config.mqtt, get_station_id(), command, REPLY_TIMEOUT_S)
    except NoReplyError:
        return _render_error(_("The station did not reply. It may be offline, or asleep."), 504)
    except TrapdError as error:
        return _render_error(_("That failed: {reason}", reason=error), 502)
    finally:
        _request_slots.release()
    if is_unsupported(reply):
        return _render_error(_("The station's trapd is too old for this. Upgrade it."), 502)
    if reply.outcome != "done":
        return _render_error(_("That failed: {reason}", reason=sanitize_text(reply.text)), 502)
    return render_template(
        "diagnostics.html", command=command["command"], lines=get_reply_lines(reply), fetched=reply.time
    )


def _render_error(message: str, status: int) -> tuple[str, int]:
    return render_template("diagnostics.html", error=message), status
