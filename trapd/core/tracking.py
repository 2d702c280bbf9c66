"""Tracks insects from sweep to sweep by position. A *track* is one insect at one position on the plate."""

import io
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trapd.core.association import NO_MATCHES, Assignment, match_drifted, match_if_correlated
from trapd.core.registration import (
    INLIER_RADIUS_MM,
    Matches,
    estimate_rigid_transform,
    match_nearest,
    search_replaced_plate,
)
from trapd.utils.arrays import Floats, Indices, Mask

# How a night is counted: the most insects present at once, or all arrivals.
CountMethod = Literal["live", "retaining"]
PlateKind = Literal["live", "retaining", "emptied"]
# A structured array of `TRACK_DTYPE`.
Tracks = NDArray[Any]

# Field name, its name in the `nights.plate` column, and its format.
_TRACK_FIELDS = [
    ("id", "id", "<i8"),
    ("xz_mm", "xz_mm", "(2,)<f4"),
    ("hit_count", "seen", "<i4"),
    # Misses since the last hit.
    ("miss_count", "misses", "<i4"),
    # Whether it was observed in a later night than its first.
    ("is_persistent", "lasted", "?"),
    # The key of its first observation.
    ("origin_key", "origin", "<i8"),
    # Whether its last observation was manual.
    ("is_manual", "marked", "?"),
]
TRACK_DTYPE = np.dtype([(name, data_type) for name, _, data_type in _TRACK_FIELDS])
_STORED_TRACK_DTYPE = np.dtype([(stored_name, data_type) for _, stored_name, data_type in _TRACK_FIELDS])

# Larger on a retaining plate, where insects do not walk.
MATCH_RADIUS_MM = {"live": 1.0, "retaining": 1.5}
# A track that was missed in more than `MAX_DROPOUT_SWEEPS` may have been replaced by a new insect.
LOST_TRACK_MATCH_RADIUS_MM = 0.7
MAX_DROPOUT_SWEEPS = {"live": 1, "retaining": 2}
# Manual observations are placed by touch, so their positions are imprecise.
MANUAL_MATCH_RADIUS_MM = 2.0
# Misses tolerated in addition to the cube of the hit count, and the limit on the sum.
EXTRA_MISSES = {"live": 0, "retaining": 3}
MAX_MISSES = 100
MIN_LANDMARKS = 5
# The plate was changed or cleaned if fewer than this fraction of its stable tracks remain.
PLATE_CHANGE_FRACTION = 0.2
# Two sets of tracks show the same plate if more than this fraction match.
SAME_PLATE_FRACTION = 0.6
MIN_REMNANT_TRACKS = 3
ARCHIVE_RETENTION_SWEEPS = 200
# On a live plate, an incomplete sweep with this fraction of its stops counts as a miss for every track.
MIN_OBSERVED_FRACTION = 0.8
# With fewer stops, it counts only for tracks with fewer hits than this.
MIN_RESTING_HITS = 3
# The plate was obscured if this fraction of the matched tracks, plus this count, reappear in one sweep.
REAPPEARED_FRACTION = 0.2
REAPPEARED_MARGIN = 4


def _create_tracks(count: int = 0) -> Tracks:
    return np.zeros(count, TRACK_DTYPE)


@dataclass(frozen=True)
class TrackerState:
    active_tracks: Tracks = field(default_factory=_create_tracks)
    # The tracks from before an apparent plate change. They are restored if the plate was only obscured.
    archived_tracks: Tracks = field(default_factory=_create_tracks)
    sweeps_since_archiving: int = 0
    next_track_id: int = 0

    def to_bytes(self) -> bytes:
        """Serialize to NPZ. The array names are the stored format of the `nights.plate` column."""
        buffer = io.BytesIO()
        np.savez(
            buffer,
            lying=self.active_tracks.view(_STORED_TRACK_DTYPE),
            shelved=self.archived_tracks.view(_STORED_TRACK_DTYPE),
            sweeps_since_shelving=self.sweeps_since_archiving,
            next_id=self.next_track_id,
        )
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "TrackerState":
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return cls(
                active_tracks=_decode_tracks(arrays["lying"]),
                archived_tracks=_decode_tracks(arrays["shelved"]),
                sweeps_since_archiving=int(arrays["sweeps_since_shelving"]),
                next_track_id=int(arrays["next_id"]),
            )

    def has_same_tracks(self, other: "TrackerState") -> bool:
        """Return whether the tracks' positions, misses and origins are equal. Track ids may differ."""
        return all(
            np.array_equal(self.active_tracks[name], other.active_tracks[name])
            and np.array_equal(self.archived_tracks[name], other.archived_tracks[name])
            for name in ("xz_mm", "miss_count", "origin_key")
        )


