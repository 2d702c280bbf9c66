"""A real Mosquitto on loopback, a subscriber that records messages, and a TCP proxy that injects faults."""

import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread

import trustme
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from support.waiting import wait_until
from trapd.config.common import MqttConfig
from trapd.sim.station import find_free_port

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/mosquitto"


class Mosquitto:
    def __init__(self):
        self.config = MqttConfig(host="127.0.0.1", port=find_free_port())
        self.address = self.config.address
        self.directory = Path(tempfile.mkdtemp(prefix="trapd-mosquitto-"))
        # If root starts Mosquitto, it accesses its files as another user.
        self.directory.chmod(0o777)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self, acl="", anonymous=True, extra_config=""):
        lines = [
            f"listener {self.config.port} 127.0.0.1",
            f"allow_anonymous {str(anonymous).lower()}",
            "max_queued_messages 10000000",
        ]
        if acl:
            (self.directory / "acl").write_text(acl + "\n")
            lines.append(f"acl_file {self.directory / 'acl'}")
        (self.directory / "conf").write_text("\n".join([*lines, extra_config, ""]))
        self._launch_process()

    def restart(self, **options):
        self.stop()
        self.start(**options)

    def stop(self):
        # Mosquitto misses a SIGTERM that arrives just after it starts listening.
        self._process.kill()
        self._process.wait()

    def stop_gracefully(self):
        """Stop with SIGTERM, so that the broker persists its queued messages."""
        while self._process.poll() is None:
            self._process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)

    def _launch_process(self):
        executable = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin:/usr/local/sbin")
        assert executable, "mosquitto is not installed; `make test` installs it"
        self._process = subprocess.Popen(
            [executable, "-c", self.directory / "conf"], stderr=subprocess.DEVNULL
        )
        wait_until(self._is_listening)

    def _is_listening(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.config.port)):
            return True
        return False


class ExampleBroker(Mosquitto):
    """Mosquitto with the files in examples/mosquitto. Only their paths and the address are changed."""

    def __init__(self, *usernames):
        super().__init__()
        self._write_certificates()
        self._write_password_file(usernames)
        shutil.copy(EXAMPLE_DIRECTORY / "acl", self.directory)
        text = (EXAMPLE_DIRECTORY / "mosquitto.conf").read_text()
        text = re.sub("/(etc|var/lib)/mosquitto(/certs)?", str(self.directory), text)
        text = text.replace("listener 8883", f"listener {self.config.port} 127.0.0.1")
        (self.directory / "conf").write_text(text)

    def start(self):
        self._launch_process()

    def make_login_config(self, username):
        password_path = self.directory / f"{username}.txt"
        password_path.write_text(f"secret of {username}")
        credentials = {
            "ca_file": str(self.directory / "ca.pem"),
            "username": username,
            "password_file": str(password_path),
        }
        return self.config.model_copy(update=credentials)

    def _write_certificates(self):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.directory / "ca.pem")
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(self.directory / "broker.pem")
        certificate.private_key_pem.write_to_path(self.directory / "broker.key")

    def _write_password_file(self, usernames):
        path = self.directory / "passwords"
        path.write_text("".join(f"{username}:secret of {username}\n" for username in usernames))
        subprocess.run(["mosquitto_passwd", "-U", path], check=True, capture_output=True)
        path.chmod(0o644)


class RecordingSubscriber:
    """Records every station message, in a persistent session. It shares no code with trapd's own client."""

    def __init__(self, port):
        self.messages = []
        self._subscribed = Event()
        self._client = Client(CallbackAPIVersion.VERSION2, "office", clean_session=False)
        self._client.on_connect = lambda client, *_: client.subscribe("trapd/#", qos=1)
        self._client.on_subscribe = lambda *_: self._subscribed.set()
        self._client.on_message = lambda _client, _data, message: self._record_message(message)
        self._client.reconnect_delay_set(1, 1)
        self._client.connect("127.0.0.1", port)

    def __enter__(self):
        self._client.loop_start()
        wait_until(self._subscribed.is_set)
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()
        # paho closes its wake-up sockets only when it is finalized.
        self._client = None

    def get_messages(self, kind):
        return [message for message in self.messages if message["schema"] == f"trapd/{kind}/1"]

    def _record_message(self, message):
        if not message.topic.endswith("/command"):
            self.messages.append(json.loads(message.payload))


class TcpProxy:
    """Forwards connections to a loopback port.

    Bytes in one of `dropped_directions` ("up", "down") are discarded, and the connection stays open. A
    connection that carries the bytes `disconnect_marker` is closed.
    """

    def __init__(self, target_port):
        self._target_port = target_port
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self.dropped_directions = set()
        self.disconnect_marker = None
        # For each socket: its peer, and the direction of the bytes that it receives.
        self._routes = {}
        self._blackholed_sockets = set()
        self._stop_event = Event()
        self._thread = Thread(target=self._forward_until_stopped)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join()

    def _forward_until_stopped(self):
        while not self._stop_event.is_set():
            readable_sockets, _, _ = select.select([self._server, *self._routes], [], [], 0.05)
            for source in readable_sockets:
                if source is self._server:
                    self._accept_connection()
                elif source in self._routes and not self._forward_bytes(source):
                    self._close_connection(source)
        for open_socket in (self._server, *self._routes):
            open_socket.close()

    def _accept_connection(self):
        client_socket, _ = self._server.accept()
        try:
            target_socket = socket.create_connection(("127.0.0.1", self._target_port))
        except OSError:
            client_socket.close()
            return
        self._routes[client_socket] = (target_socket, "up")
        self._routes[target_socket] = (client_socket, "down")

    def _close_connection(self, source):
        peer, _ = self._routes.pop(source)
        del self._routes[peer]
        peer.close()
        source.close()

    def _forward_bytes(self, source):
        """Forward what `source` has received, and return whether the connection stays open."""
        peer, direction = self._routes[source]
        try:
            content = source.recv(65536)
            if self.disconnect_marker and self.disconnect_marker in content:
                return False
            # TCP delivers nothing after a gap, so a socket that has lost bytes stays silent.
            if direction in self.dropped_directions:
                self._blackholed_sockets.add(source)
            if source not in self._blackholed_sockets:
                peer.sendall(content)
        except OSError:
            return False
        return bool(content)
