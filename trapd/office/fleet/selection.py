"""Selects stations by glob patterns."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from trapd.errors import TrapdError
from trapd.utils.sorting import get_natural_sort_key

MAX_LISTED_STATION_COUNT = 5


def select_stations(station_ids: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Return the ids that match any of `patterns`, in natural order. Each may be a comma-separated list.

    Raise TrapdError if a pattern matches nothing.
    """
    known_ids = sorted(station_ids, key=get_natural_sort_key)
    if not known_ids:
        raise TrapdError("No station has connected yet. Check that `trapd collect` runs.")
    selected_ids: set[str] = set()
    for text in patterns:
        for pattern in re.findall(r"[^\s,\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}]+", text) or [text]:
            matching_ids = [station_id for station_id in known_ids if fnmatchcase(station_id, pattern)]
            if not matching_ids:
                raise TrapdError(
                    f"{pattern!r} matches no station id. The office knows {format_station_ids(known_ids)}. "
                    "Quote a pattern, such as '*', so that the shell does not expand it."
                )
            selected_ids.update(matching_ids)
    return [station_id for station_id in known_ids if station_id in selected_ids]


def format_station_ids(station_ids: Sequence[str]) -> str:
    """Return the first few ids, and the number of the others."""
    listed = ", ".join(station_ids[:MAX_LISTED_STATION_COUNT])
    omitted_count = len(station_ids) - MAX_LISTED_STATION_COUNT
    return f"{listed} (+{omitted_count})" if omitted_count > 0 else listed
