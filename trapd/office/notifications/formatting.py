"""Formats alerts and the morning report as a title and a body that fit a service's size limit."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from typing import NamedTuple
from zoneinfo import ZoneInfo

from trapd.core.alerts import SEVERITY_RANKS, Severity
from trapd.core.labels import list_extra_pest_groups
from trapd.i18n import Translator
from trapd.i18n.display_names import get_label_name, get_term_name
from trapd.mqtt.messages import AlertMessage
from trapd.office.db import StationNight
from trapd.reports.alert_text import explain_alert_fault, format_alert

MAX_LINE_LENGTH = 300
MIN_LINE_LENGTH = 60
# Chat services interpret @ as a mention and <...> as a named link, even in plain text.
_MARKUP_LOOKALIKES = str.maketrans("@<>", "\uff20\u2039\u203a")
# Returns whether a text is within the service's size limit.
SizeCheck = Callable[[str], bool]


class Notification(NamedTuple):
    title: str
    body: str
    severity: Severity
    # The critical alerts and withdrawals that did not fit, and need another notification.
    overflow_alerts: Sequence[AlertMessage] = ()


class _TruncatedBody(NamedTuple):
    text: str
    line_count: int


def sanitize_text(text: str) -> str:
    """Return `text` as one line without markup, so that one station cannot forge the lines of another."""
    printable = "".join(character if character.isprintable() else " " for character in text[:MAX_LINE_LENGTH])
    return re.sub(" +", " ", printable).translate(_MARKUP_LOOKALIKES)


def format_night_count(count: int, night_status: str) -> str:
    return str(count) if night_status == "complete" else f"≥{count}"


def format_alerts(
    alerts: Sequence[AlertMessage],
    zone: ZoneInfo,
    fits_limit: SizeCheck,
    _: Translator,
    *,
    list_all: bool = False,
) -> Notification:
    """Format one alert in full, or several as a digest of one line each. `alerts` are oldest first.

    With `list_all`, every alert that does not fit is an overflow alert, whatever its severity.
    """
    raised_keys = {_get_alert_key(alert) for alert in alerts if alert.state == "raised"}
    ranked_alerts = _rank_alerts(alerts)
    lines = [
        _format_alert_line(alert, _get_alert_key(alert) in raised_keys, zone, _) for alert in ranked_alerts
    ]
    first_alert = ranked_alerts[0]
    if len(ranked_alerts) == 1:
        text = format_alert(first_alert, _)
        if first_alert.state == "raised":
            lines.append(sanitize_text(text.action))
        lines.extend(sanitize_text(line) for line in (text.cause, text.detail) if line)
        title = f"trapd {first_alert.station}"
        body = _truncate_body(lines, title, fits_limit, lambda omitted_count: "")
        return Notification(title, body.text, first_alert.severity)

    lines = [_append_fault(line, alert, _) for line, alert in zip(lines, ranked_alerts, strict=True)]
    title = _.ngettext(
        "trapd: {alerts} alerts from {count} station",
        "trapd: {alerts} alerts from {count} stations",
        len({alert.station for alert in ranked_alerts}),
        alerts=len(ranked_alerts),
    )
    body = _truncate_list(lines, title, fits_limit, _)
    overflow_alerts = [
        alert for alert in ranked_alerts[body.line_count :] if list_all or _must_be_listed(alert)
    ]
    return Notification(title, body.text, first_alert.severity, overflow_alerts)


def format_morning_report(
    night: date, station_nights: Iterable[StationNight], fits_limit: SizeCheck, _: Translator
) -> Notification:
    """List each station's count of each pest group in `night`, in descending order of the first."""
    extra_groups = set(list_extra_pest_groups(_.get_taxonomy()))
    status_counts = Counter[str]()
    counted_lines: list[tuple[int, str]] = []
    uncounted_lines: list[str] = []
    for station_id, row in station_nights:
        observed = [(name, total) for name, total in row.counts.items() if total is not None] if row else []
        if row and observed:
            status_counts[row.status] += 1
            totals = (
                f"{get_label_name(name, _)} {format_night_count(total, row.status)}"
                for index, (name, total) in enumerate(observed)
                if index == 0 or name in extra_groups
            )
            counted_lines.append((observed[0][1], sanitize_text(f"{station_id}: {_('; ').join(totals)}")))
        else:
            status_counts["missed"] += 1
            line = f"{station_id}: {get_term_name(row.status if row else 'unheard', _)}"
            uncounted_lines.append(sanitize_text(line))
    counted_lines.sort(key=lambda item: (-item[0], item[1]))

    title = _("trapd: the night of {night}", night=night.isoformat())
    summary = _(
        "Complete: {complete}. Partial: {partial}. No count: {missed}.",
        complete=status_counts["complete"],
        partial=status_counts["partial"] + status_counts["running"],
        missed=status_counts["missed"],
    )
    lines = [summary, *(line for _count, line in counted_lines), *sorted(uncounted_lines)]
    return Notification(title, _truncate_list(lines, title, fits_limit, _).text, "notice")


