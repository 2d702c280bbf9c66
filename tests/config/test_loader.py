import re

import pytest

from trapd.config.loader import load_config, load_office_config, update_config, write_config
from trapd.errors import TrapdError

# It ends inside [camera], so an appended key belongs to that table.
MINIMAL = """\
[station]
id = "稻田-3"
[plc]
address = "/dev/ttyUSB0"
[camera]
source = "/dev/video0"
"""
DIRECTORY = """\
[station]
id = "a"
[camera]
kind = "directory"
source = "images"
px_per_mm = 12
"""


@pytest.fixture
def config_path(tmp_path):
    return tmp_path / "trapd.toml"


@pytest.fixture
def load_text(config_path):
    def write_and_load(text, encoding="utf-8", load_function=load_config):
        config_path.write_bytes(text.encode(encoding))
        return load_function(config_path)

    return write_and_load


def test_defaults_match_published_rig(load_text, tmp_path):
    config = load_text(MINIMAL)
    assert config.station.state_dir == tmp_path / "state"
    assert (config.sweep.step_x_mm, config.sweep.step_z_mm) == (50, 50)
    assert config.sweep.dwell_s == 5
    assert not config.sweep.end_dwell_when_steady
    assert (config.camera.width_px, config.camera.height_px) == (782, 576)
    assert config.plc.protocol == "ascii"
    assert config.plc.baud == 9600
    assert config.plc.character_format == (7, "E", 1)
    assert len(config.build_sweep_plan().stops) == 64


def test_public_keys_set_renamed_fields(load_text, tmp_path):
    config = load_text(MINIMAL + "[sweep]\npatience_s = 7\n[model]\nfolder = 'bundle'")
    assert config.sweep.retry_timeout_s == 7
    assert config.model.bundle_directory == tmp_path / "bundle"


def test_byte_order_mark_and_crlf_are_accepted(load_text):
    assert load_text("\ufeff" + MINIMAL.replace("\n", "\r\n")) == load_text(MINIMAL)


def test_written_config_loads_unchanged(load_text, config_path):
    config = load_text(MINIMAL + "[axes.y]\nmotorised = true\n[wiring]\nrelays = 'm100'")
    write_config(config_path, config, "title")
    assert load_config(config_path) == config


@pytest.mark.parametrize(
    ("text", "load_function"),
    [(MINIMAL, load_config), ("[notify.a]\nurl = 'a'", load_office_config)],
    ids=["station", "office"],
)
def test_written_config_has_comment_above_every_key(load_text, config_path, text, load_function):
    write_config(config_path, load_text(text, load_function=load_function), "title")
    assert not re.search(r"^[^#\n].*\n\w+ = ", config_path.read_text(), re.MULTILINE)


def test_update_keeps_comments_and_permissions(config_path):
    config_path.write_text(MINIMAL + "px_per_mm = 9  # my comment\n")
    config_path.chmod(0o600)
    update_config(config_path, {"camera": {"px_per_mm": 11.5}, "sweep": {"step_z_mm": 40}})
    assert "px_per_mm = 11.5  # my comment" in config_path.read_text()
    assert load_config(config_path).sweep.step_z_mm == 40
    assert config_path.stat().st_mode & 0o777 == 0o600


