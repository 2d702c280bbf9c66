"""Executes the commands that the dispatcher has accepted."""

from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trapd.core.geometry import Geometry
from trapd.core.schedule import Schedule
from trapd.core.sweep_plan import FIXED_STOP_MM, SweepPlan, plan_single_frame
from trapd.errors import TrapdError
from trapd.i18n import format_count
from trapd.mqtt import commands
from trapd.station.clock import StationClock
from trapd.station.db import alerts, nights, outbox, state
from trapd.station.db.database import Database
from trapd.station.db.taxonomy import load_taxonomy
from trapd.station.health import HealthMonitor
from trapd.station.remote_diagnostics import RemoteDiagnostics
from trapd.station.results.queries import ResultQueries
from trapd.station.review.batch_builder import BatchRequest
from trapd.station.review.crops import CropProvider
from trapd.station.review.office_reviews import OfficeReviewService
from trapd.station.review.queries import ReviewQueries
from trapd.station.review.sample_builder import SampleRequest
from trapd.station.review.service import ReviewService
from trapd.station.scheduler import SchedulerState
from trapd.utils.arrays import ImageArray
from trapd.vision.drawing import Mosaic
from trapd.vision.image_io import decode_image, encode_jpeg
from trapd.vision.transforms import resize_image

# Images are small and strongly compressed, since replies cross a mobile network.
THUMBNAIL_SIDE_PX = 1000
THUMBNAIL_JPEG_QUALITY = 70
CROP_SIDE_PX = 128
CROP_JPEG_QUALITY = 85


@dataclass(frozen=True)
class CommandResult:
    """The `text` and `result` fields of a reply."""

    text: str
    data: dict[str, Any] = field(default_factory=dict)


