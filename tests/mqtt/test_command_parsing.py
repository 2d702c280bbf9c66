import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from trapd.mqtt.commands import parse_command


def parse_fields(**fields):
    return parse_command(json.dumps({"id": "command-1", "expires": "2027-07-02T12:00:00Z"} | fields))


@given(st.text("01_ .+-e\u0661", max_size=4) | st.integers(0, 2**53).map(str))
def test_correction_key_is_accepted_only_in_canonical_form(key):
    try:
        command = parse_fields(command="corrections", verdicts={key: None})
    except ValidationError:
        assert not re.fullmatch("0|[1-9][0-9]*", key)
    else:
        assert list(map(str, command.annotations)) == [key]


def test_resend_range_must_be_ascending():
    parse_fields(command="resend", first="2027-07-01", last="2027-07-02")
    with pytest.raises(ValidationError):
        parse_fields(command="resend", first="2027-07-02", last="2027-07-01")
