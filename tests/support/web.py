"""The station's web UI on top of a `ReviewHarness`, and the office's dashboard."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Event

from support.waiting import wait_until
from trapd.office.views import DashboardContext, create_dashboard_app, serve_dashboard
from trapd.sim.station import find_free_port
from trapd.station.model_adaptation import ModelAdapter
from trapd.station.model_manager import create_registry
from trapd.station.recount import Recounter
from trapd.station.scheduler import SweepProgress
from trapd.station.views import StationContext, create_station_app
from trapd.web.backend import InsectKey
from trapd.web.server import serve_web_ui


def build_station_context(harness):
    registry = create_registry(harness.config)
    return StationContext(
        station_id=harness.config.station.id,
        schedule=harness.schedule,
        result_queries=harness.result_queries,
        review_queries=harness.review_queries,
        review_service=harness.review_service,
        label_service=harness.label_service,
        crop_provider=harness.crop_provider,
        writer=harness.writer,
        health_monitor=harness.health,
        model_registry=registry,
        model_adapter=ModelAdapter(registry, harness.database, fast=True),
        recounter=Recounter(
            registry, harness.database, harness.review_queries, harness.crop_provider, fast=True
        ),
        get_model=lambda: harness.model,
        get_time_s=lambda: harness.now_s,
        get_progress=lambda: SweepProgress(stops_done=5, stops_planned=12),
        is_broker_connected=lambda: True,
    )


def create_web_client(harness, password=None):
    """Return a Flask test client whose requests are same-origin."""
    return _create_same_origin_client(create_station_app(build_station_context(harness), password))


def create_dashboard_client(config, **context_fields):
    return _create_same_origin_client(create_dashboard_app(DashboardContext(config, **context_fields)))


def _create_same_origin_client(app):
    client = app.test_client()
    client.environ_base["HTTP_ORIGIN"] = "http://localhost"
    return client


def format_insect_key(harness, sweep, index):
    return str(InsectKey(harness.config.station.id, sweep.id, index))


@contextmanager
def serve_harness(harness):
    """Serve the harness's web UI as its [web] section specifies."""
    create_app = partial(create_station_app, build_station_context(harness))
    stop_event = Event()
    with ThreadPoolExecutor() as executor:
        executor.submit(serve_web_ui, create_app, harness.config.web, stop_event, harness.state_dir)
        try:
            wait_until(lambda: is_listening(harness.config.web.port))
            yield
        finally:
            stop_event.set()


@contextmanager
def serve_dashboard_in_background(config, **context_fields):
    """Serve an office's dashboard on a free port, and yield its URL."""
    web = config.web.model_copy(update={"port": find_free_port()})
    context = DashboardContext(config.model_copy(update={"web": web}), **context_fields)
    stop_event = Event()
    with ThreadPoolExecutor() as executor:
        executor.submit(serve_dashboard, context, stop_event)
        try:
            wait_until(lambda: is_listening(web.port))
            yield web.url
        finally:
            stop_event.set()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
