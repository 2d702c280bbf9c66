"""`trapd rig snapshot` and `trapd calibrate`"""

import math
import unicodedata
from functools import partial
from pathlib import Path
from threading import Event
from typing import Annotated

import typer

from trapd.acquisition.calibration import calibrate_camera
from trapd.acquisition.cameras.worker import CameraWorker
from trapd.acquisition.fixed_source import FixedCameraSource
from trapd.acquisition.length_calibration import PointPx, Segment, compute_scale, draw_segment, find_target
from trapd.cli.options import DEFAULT_CONFIG_PATH, ConfigOption
from trapd.cli.rig import open_rig
from trapd.config.loader import load_config, load_uncalibrated_config, update_config
from trapd.config.station import StationConfig
from trapd.core.sweep_plan import compute_max_step_mm
from trapd.errors import TrapdError
from trapd.i18n import format_count
from trapd.utils.arrays import ImageArray
from trapd.utils.filesystem import lock_state_directory
from trapd.vision.image_io import read_image, write_image

MARKED_IMAGE_NAME = "calibration.marked.jpg"


def save_snapshot(
    output_path: Annotated[Path, typer.Argument(metavar="FILE", help="The JPEG to write.")],
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
) -> None:
    write_image(output_path, _capture_image(load_config(config_path)))
    print(f"Wrote {output_path}.")


def run_calibration(
    image_path: Annotated[
        Path | None,
        typer.Argument(
            metavar="[IMAGE]",
            help="With --length-mm: an image from the station's camera, in place of a new one.",
        ),
    ] = None,
    config_path: ConfigOption = DEFAULT_CONFIG_PATH,
    length_mm: Annotated[
        float | None,
        typer.Option(
            "--length-mm",
            metavar="MM",
            help="For a station with no PLC: the long side of a plain card on the plate, or the distance "
            "between --from and --to.",
        ),
    ] = None,
    start_text: Annotated[
        str | None, typer.Option("--from", metavar="X,Y", help="One end of the length, in pixels.")
    ] = None,
    end_text: Annotated[str | None, typer.Option("--to", metavar="X,Y", help="Its other end.")] = None,
) -> None:
    segment = _parse_segment(start_text, end_text)
    if length_mm is None:
        if image_path or segment:
            raise typer.BadParameter("IMAGE, --from and --to need --length-mm")
        _calibrate_rig(config_path)
    elif not 0 < length_mm < math.inf:
        raise typer.BadParameter(f"--length-mm is {length_mm:g}; expected a positive length")
    else:
        _calibrate_from_length(config_path, image_path, length_mm, segment)


def _parse_segment(start_text: str | None, end_text: str | None) -> Segment | None:
    if start_text is None and end_text is None:
        return None
    if start_text is None or end_text is None:
        raise typer.BadParameter("--from and --to must be used together")
    return Segment(_parse_point(start_text), _parse_point(end_text))


def _parse_point(text: str) -> PointPx:
    try:
        x_px, y_px = map(float, unicodedata.normalize("NFKC", text).split(","))
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not a point; expected X,Y in pixels, such as 120,840"
        ) from None
    return x_px, y_px


def _capture_image(config: StationConfig) -> ImageArray:
    """Return a frame of any size or quality. A lamp with commands is switched on for it."""
    if config.is_directory:
        raise TrapdError(f"This station has no camera. Use one of the images in {config.camera.source}.")
    sweep_config = config.sweep.model_copy(update={"retry_timeout_s": 0})
    with (
        lock_state_directory(config.station.state_dir),
        FixedCameraSource(config.camera, config.lamp, sweep_config, Event()) as source,
    ):
        if source.lamp:
            print(f"Warming up the lamp for {config.lamp.warm_up_s:g} s", flush=True)
        source.warm_up_lamp()
        with CameraWorker(config.camera) as camera:
            return camera.capture_image_of_any_size()


def _calibrate_from_length(
    config_path: Path, image_path: Path | None, length_mm: float, segment: Segment | None
) -> None:
    config = load_uncalibrated_config(config_path)
    if config.plc:
        raise TrapdError("A rig measures its scale by moving. Run `trapd calibrate` without --length-mm.")
    image = read_image(image_path) if image_path else _capture_image(config)
    segment = segment or find_target(image)
    px_per_mm = compute_scale(image, segment, length_mm)
    height_px, width_px = image.shape[:2]
    marked_path = config.station.state_dir / MARKED_IMAGE_NAME
    write_image(marked_path, draw_segment(image, segment))
    changes = {"camera": {"px_per_mm": px_per_mm, "width_px": width_px, "height_px": height_px}}
    update_config(config_path, changes)
    _print_changes(changes)
    view_size = f"{width_px / px_per_mm:.0f} × {height_px / px_per_mm:.0f} mm"
    print(f"Wrote these to {config_path}. A frame shows {view_size}.")
    print(f"Check that the arrow in {marked_path} spans {length_mm:g} mm.")


def _calibrate_rig(config_path: Path) -> None:
    config = load_uncalibrated_config(config_path)
    if config.plc is None:
        raise TrapdError(
            "A station with no PLC takes its scale from a known length. Lay a plain card on the plate, and "
            "run `trapd calibrate [IMAGE] --length-mm MM` with the card's long side."
        )
    with open_rig(config) as rig:
        calibration = calibrate_camera(
            rig,
            config.build_rig_config(),
            config.camera,
            config.plate,
            config.sweep.dwell_s,
            report_progress=partial(print, flush=True),
        )

    geometry = calibration.geometry
    changes: dict[str, dict[str, float]] = {
        "camera": {
            "px_per_mm": geometry.px_per_mm,
            "rotation_deg": geometry.rotation_deg,
            "mirrored": geometry.mirrored,
        }
    }
    if calibration.focus_mm is not None:
        changes["camera"]["focus_mm"] = calibration.focus_mm
    # With sampling, the steps leave gaps on purpose.
    if not config.sweep.sampling:
        step_x_mm, step_z_mm = compute_max_step_mm(geometry)
        changes["sweep"] = {"step_x_mm": step_x_mm, "step_z_mm": step_z_mm}
    update_config(config_path, changes)

    _print_changes(changes)
    stop_count = len(load_config(config_path).build_sweep_plan().stops)
    print(f"Wrote these to {config_path}. A sweep has {format_count(stop_count, 'stop')}.")


def _print_changes(changes: dict[str, dict[str, float]]) -> None:
    for table, values in changes.items():
        print(f"[{table}] " + ", ".join(f"{key} = {str(value).lower()}" for key, value in values.items()))
