"""Fault descriptions and label names are report cell values, so their text is a public interface."""

import pytest

from trapd.core.faults import FaultCode
from trapd.i18n import Translator
from trapd.i18n.display_names import describe_fault, describe_faults, get_label_name, get_term_name

CODES_BY_DESCRIPTION = {
    "the station was not running": "not_running stopped",
    "the clock was wrong": "clock",
    "insects lay in piles": "piled_up",
    "the plate kind seems wrong": "wrong_plate_kind",
    "earlier records were lost": "records_lost",
    "the plate was hidden": "obscured",
    "the model changed": "model_changed",
    "the lens was fogged": "low_contrast",
    "the scale seems wrong": "wrong_scale",
    "the model did not recognize the view": "unfamiliar_frame",
    "no sweep was scheduled": "unscheduled",
    "rain": "rain",
    "the lamp was out": "lamp dark_frame",
    "someone stopped the rig": "maintenance emergency_stop",
    "a camera fault": "bright_frame blurred_frame picture_unmoved camera_lost camera_hung camera_frozen "
    "camera_size camera_control",
    "a rig fault": "plc_link plc_stopped plc_program rig_in_use not_homed no_settings no_heartbeat "
    "interrupted servo_alarm stalled limit_switch homing_failed move_timeout wrong_position out_of_range "
    "pulse_output",
    "some image files were not counted": "undated_file unreadable_file",
    "images are missing": "directory_lost missing_images",
}


def test_every_fault_code_has_expected_description():
    expected = {code: text for text, codes in CODES_BY_DESCRIPTION.items() for code in codes.split()}
    assert {code.value: describe_fault(code.value, Translator()) for code in FaultCode} == expected


@pytest.mark.parametrize("code", ["", "code_from_newer_station"])
def test_unknown_fault_code_is_described_as_rig_fault(code):
    assert describe_fault(code, Translator()) == describe_fault(FaultCode.STALLED, Translator())


def test_describe_faults_omits_duplicate_descriptions():
    assert describe_faults(["rain", "lamp", "dark_frame"], Translator()) == "rain; the lamp was out"


@pytest.mark.parametrize("get_name", [get_label_name, get_term_name])
def test_unknown_name_is_returned_unformatted(get_name):
    assert get_name("{0}", Translator("zh")) == "{0}"
