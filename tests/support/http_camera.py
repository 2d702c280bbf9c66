"""Loopback HTTP servers that imitate network cameras."""

import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


@contextmanager
def serve_http(handle_get, tls_context=None):
    """Yield the HOST:PORT of a server that passes each request's handler to `handle_get`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                handle_get(self)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def send_response(handler, status, body=b"", *headers):
    handler.send_response(status)
    for header in headers:
        handler.send_header(*header)
    handler.end_headers()
    handler.wfile.write(body)


def send_mjpeg(handler, jpegs, period_s=0.1):
    send_response(handler, 200, b"", ("Content-Type", "multipart/x-mixed-replace; boundary=frame"))
    for jpeg in jpegs:
        handler.wfile.write(b"--frame\r\nContent-Type: image/jpeg\r\n\r\n" + jpeg + b"\r\n")
        time.sleep(period_s - time.monotonic() % period_s)
