"""Events stored as files: the journal, the inbox, and the quarantine for invalid entries of either."""

import os
import zlib
from pathlib import Path
from time import monotonic_ns

from trapd.core.records import Review, StationEvent
from trapd.station.db.serialization import InvalidEntryError, decode_entry, encode_entry
from trapd.utils.filesystem import write_atomically

JOURNAL_DIRECTORY = "journal"
INBOX_DIRECTORY = "inbox"
QUARANTINE_DIRECTORY = "quarantine"


class Journal:
    """A write-ahead log, one file per event. Replaying it brings either backup up to date."""

    def __init__(self, state_dir: Path) -> None:
        self._directory = state_dir / JOURNAL_DIRECTORY

    def get_path(self, position: int) -> Path:
        return self._directory / f"{position:09d}.json"

    def write_event(self, position: int, event: StationEvent) -> None:
        write_atomically(self.get_path(position), encode_entry(event))

    def read_event(self, position: int) -> StationEvent:
        return decode_entry(self.get_path(position).read_bytes())

    def list_positions(self) -> list[int]:
        return sorted(int(path.stem) for path in self._directory.glob("*.json") if path.stem.isdecimal())

    def delete_through(self, last_position: int) -> None:
        for position in self.list_positions():
            if position <= last_position:
                self.get_path(position).unlink()


class Inbox:
    """Reviews that other processes submit to the daemon, which is the database's only writer."""

    def __init__(self, state_dir: Path) -> None:
        self._directory = state_dir / INBOX_DIRECTORY

    def add_review(self, review: Review) -> None:
        write_atomically(self._directory / f"{monotonic_ns():020d}.json", encode_entry(review))

    def list_paths(self) -> list[Path]:
        """Return the entries in order of submission, or none if the directory is read-only.

        An entry that cannot be deleted would be applied again at every poll.
        """
        if not os.access(self._directory, os.W_OK):
            return []
        return sorted(self._directory.glob("*.json"))

    def read_review(self, path: Path) -> Review:
        event = decode_entry(path.read_bytes())
        if not isinstance(event, Review):
            raise InvalidEntryError(f"the event is a {type(event).__name__}; expected a review")
        return event


def quarantine_entry(state_dir: Path, entry_path: Path) -> Path:
    """Copy an entry to the quarantine directory, which is never pruned. Return the path of the copy."""
    content = entry_path.read_bytes()
    # Entry names repeat after a restore or a reboot, so the checksum keeps different entries apart.
    name = f"{entry_path.parent.name}-{entry_path.stem}-{zlib.crc32(content):08x}.json"
    path = state_dir / QUARANTINE_DIRECTORY / name
    write_atomically(path, content)
    return path
