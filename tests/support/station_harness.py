"""A station's write path, driven by scripted ticks and sweeps."""

import errno
import json
from contextlib import contextmanager
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from support.ids import generate_id
from support.stations import read_outbox_messages
from trapd.bundles.bundle import open_bundle
from trapd.config.station import StationConfig
from trapd.core.clock import Boot
from trapd.core.geometry import Geometry
from trapd.core.records import Annotation, Correction, Observation, SweepRecord, SweepRun, Tick
from trapd.station.db.database import Database
from trapd.station.db.image_store import ImageStore
from trapd.station.db.journal import Journal
from trapd.station.health import HealthMonitor
from trapd.station.results.message_factory import MessageFactory
from trapd.station.results.service import ResultService
from trapd.station.results.writer import DurableWriter

MODEL = open_bundle().metadata
GEOMETRY = Geometry(782, 576, 10.0)
ZONE = ZoneInfo("Asia/Shanghai")
FIRST_NOON = datetime(2027, 7, 1, 12, tzinfo=ZONE)
EPOCH_S = FIRST_NOON.timestamp() - 1000
STOP_COUNT = 64
SWEEPS_PER_NIGHT = 9


def build_scripted_config(state_dir, **tables):
    """Return a minimal config. Each of `tables` updates one table, by its public TOML keys."""
    defaults = {
        "station": {"id": "test", "state_dir": state_dir},
        "plc": {"address": "unused"},
        "camera": {"source": "unused"},
        "schedule": {"timezone": ZONE.key},
        "storage": {"keep_free_mb": 1},
    }
    updated = {name: defaults.get(name, {}) | table for name, table in tables.items()}
    return StationConfig.model_validate(defaults | updated)


def get_timestamp(night_index, hour):
    """Return the POSIX time of `hour` in a night. Hours after midnight continue from 24."""
    return (FIRST_NOON + timedelta(days=night_index, hours=hour - 12)).timestamp()


def make_insects(count, label="brown", z_mm=10):
    """Return `(x_mm, z_mm, label)` for `count` insects in irregular rows of 50, starting at `z_mm`."""
    return [
        (5 + 7.3 * (index % 50), z_mm + 6 * (index // 50) + index**2 % 5 / 2, label) for index in range(count)
    ]


def make_random_insects(count, seed, label="brown"):
    positions_mm = np.random.default_rng(seed).uniform(0, 400, (count, 2))
    return [(x_mm, z_mm, label) for x_mm, z_mm in positions_mm]


def make_run(night_index, hour, fault=None):
    started_s = get_timestamp(night_index, hour)
    return SweepRun("boot", started_s - EPOCH_S, started_s, "network", 400, fault, lamp_s=1650, rain_s=None)


def make_sweep(run, insects, stops_observed=STOP_COUNT, is_occluded=False):
    """Return a sweep without frames. Each observation has an empty box."""
    return SweepRecord(
        id=generate_id(),
        run=run,
        stops_planned=STOP_COUNT,
        stops_observed=stops_observed,
        coverage=stops_observed / STOP_COUNT,
        is_occluded=is_occluded,
        model=MODEL,
        runtime="scripted",
        geometry=GEOMETRY,
        observations=tuple(
            Observation(float(x_mm), float(z_mm), label, 0.9, 0, 0, 0, 0, 0) for x_mm, z_mm, label in insects
        ),
    )


def make_correction(time_s, sweep, labels):
    """`labels` maps indices in `sweep` to their annotations."""
    annotations = tuple(Annotation(sweep.id, index, label) for index, label in labels.items())
    return Correction(generate_id(), time_s, annotations)


def query_rows(state_dir, query):
    with Database(state_dir).connect() as connection:
        return connection.execute(query).fetchall()


def read_observation_tables(state_dir):
    """Return the rows that no recovery or restore may change, by table."""
    tables = ("sweeps", "insects", "corrections")
    return {table: query_rows(state_dir, f"SELECT * FROM {table}") for table in tables}


def overwrite_bytes(path, offset=0):
    """Corrupt 20 kB of a file."""
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 20_000)


@contextmanager
def fail_journal_writes():
    """Make each journal write fail as on a full disk."""

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "write_event", raise_disk_full)
        yield


class FakePublisher:
    """A `MessageSink` that records payloads as dicts."""

    def __init__(self):
        self.unsaved = []
        self.retained = []
        self.acknowledged_ids = set()

    def notify_outbox(self):
        pass

    def send_unsaved(self, message):
        self.unsaved.append(json.loads(message.to_json()))

    def is_unsaved(self, message_id):
        return message_id not in self.acknowledged_ids

    def publish_retained(self, message):
        self.retained.append(json.loads(message.to_json()))


class WritePath:
    """The objects of the write path, wired as in the daemon."""

    def __init__(self, config, model, publisher):
        self.config = config
        self.state_dir = config.station.state_dir
        self.schedule = config.build_schedule()
        self.model = model
        self.publisher = publisher
        self.restart()

    def get_model(self):
        return self.model

    def restart(self):
        """Discard all in-memory state, and open the database."""
        config = self.config
        self.database = Database(self.state_dir)
        self.image_store = ImageStore(self.state_dir, config.storage)
        self.message_factory = MessageFactory(config.station.id, self.schedule)
        self.result_service = ResultService(
            self.message_factory,
            self.schedule,
            config.plate.kind,
            config.alerts,
            self.get_model,
            config.is_directory,
            config.is_plate_kind_assumed,
        )
        self.writer = DurableWriter(
            self.database, self.result_service, self.message_factory, self.image_store, self.publisher
        )
        self.health = HealthMonitor(
            self.database,
            self.writer,
            self.image_store,
            self.message_factory,
            self.schedule,
            self.publisher,
            self.get_model,
            lambda: "scripted",
        )
        self.boots = self.writer.open()


class StationHarness(WritePath):
    """A station with a synchronized clock and a window from 18:00 to 22:00."""

    def __init__(self, state_dir, **tables):
        super().__init__(build_scripted_config(state_dir, **tables), MODEL, FakePublisher())

    def record_tick(self, night_index, hour, temperature_c=50):
        boot = Boot("boot", get_timestamp(night_index, hour) - EPOCH_S, EPOCH_S, "network", EPOCH_S)
        self.health.record_tick(Tick(boot, hour > 22, None, temperature_c))

    def record_sweep(
        self, night_index, hour, insects, fault=None, stops_observed=STOP_COUNT, is_occluded=False
    ):
        self.record_tick(night_index, hour)
        sweep = make_sweep(make_run(night_index, hour, fault), insects, stops_observed, is_occluded)
        self.writer.write_event(sweep)
        return sweep

    def record_night(self, night_index, *plates):
        """Record a complete night, and return its message. The last of `plates` repeats until the end."""
        for index in range(SWEEPS_PER_NIGHT):
            self.record_sweep(night_index, 18 + index / 2, plates[min(index, len(plates) - 1)])
        self.record_tick(night_index, 22.2)
        return self.get_night_message(night_index)

    def get_night_message(self, night_index):
        """Return the night's highest revision in the outbox."""
        night = (FIRST_NOON + timedelta(days=night_index)).date().isoformat()
        revisions = [message for message in self.list_messages("night") if message["night"] == night]
        return max(revisions, key=lambda message: message["revision"])

    def list_messages(self, kind):
        return read_outbox_messages(self.state_dir, kind)

    def list_alert_states(self):
        return [(message["code"], message["state"]) for message in self.list_messages("alert")]
