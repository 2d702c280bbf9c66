"""The station's `ReviewBackend`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from functools import cache

from flask import url_for

from trapd.core.audit import AUDIT_SIZE
from trapd.core.night_counts import UNREVIEWED
from trapd.core.night_view import NightView
from trapd.core.records import KEYS_PER_SWEEP, WITHDRAWN
from trapd.i18n import LocalizedError
from trapd.mqtt.messages import NightMessage
from trapd.station.results.queries import ResultQueries
from trapd.station.review.crops import CropProvider
from trapd.station.review.queries import ReviewQueries
from trapd.station.review.service import AnnotationConflictError, ReviewService
from trapd.web.backend import (
    AnnotationResult,
    AuditPage,
    Insect,
    InsectKey,
    ReviewFilter,
    ReviewPage,
    SweepLink,
)


class StationReviewBackend:
    """Serves the shared views from the station's database, whose insect keys are integers."""

    def __init__(
        self,
        station_id: str,
        result_queries: ResultQueries,
        review_queries: ReviewQueries,
        review_service: ReviewService,
        crop_provider: CropProvider,
    ) -> None:
        self._station_id = station_id
        self._result_queries = result_queries
        self._review_queries = review_queries
        self._review_service = review_service
        self._crop_provider = crop_provider

    def list_nights(self) -> list[date]:
        return [date.fromisoformat(night) for night in self._result_queries.get_night_statuses()]

    def list_season_messages(self, year: int | None) -> list[NightMessage]:
        return self._result_queries.list_season_messages(year)

    def accepts_annotations(self) -> bool:
        return True

    def find_latest_observed_night(self) -> str | None:
        statuses = self._result_queries.get_night_statuses()
        return max((night for night, status in statuses.items() if status != "missed"), default=None)

    def load_review_page(self, night: str, review_filter: ReviewFilter) -> ReviewPage | None:
        if self._result_queries.get_night(night) is None:
            return None
        view = self._review_queries.load_night_view(night)
        tracks = view.tracks
        rows = view.get_review_order()
        if review_filter.label:
            # A label that the night lacks gets an index that no track has.
            label_index = [*tracks.labels, review_filter.label].index(review_filter.label)
            rows = rows[tracks.label_indices[rows] == label_index]
        is_reviewed = tracks.annotations[rows] != UNREVIEWED
        matching_rows = rows[is_reviewed == review_filter.is_reviewed]
        page_end = review_filter.offset + review_filter.limit
        return ReviewPage(
            labels=list_labels(view, self._review_queries),
            insects=self._list_insects(view, matching_rows[review_filter.offset : page_end].tolist()),
            has_next_page=page_end < len(matching_rows),
            unreviewed_count=int((~is_reviewed).sum()),
            reviewed_count=int(is_reviewed.sum()),
            reference_sweep=build_reference_link(view),
        )

    def load_audit_page(self, night: str) -> AuditPage | None:
        if self._result_queries.get_night(night) is None:
            return None
        view = self._review_queries.load_night_view(night)
        audit = view.audit
        sweeps = view.accumulator.sweeps
        return AuditPage(
            labels=list_labels(view, self._review_queries),
            sample=self._list_insects(view, [track.row for track in audit.sample]) if audit else None,
            is_stale=audit is not None and audit.is_stale,
            has_new_predictions=audit is not None and not audit.is_same_model,
            is_model_active=not sweeps or sweeps[-1].model.id == self._review_queries.get_model_id(),
            next_sample_size=min(AUDIT_SIZE, int(view.tracks.in_counted_set.sum())),
        )

    def load_crop_jpeg(self, key: InsectKey) -> bytes | None:
        database_key = self._find_database_key(key, self._find_sweep_number)
        crop = None if database_key is None else self._crop_provider.get_crop(database_key)
        return crop.jpeg if crop else None

    def load_frame_jpeg(self, sweep_id: str, frame_index: int) -> bytes | None:
        path = self._crop_provider.get_frame_path(sweep_id, frame_index)
        return path.read_bytes() if path else None

    def start_audit(self, night: str) -> None:
        self._review_service.start_audit(night)

    def submit_annotations(
        self, labels_by_key: Mapping[InsectKey, str | None], expected_labels: Mapping[InsectKey, str | None]
    ) -> AnnotationResult:
        keys = self._resolve_keys(labels_by_key)
        try:
            removed_keys = self._review_service.submit_annotations(
                {database_key: labels_by_key[key] for database_key, key in keys.items()},
                {database_key: expected_labels.get(key, WITHDRAWN) for database_key, key in keys.items()},
            )
        except AnnotationConflictError as conflict:
            return AnnotationResult(
                removed_keys=[keys[key] for key in conflict.removed_keys],
                conflict=conflict,
                current_labels={keys[key]: label for key, label in conflict.current_labels.items()},
            )
        return AnnotationResult([keys[key] for key in removed_keys])

    def _resolve_keys(self, keys: Iterable[InsectKey]) -> dict[int, InsectKey]:
        """Return `keys` by database key. Raise LocalizedError for one of another station or sweep."""
        find_sweep_number = cache(self._find_sweep_number)
        resolved_keys = {}
        for key in keys:
            database_key = self._find_database_key(key, find_sweep_number)
            if database_key is None:
                raise LocalizedError("There is no insect {key}. Load the page again.", key=key)
            resolved_keys[database_key] = key
        return resolved_keys

    def _find_sweep_number(self, sweep_id: str) -> int | None:
        sweep = self._review_queries.find_sweep(sweep_id)
        return sweep.number if sweep else None

    def _find_database_key(
        self, key: InsectKey, find_sweep_number: Callable[[str], int | None]
    ) -> int | None:
        if key.station_id != self._station_id or key.index >= KEYS_PER_SWEEP:
            return None
        sweep_number = find_sweep_number(key.sweep_id)
        return None if sweep_number is None else sweep_number * KEYS_PER_SWEEP + key.index

    def _list_insects(self, view: NightView, rows: Sequence[int]) -> list[Insect]:
        is_counted = view.tracks.in_counted_set | view.tracks.is_added
        items = [view.get_item(row) for row in rows]
        layouts = self._crop_provider.get_crop_layouts(item.key for item in items)
        return [
            Insect(
                key=InsectKey(self._station_id, *view.get_origin_ref(row)),
                label=item.label,
                state=item.state,
                model_label=item.model_label,
                confidence=item.confidence,
                is_counted=bool(is_counted[row]),
                layout=layout,
            )
            for row, item, layout in zip(rows, items, layouts, strict=True)
        ]


def build_reference_link(view: NightView) -> SweepLink | None:
    """Return a link to the reference sweep of a night that is counted as a live plate."""
    if view.tracks.plate_kind != "live" or not view.accumulator.sweeps:
        return None
    sweep = view.accumulator.sweeps[view.tracks.reference_sweep]
    return SweepLink(url_for("sweep.show_sweep", sweep_id=sweep.id), sweep.run.started_s)


def list_labels(view: NightView, review_queries: ReviewQueries) -> list[str]:
    """Return the night's labels, followed by any other label that a technician can assign."""
    return list(view.tracks.groups | review_queries.get_labels())
