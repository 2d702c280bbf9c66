"""Recomputes nights from the stored sweeps and reviews, and publishes those that changed."""

from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import date, timedelta
from sqlite3 import Connection

from trapd.core.alert_counts import compute_alert_counts
from trapd.core.alert_rules import FIRST_ARRIVAL, PEST_CODES, PestRules
from trapd.core.alerts import Alert
from trapd.core.estimation import estimate_night, has_enough_audited
from trapd.core.faults import Component
from trapd.core.file_nights import REFERENCE_NIGHT_COUNT, FileEvidence, is_recent_night, list_gap_nights
from trapd.core.night_counts import NightAccumulator, NightTracks
from trapd.core.night_coverage import METHOD_VERSION, NightPlan
from trapd.core.night_summary import (
    NightEvidence,
    NightStatus,
    NightSummary,
    check_configured_kind,
    count_carried_over,
    summarize_night,
)
from trapd.core.records import EquipmentChange, ModelMetadata, SweepRecord
from trapd.core.schedule import DAY, Schedule
from trapd.core.tracking import PlateKind
from trapd.mqtt.messages import NightMessage
from trapd.station.db import alerts, nights, outbox, reviews, source_files, state, sweeps, taxonomy
from trapd.station.db.memory_copy import load_truncated_nights
from trapd.station.db.nights import StoredNight, parse_night_date
from trapd.station.results.alerts import AlertService
from trapd.station.results.message_factory import MessageFactory, Trigger
from trapd.station.results.night_assignment import assign_night, may_have_undated_sweeps
from trapd.station.results.night_loader import AccumulatorCache, build_audit, load_tracks
from trapd.station.results.pest_alerts import BASELINE_PERIOD, PestAlertEvaluator

# Limits how far missed nights are backfilled, and how far a revoked first arrival can move.
MAX_SEASON_LENGTH = timedelta(days=370)


