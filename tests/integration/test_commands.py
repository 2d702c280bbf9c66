"""Commands sent through a real broker to the whole daemon."""

import json
import shutil
import time
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from uuid import uuid4

import pytest

from support.mosquitto import RecordingSubscriber
from support.stations import (
    PLATE,
    build_idle_schedule,
    build_station_config,
    run_station_in_background,
    run_trapd,
)
from support.waiting import wait_until
from trapd.mqtt.connection import BlockingClient
from trapd.office.command_client import send_command
from trapd.sim.station import simulate_station
from trapd.vision.image_io import read_image

COMMAND_TOPIC = "trapd/test/command"
ALL_PERMISSIONS = {"hardware": True, "corrections": True}


def build_command(name, ttl_s=600, **fields):
    expires = datetime.now(timezone.utc) + timedelta(seconds=ttl_s)
    return json.dumps({"id": str(uuid4()), "command": name, "expires": expires.isoformat()} | fields)


class RemoteStation:
    """A station as the office sees it. Its window is hours away, so it sweeps only on command."""

    def __init__(self, config, subscriber, client, working_directory):
        self._config = config
        self._subscriber = subscriber
        self._client = client
        self._working_directory = working_directory

    @contextmanager
    def run_daemon(self, protocol="5", **permissions):
        """Enter once the daemon is subscribed, and exit once all that it published has been received."""
        sections = {
            "commands": self._config.commands.model_copy(update=permissions),
            "mqtt": self._config.mqtt.model_copy(update={"protocol": protocol}),
        }
        health_count = len(self.get_messages("health"))
        with run_station_in_background(self._config.model_copy(update=sections)):
            wait_until(lambda: len(self.get_messages("health")) > health_count)
            yield
        wait_until(lambda: self.get_messages("status")[-1]["state"] == "offline")

    def get_messages(self, kind):
        return self._subscriber.get_messages(kind)

    def publish_command(self, payload, retain=False):
        self._client.publish(COMMAND_TOPIC, payload, retain=retain)

    def request_outcome(self, payload, retain=False):
        reply_count = len(self.get_messages("reply"))
        self.publish_command(payload, retain)
        return wait_until(lambda: self.get_messages("reply")[reply_count:])[0]["outcome"]

    def send_command(self, name, **fields):
        return send_command(self._config.mqtt, "test", {"command": name, **fields}, 30)

    def run_cli(self, *arguments):
        address = self._config.mqtt.address
        return run_trapd("send", "--broker", address, "test", *arguments, cwd=self._working_directory)


@pytest.fixture
def remote(tmp_path, mosquitto):
    config = build_station_config(tmp_path, mqtt=mosquitto.config, schedule=build_idle_schedule())
    with (
        simulate_station(PLATE, config) as station,
        RecordingSubscriber(mosquitto.config.port) as subscriber,
        BlockingClient(mosquitto.config) as client,
    ):
        yield RemoteStation(station.config, subscriber, client, tmp_path)


def test_default_config_forbids_hardware_and_correction_commands(remote):
    with remote.run_daemon():
        for name in ("sweep", "pause", "resume"):
            assert remote.request_outcome(build_command(name)) == "forbidden"
        assert remote.request_outcome(build_command("corrections", verdicts={})) == "forbidden"
        forbidden_process = remote.run_cli("sweep")
        assert forbidden_process.returncode == 1
        assert "[commands] hardware = true" in forbidden_process.stderr
        assert remote.run_cli("status").returncode == 0
        assert remote.get_messages("reply")[-1]["result"]["stops_done"] is None
    assert remote.get_messages("sweep") == []


def test_invalid_command_is_rejected_with_its_outcome(remote):
    cases = [
        (build_command("sweep", ttl_s=-1), "expired"),
        (build_command("sweep", ttl_s=86_400), "malformed"),
        (build_command("sweep", expires=None), "malformed"),
        (build_command("sweep", now=True), "malformed"),
        (build_command("sweep", id=None), "malformed"),
        (build_command("dance"), "malformed"),
        (build_command("pause", hours=float("inf")), "malformed"),
        (build_command("sweep") + " " * 70_000, "oversized"),
        (b"\xff" + b"[" * 9999, "malformed"),
    ]
    with remote.run_daemon(**ALL_PERMISSIONS):
        for payload, expected_outcome in cases:
            assert remote.request_outcome(payload) == expected_outcome, payload[:120]
        assert remote.send_command("status").result["stops_done"] is None
    assert remote.get_messages("sweep") == []


def test_pause_and_command_ids_survive_restart(remote):
    sweep_command = build_command("sweep")
    with remote.run_daemon(**ALL_PERMISSIONS):
        assert remote.request_outcome(build_command("pause")) == "done"
        assert remote.request_outcome(sweep_command) == "failed"
    with remote.run_daemon(**ALL_PERMISSIONS):
        assert remote.request_outcome(build_command("sweep")) == "failed"
        assert remote.request_outcome(build_command("resume")) == "done"
        assert remote.request_outcome(sweep_command) == "repeated"
    assert remote.get_messages("sweep") == []


def test_retained_command_is_never_executed(remote):
    with remote.run_daemon(**ALL_PERMISSIONS):
        assert remote.request_outcome(build_command("sweep", id="retained-sweep"), retain=True) == "retained"
    for protocol in ("5", "3.1.1"):
        with remote.run_daemon(protocol, **ALL_PERMISSIONS):
            # Commands are handled in order, so a replayed one is answered before this one.
            assert remote.send_command("status").result["stops_done"] is None
    outcomes = [reply["outcome"] for reply in remote.get_messages("reply") if reply["to"] == "retained-sweep"]
    # The broker replays it under MQTT 3.1.1 only.
    assert outcomes == ["retained", "retained"]
    assert remote.get_messages("sweep") == []


