"""Writes results from a process other than the daemon."""

from contextlib import suppress

from trapd.config.overrides import load_schedule
from trapd.config.station import StationConfig
from trapd.core.records import ModelMetadata, Review
from trapd.station.db.database import Database
from trapd.station.db.image_store import ImageStore
from trapd.station.db.journal import Inbox
from trapd.station.results.message_factory import MessageFactory
from trapd.station.results.service import ResultService
from trapd.station.results.sink import NullSink
from trapd.station.results.writer import DurableWriter
from trapd.utils.filesystem import LockHeldError, lock_state_directory


def submit_review(config: StationConfig, model: ModelMetadata, review: Review) -> None:
    """Add `review` to the inbox. A running daemon applies it within a second; otherwise this does."""
    state_dir = config.station.state_dir
    Inbox(state_dir).add_review(review)
    with suppress(LockHeldError), lock_state_directory(state_dir):
        writer = create_offline_writer(config, model)
        writer.open()
        writer.drain_inbox()


def create_offline_writer(config: StationConfig, model: ModelMetadata) -> DurableWriter:
    """Return a writer without a publisher. `model` is the active model. The caller holds the state lock."""
    state_dir = config.station.state_dir
    schedule = load_schedule(config)
    message_factory = MessageFactory(config.station.id, schedule)
    service = ResultService(
        message_factory,
        schedule,
        config.plate.kind,
        config.alerts,
        lambda: model,
        config.is_directory,
        config.is_plate_kind_assumed,
    )
    image_store = ImageStore(state_dir, config.storage)
    return DurableWriter(Database(state_dir), service, message_factory, image_store, NullSink())
