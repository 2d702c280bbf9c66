"""Measures `trapd fleet adapt` on a simulated pool of 12 stations, with a warm and with a cold cache.

Usage: python benchmarks/pool_speed.py [REVIEW_COUNT] [BUNDLE]

Only `DISTINCT_CROP_COUNT` crops are really embedded, which gives the cold cost. The other reviews get noisy
copies of their embeddings.
"""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path

import cv2
import numpy as np

from trapd.adaptation.embeddings import load_embeddings
from trapd.bundles.bundle import Bundle, open_bundle
from trapd.core.records import Crop
from trapd.mqtt.review_batches import BatchPage, ReviewBatch, StationReview
from trapd.mqtt.samples import SampleImage
from trapd.office.db import initialize_database, open_database
from trapd.office.fleet.learning import open_cache
from trapd.utils.arrays import Floats
from trapd.vision.crop_classifier import ClassifierStage, load_stages
from trapd.vision.image_io import encode_jpeg
from trapd.vision.runtimes.cpu import CpuRuntime

STATION_COUNT = 12
REVIEWS_PER_NIGHT = 100
DISTINCT_CROP_COUNT = 100
PX_PER_MM = 12


def draw_crops(label_count: int) -> list[Crop]:
    """Return ellipses whose width depends on their index modulo `label_count`."""
    rng = np.random.default_rng(0)
    crops = []
    for index in range(DISTINCT_CROP_COUNT):
        image = rng.normal(190, 4, (96, 96, 3)).astype(np.uint8)
        axes_px = (22, 3 + 3 * (index % label_count))
        cv2.ellipse(image, (48, 48), axes_px, rng.uniform(0, 180), 0, 360, (50, 70, 90), -1)
        crops.append(Crop(encode_jpeg(image, 92), PX_PER_MM))
    return crops


def store_reviews(state_dir: Path, crops: Sequence[Crop], labels: Sequence[str]) -> None:
    initialize_database(state_dir)
    with open_database(state_dir) as database, database.transaction():
        for page_index, start in enumerate(range(0, len(crops), REVIEWS_PER_NIGHT)):
            week, station_index = divmod(page_index, STATION_COUNT)
            images = {
                f"sweep-{page_index}:{index}": SampleImage(jpeg=crop.jpeg, px_per_mm=crop.px_per_mm)
                for index, crop in enumerate(crops[start : start + REVIEWS_PER_NIGHT])
            }
            reviews = [
                StationReview(
                    ref=ref,
                    annotation=labels[index % len(labels)],
                    model_label=labels[0],
                    seen_s=0,
                    position_mm=(0, 0),
                    box_mm=(4, 2),
                )
                for index, ref in enumerate(images)
            ]
            batch = ReviewBatch(
                database_id="simulated",
                journal_position=0,
                review_digest=None,
                page_digests=[],
                pages=[BatchPage(night=date(2026, 5, 1) + timedelta(weeks=week), reviews=reviews)],
                label_groups={},
                crops=dict(images),
            )
            database.review_batches.save_batch(f"station-{station_index}", batch)


def fill_cache(state_dir: Path, bundle: Bundle, stage: ClassifierStage, crops: Sequence[Crop]) -> None:
    distinct = crops[:DISTINCT_CROP_COUNT]
    start_s = time.process_time()
    embeddings = load_embeddings(bundle, stage, distinct, augment=False, cache=None)
    cold_s = (time.process_time() - start_s) * len(crops) / len(distinct)
    print(f"Cold cache, {stage.graph.file}: {cold_s:.0f} s of CPU more, extrapolated", flush=True)
    rows_by_jpeg = {crop.jpeg: row for row, crop in enumerate(distinct)}
    rng = np.random.default_rng(0)

    def copy_embeddings(selected: Sequence[Crop]) -> Floats:
        copies = embeddings[[rows_by_jpeg[crop.jpeg] for crop in selected]]
        noisy: Floats = copies + rng.standard_normal(copies.shape, np.float32) * embeddings.std(axis=0)
        return noisy

    with open_cache(state_dir) as cache:
        cache.load_embeddings(bundle, stage.graph, crops, False, copy_embeddings)


def main() -> None:
    review_count = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
    bundle = open_bundle(Path(sys.argv[2]) if len(sys.argv) > 2 else None)
    labels = bundle.manifest.label_names
    distinct = draw_crops(len(labels))
    # A slightly different scale gives each crop its own entry in the cache.
    crops = [
        Crop(distinct[index % len(distinct)].jpeg, PX_PER_MM + index * 1e-6) for index in range(review_count)
    ]
    with tempfile.TemporaryDirectory() as directory:
        state_dir = Path(directory)
        store_reviews(state_dir, crops, labels)
        for stage in load_stages(bundle, CpuRuntime(bundle, bundle.cpu_runtime, thread_count=1)):
            fill_cache(state_dir, bundle, stage, crops)
        config_path = state_dir / "office.toml"
        config_path.write_text(
            f'[office]\nstate_dir = "{state_dir}"\ntimezone = "UTC"\n\n[mqtt]\nhost = "unused.invalid"\n'
        )
        executable = Path(sys.executable).with_name("trapd")
        command: list[str | Path] = [executable, "fleet", "adapt", "--config", config_path]
        start_s = time.monotonic()
        subprocess.run([*command, "--from", bundle.directory], check=True)
        elapsed_s = time.monotonic() - start_s
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = usage.ru_utime + usage.ru_stime
    print(f"Warm cache: {elapsed_s:.0f} s, {cpu_s:.0f} s of CPU, {usage.ru_maxrss / 1000:.0f} MB")


if __name__ == "__main__":
    main()
