"""The metrics of `trapd-train evaluate`, checked against scikit-learn, SciPy and constructed cases."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics

from support.dataset_writers import write_text
from support.training import run_trapd_train, write_plate_dataset
from trapd.core.detections import Detections
from trapd.core.intervals import compute_false_positive_bound
from trapd.core.records import ModelMetadata
from trapd.errors import TrapdError
from trapd_training.datasets.masks import IGNORE_INDEX
from trapd_training.datasets.schema import Dataset, ImageRecord
from trapd_training.evaluation.error_rates import measure_error_rates
from trapd_training.evaluation.matching import match_detections
from trapd_training.evaluation.metrics import (
    compute_average_precisions,
    compute_nan_mean,
    format_wilson_interval,
)
from trapd_training.evaluation.predictions import WindowPrediction
from trapd_training.evaluation.runner import select_records
from trapd_training.evaluation.segmentation import (
    compute_mask_confusion,
    compute_mean_iou,
    compute_mean_pixel_accuracy,
)

# More than COCO's default limit of 100 detections per image.
CROWDED_COUNT = 300


def evaluate_starter(*arguments):
    return json.loads(run_trapd_train("evaluate", "starter", *arguments, "--json"))


def create_box_row(count):
    return np.array([[20.0 * index, 0, 20 * index + 10, 10] for index in range(count)])


def create_prediction(detections, true_boxes, true_label, evaluated_labels):
    match = match_detections(detections, true_boxes, [true_label] * len(true_boxes), evaluated_labels, 0)
    no_flags = np.zeros(len(true_boxes), bool)
    return WindowPrediction(
        ImageRecord(Path("plate.png"), (10_000, 10)),
        np.array([0.0, 0, 10_000, 10]),
        match=match,
        pest_match=match,
        is_truncated=no_flags,
        is_touching=no_flags,
        detections=detections,
        ranked_detections=detections,
        duration_s=0,
    )


def score_boxes(true_boxes, predicted_boxes, labels, predicted_label="a"):
    """Return rows of (AP50, AP50-95) for true boxes of label `a`, with predictions in rank order."""
    scores = np.linspace(0.9, 0.8, len(predicted_boxes))
    detections = Detections(predicted_boxes, (predicted_label,) * len(predicted_boxes), scores)
    prediction = create_prediction(detections, true_boxes, "a", ["a", "b"])
    return np.column_stack(compute_average_precisions([prediction], labels))


@given(st.integers(0, 10**6), st.integers(2, 20))
def test_segmentation_metrics_match_scikit_learn(seed, label_count):
    rng = np.random.default_rng(seed)
    true_mask, random_mask = rng.integers(label_count, size=(2, 30, 40), dtype=np.uint8)
    predicted_mask = np.where(rng.random(true_mask.shape) < 0.7, true_mask, random_mask)
    true_mask[:3] = IGNORE_INDEX
    confusion = compute_mask_confusion(true_mask, predicted_mask, label_count)
    true = true_mask[3:].ravel()
    predicted = predicted_mask[3:].ravel()
    foreground_recall = metrics.recall_score(true, predicted, labels=range(1, label_count), average="macro")
    np.testing.assert_array_equal(confusion.counts, metrics.confusion_matrix(true, predicted))
    assert confusion.recalls == pytest.approx(metrics.recall_score(true, predicted, average=None))
    assert confusion.precisions == pytest.approx(metrics.precision_score(true, predicted, average=None))
    assert compute_mean_pixel_accuracy(confusion) == pytest.approx(foreground_recall)
    assert compute_mean_iou(confusion) == pytest.approx(
        metrics.jaccard_score(true, predicted, average="macro")
    )
    assert compute_nan_mean(confusion.recalls) == pytest.approx(
        metrics.balanced_accuracy_score(true, predicted)
    )


def test_absent_label_does_not_lower_means():
    mask = np.array([[0, 1]], np.uint8)
    confusion = compute_mask_confusion(mask, mask, label_count=3)
    assert compute_mean_iou(confusion) == 1
    assert compute_mean_pixel_accuracy(confusion) == 1


@pytest.mark.parametrize(("success_count", "total_count"), [(0, 5), (5, 5), (140, 202)])
def test_wilson_interval_matches_scipy(success_count, total_count):
    expected = binomtest(success_count, total_count).proportion_ci(method="wilson")
    assert format_wilson_interval(success_count, total_count) == f"{expected.low:.3f} to {expected.high:.3f}"


def test_average_precision_includes_every_detection_of_crowded_plate():
    boxes = create_box_row(CROWDED_COUNT)
    assert score_boxes(boxes, boxes, ["a"]).tolist() == [[1, 1]]


def test_average_precision_averages_iou_thresholds():
    boxes = create_box_row(CROWDED_COUNT)
    # An IoU of 0.72 passes five of the ten thresholds.
    assert score_boxes(boxes, boxes * [1, 1, 1, 0.72], ["a"])[0] == pytest.approx([1, 0.5])


def test_average_precision_counts_misclassification_unless_class_agnostic():
    boxes = create_box_row(CROWDED_COUNT)
    np.testing.assert_equal(
        score_boxes(boxes, boxes, ["a", "b"], predicted_label="b"), [[0, 0], [np.nan, np.nan]]
    )
    assert score_boxes(boxes, boxes, None, predicted_label="b").tolist() == [[1, 1]]


def test_average_precision_is_halved_by_higher_ranked_false_positive():
    boxes = create_box_row(2)
    assert score_boxes(boxes[:1], boxes[::-1], None).tolist() == [[0.5, 0.5]]


def test_average_precision_without_detections_is_zero():
    boxes = create_box_row(CROWDED_COUNT)
    assert score_boxes(boxes, boxes[:0], None).tolist() == [[0, 0]]


@pytest.mark.parametrize(("other_count", "confused_count", "is_uncertain"), [(3, 1, False), (300, 100, True)])
def test_error_rates_use_prior_for_small_non_pest_support(counter, other_count, confused_count, is_uncertain):
    boxes = create_box_row(10 + other_count)
    labels = ("brown",) * (10 + confused_count) + ("other_insect",) * (other_count - confused_count)
    prediction = create_prediction(
        Detections(boxes, labels, np.ones(len(boxes))), boxes[:10], "brown", ["brown"]
    )
    error_rates = measure_error_rates([prediction], counter.bundle.manifest)
    model = ModelMetadata("", counter.bundle.metadata.groups, error_rates)
    bound = compute_false_positive_bound("planthopper", {"brown": 100, "other_insect": 500}, model)
    assert (bound > 100) == is_uncertain


@pytest.mark.parametrize(
    ("declared_splits", "requested_split", "train_names", "validation_names", "expected_names"),
    [
        pytest.param(["train", "val", "test"], None, None, "", "b", id="declared_val"),
        pytest.param(["train", "val", "test"], "test", None, "", "c", id="requested"),
        pytest.param(["train", "val", "test"], "all", "a", "b", "abc", id="all"),
        pytest.param([None, "val", None], None, "b", "c", "c", id="run_overrides_dataset"),
        pytest.param([None, None, None], None, "a", "", "bc", id="not_trained_on"),
    ],
)
def test_record_selection(declared_splits, requested_split, train_names, validation_names, expected_names):
    records = tuple(
        ImageRecord(Path(name), (80, 60), split=split)
        for name, split in zip("abc", declared_splits, strict=True)
    )
    train_paths = None if train_names is None else list(map(Path, train_names))
    validation_paths = list(map(Path, validation_names))
    selected, _ = select_records(
        Dataset("boxes", (), records), requested_split, train_paths, validation_paths
    )
    assert "".join(record.path.name for record in selected) == expected_names


@pytest.fixture(scope="module")
def plate_template(tmp_path_factory, counter):
    """Two plates whose annotations are the starter's own detections."""
    return write_plate_dataset(tmp_path_factory.mktemp("template"), counter, count=2)


