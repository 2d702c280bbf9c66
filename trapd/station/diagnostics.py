"""The checks of `trapd doctor`. None moves the rig, and each failure names its fix."""

import shutil
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from trapd.acquisition.cameras.worker import CameraWorker
from trapd.acquisition.directory import summarize_directory
from trapd.config.common import read_web_password
from trapd.config.station import StationConfig
from trapd.core.clock import is_plausible_time
from trapd.core.faults import InvalidFrameError
from trapd.core.sweep_plan import MAX_INSECT_LENGTH_MM
from trapd.errors import TrapdError
from trapd.i18n import format_count
from trapd.mqtt.diagnostics import probe_broker
from trapd.mqtt.messages import ReplyMessage
from trapd.station.clock import Host
from trapd.station.fleet.diagnostics import check_fleet
from trapd.station.model_manager import create_counter
from trapd.station.sensors import list_sensors
from trapd.utils.diagnostics import (
    CheckWarning,
    Diagnostic,
    DiagnosticStatus,
    check_state_directory,
    run_checks,
)
from trapd.utils.filesystem import LockHeldError, lock_state_directory
from trapd.vision.frame_quality import check_frame
from trapd.web.diagnostics import check_web_server
from trapd_bridge.errors import RigError
from trapd_bridge.rig import Rig
from trapd_bridge.status import create_rig_error

MAX_LISTED_FILES = 3

# Returns a description if it passes, and raises CheckWarning, TrapdError or RigError otherwise.
Check = Callable[[StationConfig], str]
_CHECK_ERRORS = (TrapdError, RigError)


def run_diagnostics(config: StationConfig) -> Iterator[Diagnostic]:
    """Yield the result of each check as it completes. Hardware that a daemon is using is skipped."""
    hardware_checks = select_checks(HARDWARE_CHECKS, config)
    try:
        lock = lock_state_directory(config.station.state_dir)
    except TrapdError as error:
        status: DiagnosticStatus = "warning" if isinstance(error, LockHeldError) else "failed"
        for component in hardware_checks:
            yield Diagnostic(component, status, f"Not checked. {error}")
    else:
        with lock:
            yield from run_checks(hardware_checks, config, _CHECK_ERRORS)
    yield from run_checks(select_checks(SOFTWARE_CHECKS, config), config, _CHECK_ERRORS)


def select_checks(checks: dict[str, Check], config: StationConfig) -> dict[str, Check]:
    """Omit the checks of parts that the station does not have."""
    is_present = {
        "PLC": config.plc is not None,
        "sweep": config.plc is not None,
        "camera": not config.is_directory,
        "images": config.is_directory,
        "lamp": bool(config.lamp.on_command),
        "fleet": bool(config.fleet.public_key),
    }
    return {component: check for component, check in checks.items() if is_present.get(component, True)}


def check_plc(config: StationConfig) -> str:
    with Rig(config.build_rig_config()) as rig:
        interlock = rig.poll_status().interlock
        warnings = rig.list_warnings()
    if interlock:
        raise TrapdError(" ".join([str(create_rig_error(interlock, config.axes)), *warnings]))
    if warnings:
        raise CheckWarning(" ".join(warnings))
    return "It runs trapd's program, and no interlock is active."


def check_camera(config: StationConfig) -> str:
    with CameraWorker(config.camera) as camera:
        image = camera.capture_image()
    try:
        check_frame(image, config.camera.px_per_mm)
    except InvalidFrameError as error:
        condition = "the lamp is off or Y is not at focus" if config.plc else "the lamp is off"
        raise CheckWarning(f"{error} This is expected if {condition}.") from None
    width_mm, height_mm = config.camera.geometry.frame_size_mm
    summary = (
        f"It delivers live {config.camera.width_px}×{config.camera.height_px} frames, "
        f"of {width_mm:.0f} × {height_mm:.0f} mm."
    )
    if config.plc is None:
        summary += " With no [plc], one frame is the whole plate."
    if config.camera.kind != "v4l2" and (config.camera.exposure or config.camera.lens_focus >= 0):
        raise CheckWarning(
            f'{summary} [camera] exposure and lens_focus apply only to "v4l2"; set them in the camera.'
        )
    return summary


def check_lamp(config: StationConfig) -> str:
    """Neither command is run, since a discharge lamp must not be cycled."""
    commands = {"on_command": config.lamp.on_command, "off_command": config.lamp.off_command}
    for key, (program, *_) in commands.items():
        if not shutil.which(program):
            raise TrapdError(f"{program} is not an executable program. Check [lamp] {key}.")
    return "The programs of its commands exist. `trapd rig snapshot FILE` runs them."


def check_images(config: StationConfig) -> str:
    summary = summarize_directory(config)
    text = f"{config.camera.source} holds {format_count(summary.image_count, 'image')}"
    if summary.latest_time:
        text += f"; the latest was taken at {summary.latest_time:%Y-%m-%d %H:%M %z}"
    if summary.undated_names:
        raise CheckWarning(
            f"{text}. Files with no time in their EXIF data or name are not counted: "
            f"{', '.join(summary.undated_names[:MAX_LISTED_FILES])}. Name them like 20260608220900.jpg."
        )
    if not summary.image_count:
        raise CheckWarning(f"{text}. Check [camera] source, and the trap's upload.")
    return f"{text}."


