"""Times the dashboard of `trapd collect` with 1,000 stations and five seasons, and its effect on the ingest.

python benchmarks/dashboard_speed.py [DIRECTORY]

The database, of about 1.5 GB, is kept if DIRECTORY is given, and is reused on the same day.
"""

import logging
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date, datetime
from functools import partial
from itertools import cycle, product
from pathlib import Path
from threading import Event

from paho.mqtt.publish import multiple as publish_messages

from configs import build_loopback_mqtt_config
from large_county import STATION_COUNT, create_large_county, format_station_id, get_season_start
from processes import TRAPD_EXECUTABLE, UNLIMITED_QUEUE, start_mosquitto, start_process, wait_for_web_ui
from timing import describe_host, measure_duration_s
from trapd.config.loader import write_config
from trapd.config.office import OfficeConfig
from trapd.core.schedule import DAY
from trapd.office.db import DATABASE_FILE, open_database
from trapd.sim.county import NORMALS_C
from trapd.sim.station import find_free_port
from trapd.utils.database_backups import get_backup_paths
from trapd.utils.sqlite import connect
from web_client import WebClient

REPEAT_COUNT = 5
OFFICE_STARTUP_S = 10
REVISIONS_PER_STATION = 100
# Idle and browsing windows alternate, so that other load on the computer affects both alike.
WINDOW_S = 2.0
MAX_WINDOW_PAIRS = 15
POLL_INTERVAL_S = 0.1


def build_config(directory: Path, last_night: date) -> OfficeConfig:
    season = f"{get_season_start(last_night):%m-%d} to {last_night:%m-%d}"
    tables = {
        "office": {"state_dir": directory / "office", "season": season, "silent_after_min": 1440.0},
        "mqtt": build_loopback_mqtt_config(),
        "web": {"port": find_free_port()},
        "forecast": {"normals_c": NORMALS_C},
    }
    return OfficeConfig.model_validate(tables)


def list_page_paths(last_night: date) -> list[str]:
    station_path = f"/stations/{format_station_id(0)}"
    night_path = f"{station_path}/nights/{last_night}"
    return [
        "/",
        "/?lang=zh&page=20",
        station_path,
        night_path,
        f"{night_path}/review",
        f"{night_path}/audit",
        "/periods",
        "/periods?period=night",
        "/forecast",
        "/bulletin",
    ]


def time_pages(client: WebClient, paths: Sequence[str]) -> None:
    for path in paths:
        durations_s = [measure_duration_s(partial(client.send_request, path)) for _ in range(REPEAT_COUNT)]
        print(
            f"{path}: median {statistics.median(durations_s):.3f} s, first {durations_s[0]:.3f} s", flush=True
        )


def queue_revisions(config: OfficeConfig, night: date) -> None:
    """Publish new revisions of `night`, each with another count, for every station in turn."""
    with open_database(config.office.state_dir) as database:
        stored = [
            database.get_night_message(format_station_id(index), night) for index in range(STATION_COUNT)
        ]
    messages = []
    for offset, message in product(range(1, REVISIONS_PER_STATION + 1), filter(None, stored)):
        changes = {"revision": message.revision + offset, "counts": message.counts | {"brown": 300 + offset}}
        messages.append((message.topic, message.model_copy(update=changes).to_json(), 1, False))
    publish_messages([*messages], config.mqtt.host, config.mqtt.port)


def sum_revisions(config: OfficeConfig, night: date) -> int:
    query = "SELECT sum(revision) FROM nights WHERE station IN (SELECT station FROM stations) AND night = ?"
    with closing(connect(config.office.state_dir / DATABASE_FILE)) as connection:
        return int(connection.execute(query, (night.isoformat(),)).fetchone()[0])


def wait_for_commit(config: OfficeConfig, night: date, final_sum: int) -> int:
    """Return the sum of revisions after the next batch. A window that ended inside one would miscount it."""
    start_sum = sum_revisions(config, night)
    while (current_sum := sum_revisions(config, night)) == start_sum and current_sum < final_sum:
        time.sleep(POLL_INTERVAL_S)
    return current_sum


def browse_pages(client: WebClient, paths: Iterator[str], stop_event: Event) -> list[float]:
    durations_s = []
    while not stop_event.is_set():
        durations_s.append(measure_duration_s(partial(client.send_request, next(paths))))
    return durations_s


def time_ingestion(config: OfficeConfig, client: WebClient, night: date, final_sum: int) -> None:
    """Print the rates with and without a client that requests page after page, with no pause."""
    paths = cycle(list_page_paths(night))
    message_counts = {False: 0, True: 0}
    durations_s = {False: 0.0, True: 0.0}
    page_durations_s = []
    for is_browsing in (False, True) * MAX_WINDOW_PAIRS:
        start_sum = wait_for_commit(config, night, final_sum)
        started_s = time.perf_counter()
        stop_event = Event()
        with ThreadPoolExecutor() as executor:
            browsing = executor.submit(browse_pages, client, paths, stop_event) if is_browsing else None
            time.sleep(WINDOW_S)
            end_sum = wait_for_commit(config, night, final_sum)
            duration_s = time.perf_counter() - started_s
            stop_event.set()
        if end_sum >= final_sum:
            break
        message_counts[is_browsing] += end_sum - start_sum
        durations_s[is_browsing] += duration_s
        page_durations_s += browsing.result() if browsing else []
    idle_rate, browsing_rate = (message_counts[key] / durations_s[key] for key in (False, True))
    print(f"Nights stored per second: {idle_rate:.0f} alone, {browsing_rate:.0f} while browsing")
    print(f"Browsing leaves {browsing_rate / idle_rate:.0%} of the rate, over {durations_s[True]:.0f} s")
    print(
        f"The slowest of {len(page_durations_s)} pages during the ingest took {max(page_durations_s):.2f} s"
    )


def skip_daily_jobs(state_dir: Path, today: date) -> None:
    """Mark today's report and backup as written, so that they do not compete with what is timed."""
    with open_database(state_dir) as database, database.transaction():
        database.save_report_written_date(today)
    backup_path = get_backup_paths(state_dir).latest
    backup_path.parent.mkdir(exist_ok=True)
    backup_path.touch()


def main() -> None:
    logging.disable()
    last_night = datetime.now().astimezone().date() - DAY
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(sys.argv[1] if len(sys.argv) > 1 else temporary_directory).absolute()
        config = build_config(directory, last_night)
        if not config.office.state_dir.exists():
            create_large_county(config, last_night)
        config_path = directory / "office.toml"
        write_config(config_path, config, "benchmark")
        skip_daily_jobs(config.office.state_dir, last_night + DAY)
        start_office = partial(start_process, TRAPD_EXECUTABLE, "collect", "--config", config_path)
        client = WebClient(config.web.url)
        print(describe_host(os.cpu_count() or 1), flush=True)
        with start_mosquitto(config.mqtt, directory, [UNLIMITED_QUEUE]):
            with start_office() as process:
                wait_for_web_ui(process, client)
                time.sleep(OFFICE_STARTUP_S)
                time_pages(client, list_page_paths(last_night))
            # The broker keeps the messages for the office's persistent session.
            final_sum = sum_revisions(config, last_night) + REVISIONS_PER_STATION * STATION_COUNT
            queue_revisions(config, last_night)
            with start_office() as process:
                wait_for_web_ui(process, client)
                time_ingestion(config, client, last_night, final_sum)


if __name__ == "__main__":
    main()