def _decode_tracks(stored: NDArray[Any]) -> Tracks:
    if stored.dtype != _STORED_TRACK_DTYPE:
        raise ValueError(f"stored tracks have dtype {stored.dtype}; expected {_STORED_TRACK_DTYPE}")
    return stored.view(TRACK_DTYPE)


@dataclass(frozen=True)
class SweepObservations:
    """The tracker's input for one sweep."""

    positions_mm: Floats
    is_manual: Mask
    keys: Indices
    # Whether the sweep showed the entire plate with no occlusion. Only then does it prove an insect absent.
    is_full_view: bool
    # The fraction of the planned stops that were observed.
    observed_fraction: float


@dataclass(frozen=True)
class TrackerUpdate:
    state: TrackerState
    # One for each observation.
    track_ids: Indices
    origin_keys: Indices
    # The fraction of the stable tracks that disappeared.
    lost_fraction: float
    plate_changed: bool
    # The number of preceding sweeps in which many insects were hidden that this sweep shows again.
    obscured_sweep_count: int


class _ArchiveResult(NamedTuple):
    active_tracks: Tracks
    archived_tracks: Tracks
    obscured_sweep_count: int


def update_tracks(
    state: TrackerState, sweep: SweepObservations, plate_kind: PlateKind, first_track_id_of_night: int
) -> TrackerUpdate:
    """Advance the tracker by one sweep: register, match, detect a plate change, and age the tracks."""
    if plate_kind == "emptied":
        return _start_new_tracks(state.next_track_id, sweep)
    tracks, archived_tracks, obscured_sweep_count = _register_and_restore(state, sweep.positions_mm)
    matches = _match_observations(tracks, sweep, plate_kind, first_track_id_of_night)
    obscured_sweep_count = obscured_sweep_count or _count_obscured_sweeps(tracks[matches.first_indices])
    is_matched = np.isin(np.arange(len(tracks)), matches.first_indices)
    missed_tracks = tracks[~is_matched]

    is_stable = _find_stable_tracks(tracks, plate_kind)
    stable_count = int(is_stable.sum())
    lost_count = int((is_stable & ~is_matched).sum()) if sweep.is_full_view else 0
    lost_fraction = lost_count / max(stable_count, 1)
    plate_changed = (
        stable_count >= MIN_LANDMARKS
        and 1 - lost_fraction < PLATE_CHANGE_FRACTION
        and not obscured_sweep_count
    )

    sweeps_since_archiving = state.sweeps_since_archiving + 1
    if plate_changed:
        # Keep `archived_tracks` if it already holds most tracks, so that gradual fogging of the lens does
        # not overwrite it with a subset.
        if np.isin(tracks["id"], archived_tracks["id"]).mean() < SAME_PLATE_FRACTION:
            archived_tracks = tracks
            sweeps_since_archiving = 1
        missed_tracks = _create_tracks()
        if not _is_remnant(len(matches.first_indices), len(sweep.positions_mm)):
            matches = NO_MATCHES

    observed_tracks = _build_observed_tracks(tracks, matches, sweep, state.next_track_id)
    observed_tracks["is_persistent"] = observed_tracks["id"] < first_track_id_of_night
    new_state = TrackerState(
        active_tracks=np.concatenate([observed_tracks, _age_missed_tracks(missed_tracks, sweep, plate_kind)]),
        archived_tracks=archived_tracks,
        sweeps_since_archiving=sweeps_since_archiving,
        next_track_id=state.next_track_id + len(observed_tracks) - len(matches.first_indices),
    )
    return TrackerUpdate(
        state=new_state,
        track_ids=observed_tracks["id"],
        origin_keys=observed_tracks["origin_key"],
        lost_fraction=lost_fraction,
        plate_changed=plate_changed,
        obscured_sweep_count=obscured_sweep_count,
    )


def _start_new_tracks(next_track_id: int, sweep: SweepObservations) -> TrackerUpdate:
    """Give each observation its own track, and keep none: the plate is cleared before the next sweep."""
    return TrackerUpdate(
        state=TrackerState(next_track_id=next_track_id + len(sweep.keys)),
        track_ids=next_track_id + np.arange(len(sweep.keys)),
        origin_keys=sweep.keys,
        lost_fraction=0,
        plate_changed=False,
        obscured_sweep_count=0,
    )


