"""Localizes alerts. An alert's message is in English, so the text is rebuilt from its codes."""

from typing import NamedTuple

from trapd.core.peaks import MIGRANT_LABELS
from trapd.i18n import Translator, gettext_noop
from trapd.i18n.display_names import get_full_label_name
from trapd.i18n.fault_texts import FaultText, explain_fault
from trapd.mqtt.messages import AlertMessage

MAX_LISTED_STATIONS = 10


class AlertText(NamedTuple):
    headline: str
    cause: str
    action: str
    # The station's own English cause, if `cause` cannot say what is wrong; or a regional alert's stations.
    detail: str = ""


class _AlertTemplate(NamedTuple):
    # May use {name} and {count}.
    headline: str
    # A fault code's own texts take precedence over these.
    cause: str
    action: str


_SCOUT_FIELD = gettext_noop("Check the pictures, then scout the field before deciding on spraying.")
_BEGIN_SCOUTING = gettext_noop("Check the pictures, and begin scouting the field.")
_RUN_DOCTOR = gettext_noop("Look at it, and run trapd doctor at the station.")
# By alert code. An alert with any other code is shown as the station sent it.
ALERT_TEMPLATES = {
    "first_arrival": _AlertTemplate(
        gettext_noop("{name}: first arrival of the season, {count}"),
        gettext_noop("This is the season's first night on which they were certainly present."),
        _BEGIN_SCOUTING,
    ),
    "surge": _AlertTemplate(
        gettext_noop("{name}: a surge, to {count}"),
        gettext_noop("The count is far above that of recent nights."),
        _SCOUT_FIELD,
    ),
    "above_threshold": _AlertTemplate(
        gettext_noop("{name}: above the threshold, at {count}"),
        gettext_noop("The night's count is above this station's threshold."),
        _SCOUT_FIELD,
    ),
    "regional_rise": _AlertTemplate(
        gettext_noop("{name}: rising at {count} stations together"),
        gettext_noop("Counts rose at several stations in the same nights, which suggests a migration."),
        gettext_noop("Check the pictures, and run trapd forecast for the dates to scout."),
    ),
    "silent": _AlertTemplate(
        gettext_noop("The station is silent"),
        gettext_noop("The office has stopped receiving this station's messages."),
        gettext_noop("Check its power and its link."),
    ),
    "shared_id": _AlertTemplate(
        gettext_noop("Two stations share this id"),
        gettext_noop("Two stations use this id, so their nights are mixed up."),
        gettext_noop("Give one of them another [station] id."),
    ),
    "night_conflict": _AlertTemplate(
        gettext_noop("Two different counts for this night; the office keeps {count}"),
        gettext_noop(
            "The station's database was restored or replaced. The office keeps the more complete count."
        ),
        gettext_noop("Use the office's count, and check the station's pictures if in doubt."),
    ),
    "deploy_stopped": _AlertTemplate(
        gettext_noop("The deployment of a model has stopped"),
        gettext_noop("Its first stations refused it or did not finish, or their counts jumped."),
        gettext_noop("Run trapd fleet status, then roll the model back or continue."),
    ),
    "office_backup": _AlertTemplate(
        gettext_noop("The office's daily backup fails"),
        gettext_noop("The office's database is corrupt, or its disk is full or failing."),
        gettext_noop("Run trapd doctor at the office."),
    ),
    "office_recovered": _AlertTemplate(
        gettext_noop("The office's database was restored; up to {count} h of work is lost"),
        gettext_noop("The database was missing or corrupt, and a daily backup replaced it."),
        gettext_noop("Repeat the manual counts, reviews, imports and changes of logins of those hours."),
    ),
    "rig": _AlertTemplate(
        gettext_noop("The rig is failing"), gettext_noop("Sweeps fail because of the rig."), _RUN_DOCTOR
    ),
    "plc_battery": _AlertTemplate(
        gettext_noop("The PLC's battery is low"),
        gettext_noop("A power cut may erase the PLC's clock and its program."),
        gettext_noop("Replace the battery, with the PLC powered."),
    ),
    "lamp": _AlertTemplate(
        gettext_noop("The lamp is failing"), gettext_noop("Sweeps fail because of the lamp."), _RUN_DOCTOR
    ),
    "lamp_relay": _AlertTemplate(
        gettext_noop("The lamp cannot be switched off"),
        gettext_noop("[lamp] off_command fails, so the lamp may be on outside its windows."),
        gettext_noop("Check the command and the lamp's relay."),
    ),
    "camera": _AlertTemplate(
        gettext_noop("The camera is failing"), gettext_noop("Sweeps fail because of the camera."), _RUN_DOCTOR
    ),
    "files": _AlertTemplate(
        gettext_noop("Some image files are not counted"),
        gettext_noop("An image file is unreadable, or has no capture time."),
        gettext_noop("The station's log names each file."),
    ),
    "uploads": _AlertTemplate(
        gettext_noop("No images arrive"),
        gettext_noop("Images are missing."),
        gettext_noop("Check the trap, and the program that uploads its images."),
    ),
    "piled_up": _AlertTemplate(
        gettext_noop("Insects lie in piles"),
        gettext_noop("Insects lie in piles, so the counts are too low."),
        gettext_noop("Clean the plate."),
    ),
    "plate_kind": _AlertTemplate(
        gettext_noop("The plate kind seems wrong"),
        gettext_noop("The insects on the plate do not behave as [plate] kind says."),
        gettext_noop(
            "Set [plate] kind to retaining for a sticky plate, live if insects walk on it, "
            "or emptied if it is cleared after each image."
        ),
    ),
    "disk": _AlertTemplate(
        gettext_noop("The disk is full or failing"),
        gettext_noop(
            "The disk is nearly full or cannot be written, so pictures and results may not be kept."
        ),
        gettext_noop("Free some space, or replace the card."),
    ),
    "temperature": _AlertTemplate(
        gettext_noop("The computer is too hot"),
        gettext_noop("At this temperature the computer may slow down or switch off."),
        gettext_noop("Check its fan, vents and shade."),
    ),
    "clock": _AlertTemplate(
        gettext_noop("The station does not know the time"),
        gettext_noop("The station has no reliable time, so its counts have no date."),
        gettext_noop("Restore its network, or set its clock."),
    ),
    "database": _AlertTemplate(
        gettext_noop("The database was damaged, and restored"),
        gettext_noop("Stored data was damaged, so a sweep or a review may be missing."),
        gettext_noop("Check the power supply and the card."),
    ),
    "runtime": _AlertTemplate(
        gettext_noop("The GPU cannot be used"),
        gettext_noop("The station counts on its CPU, which is slower but as right."),
        gettext_noop("Run trapd model optimize at the station."),
    ),
    "model": _AlertTemplate(
        gettext_noop("The chosen model cannot be used"),
        gettext_noop("The station counts with an earlier model."),
        gettext_noop("Install it again, or roll back."),
    ),
}
# By the `fault` of a `silent` alert, which is "offline_" and the reason in the station's last status.
OFFLINE_TEXTS = {
    "offline_stopped": FaultText(
        gettext_noop("trapd was stopped, or the computer was shut down."),
        gettext_noop("Start it again at the station."),
    ),
    "offline_sleeping": FaultText(
        gettext_noop("It powered down between windows, and has not reported since it was due to wake."),
        gettext_noop("Check its battery, its wake-up timer and its link."),
    ),
    "offline_connection_lost": FaultText(
        gettext_noop("Its connection was lost without notice."), gettext_noop("Check its power and its link.")
    ),
}


