"""Maps the ids and display names in a table to the office's stations."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from trapd.mqtt.validation import MAX_NAME_LENGTH
from trapd.office.db.profiles import StationProfile
from trapd.utils.sorting import get_match_key


class StationResolver:
    def __init__(self, profiles: Iterable[StationProfile]) -> None:
        self._ids_by_key: dict[str, set[str]] = defaultdict(set)
        self._resolved_ids: dict[tuple[str, ...], str] = {}
        for profile in profiles:
            self._resolved_ids[(profile.station_id,)] = profile.station_id
            for name in (profile.station_id, profile.display_name):
                self._ids_by_key[get_match_key(name)].add(profile.station_id)

    def is_known(self, name: str) -> bool:
        return get_match_key(name) in self._ids_by_key

    def resolve_station(self, names: tuple[str, ...]) -> str:
        """Return the id of the station that a row calls `names`. An unknown name becomes a new id.

        Raise ValueError if the names fit several stations, or if a new one cannot be an id.
        """
        if names not in self._resolved_ids:
            self._resolved_ids[names] = self._find_station(names) or self._add_station(names)
        return self._resolved_ids[names]

    def _find_station(self, names: Sequence[str]) -> str | None:
        matches = [self._ids_by_key[get_match_key(name)] for name in names if self.is_known(name)]
        if not matches:
            return None
        station_ids = set.intersection(*matches)
        if len(station_ids) != 1:
            candidates = " or ".join(sorted(set.union(*matches)))
            raise ValueError(f"{' '.join(names)!r} could be station {candidates}; write only its id")
        return station_ids.pop()

    def _add_station(self, names: Sequence[str]) -> str:
        # Beside a name, a number is likely the office's own numbering.
        station_id = next((name for name in names if not name.isdecimal()), names[0])
        is_printable = station_id.isprintable() and any(map(str.isalnum, station_id))
        if not is_printable or "/" in station_id or len(station_id) > MAX_NAME_LENGTH:
            raise ValueError(
                f"{station_id!r} is no station name; use at most {MAX_NAME_LENGTH} characters, and no /"
            )
        self._ids_by_key[get_match_key(station_id)].add(station_id)
        return station_id
