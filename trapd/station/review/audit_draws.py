"""Draws a night's audit, and converts between a stored audit and the draw that the office holds."""

import hashlib
from uuid import NAMESPACE_OID, uuid5

from trapd.core.audit import SampledTrack, select_audit_sample
from trapd.core.night_view import NightView
from trapd.core.records import AuditItem, AuditSample
from trapd.mqtt.samples import AuditDraw, format_insect_ref, parse_insect_ref
from trapd.station.db.reviews import StoredAudit


def draw_audit(view: NightView, stored: StoredAudit | None) -> AuditDraw | None:
    """Return the night's audit, or a new one if it has none or a stale one. Return None without insects."""
    if stored and view.audit and not view.audit.is_stale:
        return _build_draw(view, stored.id, stored.sweep_count, stored.stratum_sizes, list(view.audit.sample))
    tracks = view.tracks
    if not tracks.in_counted_set.any():
        return None
    sweeps = view.accumulator.sweeps
    sample = select_audit_sample(tracks, salt=f"{sweeps[0].id} {view.accumulator.model.id}")
    rows = sample.rows.tolist()
    sampled_tracks = [SampledTrack(row, tracks.labels[tracks.predicted_indices[row]]) for row in rows]
    # The same draw has the same id, so an audit that the office has started survives a repeated sample.
    content = f"{stored and stored.id} {_compute_digest(view, len(sweeps))} {sample.stratum_sizes} {rows}"
    draw_id = str(uuid5(NAMESPACE_OID, content))
    return _build_draw(view, draw_id, len(sweeps), sample.stratum_sizes, sampled_tracks)


def is_draw_current(view: NightView, draw: AuditDraw) -> bool:
    """Return whether the night still has the sweeps and predictions that `draw` was made from."""
    if not view.accumulator.sweeps or draw.model != view.accumulator.model.id:
        return False
    refs = {format_insect_ref(view.get_origin_ref(row)) for row in range(len(view.tracks.origin_keys))}
    return draw.digest == _compute_digest(view, draw.sweep_count) and refs >= draw.predicted_labels.keys()


def to_audit_sample(draw: AuditDraw, time_s: float) -> AuditSample:
    return AuditSample(
        id=draw.id,
        time_s=time_s,
        model_id=draw.model,
        sweep_count=draw.sweep_count,
        stratum_sizes=draw.stratum_sizes,
        items=tuple(AuditItem(*parse_insect_ref(ref), label) for ref, label in draw.predicted_labels.items()),
    )


def _build_draw(
    view: NightView, draw_id: str, sweep_count: int, stratum_sizes: dict[str, int], sample: list[SampledTrack]
) -> AuditDraw | None:
    if not sample:
        return None
    return AuditDraw(
        id=draw_id,
        model=view.accumulator.model.id,
        sweep_count=sweep_count,
        digest=_compute_digest(view, sweep_count),
        stratum_sizes=stratum_sizes,
        predicted_labels={format_insect_ref(view.get_origin_ref(row)): label for row, label in sample},
    )


def _compute_digest(view: NightView, sweep_count: int) -> str:
    text = " ".join(f"{sweep.id} {sweep.model.id}" for sweep in view.accumulator.sweeps[:sweep_count])
    return hashlib.sha256(text.encode()).hexdigest()[:16]