def _register_and_restore(state: TrackerState, positions_mm: Floats) -> _ArchiveResult:
    """Register the active tracks onto `positions_mm`, and reactivate the archived ones that reappear."""
    active_tracks, _ = _register_tracks(state.active_tracks, positions_mm, len(positions_mm))
    archived_tracks = state.archived_tracks
    if not len(archived_tracks):
        return _ArchiveResult(active_tracks, archived_tracks, obscured_sweep_count=0)

    added_count = len(positions_mm) - int((active_tracks["miss_count"] == 0).sum())
    restored_tracks, inlier_fraction = _register_tracks(archived_tracks, positions_mm, added_count)
    landmarks_mm = _select_landmarks(restored_tracks)["xz_mm"]
    if inlier_fraction <= SAME_PLATE_FRACTION and added_count > SAME_PLATE_FRACTION * len(landmarks_mm):
        inlier_fraction = len(match_drifted(landmarks_mm, positions_mm).first_indices) / len(landmarks_mm)
    if inlier_fraction > SAME_PLATE_FRACTION:
        obscured_sweep_count = state.sweeps_since_archiving
    else:
        obscured_sweep_count = 0
        matches = match_nearest(restored_tracks["xz_mm"], positions_mm, LOST_TRACK_MATCH_RADIUS_MM)
        restored_tracks = restored_tracks[matches.first_indices]
        if not _is_remnant(len(restored_tracks), len(positions_mm)):
            restored_tracks = _create_tracks()

    if obscured_sweep_count or state.sweeps_since_archiving >= ARCHIVE_RETENTION_SWEEPS:
        archived_tracks = _create_tracks()
    is_active = np.isin(restored_tracks["id"], active_tracks["id"])
    active_tracks = np.concatenate([restored_tracks[~is_active], active_tracks])
    return _ArchiveResult(active_tracks, archived_tracks, obscured_sweep_count)


def _register_tracks(tracks: Tracks, positions_mm: Floats, candidate_count: int) -> tuple[Tracks, float]:
    """Return `tracks` moved with the plate onto `positions_mm`, and the inlier fraction of the landmarks.

    The slow search for a replaced plate runs only if `candidate_count` of the positions could be that plate.
    """
    landmarks = _select_landmarks(tracks)
    registration = estimate_rigid_transform(landmarks["xz_mm"], positions_mm)
    if (
        registration.inlier_fraction < SAME_PLATE_FRACTION / 2
        and (landmarks["hit_count"] > 1).sum() >= MIN_LANDMARKS
        and candidate_count > SAME_PLATE_FRACTION * len(landmarks)
    ):
        replaced = search_replaced_plate(landmarks["xz_mm"], positions_mm, SAME_PLATE_FRACTION)
        registration = replaced or registration
    registered_tracks = tracks.copy()
    registered_tracks["xz_mm"] = registration.transform.transform_points(tracks["xz_mm"])
    return registered_tracks, registration.inlier_fraction


def _select_landmarks(tracks: Tracks) -> Tracks:
    """Return the oldest class of visible tracks that has enough members. Old tracks rarely walk."""
    visible_tracks: Tracks = tracks[tracks["miss_count"] == 0]
    for is_landmark in (visible_tracks["is_persistent"], visible_tracks["hit_count"] > 1):
        if np.count_nonzero(is_landmark) >= MIN_LANDMARKS:
            landmarks: Tracks = visible_tracks[is_landmark]
            return landmarks
    return visible_tracks