# Each invalid config, with the keys and values that its error message must name, in order.
STATION_ERRORS = {
    "empty": ("", ["[station]", "id"]),
    "missing_key": (MINIMAL.replace('id = "稻田-3"', ""), ["[station] id"]),
    "wildcard_in_id": (MINIMAL.replace("稻田-3", "a/#"), ["[station] id", "64"]),
    "full_width_id": (MINIMAL.replace("-3", "-\uff13"), ["[station] id", "full-width"]),
    "misspelled_key": (MINIMAL + "[sweep]\ndwel_s = 5", ["[sweep] dwel_s", "dwell_s?"]),
    "misspelled_alias": (MINIMAL + "[sweep]\npatience = 5", ["[sweep] patience", "patience_s?"]),
    "field_name_as_key": (MINIMAL + "[sweep]\nretry_timeout_s = 5", ["[sweep] retry_timeout_s"]),
    "rig_field_name_as_key": (MINIMAL + "[axes.y]\nmotorized = true", ["[axes.y] motorized", "motorised?"]),
    "key_in_wrong_table": (MINIMAL + "dwell_s = 5", ["[camera] dwell_s", "[sweep]"]),
    "alias_in_wrong_table": (MINIMAL + "folder = 'a'", ["[camera] folder", "[model]"]),
    "misspelled_table": (MINIMAL + "[MQTT]\nport = 1", ["[MQTT]", "mqtt?"]),
    "unknown_table": (MINIMAL + "[axes.w]\nchannel = 1", ["[axes.w]", "x, z, y"]),
    "scalar_as_table": ("sweep = 5\n" + MINIMAL, ["[sweep]", "table"]),
    "string_as_number": (MINIMAL + "[sweep]\ndwell_s = '5 s'", ["[sweep] dwell_s", "number"]),
    "below_minimum": (MINIMAL + "[sweep]\ndwell_s = -1", ["[sweep] dwell_s", " 0", "-1"]),
    "alias_below_minimum": (MINIMAL + "[storage]\nkeep_free_mb = 0", ["[storage] keep_free_mb", " 1", " 0"]),
    "nan": (MINIMAL + "[sweep]\ndwell_s = nan", ["[sweep] dwell_s", "finite"]),
    "unknown_camera_kind": (MINIMAL + "kind = 'usb'", ["[camera] kind", "v4l2", "genicam"]),
    "url_for_usb_camera": (MINIMAL.replace("/dev/video0", "rtsp://camera"), ["[camera]", "kind", '"stream"']),
    "serial_port_for_tcp": (
        MINIMAL.replace("[camera]", "protocol = 'tcp'\n[camera]"),
        ["[plc]", "address", "/dev/ttyUSB0"],
    ),
    "port_in_host": (MINIMAL + "[mqtt]\nhost = 'office:1883'", ["[mqtt] host", "port"]),
    "url_as_host": (MINIMAL + "[mqtt]\nhost = 'mqtt://office'", ["[mqtt] host"]),
    "inline_password": (MINIMAL + "[mqtt]\npassword = 'secret'", ["[mqtt] password", "password_file"]),
    "password_without_tls": (
        MINIMAL + "[mqtt]\nhost = 'office'\nusername = 'a'\npassword_env = 'B'",
        ["[mqtt]", 'tls = "on"'],
    ),
    "non_octal_input": (MINIMAL + "[wiring]\nrain_sensor = 'X18'", ["[wiring] rain_sensor", "X18", "octal"]),
    "shared_input": (MINIMAL + "[wiring]\nrain_sensor = 'X0'", ["home_clear", "rain_sensor", "X0"]),
    "short_input_list": (MINIMAL + "[wiring]\nhome_clear = ['X0']", ["[wiring] home_clear"]),
    "register_range": (MINIMAL + "[wiring]\nhost_registers = 'D950'", ["host_registers", "D0 to D902"]),
    "pulse_output_as_lamp": (MINIMAL + "[wiring]\nlamp_output = 'Y2'", ["lamp_output", "Y6 to Y377"]),
    "shared_channel": (MINIMAL + "[axes.x]\nchannel = 1", ["[axes]", "channel"]),
    "pulse_rate": (MINIMAL + "[axes.x]\nspeed_mm_s = 500", ["[axes.x]", "200000"]),
    "overrun": (MINIMAL + "[axes.z]\nramp_s = 0.5", ["[axes.z]", "12.5 mm"]),
    "beyond_travel": (MINIMAL + "[plate]\nheight_mm = 450", ["425.0 mm", "400 mm", "[plate]", "[axes.z]"]),
    "frame_too_small": (MINIMAL + "px_per_mm = 100", ["[camera] px_per_mm"]),
    "sampling_overlap": (MINIMAL + "[sweep]\nsampling = true\nstep_z_mm = 59", ["step_z_mm"]),
    "window_format": (MINIMAL + "[schedule]\nwindows = ['6 pm to 10 pm']", ["[schedule] windows", "6 pm"]),
    "reversed_window": (MINIMAL + "[schedule]\nwindows = ['22:00 to 18:00']", ["windows", "22:00 to 18:00"]),
    "daytime_window": (MINIMAL + "[schedule]\nwindows = ['sunrise to sunset']", ["windows", "sunrise to"]),
    "invalid_hour": (MINIMAL + "[schedule]\nwindows = ['18:00 to 25:00']", ["[schedule] windows", "25:00"]),
    "unquoted_window": (MINIMAL + "[schedule]\nwindows = [18:00:00]", ["[schedule] windows", "quotes"]),
    "sunset_without_location": (
        MINIMAL + "[schedule]\nwindows = 'sunset to 23:00'",
        ["latitude", "longitude"],
    ),
    "day_before_month": (MINIMAL + "[schedule]\nseason = '31-10 to 01-06'", ["[schedule] season", "31-10"]),
    "unknown_timezone": (MINIMAL + "[schedule]\ntimezone = 'China'", ["[schedule] timezone", "China"]),
    "scalar_thresholds": (MINIMAL + "[alerts]\nthresholds = 100", ["[alerts] thresholds", "{planthopper"]),
    "string_threshold": (
        MINIMAL + "[alerts]\nthresholds = {brown = '5'}",
        ["[alerts] thresholds", "integer"],
    ),
    "unknown_runtime": (MINIMAL + "[model]\nruntime = 'gpu'", ["[model] runtime", "tensorrt-fp16"]),
    "decimal_comma": (MINIMAL + "[sweep]\ndwell_s = 2,5", ["TOML", "line 8"]),
    "duplicate_key": (MINIMAL + "source = 'again'", ["TOML", '"source"']),
    "full_width_bracket": (MINIMAL + "【mqtt】", ["line 7", "'【'", "left black lenticular bracket"]),
    "ideographic_space": (MINIMAL.replace('3"', '3"\u3000# 东'), ["ideographic space"]),
    "non_ascii_only_in_comment": (MINIMAL.replace('3"', '3" x # 东'), ["TOML", "key = 1.5"]),
    "oversized": (MINIMAL + "#" * 100_000, ["100000"]),
    "deeply_nested": (MINIMAL + "a = " + "[" * 5000, ["TOML"]),
}
OFFICE_ERRORS = {
    "empty": ("", ["trapd init --office"]),
    "station_config": ("[station]\nid = 'a'", ["trapd init --office"]),
    "key_in_wrong_table": ("[mqtt]\nurl = 'secret'", ["[mqtt] url", "[notify.staff]"]),
    "inline_password": ("[mqtt]\npassword = 'secret'", ["[mqtt] password", "password_file"]),
    "time_format": ("[office]\nreport_at = '7 am'", ["[office] report_at", "7 am"]),
    "no_url": ("[notify.a]\nlanguage = 'zh'", ["[notify.a]", "url", "url_env"]),
    "misspelled_key": (
        "[notify.a]\nurl = 'secret'\nseverty = 'critical'",
        ["[notify.a] severty", "severity?"],
    ),
    "alias_below_minimum": ("[notify.a]\nurl = 'secret'\ngather_s = -1", ["[notify.a] gather_s", "-1"]),
    "unnamed_recipient": ("[notify]\nurl = 'secret'", ["[notify] url", "[notify.staff]"]),
    "recipient_array": ("[[notify]]\nurl = 'secret'", ["[notify]", "[notify.staff]"]),
    "integer_pattern": ("[notify.a]\nurl = 'secret'\nstations = [3]", ["[notify.a] stations", "string"]),
    "comma_in_pattern": (
        "[notify.a]\nurl = 'secret'\nstations = 'east-1, east-2'",
        ["[notify.a] stations", "'east-1, east-2'"],
    ),
    "full_width_wildcard": (
        "[notify.a]\nurl = 'secret'\nstations = ['*', 'b-[12]?', 'c-\uff0a']",
        ["[notify.a] stations", "'c-\uff0a'"],
    ),
}


