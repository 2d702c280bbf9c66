"""A station's daemon and a scripted office, over Mosquitto."""

import random
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import pytest

from support.fixed_station import SMALL_PLATE
from support.mosquitto import EXAMPLE_DIRECTORY, ExampleBroker, RecordingSubscriber
from support.scripted_office import FOREIGN_KEY, PUBLIC_KEY, ScriptedOffice, build_bundle_files
from support.stations import (
    PLATE,
    build_idle_schedule,
    build_station_config,
    run_station_in_background,
)
from support.waiting import wait_until
from trapd.bundles.bundle import open_bundle
from trapd.config.loader import load_config, load_file_config
from trapd.config.station import StationConfig
from trapd.mqtt.connection import BlockingClient
from trapd.mqtt.desired_state import ModelTarget
from trapd.sim.station import find_free_port, simulate_station
from trapd.station.app import StationApp
from trapd.station.backup import restore_backup, write_backup
from trapd.station.fleet import deployer, pacing, receiver
from trapd.station.fleet.diagnostics import check_fleet
from trapd.station.model_gate import Installation
from trapd.station.model_manager import create_registry, install_bundle
from trapd.station.publisher import Publisher
from trapd.utils.diagnostics import CheckWarning
from trapd.vision.image_io import write_image

STARTER_ID = open_bundle().id
# A file that the starter lacks, and that takes several chunks.
MODEL_CARD = random.Random(0).randbytes(300_000)


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(receiver, "IDLE_POLL_INTERVAL_S", 0.1)
    monkeypatch.setattr("trapd.station.fleet.reporter.REJECTION_INTERVAL_S", 0)
    monkeypatch.setattr("trapd.station.fleet.reporter.PROGRESS_INTERVAL_S", 0)


@pytest.fixture
def skip_comparison(monkeypatch):
    """Install without the comparison, whose child process takes seconds to start."""

    def install(config, source, _stop_event):
        return Installation(install_bundle(create_registry(config), source), "Not compared.")

    monkeypatch.setattr(deployer, "install_candidate", install)


@pytest.fixture
def office(mosquitto):
    with ScriptedOffice(mosquitto.config) as office:
        yield office


@pytest.fixture
def config_path(tmp_path, mosquitto):
    (tmp_path / "images").mkdir()
    path = tmp_path / "trapd.toml"
    path.write_text(f"""
        station = {{id = "test"}}
        fleet = {{public_key = "{PUBLIC_KEY}"}}
        camera = {{kind = "directory", source = "images", px_per_mm = {SMALL_PLATE.px_per_mm}}}
        plate = {{kind = "emptied"}}
        model = {{mode = "fast"}}
        schedule = {{timezone = "UTC"}}
        storage = {{keep_free_mb = 1}}
        mqtt = {{host = "127.0.0.1", port = {mosquitto.config.port}}}
        web = {{enabled = false}}
    """)
    return path


@pytest.fixture
def config(config_path):
    return load_file_config(config_path)


@contextmanager
def run_station(config, office, **app_options):
    """Run the daemon, from its first report on."""
    office.reports.clear()
    with run_station_in_background(config, **app_options):
        office.wait_for_report()
        yield


def offer_model(office, name="candidate", **overrides):
    return office.offer_bundle(build_bundle_files(name, **overrides) | {"MODEL_CARD.md": MODEL_CARD})


def offer_regrouped_model(office):
    """Offer the starter with its planthoppers in the group "hopper"."""
    labels = [
        label.model_copy(update={"group": "hopper"}) if label.group == "planthopper" else label
        for label in open_bundle().manifest.labels
    ]
    return offer_model(office, "regrouped", labels=tuple(labels))


def build_rollback(model_id):
    return ModelTarget(deployment_id=model_id, id=model_id, is_rollback=True)


def add_image(config):
    capture_time = datetime.now(timezone.utc) - timedelta(minutes=1)
    write_image(Path(config.camera.source) / f"{capture_time:%Y-%m-%dT%H-%M-%S}.jpg", SMALL_PLATE.image)


def list_alert_codes(subscriber):
    return [alert["code"] for alert in subscriber.get_messages("alert")]


def assert_rejected(office, payload, code):
    before = office.wait_for_report()
    office.publish(payload)
    after = office.wait_for_report(lambda report: report.rejection and report.rejection.code == code)
    assert (after.sequence, after.settings) == (before.sequence, before.settings)


