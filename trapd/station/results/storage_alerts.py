"""The alerts that the writer raises about its own storage."""

from collections.abc import Sequence
from typing import NamedTuple

from trapd.core.alerts import Alert
from trapd.core.faults import Component
from trapd.i18n import format_count
from trapd.station.db.journal import QUARANTINE_DIRECTORY


class Corruption(NamedTuple):
    error: str
    # The directory to which the corrupt database was moved.
    directory_name: str


def build_disk_alert(error: str) -> Alert:
    return Alert(
        code=Component.DISK.value,
        severity="critical",
        cause=f"The station cannot write to its disk ({error}). Results are still published, from memory.",
        action="Free some space, or replace the card. Do not restart it while it is offline.",
    )


def build_database_alert(corruption: Corruption | None, quarantined_names: Sequence[str]) -> Alert:
    """Return one alert for a recovery from corruption, for quarantined entries, or for both."""
    causes = []
    actions = ["Check the power supply and the card."]
    if corruption:
        causes.append(
            f"The database was damaged ({corruption.error}). The station went on from its backup and journal."
        )
        actions.append(f"The damaged file is in {corruption.directory_name}.")
    if quarantined_names:
        entries = format_count(len(quarantined_names), "journal or inbox entry", "journal or inbox entries")
        causes.append(f"{entries} could not be applied, so a sweep or a review may be missing.")
        actions.append(f"The first is kept as {QUARANTINE_DIRECTORY}/{quarantined_names[0]}.")
    return Alert(Component.DATABASE.value, "warning", " ".join(causes), " ".join(actions))