def _get_alert_key(alert: AlertMessage) -> tuple[str, str]:
    return alert.station, alert.alert


def _must_be_listed(alert: AlertMessage) -> bool:
    """Return whether the alert is critical or a withdrawn pest alert, which a digest may not just count."""
    return alert.severity == "critical" or (alert.state == "cleared" and bool(alert.subject))


def _rank_alerts(alerts: Sequence[AlertMessage]) -> list[AlertMessage]:
    """Return each alert's final message: those that must be listed first, then open before cleared."""
    cleared_keys = {_get_alert_key(alert) for alert in alerts if alert.state == "cleared"}
    final_alerts: dict[tuple[str, str], AlertMessage] = {}
    for alert in reversed(alerts):
        if alert.state == "cleared" or _get_alert_key(alert) not in cleared_keys:
            final_alerts.setdefault(_get_alert_key(alert), alert)
    return sorted(
        final_alerts.values(),
        key=lambda alert: (
            not _must_be_listed(alert),
            alert.state == "cleared",
            -SEVERITY_RANKS[alert.severity],
        ),
    )


def _format_alert_line(alert: AlertMessage, was_raised_in_batch: bool, zone: ZoneInfo, _: Translator) -> str:
    if alert.state == "raised":
        state = get_term_name(alert.severity, _)
    elif alert.subject:
        state = _("Withdrawn")
    elif was_raised_in_batch:
        state = _("Came and went")
    else:
        state = _("Over")
    timestamp = alert.night or f"{alert.time.astimezone(zone):%Y-%m-%d %H:%M}"
    return sanitize_text(f"[{state}] {alert.station} {timestamp} {format_alert(alert, _).headline}")


def _append_fault(line: str, alert: AlertMessage, _: Translator) -> str:
    """Add the cause and the action to a digest's line, whose headline names only the failing component."""
    text = explain_alert_fault(alert, _)
    return f"{line} - {text.cause} {text.action}" if text and alert.state == "raised" else line


def _truncate_list(lines: Sequence[str], title: str, fits_limit: SizeCheck, _: Translator) -> _TruncatedBody:
    return _truncate_body(lines, title, fits_limit, lambda count: _("and {count} more", count=count))


def _truncate_body(
    lines: Sequence[str], title: str, fits_limit: SizeCheck, format_footer: Callable[[int], str]
) -> _TruncatedBody:
    """Join as many lines as fit, and at least one. `format_footer` receives the number that are omitted."""
    longest_footer = format_footer(len(lines))
    first_footer = longest_footer if len(lines) > 1 else ""
    body = lines[0]
    while len(body) > MIN_LINE_LENGTH and not fits_limit(f"{title}\r\n{body}\n{first_footer}"):
        body = f"{body[:-2]}…"
    for line_count, line in enumerate(lines[1:], 1):
        # Some services prepend the title to the body.
        if not fits_limit(f"{title}\r\n{body}\n{line}\n{longest_footer}"):
            footer = format_footer(len(lines) - line_count)
            return _TruncatedBody(f"{body}\n{footer}".rstrip(), line_count)
        body += f"\n{line}"
    return _TruncatedBody(body, len(lines))
