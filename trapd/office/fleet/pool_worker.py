"""Runs `pool_update` whenever the pool changes. It is a process, so that the collector loads no network."""

import logging
import sqlite3
import subprocess
import sys
from pathlib import Path
from threading import Event

from trapd.office.db import open_database
from trapd.office.fleet.model_store import ModelStore

log = logging.getLogger(__name__)
CHECK_INTERVAL_S = 60.0
FAILURE_DELAY_S = 1800.0
POLL_INTERVAL_S = 0.5


def run_pool_worker(state_dir: Path, stop_event: Event) -> None:
    updated_version = None
    while not stop_event.wait(CHECK_INTERVAL_S):
        try:
            version = _read_version(state_dir)
            if version and version != updated_version:
                _run_update(state_dir, stop_event)
                updated_version = version
        except (OSError, sqlite3.Error, subprocess.CalledProcessError) as error:
            log.error("Cannot embed the new reviews, so the next refit will take longer: %s", error)
            stop_event.wait(FAILURE_DELAY_S)


def _read_version(state_dir: Path) -> tuple[object, ...] | None:
    """Return a value that changes with the pool and the models, or None if the office has no crop."""
    with open_database(state_dir) as database, database.snapshot():
        pool_version = database.pool.compute_version()
        model_ids = {health.model_id for health in database.fleet.load_health_models().values()}
    if not any(pool_version):
        return None
    return pool_version, model_ids, ModelStore(state_dir).find_recommended_record()


def _run_update(state_dir: Path, stop_event: Event) -> None:
    command = [sys.executable, "-m", "trapd.office.fleet.pool_update", str(state_dir)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        while process.poll() is None and not stop_event.wait(POLL_INTERVAL_S):
            pass
        process.kill()
    if process.returncode and not stop_event.is_set():
        raise subprocess.CalledProcessError(process.returncode, command)
