import random
from datetime import date, timedelta

import numpy as np
import pytest

from support.office import make_health_payload, make_night_payload, open_office_harness
from trapd.core.effective_counts import ORIGINS, ManualCount

NIGHT = date(2025, 7, 3)


@pytest.fixture
def office(tmp_path):
    with open_office_harness(tmp_path) as harness:
        yield harness


def ingest_night(office, night=NIGHT, status="complete", revision=1, **counts):
    payload = make_night_payload("a", night.isoformat(), 0, revision, status)
    group_count = None if status == "missed" else sum(counts.values())
    office.ingest_payloads(payload | {"counts": counts, "groups": {"planthopper": group_count}})


def import_night(office, station_id="a", night=NIGHT, **counts):
    with office.database.transaction():
        return office.database.counts.save_imported_counts(station_id, {night: counts})


def enter_count(office, night=NIGHT, **counts):
    with office.database.transaction():
        office.database.counts.save_manual_count("a", night, ManualCount(counts, "li", 1000.0, "quartered"))


def test_manual_count_outlasts_revisions_and_keeps_model_count(office):
    ingest_night(office, status="partial", brown=900, white_backed=50, site_label=7)
    enter_count(office, brown=80_000)
    ingest_night(office, status="partial", revision=2, brown=1000, white_backed=50, site_label=7)
    night = office.database.counts.get_night("a", NIGHT)
    assert night.counts == {"planthopper": 80_057, "brown": 80_000, "white_backed": 50, "site_label": 7}
    assert night.station_counts["brown"] == 1000
    assert night.manual == ManualCount({"brown": 80_000}, "li", 1000.0, "quartered")
    assert set(night.lower_bounds) == {"planthopper", "white_backed", "site_label"}
    assert office.database.get_latest_night_row("a", NIGHT).counts["brown"] == 80_000
    with office.database.transaction():
        office.database.counts.delete_manual_count("a", NIGHT)
    assert office.database.counts.load_matrix("brown", NIGHT, NIGHT).counts.tolist() == [[1000]]


@pytest.mark.parametrize("counts", [{}, {"brown": -1}, {"brown": 10**9}])
def test_manual_count_rejects_invalid_counts(office, counts):
    with pytest.raises(ValueError, match="count"):
        enter_count(office, **counts)


def test_import_never_overrides_observed_night(office):
    assert import_night(office, brown=5, white_backed=1) == {"added": 1}
    ingest_night(office, brown=0)
    assert import_night(office, brown=6) == {"superseded": 1}
    night = office.database.counts.get_night("a", NIGHT)
    assert (night.origin, night.counts) == ("station", {"planthopper": 0, "brown": 0})


def test_import_fills_missed_night(office):
    ingest_night(office, status="missed", brown=None, white_backed=None)
    import_night(office, brown=5)
    assert office.database.counts.get_night("a", NIGHT).counts["planthopper"] is None
    assert import_night(office, white_backed=2) == {"updated": 1}
    night = office.database.counts.get_night("a", NIGHT)
    assert (night.origin, night.status) == ("imported", "complete")
    assert list(night.counts.items()) == [("planthopper", 7), ("brown", 5), ("white_backed", 2)]


def test_imported_station_is_unmonitored_until_it_connects(office):
    import_night(office, "东村", brown=5)
    assert office.database.list_stations() == []
    assert office.database.profiles.get("东村").last_seen_s is None
    office.ingest_payloads(make_health_payload("east-1", name="东村", latitude=25.1, longitude=110.2))
    (profile,) = office.database.profiles.list_all()
    assert profile[:4] == ("east-1", "东村", 25.1, 110.2)
    assert office.database.counts.load_matrix("brown", NIGHT, NIGHT).counts.tolist() == [[5]]
    assert office.run_query("SELECT DISTINCT station FROM count_series") == [("east-1",)]


def test_date_range_covers_all_origins_through_today(office):
    assert office.database.counts.get_date_range(NIGHT) is None
    import_night(office, "b", date(2023, 5, 1), brown=1)
    ingest_night(office, brown=1)
    ingest_night(office, date(2030, 1, 1), brown=1)
    assert office.database.counts.get_date_range(date(2026, 1, 1)) == (date(2023, 5, 1), NIGHT)
    assert office.database.counts.get_date_range(date(2026, 1, 1), date(2024, 1, 1)) == (NIGHT, NIGHT)
    latest_nights = office.database.counts.get_latest_nights(date(2026, 1, 1))
    assert {key: item.night for key, item in latest_nights.items()} == {"a": NIGHT, "b": date(2023, 5, 1)}


def test_matrix_equals_nights_after_random_changes(office):
    generator = random.Random(0)
    counts = office.database.counts
    first = date(2024, 12, 25)
    last = date(2025, 1, 5)
    for revision in range(1, 150):
        night = first + timedelta(generator.randrange(12))
        labels = generator.sample(["brown", "white_backed"], generator.randint(1, 2))
        values = {label: generator.choice([0, 3, 85_000]) for label in labels}
        action = generator.choice(["complete", "partial", "missed", "import", "enter", "withdraw", "delete"])
        if action == "import":
            import_night(office, night=night, **values)
        elif action == "enter":
            enter_count(office, night, **values)
        elif action in ("withdraw", "delete"):
            delete = (
                counts.delete_manual_count if action == "withdraw" else office.database.delete_nights_after
            )
            with office.database.transaction():
                delete("a", night)
        else:
            ingest_night(
                office, night, action, revision, **(dict.fromkeys(values) if action == "missed" else values)
            )
        for subject in ("planthopper", "brown", "white_backed"):
            matrix = counts.load_matrix(subject, first, last, ["unknown", "a"])
            assert np.isnan(matrix.counts[0]).all()
            cells = zip(matrix.counts[1], matrix.is_lower_bound[1], matrix.origins[1], strict=True)
            assert [
                (first + timedelta(index), count, is_lower_bound, ORIGINS[origin - 1])
                for index, (count, is_lower_bound, origin) in enumerate(cells)
                if not np.isnan(count)
            ] == [
                (
                    item.night,
                    item.counts[subject],
                    subject in item.lower_bounds,
                    item.get_subject_origin(subject),
                )
                for item in counts.list_nights("a", first, last)
                if item.counts.get(subject) is not None
            ]


def test_temperatures_accumulate_from_health(office):
    def ingest_history(station_id, first, means_c):
        history = {"first": first, "min_c": means_c, "mean_c": means_c, "max_c": means_c}
        office.ingest_payloads(make_health_payload(station_id, air_temperatures=history))

    ingest_history("a", "2025-07-01", [20, None, 22])
    ingest_history("a", "2025-07-03", [23, 24])
    ingest_history("b", "2025-07-04", [26])
    temperatures = office.database.temperatures
    days = temperatures.list_days("a", date.min, date.max)
    assert [(item.day.day, item.mean_c) for item in days] == [(1, 20), (3, 23), (4, 24)]
    assert [item.mean_c for item in temperatures.list_county_days(NIGHT, date.max)] == [23, 25]


def test_snapshot_does_not_block_ingest(office, tmp_path):
    ingest_night(office, brown=1)
    with open_office_harness(tmp_path) as reader, reader.database.snapshot():
        assert reader.database.counts.get_night("a", NIGHT).counts["brown"] == 1
        ingest_night(office, revision=2, brown=2)
        assert reader.database.counts.load_matrix("brown", NIGHT, NIGHT).counts.tolist() == [[1]]
