"""The `[schedule]` of a new config: dusk to dawn. A config without `windows` keeps the field's default."""

from typing import Any

from trapd.errors import TrapdError

# The lamp is on before dark, and until after dawn.
SUN_WINDOW = "sunset to sunrise"
# Without coordinates. It ends before the office's default report time.
CLOCK_WINDOW = "18:00 to 06:30"
COORDINATES_HINT = (
    f"It runs from {CLOCK_WINDOW}. To follow the sun and appear on the office's map, set [schedule] latitude "
    f'and longitude, and windows = ["{SUN_WINDOW}"].'
)


def build_new_schedule(timezone: str, latitude: float | None, longitude: float | None) -> dict[str, Any]:
    """Return the keys and values of the table."""
    if latitude is None and longitude is None:
        return {"timezone": timezone, "windows": [CLOCK_WINDOW]}
    if not (latitude and longitude):
        raise TrapdError(
            "Give both --latitude and --longitude, or neither. 0 means unset; use 0.001 instead."
        )
    return {"timezone": timezone, "windows": [SUN_WINDOW], "latitude": latitude, "longitude": longitude}