def check_sweep_plan(config: StationConfig) -> str:
    plan = config.build_sweep_plan()
    overlap_mm = plan.geometry.compute_margin_mm((config.sweep.step_x_mm, config.sweep.step_z_mm)).min()
    if overlap_mm < MAX_INSECT_LENGTH_MM and not config.sweep.sampling:
        raise CheckWarning(
            f"Frames overlap by {overlap_mm:.1f} mm; below {MAX_INSECT_LENGTH_MM:g} mm, an insect can be cut "
            "in every frame. Run `trapd calibrate`."
        )
    coverage = plan.compute_coverage(plan.stops)
    return f"It images {coverage:.0%} of the plate in {format_count(len(plan.stops), 'stop')}."


def check_schedule(config: StationConfig) -> str:
    schedule = config.build_schedule()
    now_s = Host().get_system_time_s()
    night = schedule.get_night(now_s)
    windows = [
        f"{schedule.to_local_time(start_s):%H:%M} to {schedule.to_local_time(end_s):%H:%M}"
        for start_s, end_s in schedule.get_spans(night)
    ]
    if (config.has_windows and not windows) or not schedule.season.contains_night(night):
        raise CheckWarning(f"The night of {night} is out of season, or has no window. Check [schedule].")
    summary = f"The night of {night} is swept from {' and '.join(windows)}, {schedule.zone} time."
    if not config.has_windows:
        summary = f"The trap keeps its own hours. Times with no zone are read as {schedule.zone} time."
    # Boards ship set to UTC, and 18:00 UTC is after midnight in East Asia. Also, Etc/GMT+8 means UTC-8.
    if any(name in str(schedule.zone) for name in ("UTC", "GMT")):
        raise CheckWarning(
            f"{summary} If the local time is not {schedule.to_local_time(now_s):%H:%M}, "
            "set [schedule] timezone to a city's zone."
        )
    return summary


def check_model(config: StationConfig) -> str:
    counter = create_counter(config)
    blank_image = np.full((256, 256, 3), 180, np.uint8)
    detection_count = len(counter.count_insects(blank_image, px_per_mm=10).labels)
    if detection_count:
        raise TrapdError(
            f"It detects {format_count(detection_count, 'insect')} on a blank image; expected 0. "
            "Check [model] folder."
        )
    if counter.gpu_error:
        raise CheckWarning(
            f"{counter.gpu_error} The station will count on its CPU. See docs/install/runtimes.md."
        )
    return f"{counter.bundle.id} runs on {counter.runtime_name}."


def check_broker(config: StationConfig) -> str:
    """Publish a reply that no client waits for, since a valid login may still lack access to the topics."""
    probe = ReplyMessage(
        station=config.station.id,
        time=datetime.now(timezone.utc),
        command_id=None,
        outcome="done",
        text="trapd doctor",
        result={},
    )
    report = probe_broker(config.mqtt, probe.topic, probe.to_json())
    if report.warning:
        raise CheckWarning(f"{report.summary} {report.warning}")
    return report.summary


def check_sensors(config: StationConfig) -> str:
    readings = [f"{sensor.read_value():g} {sensor.unit}" for sensor in list_sensors(config.sensors)]
    return f"They read {', '.join(readings)}." if readings else "None is configured."


def check_power(config: StationConfig) -> str:
    """Look for the program, without running it."""
    if not config.power.down_command:
        return "The station stays on between windows."
    program = config.power.down_command[0]
    if not shutil.which(program):
        raise TrapdError(f"{program} is not an executable program. Check [power] down_command.")
    if Path(program).name in ("sudo", "rtcwake", "poweroff", "shutdown"):
        raise CheckWarning(
            f"{program} cannot gain root's privileges under trapd.service. Use trapd-power-down.path: "
            "see docs/install/service.md."
        )
    return f"The station powers down between windows, through {program}."


def check_web_ui(config: StationConfig) -> str:
    web = config.web
    if not web.enabled:
        return "It is disabled."
    access = "with a password" if read_web_password(web) else "for this computer only"
    return check_web_server(web, config.station.state_dir, access, Host().get_system_time_s())


def check_disk(config: StationConfig) -> str:
    return check_state_directory(config.station.state_dir, "station")


def check_clock(config: StationConfig) -> str:
    host = Host()
    now_s = host.get_system_time_s()
    reading = f"It reads {config.build_schedule().to_local_time(now_s):%Y-%m-%d %H:%M %z}"
    if not is_plausible_time(now_s):
        raise TrapdError(f"{reading}, which is wrong. Connect to a network, or use `timedatectl set-time`.")
    if not host.is_synchronized():
        raise CheckWarning(f"{reading}, but no time server confirms it. Run `timedatectl set-ntp true`.")
    return f"{reading}, and is synchronized with a time server."


# The keys are the names that `trapd doctor` prints. The hardware checks need the station's lock.
HARDWARE_CHECKS: dict[str, Check] = {"PLC": check_plc, "camera": check_camera}
SOFTWARE_CHECKS: dict[str, Check] = {
    "images": check_images,
    "lamp": check_lamp,
    "sweep": check_sweep_plan,
    "schedule": check_schedule,
    "fleet": check_fleet,
    "model": check_model,
    "broker": check_broker,
    "page": check_web_ui,
    "disk": check_disk,
    "clock": check_clock,
    "sensors": check_sensors,
    "power": check_power,
}
