"""Measures F1 on `live-plates/val` against the number of reviews, for a head refit and for fine-tuning.

python benchmarks/learning_curve.py DATA_DIRECTORY [--from BUNDLE] [--counts 50 100] [--methods head]

The stations' plates are composites of `train` specimens. Each is detected once, and the reviews are exported
without a daemon; fleet_learning.py runs one point through the daemons. A station alone has its own share of
the reviews. Each candidate is scored whether or not a station would accept it.
"""

import argparse
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from live_plates import Scorer, extract_release_starter
from processes import run_command
from site_plates import NIGHTS, PX_PER_MM, Plate, render_station_plates, review_detections
from trapd.adaptation.embedding_cache import EmbeddingCache
from trapd.adaptation.pooled import PoolSample, refit_pool
from trapd.bundles.bundle import Bundle, open_bundle
from trapd.core.labels import BUILTIN_TAXONOMY
from trapd.errors import TrapdError
from trapd.reports.coco_dataset import Capture, InsectLabel, StationInfo, create_dataset
from trapd.utils.arrays import Boxes
from trapd.vision.counter import InsectCounter
from trapd.vision.insect_crops import cut_crop, measure_crop
from trapd.vision.runtimes.cpu import get_default_thread_count

REVIEW_COUNTS = (500, 50, 100, 250, 1000)
NOISY_REVIEW_COUNT = 500
WRONG_LABEL_FRACTION = 0.1
METHODS = ("head", "fine-tune")
SCOPES = ("pooled", "noisy", "alone")


class Review(NamedTuple):
    sample: PoolSample
    box_mm: tuple[float, float]


class Trainer:
    def __init__(self, initial: Bundle, directory: Path, cache: EmbeddingCache, fit_options: str) -> None:
        self._initial = initial
        self._directory = directory
        self._cache = cache
        self._fit_options = fit_options

    def refit_head(self, reviews: Sequence[Review]) -> Bundle:
        samples = [review.sample for review in reviews]
        refit = refit_pool(self._initial, samples, thread_count=get_default_thread_count(), cache=self._cache)
        directory = Path(tempfile.mkdtemp(dir=self._directory))
        for name, content in refit.files.items():
            (directory / name).write_bytes(content)
        return open_bundle(directory)

    def fine_tune(self, reviews: Sequence[Review]) -> Bundle:
        directory = Path(tempfile.mkdtemp(dir=self._directory))
        with create_dataset(directory / "export", BUILTIN_TAXONOMY) as writer:
            for sample, box_mm in reviews:
                capture = Capture(StationInfo(sample.station_id), sample.night, time_s=None)
                writer.add_crop(capture, InsectLabel(sample.ref, sample.label, None), sample.crop, box_mm)
        run_command(
            f"trapd-train fit --from {self._initial.directory} export --out run {self._fit_options}",
            directory,
        )
        return open_bundle(directory / "run/bundle")


def collect_reviews(
    plates: Mapping[str, Sequence[Plate]], boxes: Mapping[str, Sequence[Boxes]], total_count: int
) -> list[Review]:
    """Return `total_count` true reviews, equally many of each station and night."""
    reviews = []
    for station_id in plates:
        for night, plate, boxes_px in zip(NIGHTS, plates[station_id], boxes[station_id], strict=True):
            labels = review_detections(plate, boxes_px, total_count // (len(plates) * len(NIGHTS)))
            for index, label in labels.items():
                crop = cut_crop(plate.image, boxes_px[index], PX_PER_MM)
                sample = PoolSample(station_id, night.isoformat(), f"{night}:{index}", label, crop)
                reviews.append(Review(sample, measure_crop(boxes_px[index], PX_PER_MM).box_mm))
    return reviews


def corrupt_labels(reviews: Sequence[Review]) -> list[Review]:
    """Give `WRONG_LABEL_FRACTION` of `reviews` a random other label."""
    rng = np.random.default_rng(0)
    labels = sorted({review.sample.label for review in reviews})
    corrupted = list(reviews)
    for row in rng.permutation(len(reviews))[: round(WRONG_LABEL_FRACTION * len(reviews))].tolist():
        sample = reviews[row].sample
        label = str(rng.choice([label for label in labels if label != sample.label]))
        corrupted[row] = reviews[row]._replace(sample=sample._replace(label=label))
    return corrupted


def list_review_sets(reviews: Sequence[Review], scopes: Sequence[str]) -> dict[str, list[Review]]:
    review_sets = {}
    if "pooled" in scopes:
        review_sets["pooled"] = list(reviews)
    if "noisy" in scopes and len(reviews) == NOISY_REVIEW_COUNT:
        review_sets[f"pooled, {WRONG_LABEL_FRACTION:.0%} wrong"] = corrupt_labels(reviews)
    if "alone" in scopes:
        for review in reviews:
            review_sets.setdefault(f"{review.sample.station_id} alone", []).append(review)
    return review_sets


def format_result(
    train: Callable[[Sequence[Review]], Bundle], reviews: Sequence[Review], scorer: Scorer
) -> str:
    try:
        return f"F1 {scorer.measure_f1(train(reviews)):.3f}"
    except (TrapdError, SystemExit) as error:
        return f"no model: {str(error).splitlines()[-1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument(
        "--from", dest="initial_directory", type=Path, help="default: release 0.1.0's starter"
    )
    parser.add_argument("--counts", type=int, nargs="+", default=REVIEW_COUNTS, help="multiples of 50")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--scopes", nargs="+", choices=SCOPES, default=SCOPES)
    parser.add_argument("--fit-options", default="", help="further options of `trapd-train fit`")
    parser.add_argument(
        "--results", type=Path, help="a directory that keeps each point, so that a run resumes"
    )
    arguments = parser.parse_args()
    scorer = Scorer(arguments.data_directory)
    with tempfile.TemporaryDirectory() as name, EmbeddingCache(Path(name, "embeddings")) as cache:
        initial = open_bundle((arguments.initial_directory or extract_release_starter(Path(name))).resolve())
        print(f"{initial.id}: F1 {scorer.measure_f1(initial):.3f}", flush=True)
        counter = InsectCounter(initial)
        plates = render_station_plates(arguments.data_directory)
        boxes = {
            station_id: [counter.count_insects(plate.image, PX_PER_MM).boxes_px for plate in station_plates]
            for station_id, station_plates in plates.items()
        }
        results_directory = arguments.results or Path(name)
        results_directory.mkdir(parents=True, exist_ok=True)
        trainer = Trainer(initial, Path(name), cache, arguments.fit_options)
        points = [
            (method, count, scope, reviews)
            for count in arguments.counts
            for scope, reviews in list_review_sets(
                collect_reviews(plates, boxes, count), arguments.scopes
            ).items()
            for method in arguments.methods
        ]
        for method, count, scope, reviews in sorted(
            points, key=lambda point: (point[0] != "head", "alone" in point[2])
        ):
            path = results_directory / f"{method} {count} {scope}.txt"
            if not path.exists():
                train = trainer.refit_head if method == "head" else trainer.fine_tune
                path.write_text(format_result(train, reviews, scorer))
            print(f"{method:10}{count:5} reviews  {scope:20}{path.read_text()}", flush=True)


if __name__ == "__main__":
    main()
