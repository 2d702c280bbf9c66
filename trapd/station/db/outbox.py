"""The transactional outbox: messages that the broker has not yet acknowledged."""

import json
from collections.abc import Collection
from sqlite3 import Connection
from typing import NamedTuple

from trapd.mqtt.messages import AlertMessage, Message
from trapd.station.db.checksums import verify_partition


class OutboxMessage(NamedTuple):
    id: str
    topic: str
    payload: str
    is_urgent: bool


def to_outbox_message(message: Message) -> OutboxMessage:
    return OutboxMessage(message.id, message.topic, message.to_json(), isinstance(message, AlertMessage))


def enqueue_message(connection: Connection, message: Message) -> None:
    """Insert `message` in the caller's transaction, so that a result and its message commit together."""
    query = "INSERT OR IGNORE INTO outbox (id, topic, payload, urgent) VALUES (?, ?, ?, ?)"
    connection.execute(query, to_outbox_message(message))


def fetch_pending_messages(
    connection: Connection, limit: int, excluded_ids: Collection[str], excluded_topics: Collection[str]
) -> list[OutboxMessage]:
    """Return up to `limit` messages: urgent ones first, and otherwise in insertion order."""
    query = """
        SELECT number, id, topic, payload, urgent FROM outbox
        WHERE id NOT IN (SELECT value FROM json_each(?)) AND topic NOT IN (SELECT value FROM json_each(?))
        ORDER BY urgent DESC, number LIMIT ?
    """
    parameters = (json.dumps(list(excluded_ids)), json.dumps(list(excluded_topics)), limit)
    messages = []
    for number, message_id, topic, payload, is_urgent in connection.execute(query, parameters).fetchall():
        verify_partition(connection, "outbox", number)
        messages.append(OutboxMessage(message_id, topic, payload, bool(is_urgent)))
    return messages


def delete_messages(connection: Connection, ids: Collection[str]) -> None:
    """Delete the messages with these ids, and commit."""
    with connection:
        connection.executemany("DELETE FROM outbox WHERE id = ?", [(message_id,) for message_id in ids])


def count_pending_messages(connection: Connection) -> int:
    return int(connection.execute("SELECT count(*) FROM outbox").fetchone()[0])
