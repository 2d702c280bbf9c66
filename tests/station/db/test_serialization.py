import itertools
import json
from dataclasses import replace

import pytest

from support.station_harness import MODEL, make_insects, make_run, make_sweep
from trapd.core.alerts import Alert
from trapd.core.clock import Boot
from trapd.core.faults import Component, Fault, FaultCode
from trapd.core.geometry import Geometry
from trapd.core.records import (
    Annotation,
    AuditItem,
    AuditSample,
    Correction,
    Crop,
    EquipmentChange,
    FrameRecord,
    LabelChange,
    NewLabel,
    Observation,
    ObservationRef,
    Prediction,
    Recount,
    Tick,
)
from trapd.station.db.serialization import InvalidEntryError, decode_entry, encode_entry

# Its cause has two sentences, so the text alone would not determine the action.
FAULT = Fault(FaultCode.STALLED, "X stalled. It is at 12 mm.", "Clear the rail.")
MANUAL_OBSERVATION = Observation(1.5, 2.5, "螟蛾", 0.0, 3, 4, 5, 6, 7, is_manual=True)
# No field has its default value.
EVENTS = {
    "sweep": replace(
        make_sweep(make_run(0, 18, FAULT), make_insects(2), stops_observed=20, is_occluded=True),
        frames=(FrameRecord(35.0, 25.0, "pictures/00000001/0.jpg"), FrameRecord(70.0, 25.0, None)),
        geometry=Geometry(640, 480, 12.5, 90.0, True),
        is_obscured=True,
    ),
    "correction": Correction(
        "id",
        1.5,
        (
            Annotation(
                "sweep",
                2,
                "brown",
                Crop(bytes(range(256)), 10.0),
                3.5,
                MANUAL_OBSERVATION,
                origin=ObservationRef("earlier", 4),
            ),
        ),
    ),
    "label": NewLabel("螟蛾", "other"),
    "label_change": LabelChange("c1", 5.0, "螟蛾", "moth", "other"),
    "audit": AuditSample("id", 1.5, "model", 3, {"brown": 9}, (AuditItem("sweep", 2, "brown"),)),
    "recount": Recount("id", 1.5, MODEL, {"sweep": (Prediction("brown", 0.5),)}),
    "tick": Tick(Boot("boot", 1.0, 2.0, "plc", 3.0), True, 4.0, 50.0, True),
    "equipment_change": EquipmentChange(
        "id", 1.5, Component.PLATE, Alert("piled_up", "warning", "cause", "action", "brown", 3, True)
    ),
}


def encode_version_1(event_type):
    """Return an entry whose checksum is not verified."""
    return encode_entry(EVENTS[event_type]).replace(b'"version":2', b'"version":1')


@pytest.mark.parametrize("event_type", EVENTS)
def test_entry_round_trips_with_type_and_version(event_type):
    content = encode_entry(EVENTS[event_type])
    assert json.loads(content)["type"] == event_type
    assert json.loads(content)["version"] == 2
    assert decode_entry(content) == EVENTS[event_type]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff",
        b"[]",
        b"7",
        b"{}",
        b'{"name": "moth", "group": "other", "boot": {}}',
        b'{"type": "label", "version": 2, "event": {"name": "moth", "group": "other"}}',
        b'{"type": "label", "version": 3, "event": {"name": "moth", "group": "other"}}',
        b'{"type": "unknown", "version": 1, "event": {}}',
        b'{"type": "label", "version": 1, "event": {"name": "moth"}}',
        b'{"type": "label", "version": 1, "event": {"name": 7, "group": "other"}}',
        encode_version_1("tick").replace(b'"plc"', b'"plb"'),
        encode_version_1("tick").replace(b"awaiting_clock", b"awaiting_clocj"),
        encode_version_1("sweep").replace(b'"brown",0.9', b'"brown",null'),
    ],
    ids=lambda content: str(len(content)),
)
def test_invalid_entry_is_rejected(content):
    with pytest.raises(InvalidEntryError):
        decode_entry(content)


@pytest.mark.parametrize(
    ("text", "cause", "action"),
    [
        ("X stalled. Clear the rail. Then reset.", "X stalled.", "Clear the rail. Then reset."),
        ("The lamp is out because of rain.", "The lamp is out because of rain.", ""),
    ],
)
def test_unversioned_fault_text_is_split_into_cause_and_action(text, cause, action):
    event = json.loads(encode_entry(EVENTS["sweep"]))["event"]
    del event["run"]["fault"]
    event["run"]["cause"] = {"code": "stalled", "text": text}
    fault = decode_entry(json.dumps(event).encode()).run.fault
    assert fault == Fault(FaultCode.STALLED, cause, action)
    assert fault.text == text


def test_entry_with_any_flipped_bit_is_rejected():
    content = encode_entry(EVENTS["tick"])
    for offset, bit_index in itertools.product(range(len(content)), range(8)):
        flipped = bytearray(content)
        flipped[offset] ^= 1 << bit_index
        with pytest.raises(InvalidEntryError):
            decode_entry(bytes(flipped))
