import re

import pytest

from support.office import make_alert_payload, make_clearing_payload, parse_payload
from trapd.core.alert_rules import PEST_CODES
from trapd.core.faults import Component, FaultCode
from trapd.i18n import Translator
from trapd.i18n.fault_texts import explain_fault
from trapd.office.alerts import OFFICE_CODES
from trapd.reports.alert_text import format_alert

CHINESE = Translator("zh")


def is_chinese(text):
    return bool(re.search("[\u4e00-\u9fff]", text))


def format_payload(payload, translator=CHINESE):
    return format_alert(parse_payload(payload), translator)


def test_every_fault_code_has_its_own_chinese_cause_and_action():
    texts = [format_payload(make_alert_payload("a", "rig", fault=code.value)) for code in FaultCode]
    assert [(text.cause, text.action) for text in texts] == [
        explain_fault(code, CHINESE) for code in FaultCode
    ]
    assert len({text.cause for text in texts}) == len({text.action for text in texts}) == len(FaultCode)
    assert all(is_chinese(text.cause) and is_chinese(text.action) and not text.detail for text in texts)


@pytest.mark.parametrize("code", [*map(str, Component), *sorted(PEST_CODES), *OFFICE_CODES])
def test_every_alert_code_has_chinese_texts(code):
    payload = make_alert_payload("a", code, subject="brown", count=5)
    for text in (format_payload(payload), format_payload(make_clearing_payload(payload))):
        assert all(map(is_chinese, (text.headline, text.cause, text.action)))


@pytest.mark.parametrize("fields", [{}, {"fault": "code_from_newer_station"}])
def test_unknown_fault_keeps_station_cause_as_detail(fields):
    payload = make_alert_payload("a", "camera", **fields)
    assert format_payload(payload).detail == payload["cause"]


def test_english_alert_has_station_texts():
    payload = make_alert_payload("a", "rig", fault="stalled")
    assert format_payload(payload, Translator())[1:] == (payload["cause"], payload["action"], "")


def test_chinese_pest_alert_has_revision_and_carry_over():
    fields = {"subject": "brown", "count": 577, "previous_count": 379, "carried_over": 500}
    text = format_payload(make_alert_payload("a", "above_threshold", **fields))
    assert re.findall(r"\d+", text.headline + text.cause) == ["577", "379", "500"]
