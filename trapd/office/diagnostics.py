"""The checks of `trapd doctor` for an office. None sends a notification, and each failure names its fix."""

import sqlite3
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import datetime

from trapd.config.common import is_loopback
from trapd.config.office import OfficeConfig
from trapd.core.clock import is_plausible_time
from trapd.core.liveness import get_station_state
from trapd.errors import TrapdError
from trapd.i18n import format_count
from trapd.mqtt.diagnostics import probe_broker
from trapd.office.backup import BACKUP_INTERVAL_S, get_backup_age_s
from trapd.office.db import DATABASE_FILE, open_database
from trapd.office.db.recovery import check_integrity, find_valid_backup
from trapd.office.fleet.keys import KEY_FILE, is_key_lost, load_public_key
from trapd.office.fleet.selection import format_station_ids
from trapd.office.fleet.status import load_summaries
from trapd.office.fleet.status_text import UNMANAGED_NOTE
from trapd.office.notifications.dispatcher import NotificationChannel
from trapd.utils.database_backups import get_backup_paths
from trapd.utils.diagnostics import CheckWarning, Diagnostic, check_state_directory, run_checks
from trapd.utils.sqlite import connect, is_disk_error
from trapd.web.diagnostics import check_web_server

PROBE_TOPIC = "trapd-office/doctor"
MAX_LISTED_STATION_COUNT = 5


def run_office_diagnostics(config: OfficeConfig) -> Iterator[Diagnostic]:
    """Yield the result of each check as it completes. The daemon may be running."""
    return run_checks(CHECKS, config, (TrapdError, sqlite3.Error, OSError))


def check_disk(config: OfficeConfig) -> str:
    return check_state_directory(config.office.state_dir, "office")


def check_database(config: OfficeConfig) -> str:
    path = config.office.state_dir / DATABASE_FILE
    if not path.exists():
        raise CheckWarning(f"{path} does not exist yet. `trapd collect` creates it.")
    try:
        with closing(connect(path)) as connection:
            check_integrity(connection)
    except sqlite3.DatabaseError as error:
        if is_disk_error(error):
            raise TrapdError(f"Cannot read {path}: {error}. Check its disk and its owner.") from None
        backup_path = find_valid_backup(path.parent)
        fix = (
            f"run `trapd restore {backup_path} --replace`"
            if backup_path
            else "restore a backup, or move it away; the stations resend their nights"
        )
        raise TrapdError(f"{path} is corrupt. Stop the office, and {fix}.") from None
    return f"{path} is intact, and has {path.stat().st_size / 10**6:,.1f} MB."


def check_backups(config: OfficeConfig) -> str:
    path = get_backup_paths(config.office.state_dir).latest
    age_s = get_backup_age_s(config.office.state_dir, time.time())
    if age_s is None:
        raise CheckWarning(
            "There is no daily backup yet. `trapd collect` writes one a minute after it starts."
        )
    summary = f"{path} is {age_s / 3600:.0f} h old."
    if age_s > 2 * BACKUP_INTERVAL_S:
        raise CheckWarning(f"{summary} Check that `trapd collect` runs, and read its log.")
    return summary


def check_broker(config: OfficeConfig) -> str:
    report = probe_broker(config.mqtt, PROBE_TOPIC, "{}")
    if report.warning:
        raise CheckWarning(f"{report.summary} {report.warning}")
    return report.summary


def check_stations(config: OfficeConfig) -> str:
    stations = []
    if (config.office.state_dir / DATABASE_FILE).exists():
        with open_database(config.office.state_dir) as database:
            stations = database.list_stations()
    if not stations:
        raise CheckWarning("No station has connected yet. Run `trapd doctor` at a station.")
    now_s = time.time()
    timeout_s = config.office.offline_timeout_s
    silent_ids = [
        record.station_id
        for record in stations
        if get_station_state(
            record.last_seen_s, bool(record.is_online), record.sleeping_until_s, now_s, timeout_s
        )
        == "silent"
    ]
    summary = f"The office knows {format_count(len(stations), 'station')}."
    if silent_ids:
        listed = ", ".join(silent_ids[:MAX_LISTED_STATION_COUNT])
        raise CheckWarning(f"{summary} Silent: {len(silent_ids)}, such as {listed}. Run `trapd watch`.")
    return f"{summary} None is silent."


def check_fleet(config: OfficeConfig) -> str:
    state_dir = config.office.state_dir
    path = state_dir / KEY_FILE
    public_key = load_public_key(state_dir)
    if public_key is None:
        if is_key_lost(state_dir):
            raise TrapdError(f"Stations pin a key, but {path} does not exist. Restore its copy.")
        return "The office has no key, and manages no station. `trapd fleet key` creates one."
    if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise TrapdError(f"Other users have access to the private key. Run `chmod 600 {path}`.")
    summaries = []
    if (state_dir / DATABASE_FILE).exists():
        with open_database(state_dir) as database, database.snapshot():
            summaries = load_summaries(database, config.office, public_key, time.time())
    summary = f"Its key is pinned by {format_count(sum(item.is_managed for item in summaries), 'station')}."
    if problem_ids := [item.station_id for item in summaries if item.has_problem]:
        raise CheckWarning(f"{summary} Run `trapd fleet status` for {format_station_ids(problem_ids)}.")
    if unmanaged_ids := [item.station_id for item in summaries if not item.is_managed]:
        raise CheckWarning(f"{summary} Not managed: {format_station_ids(unmanaged_ids)}. {UNMANAGED_NOTE}")
    return summary


def check_recipients(config: OfficeConfig) -> str:
    if not config.notify:
        raise CheckWarning("No one is notified of alerts. Add a [notify.NAME] table.")
    for name, recipient in config.notify.items():
        NotificationChannel(name, recipient)
    return f"The URLs of {format_count(len(config.notify), 'recipient')} are valid."


def check_dashboard(config: OfficeConfig) -> str:
    web = config.web
    if not web.enabled:
        return "It is disabled."
    user_count = 0
    if (config.office.state_dir / DATABASE_FILE).exists():
        with open_database(config.office.state_dir) as database:
            user_count = len(database.users.list_users())
    if not user_count and (web.tls_proxy or not is_loopback(web.host)):
        raise CheckWarning("It requires a login, and there is none. Run `trapd user add NAME`.")
    access = f"with {format_count(user_count, 'login')}" if user_count else "for this computer only"
    return check_web_server(web, config.office.state_dir, access, time.time())


def check_clock(config: OfficeConfig) -> str:
    now_s = time.time()
    reading = f"It reads {datetime.fromtimestamp(now_s, config.office.zone):%Y-%m-%d %H:%M %z}"
    if not is_plausible_time(now_s):
        raise TrapdError(f"{reading}, which is wrong. Run `timedatectl set-ntp true`.")
    return f"{reading}. If the local time differs, set [office] timezone."


# The keys are the names that `trapd doctor` prints.
CHECKS: dict[str, Callable[[OfficeConfig], str]] = {
    "disk": check_disk,
    "database": check_database,
    "backups": check_backups,
    "broker": check_broker,
    "stations": check_stations,
    "fleet": check_fleet,
    "notify": check_recipients,
    "page": check_dashboard,
    "clock": check_clock,
}