def test_threshold_raises_alert_without_restart_and_overrides_file(config_path, config, office, mosquitto):
    with RecordingSubscriber(mosquitto.config.port) as subscriber, run_station(config, office):
        report = office.set_state(settings={"thresholds": {"planthopper": 0}})
        assert (report.settings_state, report.settings["thresholds"]) == ("applied", {"planthopper": 0})
        add_image(config)
        wait_until(lambda: "above_threshold" in list_alert_codes(subscriber), 120)
        assert load_config(config_path).alerts.thresholds == {"planthopper": 0}
        assert '{"planthopper": 0}' in check_fleet(load_config(config_path))

        for settings in [{"surge_least": 5, "down_command": "reboot"}, {"thresholds": {"moth": 1}}]:
            report = office.set_state(settings=settings)
            assert report.settings_state == "rejected"
            assert report.office_settings == {"thresholds": {"planthopper": 0}}
        with pytest.raises(CheckWarning):
            check_fleet(load_config(config_path))

        assert office.set_state().settings["thresholds"] == config.alerts.thresholds


def test_old_and_foreign_states_do_nothing_after_restart_and_restore(config_path, config, office, tmp_path):
    with run_station(config, office):
        office.set_state(settings={"surge_least": 1})
        write_backup(tmp_path / "backup.zip", config, config_path, include_images=False)
        old_payload = office.sign(settings={"surge_least": 2})
        office.set_state(settings={"surge_least": 2})
        office.set_state(settings={"surge_least": 3})
        assert_rejected(office, office.sign(key=FOREIGN_KEY), "bad_signature")
        assert_rejected(office, office.sign(station="other"), "wrong_station")
        assert_rejected(office, b'{"settings": {"surge_least": 9}}', "malformed")
    with run_station(config, office):
        assert_rejected(office, old_payload, "old_sequence")
        assert office.wait_for_report().settings["surge_least"] == 3

    restore_backup(tmp_path / "backup.zip", config, replace=True)
    with run_station(config, office):
        assert_rejected(office, old_payload, "wrong_nonce")
        assert office.wait_for_report().settings["surge_least"] == 1
        report = office.set_state(settings={"surge_least": 3})
        assert (report.settings["surge_least"], report.rejection) == (3, None)


@pytest.mark.long
def test_rig_adopts_schedule_and_finishes_sweep_in_progress(tmp_path, mosquitto, office):
    config = build_station_config(
        tmp_path, mqtt=mosquitto.config, fleet={"public_key": PUBLIC_KEY}, schedule=build_idle_schedule()
    )
    settings = {"windows": "12:00 to 12:00", "interval_s": 86_400}
    frames = []
    messages = []

    def change_settings(frame):
        frames.append(frame)
        if len(frames) == 2:
            office.set_state(settings=settings | {"surge_factor": 5, "interval_s": 43_200})

    with (
        simulate_station(PLATE, config) as station,
        run_station(
            station.config,
            office,
            on_frame=change_settings,
            on_sweep=lambda _, message: messages.append(message),
        ),
    ):
        office.set_state(settings=settings)
        wait_until(lambda: messages, 120)
    assert messages[0].complete
    assert office.reports[-1].settings["surge_factor"] == 5


def test_download_resumes_sends_only_new_files_and_rolls_back(config, office, mosquitto, skip_comparison):
    target = offer_model(office)
    card_digest = target.files["MODEL_CARD.md"].sha256
    office.filter_chunk = lambda chunk: chunk if chunk.offset < 20_000 else None
    with RecordingSubscriber(mosquitto.config.port) as subscriber, run_station(config, office):
        office.set_state(settings={"thresholds": {"planthopper": 0}}, model=target)
        wait_until(lambda: any(request.offset >= 20_000 for request in office.requests))
        resume_offset = office.requests[-1].offset
        add_image(config)
        wait_until(lambda: "above_threshold" in list_alert_codes(subscriber), 120)
        status = office.wait_for_report().deployment
        assert status.state == "downloading"
        assert resume_offset <= status.received_bytes < status.total_bytes

    assert {request.sha256 for request in office.requests} == {
        target.files["manifest.json"].sha256,
        card_digest,
    }
    office.requests.clear()
    office.filter_chunk = lambda chunk: chunk
    with run_station(config, office):
        status = office.wait_for_outcome(target)
        assert status.state == "installed"
        assert (office.requests[0].sha256, office.requests[0].offset) == (card_digest, resume_offset)
        assert office.wait_for_report(lambda report: report.model == target.id).models == [
            target.id,
            STARTER_ID,
        ]

        office.requests.clear()
        office.set_state(model=build_rollback("absent"))
        assert office.wait_for_outcome(build_rollback("absent")).code == "unknown_model"
        office.set_state(model=build_rollback(STARTER_ID))
        office.wait_for_report(lambda report: report.model == STARTER_ID and report.deployment.is_final)
        assert office.requests == []
    assert list(config.station.state_dir.glob("fleet/*/*")) == []


