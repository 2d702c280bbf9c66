"""Cheroot's WSGI server, with the TLS handshake on a worker thread.

Cheroot's own TLS adapter runs the handshake on the thread that accepts connections, where one silent client
blocks all others, and it cannot answer plain HTTP. Browsers open silent connections in advance.
"""

import logging
import socket
import ssl
from collections.abc import Callable, Iterable
from typing import Any

from cheroot import wsgi
from cheroot.makefile import StreamReader, StreamWriter
from cheroot.server import HTTPConnection

log = logging.getLogger(__name__)
WsgiApp = Callable[[dict[str, Any], Any], Iterable[bytes]]
THREAD_COUNT = 8
# Applies to idle connections, and separately to those that wait for a worker.
MAX_CONNECTIONS = 100
SOCKET_TIMEOUT_S = 20
SHUTDOWN_TIMEOUT_S = 1
MAX_HEADER_BYTES = 65_536
TLS_HANDSHAKE_RECORD_TYPE = b"\x16"


class _Connection(HTTPConnection):
    server: "WsgiServer"
    socket: socket.socket
    is_protocol_known = False

    def communicate(self) -> bool:
        """Serve one handshake or request, and return whether to keep the connection open."""
        try:
            if not self.is_protocol_known:
                self.is_protocol_known = True
                tls_context = self.server.tls_context
                if tls_context and self.socket.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE_RECORD_TYPE:
                    self._start_tls(tls_context)
                    return True
            return bool(super().communicate())  # type: ignore[no-untyped-call]
        except OSError as error:
            log.debug("The connection from %s failed: %s", self.remote_addr, error)
            return False

    def close(self) -> None:
        # Otherwise the writer's finalizer flushes the rest of an aborted response to the closed socket.
        self.wfile.raw.close()
        super().close()

    def _start_tls(self, context: ssl.SSLContext) -> None:
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.rfile = StreamReader(self.socket, "rb", self.rbufsize)
        self.wfile = StreamWriter(self.socket, "wb", self.wbufsize)
        self.ssl_env = {"wsgi.url_scheme": "https"}
        self.socket.do_handshake()


class WsgiServer(wsgi.Server):
    """Serves `app` on `listener`. With a `tls_context`, `wsgi.url_scheme` tells TLS from plain HTTP."""

    ConnectionClass = _Connection
    keep_alive_conn_limit = MAX_CONNECTIONS
    max_request_header_size = MAX_HEADER_BYTES

    def __init__(
        self, app: WsgiApp, listener: socket.socket, tls_context: ssl.SSLContext | None, max_body_bytes: int
    ) -> None:
        super().__init__(
            listener.getsockname()[:2],
            app,
            numthreads=THREAD_COUNT,
            server_name="trapd",
            request_queue_size=MAX_CONNECTIONS,
            timeout=SOCKET_TIMEOUT_S,
            shutdown_timeout=SHUTDOWN_TIMEOUT_S,
            accepted_queue_size=MAX_CONNECTIONS,
        )
        self.tls_context = tls_context
        self.max_request_body_size = max_body_bytes
        self._listener = listener

    def bind(self, family: int, type: int, proto: int = 0) -> socket.socket:
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = self._listener
        return self._listener

    def process_conn(self, conn: HTTPConnection) -> None:
        """Pass `conn` to a worker. A new connection first waits in the selector until it is readable."""
        if conn.last_used is not None:
            super().process_conn(conn)
        elif self.can_add_keepalive_connection:
            self.put_conn(conn)
        else:
            conn.close()

    def error_log(self, msg: str = "", level: int = logging.INFO, traceback: bool = False) -> None:
        # Below ERROR, Cheroot reports clients that disconnect, which is routine on Wi-Fi.
        log.log(level if level >= logging.ERROR else logging.DEBUG, "%s", msg, exc_info=traceback)
