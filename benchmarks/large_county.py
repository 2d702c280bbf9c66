"""Builds an office database of 1,000 stations and five seasons, the latest of which ends last night."""

import time
from collections.abc import Iterator
from contextlib import closing
from datetime import date, datetime, timedelta
from uuid import uuid4

from trapd.config.office import OfficeConfig
from trapd.core.alerts import Alert
from trapd.core.periods import subtract_years
from trapd.core.schedule import DAY
from trapd.mqtt.messages import AlertMessage, HealthMessage, NightMessage
from trapd.mqtt.validation import StationMessage
from trapd.office.alerts import OfficeAlertService
from trapd.office.db import DATABASE_FILE, initialize_database, open_database
from trapd.office.ingest import MessageIngester
from trapd.office.review.simulated import store_simulated_sample
from trapd.sim import county
from trapd.sim.counted_plate import PlateRenderer
from trapd.utils.sqlite import connect

STATION_COUNT = 1000
# These go through the office's ingest. The other stations are copies of their rows.
TEMPLATE_COUNT = 10
SEASON_COUNT = 5
NIGHTS_PER_SEASON = 180
SURGE_COUNT = 100


def format_station_id(index: int) -> str:
    return f"trap-{index:04d}"


def get_season_start(last_night: date) -> date:
    return last_night - (NIGHTS_PER_SEASON - 1) * DAY


def create_large_county(config: OfficeConfig, last_night: date) -> None:
    state_dir = config.office.state_dir
    state_dir.mkdir(parents=True)
    initialize_database(state_dir)
    with open_database(state_dir) as database, database.transaction():
        ingester = MessageIngester(database, OfficeAlertService(database, {}))
        for message in _generate_messages(last_night):
            ingester.ingest_message(message, message.to_json(), is_retained=False, now_s=time.time())
    _copy_templates(config)
    with open_database(state_dir) as database, database.transaction():
        latest = database.get_night_message(format_station_id(0), last_night)
        assert latest is not None
        counts = {label: count for label, count in latest.counts.items() if count}
        store_simulated_sample(database, latest, *PlateRenderer(0).render_plate(counts), time.time())


def _generate_messages(last_night: date) -> Iterator[StationMessage]:
    """Yield the demo county's messages, moved to the dates that end on `last_night` of each year."""
    simulated_time = county.get_simulated_time(last_night)
    shift = last_night + DAY - simulated_time.date()
    for years_back in reversed(range(SEASON_COUNT)):
        first_night = get_season_start(subtract_years(last_night, years_back))
        stations = county.simulate_county(simulated_time, seed=years_back)[:TEMPLATE_COUNT]
        for index, station in enumerate(stations):
            station_id = format_station_id(index)
            for offset, template in enumerate(station.nights[-NIGHTS_PER_SEASON:]):
                night = template.model_copy(
                    update={"station": station_id, "night": first_night + offset * DAY}
                )
                yield night
                yield from _generate_alerts(night)
            if years_back == 0:
                yield _move_health(station, station_id, shift)


def _generate_alerts(message: NightMessage) -> Iterator[AlertMessage]:
    for label, count in message.counts.items():
        if count and count >= SURGE_COUNT:
            alert = Alert("surge", "warning", "The cause.", "The action.", subject=label, count=count)
            now = datetime.now().astimezone()
            yield AlertMessage.from_alert(
                alert, str(uuid4()), message.night, station=message.station, time=now
            )


def _move_health(station: county.SimulatedStation, station_id: str, shift: timedelta) -> HealthMessage:
    (health,) = (message for message in station.state_messages if isinstance(message, HealthMessage))
    history = health.temperature_history
    if history:
        history = history.model_copy(update={"first": history.first + shift})
    changes = {"station": station_id, "time": health.time + shift, "temperature_history": history}
    return health.model_copy(update=changes)


def _copy_templates(config: OfficeConfig) -> None:
    """Copy the templates' rows in each table that has a station column, and scatter the copies on the map."""
    with closing(connect(config.office.state_dir / DATABASE_FILE)) as connection, connection:
        query = """
            SELECT tables.name, group_concat(columns.name) FROM sqlite_master AS tables,
            pragma_table_info(tables.name) AS columns WHERE tables.type = 'table' GROUP BY tables.name
        """
        for table, column_list in connection.execute(query).fetchall():
            columns = column_list.split(",")
            if "station" not in columns:
                continue
            values = ", ".join(
                f"CASE typeof({name}) WHEN 'text' THEN replace({name}, ?1, ?2) ELSE {name} END"
                for name in columns
            )
            connection.executemany(
                f"INSERT INTO {table} ({column_list}) SELECT {values} FROM {table} WHERE station = ?1",
                (
                    (format_station_id(index % TEMPLATE_COUNT), format_station_id(index))
                    for index in range(TEMPLATE_COUNT, STATION_COUNT)
                ),
            )
        connection.execute(
            "UPDATE stations SET latitude = latitude + rowid % 37 / 20.0, "
            "longitude = longitude + rowid % 41 / 20.0"
        )
