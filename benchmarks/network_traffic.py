"""Measures a station's traffic over 30 days: the IP bytes between its real publisher and Mosquitto with TLS.

unshare --map-root-user --net python benchmarks/network_traffic.py

The network namespace excludes all other traffic. The nights are scripted.
"""

import fcntl
import logging
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date, datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple

import trustme

from configs import build_scripted_config
from processes import start_mosquitto
from scripted_station import ScriptedStation
from trapd.config.common import MQTT_TLS_PORT, MqttConfig
from trapd.config.station import StationConfig
from trapd.sim.station import LOOPBACK_HOST
from trapd.station.db.database import Database
from trapd.station.db.outbox import count_pending_messages
from trapd.station.health import HEALTH_INTERVAL_S
from trapd.station.publisher import Publisher

FIRST_NIGHT = date(2027, 7, 1)
DAY_COUNT = 30
DAY_S = 86_400
# From the first sweep of a night to its last.
WINDOW_DURATION_S = 4 * 3600
INSECT_COUNT = 150
IDLE_DURATION_S = 610
# From linux/sockios.h and linux/if.h.
SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1


class Traffic(NamedTuple):
    connection_bytes: int
    workload_bytes: int


def read_ip_bytes() -> int:
    """Return the bytes received. On loopback, that counts each packet of either direction once."""
    lines = Path("/proc/net/netstat").read_text().splitlines()
    names, values = (line.split() for line in lines if line.startswith("IpExt"))
    return int(values[names.index("InOctets")])


def enable_loopback_interface() -> None:
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


@contextmanager
def start_tls_broker(directory: Path) -> Iterator[MqttConfig]:
    ca_path = directory / "ca.pem"
    certificate_path = directory / "broker.pem"
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_path)
    authority.issue_cert(LOOPBACK_HOST).private_key_and_cert_chain_pem.write_to_path(certificate_path)
    mqtt = MqttConfig(host=LOOPBACK_HOST, port=MQTT_TLS_PORT, ca_file=str(ca_path))
    # The user namespace maps no user other than root.
    settings = ["user root", f"certfile {certificate_path}", f"keyfile {certificate_path}"]
    with start_mosquitto(mqtt, directory, settings):
        yield mqtt


def measure_traffic(
    state_dir: Path, mqtt: MqttConfig, run_workload: Callable[[ScriptedStation, StationConfig], None]
) -> Traffic:
    state_dir.mkdir()
    config = build_scripted_config(state_dir, mqtt)
    publisher = Publisher(mqtt, config.station.id, Database(state_dir), lambda: datetime.now(timezone.utc))
    publisher.subscribe_to_commands(lambda _: None)
    station = ScriptedStation(config, publisher)
    initial_bytes = read_ip_bytes()
    with ThreadPoolExecutor() as executor:
        executor.submit(publisher.run)
        try:
            time.sleep(1)
            connected_bytes = read_ip_bytes()
            run_workload(station, config)
            return Traffic(connected_bytes - initial_bytes, read_ip_bytes() - connected_bytes)
        finally:
            publisher.stop()


def wait_for_empty_outbox(database: Database) -> None:
    with database.connect() as connection:
        while count_pending_messages(connection):
            time.sleep(0.01)


def record_month(station: ScriptedStation, config: StationConfig) -> None:
    database = Database(config.station.state_dir)
    schedule = config.build_schedule()

    def record_tick(time_s: float, is_night_over: bool) -> None:
        # Real messages are minutes apart, so each must be sent and acknowledged in packets of its own.
        wait_for_empty_outbox(database)
        station.record_tick(time_s, is_night_over)
        time.sleep(0.05)

    for day_index in range(DAY_COUNT):
        night = FIRST_NIGHT + timedelta(day_index)
        for sweep_end_s in station.record_sweeps(night, INSECT_COUNT):
            record_tick(sweep_end_s, is_night_over=False)
            record_tick(sweep_end_s + HEALTH_INTERVAL_S, is_night_over=False)
        # Health messages continue from the last sweep until the next night's first.
        for interval_count in range(2, int((DAY_S - WINDOW_DURATION_S) / HEALTH_INTERVAL_S)):
            time_s = sweep_end_s + interval_count * HEALTH_INTERVAL_S
            record_tick(time_s, is_night_over=schedule.get_night(time_s) == night)


def main() -> None:
    logging.disable()
    if read_ip_bytes():
        sys.exit("This network namespace has other traffic. Run under `unshare --map-root-user --net`.")
    enable_loopback_interface()
    with tempfile.TemporaryDirectory() as directory, start_tls_broker(Path(directory)) as mqtt:
        month = measure_traffic(Path(directory, "month"), mqtt, record_month)
        idle = measure_traffic(Path(directory, "idle"), mqtt, lambda *_: time.sleep(IDLE_DURATION_S))
    keep_alive_bytes = idle.workload_bytes * DAY_COUNT * DAY_S / IDLE_DURATION_S
    print(
        f"messages {month.workload_bytes / 1e6:.1f} MB; each connection {month.connection_bytes / 1e3:.1f} kB"
    )
    print(f"keep-alive, extrapolated from {IDLE_DURATION_S} s: {keep_alive_bytes / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