@pytest.mark.long
def test_comparison_rejects_worse_model_and_reports_counts_of_equal_one(config, office, mosquitto):
    regrouped_target = offer_regrouped_model(office)
    equal_target = offer_model(office)
    with RecordingSubscriber(mosquitto.config.port) as subscriber, run_station(config, office):
        add_image(config)
        wait_until(lambda: subscriber.get_messages("sweep"), 120)
        office.set_state(settings={"thresholds": {}}, model=regrouped_target)
        status = office.wait_for_outcome(regrouped_target)
        assert (status.state, status.code) == ("rejected", "missing_group")
        office.set_state(model=equal_target)
        status = office.wait_for_outcome(equal_target)
    assert status.state == "installed"
    assert status.counts.before == status.counts.after


def test_tampered_or_invalid_bundle_is_rejected_and_not_fetched_again(config, office, skip_comparison):
    target = offer_model(office)
    office.filter_chunk = lambda chunk: chunk._replace(data=chunk.data[::-1])
    with run_station(config, office):
        office.set_state(model=target)
        assert office.wait_for_outcome(target).code == "corrupt"
        assert len(office.requests) == deployer.MAX_CORRUPT_FILE_COUNT

    office.requests.clear()
    office.filter_chunk = lambda chunk: chunk
    with run_station(config, office):
        assert office.set_state(settings={"surge_least": 2}, model=target).deployment.code == "corrupt"
        script_target = office.offer_bundle(build_bundle_files("script") | {"run.py": b"print()"})
        office.set_state(model=script_target)
        assert office.wait_for_outcome(script_target).code == "invalid"
        assert office.requests == []

        for deployment_id in ("first", "second"):
            office.requests.clear()
            renamed_target = target.model_copy(update={"id": "other", "deployment_id": deployment_id})
            office.set_state(model=renamed_target)
            assert office.wait_for_outcome(renamed_target).code == "invalid"
        assert office.requests == []
        assert office.wait_for_report().models == [STARTER_ID]


def test_thresholds_of_new_group_wait_for_model_and_yield_if_it_is_lost(
    config, office, skip_comparison, caplog
):
    target = offer_regrouped_model(office)
    with run_station(config, office):
        office.set_state(settings={"thresholds": {"hopper": 5}}, model=target)
        assert "pending" in [report.settings_state for report in office.reports]
        report = office.wait_for_report(lambda report: report.model == target.id)
        assert report.settings["thresholds"] == {"hopper": 5}
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []

    (create_registry(config).open_active_bundle().directory / "manifest.json").write_text("")
    with run_station(config, office):
        report = office.wait_for_report()
    assert (report.model, report.settings_state) == (STARTER_ID, "rejected")
    assert report.settings["thresholds"] == config.alerts.thresholds


def test_download_waits_for_disk_space_and_for_results_in_flight(
    config, office, monkeypatch, skip_comparison
):
    request_counts = []

    def has_messages_in_flight(_publisher):
        request_counts.append(len(office.requests))
        return len(request_counts) <= 10

    monkeypatch.setattr(Publisher, "has_messages_in_flight", has_messages_in_flight)
    usage = SimpleNamespace(free=10**6)
    monkeypatch.setattr(deployer, "shutil", SimpleNamespace(disk_usage=lambda _: usage))
    monkeypatch.setattr(deployer, "MIN_RETRY_DELAY_S", 0.2)
    target = offer_model(office)
    with run_station(config, office):
        office.set_state(model=target)
        assert office.wait_for_report(lambda report: report.deployment.reason).deployment.code is None
        assert office.requests == []
        usage.free = 10**10
        assert office.wait_for_outcome(target).state == "installed"
    assert request_counts[:11] == [0] * 11


@pytest.mark.long
@pytest.mark.parametrize("limit", ["max_packet_size 20000", "retain_available false"])
def test_download_completes_within_unannounced_broker_limit(
    config, mosquitto, monkeypatch, skip_comparison, limit
):
    monkeypatch.setattr(pacing, "MIN_TIMEOUT_S", 0.5)
    mosquitto.restart(extra_config=limit)
    mqtt = config.mqtt.model_copy(update={"protocol": "3.1.1"})
    config = config.model_copy(update={"mqtt": mqtt})
    office_mqtt = mqtt if "size" in limit else mosquitto.config
    with ScriptedOffice(office_mqtt) as office, run_station(config, office):
        target = offer_model(office)
        office.set_state(model=target)
        assert office.wait_for_outcome(target).state == "installed"


