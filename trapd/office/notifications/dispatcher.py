"""Delivers queued notifications. One leaves the queue only after its service has accepted it."""

import logging
import os
import sqlite3
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from threading import Event

from trapd.config.office import OfficeSection, RecipientConfig
from trapd.errors import TrapdError
from trapd.i18n import Translator
from trapd.office.db import OfficeDatabase, open_database
from trapd.office.notifications.formatting import Notification, format_alerts, format_morning_report
from trapd.office.notifications.size_limits import AdaptiveSizeLimit, fits_service_limit
from trapd.office.reports import DECOMMISSIONED_AFTER_S, REPORT_DIRECTORY, WORKBOOK_FILE, build_office_report
from trapd.utils.backoff import Backoff
from trapd.utils.filesystem import write_atomically

log = logging.getLogger(__name__)
POLL_INTERVAL_S = 0.5
INITIAL_RETRY_DELAY_S = 2.0
MAX_RETRY_DELAY_S = 600.0
# A continuous stream of alerts is sent after this many batch windows.
MAX_BATCH_WINDOWS = 6
# Each part of a digest may be a paid SMS.
MAX_DIGEST_PARTS = 20
_APPRISE_TYPES = {"notice": "info", "warning": "warning", "critical": "failure"}


class NotificationChannel:
    """One recipient's service, through Apprise. Its URL contains a secret, so no error message quotes it."""

    def __init__(self, name: str, recipient: RecipientConfig) -> None:
        try:
            # Apprise is an optional extra.
            from apprise import Apprise
        except ImportError:
            raise TrapdError(
                "Notifications require Apprise. Install trapd with its extra: pip install '.[office]'"
            ) from None
        url = recipient.url or os.environ.get(recipient.url_env)
        if not url:
            raise TrapdError(f"The environment variable named by [notify.{name}] url_env is not set.")
        service = Apprise.instantiate(url.strip())
        if not service:
            raise TrapdError(
                f'[notify.{name}] url is not a valid Apprise URL, such as "wecombot://KEY" or "dingtalk://TOKEN".'
            )
        # If delivery to one of several targets failed, each retry would repeat it to the others.
        if len(service) > 1:
            raise TrapdError(f"[notify.{name}] url has {len(service)} targets. Give each its own table.")
        self._service = service
        self._apprise = Apprise(service)

    @property
    def supports_attachments(self) -> bool:
        return bool(self._service.attachment_support)

    def fits_limit(self, text: str) -> bool:
        return fits_service_limit(text, self._service.body_maxlen, self._service.maxlen_in_bytes)

    def send_notification(self, notification: Notification, attachment: Path | None = None) -> str | None:
        """Return None if the service accepted the notification, or else the error."""
        warnings: list[str] = []
        is_delivered = self._apprise.notify(
            notification.body,
            notification.title,
            _APPRISE_TYPES[notification.severity],
            # Apprise escapes plain text for a service that expects HTML or Markdown.
            body_format="text",
            attach=str(attachment) if attachment else None,
            interpret_escapes=False,
            log_callback=lambda entry, _: warnings.append(entry.message),
            log_level=logging.WARNING,
        )
        if is_delivered:
            return None
        return warnings[0] if warnings else "the service reported no reason"


def send_test_notification(name: str, recipient: RecipientConfig) -> str | None:
    """Return None if the recipient's service accepted a test notification, or else the error."""
    _ = Translator(recipient.language)
    notification = Notification("trapd", _("This is a test. Alerts will reach you in this way."), "notice")
    return NotificationChannel(name, recipient).send_notification(notification)


@dataclass
class _Batch:
    """The queued alerts that are waiting for more to follow. Times are monotonic."""

    last_id: int
    started_s: float
    updated_s: float