@pytest.fixture
def coco(plate_template):
    return json.loads((plate_template / "annotations.json").read_text())


@pytest.fixture
def evaluate_coco(tmp_path, plate_template):
    """A function that evaluates the starter on the template's images, with modified annotations."""

    def evaluate_document(document, *arguments):
        directory = shutil.copytree(plate_template, tmp_path / "plates")
        write_text(directory / "annotations.json", json.dumps(document))
        return evaluate_starter(directory, *arguments)

    return evaluate_document


def select_first_image(coco):
    annotations = [annotation for annotation in coco["annotations"] if annotation["image_id"] == 0]
    return coco | {"images": coco["images"][:1], "annotations": annotations}


def test_evaluation_reports_each_injected_error_in_its_group(tmp_path, coco, evaluate_coco):
    # The first plate gets one false positive and one misclassification; the second, two false negatives.
    _, misclassified, *unchanged = coco["annotations"]
    misclassified["category_id"] = (misclassified["category_id"] + 1) % 4
    missed = [{"image_id": 1, "bbox": [0, 0, width, 8], "category_id": 0} for width in (8, 9)]
    coco["annotations"] = [misclassified, *unchanged, *missed]
    matched_count = len(unchanged) + 1
    write_text(tmp_path / "tags.csv", "file,background\n0.png,<rice>\n1.png,paper\n")
    tables = evaluate_coco(coco, "--tags", "tags.csv", "--by", "background")

    total, rice, paper = tables["Counting"].values()
    assert total["Insects"] == matched_count + 2
    assert total["Counted"] == matched_count + 1
    assert total["Count error"] == pytest.approx(3 / (matched_count + 2))
    assert total["Named right"] == pytest.approx(1 - 1 / matched_count)
    assert rice["Recall"] == 1
    assert rice["Precision"] == pytest.approx(1 - 1 / rice["Counted"])
    assert paper["Precision"] == 1
    assert paper["Recall"] == pytest.approx(1 - 2 / paper["Insects"])

    subsets = {name: (row["Insects"], row["Recall"]) for name, row in tables["Kinds of insect"].items()}
    assert subsets["whole"] == (matched_count, 1)
    assert subsets["cut by an edge"] == (2, 0)
    assert subsets["touching"] == (2, 0)

    confusion = np.array(
        [list(row.values()) for row in tables["Confusion: a row for each true label"].values()]
    )
    assert confusion.trace() == matched_count - 1
    assert confusion[-1].sum() == 1
    assert confusion[:, -1].sum() == 2

    page = Path("evaluation.html").read_text()
    assert page.count("<img") == 2
    assert "&lt;rice&gt;" in page
    assert "<rice>" not in page


