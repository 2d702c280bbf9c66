"""A pool of drawn crops, and a model that calls every one of them another insect."""

from datetime import date

import cv2
import numpy as np

from support.bundle_variants import STARTER, write_bundle
from trapd.bundles.bundle import open_bundle
from trapd.mqtt.review_batches import BatchPage, ReviewBatch, StationAudit, StationReview
from trapd.mqtt.samples import SampleImage
from trapd.vision.head import Head
from trapd.vision.image_io import encode_jpeg

LABELS = ("brown", "other_insect")


def write_naive_bundle(directory):
    head = Head.from_file(STARTER, "head.npz")
    bias = 2 * np.array([name == "other_insect" for name in STARTER.manifest.label_names], np.float32)
    return open_bundle(write_bundle(directory, {"head.npz": Head(head.weight / 1000, bias).to_bytes()}))


def draw_crop(label, seed):
    """Return a ring for `brown`, a cross for `moth`, and a thin ellipse for any other label."""
    rng = np.random.default_rng(seed)
    image = rng.normal(200, 2, (80, 80, 3)).astype(np.uint8)
    color = rng.integers(30, 70, 3).tolist()
    if label == "brown":
        cv2.circle(image, (40, 40), 11, color, 4)
    elif label == "moth":
        cv2.drawMarker(image, (40, 40), color, cv2.MARKER_CROSS, 50, 9)
    else:
        cv2.ellipse(image, (40, 40), (16, 2), rng.uniform(0, 180), 0, 360, color, -1)
    return SampleImage(jpeg=encode_jpeg(image), px_per_mm=10)


def add_reviews(office, station_id, night, labels, audit_model=None, label_groups=None, crops=None):
    """Store a batch with a review for each of `labels`, and return their refs. All were `other_insect`."""
    refs = [f"{station_id}-{night}:{index}" for index in range(len(labels))]
    reviews = [
        StationReview(
            ref=ref, annotation=label, model_label="other_insect", seen_s=0, position_mm=(0, 0), box_mm=(4, 2)
        )
        for ref, label in zip(refs, labels, strict=True)
    ]
    audit = audit_model and StationAudit(
        model=audit_model,
        stratum_sizes={"other_insect": 10 * len(refs)},
        predicted_labels=dict.fromkeys(refs, "other_insect"),
    )
    crops = crops or [draw_crop(label, list(ref.encode())) for ref, label in zip(refs, labels, strict=True)]
    batch = ReviewBatch(
        database_id="test",
        journal_position=0,
        review_digest=None,
        page_digests=[],
        pages=[BatchPage(night=date.fromisoformat(night), reviews=reviews, audit=audit)],
        label_groups=label_groups or {},
        crops=dict(zip(refs, crops, strict=True)),
    )
    with office.database.transaction():
        office.database.review_batches.save_batch(station_id, batch)
    return refs
