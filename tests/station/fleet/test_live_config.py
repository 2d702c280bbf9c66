import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from support.scripted_office import FOREIGN_KEY, PUBLIC_KEY
from support.station_harness import StationHarness, get_timestamp
from support.stations import build_station_config
from trapd.config.fleet import TABLES_BY_SETTING, FleetConfig
from trapd.config.overrides import SETTINGS_FILE, apply_settings, get_effective_settings
from trapd.errors import TrapdError
from trapd.mqtt.desired_state import format_public_key
from trapd.station.fleet.diagnostics import check_fleet
from trapd.station.fleet.live_config import LiveConfig
from trapd.utils.diagnostics import CheckWarning

RIG_CONFIG = build_station_config("unused")
RIG_TABLES = RIG_CONFIG.model_dump(by_alias=True)
ALL_KEYS = sorted({*RIG_TABLES, "surge_min_count"}.union(*RIG_TABLES.values()))
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "19:00 to 23:00", "06-01 to 10-31"]),
    lambda values: (
        st.lists(values, max_size=2) | st.dictionaries(st.sampled_from(ALL_KEYS), values, max_size=2)
    ),
    max_leaves=3,
)


@pytest.fixture
def harness(tmp_path):
    return StationHarness(tmp_path, fleet={"public_key": PUBLIC_KEY})


def create_live_config(harness):
    return LiveConfig(harness.config, lambda _config, schedule: harness.schedule.copy_from(schedule))


def change_settings(harness, hour, office_settings):
    """Change the settings in the first night, and continue as a restarted daemon does."""
    create_live_config(harness).replace_settings(office_settings, get_timestamp(0, hour))
    assert create_live_config(harness).schedule == harness.schedule


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.dictionaries(
        st.sampled_from([*TABLES_BY_SETTING]) | st.sampled_from(ALL_KEYS), JSON_VALUES, max_size=2
    )
)
def test_settings_change_only_allowed_keys_or_are_rejected(office_settings):
    try:
        config = apply_settings(RIG_CONFIG, office_settings)
    except TrapdError:
        return
    config.build_schedule().find_next_sweep(get_timestamp(0, 20), get_timestamp(0, 19))
    changed_keys = {
        (table_name, key)
        for table_name, table in config.model_dump(by_alias=True).items()
        for key, value in table.items()
        if value != RIG_TABLES[table_name][key]
    }
    assert changed_keys <= {(TABLES_BY_SETTING[key], key) for key in office_settings}


def test_allow_list_is_alerts_and_schedule_only():
    assert set(TABLES_BY_SETTING) == {
        "thresholds",
        "surge_factor",
        "surge_least",
        "windows",
        "season",
        "interval_s",
    }


def test_invalid_value_leaves_all_settings_unchanged(harness):
    live_config = create_live_config(harness)
    live_config.replace_settings({"surge_least": 7}, None)
    with pytest.raises(TrapdError):
        live_config.replace_settings({"surge_least": 8, "windows": "sunset to sunrise"}, None)
    assert live_config.get_config().alerts.surge_min_count == 7
    assert create_live_config(harness).settings == {"surge_least": 7}


@pytest.mark.parametrize(
    ("office_settings", "later_hours", "planned_minutes"),
    [
        ({"windows": "21:00 to 23:00"}, [21, 21.5, 22, 22.5, 23], 250),
        ({"windows": "15:00 to 21:00"}, [20.5, 21], 180),
        ({"interval_s": 600}, [20 + index / 6 for index in range(1, 13)], 240),
    ],
    ids=["later-window", "earlier-window", "shorter-interval"],
)
def test_schedule_change_in_mid_night_keeps_night_complete(
    harness, office_settings, later_hours, planned_minutes
):
    for hour in (18, 18.5, 19, 19.5, 20):
        harness.record_sweep(0, hour, [])
    change_settings(harness, 20 + 1 / 6, office_settings)
    next_sweep = harness.schedule.find_next_sweep(get_timestamp(0, 20.17), get_timestamp(0, 20))
    if next_sweep.start_s < get_timestamp(0, later_hours[0]) - 1:
        # The sweep that closes the old window.
        harness.record_sweep(0, 20.17, [])
    for hour in later_hours:
        harness.record_sweep(0, hour, [])
    harness.record_tick(0, 23.5)
    night = harness.get_night_message(0)
    assert (night["status"], night["effort"]["planned_minutes"]) == ("complete", planned_minutes)
    next_night = harness.schedule.get_night(get_timestamp(1, 20))
    expected_schedule = apply_settings(harness.config, office_settings).build_schedule()
    assert harness.schedule.get_spans(next_night) == expected_schedule.get_spans(next_night)


def test_season_that_ends_in_mid_night_has_a_closing_sweep(harness):
    for hour in (18, 18.5, 19, 19.5, 20):
        harness.record_sweep(0, hour, [])
    change_settings(harness, 20.25, {"season": "05-01 to 06-30"})
    next_sweep = harness.schedule.find_next_sweep(get_timestamp(0, 20.26), get_timestamp(0, 20))
    assert next_sweep.start_s == get_timestamp(0, 20.25)
    assert harness.schedule.find_next_sweep(get_timestamp(0, 20.4), get_timestamp(0, 20.26)) is None
    assert harness.schedule.find_next_sweep(get_timestamp(1, 17), get_timestamp(0, 20.26)) is None


@pytest.mark.parametrize(
    "office_settings", [{"interval_s": 0}, {"interval_s": 30}, {"windows": "sunset to 13:00"}]
)
def test_settings_that_overwork_or_silence_the_rig_are_rejected(tmp_path, office_settings):
    harness = StationHarness(tmp_path, schedule={"latitude": 28.2, "longitude": 112.9})
    live_config = create_live_config(harness)
    with pytest.raises(TrapdError, match=next(iter(office_settings))):
        live_config.replace_settings(office_settings, None)
    assert live_config.get_config() == harness.config


def test_stored_settings_lapse_with_another_key_or_corrupt_file(harness):
    change_settings(harness, 13, {"surge_least": 7})
    other_fleet = FleetConfig(public_key=format_public_key(FOREIGN_KEY))
    assert LiveConfig(harness.config.model_copy(update={"fleet": other_fleet}), None).settings == {}

    (harness.state_dir / SETTINGS_FILE).write_text("{")
    config = create_live_config(harness).get_config()
    assert get_effective_settings(config) == get_effective_settings(harness.config)
    with pytest.raises(CheckWarning):
        check_fleet(config)


def test_public_key_ignores_whitespace_and_error_omits_value():
    assert FleetConfig(public_key=f" {PUBLIC_KEY[:20]}\n{PUBLIC_KEY[20:]} ").public_key == PUBLIC_KEY
    for text in (PUBLIC_KEY[:-4], PUBLIC_KEY.removeprefix("ed25519:"), "ed25519:密钥"):
        with pytest.raises(ValidationError) as error:
            FleetConfig(public_key=text)
        assert text not in error.value.errors()[0]["msg"]
