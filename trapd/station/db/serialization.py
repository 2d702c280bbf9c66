"""Converts records to and from the JSON in the journal, the inbox and the database's JSON columns.

Every stored key is written out here, so that renaming a field cannot change a stored format.
"""

import json
import logging
import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter

from trapd.core.alerts import Alert
from trapd.core.clock import Boot
from trapd.core.faults import Component, Fault, FaultCode
from trapd.core.geometry import Geometry
from trapd.core.labels import SubjectInfo
from trapd.core.records import (
    Annotation,
    AuditItem,
    AuditSample,
    Correction,
    Crop,
    EquipmentChange,
    ErrorRates,
    FileBatch,
    FrameRecord,
    LabelChange,
    ModelMetadata,
    NewLabel,
    Observation,
    ObservationRef,
    Prediction,
    Recount,
    SourceFile,
    StationEvent,
    SweepRecord,
    SweepRun,
    Tick,
)

log = logging.getLogger(__name__)
JsonObject = dict[str, Any]
# To change an event's keys, increment this, and convert the previous version in `decode_entry`.
ENTRY_VERSION = 2
# Version 1 has the same keys, but no checksum.
_UNCHECKSUMMED_ENTRY_VERSION = 1
# The end of an entry: the CRC-32 of all the bytes before it.
_CHECKSUM_FORMAT = b',"crc32":"%08x"}'


class InvalidEntryError(ValueError):
    """A journal or inbox entry is corrupt, or has an unknown type or version."""


def encode_entry(event: StationEvent) -> bytes:
    """Return the content of a journal or inbox file: the event, with its type, version and checksum."""
    name = next(name for name, codec in _CODECS.items() if isinstance(event, codec.event_class))
    entry = {"type": name, "version": ENTRY_VERSION, "event": _CODECS[name].encode(event)}
    return _append_checksum(dump_json(entry).encode().removesuffix(b"}"))


def decode_entry(content: bytes) -> StationEvent:
    """Return the event in a journal or inbox file. Raise InvalidEntryError if it cannot be decoded."""
    try:
        entry = json.loads(content)
        if "version" not in entry:
            entry = _upgrade_unversioned_entry(entry)
        if entry["version"] not in (_UNCHECKSUMMED_ENTRY_VERSION, ENTRY_VERSION):
            raise ValueError(f"version is {entry['version']!r}; expected {ENTRY_VERSION}")
        if entry["version"] == ENTRY_VERSION:
            _verify_checksum(content)
        event = _CODECS[entry["type"]].decode(entry["event"])
        return _get_event_validator().validate_python(event)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InvalidEntryError(f"{type(error).__name__}: {str(error)[:300]}") from error


def _append_checksum(body: bytes) -> bytes:
    return body + _CHECKSUM_FORMAT % zlib.crc32(body)


def _verify_checksum(content: bytes) -> None:
    body = content[: -len(_CHECKSUM_FORMAT % 0)]
    if content != _append_checksum(body):
        raise ValueError(f"the entry does not end with its crc32, which is {zlib.crc32(body):08x}")


def dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def decode_fault_code(value: str) -> FaultCode:
    """Return the stored code, or INTERRUPTED if it is unknown: its sweep must still be counted."""
    try:
        return FaultCode(value)
    except ValueError:
        log.warning("Unknown stored fault code %r; using %s", value, FaultCode.INTERRUPTED.value)
        return FaultCode.INTERRUPTED


def encode_geometry(geometry: Geometry) -> JsonObject:
    return {
        "width_px": geometry.width_px,
        "height_px": geometry.height_px,
        "px_per_mm": geometry.px_per_mm,
        "rotation_deg": geometry.rotation_deg,
        "mirrored": geometry.mirrored,
    }


def decode_geometry(stored: JsonObject) -> Geometry:
    return Geometry(
        width_px=stored["width_px"],
        height_px=stored["height_px"],
        px_per_mm=stored["px_per_mm"],
        rotation_deg=stored["rotation_deg"],
        mirrored=stored["mirrored"],
    )


def encode_model(model: ModelMetadata) -> JsonObject:
    stored: JsonObject = {"id": model.id, "groups": model.groups, "errors": None}
    if model.error_rates:
        stored["errors"] = {
            "named_as": model.error_rates.confusion_matrix,
            "specimens": model.error_rates.support,
            "missed_share": model.error_rates.miss_rate,
        }
    if model.named_subjects:
        stored["names"] = {
            subject: {"group": info.group, **_encode_names(info)}
            for subject, info in model.named_subjects.items()
        }
    return stored


