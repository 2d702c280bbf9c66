"""Alerts about the office's own database, which holds work that no station can resend."""

from datetime import date, datetime, timedelta
from math import ceil
from uuid import uuid4

from trapd.config.office import OfficeConfig
from trapd.core.alerts import COUNTY_ID, Alert
from trapd.mqtt.messages import AlertMessage
from trapd.office.alerts import BACKUP_FAILED_CODE, RECOVERED_CODE, OfficeAlertService
from trapd.office.db import OfficeDatabase

RECOVERY_ALERT_RETENTION = timedelta(days=7)


def report_recovery(database: OfficeDatabase, config: OfficeConfig, now_s: float) -> None:
    """Raise one alert if a daily backup has replaced the database since the previous call."""
    with database.transaction():
        backup_time_s = database.pop_recovered_backup_time_s()
        if backup_time_s is None:
            return
        zone = config.office.zone
        alert = Alert(
            RECOVERED_CODE,
            "critical",
            "The office's database was missing or corrupt, and was replaced by its backup of "
            f"{datetime.fromtimestamp(backup_time_s, zone):%Y-%m-%d %H:%M}.",
            "Repeat the manual counts, reviews, imports and changes of logins since then.",
            count=max(ceil((now_s - backup_time_s) / 3600), 1),
        )
        today = datetime.fromtimestamp(now_s, zone).date()
        alert_service = OfficeAlertService(database, config.notify)
        alert_service.raise_night_alert(COUNTY_ID, today, str(uuid4()), alert, now_s)


def report_backup_result(
    database: OfficeDatabase, config: OfficeConfig, error: Exception | None, now_s: float
) -> None:
    """Raise an alert for the daily backup's `error`, or clear it if there is none."""
    alert_service = OfficeAlertService(database, config.notify)
    with database.transaction():
        if error is None:
            alert_service.clear_alerts_with_code(COUNTY_ID, BACKUP_FAILED_CODE, "A backup succeeded.", now_s)
        else:
            cause = f"The office cannot write its daily backup: {error}."
            alert = Alert(BACKUP_FAILED_CODE, "critical", cause, "Run `trapd doctor` at the office.")
            alert_service.raise_alert(COUNTY_ID, alert, now_s)


def list_database_alerts(database: OfficeDatabase, today: date) -> list[AlertMessage]:
    alerts = database.list_recent_open_alerts(COUNTY_ID, today - RECOVERY_ALERT_RETENTION)
    return [alert for alert in alerts if alert.code in (BACKUP_FAILED_CODE, RECOVERED_CODE)]
