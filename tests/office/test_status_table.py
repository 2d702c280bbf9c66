import io

import pytest
from rich.console import Console

from support.office import make_alert_payload, make_health_payload, make_payload, parse_payload
from trapd.office.status_table import StatusTable

TIMEOUT_S = 3600


def render_lines(payloads, now_s=0, max_rows=None):
    table = StatusTable(TIMEOUT_S)
    for payload in payloads:
        table.add_message(parse_payload(payload), is_retained=False, now_s=0)
    output = io.StringIO()
    Console(width=80, file=output).print(table.build_table(now_s, max_rows))
    return output.getvalue().splitlines()


def test_table_with_max_rows_has_one_line_per_station_and_full_ids():
    alerts = [make_alert_payload("x", "above_threshold", subject="planthopper")] * 3
    payloads = [make_health_payload(f"jiangning-paddy-{index:02d}", alerts) for index in range(30)]
    _, *rows, caption = render_lines(payloads, max_rows=21)
    assert len(rows) == 21
    assert rows[-1].split()[:2] == ["jiangning-paddy-20", "online"]
    assert "9 more" in caption


def test_table_sorts_outbreak_before_faults_before_first_arrivals():
    codes = {"p-10": "first_arrival", "p-9": "first_arrival", "p-30": "lamp", "p-40": "above_threshold"}
    payloads = [make_health_payload("p-1")]
    for station_id, code in codes.items():
        payloads.append(make_health_payload(station_id, [make_alert_payload(station_id, code)]))
    _, *rows, caption = render_lines(payloads)
    assert [row.split()[0] for row in rows] == ["p-40", "p-30", "p-9", "p-10", "p-1"]
    assert "5 stations, 4 " in caption


@pytest.mark.parametrize(
    ("payload", "now_s", "expected_state"),
    [
        (make_payload("status", "a", state="online"), TIMEOUT_S, "online"),
        (make_payload("status", "a", state="online"), TIMEOUT_S + 1, "silent"),
        (make_payload("status", "a", state="offline"), 0, "offline"),
        (make_health_payload("a", paused_until="2030-01-01T00:00:00Z"), 0, "paused"),
    ],
)
def test_table_shows_station_state(payload, now_s, expected_state):
    assert render_lines([payload], now_s)[1].split()[:2] == ["a", expected_state]


@pytest.mark.parametrize(
    ("now_h", "expected_state", "attention_count"),
    [(11, "sleeps to 17:50", 0), (12, "silent (did not wake)", 1)],
)
def test_table_shows_name_and_sleep(now_h, expected_state, attention_count):
    status = make_payload(
        "status", "a", state="offline", reason="sleeping", sleeping_until="1970-01-01T17:50:00+07:00"
    )
    _, row, caption = render_lines([make_health_payload("a", name="东湖"), status], now_h * 3600)
    assert row.startswith("a 东湖")
    assert expected_state in row
    assert f"{attention_count} to look at" in caption
