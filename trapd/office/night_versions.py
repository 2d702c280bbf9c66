"""Decides which of two versions of a night the office keeps. These functions are pure.

A restore, a recovery or a new board gives a station a new database, so its versions of a night can diverge.
Version vectors order the versions that descend from each other. Completeness orders the rest.
"""

from enum import Enum, auto
from typing import NamedTuple

from trapd.mqtt.message_parts import NullableCounts
from trapd.mqtt.messages import NightMessage

# 0.1.0 names no database, but its revisions jump by this much at each restore or recovery.
LEGACY_REVISION_JUMP = 1000


class Lineage(Enum):
    """How a received version relates to the stored one."""

    # The stored version is the same one, or includes it.
    ANCESTOR = auto()
    DESCENDANT = auto()
    DIVERGED = auto()


class Resolution(NamedTuple):
    lineage: Lineage
    is_accepted: bool
    # Whether two observations disagree, so that a technician must be told which one is kept.
    is_conflict: bool = False


class _Completeness(NamedTuple):
    """Compared in this order."""

    is_observed: bool
    is_complete: bool
    complete_sweep_count: int
    sweep_count: int
    coverage: float


def resolve_versions(stored: NightMessage | None, received: NightMessage) -> Resolution:
    if stored is None:
        return Resolution(Lineage.DESCENDANT, is_accepted=True)
    lineage = _get_lineage(stored, received)
    if lineage is not Lineage.DIVERGED:
        return Resolution(lineage, is_accepted=lineage is Lineage.DESCENDANT)
    is_accepted = _is_preferred(stored, received)
    is_same_observation = _get_unreviewed_counts(received) == _get_unreviewed_counts(stored)
    is_review = is_accepted and is_same_observation and received.reviewed >= stored.reviewed
    # A running night that is behind may still catch up, as when a journal is replayed.
    is_settled = is_accepted or received.status != "running"
    is_disagreement = _is_observed(stored) and not have_same_counts(stored, received)
    return Resolution(lineage, is_accepted, is_conflict=is_disagreement and is_settled and not is_review)


def have_same_counts(first: NightMessage, second: NightMessage) -> bool:
    return first.counts == second.counts and first.groups == second.groups


def get_main_count(message: NightMessage) -> int | None:
    """Return the count of the night's first observed group, which is the pest that the station is for."""
    return next((count for count in message.groups.values() if count is not None), None)


def _get_lineage(stored: NightMessage, received: NightMessage) -> Lineage:
    if (
        not stored.database_id
        and not received.database_id
        and _are_different_legacy_databases(stored, received)
    ):
        return Lineage.DIVERGED
    if _includes_version(stored, received):
        return Lineage.ANCESTOR
    return Lineage.DESCENDANT if _includes_version(received, stored) else Lineage.DIVERGED


def _includes_version(message: NightMessage, other: NightMessage) -> bool:
    return message.version_vector.get(other.database_id or "", -1) >= other.revision


def _are_different_legacy_databases(stored: NightMessage, received: NightMessage) -> bool:
    """Infer a restore from a jump of the revision, and a new board from later sweeps at a lower revision."""
    if received.revision > stored.revision:
        return received.revision // LEGACY_REVISION_JUMP > stored.revision // LEGACY_REVISION_JUMP
    return received.time > stored.time and received.effort != stored.effort


def _is_preferred(stored: NightMessage, received: NightMessage) -> bool:
    """Return whether `received` replaces `stored`, from which it has diverged."""
    # A database that was replaced during the night missed the rest of it, however many sweeps it had.
    is_continuation = stored.status == "running" and received.time > stored.time
    if is_continuation and (get_main_count(received) or 0) > (get_main_count(stored) or 0):
        return True
    stored_completeness = _get_completeness(stored)
    received_completeness = _get_completeness(received)
    if received_completeness != stored_completeness:
        return received_completeness > stored_completeness
    if have_same_counts(stored, received):
        return received.status != "running" or stored.status == "running"
    return _is_better_reviewed(stored, received)


def _is_better_reviewed(stored: NightMessage, received: NightMessage) -> bool:
    """Return whether a technician's work makes `received` the better of two equally complete versions."""
    is_current = received.time >= stored.time
    is_lower = (get_main_count(received) or 0) < (get_main_count(stored) or 0)
    if received.reviewed and is_current and is_lower:
        return True
    if received.reviewed < stored.reviewed:
        return False
    if received.model != stored.model:
        return is_current
    # A database that lost the earlier nights counts their insects again, which a few reviews do not undo.
    is_inflated = _sum_counts(_get_unreviewed_counts(received)) > _sum_counts(_get_unreviewed_counts(stored))
    return received.reviewed > 0 and not is_inflated


def _get_completeness(message: NightMessage) -> _Completeness:
    effort = message.effort
    if message.status == "complete":
        # More sweeps do not make a complete night more complete.
        return _Completeness(True, True, 0, 0, 0)
    return _Completeness(_is_observed(message), False, effort.complete_sweeps, effort.sweeps, effort.coverage)


def _is_observed(message: NightMessage) -> bool:
    return get_main_count(message) is not None


def _get_unreviewed_counts(message: NightMessage) -> NullableCounts:
    return message.model_counts or message.counts


def _sum_counts(counts: NullableCounts) -> int:
    return sum(count or 0 for count in counts.values())