class NightService:
    """Each method runs in the caller's transaction."""

    def __init__(
        self,
        message_factory: MessageFactory,
        alert_service: AlertService,
        schedule: Schedule,
        plate_kind: PlateKind,
        pest_rules: PestRules,
        get_model: Callable[[], ModelMetadata],
        is_directory: bool,
        is_kind_assumed: bool,
    ) -> None:
        self._message_factory = message_factory
        self._alert_service = alert_service
        self._schedule = schedule
        self._plate_kind = plate_kind
        self._is_directory = is_directory
        self._is_kind_assumed = is_kind_assumed
        self._pest_alerts = PestAlertEvaluator(alert_service, schedule, pest_rules, is_directory)
        self._get_model = get_model
        self._cache = AccumulatorCache()

    def set_pest_rules(self, pest_rules: PestRules) -> None:
        self._pest_alerts = PestAlertEvaluator(
            self._alert_service, self._schedule, pest_rules, self._is_directory
        )

    def invalidate_cache(self) -> None:
        """Discard what was derived from the database. Call this after a rollback or a recovery."""
        self._cache.invalidate_all()

    def add_sweep(self, connection: Connection, sweep: SweepRecord, trigger: Trigger) -> None:
        """Store `sweep`, and recompute its night and any others that it affects."""
        night = assign_night(connection, sweep.run, self._schedule)
        sweeps.insert_sweep(connection, sweep, night)
        accumulator = self._load_accumulator(connection, night)
        has_later_sweeps = accumulator.sweeps[-1].id != sweep.id
        has_later_nights = bool(nights.get_night_statuses(connection, night).keys() - {night})
        if has_later_sweeps or has_later_nights:
            self.revise_nights(connection, {night}, trigger)
        elif accumulator.obscured_sweep_count:
            first_night = sweeps.mark_preceding_obscured(
                connection, night, sweep.run.started_s, accumulator.obscured_sweep_count
            )
            self._revise_nights_from(connection, first_night, {night}, trigger)
        else:
            self._recompute_night(connection, night, trigger, revocable_codes=())

    def revise_file_nights(self, connection: Connection, changed_nights: set[str], trigger: Trigger) -> None:
        """Recompute `changed_nights`, the gaps beside them, and the nights that depend on them.

        A night depends on the tracker state before it, and on the counts of `REFERENCE_NIGHT_COUNT` nights.
        """
        statuses = nights.get_night_statuses(connection)
        if last_night := state.load_last_ended_night(connection):
            changed_nights = changed_nights | (
                self._find_gap_nights(connection, last_night) - statuses.keys()
            )
        dependent_count = 0
        for night in sorted(changed_nights | statuses.keys()):
            if night not in changed_nights and (not dependent_count or _is_frozen(connection, night)):
                continue
            has_new_tracks = self._revise_tracks(connection, night, trigger)
            if night in changed_nights or has_new_tracks:
                dependent_count = REFERENCE_NIGHT_COUNT
            elif statuses[night] != "missed":
                dependent_count -= 1
        if last_night:
            self._check_late_night_kind(connection, changed_nights, last_night, trigger)

    def revise_nights(self, connection: Connection, changed_nights: set[str], trigger: Trigger) -> None:
        """Recompute `changed_nights` and all later nights, since each inherits the previous tracker state."""
        self._revise_nights_from(connection, min(changed_nights), changed_nights, trigger)

    def revise_reviewed_night(self, connection: Connection, reviewed_night: str, trigger: Trigger) -> None:
        """Recompute a night after a review, and later nights until their tracker state stops changing.

        The state changes only while a manually added insect is still on the plate.
        """
        first_arrival_ids = _load_first_arrival_ids(connection)
        later_nights = [night for night in nights.list_night_names(connection) if night > reviewed_night]
        for night in [reviewed_night, *later_nights]:
            if night != reviewed_night and _is_frozen(connection, night):
                break
            if not self._revise_tracks(connection, night, trigger) and sweeps.list_night_sweeps(
                connection, night
            ):
                break

        # Later counts are unchanged, but their surge baseline is not, and the first arrival may have moved.
        if night_date := parse_night_date(reviewed_night):
            is_first_arrival_revoked = bool(first_arrival_ids - _load_first_arrival_ids(connection))
            period = MAX_SEASON_LENGTH if is_first_arrival_revoked else BASELINE_PERIOD
            self._pest_alerts.reevaluate_nights(connection, night_date + DAY, night_date + period, trigger)

    def end_nights_through(self, connection: Connection, last_night: date, trigger: Trigger) -> None:
        """End the running nights up to `last_night`, and report scheduled nights without sweeps as missed."""
        if state.load_last_ended_night(connection) == last_night:
            return
        state.save_last_ended_night(connection, last_night)
        first_night = min(state.load_first_night(connection) or date.max, last_night + DAY)
        state.save_first_night(connection, first_night)
        # If the clock was ahead, future nights have been reported as missed.
        if nights.delete_empty_nights_after(connection, last_night.isoformat()):
            state.increase_min_revision(connection)

        statuses = nights.get_night_statuses(connection)
        ended_nights = {
            night
            for night, status in statuses.items()
            if status == "running" and night <= last_night.isoformat()
        }
        if self._is_directory:
            expected_nights = self._find_gap_nights(connection, last_night)
        else:
            expected_nights = self._find_scheduled_nights(first_night, last_night)
        for night in sorted(ended_nights | (expected_nights - statuses.keys())):
            tracks = self._recompute_night(connection, night, trigger, revocable_codes=())
            if not self._is_directory or is_recent_night(date.fromisoformat(night), last_night):
                self._update_plate_kind_alert(connection, tracks, trigger)

    def _check_late_night_kind(
        self, connection: Connection, changed_nights: set[str], last_night: date, trigger: Trigger
    ) -> None:
        """Update the plate kind's alert if the latest ended night with images got some after its end."""
        ended_nights = [
            night for night in sweeps.list_swept_nights(connection) if night <= last_night.isoformat()
        ]
        night = max(ended_nights, default="")
        if night in changed_nights and is_recent_night(date.fromisoformat(night), last_night):
            tracks = self._recompute_night(connection, night, trigger, revocable_codes=())
            self._update_plate_kind_alert(connection, tracks, trigger)

    def _find_scheduled_nights(self, first_night: date, last_night: date) -> set[str]:
        first_night = max(first_night, last_night - MAX_SEASON_LENGTH)
        dates = (first_night + DAY * offset for offset in range((last_night - first_night).days + 1))
        return {night_date.isoformat() for night_date in dates if self._is_scheduled(night_date)}

    def _find_gap_nights(self, connection: Connection, last_night: date) -> set[str]:
        """Return the season's nights up to `last_night` that lie between images, or follow the last."""
        swept_nights = map(date.fromisoformat, sweeps.list_swept_nights(connection))
        return {
            night_date.isoformat()
            for night_date in list_gap_nights([*swept_nights, last_night + DAY])
            if night_date <= last_night and self._schedule.season.contains_night(night_date)
        }

    def _revise_tracks(self, connection: Connection, night: str, trigger: Trigger) -> bool:
        """Recompute `night`, and return whether the tracker state that it passes on has changed."""
        previous_state = nights.load_tracker_state(connection, night)
        self._recompute_night(connection, night, trigger, PEST_CODES)
        current_state = nights.load_tracker_state(connection, night)
        return current_state is not None and not (
            previous_state and previous_state.has_same_tracks(current_state)
        )

    def _revise_nights_from(
        self, connection: Connection, first_night: str, changed_nights: set[str], trigger: Trigger
    ) -> None:
        last_ended_night = state.load_last_ended_night(connection)
        # While the clock is behind, nights that lie in its future would be reopened.
        tonight = (last_ended_night + DAY).isoformat() if last_ended_night else nights.UNDATED_PREFIX
        for night in sorted(changed_nights | nights.get_night_statuses(connection, first_night).keys()):
            if night in changed_nights or (night <= tonight and not _is_frozen(connection, night)):
                self._recompute_night(connection, night, trigger, PEST_CODES)

    def _update_plate_kind_alert(self, connection: Connection, tracks: NightTracks, trigger: Trigger) -> None:
        """Raise the alert if the night contradicts the configured kind, and clear it if it confirms it."""
        if fault := check_configured_kind(tracks, self._is_kind_assumed):
            alert = Alert(Component.PLATE_KIND.value, "warning", fault.cause, fault.action)
        elif tracks.selection.observed_kind == self._plate_kind:
            alert = None
        else:
            return
        change = EquipmentChange(trigger.id, trigger.time_s, Component.PLATE_KIND, alert)
        self._alert_service.apply_equipment_change(connection, change)

    def _is_scheduled(self, night_date: date) -> bool:
        return self._schedule.season.contains_night(night_date) and bool(self._schedule.get_spans(night_date))

    def _recompute_night(
        self, connection: Connection, night: str, trigger: Trigger, revocable_codes: Collection[str]
    ) -> NightTracks:
        """Summarize, publish and store one night, and update its pest alerts."""
        plan = replace(self._get_plan(connection, night), method_version=METHOD_VERSION)
        accumulator = self._cache.load_accumulator(connection, night, plan.kind)
        evidence = self._collect_evidence(connection, night, plan, accumulator)
        previous_status = None
        if night_date := parse_night_date(night):
            previous_status = nights.get_night_status(connection, (night_date - DAY).isoformat())
            summary = self._summarize_night(connection, night_date, plan, evidence, previous_status)
            message = self._publish_if_changed(connection, summary, trigger)
            stored = StoredNight(night, summary.status, plan, message)
        else:
            stored = StoredNight(night, "running", plan, message=None)
        nights.save_night(connection, stored, accumulator.tracker_state if accumulator.sweeps else None)
        estimate = evidence.estimate
        counts = compute_alert_counts(
            evidence.tracks,
            estimate.counts,
            count_carried_over(evidence, previous_status),
            gap_night_count=nights.count_gap_nights(connection, night),
            is_over=stored.status != "running",
        )
        self._pest_alerts.evaluate_night(
            connection, night, counts, estimate.confirmed_labels, trigger, revocable_codes
        )
        return evidence.tracks

    def _load_accumulator(self, connection: Connection, night: str) -> NightAccumulator:
        return self._cache.load_accumulator(connection, night, self._get_plan(connection, night).kind)

    def _get_plan(self, connection: Connection, night: str) -> NightPlan:
        """Return the stored plan of a night that is over, and otherwise the configured plan."""
        night_date = parse_night_date(night)
        if night_date and state.is_night_over(connection, night_date):
            stored_plan = nights.load_night_plan(connection, night)
            if stored_plan:
                return stored_plan
        spans_s = self._schedule.get_spans(night_date) if night_date else ()
        return NightPlan(
            self._plate_kind,
            spans_s,
            self._schedule.get_max_interval_s(night_date),
            is_directory=self._is_directory,
            is_kind_assumed=self._is_kind_assumed,
        )

    def _collect_evidence(
        self, connection: Connection, night: str, plan: NightPlan, accumulator: NightAccumulator
    ) -> NightEvidence:
        """Estimate the night's counts, and store its audit's result for other nights to use."""
        model = accumulator.model if accumulator.sweeps else self._get_model()
        tracks = load_tracks(connection, night, accumulator, plan)
        audit = None
        if stored_audit := reviews.load_audit(connection, night):
            audit = build_audit(stored_audit, accumulator, tracks)
            confusion = audit.compute_confusion(model.debris_label) if audit.is_complete else None
            reviews.save_audit_result(connection, stored_audit.id, confusion)
        audit_results = reviews.list_audit_results(connection)
        model_confusions = [result.confusion for result in audit_results if result.model_id == model.id]
        # Without sweeps, the tracks have no labels to estimate.
        estimated_model = model if accumulator.sweeps else replace(model, groups={})
        return NightEvidence(
            accumulator=accumulator,
            model=model,
            tracks=tracks,
            estimate=estimate_night(tracks, estimated_model, audit, model_confusions),
            is_site_audited=has_enough_audited([result.confusion for result in audit_results]),
            files=_load_file_evidence(connection, night) if plan.is_directory else None,
            taxonomy=taxonomy.load_taxonomy(connection, model),
        )

    def _summarize_night(
        self,
        connection: Connection,
        night_date: date,
        plan: NightPlan,
        evidence: NightEvidence,
        previous_status: NightStatus | None,
    ) -> NightSummary:
        is_over = state.is_night_over(connection, night_date)
        return summarize_night(
            night_date,
            plan,
            evidence,
            is_over=is_over,
            previous_status=previous_status,
            may_have_undated_sweeps=is_over and may_have_undated_sweeps(connection, plan.spans_s),
        )

    def _publish_if_changed(
        self, connection: Connection, summary: NightSummary, trigger: Trigger
    ) -> NightMessage:
        """Enqueue a new revision if `summary` differs from the last one. Return the current revision."""
        previous = nights.load_night_message(connection, summary.night.isoformat())
        # Only for a night with sweeps: a `missed` night must not supersede a revision that was
        # published before a database recovery.
        min_revision = state.load_min_revision(connection) if summary.effort.sweep_count else 0
        revision = max(previous.revision if previous else 0, min_revision) + 1
        message = self._message_factory.build_night_message(summary, revision, trigger.time_s)
        message = message.add_lineage(state.load_database_identity(connection).id, previous)
        if previous and _has_same_content(previous, message):
            return previous
        outbox.enqueue_message(connection, message)
        return message


