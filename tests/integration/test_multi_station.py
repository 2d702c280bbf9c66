"""Three stations and an office as real processes, with the example broker and a webhook."""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from support.mosquitto import ExampleBroker
from support.office import Webhook, build_office_config, query_office
from support.stations import TRAPD_EXECUTABLE, build_station_config, run_trapd, start_process
from support.waiting import wait_until
from trapd.config.loader import write_config
from trapd.i18n import Translator
from trapd.mqtt.connection import BlockingClient
from trapd.mqtt.messages import AlertMessage
from trapd.reports.alert_text import format_alert
from trapd.sim.station import simulate_station
from trapd.sim.synthetic_plate import generate_plate
from trapd.station.db.database import Database

STATION_IDS = ("north", "south", "稻田-3")
PLATE_SIZE_MM = (100, 100)
TIMEOUT_S = 120


class Fleet:
    """Runs the stations and the office on a shared clock that a test can advance by whole nights."""

    def __init__(self, directory, broker, webhook):
        self._directory = directory
        self._broker = broker
        self._stations = []
        self._start_time = datetime.now(timezone.utc)
        self._offset_path = directory / "clock-offset"
        self._environment = os.environ | {
            "PYTHONPATH": str(Path(__file__).parents[1] / "support/clock_offset"),
            "CLOCK_OFFSET_FILE": str(self._offset_path),
        }
        self._office_config = build_office_config(
            directory / "office",
            broker.make_login_config("office"),
            {"staff": {"url": webhook.url, "gather_s": 1}},
            silent_after_min=100_000,
        )
        write_config(directory / "office.toml", self._office_config, "test")
        self._advance_clock(1)

    @contextmanager
    def run_stations(self):
        plate = generate_plate(0, PLATE_SIZE_MM)
        with ExitStack() as stack:
            for station_id in STATION_IDS:
                config = build_station_config(
                    self._directory / station_id,
                    plate,
                    mqtt=self._broker.make_login_config(station_id),
                    station={"id": station_id},
                    # The three mock PLCs share this process, and respond late on a busy machine.
                    plc={"reply_timeout_s": 3},
                    sweep={"interval_s": 86_400},
                    schedule={"timezone": "UTC"},
                    alerts={"thresholds": {"planthopper": 5}},
                )
                station = stack.enter_context(simulate_station(plate, config))
                self._stations.append(station)
                config_path = self._directory / f"{station_id}.toml"
                write_config(config_path, station.config, "test")
                command = (TRAPD_EXECUTABLE, "run", "--config", config_path)
                stack.enter_context(start_process(*command, env=self._environment, stderr=subprocess.DEVNULL))
            yield

    @contextmanager
    def run_office(self):
        """Run the office, and on exit wait until it has every revision and has sent every notification."""
        config_path = self._directory / "office.toml"
        with start_process(TRAPD_EXECUTABLE, "collect", "--config", config_path, env=self._environment):
            yield
            wait_until(self._is_office_caught_up, TIMEOUT_S)

    def sweep_night(self, night_index):
        """Advance to a night with new plates, and wait until each station has published its sweep."""
        for station_index, station in enumerate(self._stations):
            station.camera.set_plate(generate_plate(10 * night_index + station_index, PLATE_SIZE_MM))
        self._advance_clock(night_index)
        night = self.get_night(night_index)
        query = f"SELECT 1 FROM sweeps WHERE night = '{night}' AND NOT EXISTS (SELECT 1 FROM outbox)"
        wait_until(
            lambda: all(self.query_station(station_id, query) for station_id in STATION_IDS), TIMEOUT_S
        )

    def get_night(self, night_index):
        return (self._start_time + timedelta(night_index)).date()

    def query_station(self, station_id, query):
        state_dir = self._directory / station_id
        # The first backup shows that the database is initialized.
        if not (state_dir / "backups").exists():
            return []
        with Database(state_dir).read_snapshot() as connection:
            return connection.execute(query).fetchall()

    def run_command(self, *arguments):
        return run_trapd(*arguments, cwd=self._directory, env=self._environment, check=True).stdout

    def read_report_lines(self, name):
        self.run_command("report", f"{name}.csv", "--config", f"{name}.toml")
        return (self._directory / f"{name}.csv").read_text().splitlines()

    def _advance_clock(self, night_index):
        offset = self._start_time.replace(hour=19) + timedelta(night_index) - self._start_time
        temp_path = self._offset_path.with_suffix(".new")
        temp_path.write_text(str(offset.total_seconds()))
        temp_path.replace(self._offset_path)

    def _is_office_caught_up(self):
        query = "SELECT night, json_extract(message, '$.revision') FROM nights"
        station_revisions = {
            (station_id, *row) for station_id in STATION_IDS for row in self.query_station(station_id, query)
        }
        office_revisions = set(
            query_office(self._office_config, "SELECT station, night, revision FROM nights")
        )
        if office_revisions != station_revisions:
            return False
        return not query_office(self._office_config, "SELECT * FROM notices")


