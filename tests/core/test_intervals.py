import numpy as np
import pytest

from trapd.core.intervals import (
    compute_false_positive_bound,
    estimate_intervals,
    estimate_site_error_rates,
    find_shortest_interval,
)
from trapd.core.records import ErrorRates, ModelMetadata

GROUPS = {"a": "pest", "b": "pest", "moth": "other"}
IDENTITY = {label: {label: 1.0} for label in GROUPS}
# 10% of moths are classified as `a`.
MOTHS_AS_PESTS = IDENTITY | {"moth": {"moth": 0.9, "a": 0.1}}
SPECIES_CONFUSED = IDENTITY | {"a": {"a": 0.7, "b": 0.3}, "b": {"a": 0.3, "b": 0.7}}


def make_model(confusion_matrix, miss_rate=0.0):
    return ModelMetadata("model", GROUPS, ErrorRates(confusion_matrix, dict.fromkeys(GROUPS, 500), miss_rate))


def estimate_for_counts(model, a, b, moth):
    counts = {"a": a, "b": b, "moth": moth}
    return estimate_intervals(counts, model.sum_by_group(counts), model)


@pytest.mark.parametrize(
    ("samples", "count", "expected"),
    [
        pytest.param([5] * 10, 5, (5, 5), id="constant"),
        pytest.param([5] * 10, 2, (2, 5), id="count below"),
        pytest.param([5] * 10, 9, (5, 9), id="count above"),
        pytest.param([1, 2, 3, 4, 5, 6, 7, 8, 9, 100], 5, (1, 9), id="high outlier"),
        pytest.param([0, 51, 52, 53, 54, 55, 56, 57, 58, 59], 55, (51, 59), id="low outlier"),
        pytest.param([1, 2, 3, 4, 5, 6, 7, 8, 9, 100], 100, (2, 100), id="count at outlier"),
        pytest.param([4.6] * 5 + [5.4] * 5, 5, (5, 5), id="rounding"),
    ],
)
def test_shortest_interval(samples, count, expected):
    assert find_shortest_interval(np.array(samples, float), count) == expected


@pytest.mark.parametrize(
    ("model", "lower_range", "upper_range"),
    [
        pytest.param(make_model(IDENTITY), (100, 100), (100, 100), id="no errors"),
        pytest.param(make_model(SPECIES_CONFUSED), (100, 100), (100, 100), id="errors within the group"),
        pytest.param(make_model(IDENTITY, miss_rate=0.1), (100, 100), (115, 130), id="false negatives"),
        pytest.param(make_model(MOTHS_AS_PESTS), (65, 85), (100, 100), id="false positives"),
    ],
)
def test_group_interval_by_error_type(model, lower_range, upper_range):
    lower, upper = estimate_for_counts(model, a=60, b=40, moth=90).groups["pest"]
    assert lower_range[0] <= lower <= lower_range[1]
    assert upper_range[0] <= upper <= upper_range[1]


def test_label_interval_contains_count_and_inverse_of_confusion():
    # 750 of `a` and 250 of `b` are expected to be classified as 600 and 400.
    lower, upper = estimate_for_counts(make_model(SPECIES_CONFUSED), a=600, b=400, moth=0).labels["a"]
    assert lower == 600
    assert 750 < upper < 900


@pytest.mark.parametrize(
    ("model", "expected_labels", "expected_groups"),
    [
        (ModelMetadata("model", GROUPS, None), set(), set()),
        (make_model({"a": {"a": 1.0}, "moth": {"moth": 1.0}}), {"moth"}, {"other"}),
        (make_model(IDENTITY), {"a", "b", "moth"}, {"pest", "other"}),
    ],
)
def test_intervals_require_error_rates_for_entire_group(model, expected_labels, expected_groups):
    intervals = estimate_for_counts(model, a=1, b=0, moth=0)
    assert intervals.labels.keys() == expected_labels
    assert intervals.groups.keys() == expected_groups


@pytest.mark.parametrize(
    ("model", "name", "moth_count", "expected"),
    [
        (ModelMetadata("model", GROUPS, None), "a", 72, 2),
        (make_model(MOTHS_AS_PESTS), "a", 0, 2),
        (make_model(MOTHS_AS_PESTS), "b", 72, 2),
        (make_model(MOTHS_AS_PESTS), "a", 72, 16 + 4 * 4 + 2),
        (make_model(MOTHS_AS_PESTS), "pest", 72, 16 + 4 * 4 + 2),
    ],
)
def test_false_positive_bound(model, name, moth_count, expected):
    assert compute_false_positive_bound(name, {"moth": moth_count}, model) == pytest.approx(expected)


def test_site_error_rates_combine_audits_with_bundle_prior():
    confusions = [{"a": {"a": 3, "b": 2}}, {"a": {"b": 2}, "removed": {"a": 50}}]
    error_rates = estimate_site_error_rates(make_model(IDENTITY, miss_rate=0.1), confusions)
    assert error_rates.confusion_matrix == IDENTITY | {"a": {"a": 0.6, "b": 0.4}}
    assert error_rates.support == {"a": 10, "b": 3, "moth": 3}
    assert error_rates.miss_rate == 0.1


def test_group_interval_is_exact_when_rounded_rates_sum_above_one():
    groups = dict.fromkeys("abc", "pest")
    confusion = {label: {"a": 1, "b": 1, "c": 4} for label in groups}
    error_rates = estimate_site_error_rates(ModelMetadata("model", groups, None), [confusion])
    assert sum(error_rates.confusion_matrix["a"].values()) > 1
    model = ModelMetadata("model", groups, error_rates)
    assert estimate_intervals({"a": 5, "b": 5, "c": 20}, {"pest": 30}, model).groups == {"pest": (30, 30)}
