from collections import Counter
from datetime import date

from trapd.mqtt.validation import parse_message
from trapd.sim.counted_plate import PlateRenderer
from trapd.sim.county import get_simulated_time, simulate_county


def test_simulated_time_is_never_in_future():
    assert get_simulated_time(date(2027, 8, 7)).date() == date(2026, 8, 8)
    assert get_simulated_time(date(2027, 8, 8)).date() == date(2027, 8, 8)


def test_county_has_twelve_stations_two_seasons_and_gaps():
    stations = simulate_county(get_simulated_time(date(2027, 1, 1)), seed=3)
    nights = [night for station in stations for night in station.nights]
    assert len({night.station for night in nights}) == 12
    assert {night.night.year for night in nights} == {2025, 2026}
    assert {night.status for night in nights} == {"complete", "partial", "missed"}
    for message in (*stations[0].nights, *(item for station in stations for item in station.state_messages)):
        assert parse_message(message.topic, message.to_json().encode()).id == message.id


def test_rendered_plate_has_insect_in_each_box():
    counts = {"brown": 30, "other_insect": 5}
    plate = PlateRenderer(seed=0).render_plate(counts)
    assert Counter(plate.detections.labels) == counts
    for left, top, right, bottom in plate.detections.boxes_px.astype(int):
        assert plate.image[top:bottom, left:right].min() < 90