def test_evaluation_on_own_detections_is_perfect(plate_template):
    tables = evaluate_starter(plate_template)
    assert tables["Kinds of insect"]["cut by an edge"]["Insects"] == 0
    assert tables["Counting"]["all"]["F1"] == 1


@pytest.mark.timeout(600)
def test_frames_truncate_insects_without_penalizing_slivers(box_dataset):
    tables = evaluate_starter(box_dataset, "--frames", 12)
    assert tables["Kinds of insect"]["cut by an edge"]["Insects"] > 10
    assert tables["Counting"]["all"]["Precision"] > 0.9


def test_evaluation_with_unknown_label_is_class_agnostic(coco, evaluate_coco):
    brown = next(category for category in coco["categories"] if category["name"] == "brown")
    brown["name"] = "褐飞虱"
    summary = evaluate_coco(select_first_image(coco))["Counting"]["all"]
    assert summary["Recall"] == 1
    assert summary["Named right"] is None


def test_pest_annotated_as_other_insect_is_false_positive(counter, coco, evaluate_coco):
    coco["annotations"][0]["category_id"] = counter.labels.index("other_insect")
    summary = evaluate_coco(coco)["Counting"]["all"]
    assert summary["Insects"] == len(coco["annotations"]) - 1
    assert summary["Counted"] == len(coco["annotations"])
    assert summary["Recall"] == 1


def test_detections_below_unlabeled_length_are_not_false_positives(coco, evaluate_coco):
    coco = select_first_image(coco)
    coco["info"]["unlabelled_below_px"] = 1000
    coco["annotations"] = coco["annotations"][::3]
    summary = evaluate_coco(coco)["Counting"]["all"]
    assert summary["Precision"] == 1
    assert summary["AP50"] == 1


@pytest.mark.parametrize(
    ("arguments", "expected_detail"),
    [(["--by", "lamp"], "--by.*'lamp'"), (["--split", "test"], "'test'.*--split")],
)
def test_invalid_selection_error_names_option_and_value(plate_template, arguments, expected_detail):
    with pytest.raises(TrapdError, match=expected_detail):
        evaluate_starter(plate_template, *arguments)
