"""Applies each event to the database in one transaction, with the nights, alerts and messages it causes."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from sqlite3 import Connection

from trapd.config.station import AlertsConfig
from trapd.core.alert_rules import CheckResults, PestRules, check_sweep
from trapd.core.clock import CLOCK_STEP_THRESHOLD_S, MIN_YEAR_ERROR_S, Boot, is_pause_stale
from trapd.core.clock_correction import has_discontinuity
from trapd.core.file_nights import is_recent_night, is_scheduled_time
from trapd.core.records import (
    AuditSample,
    Correction,
    EquipmentChange,
    FileBatch,
    LabelChange,
    ModelMetadata,
    NewLabel,
    Recount,
    StationEvent,
    SweepRecord,
    Tick,
)
from trapd.core.schedule import DAY, Schedule
from trapd.core.tracking import PlateKind
from trapd.mqtt.messages import Message
from trapd.station.db import outbox, source_files, state, sweeps
from trapd.station.db.memory_copy import load_truncated_nights, replace_messages
from trapd.station.results.alerts import AlertService, validate_thresholds
from trapd.station.results.message_factory import MessageFactory, Trigger
from trapd.station.results.night_assignment import reassign_nights, reset_night_range
from trapd.station.results.nights import NightService
from trapd.station.results.reviews import (
    store_audit,
    store_correction,
    store_label,
    store_label_change,
    store_recount,
)

# A boot's stored uptime bounds the start of the next boot. A shorter interval would wear the flash.
UPTIME_SAVE_INTERVAL_S = 300.0


class ResultService:
    """Not thread-safe: `DurableWriter` serializes all calls."""

    def __init__(
        self,
        message_factory: MessageFactory,
        schedule: Schedule,
        plate_kind: PlateKind,
        alerts_config: AlertsConfig,
        get_model: Callable[[], ModelMetadata],
        is_directory: bool = False,
        is_kind_assumed: bool = False,
    ) -> None:
        """`get_model` returns the active model, whose labels a night without sweeps reports."""
        validate_thresholds(alerts_config.thresholds, get_model())
        self._message_factory = message_factory
        self._schedule = schedule
        self._is_directory = is_directory
        self._alert_service = AlertService(message_factory, schedule)
        self._night_service = NightService(
            message_factory,
            self._alert_service,
            schedule,
            plate_kind,
            _build_pest_rules(alerts_config),
            get_model,
            is_directory,
            is_kind_assumed,
        )

    def apply_event(
        self,
        connection: Connection,
        event: StationEvent,
        journal_position: int,
        messages: Sequence[Message] | None = None,
    ) -> None:
        """Commit `event`, its consequences and `journal_position`, or roll all back. This is idempotent.

        If `messages` is given, it is enqueued instead of the messages that the event causes.
        """
        try:
            with connection, nullcontext() if messages is None else replace_messages(connection, messages):
                self._dispatch_event(connection, event)
                state.save_journal_position(connection, journal_position)
        except BaseException:
            self.invalidate_cache()
            raise

    def apply_checks(
        self, connection: Connection, checks: CheckResults, trigger: Trigger
    ) -> list[EquipmentChange]:
        """Raise or clear equipment alerts in the caller's transaction, and return those changes."""
        return self._alert_service.apply_checks(connection, checks, trigger)

    def set_alerts_config(self, alerts_config: AlertsConfig) -> None:
        """Use `alerts_config` from the next event on. The caller must hold the writer's lock."""
        self._night_service.set_pest_rules(_build_pest_rules(alerts_config))

    def invalidate_cache(self) -> None:
        self._night_service.invalidate_cache()

    def _dispatch_event(self, connection: Connection, event: StationEvent) -> None:
        match event:
            case SweepRecord():
                self._apply_sweep(connection, event)
            case FileBatch():
                self._apply_file_batch(connection, event)
            case Tick():
                self._apply_tick(connection, event)
            case EquipmentChange():
                self._alert_service.apply_equipment_change(connection, event)
            case NewLabel():
                store_label(connection, event)
            case _:
                self._apply_review(connection, event)

    def _apply_sweep(self, connection: Connection, sweep: SweepRecord) -> None:
        if sweeps.find_sweep(connection, sweep.id):
            return
        trigger = Trigger(sweep.id, sweep.run.started_s + sweep.run.duration_s)
        outbox.enqueue_message(connection, self._message_factory.build_sweep_message(sweep))
        self._night_service.add_sweep(connection, sweep, trigger)
        self._alert_service.apply_checks(connection, check_sweep(sweep), trigger)

    def _apply_file_batch(self, connection: Connection, batch: FileBatch) -> None:
        changed_nights = set()
        for file in batch.files:
            night = self._schedule.get_night(file.captured_s).isoformat()
            changed_nights |= source_files.save_file(connection, file, night)
        for sweep in batch.sweeps:
            if sweeps.find_sweep(connection, sweep.id):
                continue
            night = self._schedule.get_night(sweep.run.started_s).isoformat()
            changed_nights.add(night)
            sweeps.insert_sweep(connection, sweep, night)
            outbox.enqueue_message(connection, self._message_factory.build_sweep_message(sweep))
            if self._shows_current_equipment(sweep, batch.time_s):
                self._alert_service.apply_checks(
                    connection, check_sweep(sweep), Trigger(sweep.id, batch.time_s)
                )
        if changed_nights:
            self._night_service.revise_file_nights(
                connection, changed_nights, Trigger(batch.id, batch.time_s)
            )

    def _shows_current_equipment(self, sweep: SweepRecord, now_s: float) -> bool:
        """Return whether another trap took `sweep` recently, at a time when its lamp should be on."""
        schedule = self._schedule
        night = schedule.get_night(sweep.run.started_s)
        return is_recent_night(night, schedule.get_night(now_s)) and is_scheduled_time(
            sweep.run.started_s, schedule.get_spans(night), schedule.interval_s
        )

    def _apply_tick(self, connection: Connection, tick: Tick) -> None:
        boot = tick.boot
        stored = state.load_boot(connection, boot.id)
        has_time_changed = (
            stored is None
            or stored.source != boot.source
            or abs(stored.epoch_s - boot.epoch_s) > CLOCK_STEP_THRESHOLD_S
        )
        if has_time_changed or (stored and boot.uptime_s - stored.uptime_s >= UPTIME_SAVE_INTERVAL_S):
            state.save_boot(connection, boot)
        # An estimate of the time may end a directory's night: an image that follows revises it.
        if boot.source == "none" and not self._is_directory:
            return

        trigger = Trigger(f"{boot.id} {boot.uptime_s}", boot.now_s)
        tonight = self._schedule.get_night(boot.now_s)
        last_ended_night = tonight if tick.is_night_over else tonight - DAY
        if has_time_changed and boot.source != "none":
            changed_nights = reassign_nights(connection, boot, self._schedule)
            # A directory's nights are dated by its files, and may precede the first boot by years.
            if not self._is_directory and _may_have_changed_year(connection, stored, boot):
                changed_nights -= reset_night_range(connection, last_ended_night, self._schedule)
                if changed_nights:
                    # The stored value is in the wrong year. The last night is ended below.
                    state.save_last_ended_night(connection, last_ended_night - DAY)
            if changed_nights:
                self._night_service.revise_nights(connection, changed_nights, trigger)
            if is_pause_stale(state.load_paused_until_s(connection), boot.now_s):
                state.save_paused_until_s(connection, 0)
        self._night_service.end_nights_through(connection, last_ended_night, trigger)

    def _apply_review(
        self, connection: Connection, review: Correction | AuditSample | Recount | LabelChange
    ) -> None:
        match review:
            case Correction():
                changed_nights = store_correction(connection, review)
            case AuditSample():
                changed_nights = store_audit(connection, review)
            case Recount():
                changed_nights = store_recount(connection, review)
            case LabelChange():
                changed_nights = store_label_change(connection, review)
        for night in sorted(set(changed_nights) - load_truncated_nights(connection)):
            self._night_service.revise_reviewed_night(connection, night, Trigger(review.id, review.time_s))


def _build_pest_rules(config: AlertsConfig) -> PestRules:
    return PestRules(config.thresholds, config.surge_factor, config.surge_min_count)


def _may_have_changed_year(connection: Connection, stored: Boot | None, boot: Boot) -> bool:
    """Return whether the time jumped since `stored`, the previous state of `boot`, or between boots."""
    if stored and stored.source != "none" and abs(boot.epoch_s - stored.epoch_s) >= MIN_YEAR_ERROR_S:
        return True
    return has_discontinuity(state.list_boots(connection))
