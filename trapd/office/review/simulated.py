"""Builds the sample that a station would send of one image, for a simulated county."""

from collections import Counter

import numpy as np

from trapd.core.audit import AUDIT_SIZE
from trapd.core.detections import Detections
from trapd.core.records import WITHDRAWN, ObservationRef
from trapd.mqtt.messages import NightMessage
from trapd.mqtt.samples import (
    AuditDraw,
    NightSample,
    PlateInfo,
    SampleInsect,
    SampleSummary,
    format_insect_ref,
)
from trapd.office.db import OfficeDatabase
from trapd.utils.arrays import ImageArray
from trapd.vision.insect_crops import cut_crop, measure_crop
from trapd.vision.sample_images import PLATE_SIDE_PX, MarkedPlate, attach_images, draw_rings
from trapd.vision.transforms import rescale_image

_MAX_SAMPLE_BYTES = 480_000


def store_simulated_sample(
    database: OfficeDatabase,
    message: NightMessage,
    image: ImageArray,
    px_per_mm: float,
    detections: Detections,
    now_s: float,
) -> None:
    """Store `detections` in `image` as the sample of `message`'s night, in the caller's transaction."""
    labels = list(message.counts)
    sweep_id = f"simulated-{message.night}"
    rows = np.random.default_rng(0).permutation(len(detections.labels))[:AUDIT_SIZE].tolist()
    rows_by_ref = {format_insect_ref(ObservationRef(sweep_id, row)): row for row in rows}
    insects = [_describe_insect(ref, detections, row, px_per_mm) for ref, row in rows_by_ref.items()]
    draw = None
    if insects:
        draw = AuditDraw(
            id=sweep_id,
            model=message.model or "simulated",
            sweep_count=message.effort.sweeps,
            digest="simulated",
            stratum_sizes=Counter(detections.labels),
            predicted_labels={insect.ref: insect.model_label for insect in insects},
        )
    summary = SampleSummary(
        database_id=message.database_id or "simulated",
        journal_position=0,
        revision=message.revision,
        labels=labels,
        insect_count=len(detections.labels),
        audit=draw,
    )
    crops = {ref: cut_crop(image, detections.boxes_px[row], px_per_mm) for ref, row in rows_by_ref.items()}
    scale = min(PLATE_SIDE_PX / max(image.shape[:2]), 1)
    info = PlateInfo(started_s=message.time.timestamp(), labels=labels)
    plate = MarkedPlate(rescale_image(image, scale), scale * px_per_mm, info)
    draw_rings(plate.image, scale * detections.boxes_px, [labels.index(label) for label in detections.labels])
    sample = attach_images(NightSample(summary=summary, insects=insects), crops, plate, _MAX_SAMPLE_BYTES)
    database.samples.save_sample(message.station, message.night.isoformat(), sample, now_s)


def _describe_insect(ref: str, detections: Detections, row: int, px_per_mm: float) -> SampleInsect:
    layout = measure_crop(detections.boxes_px[row], px_per_mm)
    return SampleInsect(
        ref=ref,
        model_label=detections.labels[row],
        confidence=float(detections.scores[row]),
        is_counted=True,
        annotation=WITHDRAWN,
        box_mm=layout.box_mm,
        crop_side_mm=layout.side_mm,
    )
