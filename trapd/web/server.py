"""Runs the HTTP server. It logs its errors and retries, so that they never stop the daemon."""

import logging
import socket
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from threading import Event, Thread
from typing import Any

from flask import Flask
from werkzeug.exceptions import BadRequest
from werkzeug.utils import redirect
from werkzeug.wsgi import get_current_url, get_host

from trapd.config.common import WebConfig, WebServerConfig, read_web_password
from trapd.errors import TrapdError
from trapd.web.app import MAX_REQUEST_BYTES
from trapd.web.tls import load_tls_credentials
from trapd.web.wsgi_server import WsgiApp, WsgiServer

log = logging.getLogger(__name__)
RETRY_INTERVAL_S = 30.0


def serve_web_ui(
    create_app: Callable[[str | None], Flask], config: WebConfig, stop_event: Event, state_dir: Path
) -> None:
    """Serve `create_app(password)`. The password is read again whenever a failed start is retried."""
    serve_app(lambda: create_app(read_web_password(config)), config, stop_event, state_dir)


def serve_app(
    create_app: Callable[[], Flask],
    config: WebServerConfig,
    stop_event: Event,
    state_dir: Path,
    on_ready: Callable[[], None] | None = None,
) -> None:
    """Serve `create_app()` until `stop_event` is set. `state_dir` keeps a generated certificate.

    A failed start is retried indefinitely, because `config.host` may be on a network that is not up yet.
    `on_ready` is called whenever the server starts to listen.
    """
    last_error = ""
    while not stop_event.is_set():
        try:
            _run_server(create_app(), config, stop_event, state_dir, on_ready)
        except (TrapdError, OSError) as error:
            description = str(error)
            if not isinstance(error, TrapdError):
                description = f"{error.strerror}. Check [web] host and port."
            if description != last_error:
                log.warning("Cannot serve the web UI: %s", description)
            last_error = description
        except Exception:
            log.exception("The web UI failed, and restarts in %g s", RETRY_INTERVAL_S)
        stop_event.wait(RETRY_INTERVAL_S)


def _run_server(
    app: WsgiApp,
    config: WebServerConfig,
    stop_event: Event,
    state_dir: Path,
    on_ready: Callable[[], None] | None,
) -> None:
    tls_context = None
    if config.uses_tls:
        credentials = load_tls_credentials(config, state_dir)
        log.info("The web UI's certificate has the SHA-256 fingerprint %s", credentials.fingerprint)
        tls_context = credentials.context
        app = partial(_redirect_plain_http, app)
    elif config.tls_proxy:
        app = partial(_assume_https, app)
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    with socket.create_server((config.host, config.port), family=family) as listener:
        server = WsgiServer(app, listener, tls_context, MAX_REQUEST_BYTES)
        server.prepare()
        try:
            Thread(target=server.serve, name="web-accept", daemon=True).start()
            log.info("Serving the web UI at %s", config.url)
            if on_ready:
                on_ready()
            stop_event.wait()
        finally:
            server.stop()


def _redirect_plain_http(app: WsgiApp, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
    """WSGI middleware that redirects plain HTTP to HTTPS on the same port. `app` never receives it."""
    if environ["wsgi.url_scheme"] == "https":
        return app(environ, start_response)
    try:
        if "HTTP_HOST" not in environ or not get_host(environ):
            raise ValueError("missing or invalid Host header")
        # A form's action may accept no GET, so other methods go to the home page.
        is_get = environ["REQUEST_METHOD"] in ("GET", "HEAD")
        url = get_current_url(environ | {"wsgi.url_scheme": "https"}, root_only=not is_get)
    except (ValueError, BadRequest):
        return BadRequest("This port serves HTTPS. Begin the address with https://.")(environ, start_response)
    # Browsers do not cache a 303, so the port can serve plain HTTP again later.
    return redirect(url, 303)(environ, start_response)


def _assume_https(app: WsgiApp, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
    """WSGI middleware for a server behind a TLS proxy. It trusts no forwarded header."""
    return app(environ | {"wsgi.url_scheme": "https"}, start_response)