def decode_model(stored: JsonObject) -> ModelMetadata:
    error_rates = None
    if rates := stored["errors"]:
        error_rates = ErrorRates(
            confusion_matrix=rates["named_as"], support=rates["specimens"], miss_rate=rates["missed_share"]
        )
    named_subjects = {
        subject: SubjectInfo(info["group"], *_decode_names(info))
        for subject, info in stored.get("names", {}).items()
    }
    return ModelMetadata(stored["id"], stored["groups"], error_rates, named_subjects)


def _encode_names(source: SubjectInfo | NewLabel | LabelChange) -> JsonObject:
    names = {"chinese_name": source.chinese_name, "scientific_name": source.scientific_name}
    return {key: name for key, name in names.items() if name}


def _decode_names(stored: JsonObject) -> tuple[str | None, str | None]:
    return stored.get("chinese_name"), stored.get("scientific_name")


def encode_observation(observation: Observation) -> tuple[object, ...]:
    """Return the values in stored order, which is that of a journal entry and of the `insects` columns."""
    return (
        observation.x_mm,
        observation.z_mm,
        observation.label,
        observation.score,
        observation.frame_index,
        observation.left_px,
        observation.top_px,
        observation.right_px,
        observation.bottom_px,
        observation.is_manual,
    )


def decode_observation(stored: Any) -> Observation:
    x_mm, z_mm, label, score, frame_index, left_px, top_px, right_px, bottom_px, is_manual = stored
    return Observation(
        x_mm, z_mm, label, score, frame_index, left_px, top_px, right_px, bottom_px, bool(is_manual)
    )


def _encode_sweep(sweep: SweepRecord) -> JsonObject:
    return {
        "id": sweep.id,
        "run": _encode_run(sweep.run),
        "stops_planned": sweep.stops_planned,
        "stops_observed": sweep.stops_observed,
        "imaged_share": sweep.coverage,
        "piled_up": sweep.is_occluded,
        "model": encode_model(sweep.model),
        "runtime": sweep.runtime,
        "insects": [encode_observation(observation) for observation in sweep.observations],
        "frames": [[frame.x_mm, frame.z_mm, frame.image_path] for frame in sweep.frames],
        "obscured": sweep.is_obscured,
        "geometry": encode_geometry(sweep.geometry),
    }


def _decode_sweep(stored: JsonObject) -> SweepRecord:
    return SweepRecord(
        id=stored["id"],
        run=_decode_run(stored["run"]),
        stops_planned=stored["stops_planned"],
        stops_observed=stored["stops_observed"],
        coverage=stored["imaged_share"],
        is_occluded=stored["piled_up"],
        model=decode_model(stored["model"]),
        runtime=stored["runtime"],
        observations=tuple(map(decode_observation, stored["insects"])),
        frames=tuple(FrameRecord(x_mm, z_mm, image_path) for x_mm, z_mm, image_path in stored["frames"]),
        is_obscured=stored["obscured"],
        geometry=decode_geometry(stored["geometry"]),
    )


def _encode_file_batch(batch: FileBatch) -> JsonObject:
    return {
        "id": batch.id,
        "time_s": batch.time_s,
        "files": [
            [file.path, file.captured_s, file.size, file.modified_ns, file.error] for file in batch.files
        ],
        "sweeps": [_encode_sweep(sweep) for sweep in batch.sweeps],
    }


def _decode_file_batch(stored: JsonObject) -> FileBatch:
    files = tuple(
        SourceFile(path, captured_s, size, modified_ns, error)
        for path, captured_s, size, modified_ns, error in stored["files"]
    )
    return FileBatch(stored["id"], stored["time_s"], files, tuple(map(_decode_sweep, stored["sweeps"])))


def _encode_run(run: SweepRun) -> JsonObject:
    fault = run.fault
    return {
        "boot_id": run.boot_id,
        "started_uptime_s": run.started_uptime_s,
        "started_s": run.started_s,
        "clock": run.clock_source,
        "duration_s": run.duration_s,
        "fault": {"code": fault.code.value, "cause": fault.cause, "action": fault.action} if fault else None,
        "lamp_s": run.lamp_s,
        "rain_s": run.rain_s,
    }