class CommandHandlers:
    """Each handler raises `TrapdError` if its command cannot be executed."""

    def __init__(
        self,
        *,
        plan: SweepPlan,
        schedule: Schedule,
        clock: StationClock,
        scheduler_state: SchedulerState,
        database: Database,
        health_monitor: HealthMonitor,
        result_queries: ResultQueries,
        review_queries: ReviewQueries,
        review_service: ReviewService,
        office_review_service: OfficeReviewService,
        crop_provider: CropProvider,
        enqueue_sample: Callable[[SampleRequest | BatchRequest], None],
        diagnostics: RemoteDiagnostics,
    ) -> None:
        self._plan = plan
        self._schedule = schedule
        self._clock = clock
        self._scheduler_state = scheduler_state
        self._database = database
        self._health_monitor = health_monitor
        self._result_queries = result_queries
        self._review_queries = review_queries
        self._review_service = review_service
        self._office_review_service = office_review_service
        self._crop_provider = crop_provider
        self._enqueue_sample = enqueue_sample
        self._diagnostics = diagnostics

    def execute_command(self, command: commands.Command) -> CommandResult:
        match command:
            case commands.StatusCommand():
                return self._report_status()
            case commands.SweepCommand():
                return self._request_sweep()
            case commands.PauseCommand():
                return self._pause_sweeps(command.hours)
            case commands.ResumeCommand():
                return self._resume_sweeps()
            case commands.AcknowledgeCommand():
                return self._acknowledge_alert(command.alert)
            case commands.ThumbnailCommand():
                return self._build_thumbnail()
            case commands.AuditCommand():
                return self._collect_audit_crops(command.night.isoformat())
            case commands.CorrectionsCommand():
                return self._save_corrections(command)
            case commands.ResendCommand():
                return self._resend_nights(command)
            case commands.ReviewCommand():
                return self._apply_reviews(command)
            case commands.SampleCommand():
                return self._queue_sample(command)
            case commands.SendReviewsCommand():
                return self._queue_reviews(command)
            case commands.DoctorCommand():
                return self._run_doctor()
            case commands.LogCommand():
                return self._report_log(command.line_count)

    def _run_doctor(self) -> CommandResult:
        diagnostics = self._diagnostics.run_doctor()
        failed_count = sum(diagnostic.status == "failed" for diagnostic in diagnostics)
        lines = self._diagnostics.prepare_lines(diagnostic.format_line() for diagnostic in diagnostics)
        text = f"{failed_count} of {len(diagnostics)} checks failed."
        return CommandResult(text, {"lines": lines, "failed": failed_count})

    def _report_log(self, line_count: int) -> CommandResult:
        lines = self._diagnostics.prepare_lines(self._diagnostics.get_log_lines(line_count))
        return CommandResult(f"The last {format_count(len(lines), 'line')} of the log.", {"lines": lines})

    def _report_status(self) -> CommandResult:
        health = self._health_monitor.report_health(self._clock.get_time_s())
        progress = self._scheduler_state.get_progress()
        night = self._result_queries.get_latest_night_message()
        data = {
            "health": health.to_dict() if health else None,
            "night": night.to_dict() if night else None,
            "stops_done": progress.stops_done if progress else None,
        }
        if progress is None:
            return CommandResult("No sweep is in progress.", data)
        return CommandResult(f"Sweeping: stop {progress.stops_done} of {progress.stops_planned}.", data)

    def _request_sweep(self) -> CommandResult:
        paused_until_s = self._scheduler_state.paused_until_s
        if paused_until_s > self._clock.get_time_s():
            until = self._format_local_time(paused_until_s)
            raise TrapdError(f"The station is paused until {until}. Send `resume` first.")
        if self._scheduler_state.get_progress() is not None:
            raise TrapdError("A sweep is already in progress.")
        self._scheduler_state.sweep_requested = True
        return CommandResult("A sweep starts once the lamp is warm.")

    def _pause_sweeps(self, hours: float) -> CommandResult:
        until_s = self._clock.get_time_s() + 3600 * hours
        self._set_paused_until(until_s)
        until = self._format_local_time(until_s)
        return CommandResult(f"Paused until {until}. A sweep in progress runs to its end.")

    def _resume_sweeps(self) -> CommandResult:
        self._set_paused_until(0)
        return CommandResult("Resumed.")

    def _set_paused_until(self, until_s: float) -> None:
        with self._database.transaction() as connection:
            state.save_paused_until_s(connection, until_s)
        self._health_monitor.report_health(self._clock.get_time_s())
        self._scheduler_state.paused_until_s = until_s
        self._scheduler_state.sweep_requested = False

    def _acknowledge_alert(self, id_prefix: str) -> CommandResult:
        active_alerts = self._result_queries.list_active_alerts(self._clock.get_time_s())
        matches = [alert.message for alert in active_alerts if alert.message.id.startswith(id_prefix)]
        if len(matches) != 1:
            raise TrapdError(
                f"The id prefix {id_prefix} matches {len(matches)} open alerts; expected exactly 1."
            )
        acknowledged_ids = [
            alert.message.id
            for alert in active_alerts
            if alert.is_acknowledged or alert.message.id == matches[0].id
        ]
        with self._database.transaction() as connection:
            state.save_acknowledged_alert_ids(connection, acknowledged_ids)
        self._health_monitor.report_health(self._clock.get_time_s())
        return CommandResult(f"Acknowledged: {matches[0].cause}")

    def _build_thumbnail(self) -> CommandResult:
        sweep = self._result_queries.get_latest_sweep_frames()
        mosaic = None
        for frame in sweep.frames if sweep else ():
            image = self._crop_provider.load_image(frame.image_path)
            if image is not None:
                mosaic = mosaic or Mosaic(self._get_mosaic_plan(image), THUMBNAIL_SIDE_PX)
                mosaic.add_frame((frame.x_mm, frame.z_mm), image)
        if sweep is None or mosaic is None:
            raise TrapdError("The station has no stored images.")
        data = {"sweep": sweep.sweep_id, "jpeg": _encode_base64_jpeg(mosaic.image, THUMBNAIL_JPEG_QUALITY)}
        return CommandResult(f"The plate at {self._format_local_time(sweep.started_s)}.", data)

    def _get_mosaic_plan(self, image: ImageArray) -> SweepPlan:
        """Return the plan. With no rig it follows `image`, since a directory's images have any size."""
        if self._plan.stops != (FIXED_STOP_MM,):
            return self._plan
        return plan_single_frame(Geometry(image.shape[1], image.shape[0], self._plan.geometry.px_per_mm))

    def _collect_audit_crops(self, night: str) -> CommandResult:
        self._review_service.start_audit(night)
        view = self._review_queries.load_night_view(night)
        pending_rows = view.audit.pending_rows if view.audit else []
        crops = {}
        for key in sorted(view.get_item(row).key for row in pending_rows):
            crop = self._crop_provider.get_crop(key)
            if crop is None:
                raise TrapdError(f"The images of {night} have been deleted.")
            crops[str(key)] = _encode_small_crop(crop.jpeg)
        data: dict[str, object] = {"labels": list(self._review_queries.get_labels()), "crops": crops}
        with self._database.read_snapshot() as connection:
            taxonomy = load_taxonomy(connection)
        if names := {label: info.chinese_name for label, info in taxonomy.items() if info.chinese_name}:
            data["chinese_names"] = names
        return CommandResult(f"The audit of {night} has {format_count(len(crops), 'insect')} to label.", data)

    def _save_corrections(self, command: commands.CorrectionsCommand) -> CommandResult:
        self._review_service.submit_annotations(command.annotations)
        return CommandResult(f"Saved {format_count(len(command.annotations), 'correction')}.")

    def _apply_reviews(self, command: commands.ReviewCommand) -> CommandResult:
        night = command.night.isoformat()
        receipt = self._office_review_service.apply_reviews(night, command.audit, command.reviews)
        return CommandResult(f"Received {format_count(len(command.reviews), 'review')}.", receipt.to_dict())

    def _queue_sample(self, command: commands.SampleCommand) -> CommandResult:
        request = SampleRequest(
            night=command.night,
            known_refs=frozenset(command.known_refs),
            extra_crop_count=command.extra_crop_count,
            label=command.label,
            needs_plate=command.needs_plate,
            id=command.request_id,
        )
        self._enqueue_sample(request)
        return CommandResult(f"The sample of {command.night} is queued.")

    def _queue_reviews(self, command: commands.SendReviewsCommand) -> CommandResult:
        self._enqueue_sample(BatchRequest(frozenset(command.known_page_digests), tuple(command.crop_refs)))
        return CommandResult("The reviews are queued.")

    def _resend_nights(self, command: commands.ResendCommand) -> CommandResult:
        """Enqueue the nights that are newer than the sender's, their open alerts, and all active alerts."""
        tonight = self._schedule.get_night(self._clock.get_time_s())
        with self._database.transaction() as connection:
            stored_nights = nights.list_night_messages(
                connection, command.first.isoformat(), command.last.isoformat()
            )
            newer_nights = [
                message
                for message in stored_nights
                if message.revision > command.known_revisions.get(message.night, 0)
            ]
            alerts_by_id = {
                alert.id: alert.message
                for message in newer_nights
                for alert in alerts.list_open_night_alerts(connection, str(message.night))
            }
            for active_alert in alerts.list_active_alerts(connection, tonight):
                alerts_by_id[active_alert.message.id] = active_alert.message
            for message in (*newer_nights, *alerts_by_id.values()):
                outbox.enqueue_message(connection, message)
        counts = f"{format_count(len(newer_nights), 'night')} and {format_count(len(alerts_by_id), 'alert')}"
        return CommandResult(f"Resending {counts}.", {"nights": len(newer_nights)})

    def _format_local_time(self, time_s: float) -> str:
        return self._schedule.to_local_time(time_s).isoformat(" ", "minutes")


def _encode_small_crop(jpeg: bytes) -> str:
    image = decode_image(jpeg)
    side_px = min(len(image), CROP_SIDE_PX)
    return _encode_base64_jpeg(resize_image(image, (side_px, side_px)), CROP_JPEG_QUALITY)


def _encode_base64_jpeg(image: ImageArray, quality: int) -> str:
    return b64encode(encode_jpeg(image, quality)).decode()
