"""Builds a batch of the station's reviews for the office. It only reads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache, partial
from itertools import islice
from sqlite3 import Connection

from trapd.core.records import KEYS_PER_SWEEP, WITHDRAWN, ObservationRef
from trapd.mqtt.review_batches import (
    MAX_PAGE_COUNT,
    MAX_REVIEWS_PER_PAGE,
    BatchPage,
    ReviewBatch,
    StationAudit,
    StationReview,
)
from trapd.mqtt.samples import MAX_TIME_S, SampleImage, format_insect_ref, parse_insect_ref
from trapd.mqtt.validation import MAX_NIGHT, MIN_NIGHT
from trapd.station.db import review_pages, reviews, state, sweeps
from trapd.station.db.review_pages import StoredAnnotation
from trapd.vision.sample_images import compress_crop, measure_image, measure_sample


@dataclass(frozen=True)
class BatchRequest:
    known_page_digests: frozenset[str] = frozenset()
    crop_refs: tuple[str, ...] = ()


def build_review_batch(
    connection: Connection, request: BatchRequest, label_groups: Mapping[str, str], max_bytes: int
) -> ReviewBatch:
    """Return the pages that the office lacks and then the requested crops, up to about `max_bytes`."""
    pages = {page.digest: page for page in islice(_build_pages(connection), MAX_PAGE_COUNT)}
    known_digests = [digest for digest in pages if digest in request.known_page_digests]
    new_pages = {}
    remaining_bytes = max_bytes
    for digest, page in pages.items():
        if digest not in request.known_page_digests and remaining_bytes > 0:
            new_pages[digest] = page
            remaining_bytes -= measure_sample(page)
    is_complete = len(known_digests) + len(new_pages) == len(pages)
    return ReviewBatch(
        database_id=state.load_database_identity(connection).id,
        journal_position=state.load_journal_position(connection),
        review_digest=review_pages.compute_review_digest(connection) if is_complete else None,
        page_digests=[*known_digests, *new_pages],
        pages=list(new_pages.values()),
        label_groups=dict(label_groups),
        crops=_load_crops(connection, request.crop_refs, remaining_bytes),
    )


def _build_pages(connection: Connection) -> Iterator[BatchPage]:
    """Yield the pages of each night, the latest night first. An undated night waits for its date."""
    reviews_by_night = _load_reviews(connection)
    for night in sorted(reviews_by_night, reverse=True):
        if not MIN_NIGHT.isoformat() <= night <= MAX_NIGHT.isoformat():
            continue
        night_reviews = reviews_by_night[night]
        for start in range(0, len(night_reviews), MAX_REVIEWS_PER_PAGE):
            yield BatchPage(
                night=date.fromisoformat(night),
                reviews=night_reviews[start : start + MAX_REVIEWS_PER_PAGE],
                audit=_load_audit(connection, night) if start == 0 else None,
            )


def _load_reviews(connection: Connection) -> dict[str, list[StationReview]]:
    """Return the reviews by night. If an insect has several annotations, all but the latest are withdrawn."""
    annotations = review_pages.list_annotations(connection)
    latest_keys = set(
        {annotation.origin_key or annotation.key: annotation.key for annotation in annotations}.values()
    )
    load_geometry = cache(partial(sweeps.load_geometry, connection))
    reviews_by_night = defaultdict(list)
    for annotation in annotations:
        review = _describe_annotation(
            annotation if annotation.key in latest_keys else annotation._replace(label=WITHDRAWN),
            load_geometry(annotation.sweep_number).px_per_mm,
        )
        reviews_by_night[annotation.night].append(review)
    return reviews_by_night


def _describe_annotation(annotation: StoredAnnotation, px_per_mm: float) -> StationReview:
    return StationReview(
        ref=format_insect_ref(ObservationRef(annotation.sweep_id, annotation.observation_index)),
        annotation=annotation.label,
        model_label=annotation.model_label,
        seen_s=round(min(max(annotation.seen_s, 0), MAX_TIME_S)),
        position_mm=(round(annotation.x_mm, 1), round(annotation.z_mm, 1)),
        box_mm=(round(annotation.width_px / px_per_mm, 2), round(annotation.height_px / px_per_mm, 2)),
        is_duplicate_box=bool(annotation.is_duplicate_box),
    )


def _load_audit(connection: Connection, night: str) -> StationAudit | None:
    """Return the night's audit, unless a recount has dissociated it from its model."""
    audit = reviews.load_audit(connection, night)
    if audit is None or not audit.model_id:
        return None
    find_sweep = cache(partial(sweeps.find_sweep_by_number, connection))
    predicted_labels = {
        format_insect_ref(ObservationRef(sweep.id, key % KEYS_PER_SWEEP)): label
        for key, label in audit.sample.items()
        if (sweep := find_sweep(key // KEYS_PER_SWEEP))
    }
    return StationAudit(
        model=audit.model_id, stratum_sizes=audit.stratum_sizes, predicted_labels=predicted_labels
    )


def _load_crops(
    connection: Connection, refs: Sequence[str], max_bytes: float
) -> dict[str, SampleImage | None]:
    crops: dict[str, SampleImage | None] = {}
    remaining_bytes = max_bytes
    for ref in refs:
        if remaining_bytes <= 0:
            break
        sweep_id, index = parse_insect_ref(ref)
        sweep = sweeps.find_sweep(connection, sweep_id)
        crop = reviews.load_crop(connection, sweep.number * KEYS_PER_SWEEP + index) if sweep else None
        image = compress_crop(crop) if crop else None
        crops[ref] = image
        remaining_bytes -= measure_image(image) if image else 0
    return crops
