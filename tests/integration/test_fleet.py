"""Deployments between real daemons, through Mosquitto with TLS and the example's ACL."""

import json
from contextlib import ExitStack

import pytest
import tomlkit

from support.fleet import SMALL_BUNDLE, invoke_trapd, read_status, write_bundle
from support.mosquitto import ExampleBroker
from support.office import query_office
from support.stations import TRAPD_EXECUTABLE, start_process
from support.waiting import wait_until
from trapd.bundles.bundle import open_bundle
from trapd.config.loader import load_office_config
from trapd.mqtt.connection import BlockingClient
from trapd.mqtt.desired_state import build_fleet_topic
from trapd.office.fleet.model_store import ModelStore
from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.image_io import write_image

STATION_IDS = ("steady", "killed", "offline")
PLATE = generate_plate(seed=1, size_mm=(100, 75))
TIMEOUT_S = 300


class County:
    """An office and three directory stations, each a process."""

    def __init__(self, directory, broker, stack):
        self.directory = directory
        self.broker = broker
        self.office_path = self._write_config("office", {"deploy": {"max_kb_per_s": 100}})
        self.office_config = load_office_config(self.office_path)
        self.image_counts = dict.fromkeys(STATION_IDS, 0)
        self._stack = stack
        self._processes = {}
        key_table = self.run_fleet("key").stdout
        for station_id in STATION_IDS:
            tables = {
                "station": {"id": station_id},
                "camera": {"kind": "directory", "source": "images", "px_per_mm": PLATE.px_per_mm},
                "plate": {"kind": "emptied"},
                "model": {"folder": str(SMALL_BUNDLE)},
                "schedule": {"timezone": "UTC"},
                "storage": {"keep_free_mb": 1},
            }
            self._write_config(station_id, tables, key_table)
            self.add_image(station_id)

    def run_fleet(self, *arguments):
        return invoke_trapd(self.office_path, "fleet", *arguments)

    def start(self, name):
        command = "collect" if name == "office" else "run"
        log_file = self._stack.enter_context((self.directory / f"{name}.log").open("a"))
        self._processes[name] = self._stack.enter_context(
            start_process(
                TRAPD_EXECUTABLE, command, "--config", self.directory / name / "trapd.toml", stderr=log_file
            )
        )

    def kill(self, name):
        self._processes[name].kill()
        self._processes[name].wait()

    def add_image(self, station_id):
        self.image_counts[station_id] += 1
        name = f"20240608_22{self.image_counts[station_id]:02d}00.jpg"
        write_image(self.directory / station_id / "images" / name, PLATE.image)

    def wait_for_station(self, station_id, condition):
        """Return the station's status once it satisfies `condition`."""

        def get_matching_status():
            status = read_status(self.office_path, station_id)[1][station_id]
            return condition(status) and status

        return wait_until(get_matching_status, TIMEOUT_S)

    def wait_for_nights(self):
        """Return each station's number of insects, once the office has a sweep for each image."""

        def get_counts():
            rows = query_office(self.office_config, "SELECT station, message FROM night_messages")
            nights = {
                key: night for key, text in rows if (night := json.loads(text))["night"] == "2024-06-08"
            }
            if {key: night["effort"]["sweeps"] for key, night in nights.items()} != self.image_counts:
                return None
            return {key: sum(night["groups"].values()) for key, night in nights.items()}

        return wait_until(get_counts, TIMEOUT_S)

    def get_partial_bytes(self, station_id):
        """Return the size of the largest file that the station is downloading."""
        paths = (self.directory / station_id / "state").glob("fleet/files/*.part")
        try:
            return max((path.stat().st_size for path in paths), default=0)
        except FileNotFoundError:
            return 0

    def read_retained_state(self, station_id):
        with BlockingClient(self.broker.make_login_config(station_id)) as client:
            return client.subscribe(build_fleet_topic(station_id, "desired")).get(timeout=TIMEOUT_S).payload

    def publish_state(self, station_id, payload):
        with BlockingClient(self.office_config.mqtt) as client:
            client.publish(build_fleet_topic(station_id, "desired"), payload)

    def _write_config(self, name, tables, suffix=""):
        mqtt = self.broker.make_login_config(name).model_dump(
            mode="json", by_alias=True, exclude_defaults=True
        )
        path = self.directory / name / "trapd.toml"
        path.parent.mkdir()
        path.write_text(tomlkit.dumps(tables | {"mqtt": mqtt, "web": {"enabled": False}}) + suffix)
        return path


