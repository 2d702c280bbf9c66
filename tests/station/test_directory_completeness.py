"""Nights whose count may be too low must not be `complete`, with a directory station's default settings."""

from io import BytesIO

import pytest
from PIL import Image

from support.directory_station import SIDE_PX, DirectoryStation, render_image


def downscale_image(content, side_px):
    buffer = BytesIO()
    Image.open(BytesIO(content)).resize((side_px, side_px)).save(buffer, "JPEG", quality=95)
    return buffer.getvalue()


def list_outcomes(station):
    """Return each night's status, or else its fault codes."""
    return [outcome for _, *outcome in station.get_results().values()]


@pytest.mark.parametrize(
    ("plate_kind", "step", "expected_outcome"),
    [(None, 20, "wrong_plate_kind"), (None, 4, "complete"), ("live", 20, "complete")],
)
def test_unset_plate_kind_is_questioned_if_most_insects_vanish(tmp_path, plate_kind, step, expected_outcome):
    station = DirectoryStation(tmp_path, plate_kind)
    for index in range(3):
        station.write_file(f"2027-07-09T2{index}-00.jpg", range(index * step, index * step + 20))
    station.run_once()
    assert station.get_results() == {"2027-07-09": (20, expected_outcome)}
    assert (("plate_kind", "raised") in station.list_alerts()) == (expected_outcome != "complete")


def test_night_counted_with_unset_plate_kind_stays_partial_once_it_is_set(tmp_path):
    station = DirectoryStation(tmp_path, plate_kind=None)
    station.write_file("2026-06-08T20-00.jpg", range(20))
    station.write_file("2026-06-08T21-00.jpg", range(20, 40))
    station.run_once()
    plate = station.config.plate.model_copy(update={"kind": "emptied"})
    station.config = station.config.model_copy(update={"plate": plate})
    station.write_file("2026-06-08T22-00.jpg", range(40, 60))
    station.run_once()
    assert station.get_results() == {"2026-06-08": (20, "wrong_plate_kind")}


@pytest.mark.parametrize(
    ("camera", "first_outcome"),
    [({}, "complete"), ({"width_px": SIDE_PX, "height_px": SIDE_PX}, "wrong_scale")],
)
def test_lower_resolution_makes_night_partial(tmp_path, camera, first_outcome):
    station = DirectoryStation(tmp_path, camera=camera)
    content = render_image(range(5))
    station.write_file("2026-06-07T22-00.jpg", downscale_image(content, 240))
    station.write_file("2026-06-08T22-00.jpg", content)
    station.write_file("2026-06-09T22-00.jpg", downscale_image(content, 240))
    station.write_file("2026-06-10T22-00.jpg", content)
    station.run_once()
    assert list_outcomes(station) == [[first_outcome], ["complete"], ["wrong_scale"], ["complete"]]


@pytest.mark.parametrize("schedule", [{}, {"windows": "20:00 to 21:10"}])
def test_emptied_night_that_lacks_one_image_is_partial_until_it_arrives(tmp_path, schedule):
    station = DirectoryStation(tmp_path, schedule=schedule)
    times = ["20-00", "20-10", "20-20", "20-30", "20-40", "20-50", "21-00", "21-10"]
    for time in times:
        station.write_file(f"2026-06-08T{time}.jpg", range(1))
        if time != "20-30":
            station.write_file(f"2026-06-09T{time}.jpg", range(1))
    station.run_once()
    assert station.get_results() == {"2026-06-08": (8, "complete"), "2026-06-09": (7, "missing_images")}
    station.write_file("2026-06-09T20-30.jpg", range(1))
    station.run_once()
    assert station.get_results()["2026-06-09"] == (8, "complete")