def _decode_run(stored: JsonObject) -> SweepRun:
    fault = stored["fault"]
    return SweepRun(
        boot_id=stored["boot_id"],
        started_uptime_s=stored["started_uptime_s"],
        started_s=stored["started_s"],
        clock_source=stored["clock"],
        duration_s=stored["duration_s"],
        fault=Fault(decode_fault_code(fault["code"]), fault["cause"], fault["action"]) if fault else None,
        lamp_s=stored["lamp_s"],
        rain_s=stored["rain_s"],
    )


def _encode_correction(correction: Correction) -> JsonObject:
    annotations = [_encode_annotation(annotation) for annotation in correction.annotations]
    return {
        "id": correction.id,
        "time_s": correction.time_s,
        "verdicts": annotations,
        "reviews": dict(correction.review_outcomes),
    }


def _decode_correction(stored: JsonObject) -> Correction:
    annotations = tuple(map(_decode_annotation, stored["verdicts"]))
    return Correction(stored["id"], stored["time_s"], annotations, stored.get("reviews", {}))


def _encode_annotation(annotation: Annotation) -> JsonObject:
    crop = annotation.crop
    observation = annotation.manual_observation
    origin = annotation.origin
    return {
        "sweep_id": annotation.sweep_id,
        "number": annotation.observation_index,
        "label": annotation.label,
        "crop": crop and {"jpeg": urlsafe_b64encode(crop.jpeg).decode(), "px_per_mm": crop.px_per_mm},
        "until_s": annotation.last_seen_s,
        "missed": encode_observation(observation) if observation else None,
        "origin": [origin.sweep_id, origin.observation_index] if origin else None,
    }


def _decode_annotation(stored: JsonObject) -> Annotation:
    crop = stored["crop"]
    return Annotation(
        sweep_id=stored["sweep_id"],
        observation_index=stored["number"],
        label=stored["label"],
        crop=Crop(urlsafe_b64decode(crop["jpeg"]), crop["px_per_mm"]) if crop else None,
        last_seen_s=stored["until_s"],
        manual_observation=decode_observation(stored["missed"]) if stored["missed"] else None,
        origin=ObservationRef(*stored["origin"]) if stored.get("origin") else None,
    )


def _encode_label(label: NewLabel) -> JsonObject:
    return {"name": label.name, "group": label.group, **_encode_names(label)}


def _decode_label(stored: JsonObject) -> NewLabel:
    return NewLabel(stored["name"], stored["group"], *_decode_names(stored))


def _encode_label_change(change: LabelChange) -> JsonObject:
    return {
        "id": change.id,
        "time_s": change.time_s,
        "name": change.name,
        "new_name": change.new_name,
        "new_group": change.new_group,
        **_encode_names(change),
    }


def _decode_label_change(stored: JsonObject) -> LabelChange:
    return LabelChange(
        stored["id"],
        stored["time_s"],
        stored["name"],
        stored["new_name"],
        stored["new_group"],
        *_decode_names(stored),
    )


def _encode_audit(audit: AuditSample) -> JsonObject:
    return {
        "id": audit.id,
        "time_s": audit.time_s,
        "model": audit.model_id,
        "sweeps": audit.sweep_count,
        "strata": audit.stratum_sizes,
        "drawn": [[item.sweep_id, item.observation_index, item.predicted_label] for item in audit.items],
    }


def _decode_audit(stored: JsonObject) -> AuditSample:
    return AuditSample(
        id=stored["id"],
        time_s=stored["time_s"],
        model_id=stored["model"],
        sweep_count=stored["sweeps"],
        stratum_sizes=stored["strata"],
        items=tuple(AuditItem(sweep_id, index, label) for sweep_id, index, label in stored["drawn"]),
    )


def _encode_recount(recount: Recount) -> JsonObject:
    predictions = {
        sweep_id: [[label, score] for label, score in pairs]
        for sweep_id, pairs in recount.predictions.items()
    }
    model = encode_model(recount.model)
    return {"id": recount.id, "time_s": recount.time_s, "model": model, "answers": predictions}


def _decode_recount(stored: JsonObject) -> Recount:
    predictions = {
        sweep_id: tuple(Prediction(label, score) for label, score in pairs)
        for sweep_id, pairs in stored["answers"].items()
    }
    return Recount(stored["id"], stored["time_s"], decode_model(stored["model"]), predictions)


