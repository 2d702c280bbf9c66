"""A station refuses a worse candidate, and accepts an equal or a better one."""

import math
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from compatibility.release import FIXTURES
from support.bundle_variants import STARTER, write_bundle, write_with_detector, write_with_head
from trapd.adaptation.embeddings import load_original_heads
from trapd.adaptation.errors import ModelRejectedError
from trapd.adaptation.frame_comparison import ScaledImage
from trapd.adaptation.model_comparison import TimeLimits, compare_models
from trapd.adaptation.pipeline import LabeledCrop, create_adapted_bundle
from trapd.adaptation.review_comparison import compare_on_reviews
from trapd.bundles.bundle import open_bundle
from trapd.core.records import LabeledObservation
from trapd.mqtt.deployment import CountComparison
from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.counter import InsectCounter
from trapd.vision.image_io import read_image
from trapd.vision.insect_crops import cut_crop
from trapd.vision.runtimes.cpu import CpuRuntime

LABELS = STARTER.manifest.labels
PLATE = generate_plate(seed=3, size_mm=(130, 90))
TRUE_LABELS = [label for label, count in PLATE.true_counts.items() for _ in range(count)]
FRAMES = [ScaledImage(PLATE.image, PLATE.px_per_mm)]
NO_TIME_LIMITS = TimeLimits(math.inf, math.inf)
WRITERS = {
    "good": write_bundle,
    "equal": partial(write_with_head, bias_offsets={"brown": 0.3, "other_insect": -0.3}),
    "all_pests": partial(write_with_head, bias_offsets={"other_insect": -50}),
    "no_pests": partial(write_with_head, bias_offsets={"other_insect": 50}),
    "one_species": partial(write_with_head, bias_offsets={"brown": -50, "small_brown": -50}),
    "swapped": partial(write_with_head, rows=[1, 0, 2, 3, 4]),
    "rotated": partial(write_with_head, rows=[1, 2, 0, 3, 4]),
    "no_brown": partial(write_with_head, rows=slice(1, None), labels=LABELS[1:], errors=None),
    "insensitive": partial(write_with_detector, min_score=0.97),
    "duplicating": partial(write_with_detector, nms_iou_threshold=0.99),
    "moths": partial(
        write_bundle, labels=tuple(label.model_copy(update={"group": "moth"}) for label in LABELS)
    ),
    "regrouped": partial(write_bundle, labels=(LABELS[0].model_copy(update={"group": "other"}), *LABELS[1:])),
    "bycatch_in_group": partial(
        write_bundle, labels=tuple(label.model_copy(update={"group": "planthopper"}) for label in LABELS)
    ),
}


def create_counter(directory):
    bundle = open_bundle(directory)
    return InsectCounter(bundle, CpuRuntime(bundle, bundle.cpu_runtime, thread_count=1), fast=True)


def memoize_inference(counter):
    """Run `counter` once on each image and set of boxes, since many tests compare it on the same ones."""
    results = {}

    def call_once(method, image, px_per_mm, *boxes):
        key = (method.__name__, hash(image.tobytes()), *(array.tobytes() for array in boxes))
        if key not in results:
            results[key] = method(image, px_per_mm, *boxes)
        return results[key]

    counter.count_insects = partial(call_once, counter.count_insects)
    counter.classify_boxes = partial(call_once, counter.classify_boxes)
    return counter


