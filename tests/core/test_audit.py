from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.station_harness import MODEL
from trapd.core.audit import AUDIT_SIZE, Audit, SampledTrack, select_audit_sample
from trapd.core.counting import select_tracks
from trapd.core.estimation import estimate_night
from trapd.core.night_counts import REJECTED, UNDECIDED, UNREVIEWED, NightTracks
from trapd.core.track_history import EarlierTracks, TrackHistory

# Four pests, then `other_insect`.
LABELS = list(MODEL.groups)
PEST_COUNT = 4


def make_tracks(predicted_indices):
    track_count = len(predicted_indices)
    is_detected = np.ones(track_count, bool)
    history = TrackHistory(
        group_indices=np.array([0] * PEST_COUNT + [1]),
        is_full_view=np.ones(1, bool),
        is_rainy=np.zeros(1, bool),
        lost_fractions=np.zeros(1),
        first_sweep=np.zeros(track_count, int),
        last_sweep=np.zeros(track_count, int),
        label_indices=predicted_indices,
        is_detected=is_detected,
        earlier=EarlierTracks(np.empty(0, int), np.empty(0, int), np.empty(0, bool)),
        vanished_count=0,
        previous_group_counts=np.zeros(2, int),
        start_sweep=0,
        has_baseline=True,
    )
    return NightTracks(
        groups=MODEL.groups,
        origin_keys=np.arange(track_count),
        first_sweep=history.first_sweep,
        last_sweep=history.last_sweep,
        predicted_indices=predicted_indices,
        confidence=np.full(track_count, 0.5),
        annotations=np.full(track_count, UNREVIEWED),
        selection=select_tracks(history, "retaining", is_corrected=~is_detected, is_confirmed=~is_detected),
        is_added=~is_detected,
    )


def make_audit(true_indices, predicted_indices, salt="", extra_rows=()):
    """Return an audit whose sample, and `extra_rows`, are annotated with `true_indices`."""
    tracks = make_tracks(predicted_indices)
    stratum_sizes, rows = select_audit_sample(tracks, salt)
    annotated_rows = [*rows, *extra_rows]
    tracks.annotations[annotated_rows] = true_indices[annotated_rows]
    sample = [SampledTrack(row, LABELS[predicted_indices[row]]) for row in rows]
    return Audit(tracks, stratum_sizes, sample, sweep_count=1, is_same_model=True)


def simulate_predictions(true_indices, rng, confused_count):
    """Confuse the first `confused_count` labels at 60% accuracy, with a random confusion matrix."""
    cumulative = rng.dirichlet(np.ones(confused_count - 1), confused_count).cumsum(axis=1)
    uniform = rng.random(len(true_indices))[:, None]
    offsets = 1 + (uniform > cumulative[true_indices % confused_count]).sum(axis=1)
    is_correct = (rng.random(len(true_indices)) < 0.6) | (true_indices >= confused_count)
    return np.where(is_correct, true_indices, (true_indices + offsets) % confused_count)


def compute_max_proportion_error(counts, true_counts):
    pest_counts = np.array(counts[:PEST_COUNT])
    return np.abs(pest_counts / pest_counts.sum() - true_counts / true_counts.sum()).max()


