import json
import re
from datetime import datetime
from urllib.request import urlopen
from uuid import UUID

import cv2
import numpy as np
import pytest

from support.stations import TRAPD_EXECUTABLE, run_trapd, start_process
from trapd.sim.station import find_free_port
from trapd.vision.image_io import read_image, write_image


def count_annotations_in_region(annotation_path, file_name, size_px):
    """Count the boxes of one COCO image whose centers lie within `size_px` of its top left corner."""
    coco = json.loads(annotation_path.read_text())
    (image_id,) = (image["id"] for image in coco["images"] if image["file_name"] == file_name)
    boxes = np.array([entry["bbox"] for entry in coco["annotations"] if entry["image_id"] == image_id])
    return (boxes[:, :2] + boxes[:, 2:] / 2 < size_px).all(axis=1).sum()


def test_demo_prints_counts_and_writes_mosaic(tmp_path):
    process = run_trapd("demo", cwd=tmp_path, check=True)
    assert "synthetic" in process.stdout
    assert "12/12" in process.stdout
    # The only log line is the first-arrival alert.
    assert re.fullmatch(r".* WARNING Alert: .*\n", process.stderr)
    count, true_count = map(int, re.search(r"all planthoppers\D+(\d+)\D+(\d+)", process.stdout).groups())
    assert count == pytest.approx(true_count, rel=0.03)
    assert read_image(tmp_path / "trapd-demo/mosaic.jpg").shape[1] == 2200


def test_demo_publishes_count_of_live_plate_under_green_lamp(data_directory, mosquitto, tmp_path):
    """Uses a corner of the plate, because the second stage can take minutes on all of it."""
    width_px = 1200
    height_px = 640
    split_directory = data_directory / "live-plates/val"
    image = read_image(split_directory / "plate-6.jpg")[:height_px, :width_px]
    write_image(tmp_path / "plate.png", cv2.transform(image, np.diag([0.95, 1.2, 0.75])))
    expected_count = count_annotations_in_region(
        split_directory / "annotations.json", "plate-6.jpg", (width_px, height_px)
    )

    subscription = ["-h", "127.0.0.1", "-p", mosquitto.config.port, "-t", "trapd/+/sweep"]
    options = ["--plate", "plate.png", "--px-per-mm", 11.8, "--json", "--broker", mosquitto.address]
    with start_process("mosquitto_sub", *subscription, "-C", 1, "-W", 120) as subscriber:
        output = run_trapd("demo", *options, cwd=tmp_path, check=True).stdout
        assert subscriber.stdout.read() == output
    message = json.loads(output)
    assert message["groups"]["planthopper"] == pytest.approx(expected_count, rel=0.15)
    assert message["schema"] == "trapd/sweep/1"
    assert message["station"] == "demo"
    assert UUID(message["id"]).version == 4
    assert datetime.fromisoformat(message["time"].replace("Z", "+00:00")).utcoffset() is not None


def test_demo_reports_unreachable_broker():
    address = f"127.0.0.1:{find_free_port()}"
    process = run_trapd("demo", "--broker", address)
    assert process.returncode == 1
    assert address in process.stderr


def test_office_demo_serves_simulated_county_until_stopped():
    with start_process(TRAPD_EXECUTABLE, "demo", "--office") as process:
        process.stdout.readline()
        url = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline()).group()
        with urlopen(url) as response:
            page = response.read().decode()
        assert len(set(re.findall(r'href="/stations/(\w+)', page))) == 12
        assert "simulated" in page.lower()
        process.terminate()
        assert process.wait() == 0
