"""An in-process MQTT broker on loopback, so that the demo needs nothing installed."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

from amqtt.broker import Broker

from trapd.config.common import MqttConfig
from trapd.sim.station import LOOPBACK_HOST, find_free_port


@contextmanager
def run_embedded_broker() -> Iterator[MqttConfig]:
    """Run a broker for the duration of the block, and yield the config that connects to it."""
    # amqtt does not support MQTT 5.
    config = MqttConfig(host=LOOPBACK_HOST, port=find_free_port(), protocol="3.1.1")
    loop = asyncio.new_event_loop()
    broker = loop.run_until_complete(_start_broker(config))
    thread = Thread(target=loop.run_forever, name="sim-broker", daemon=True)
    thread.start()
    try:
        yield config
    finally:
        asyncio.run_coroutine_threadsafe(_stop_broker(broker), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def _start_broker(config: MqttConfig) -> Broker:
    broker = Broker(
        {
            "listeners": {"default": {"type": "tcp", "bind": f"{config.host}:{config.port}"}},
            "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
        }
    )
    await broker.start()
    return broker


async def _stop_broker(broker: Broker) -> None:
    await asyncio.wait([asyncio.create_task(broker.shutdown())], timeout=2)
    remaining_tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in remaining_tasks:
        task.cancel()
    if remaining_tasks:
        await asyncio.wait(remaining_tasks, timeout=1)
