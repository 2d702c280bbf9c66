"""Access to the files that release 0.1.0 wrote, and helpers that open them with the current code."""

import csv
import gc
import json
import logging
import shutil
import sqlite3
from contextlib import closing, redirect_stdout
from io import StringIO
from pathlib import Path

import typer

from trapd.bundles.bundle import open_bundle
from trapd.cli.main import app
from trapd.config.loader import load_config
from trapd.station.results.offline import create_offline_writer

FIXTURES = Path(__file__).parents[1] / "fixtures/release_0_1_0"
BUNDLE_ID = "fixture-fb5cf6a1"
ADAPTED_BUNDLE_ID = "fixture-site-96fbc35a"
SITE_LABEL = "螟蛾"


def read_json(path):
    return json.loads(path.read_bytes())


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def copy_station(directory):
    """Copy the station to `directory`, and add the bundle files that the fixtures store only once."""
    shutil.copytree(FIXTURES / "station", directory)
    for manifest_path in directory.glob("state/models/*/manifest.json"):
        for name in read_json(manifest_path)["sha256"]:
            target = manifest_path.with_name(name)
            if not target.exists():
                shutil.copyfile(FIXTURES / "bundle" / name, target)
    return directory


def load_station(directory):
    """Return the station's config and the metadata of its active model."""
    model = open_bundle(directory / f"state/models/2-{ADAPTED_BUNDLE_ID}").metadata
    return load_config(directory / "trapd.toml"), model


def start_station(directory):
    """Run the daemon's storage startup, which migrates the database and replays the journal."""
    writer = create_offline_writer(*load_station(directory))
    writer.open()
    return writer


def query_station(directory, query):
    with closing(sqlite3.connect(directory / "state/trapd.sqlite")) as connection:
        return connection.execute(query).fetchall()


def run_trapd(*arguments):
    """Run `trapd` in this process and return its stdout. Its errors propagate as exceptions."""
    logger = logging.getLogger("trapd")
    handlers = list(logger.handlers)
    level = logger.level
    try:
        with redirect_stdout(StringIO()) as stdout:
            exit_status = typer.main.get_command(app)(list(map(str, arguments)), standalone_mode=False)
    finally:
        # Commands add a log handler, and `report` disables garbage collection.
        logger.handlers = handlers
        logger.setLevel(level)
        gc.enable()
    assert not exit_status
    return stdout.getvalue()


def assert_contains(actual, expected, path="$"):
    """Assert that `actual` equals `expected`, except that its dicts may have additional keys."""
    if isinstance(expected, dict):
        assert isinstance(actual, dict), path
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    else:
        assert actual == expected, path
