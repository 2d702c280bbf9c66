"""An office's fleet services without a broker, and small bundles to deploy."""

import json
import time
from contextlib import contextmanager
from pathlib import Path

from typer.testing import CliRunner

from support.office import make_payload, open_office_harness
from trapd.bundles.archive import read_bundle_files
from trapd.bundles.bundle import open_bundle, serialize_manifest
from trapd.bundles.manifest import MANIFEST_FILE
from trapd.cli.main import app
from trapd.config.loader import write_config
from trapd.mqtt.connection import ReceivedMessage
from trapd.mqtt.desired_state import format_public_key, verify_state
from trapd.office.fleet.keys import create_key
from trapd.office.fleet.stages import StageController
from trapd.office.fleet.sync import FleetSync

SMALL_BUNDLE = Path(__file__).parents[1] / "fixtures/release_0_1_0/bundle"
OLD_MODEL_ID = "old-00000000"


def write_bundle(directory, padding_bytes=0, **manifest_changes):
    """Write a variant of `SMALL_BUNDLE`. Padding changes the detector's file, not its output."""
    files = read_bundle_files(SMALL_BUNDLE, directory.parent)
    # Each pair of bytes sets the ONNX model's `model_version` to 1.
    files["finder.onnx"] += b"\x28\x01" * (padding_bytes // 2)
    manifest = open_bundle(SMALL_BUNDLE).manifest.model_copy(
        update={"name": directory.name} | manifest_changes
    )
    files[MANIFEST_FILE] = serialize_manifest(manifest, files)
    directory.mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return open_bundle(directory)


def invoke_trapd(config_path, *arguments):
    """Run a command in this process. Its exception, if any, is raised."""
    arguments = [*map(str, arguments), "--config", str(config_path)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def read_status(config_path, *patterns):
    """Return the deployments of `trapd fleet status --json`, and its stations by id."""
    status = json.loads(invoke_trapd(config_path, "fleet", "status", *patterns, "--json").stdout)
    return status["deployments"], {station["station"]: station for station in status["stations"]}


class FleetHarness:
    """Each station is its latest report. It accepts states, and does what a test tells it to with a model."""

    def __init__(self, office, directory):
        self.office = office
        self.config_path = directory / "office.toml"
        write_config(self.config_path, office.config, "test")
        self.public_key = format_public_key(create_key(office.config.office.state_dir))
        self.now_s = time.time()
        self.reports = {}
        # By station: the latest state that the office has published.
        self.states = {}
        self.offline_ids = set()
        self.restart()

    def restart(self):
        self.sync = FleetSync(self.office.database, self.office.config)
        self.sync.schedule_unacknowledged()

    def run(self, *arguments):
        return invoke_trapd(self.config_path, "fleet", *arguments)

    def add_stations(self, *station_ids, **report_fields):
        self.office.ingest_payloads(*(make_payload("status", key, state="online") for key in station_ids))
        for station_id in station_ids:
            self.reports[station_id] = (
                make_payload(
                    "deployment",
                    station_id,
                    public_key=self.public_key,
                    nonce="nonce",
                    sequence=0,
                    settings={"thresholds": {"planthopper": 100, "brown": 40}},
                    model=OLD_MODEL_ID,
                    models=[OLD_MODEL_ID, "first-00000000"],
                )
                | report_fields
            )
        self.store_reports(*station_ids)

    def set_online(self, station_id, is_online):
        self.office.ingest_payloads(
            make_payload("status", station_id, state="online" if is_online else "offline")
        )
        self.offline_ids = self.offline_ids - {station_id} if is_online else self.offline_ids | {station_id}

    def send_report(self, station_id, **changes):
        self.reports[station_id] |= changes
        self.store_reports(station_id)

    def store_reports(self, *station_ids):
        batch = [
            ReceivedMessage(f"trapd/{key}/deployment", json.dumps(self.reports[key]).encode(), False, 1, 1, 1)
            for key in station_ids
        ]
        self.sync.store_reports(batch, self.now_s)

    def advance(self, duration_s=1):
        """Run the office's fleet thread once. Online stations accept their states. Return who got one."""
        self.now_s += duration_s
        database = self.office.database
        with database.transaction():
            StageController(database, self.office.config, self.public_key, self.now_s).advance_deployments()
        payloads = dict(self.sync.collect_states(self.now_s, connected_s=0))
        for station_id, payload in payloads.items():
            report = self.reports[station_id]
            state = verify_state(payload, self.public_key, station_id, report["nonce"])
            self.states[station_id] = state
            if station_id not in self.offline_ids and state.sequence > report["sequence"]:
                self.send_report(
                    station_id, sequence=state.sequence, receipt=state.receipt, office_settings=state.settings
                )
        return list(payloads)

    def get_target_ids(self):
        """Return the model that each station has been told to run."""
        return {key: state.model.id for key, state in self.states.items() if state.model}

    def report_progress(self, station_id, state, **fields):
        target = self.states[station_id].model
        progress = {"deployment": target.deployment_id, "model": target.id, "state": state} | fields
        self.send_report(station_id, deployment=progress)

    def install_model(self, station_id, before=40, after=40, confirmed_groups=()):
        """`before` and `after` are the planthoppers on the station's frames. None means that it has none."""
        model_id = self.states[station_id].model.id
        models = [model_id, *self.reports[station_id]["models"]]
        is_rollback = self.states[station_id].model.is_rollback
        self.reports[station_id] |= {
            "model": model_id,
            "models": models[models.index(model_id, 1) :] if is_rollback else models,
        }
        counts = {"frames": 8, "before": {"planthopper": before}, "after": {"planthopper": after}}
        counts["confirmed"] = confirmed_groups
        self.report_progress(station_id, "installed", counts=None if before is None else counts)

    def get_deployment(self):
        return read_status(self.config_path)[0][0]

    def get_station(self, station_id):
        return read_status(self.config_path, station_id)[1][station_id]


@contextmanager
def open_fleet_harness(directory, **office_keys):
    (directory / "office").mkdir()
    with open_office_harness(directory / "office", **office_keys) as office:
        yield FleetHarness(office, directory)
