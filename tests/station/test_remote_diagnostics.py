"""The `doctor` and `log` commands: their content, their bounds, and the secrets that they must not hold."""

import json
import logging
from base64 import b64encode
from urllib.parse import quote

import pytest

from support.dashboard import add_station, add_user, create_client
from support.mosquitto import RecordingSubscriber
from support.office import open_office_harness
from support.station_harness import build_scripted_config
from support.stations import PLATE, build_station_config, run_station_in_background, run_trapd
from support.waiting import wait_until
from trapd.errors import TrapdError
from trapd.mqtt.commands import MAX_LOG_LINES
from trapd.office.command_client import get_reply_lines, send_command
from trapd.office.views import diagnostics as diagnostics_views
from trapd.sim.station import simulate_station
from trapd.station.recent_log import LOG_FILE, capture_recent_log
from trapd.station.remote_diagnostics import MAX_REPLY_BYTES, RemoteDiagnostics
from trapd.station.secrets import create_redactor
from trapd.utils.subprocesses import CommandError, run_command

log = logging.getLogger("trapd.test")
SECRET = "Zq7xV2mKp9"
PAGE_PATH = "/stations/test/diagnostics"


def build_camera_tables(source):
    return {"camera": {"kind": "stream", "source": source}}


@pytest.mark.parametrize(
    "tables",
    [
        {"mqtt": {"username": "test", "password_env": "TRAPD_TEST_PASSWORD"}},
        {"mqtt": {"username": "test", "password_file": "password.txt"}},
        {"mqtt": {"username": "test", "password_file": SECRET}},
        {"web": {"password_env": "TRAPD_TEST_PASSWORD"}},
        {"web": {"password_env": SECRET}},
        {"web": {"password_file": "password.txt"}},
        build_camera_tables(f"rtsp://admin:{SECRET}@camera.invalid/main"),
        build_camera_tables(f"rtsp://{SECRET}@camera.invalid/main"),
        build_camera_tables(f"http://camera.invalid/video?user=a&pwd={SECRET}"),
        build_camera_tables(f"http://camera.invalid/{SECRET}/video"),
        {"power": {"down_command": ["relay", "-P", SECRET]}},
        {"sensors": {"signal": {"command": f"modem --login=admin:{SECRET}"}}},
        {"sensors": {"air_temperature": {"command": f"curl https://sensor.invalid/read?id={SECRET}"}}},
        {"sensors": {"supply_voltage": {"command": ["sh", "-c", f"PIN='{SECRET}' read-voltage"]}}},
    ],
)
def test_secret_of_each_config_field_is_redacted(tmp_path, monkeypatch, tables):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAPD_TEST_PASSWORD", SECRET)
    (tmp_path / "password.txt").write_text(f"{SECRET}\r\n")
    redactor = create_redactor(build_scripted_config(tmp_path, **tables))
    assert redactor.redact_text(f"denied ({SECRET}) for {SECRET[:-1]}") == "denied (REDACTED) for REDACTED"


def test_lamp_command_that_echoes_its_arguments_leaks_nothing(tmp_path):
    command = ["sh", "-c", 'echo "$1" >&2; false', "sh", SECRET]
    config = build_scripted_config(tmp_path)
    config = config.model_copy(update={"lamp": config.lamp.model_copy(update={"on_command": command})})
    with pytest.raises(CommandError, match=SECRET) as raised:
        run_command(command, timeout_s=60)
    assert SECRET not in create_redactor(config).redact_text(str(raised.value))


@pytest.mark.parametrize("password", ["a/b@c 密码'\\x", "123"])
def test_camera_password_is_redacted_in_any_encoding(tmp_path, password):
    tables = build_camera_tables(f"rtsp://admin:{quote(password, safe='')}@camera.invalid/")
    redactor = create_redactor(build_scripted_config(tmp_path, **tables))
    basic_token = b64encode(f"admin:{password}".encode()).decode()
    for text in (password, quote(password, safe=""), repr(password), json.dumps(password), basic_token):
        assert redactor.redact_text(text).strip("'\"") == "REDACTED"


@pytest.mark.parametrize(
    "text",
    [
        f"GET https://a:{SECRET}@host.invalid/ failed",
        f"https://host.invalid/hook/{SECRET}.",
        f"Authorization: Bearer {SECRET}",
        f'{{"api_key": "a {SECRET}"}}',
        f"密码：{SECRET}",
        f"-----BEGIN EC PRIVATE KEY-----\n{SECRET}\n-----END EC PRIVATE KEY-----",
        f"-----BEGIN PRIVATE KEY-----\n{SECRET}",
    ],
)
def test_unknown_secret_is_redacted_by_its_form(tmp_path, text):
    assert SECRET not in create_redactor(build_scripted_config(tmp_path)).redact_text(text)


