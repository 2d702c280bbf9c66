"""Stores corrections, label changes, audits and recounts. Each function returns the nights that it changed.

A reference to an unknown sweep is ignored, because a restored database may lack the latest sweeps.
"""

from sqlite3 import Connection

from trapd.core.records import (
    KEYS_PER_SWEEP,
    WITHDRAWN,
    Annotation,
    AuditSample,
    Correction,
    LabelChange,
    NewLabel,
    Recount,
)
from trapd.station.db import reviews, sweeps, taxonomy
from trapd.station.db.sweeps import SweepRef


def store_correction(connection: Connection, correction: Correction) -> set[str]:
    reviews.save_review_outcomes(connection, correction.review_outcomes)
    changed_nights = set()
    for annotation in correction.annotations:
        if sweep := sweeps.find_sweep(connection, annotation.sweep_id):
            changed_nights |= _store_annotation(connection, sweep, annotation)
    return changed_nights


def _store_annotation(connection: Connection, sweep: SweepRef, annotation: Annotation) -> set[str]:
    index = annotation.observation_index
    if annotation.manual_observation and index == sweeps.count_observations(connection, sweep.number):
        sweeps.insert_manual_observation(connection, sweep.number, index, annotation.manual_observation)
    observation = sweeps.load_observation(connection, sweep.number, index)
    if not observation:
        return set()
    previous_origin_night = reviews.find_origin_night(connection, sweep.number, index)
    reviews.save_annotation(connection, annotation)
    origin_night = reviews.find_origin_night(connection, sweep.number, index)

    is_withdrawn = observation.is_manual and annotation.label == WITHDRAWN
    if is_withdrawn:
        reviews.delete_crop(connection, sweep.number * KEYS_PER_SWEEP + index)
    # A journal of release 0.1.0 can also restore a withdrawn observation, by labeling it again.
    if is_withdrawn != observation.is_withdrawn:
        sweeps.increment_version(connection, sweep.number)
    return {night for night in (sweep.night, previous_origin_night, origin_night) if night}


def store_label(connection: Connection, label: NewLabel) -> None:
    if label.name not in reviews.load_site_labels(connection):
        reviews.insert_label(connection, label)
        taxonomy.save_site_label(connection, label)


def store_label_change(connection: Connection, change: LabelChange) -> set[str]:
    if change.name not in reviews.load_site_labels(connection):
        return set()
    changed_nights = reviews.list_nights_with_label(connection, change.name)
    reviews.apply_label_change(connection, change)
    taxonomy.save_site_label(connection, change)
    return changed_nights


def store_audit(connection: Connection, audit: AuditSample) -> set[str]:
    sweep = sweeps.find_sweep(connection, audit.items[0].sweep_id)
    if not sweep:
        return set()
    reviews.save_audit(connection, audit, sweep.night)
    return {sweep.night}


def store_recount(connection: Connection, recount: Recount) -> set[str]:
    changed_nights = set()
    sweeps.insert_model(connection, recount.model)
    for sweep_id, predictions in recount.predictions.items():
        if sweep := sweeps.find_sweep(connection, sweep_id):
            sweeps.save_recount(connection, sweep.number, recount.model.id, predictions)
            changed_nights.add(sweep.night)
    for night in changed_nights:
        _invalidate_mixed_audit(connection, night, recount)
    return changed_nights


def _invalidate_mixed_audit(connection: Connection, night: str, recount: Recount) -> None:
    """Invalidate an audit that was drawn while only the night's later sweeps had the recount's model.

    An audit stores the latest sweep's model, so it cannot detect that the earlier predictions changed.
    """
    audit = reviews.load_audit(connection, night)
    if not audit or audit.model_id != recount.model.id:
        return
    audited_sweeps = sweeps.list_night_sweeps(connection, night)[: audit.sweep_count]
    is_recounted = [sweep.id in recount.predictions for sweep in audited_sweeps]
    if any(is_recounted) and not all(is_recounted):
        reviews.invalidate_audit(connection, audit.id)
