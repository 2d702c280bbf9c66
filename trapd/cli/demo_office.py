"""`trapd demo --office`: a simulated county's messages go through the office's own ingest and dashboard."""

import logging
import tempfile
from datetime import datetime
from pathlib import Path
from threading import Event

from trapd.cli.output import start_logging
from trapd.config.office import OfficeConfig
from trapd.errors import TrapdError
from trapd.office.alerts import OfficeAlertService
from trapd.office.db import OfficeDatabase, initialize_database, open_database
from trapd.office.ingest import MessageIngester
from trapd.office.monitoring import StationMonitor
from trapd.office.regional_alert import RegionalRiseMonitor
from trapd.office.review.simulated import store_simulated_sample
from trapd.office.views import DashboardContext, serve_dashboard
from trapd.sim import county
from trapd.sim.counted_plate import PlateRenderer
from trapd.sim.station import LOOPBACK_HOST, find_free_port

# Each station's latest nights have a plate and crops. They take most of the start-up time.
SAMPLED_NIGHT_COUNT = 2


def serve_county(port: int, seed: int, stop_event: Event) -> None:
    """Serve the dashboard on `port`, or on any free port for 0, until `stop_event` is set."""
    start_logging(level=logging.WARNING)
    now = county.get_simulated_time(datetime.now().astimezone().date())
    with tempfile.TemporaryDirectory(prefix="trapd-demo-") as state_dir:
        config = build_county_config(Path(state_dir), _select_port(port))
        print(f"Simulating twelve stations over two seasons, up to {now.date()}.", flush=True)
        create_county(config, now, seed)

        def print_url() -> None:
            print(f"The dashboard is at {config.web.url}", flush=True)
            print("All of its data are simulated, and nothing is kept. Press Ctrl+C to stop.", flush=True)

        context = DashboardContext(config, is_simulated=True, get_time_s=now.timestamp)
        serve_dashboard(context, stop_event, on_ready=print_url)


def build_county_config(state_dir: Path, port: int) -> OfficeConfig:
    tables = {
        "office": {"state_dir": state_dir, "timezone": county.TIMEZONE, "season": county.SEASON},
        "web": {"host": LOOPBACK_HOST, "port": port},
        "forecast": {"normals_c": county.NORMALS_C},
    }
    return OfficeConfig.model_validate(tables)


def create_county(config: OfficeConfig, now: datetime, seed: int) -> None:
    """Create the office's database, as it is at `now`."""
    initialize_database(config.office.state_dir)
    renderer = PlateRenderer(seed)
    with open_database(config.office.state_dir) as database:
        alert_service = OfficeAlertService(database, config.notify)
        ingester = MessageIngester(database, alert_service)
        monitor = StationMonitor(database, alert_service, config.office.offline_timeout_s)
        with database.transaction():
            for station in county.simulate_county(now, seed):
                for message in (*station.nights, *station.state_messages):
                    ingester.ingest_message(message, message.to_json(), False, message.time.timestamp())
                _store_samples(database, station, renderer)
            monitor.check_stations(is_broker_unreachable=False, now_s=now.timestamp())
        RegionalRiseMonitor(database, alert_service, config).check_stations(now.timestamp())


def _store_samples(
    database: OfficeDatabase, station: county.SimulatedStation, renderer: PlateRenderer
) -> None:
    for message in station.nights[-SAMPLED_NIGHT_COUNT:]:
        counts = {label: count for label, count in message.counts.items() if count}
        if 0 < sum(counts.values()) <= renderer.capacity:
            store_simulated_sample(
                database, message, *renderer.render_plate(counts), message.time.timestamp()
            )


def _select_port(port: int) -> int:
    """Return `port`, or any free port for 0. The server itself would retry an occupied port indefinitely."""
    try:
        return find_free_port(port)
    except OSError as error:
        raise TrapdError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from None