def test_command_flood_is_rate_limited(remote):
    with remote.run_daemon():
        for _ in range(300):
            remote.publish_command("x")
        wait_until(lambda: any(reply["outcome"] == "busy" for reply in remote.get_messages("reply")))
    outcomes = [reply["outcome"] for reply in remote.get_messages("reply")]
    assert outcomes == ["malformed"] * 60 + ["busy"]


def check_remote_audit(remote, night, audit_directory):
    """Label one crop as not an insect and the others as one species, and return the revised night."""
    remote.run_cli("audit", night["night"], audit_directory.name)
    first_crop, *other_crops = sorted(audit_directory.glob("*.jpg"))
    assert 1 + len(other_crops) == sum(night["groups"].values())
    assert remote.run_cli("corrections", audit_directory).returncode == 1, "no crop is sorted"

    copy_name = f"{first_crop.stem} - Copy.JPG"
    conflicting_copy = audit_directory / "1 Brown planthopper" / copy_name
    shutil.copy(first_crop, conflicting_copy)
    shutil.copy(first_crop, audit_directory / "6 Not an insect" / copy_name)
    conflict_process = remote.run_cli("corrections", audit_directory)
    assert conflict_process.returncode == 1
    assert first_crop.stem in conflict_process.stderr

    conflicting_copy.unlink()
    (audit_directory / "1 Brown planthopper/Thumbs.db").touch()
    for crop in other_crops:
        crop.rename(audit_directory / "3 Small brown planthopper" / crop.name)
    assert remote.run_cli("corrections", audit_directory).returncode == 0
    audited_night, *_ = wait_until(
        lambda: [message for message in remote.get_messages("night") if message["ranges_from"] == "night"]
    )
    assert audited_night["groups"] == {"planthopper": len(other_crops), "other": 0}
    return audited_night


def check_remote_acknowledgment(remote, broker_address):
    alert = remote.get_messages("alert")[0]
    assert remote.send_command("acknowledge", alert="zzzz").outcome == "failed"
    # An open alert's cause has the current count, which the audit has changed.
    cause_suffix = alert["cause"].partition(str(alert["count"]))[2]
    assert cause_suffix
    assert cause_suffix in remote.run_cli("acknowledge", alert["alert"][:8]).stdout
    assert "first_arrival planthopper (seen)" in run_trapd("watch", "--broker", broker_address).stdout


def test_office_sweeps_audits_acknowledges_and_resends_remotely(remote, tmp_path, mosquitto):
    with remote.run_daemon(**ALL_PERMISSIONS):
        assert remote.send_command("thumbnail").outcome == "failed"
        remote.run_cli("sweep")
        night = wait_until(lambda: remote.get_messages("night"), 90)[-1]
        remote.run_cli("thumbnail", "plate.jpg")
        assert read_image(tmp_path / "plate.jpg").shape[:2] == pytest.approx((667, 1000), abs=1)

        audited_night = check_remote_audit(remote, night, tmp_path / "抽检")
        check_remote_acknowledgment(remote, mosquitto.address)

        night_count = len(remote.get_messages("night"))
        remote.run_cli("resend", night["night"], night["night"])
        assert wait_until(lambda: remote.get_messages("night")[night_count:]) == [audited_night]
    assert len(remote.get_messages("sweep")) == 1


def test_pause_finishes_sweep_then_keeps_lamp_off_until_it_expires(tmp_path, mosquitto):
    short_pause_s = 2
    frames = []
    config = build_station_config(
        tmp_path, mqtt=mosquitto.config, commands=ALL_PERMISSIONS, sweep={"interval_s": 0}
    )
    with (
        simulate_station(PLATE, config) as station,
        RecordingSubscriber(mosquitto.config.port) as subscriber,
        run_station_in_background(station.config, on_frame=frames.append),
    ):

        def is_lamp_on():
            with station.runner.lock_machine() as machine:
                return machine.lamp_intensity > 0

        wait_until(lambda: subscriber.get_messages("health") and is_lamp_on())
        send_command(mosquitto.config, "test", {"command": "pause"}, 30)
        wait_until(lambda: not is_lamp_on() and subscriber.get_messages("sweep"), 60)
        (sweep,) = subscriber.get_messages("sweep")
        assert sweep["complete"]
        assert subscriber.get_messages("health")[-1]["paused_until"]

        pause_end_s = time.monotonic() + short_pause_s
        send_command(mosquitto.config, "test", {"command": "pause", "hours": short_pause_s / 3600}, 30)
        wait_until(is_lamp_on)
        assert time.monotonic() > pause_end_s
        next_frame, *_ = wait_until(lambda: frames[sweep["stops_planned"] :])
    assert next_frame.captured_at_s > pause_end_s


def test_send_times_out_without_station(mosquitto):
    process = run_trapd("send", "--broker", mosquitto.address, "--wait-s", 1, "absent", "status")
    assert process.returncode == 1
    assert "absent" in process.stderr
    assert "1 s" in process.stderr


def test_send_rejects_invalid_station_id(mosquitto):
    process = run_trapd("send", "--broker", mosquitto.address, "#", "status")
    assert process.returncode == 1
    assert "'#'" in process.stderr