def _encode_tick(tick: Tick) -> JsonObject:
    return {
        "boot": {
            "id": tick.boot.id,
            "uptime_s": tick.boot.uptime_s,
            "system_epoch_s": tick.boot.system_epoch_s,
            "source": tick.boot.source,
            "epoch_s": tick.boot.epoch_s,
        },
        "night_over": tick.is_night_over,
        "next_sweep_s": tick.next_sweep_s,
        "temperature_c": tick.temperature_c,
        "awaiting_clock": tick.is_awaiting_clock,
        "battery_low": tick.is_battery_low,
        "lamp_off_failed": tick.has_lamp_off_failed,
    }


def _decode_tick(stored: JsonObject) -> Tick:
    boot = stored["boot"]
    return Tick(
        boot=Boot(boot["id"], boot["uptime_s"], boot["system_epoch_s"], boot["source"], boot["epoch_s"]),
        is_night_over=stored["night_over"],
        next_sweep_s=stored["next_sweep_s"],
        temperature_c=stored["temperature_c"],
        is_awaiting_clock=stored["awaiting_clock"],
        is_battery_low=stored.get("battery_low"),
        has_lamp_off_failed=stored.get("lamp_off_failed"),
    )


def _encode_equipment_change(change: EquipmentChange) -> JsonObject:
    alert = _encode_alert(change.alert) if change.alert else None
    return {"id": change.id, "time_s": change.time_s, "part": change.component.value, "alert": alert}


def _decode_equipment_change(stored: JsonObject) -> EquipmentChange:
    alert = _decode_alert(stored["alert"]) if stored["alert"] else None
    return EquipmentChange(stored["id"], stored["time_s"], Component(stored["part"]), alert)


def _encode_alert(alert: Alert) -> JsonObject:
    return {
        "code": alert.code,
        "severity": alert.severity,
        "cause": alert.cause,
        "action": alert.action,
        "subject": alert.subject,
        "count": alert.count,
        "doubtful": alert.is_uncertain,
        "fault": alert.fault_code,
    }


def _decode_alert(stored: JsonObject) -> Alert:
    return Alert(
        code=stored["code"],
        severity=stored["severity"],
        cause=stored["cause"],
        action=stored["action"],
        subject=stored["subject"],
        count=stored["count"],
        is_uncertain=stored["doubtful"],
        fault_code=stored.get("fault"),
    )


class _Codec(NamedTuple):
    event_class: type
    encode: Callable[[Any], JsonObject]
    decode: Callable[[JsonObject], StationEvent]


# By an entry's `type`.
_CODECS = {
    "sweep": _Codec(SweepRecord, _encode_sweep, _decode_sweep),
    "file_batch": _Codec(FileBatch, _encode_file_batch, _decode_file_batch),
    "correction": _Codec(Correction, _encode_correction, _decode_correction),
    "label": _Codec(NewLabel, _encode_label, _decode_label),
    "label_change": _Codec(LabelChange, _encode_label_change, _decode_label_change),
    "audit": _Codec(AuditSample, _encode_audit, _decode_audit),
    "recount": _Codec(Recount, _encode_recount, _decode_recount),
    "tick": _Codec(Tick, _encode_tick, _decode_tick),
    "equipment_change": _Codec(EquipmentChange, _encode_equipment_change, _decode_equipment_change),
}
# Release 0.1.0 stored no type. Each of these keys occurs in one type of event only.
_TYPE_BY_UNIQUE_KEY = {
    "run": "sweep",
    "verdicts": "correction",
    "group": "label",
    "drawn": "audit",
    "answers": "recount",
    "boot": "tick",
    "part": "equipment_change",
}


def _upgrade_unversioned_entry(event: JsonObject) -> JsonObject:
    """Convert an entry of release 0.1.0, which is the bare event, to version 1."""
    types = [name for key, name in _TYPE_BY_UNIQUE_KEY.items() if key in event]
    if len(types) != 1:
        raise ValueError(f"the entry has no version, and its keys match {len(types)} types; expected 1")
    if types == ["sweep"]:
        fault = event["run"].pop("cause")
        event["run"]["fault"] = _split_fault_text(fault["code"], fault["text"]) if fault else None
    return {"type": types[0], "version": 1, "event": event}


def _split_fault_text(code: str, text: str) -> JsonObject:
    """Split a fault of release 0.1.0, whose first sentence is the cause and whose rest is the action."""
    cause, separator, action = text.partition(". ")
    return {"code": code, "cause": cause + separator.rstrip(), "action": action}


@cache
def _get_event_validator() -> TypeAdapter[StationEvent]:
    """Return a validator that checks the type of every field of a decoded event."""
    return TypeAdapter(StationEvent, config=ConfigDict(revalidate_instances="always"))
