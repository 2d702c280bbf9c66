"""Builds a night's sample for the office. It only reads: the audit is stored once someone starts it."""

from dataclasses import dataclass
from datetime import date
from itertools import islice
from sqlite3 import Connection

from trapd.core.night_view import NightView
from trapd.core.records import Crop
from trapd.errors import TrapdError
from trapd.mqtt.review_batches import ReviewBatch
from trapd.mqtt.samples import (
    MAX_SAMPLE_INSECTS,
    AuditDraw,
    NightSample,
    SampleInsect,
    SampleSummary,
    format_insect_ref,
)
from trapd.station.db import nights, reviews, state
from trapd.station.db.database import Database
from trapd.station.review.audit_draws import draw_audit
from trapd.station.review.batch_builder import BatchRequest, build_review_batch
from trapd.station.review.crops import CropProvider, read_crop_layout
from trapd.station.review.plate_image import draw_marked_plate
from trapd.station.review.queries import ReviewQueries
from trapd.vision.sample_images import attach_images


@dataclass(frozen=True)
class SampleRequest:
    night: date
    # The insects whose crops the office has. The sample states them without their crops.
    known_refs: frozenset[str] = frozenset()
    # How many crops to add to the audit's, and the label that they must have, if any.
    extra_crop_count: int = 0
    label: str = ""
    needs_plate: bool = True
    # None for the sample that follows each night.
    id: str | None = None


class SampleBuilder:
    def __init__(self, database: Database, queries: ReviewQueries, crop_provider: CropProvider) -> None:
        self._database = database
        self._queries = queries
        self._crop_provider = crop_provider

    def build_sample(self, request: SampleRequest, max_bytes: int) -> NightSample:
        """Return the sample. Raise TrapdError if the night has no sweep."""
        night = request.night.isoformat()
        with self._database.read_snapshot() as connection:
            view = self._queries.read_night_view(connection, night)
            summary = self._build_summary(connection, night, view)
            rows_by_ref = _select_rows(view, summary.audit, request)
            insects = [_describe_insect(connection, view, ref, row) for ref, row in rows_by_ref.items()]
            keys_by_ref = {
                ref: int(view.tracks.origin_keys[row])
                for ref, row in rows_by_ref.items()
                if ref not in request.known_refs
            }
            crops = self._read_crops(connection, keys_by_ref)
            plate = draw_marked_plate(connection, view, self._crop_provider) if request.needs_plate else None
        sample = NightSample(summary=summary, insects=insects, request_id=request.id)
        return attach_images(sample, crops, plate, max_bytes)

    def build_payload(
        self, request: SampleRequest | BatchRequest, max_bytes: int
    ) -> NightSample | ReviewBatch:
        if isinstance(request, SampleRequest):
            return self.build_sample(request, max_bytes)
        with self._database.read_snapshot() as connection:
            return build_review_batch(connection, request, self._queries.read_labels(connection), max_bytes)

    def _build_summary(self, connection: Connection, night: str, view: NightView) -> SampleSummary:
        message = nights.load_night_message(connection, night)
        if message is None or not view.accumulator.sweeps:
            raise TrapdError(f"The station has no sweep of {night}.")
        stored_audit = reviews.load_audit(connection, night)
        is_stale = view.audit is not None and view.audit.is_stale
        return SampleSummary(
            database_id=state.load_database_identity(connection).id,
            journal_position=state.load_journal_position(connection),
            revision=message.revision,
            labels=list(view.tracks.groups | self._queries.read_labels(connection)),
            insect_count=len(_list_candidate_rows(view)),
            audit=draw_audit(view, stored_audit),
            is_audit_started=view.audit is not None and not is_stale,
            stale_audit_model=stored_audit.model_id if stored_audit and is_stale else None,
        )

    def _read_crops(self, connection: Connection, keys_by_ref: dict[str, int]) -> dict[str, Crop]:
        """Return the crops that are available, in the order of `keys_by_ref`."""
        # Key order is frame order, so each frame is decoded once.
        crops = {key: self._crop_provider.read_crop(connection, key) for key in sorted(keys_by_ref.values())}
        return {ref: crop for ref, key in keys_by_ref.items() if (crop := crops[key])}


def _list_candidate_rows(view: NightView) -> list[int]:
    """Return the rows in review order, without the insects that technicians added.

    Those need no review, and after a restore their indices may belong to other insects.
    """
    return [row for row in view.get_review_order().tolist() if view.tracks.confidence[row]]


def _select_rows(view: NightView, audit: AuditDraw | None, request: SampleRequest) -> dict[str, int]:
    """Return the rows of the audit, of the known insects and of the extra ones, by insect."""
    tracks = view.tracks
    rows_by_ref = {format_insect_ref(view.get_origin_ref(row)): row for row in range(len(tracks.origin_keys))}
    selected = {ref: rows_by_ref[ref] for ref in (audit.predicted_labels if audit else ())}
    candidate_rows = _list_candidate_rows(view)
    refs = list(rows_by_ref)
    selected |= {refs[row]: row for row in candidate_rows if refs[row] in request.known_refs}
    extra_rows = (
        row
        for row in candidate_rows
        if refs[row] not in selected and request.label in ("", tracks.labels[tracks.label_indices[row]])
    )
    extra_count = min(request.extra_crop_count, max(MAX_SAMPLE_INSECTS - len(selected), 0))
    return selected | {refs[row]: row for row in islice(extra_rows, extra_count)}


def _describe_insect(connection: Connection, view: NightView, ref: str, row: int) -> SampleInsect:
    tracks = view.tracks
    item = view.get_item(row)
    layout = read_crop_layout(connection, item.key)
    return SampleInsect(
        ref=ref,
        model_label=item.model_label or item.label,
        confidence=round(item.confidence, 3),
        is_counted=bool(tracks.in_counted_set[row] or tracks.is_added[row]),
        annotation=item.annotation,
        box_mm=layout.box_mm,
        crop_side_mm=layout.side_mm,
    )
