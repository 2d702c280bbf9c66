import json
from datetime import date

import pytest

from support.count_matrices import get_night
from support.office import make_night_payload, open_office_harness
from support.stations import run_trapd
from trapd.config.loader import load_office_config
from trapd.core.air_temperature import DailyTemperature
from trapd.errors import TrapdError
from trapd.office.forecast import load_forecasts

COUNTS = [2] * 10 + [50, 600, 60] + [2] * 10
LABELS_BY_STATION = {"a": "brown", "b": "white_backed", "c": "small_brown"}


@pytest.fixture
def database(tmp_path):
    """Each station has a peak on 12 June 2026."""
    (tmp_path / "office.toml").write_text('[office]\nstate_dir = "."\n')
    rows = "".join(f"{get_night(index)},25\n" for index in range(60))
    (tmp_path / "temperatures.csv").write_text(f"date,mean_c\n{rows}")
    with open_office_harness(tmp_path) as office:
        office.ingest_payloads(
            *(
                make_night_payload(station_id, get_night(index).isoformat(), count, label=label)
                for station_id, label in LABELS_BY_STATION.items()
                for index, count in enumerate(COUNTS)
            )
        )
        yield office.database


def load_config_with(directory, tables):
    path = directory / "edited.toml"
    path.write_text(f"[office]\n{tables}")
    return load_office_config(path)


def load_forecasts_by_station(database, config):
    forecasts = load_forecasts(database, config, get_night(0), get_night(30))
    return {item.station_id: item.forecast for item in forecasts}


def test_command_prints_peaks_and_dates_as_json(database, tmp_path):
    result = run_trapd("forecast", "--temperatures", "temperatures.csv", "--json", cwd=tmp_path, check=True)
    brown, white_backed, small_brown = json.loads(result.stdout)["peaks"]
    assert [brown[key] for key in ("start", "peak_night", "end")] == [
        "2026-06-11",
        "2026-06-12",
        "2026-06-13",
    ]
    assert (brown["station"], brown["total"], brown["at_least"]) == ("a", 710, False)
    assert brown["forecast"]["hatching"] == {
        "first": "2026-06-25",
        "peak": "2026-06-25",
        "last": "2026-06-25",
    }
    assert white_backed["forecast"]["young_nymphs"]["last"] == "2026-07-03"
    assert small_brown["forecast"] is None


def test_command_without_temperatures_lists_peaks_and_names_missing_day(database, tmp_path):
    result = run_trapd("forecast", "--lang", "zh", cwd=tmp_path, check=True)
    assert result.stdout.count("2026-06-12") == 3
    assert "2026-06-16" in result.stdout


def test_station_without_sensor_uses_county_then_normals(database, tmp_path):
    with database.transaction():
        database.temperatures.save_days(
            "a", [DailyTemperature(get_night(index), 20, 25, 30) for index in range(20)]
        )
    forecasts = load_forecasts_by_station(
        database, load_config_with(tmp_path, f"[forecast]\nnormals_c = {[25] * 12}")
    )
    assert forecasts["a"].temperature_sources == ("station", "normals")
    assert forecasts["b"].temperature_sources == ("county", "normals")
    assert forecasts["a"].hatching.peak == date(2026, 6, 25)


def test_edited_constants_apply(database, tmp_path):
    tables = """
        [forecast]
        temperatures = "temperatures.csv"
        [development.brown]
        egg_degree_days = 128
        [development.small_brown]
        egg_threshold_c = 10
        egg_degree_days = 120
    """
    forecasts = load_forecasts_by_station(database, load_config_with(tmp_path, tables))
    assert (forecasts["a"].egg_days, forecasts["a"].nymph_days) == pytest.approx((10, 14))
    assert forecasts["c"].egg_days == pytest.approx(8)


@pytest.mark.parametrize(
    ("tables", "expected_key"),
    [
        ("[forecast]\nnormals_c = [25, 26]", "normals_c"),
        (f"[forecast]\nnormals_c = {[77] * 12}", "normals_c"),
        ("[development.brown]\nmin_preoviposition_days = 9", "max_preoviposition_days"),
    ],
)
def test_invalid_config_names_key(tmp_path, tables, expected_key):
    with pytest.raises(TrapdError, match=expected_key):
        load_config_with(tmp_path, tables)