def test_single_run_of_directory_installs_model(config, office, monkeypatch, skip_comparison):
    with run_station(config, office):
        target = offer_model(office)
    office.publish(office.sign(settings={"surge_least": 2}, model=target))
    StationApp(config, Event(), once=True).run()
    report = office.wait_for_report(lambda report: report.model == target.id)
    assert (report.deployment.state, report.settings["surge_least"]) == ("installed", 2)


@pytest.mark.long
def test_solar_station_installs_model_before_it_sleeps(tmp_path, mosquitto, office, skip_comparison):
    sleep_path = tmp_path / "asleep"
    tables = {
        "station": {"id": "test", "state_dir": tmp_path / "state"},
        "fleet": {"public_key": PUBLIC_KEY},
        "mqtt": mosquitto.config,
        "web": {"enabled": False},
        "schedule": build_idle_schedule(),
        "camera": {"kind": "snapshot", "source": f"http://127.0.0.1:{find_free_port()}/unused.jpg"},
        "model": {"mode": "fast"},
        "storage": {"keep_free_mb": 1},
    }
    with run_station(StationConfig.model_validate(tables), office):
        target = offer_model(office)
    office.publish(office.sign(model=target))
    tables["power"] = {"down_command": ["touch", str(sleep_path)], "idle_s": 0}
    with run_station(StationConfig.model_validate(tables), office):
        wait_until(sleep_path.exists, 120)
        assert office.wait_for_report().deployment.state == "installed"


def test_example_acl_allows_rollout_and_nothing_across_stations(config, skip_comparison):
    with ExampleBroker("office", "test", "other") as broker:
        config = config.model_copy(update={"mqtt": broker.make_login_config("test")})
        with ScriptedOffice(broker.make_login_config("office")) as office, run_station(config, office):
            target = offer_model(office)
            office.set_state(model=target)
            assert office.wait_for_outcome(target).state == "installed"
        with BlockingClient(broker.make_login_config("other")) as client:
            forbidden_topics = [
                "trapd/test/deployment",
                "trapd-fleet/test/fetch",
                *(
                    f"trapd-fleet/{name}/{kind}"
                    for name in ("test", "other")
                    for kind in ("desired", "chunk")
                ),
            ]
            assert [topic for topic in forbidden_topics if not client.publish(topic, "{}").is_failure] == []


@pytest.mark.parametrize("protocol", ["5", pytest.param("3.1.1", marks=pytest.mark.long)])
def test_station_under_old_acl_delivers_counts(config, mosquitto, caplog, protocol):
    acl_lines = (EXAMPLE_DIRECTORY / "acl").read_text().splitlines()
    old_lines = [
        line for line in acl_lines if not any(word in line for word in ("fleet", "deployment", "sample"))
    ]
    # The first rule is for the subscriber, which has no login.
    mosquitto.restart(acl="\n".join(["topic read trapd/#", *old_lines]))
    mqtt = config.mqtt.model_copy(update={"username": "test", "protocol": protocol})
    with (
        RecordingSubscriber(mosquitto.config.port) as subscriber,
        run_station_in_background(config.model_copy(update={"mqtt": mqtt})),
    ):
        if protocol == "5":
            wait_until(lambda: "trapd/test/deployment" in caplog.text)
            with pytest.raises(CheckWarning):
                check_fleet(config.model_copy(update={"mqtt": mqtt}))
        add_image(config)
        wait_until(lambda: subscriber.get_messages("night") and subscriber.get_messages("sweep"), 120)
        assert {status["state"] for status in subscriber.get_messages("status")} == {"online"}
    assert subscriber.get_messages("deployment") == []


def test_station_without_key_ignores_office(config_path, config, office, mosquitto):
    with run_station(config, office):
        office.set_state(settings={"thresholds": {"planthopper": 0}})
    office.reports.clear()
    config_path.write_text(config_path.read_text().replace(PUBLIC_KEY, ""))
    assert load_config(config_path).alerts == config.alerts
    add_image(config)
    with RecordingSubscriber(mosquitto.config.port) as subscriber:
        StationApp(load_file_config(config_path), Event(), once=True).run()
        wait_until(lambda: subscriber.get_messages("night"))
        assert "above_threshold" not in list_alert_codes(subscriber)
    assert office.reports == []