def test_ordinary_text_is_unchanged(tmp_path):
    text = "Sweep complete in 412 s: brown 123. It is served at http://127.0.0.1:8750. Check [mqtt] key_file."
    assert create_redactor(build_scripted_config(tmp_path)).redact_text(text) == text


def test_log_survives_restart_with_fatal_error_and_no_secret(tmp_path):
    config = build_scripted_config(tmp_path, power={"down_command": ["relay", SECRET]})
    with capture_recent_log(config):
        log.warning("first %s", SECRET)
    with pytest.raises(TrapdError), capture_recent_log(config):
        raise TrapdError("second")
    with capture_recent_log(config) as recent_log:
        assert [line.split()[-1] for line in recent_log.get_lines()] == ["REDACTED", "second"]
    assert SECRET not in (tmp_path / LOG_FILE).read_text()


def test_log_reply_is_bounded_and_keeps_latest_lines(tmp_path):
    config = build_scripted_config(tmp_path)
    with capture_recent_log(config) as recent_log:
        for index in range(MAX_LOG_LINES + 10):
            log.warning("%d \x1b[2J%s", index, '稻"' * 400)
    diagnostics = RemoteDiagnostics(lambda: config, lambda: None, recent_log)
    assert len(recent_log.get_lines()) == MAX_LOG_LINES
    lines = diagnostics.prepare_lines(diagnostics.get_log_lines(MAX_LOG_LINES))
    assert MAX_REPLY_BYTES / 2 < len(json.dumps(lines, ensure_ascii=False).encode()) < MAX_REPLY_BYTES + 100
    assert f" {MAX_LOG_LINES + 9} " in lines[-1]
    assert all(line.isprintable() for line in lines)


@pytest.fixture
def office(tmp_path, mosquitto):
    (tmp_path / "office").mkdir()
    with open_office_harness(tmp_path / "office") as office:
        office.config = office.config.model_copy(update={"mqtt": mosquitto.config})
        add_station(office, "test", [1])
        yield office


def test_diagnostics_reach_cli_and_dashboard_without_disturbing_sweeps(tmp_path, mosquitto, office):
    script_path = tmp_path / "sensor.sh"
    script_path.write_text('echo "<script>$1" >&2; false')
    sensors = {"signal": {"command": ["sh", str(script_path), SECRET]}}
    config = build_station_config(
        tmp_path / "state", mqtt=mosquitto.config, sensors=sensors, plc={"reply_timeout_s": 2}
    )
    with (
        simulate_station(PLATE, config) as station,
        RecordingSubscriber(mosquitto.config.port) as subscriber,
        run_station_in_background(station.config),
    ):
        wait_until(lambda: subscriber.get_messages("health"))
        reply = send_command(mosquitto.config, "test", {"command": "doctor"}, 60)
        process = run_trapd("send", "--broker", mosquitto.config.address, "test", "doctor", cwd=tmp_path)
        page = create_client(office).post(PAGE_PATH, data={"command": "log"}).text
        sweep = wait_until(lambda: subscriber.get_messages("sweep"), 120)[0]
        states = [message["state"] for message in subscriber.get_messages("status")]

    statuses = {line.split()[1]: line.split()[0] for line in get_reply_lines(reply)}
    assert statuses.items() >= {"model": "ok", "broker": "ok", "disk": "ok", "sensors": "failed"}.items()
    assert process.returncode == 1
    assert "[sensors.signal]" in process.stdout
    assert "[sensors.signal]: sh exited with status 1 (&lt;script&gt;REDACTED)" in page
    assert sweep["complete"]
    assert states == ["online"]


def test_dashboard_reports_silent_station_and_refuses_viewer(office, monkeypatch):
    monkeypatch.setattr(diagnostics_views, "REPLY_TIMEOUT_S", 0.1)
    assert create_client(office).post(PAGE_PATH, data={"command": "doctor"}).status_code == 504
    assert create_client(office).post(PAGE_PATH, data={"command": "sweep"}).status_code == 400
    add_user(office, "viewer", "viewer")
    client = create_client(office, "viewer")
    assert client.get(PAGE_PATH).status_code == 200
    assert client.post(PAGE_PATH, data={"command": "log"}).status_code == 403