@pytest.mark.timeout(900)
def test_office_recovers_every_night_and_alert_after_outages(tmp_path):
    with ExampleBroker("office", *STATION_IDS) as broker, Webhook() as webhook:
        fleet = Fleet(tmp_path, broker, webhook)
        with fleet.run_stations():
            with fleet.run_office():
                fleet.sweep_night(1)
            # The broker queues these nights for the office. The stations miss night 3.
            fleet.sweep_night(2)
            fleet.sweep_night(4)
            with fleet.run_office():
                pass
            # The broker loses these nights, so the office must request them.
            fleet.sweep_night(5)
            fleet.sweep_night(6)
            broker.stop()
            (broker.directory / "mosquitto.db").unlink(missing_ok=True)
            broker.start()
            with fleet.run_office():
                fleet.sweep_night(7)
            reports = {name: fleet.read_report_lines(name) for name in ("office", *STATION_IDS)}
            status_lines = fleet.run_command("watch", "--config", "office.toml").splitlines()

    # The office reports only the latest season, which matters if the nights span the new year.
    year = str(fleet.get_night(7).year)
    header, *north_lines = reports["north"]
    station_lines = [line for name in STATION_IDS for line in reports[name][1:] if line.split(",")[1] > year]
    assert reports["office"] == [header, *station_lines]
    assert [line.split(",")[2] for line in north_lines].count("missed") == 1

    alerts = [
        AlertMessage.from_json(payload)
        for station_id in STATION_IDS
        for (payload,) in fleet.query_station(station_id, "SELECT message FROM alerts")
    ]
    assert {alert.subject for alert in alerts} == {"planthopper"}
    assert sum(alert.code == "above_threshold" for alert in alerts) == 6 * len(STATION_IDS)
    for alert in alerts:
        expected_text = f"{alert.station} {alert.night} {format_alert(alert, Translator()).headline}"
        assert sum(expected_text in line for line in webhook.get_lines()) == 1

    assert [line.split()[:2] for line in status_lines[1:4]] == [[name, "online"] for name in STATION_IDS]


@pytest.fixture(scope="module")
def example_broker():
    with ExampleBroker("office", "north") as broker:
        yield broker


def test_example_acl_lets_station_read_only_its_own_commands(example_broker):
    with (
        BlockingClient(example_broker.make_login_config("north")) as station,
        BlockingClient(example_broker.make_login_config("office")) as office,
    ):
        messages = station.subscribe("#")
        office.publish("trapd/south/command", "{}")
        office.publish("trapd/north/command", "{}")
        assert messages.get(timeout=10).topic == "trapd/north/command"


@pytest.mark.parametrize(
    ("topic", "is_rejected"),
    [
        ("trapd/north/night", False),
        ("trapd/south/night", True),
        ("trapd/south/command", True),
        ("trapd/north/command", True),
        ("homeassistant/sensor/x/config", True),
    ],
)
def test_example_acl_lets_station_publish_only_its_own_results(example_broker, topic, is_rejected):
    with BlockingClient(example_broker.make_login_config("north")) as station:
        assert station.publish(topic, "{}").is_failure == is_rejected