@pytest.fixture(scope="module")
def get_counter(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundles")
    return cache(lambda name: memoize_inference(create_counter(WRITERS[name](directory / name))))


def build_reviews(relabeling=None):
    """Return a review of each insect on `PLATE`."""
    samples = []
    for key, (true_label, position_mm) in enumerate(zip(TRUE_LABELS, PLATE.positions_mm, strict=True)):
        label = (relabeling or {}).get(true_label, true_label)
        box_px = (np.tile(position_mm, 2) + np.array([-2, -2, 2, 2])) * PLATE.px_per_mm
        observation = LabeledObservation(key, label, "2027-07-01", False, *position_mm, 0, 0)
        samples.append(LabeledCrop(observation, label, cut_crop(PLATE.image, box_px, PLATE.px_per_mm), True))
    return samples


REVIEWS = build_reviews()
EVIDENCE = {"none": ([], []), "frames": ([], FRAMES), "reviews": (REVIEWS, []), "both": (REVIEWS, FRAMES)}


def get_rejection_code(active, candidate, samples, frames, time_limits=NO_TIME_LIMITS):
    try:
        compare_models(active, candidate, samples, lambda: frames, time_limits)
    except ModelRejectedError as error:
        return error.code
    return None


@pytest.mark.parametrize("evidence", EVIDENCE)
@pytest.mark.parametrize(
    ("name", "expected_code"),
    [
        ("equal", None),
        ("all_pests", "false_detections"),
        ("duplicating", "false_detections"),
        ("no_pests", "missed_insects"),
        ("insensitive", "missed_insects"),
        ("swapped", "wrong_labels"),
        ("rotated", "wrong_labels"),
        ("moths", "missing_group"),
        ("regrouped", "missing_label"),
        ("bycatch_in_group", "false_detections"),
    ],
)
def test_candidate_gets_same_verdict_on_any_evidence(get_counter, name, expected_code, evidence):
    assert get_rejection_code(get_counter("good"), get_counter(name), *EVIDENCE[evidence]) == expected_code


@pytest.mark.parametrize("evidence", ["frames", "both"])
@pytest.mark.parametrize(
    "name", ["all_pests", "duplicating", "no_pests", "insensitive", "swapped", "no_brown"]
)
def test_good_candidate_replaces_defective_model(get_counter, name, evidence):
    assert get_rejection_code(get_counter(name), get_counter("good"), *EVIDENCE[evidence]) is None


@pytest.mark.parametrize(
    ("evidence", "expected_code"), [("none", None), ("frames", "missing_label"), ("reviews", "missing_label")]
)
def test_missing_label_is_refused_only_where_it_occurs(get_counter, evidence, expected_code):
    assert (
        get_rejection_code(get_counter("good"), get_counter("no_brown"), *EVIDENCE[evidence]) == expected_code
    )


@pytest.mark.parametrize(
    ("active_name", "evidence", "expected_groups"),
    [
        ("no_pests", "both", ("planthopper",)),
        ("all_pests", "both", ("planthopper",)),
        ("no_pests", "frames", ()),
        ("equal", "both", ()),
    ],
)
def test_change_of_count_is_confirmed_only_by_reviews(get_counter, active_name, evidence, expected_groups):
    samples, frames = EVIDENCE[evidence]
    summary = compare_models(
        get_counter(active_name), get_counter("good"), samples, lambda: frames, NO_TIME_LIMITS
    )
    assert CountComparison(**summary.frame_counts._asdict()).confirmed_groups == expected_groups


def test_reviews_expose_species_that_is_never_predicted(get_counter):
    code = get_rejection_code(get_counter("good"), get_counter("one_species"), REVIEWS, [])
    # Those insects get another species' label, or none of a pest.
    assert code in ("wrong_labels", "missed_insects")


def test_reviews_outrank_frames_and_starter(get_counter):
    reviews = build_reviews({"brown": "white_backed", "white_backed": "brown"})
    assert get_rejection_code(get_counter("good"), get_counter("swapped"), reviews, FRAMES) is None
    assert get_rejection_code(get_counter("swapped"), get_counter("good"), reviews, FRAMES) == "wrong_labels"


def test_reviews_of_pests_alone_do_not_confirm_counting_every_insect(get_counter):
    reviews = [sample for sample in REVIEWS if sample.label != "other_insect"]
    code = get_rejection_code(get_counter("no_pests"), get_counter("all_pests"), reviews, FRAMES)
    assert code == "false_detections"


def test_summary_has_both_models_counts(get_counter):
    summary = compare_models(
        get_counter("no_pests"), get_counter("good"), REVIEWS, lambda: FRAMES, NO_TIME_LIMITS
    )
    pest_count = len(TRUE_LABELS) - PLATE.true_counts["other_insect"]
    assert summary.review_count == len(REVIEWS)
    assert summary.active_error_count == pest_count
    assert summary.frame_counts.confirmed_groups == ("planthopper",)
    assert summary.frame_counts.before == {"planthopper": 0}
    assert summary.frame_counts.after["planthopper"] == pytest.approx(pest_count, abs=2)


def test_reviews_that_active_model_learned_are_cross_validated(get_counter, tmp_path):
    """The active head is useless, so only refitted heads can classify these reviews."""
    parent = get_counter("good").bundle
    (original_head,) = load_original_heads(parent)
    useless_head = replace(original_head, weight=0 * original_head.weight)
    manifest, files = create_adapted_bundle(parent, LABELS, [useless_head], REVIEWS, None)
    active = create_counter(write_bundle(tmp_path / "adapted", files, adaptation=manifest.adaptation))
    validation = compare_on_reviews(active, get_counter("good"), REVIEWS).validation
    assert len(validation.targets) == len(REVIEWS)
    assert validation.error_count_before < len(REVIEWS) / 4


def test_slow_candidate_is_refused_only_above_time_limit(get_counter, tmp_path):
    active = get_counter("good")
    # With its results memoized, the active model takes almost no time.
    active.count_insects(*FRAMES[0])
    candidate = create_counter(write_bundle(tmp_path / "slow"))
    assert get_rejection_code(active, candidate, [], FRAMES, TimeLimits(1e-6, math.inf)) == "too_slow"
    assert get_rejection_code(active, candidate, [], FRAMES, TimeLimits(1e6, 1e6)) is None


def load_live_plate(data_directory, name):
    return ScaledImage(read_image(data_directory / "live-plates/val" / name)[:1000, :1000], 11.8)


def test_barely_trained_model_is_refused_on_real_plate_without_pests(get_counter, data_directory):
    frames = [load_live_plate(data_directory, "plate-0.jpg")]
    assert (
        get_rejection_code(get_counter("good"), create_counter(FIXTURES / "bundle"), [], frames)
        == "false_detections"
    )


def test_manyfold_increase_on_live_planthoppers_is_accepted(get_counter, data_directory):
    frames = [load_live_plate(data_directory, "plate-5.jpg")]
    assert get_rejection_code(get_counter("no_pests"), get_counter("good"), [], frames) is None
    assert get_rejection_code(get_counter("good"), get_counter("no_pests"), [], frames) == "missed_insects"