def _load_file_evidence(connection: Connection, night: str) -> FileEvidence:
    return FileEvidence(
        reference_counts=sweeps.count_preceding_sweeps(connection, night, REFERENCE_NIGHT_COUNT),
        unreadable_paths=source_files.list_unreadable_paths(connection, night),
        geometries=sweeps.list_recent_geometries(connection, night, REFERENCE_NIGHT_COUNT),
    )


def _is_frozen(connection: Connection, night: str) -> bool:
    """Return whether only a change to `night` itself may recompute it.

    This holds if an earlier counting method ended it, or if some of its sweeps are not in this database.
    """
    if night in load_truncated_nights(connection):
        return True
    plan = nights.load_night_plan(connection, night)
    is_outdated = plan is not None and plan.method_version < METHOD_VERSION
    return is_outdated and nights.get_night_status(connection, night) != "running"


def _load_first_arrival_ids(connection: Connection) -> set[str]:
    return {alert.id for alert in alerts.list_open_alerts_with_code(connection, FIRST_ARRIVAL)}


def _has_same_content(previous: NightMessage, message: NightMessage) -> bool:
    ignored_fields = {"id", "time", "revision", "database_id", "inherited_revisions"}
    if message.status == "running":
        # The effort grows with every sweep, which does not justify a revision.
        ignored_fields.add("effort")
    return previous.model_dump(exclude=ignored_fields) == message.model_dump(exclude=ignored_fields)
