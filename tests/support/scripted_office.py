"""The office's side of the roll-out protocol, with hooks that inject faults."""

import json
from queue import SimpleQueue
from uuid import uuid4

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from support.waiting import wait_until
from trapd.bundles.bundle import open_bundle, serialize_manifest
from trapd.mqtt.chunks import Chunk, describe_files, parse_chunk_request
from trapd.mqtt.connection import MqttConnection
from trapd.mqtt.deployment import DeploymentMessage
from trapd.mqtt.desired_state import (
    DesiredState,
    ModelTarget,
    build_fleet_topic,
    format_public_key,
    sign_state,
)
from trapd.mqtt.validation import parse_message_as

OFFICE_KEY = Ed25519PrivateKey.from_private_bytes(bytes(range(32)))
FOREIGN_KEY = Ed25519PrivateKey.from_private_bytes(bytes(range(1, 33)))
PUBLIC_KEY = format_public_key(OFFICE_KEY)


def build_bundle_files(name, file_overrides=None, **manifest_overrides):
    """Return the files of a copy of the starter, by name."""
    starter = open_bundle()
    files = {file: starter.read_file(file) for file in starter.manifest.files} | (file_overrides or {})
    manifest = starter.manifest.model_copy(update={"name": name} | manifest_overrides)
    return files | {"manifest.json": serialize_manifest(manifest, files)}


class ScriptedOffice:
    """Serves the station "test". `filter_chunk` returns the chunk to send, or None to drop it."""

    def __init__(self, mqtt_config):
        self.reports = []
        self.requests = []
        self.filter_chunk = lambda chunk: chunk
        self._contents = {}
        self._subacks = SimpleQueue()
        self.connection = MqttConnection(
            mqtt_config, on_message=self._handle_message, on_subscribe=self._subacks.put
        )
        self.connection.subscribe("trapd/test/deployment", build_fleet_topic("test", "fetch"))

    def __enter__(self):
        self.connection.start()
        self._subacks.get(timeout=30)
        return self

    def __exit__(self, *_):
        self.connection.stop()

    def wait_for_report(self, condition=lambda _: True):
        """Return the latest report, once it meets `condition`."""
        return wait_until(lambda: next(filter(condition, self.reports[-1:]), None), timeout_s=120)

    def wait_for_outcome(self, target):
        def is_final(report):
            status = report.deployment
            return status and status.deployment_id == target.deployment_id and status.is_final

        return self.wait_for_report(is_final).deployment

    def offer_bundle(self, files):
        """Serve `files`, and return the target that names them."""
        descriptions = describe_files(files)
        self._contents |= {descriptions[name].sha256: content for name, content in files.items()}
        name = json.loads(files["manifest.json"])["name"]
        model_id = f"{name}-{descriptions['manifest.json'].sha256[:8]}"
        return ModelTarget(deployment_id=uuid4().hex, id=model_id, files=descriptions)

    def sign(self, key=OFFICE_KEY, **fields):
        """Return the signed state that follows the latest report, with `fields` replaced."""
        report = self.wait_for_report()
        defaults = {"station": "test", "nonce": report.nonce, "sequence": report.sequence + 1}
        return sign_state(DesiredState(**defaults | fields), key)

    def publish(self, payload):
        self.connection.publish(build_fleet_topic("test", "desired"), payload, retain=True)

    def set_state(self, **fields):
        """Publish the next state, and return the report that shows it accepted."""
        sequence = self.wait_for_report().sequence + 1
        self.publish(self.sign(**fields))
        return self.wait_for_report(lambda report: report.sequence == sequence)

    def _handle_message(self, message):
        if message.topic.endswith("/deployment"):
            self.reports.append(parse_message_as(DeploymentMessage, message.topic, message.payload))
            return
        request = parse_chunk_request(message.payload)
        if request.sha256 not in self._contents:
            return
        self.requests.append(request)
        data = self._contents[request.sha256][request.offset : request.offset + request.length_bytes]
        if chunk := self.filter_chunk(Chunk(request.sha256, request.offset, data)):
            self.connection.publish_at_most_once(build_fleet_topic("test", "chunk"), chunk.to_bytes())