class RecipientSender:
    """Sends one recipient's alerts and morning reports."""

    def __init__(self, name: str, recipient: RecipientConfig, office: OfficeSection) -> None:
        self._name = name
        self._recipient = recipient
        self._office = office
        self._translator = Translator(recipient.language)
        self._channel = NotificationChannel(name, recipient)
        self._alert_backoff = Backoff(INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S)
        self._report_backoff = Backoff(INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S)
        self._alert_limit = AdaptiveSizeLimit(self._channel.fits_limit)
        self._report_limit = AdaptiveSizeLimit(self._channel.fits_limit)
        self._batch: _Batch | None = None
        # The number of consecutive digests that had overflow alerts.
        self._digest_part_count = 0

    def send_due_notifications(self, database: OfficeDatabase) -> None:
        try:
            if self._alert_backoff.is_due:
                self._send_alerts(database)
            if self._report_backoff.is_due and self._recipient.morning_report:
                self._send_morning_report(database)
        except sqlite3.OperationalError:
            # A notification that was sent but not recorded as sent would otherwise repeat at each poll.
            self._alert_backoff.schedule_attempt(MAX_RETRY_DELAY_S)
            self._report_backoff.schedule_attempt(MAX_RETRY_DELAY_S)

    def _send_alerts(self, database: OfficeDatabase) -> None:
        last_id = database.get_last_notification_id(self._name)
        if last_id is None or not self._is_batch_ready(last_id):
            return
        alerts = database.list_queued_alerts(self._name, last_id)
        limit = self._alert_limit
        # The failures may have been an outage, so a reduced limit must not cost the recipient any alert.
        is_reduced = limit.is_reduced
        _ = self._translator.with_taxonomy(database.labels.load_taxonomy())
        notification = format_alerts(alerts, self._office.zone, limit.fits_limit, _, list_all=is_reduced)
        if not self._try_sending(notification, self._alert_backoff, limit):
            return
        self._batch = None
        if not is_reduced:
            self._digest_part_count += 1
        overflow_alerts = notification.overflow_alerts if self._digest_part_count < MAX_DIGEST_PARTS else ()
        if not overflow_alerts:
            self._digest_part_count = 0
            limit.reset()
        with database.transaction():
            database.delete_notifications(self._name, last_id)
            # A digest lists the newest first, so this preserves their order.
            for alert in reversed(overflow_alerts):
                database.enqueue_notification(self._name, alert, time.time())

    def _is_batch_ready(self, last_id: int) -> bool:
        """Extend the batch to `last_id`, and return whether it has been idle or open for long enough."""
        now_s = time.monotonic()
        if self._batch is None:
            self._batch = _Batch(last_id, started_s=now_s, updated_s=now_s)
        elif self._batch.last_id != last_id:
            self._batch = _Batch(last_id, started_s=self._batch.started_s, updated_s=now_s)
        window_s = self._recipient.batch_window_s
        is_idle = now_s >= self._batch.updated_s + window_s
        return is_idle or now_s >= self._batch.started_s + MAX_BATCH_WINDOWS * window_s

    def _send_morning_report(self, database: OfficeDatabase) -> None:
        report_date = database.get_report_written_date()
        if report_date is None or report_date == database.get_report_sent_date(self._name):
            return
        night = report_date - timedelta(days=1)
        station_nights = [
            station_night
            for station_night in database.list_station_nights(night, time.time() - DECOMMISSIONED_AFTER_S)
            if self._recipient.matches_station(station_night.station_id)
        ]
        _ = self._translator.with_taxonomy(database.labels.load_taxonomy())
        format_report = partial(format_morning_report, night, station_nights, _=_)
        notification = format_report(self._report_limit.fits_limit)
        attachment = None
        # A retry omits the attachment, which may be what the service rejected.
        if self._channel.supports_attachments and not self._report_backoff.has_failed:
            attachment = self._write_workbook(database, report_date)
        if not self._try_sending(notification, self._report_backoff, self._report_limit, attachment):
            return
        with database.transaction():
            database.save_report_sent_date(self._name, report_date)
        if self._report_limit.is_reduced:
            # If the failures were an outage, the service now accepts the whole report.
            self._channel.send_notification(format_report(self._channel.fits_limit))
        self._report_limit.reset()

    def _write_workbook(self, database: OfficeDatabase, report_date: date) -> Path | None:
        """Write the report of this recipient's stations in its language. Return None if that fails."""
        path = self._office.state_dir / REPORT_DIRECTORY / "sent" / WORKBOOK_FILE
        try:
            content = build_office_report(
                database,
                self._office,
                "xlsx",
                self._translator,
                report_date,
                station_filter=self._recipient.matches_station,
            )
            write_atomically(path, content)
        except Exception as error:
            log.info("The morning report to %s has no workbook: %s", self._name, error)
            return None
        return path

    def _try_sending(
        self,
        notification: Notification,
        backoff: Backoff,
        limit: AdaptiveSizeLimit,
        attachment: Path | None = None,
    ) -> bool:
        error = self._channel.send_notification(notification, attachment)
        if error:
            backoff.record_failure()
            log.warning(
                "A notification to %s failed (%s). Retrying in %.0f s.", self._name, error, backoff.delay_s
            )
            limit.record_failure(notification.body)
            return False
        log.info("Notified %s: %s", self._name, notification.title)
        backoff.record_success()
        limit.record_success()
        return True


class NotificationDispatcher:
    """Polls the database for every recipient. The constructor raises TrapdError for an invalid URL."""

    def __init__(self, office: OfficeSection, recipients: Mapping[str, RecipientConfig]) -> None:
        self._state_dir = office.state_dir
        self._senders = [RecipientSender(name, recipient, office) for name, recipient in recipients.items()]

    def run(self, stop_event: Event) -> None:
        with open_database(self._state_dir) as database:
            while not stop_event.wait(POLL_INTERVAL_S):
                for sender in self._senders:
                    sender.send_due_notifications(database)