@pytest.mark.parametrize(("others_per_pest", "confused_count"), [(0, 4), (5, 4), (0.3, 5)])
def test_audit_estimates_proportions_within_ten_points_in_90_percent_of_nights(
    others_per_pest, confused_count
):
    rng = np.random.default_rng(0)
    audited_errors = []
    unaudited_errors = []
    is_covered = []
    for night in range(300):
        pest_total = int(rng.integers(200, 3000))
        pests = rng.choice(PEST_COUNT, pest_total, p=rng.dirichlet(np.ones(PEST_COUNT)))
        true_indices = np.append(pests, np.full(round(others_per_pest * pest_total), PEST_COUNT))
        true_counts = np.bincount(pests, minlength=PEST_COUNT)
        predicted_indices = simulate_predictions(true_indices, rng, confused_count)
        audit = make_audit(true_indices, predicted_indices, salt=str(night))
        estimate = estimate_night(audit.tracks, MODEL, audit, [])

        audited_errors.append(
            compute_max_proportion_error(list(estimate.counts.labels.values()), true_counts)
        )
        predicted_counts = np.bincount(predicted_indices, minlength=len(LABELS))
        unaudited_errors.append(compute_max_proportion_error(predicted_counts, true_counts))
        for label, true_count in zip(LABELS, true_counts, strict=False):
            lower, upper = estimate.intervals[label]
            is_covered.append(lower <= true_count <= upper)

    audited_rate = np.mean(np.array(audited_errors) <= 0.1)
    unaudited_rate = np.mean(np.array(unaudited_errors) <= 0.1)
    coverage = np.mean(is_covered)
    print(f"audited {audited_rate:.1%}, unaudited {unaudited_rate:.1%}, coverage {coverage:.1%}")
    assert audited_rate >= 0.9
    assert unaudited_rate < 0.5
    assert coverage >= 0.87


@given(st.integers(0, 10**6), st.integers(1, 600), st.floats(0, 1))
def test_estimate_preserves_total_with_any_extra_annotations(seed, track_count, annotated_fraction):
    rng = np.random.default_rng(seed)
    true_indices = rng.choice(len(LABELS), track_count)
    predicted_indices = rng.choice(len(LABELS), track_count, p=rng.dirichlet(np.ones(len(LABELS)) / 3))
    extra_rows = np.flatnonzero(rng.random(track_count) < annotated_fraction)
    audit = make_audit(true_indices, predicted_indices, extra_rows=extra_rows)
    estimate = estimate_night(audit.tracks, MODEL, audit, [])

    assert len(audit.sample) == min(track_count, AUDIT_SIZE)
    assert sum(estimate.counts.labels.values()) == track_count
    confirmed_counts = audit.tracks.get_confirmed_counts().labels
    for label, count in estimate.counts.labels.items():
        lower, upper = estimate.intervals[label]
        assert confirmed_counts[label] <= lower <= count <= upper


@pytest.mark.parametrize(
    ("stratum_sizes", "expected_counts"),
    [
        ([10, 0, 0, 0, 20], [10, 0, 0, 0, 20]),
        ([600, 400, 0, 0, 0], [60, 40, 0, 0, 0]),
        ([1000, 5, 2, 0, 0], [95, 3, 2, 0, 0]),
        ([100, 0, 0, 0, 5000], [75, 0, 0, 0, 25]),
        ([10, 0, 0, 0, 5000], [10, 0, 0, 0, 90]),
    ],
)
def test_sample_allocation_by_stratum(stratum_sizes, expected_counts):
    predicted_indices = np.repeat(np.arange(len(LABELS)), stratum_sizes)
    sample = select_audit_sample(make_tracks(predicted_indices), "salt")
    assert np.bincount(predicted_indices[sample.rows], minlength=len(LABELS)).tolist() == expected_counts


def test_estimate_is_unchanged_by_correcting_errors_it_already_extrapolated():
    true_indices = np.arange(2000) % 2
    predicted_indices = np.zeros(2000, int)
    uncorrected = make_audit(true_indices, predicted_indices)
    corrected = make_audit(true_indices, predicted_indices, extra_rows=range(1, 1200, 2))
    assert corrected.estimate_count(["brown"]).count == uncorrected.estimate_count(["brown"]).count


def test_estimate_extrapolates_false_positives():
    audit = make_audit(np.where(np.arange(1000) % 2, 0, REJECTED), np.zeros(1000, int))
    assert audit.estimate_count(["brown"]).count == pytest.approx(500, abs=100)


def test_audit_with_many_undecided_insects_is_not_used():
    audit = make_audit(np.where(np.arange(1000) % 2, 1, UNDECIDED), np.zeros(1000, int))
    assert audit.pending_rows == []
    assert estimate_night(audit.tracks, MODEL, audit, []).calibration_source == "bundle"


def test_audit_is_stale_after_model_change():
    audit = make_audit(np.zeros(10, int), np.zeros(10, int))
    assert audit.is_valid
    assert replace(audit, is_same_model=False).is_stale
