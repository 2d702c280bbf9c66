"""Stores the stations' reports, and signs the desired states that they lack."""

import logging

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from trapd.mqtt.deployment import DeploymentMessage
from trapd.mqtt.desired_state import (
    DesiredState,
    ModelTarget,
    Receipt,
    format_public_key,
    sign_receipt,
    sign_state,
    verify_receipt,
)
from trapd.office.db import OfficeDatabase
from trapd.office.db.fleet import DesiredContent, FleetStation

log = logging.getLogger(__name__)


def store_report(
    database: OfficeDatabase, report: DeploymentMessage, now_s: float, public_key: str | None
) -> None:
    """`public_key` is the office's, or None if it has no usable key."""
    database.register_station(report.station, now_s)
    station = database.fleet.get_station(report.station)
    has_progressed = station.report is None or _get_position(station.report) != _get_position(report)
    progress_s = now_s if has_progressed else station.progress_s
    station = station.model_copy(update={"report": report, "progress_s": progress_s})
    database.fleet.save_stations([station])
    if public_key:
        _adopt_newer_state(database, station, public_key)


def sign_desired_state(
    database: OfficeDatabase, station_id: str, key: Ed25519PrivateKey, now_s: float
) -> bytes | None:
    """Return the payload for the station, or None if it has accepted that state or cannot accept any.

    The caller must commit before it publishes, so that no sequence number is used for two states.
    """
    public_key = format_public_key(key)
    # The key may have been restored after the report was stored.
    station = _adopt_newer_state(database, database.fleet.get_station(station_id), public_key)
    report = station.report
    if report is None or report.public_key != public_key or station.is_acknowledged:
        return None
    if station.desired != station.signed:
        # The time exceeds the numbers that a restored database has lost, even before the station reports.
        sequence = max(station.sequence + 1, int(now_s))
        station = station.model_copy(update={"signed": station.desired, "sequence": sequence})
        database.fleet.save_stations([station])
    model = None
    if target := station.desired.target:
        model = ModelTarget(
            deployment_id=target.deployment_id,
            id=target.model_id,
            files=database.fleet.load_files(target.deployment_id),
            is_rollback=target.is_rollback,
        )
    receipt = Receipt(station=station_id, sequence=station.sequence, settings=station.desired.settings)
    state = DesiredState(
        station=station_id,
        nonce=report.nonce,
        sequence=station.sequence,
        settings=station.desired.settings,
        model=model,
        receipt=sign_receipt(receipt, key),
    )
    return sign_state(state, key)


def _get_position(report: DeploymentMessage) -> tuple[str, str, int] | None:
    status = report.deployment
    return (status.deployment_id, status.state, status.received_bytes) if status else None


def _adopt_newer_state(database: OfficeDatabase, station: FleetStation, public_key: str) -> FleetStation:
    """Store the state that the station reports, if the office signed it after this database's backup."""
    report = station.report
    if report is None or report.sequence <= station.sequence:
        return station
    receipt = verify_receipt(report.receipt, public_key)
    if receipt is None or (receipt.station, receipt.sequence) != (station.station_id, report.sequence):
        return station
    log.info("%s has a newer desired state than this database, and keeps it", station.station_id)
    _cancel_obsolete_deployment(database, station)
    station = _merge_receipt(station, receipt)
    database.fleet.save_stations([station])
    return station


def _merge_receipt(station: FleetStation, receipt: Receipt) -> FleetStation:
    """Apply the changes that are not signed yet to the station's state: a three-way merge.

    Otherwise, a restored office's next state would revert the station to the backup's model and settings.
    """
    base = station.signed
    desired = station.desired
    removed_keys = base.settings.keys() - desired.settings.keys()
    settings = {key: value for key, value in receipt.settings.items() if key not in removed_keys}
    settings |= {key: value for key, value in desired.settings.items() if base.settings.get(key) != value}
    is_target_obsolete = desired.target is not None and desired.target == base.target
    changes = {
        "desired": DesiredContent(settings=settings, target=None if is_target_obsolete else desired.target),
        "signed": DesiredContent(settings=receipt.settings),
        "sequence": receipt.sequence,
    }
    return station.model_copy(update=changes)


def _cancel_obsolete_deployment(database: OfficeDatabase, station: FleetStation) -> None:
    """Cancel a deployment whose canary `station` was, since it may have been rolled back after the backup."""
    if station.is_canary:
        for deployment in database.fleet.list_deployments():
            if deployment.stage == "canary" and deployment.target == station.signed.target:
                database.fleet.update_deployment(deployment.model_copy(update={"stage": "canceled"}))