@pytest.fixture
def county(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with ExampleBroker("office", *STATION_IDS) as broker, ExitStack() as stack:
        county = County(tmp_path, broker, stack)
        county.start("office")
        log_path = tmp_path / "office.log"
        wait_until(lambda: "Collecting" in log_path.read_text(), TIMEOUT_S)
        for station_id in STATION_IDS:
            county.start(station_id)
        yield county


def check_worse_bundle_is_rejected(county):
    detector = open_bundle(SMALL_BUNDLE).manifest.detector.model_copy(update={"min_score": 0.02})
    worse = write_bundle(county.directory / "worse", detector=detector, reference=None)
    assert county.run_fleet("deploy", worse.directory, "--canary", "steady", "--wait").exit_code == 1
    (deployment,), stations = read_status(county.office_path)
    assert (deployment["stage"], deployment["stop_code"]) == ("stopped", "rejected")
    assert deployment["states"] == {"rejected": 1, "waiting": 2}
    assert stations["steady"]["progress"]["code"] == "false_detections"


def check_tampered_bundle_is_rejected(county):
    """Alter a file after its digest is stored, while the office is down."""
    county.kill("office")
    bundle = write_bundle(county.directory / "tampered")
    county.run_fleet("deploy", bundle.directory, "--stations", "steady")
    path = (
        ModelStore(county.office_config.office.state_dir).find_bundle(bundle.id).directory / "manifest.json"
    )
    path.write_bytes(path.read_bytes().replace(b"tampered", b"tempered"))
    county.start("office")
    status = county.wait_for_station("steady", lambda status: status["state"] == "rejected")
    assert (status["progress"]["model"], status["progress"]["code"]) == (bundle.id, "corrupt")


def check_forged_states_are_rejected(county, old_payload):
    signed = json.loads(county.read_retained_state("steady"))
    state = json.loads(signed["state"])
    forged_text = json.dumps(state | {"sequence": state["sequence"] + 1, "settings": {"interval_s": 1}})
    payloads_by_code = {
        "bad_signature": json.dumps(signed | {"state": forged_text}),
        "malformed": forged_text,
        "old_sequence": old_payload,
        "wrong_station": county.read_retained_state("killed"),
    }
    for code, payload in payloads_by_code.items():
        county.publish_state("steady", payload)
        county.wait_for_station(
            "steady", lambda status, code=code: (status["rejection"] or {}).get("code") == code
        )


@pytest.mark.timeout(4 * TIMEOUT_S)
def test_deployment_reaches_killed_and_offline_stations_and_bad_ones_are_rejected(county):
    insects_per_image = county.wait_for_nights()["steady"]
    assert insects_per_image > 0
    for station_id in STATION_IDS:
        county.wait_for_station(station_id, lambda status: status["state"] == "idle")
    check_worse_bundle_is_rejected(county)
    old_payload = county.read_retained_state("steady")
    check_tampered_bundle_is_rejected(county)
    old_id = open_bundle(SMALL_BUNDLE).id
    assert [status["model"] for status in read_status(county.office_path)[1].values()] == [old_id] * 3

    county.kill("offline")
    county.add_image("offline")
    bundle = write_bundle(county.directory / "new", padding_bytes=100_000)
    file_bytes = (bundle.directory / "finder.onnx").stat().st_size
    county.run_fleet("deploy", bundle.directory, "--canary", "killed")
    county.add_image("killed")
    wait_until(lambda: county.get_partial_bytes("killed") > 20_000, TIMEOUT_S)
    county.kill("killed")
    assert 20_000 < county.get_partial_bytes("killed") < file_bytes
    county.kill("office")
    county.add_image("killed")
    county.add_image("steady")
    county.start("office")
    county.start("killed")
    county.wait_for_station("steady", lambda status: status["model"] == bundle.id)
    assert read_status(county.office_path)[1]["offline"]["state"] == "pending"

    county.start("offline")
    for station_id in STATION_IDS:
        status = county.wait_for_station(station_id, lambda status: status["model"] == bundle.id)
        # Only the detector and the manifest differ.
        manifest_bytes = (bundle.directory / "manifest.json").stat().st_size
        assert status["progress"]["total_bytes"] == file_bytes + manifest_bytes
    check_forged_states_are_rejected(county, old_payload)
    for station_id in STATION_IDS:
        county.add_image(station_id)
    assert county.wait_for_nights() == {
        key: insects_per_image * count for key, count in county.image_counts.items()
    }
    assert [status["model"] for status in read_status(county.office_path)[1].values()] == [bundle.id] * 3

    county.run_fleet("set", "steady", "thresholds.brown=7")
    county.run_fleet("rollback", "steady")
    status = county.wait_for_station(
        "steady", lambda status: (status["model"], status["settings_state"]) == (old_id, "applied")
    )
    assert status["settings"]["thresholds"] == {"planthopper": 100, "brown": 7}
