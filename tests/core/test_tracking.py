import io
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trapd.core.tracking import SweepObservations, TrackerState, update_tracks

RELEASE_DATABASE = Path(__file__).parents[1] / "fixtures/release_0_1_0/station/state/trapd.sqlite"
EMPTY_PLATE = np.empty((0, 2))


def generate_plate(seed, insect_count):
    return np.random.default_rng(seed).uniform(-20, 400, (insect_count, 2))


def track_sweeps(plates, plate_kind="retaining", state=None, is_full_view=True):
    """Return the tracker's update for the last of `plates`, each an array of positions."""
    state = state or TrackerState()
    updates = []
    for positions_mm in plates:
        sweep = SweepObservations(
            positions_mm=positions_mm,
            is_manual=np.zeros(len(positions_mm), bool),
            keys=np.arange(len(positions_mm)),
            is_full_view=is_full_view,
            observed_fraction=1,
        )
        updates.append(update_tracks(state, sweep, plate_kind, first_track_id_of_night=0))
        state = updates[-1].state
    return updates[-1]


@given(st.integers(0, 10**6), st.integers(0, 400), st.sampled_from(["live", "retaining"]))
def test_tracker_creates_no_tracks_for_same_plate_in_any_order(seed, insect_count, plate_kind):
    plate = generate_plate(seed, insect_count)
    order = np.random.default_rng(seed).permutation(insect_count)
    state = TrackerState.from_bytes(track_sweeps([plate], plate_kind).state.to_bytes())
    update = track_sweeps([plate[order]], plate_kind, state)
    assert update.track_ids.tolist() == order.tolist()
    assert update.state.next_track_id == insect_count


@pytest.mark.parametrize(
    ("plate_kind", "hit_count", "allowed_misses"),
    [("live", 1, 1), ("live", 3, 27), ("live", 10, 100), ("retaining", 1, 4), ("retaining", 10, 100)],
)
def test_track_expires_after_allowed_misses(plate_kind, hit_count, allowed_misses):
    plates = [generate_plate(0, 1)] * hit_count + [EMPTY_PLATE] * allowed_misses
    assert len(track_sweeps(plates, plate_kind).state.active_tracks) == 1
    assert len(track_sweeps([*plates, EMPTY_PLATE], plate_kind).state.active_tracks) == 0


def test_tracker_archives_tracks_on_plate_change():
    plate = generate_plate(0, 20)
    update = track_sweeps([plate, plate, EMPTY_PLATE])
    assert update.plate_changed
    assert len(update.state.active_tracks) == 0
    assert len(update.state.archived_tracks) == 20


def test_tracker_infers_no_plate_change_from_partial_view():
    plate = generate_plate(0, 20)
    update = track_sweeps([EMPTY_PLATE], state=track_sweeps([plate, plate]).state, is_full_view=False)
    assert not update.plate_changed
    assert len(update.state.active_tracks) == 20


def test_tracker_restores_archive_when_obscured_plate_reappears():
    plate = generate_plate(0, 20)
    update = track_sweeps([plate, plate, EMPTY_PLATE, EMPTY_PLATE, plate])
    assert update.obscured_sweep_count == 2
    assert update.track_ids.tolist() == list(range(20))
    assert len(update.state.archived_tracks) == 0


def test_state_format_matches_release_0_1_0():
    with closing(sqlite3.connect(f"{RELEASE_DATABASE.as_uri()}?immutable=1", uri=True)) as connection:
        (content,) = connection.execute(
            "SELECT plate FROM nights WHERE plate NOT NULL ORDER BY night DESC"
        ).fetchone()
    state = TrackerState.from_bytes(content)
    assert len(state.active_tracks) == 36
    with np.load(io.BytesIO(content)) as expected, np.load(io.BytesIO(state.to_bytes())) as actual:
        assert actual.files == expected.files
        for name in expected.files:
            np.testing.assert_array_equal(actual[name], expected[name], strict=True)


def test_state_with_unknown_track_fields_is_rejected():
    buffer = io.BytesIO()
    tracks = np.zeros(1, [("id", "<i8")])
    np.savez(buffer, lying=tracks, shelved=tracks, sweeps_since_shelving=0, next_id=1)
    with pytest.raises(ValueError, match="dtype"):
        TrackerState.from_bytes(buffer.getvalue())