def explain_alert_fault(alert: AlertMessage, _: Translator) -> FaultText | None:
    """Return the translated texts of the alert's fault code, or None if it has no known one."""
    if text := OFFLINE_TEXTS.get(alert.fault_code or ""):
        return FaultText(_(text.cause), _(text.action))
    return explain_fault(alert.fault_code or "", _)


def format_alert(alert: AlertMessage, _: Translator) -> AlertText:
    template = ALERT_TEMPLATES.get(alert.code)
    if template is None:
        return AlertText(alert.code, alert.cause, alert.action)
    headline = _format_headline(template, alert, _)
    # The station's own texts are more specific than the templates, but exist only in English.
    if _.language == "en":
        return AlertText(headline, alert.cause, alert.action)
    if alert.state == "cleared":
        return AlertText(headline, _("This alert no longer applies."), _(template.action))
    if fault_text := explain_alert_fault(alert, _):
        return AlertText(headline, fault_text.cause, fault_text.action)
    cause = _(template.cause)
    if alert.carried_over:
        cause += _("Up to {count} of them may have come in an earlier night.", count=alert.carried_over)
    # 0.1.0 sends no fault code, and a newer station may send an unknown one.
    is_fault_unknown = template.action == _RUN_DOCTOR
    detail = alert.cause if is_fault_unknown else ", ".join(alert.station_ids[:MAX_LISTED_STATIONS])
    has_no_forecast = alert.code == "regional_rise" and alert.subject not in MIGRANT_LABELS
    return AlertText(headline, cause, _(_BEGIN_SCOUTING if has_no_forecast else template.action), detail)


def _format_headline(template: _AlertTemplate, alert: AlertMessage, _: Translator) -> str:
    headline = _(template.headline, name=get_full_label_name(alert.subject or "", _), count=alert.count)
    if alert.is_uncertain:
        headline = _("{headline} (may be misnamed)", headline=headline)
    if alert.previous_count is not None and alert.state == "raised":
        headline = _(
            "{headline} (revised from {previous_count})",
            headline=headline,
            previous_count=alert.previous_count,
        )
    return headline
