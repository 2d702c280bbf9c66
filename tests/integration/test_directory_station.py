import csv
import random
import shutil
from datetime import datetime, timedelta, timezone

import pytest

from support.mosquitto import RecordingSubscriber
from support.stations import TRAPD_EXECUTABLE, read_outbox_messages, run_trapd, start_process
from support.waiting import wait_until
from trapd.sim.station import LOOPBACK_HOST, find_free_port
from trapd.sim.synthetic_plate import generate_plate
from trapd.vision.image_io import write_image

BYCATCH_TIMEOUT_S = 1800


def write_directory_config(directory, px_per_mm, mqtt_port):
    """Create a station whose images are in `directory / "images"`, and return its config's path."""
    (directory / "images").mkdir(parents=True)
    path = directory / "trapd.toml"
    path.write_text(f"""
        station = {{id = "test"}}
        camera = {{kind = "directory", source = "images", px_per_mm = {px_per_mm}}}
        plate = {{kind = "emptied"}}
        model = {{mode = "fast"}}
        schedule = {{timezone = "UTC"}}
        alerts = {{thresholds = {{planthopper = 1}}}}
        storage = {{keep_free_mb = 1}}
        mqtt = {{host = "{LOOPBACK_HOST}", port = {mqtt_port}}}
        web = {{enabled = false}}
    """)
    return path


def run_and_report(config_path):
    """Return the report's rows, without the revisions, which depend on the order of arrival."""
    assert run_trapd("run", "--once", "--config", config_path).returncode == 0
    report_path = config_path.with_name("nights.csv")
    assert run_trapd("report", report_path, "--config", config_path).returncode == 0
    with report_path.open(encoding="utf-8-sig") as file:
        return [row | {"Revision": None} for row in csv.DictReader(file)]


def test_directory_station_publishes_backlog_then_alerts_on_new_file(tmp_path, mosquitto):
    plate = generate_plate(seed=1, size_mm=(150, 100))
    config_path = write_directory_config(tmp_path, plate.px_per_mm, mosquitto.config.port)
    write_image(tmp_path / "images/IMG_20240608_220900.jpg", plate.image)
    write_image(tmp_path / "images/20240609020900.jpg", plate.image)
    with RecordingSubscriber(mosquitto.config.port) as subscriber:
        (row,) = run_and_report(config_path)
        assert (row["Night"], row["Status"]) == ("2024-06-08", "complete")
        (night,) = wait_until(lambda: subscriber.get_messages("night")[-1:])
        assert sum(night["groups"].values()) == 2 * len(plate.positions_mm)
        assert read_outbox_messages(tmp_path / "state", "%") == []
        assert subscriber.get_messages("alert") == []

        health_count = len(subscriber.get_messages("health"))
        with start_process(TRAPD_EXECUTABLE, "run", "--config", config_path):
            wait_until(lambda: len(subscriber.get_messages("health")) > health_count, timeout_s=120)
            capture_time = datetime.now(timezone.utc) - timedelta(minutes=1)
            write_image(tmp_path / f"images/new/{capture_time:%Y-%m-%dT%H-%M}.jpg", plate.image)
            wait_until(
                lambda: "above_threshold" in [alert["code"] for alert in subscriber.get_messages("alert")],
                timeout_s=120,
            )
            wait_until(lambda: len({sweep["id"] for sweep in subscriber.get_messages("sweep")}) == 3)


@pytest.mark.long
@pytest.mark.timeout(2 * BYCATCH_TIMEOUT_S)
def test_bycatch_gives_same_nights_shuffled_repeated_and_across_sigkill(tmp_path, data_directory):
    paths = sorted((data_directory / "bycatch").glob("*/*.jpg"))
    ordered_path = write_directory_config(tmp_path / "ordered", 11.8, find_free_port())
    shutil.copytree(data_directory / "bycatch", tmp_path / "ordered/images/bycatch")
    expected_rows = run_and_report(ordered_path)
    assert [(row["Night"], row["Sweeps"]) for row in expected_rows] == [
        ("2026-06-04", "13"),
        ("2026-06-05", "2"),
        ("2026-06-06", "11"),
        ("2026-06-07", "0"),
        ("2026-06-08", "8"),
    ]
    sweeps = read_outbox_messages(tmp_path / "ordered/state")
    for row in filter(lambda row: row["Status"] != "missed", expected_rows):
        counts = [sweep["groups"]["planthopper"] for sweep in sweeps if sweep["night"] == row["Night"]]
        assert int(row["All planthoppers"]) == sum(counts)
    assert read_outbox_messages(tmp_path / "ordered/state", "alert") == []

    shuffled_path = write_directory_config(tmp_path / "shuffled", 11.8, find_free_port())
    image_directory = tmp_path / "shuffled/images"
    journal_directory = tmp_path / "shuffled/state/journal"
    arrivals = random.Random(0).sample(paths * 2, 2 * len(paths))
    for start in (0, 20, 40, 60):
        (image_directory / str(start)).mkdir()
        for path in arrivals[start : start + 20]:
            shutil.copy(path, image_directory / str(start))
        # The first new entry is the tick at the start, and the second is a batch of files.
        min_entry_count = len(list(journal_directory.glob("*.json"))) + 2
        with start_process(TRAPD_EXECUTABLE, "run", "--config", shuffled_path):
            wait_until(
                lambda count=min_entry_count: len(list(journal_directory.glob("*.json"))) >= count,
                BYCATCH_TIMEOUT_S,
            )
    assert run_and_report(shuffled_path) == expected_rows