def _match_observations(
    tracks: Tracks, sweep: SweepObservations, plate_kind: PlateKind, first_track_id_of_night: int
) -> Matches:
    """Match tracks to observations, from the most certain pairs to the least."""
    radius_mm = MATCH_RADIUS_MM[plate_kind]
    is_visible = tracks["miss_count"] == 0
    is_recent = tracks["miss_count"] <= MAX_DROPOUT_SWEEPS[plate_kind]
    is_resting = tracks["hit_count"] >= MIN_RESTING_HITS
    is_earlier = (tracks["id"] < first_track_id_of_night) & (tracks["hit_count"] > 1)
    # On a live plate, an earlier night's insect that has long been out of sight has left.
    may_be_missed = (is_resting & ~is_earlier) | (plate_kind == "retaining")
    match_manual = partial(match_nearest, radii=MANUAL_MATCH_RADIUS_MM)

    assignment = Assignment(tracks["xz_mm"], sweep.positions_mm)
    assignment.match_remaining(partial(match_if_correlated, radius_mm, INLIER_RADIUS_MM), is_visible)
    assignment.match_remaining(partial(match_if_correlated, radius_mm, radius_mm), is_recent & ~is_visible)
    assignment.match_remaining(
        partial(match_if_correlated, LOST_TRACK_MATCH_RADIUS_MM, radius_mm), ~is_recent
    )
    assignment.match_remaining(match_manual, tracks["is_manual"])
    assignment.match_remaining(match_manual, is_recent | may_be_missed, sweep.is_manual)
    # Only the resting insects of earlier nights need to keep their identity when they drift.
    assignment.match_remaining(match_drifted, is_earlier & is_recent, ~sweep.is_manual)
    assignment.match_remaining(match_drifted, is_earlier & is_resting & ~is_recent, ~sweep.is_manual)
    return assignment.get_matches()


def _count_obscured_sweeps(matched_tracks: Tracks) -> int:
    """Return for how many sweeps haze hid the tracks that reappear, or 0 if false negatives explain them."""
    miss_counts = matched_tracks["miss_count"][~matched_tracks["is_manual"]]
    gaps = miss_counts[miss_counts > 0]
    if len(gaps) < REAPPEARED_FRACTION * len(miss_counts) + REAPPEARED_MARGIN:
        return 0
    return int(np.median(gaps))


def _find_stable_tracks(tracks: Tracks, plate_kind: PlateKind) -> Mask:
    """Return which tracks are expected in the next sweep, so that their loss indicates a plate change.

    Living insects rest for several sweeps and then fly off, so on a live plate only dead ones qualify.
    """
    is_established = tracks["is_persistent"] if plate_kind == "live" else tracks["hit_count"] > 1
    is_stable: Mask = is_established & (tracks["miss_count"] == 0)
    return is_stable


def _is_remnant(match_count: int, observation_count: int) -> bool:
    """Return whether most observations match old tracks, as when rain or fog leaves part of the plate."""
    return match_count >= max(MIN_REMNANT_TRACKS, SAME_PLATE_FRACTION * observation_count)


def _build_observed_tracks(
    tracks: Tracks, matches: Matches, sweep: SweepObservations, next_track_id: int
) -> Tracks:
    """Return one track for each observation: its match, updated, or else a new track."""
    observed_tracks = _create_tracks(len(sweep.positions_mm))
    observed_tracks[matches.second_indices] = tracks[matches.first_indices]
    new_indices = np.flatnonzero(observed_tracks["hit_count"] == 0)
    observed_tracks["id"][new_indices] = next_track_id + np.arange(len(new_indices))
    observed_tracks["origin_key"][new_indices] = sweep.keys[new_indices]
    observed_tracks["xz_mm"] = sweep.positions_mm
    observed_tracks["hit_count"] += 1
    observed_tracks["miss_count"] = 0
    observed_tracks["is_manual"] = sweep.is_manual
    return observed_tracks


def _age_missed_tracks(tracks: Tracks, sweep: SweepObservations, plate_kind: PlateKind) -> Tracks:
    """Count a miss for the tracks that `sweep` should have shown, and return those that have not expired."""
    tracks = tracks.copy()
    if sweep.is_full_view:
        tracks["miss_count"] += 1
    elif plate_kind == "live":
        # Otherwise, while sweeps stay partial or occluded, new insects would match long-departed tracks.
        if sweep.observed_fraction >= MIN_OBSERVED_FRACTION:
            tracks["miss_count"] += 1
        elif sweep.observed_fraction > 0:
            tracks["miss_count"][tracks["hit_count"] < MIN_RESTING_HITS] += 1

    # The more hits a track has, the likelier a miss is a false negative and not a departure.
    # The hit count is clipped before cubing to prevent an int32 overflow.
    allowed_misses = np.minimum(tracks["hit_count"], MAX_MISSES) ** 3 + EXTRA_MISSES[plate_kind]
    is_retained = tracks["miss_count"] <= np.minimum(allowed_misses, MAX_MISSES)
    # The detector is known to miss a manually added insect, so its misses are no evidence.
    is_retained |= tracks["is_manual"] & ((tracks["miss_count"] <= MAX_MISSES) | (plate_kind == "retaining"))
    retained_tracks: Tracks = tracks[is_retained]
    return retained_tracks
