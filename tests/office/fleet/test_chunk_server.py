import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from support.waiting import wait_until
from trapd.config.office import DeployConfig
from trapd.mqtt.chunks import ChunkRequest, parse_chunk
from trapd.mqtt.connection import BlockingClient
from trapd.mqtt.desired_state import build_fleet_topic
from trapd.office.fleet.chunk_server import run_chunk_server
from trapd.office.fleet.request_queue import QUANTUM_BYTES, RequestQueue


@contextmanager
def serve_chunks(config):
    stop_event = Event()
    with ThreadPoolExecutor(1) as executor, BlockingClient(config.mqtt) as client:
        future = executor.submit(run_chunk_server, config, "office", lambda: False, stop_event)
        try:
            yield client
        finally:
            stop_event.set()
            future.result()


def test_queue_serves_earliest_station_until_its_quantum_ends():
    queue = RequestQueue()
    served = []
    for _ in range(5):
        for station_id in "ab":
            queue.put(station_id, b"")
        station_id, _ = queue.get(0)
        queue.record_response(station_id, QUANTUM_BYTES // 2)
        served.append(station_id)
    assert "".join(served) == "aabba"


def test_queue_keeps_only_latest_request_of_a_station():
    queue = RequestQueue()
    queue.put("a", b"old")
    queue.put("a", b"new")
    assert [queue.get(0), queue.get(0)] == [("a", b"new"), None]


def test_server_sends_only_a_stations_target_and_limits_the_rate(fleet, bundle, mosquitto):
    fleet.add_stations("canary", "waiting")
    fleet.run("deploy", bundle.directory)
    config = fleet.office.config.model_copy(
        update={"mqtt": mosquitto.config, "deploy": DeployConfig(max_kb_per_s=200)}
    )
    with serve_chunks(config) as client:
        responses = client.subscribe(build_fleet_topic("+", "chunk"))

        def request_chunk(station_id, offset, length_bytes, sha256=bundle.manifest.sha256["finder.onnx"]):
            request = ChunkRequest(sha256=sha256, offset=offset, length_bytes=length_bytes)
            client.publish(build_fleet_topic(station_id, "fetch"), request.to_json())

        def receive_chunk(offset):
            while (chunk := parse_chunk((message := responses.get(timeout=30)).payload)).offset != offset:
                assert message.topic == build_fleet_topic("canary", "chunk")
            return chunk.data

        # The server may not have subscribed yet.
        wait_until(lambda: request_chunk("canary", 1, 1) or not responses.empty())
        request_chunk("waiting", 2, 1000)
        request_chunk("stranger", 2, 1000, "0" * 64)
        client.publish(build_fleet_topic("broken", "fetch"), b"\xff")
        started_s = time.monotonic()
        content = b""
        for _ in range(3):
            request_chunk("canary", len(content), 100_000)
            content += receive_chunk(len(content))
        assert time.monotonic() - started_s > 0.9
    assert content == bundle.read_file("finder.onnx")[:300_000]