def assert_error_names(error, config_path, fragments):
    # The temporary path contains the test's name, which could match a fragment.
    message = str(error).replace(str(config_path), "")
    assert re.search(".*".join(map(re.escape, fragments)), message), message
    assert "secret" not in message


@pytest.mark.parametrize("name", STATION_ERRORS)
def test_station_config_error_names_key(load_text, config_path, name):
    text, fragments = STATION_ERRORS[name]
    with pytest.raises(TrapdError) as raised:
        load_text(text).build_sweep_plan()
    assert_error_names(raised.value, config_path, fragments)


@pytest.mark.parametrize("name", OFFICE_ERRORS)
def test_office_config_error_names_key(load_text, config_path, name):
    text, fragments = OFFICE_ERRORS[name]
    with pytest.raises(TrapdError) as raised:
        load_text(text, load_function=load_office_config)
    assert_error_names(raised.value, config_path, fragments)


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_non_utf8_file_is_rejected(load_text, encoding):
    with pytest.raises(TrapdError, match="UTF-8"):
        load_text(MINIMAL, encoding)


def test_invalid_camera_url_error_omits_password(load_text, config_path):
    with pytest.raises(TrapdError) as raised:
        load_text(MINIMAL.replace("/dev/video0", "rtsp://admin:secret@c\uff1a554/d") + "kind = 'stream'")
    assert_error_names(raised.value, config_path, ["[camera]", "source", "full-width"])


def test_config_without_plc_has_one_stop_and_no_rig(load_text):
    config = load_text(
        'station.id = "a"\ncamera = {source = "/dev/video0", width_px = 8000, height_px = 6000}'
    )
    assert config.build_sweep_plan().plate_mm.tolist() == [-400, -300, 400, 300]
    with pytest.raises(TrapdError, match=r"\[plc\]"):
        config.build_rig_config()


def test_directory_config_is_written_without_windows_unless_it_states_them(load_text, config_path):
    config = load_text(DIRECTORY)
    assert config.camera.source == str(config_path.with_name("images"))
    write_config(config_path, config, "title")
    assert load_config(config_path) == config
    assert load_config(config_path).build_schedule().windows == ()
    assert len(load_text(DIRECTORY + '[schedule]\nwindows = "20:00 to 04:00"').build_schedule().windows) == 1


@pytest.mark.parametrize(
    ("text", "expected_key"),
    [
        (DIRECTORY.replace("px_per_mm = 12", ""), "px_per_mm"),
        (DIRECTORY.replace("images", "ftp://nas/images"), "source"),
        (DIRECTORY + '[plc]\naddress = "/dev/ttyUSB0"', "[plc]"),
        (DIRECTORY + '[lamp]\non_command = "true"\noff_command = "true"', "on_command"),
    ],
)
def test_invalid_directory_config_names_key(load_text, config_path, text, expected_key):
    with pytest.raises(TrapdError) as raised:
        load_text(text)
    assert_error_names(raised.value, config_path, [expected_key])
