"""Small persistent state: boots, received command ids, and the key-value table."""

from datetime import date
from sqlite3 import Connection
from typing import Literal, NamedTuple
from uuid import uuid4

from trapd.core.alert_rules import DebounceState
from trapd.core.clock import Boot
from trapd.core.faults import Component
from trapd.station.db.checksums import verify_reads
from trapd.utils.sqlite import read_state, write_state

# A command's id is kept long after it expires, because the clock may be set back.
COMMAND_RETENTION_S = 30 * 86_400
# More revisions than any night has.
REVISION_JUMP = 1000
_SELECT_BOOTS = "SELECT id, uptime_s, system_epoch_s, source, epoch_s FROM boots"

DatabaseOrigin = Literal["new", "upgraded", "restored", "recovered"]


class DatabaseIdentity(NamedTuple):
    """Distinguishes a database from its backups' other descendants, and from a replacement station's."""

    id: str
    origin: DatabaseOrigin
    # The id that the backup had, if the database was restored or recovered from one that had any.
    parent_id: str | None


def load_database_identity(connection: Connection) -> DatabaseIdentity:
    stored = read_state(connection, "identity")
    return DatabaseIdentity(stored["id"], stored["origin"], stored["parent_id"])


def renew_database_identity(connection: Connection, origin: DatabaseOrigin, parent_id: str | None) -> None:
    write_state(connection, "identity", {"id": str(uuid4()), "origin": origin, "parent_id": parent_id})


def is_history_lost(connection: Connection) -> bool:
    """Return whether a recovery lost the earliest sweeps, so that the first night's plate is unknown."""
    return bool(read_state(connection, "history_lost", False))


def mark_history_lost(connection: Connection) -> None:
    write_state(connection, "history_lost", True)


def list_boots(connection: Connection) -> list[Boot]:
    return [Boot(*row) for row in connection.execute(f"{_SELECT_BOOTS} ORDER BY number")]


def load_boot(connection: Connection, boot_id: str) -> Boot | None:
    row = connection.execute(f"{_SELECT_BOOTS} WHERE id = ?", (boot_id,)).fetchone()
    return Boot(*row) if row else None


def get_boot_number(connection: Connection, boot_id: str) -> int:
    """Return the boot's sequence number, or the next unused one if the boot was never saved."""
    query = "SELECT coalesce((SELECT number FROM boots WHERE id = ?), (SELECT count(*) + 1 FROM boots))"
    return int(connection.execute(query, (boot_id,)).fetchone()[0])


def save_boot(connection: Connection, boot: Boot) -> None:
    query = """
        INSERT INTO boots (id, uptime_s, system_epoch_s, source, epoch_s) VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (id) DO UPDATE SET (uptime_s, system_epoch_s, source, epoch_s)
        = (excluded.uptime_s, excluded.system_epoch_s, excluded.source, excluded.epoch_s)
    """
    connection.execute(query, (boot.id, boot.uptime_s, boot.system_epoch_s, boot.source, boot.epoch_s))


def register_command(connection: Connection, command_id: str, expires_s: float, now_s: float) -> bool:
    """Store a command's id for deduplication. Return whether the id is new."""
    connection.execute("DELETE FROM commands WHERE expires_s < ?", (now_s - COMMAND_RETENTION_S,))
    query = "INSERT OR IGNORE INTO commands (id, expires_s) VALUES (?, ?)"
    return connection.execute(query, (command_id, expires_s)).rowcount > 0


def load_journal_position(connection: Connection) -> int:
    """Return the position of the last journal entry that the database contains."""
    position = int(read_state(connection, "journal_position", 0))
    # With too low a position, the next entry would overwrite one that the recovery needs.
    verify_reads(connection)
    return position


def save_journal_position(connection: Connection, position: int) -> None:
    write_state(connection, "journal_position", position)


def load_unreported_entries(connection: Connection) -> list[str]:
    """Return the file names of the quarantined entries that no alert has reported yet."""
    return list(read_state(connection, "unreported_entries", []))


def save_unreported_entries(connection: Connection, names: list[str]) -> None:
    write_state(connection, "unreported_entries", names)


def load_last_backup_day(connection: Connection) -> str:
    """Return the day of the last daily backup, or "" if a new backup is required."""
    return str(read_state(connection, "backed_up_on", ""))


def save_last_backup_day(connection: Connection, day: str) -> None:
    write_state(connection, "backed_up_on", day)


def load_first_night(connection: Connection) -> date | None:
    """Return the first night that the station could have observed."""
    return _read_date(connection, "first_night")


def save_first_night(connection: Connection, night: date) -> None:
    write_state(connection, "first_night", night.isoformat())


def load_last_ended_night(connection: Connection) -> date | None:
    return _read_date(connection, "over_through")


def is_night_over(connection: Connection, night: date) -> bool:
    return night <= (load_last_ended_night(connection) or date.min)


def save_last_ended_night(connection: Connection, night: date) -> None:
    write_state(connection, "over_through", night.isoformat())


def load_min_revision(connection: Connection) -> int:
    """Return the number that every new revision of an observed night must exceed."""
    return int(read_state(connection, "least_revision", 0))


def increase_min_revision(connection: Connection) -> None:
    """Make new revisions supersede any that the office has and this database does not."""
    write_state(connection, "least_revision", load_min_revision(connection) + REVISION_JUMP)


def load_acknowledged_alert_ids(connection: Connection) -> list[str]:
    return list(read_state(connection, "acknowledged", []))


def save_acknowledged_alert_ids(connection: Connection, alert_ids: list[str]) -> None:
    write_state(connection, "acknowledged", alert_ids)


def load_sampled_nights(connection: Connection) -> list[str]:
    """Return the recent nights whose samples the broker has accepted."""
    return list(read_state(connection, "sampled_nights", []))


def save_sampled_nights(connection: Connection, nights: list[str]) -> None:
    write_state(connection, "sampled_nights", nights)


def load_paused_until_s(connection: Connection) -> float:
    return float(read_state(connection, "paused_until_s", 0))


def save_paused_until_s(connection: Connection, until_s: float) -> None:
    write_state(connection, "paused_until_s", until_s)


def load_debounce_state(connection: Connection, component: Component) -> DebounceState:
    stored = read_state(connection, f"condition of {component.value}")
    if not stored:
        return DebounceState()
    return DebounceState(
        is_raised=stored["raised"],
        failure_count=stored["bad"],
        success_streak=stored["good_in_a_row"],
        recurrence_count=stored["relapses"],
    )


def save_debounce_state(connection: Connection, component: Component, state: DebounceState) -> None:
    stored = {
        "raised": state.is_raised,
        "bad": state.failure_count,
        "good_in_a_row": state.success_streak,
        "relapses": state.recurrence_count,
    }
    write_state(connection, f"condition of {component.value}", stored)


def _read_date(connection: Connection, key: str) -> date | None:
    stored = read_state(connection, key)
    return date.fromisoformat(stored) if stored else None
