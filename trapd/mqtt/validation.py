"""Parses untrusted station messages, so that one station cannot corrupt the data of the others."""

from datetime import date
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, Field, ValidationError

from trapd.config.common import MAX_STATION_NAME_LENGTH, validate_station_id
from trapd.errors import format_validation_error
from trapd.mqtt.messages import (
    AlertMessage,
    HealthMessage,
    Message,
    NightMessage,
    StatusMessage,
    build_schema_name,
)
from trapd.mqtt.temperature_history import HISTORY_DAY_COUNT, TemperatureHistory

MessageT = TypeVar("MessageT", bound=Message)
# The messages that an office subscribes to.
StationMessage = NightMessage | AlertMessage | HealthMessage | StatusMessage
MESSAGE_TYPES_BY_KIND: dict[str, type[StationMessage]] = {
    message_type.kind: message_type
    for message_type in (NightMessage, AlertMessage, HealthMessage, StatusMessage)
}
MAX_MESSAGE_BYTES = 64_000
MAX_LABEL_COUNT = 200
MAX_NAME_LENGTH = 100
MAX_NUMBER = 10**9
MIN_NIGHT = date(2000, 1, 1)
MAX_NIGHT = date(2199, 12, 31)
# A station without a clock reports the Unix epoch, which is in 1969 west of Greenwich.
MIN_MESSAGE_YEAR = 1969


class ValueRange(NamedTuple):
    minimum: float
    maximum: float


# By field of the health message. A DS18B20 thermometer reads 85 °C after a reset, and -127 °C if unplugged.
SENSOR_RANGES = {
    "air_temperature_c": ValueRange(-60, 70),
    "supply_voltage_v": ValueRange(0, 1000),
    "signal_dbm": ValueRange(-160, -1),
}
_HEALTH_RANGES = SENSOR_RANGES | {"latitude": ValueRange(-90, 90), "longitude": ValueRange(-180, 180)}


class InvalidMessageError(Exception):
    """A received message is malformed, or has a value outside its limits."""


class _Envelope(BaseModel):
    schema_name: str = Field(alias="schema")
    id: str = Field(max_length=MAX_NAME_LENGTH)


def parse_message(topic: str, payload: bytes) -> StationMessage:
    """Parse the payload received on `topic`, or raise InvalidMessageError."""
    _, _, kind = topic.split("/")
    message: StationMessage = parse_message_as(MESSAGE_TYPES_BY_KIND[kind], topic, payload)
    _validate_dates(message)
    if isinstance(message, NightMessage):
        _validate_night_values(message)
    elif isinstance(message, HealthMessage):
        _validate_health_values(message)
    return message


def parse_message_as(message_type: type[MessageT], topic: str, payload: bytes) -> MessageT:
    """Check the size, the envelope and the fields' types, or raise InvalidMessageError."""
    _, station_id, _ = topic.split("/")
    if len(payload) > MAX_MESSAGE_BYTES:
        raise InvalidMessageError(f"the payload exceeds {MAX_MESSAGE_BYTES} bytes")
    try:
        validate_station_id(station_id)
    except ValueError:
        raise InvalidMessageError("the topic has an invalid station id") from None
    try:
        expected_schema = build_schema_name(message_type.kind)
        if _Envelope.model_validate_json(payload).schema_name != expected_schema:
            raise InvalidMessageError(f"schema is not {expected_schema}")
        message = message_type.from_json(payload)
    except ValidationError as error:
        raise InvalidMessageError(format_validation_error(error)[:200]) from None
    # The broker's ACL authenticates the topic, but nothing in the payload.
    if message.station != station_id:
        raise InvalidMessageError(f"station does not match the topic's id, {station_id}")
    _validate_year("time", message.time)
    return message


def _validate_dates(message: StationMessage) -> None:
    if isinstance(message, StatusMessage) and message.sleeping_until:
        _validate_year("sleeping_until", message.sleeping_until)
    night = message.night if isinstance(message, NightMessage | AlertMessage) else None
    if night and not MIN_NIGHT <= night <= MAX_NIGHT:
        raise InvalidMessageError(f"night {night} is outside {MIN_NIGHT} to {MAX_NIGHT}")


def _validate_year(name: str, value: date) -> None:
    if not MIN_MESSAGE_YEAR <= value.year <= MAX_NIGHT.year:
        raise InvalidMessageError(
            f"{name} is in year {value.year}, outside {MIN_MESSAGE_YEAR} to {MAX_NIGHT.year}"
        )


def _validate_range(name: str, value: float | None, limits: ValueRange) -> None:
    if value is not None and not limits.minimum <= value <= limits.maximum:
        raise InvalidMessageError(f"{name} is {value}, outside {limits.minimum} to {limits.maximum}")


def _validate_health_values(message: HealthMessage) -> None:
    if len(message.name or "") > MAX_STATION_NAME_LENGTH:
        raise InvalidMessageError(f"name has more than {MAX_STATION_NAME_LENGTH} characters")
    for name, limits in _HEALTH_RANGES.items():
        _validate_range(name, getattr(message, name), limits)
    if message.temperature_history:
        _validate_temperature_history(message.temperature_history)


def _validate_temperature_history(history: TemperatureHistory) -> None:
    _validate_year("air_temperatures", history.first)
    if not len(history.min_c) == len(history.mean_c) == len(history.max_c) <= HISTORY_DAY_COUNT:
        raise InvalidMessageError(
            f"air_temperatures needs lists of equal length, at most {HISTORY_DAY_COUNT}"
        )
    for value in (*history.min_c, *history.mean_c, *history.max_c):
        _validate_range("air_temperatures", value, SENSOR_RANGES["air_temperature_c"])


def _validate_night_values(message: NightMessage) -> None:
    counts = message.counts | message.groups
    if len(counts) > MAX_LABEL_COUNT:
        raise InvalidMessageError(f"there are {len(counts)} labels and groups, of at most {MAX_LABEL_COUNT}")
    if not all(0 < len(name) <= MAX_NAME_LENGTH for name in counts):
        raise InvalidMessageError(f"a label or group does not have 1 to {MAX_NAME_LENGTH} characters")
    if not message.labels.keys() <= counts.keys():
        raise InvalidMessageError("labels has an entry that is in neither counts nor groups")
    for subject, info in message.labels.items():
        if info.group not in message.groups or any(len(name or "") > MAX_NAME_LENGTH for _, name in info):
            raise InvalidMessageError(
                f"labels.{subject} has an unknown group, or a name of more than {MAX_NAME_LENGTH} characters"
            )
    database_ids = message.version_vector.keys()
    if not all(len(database_id) <= MAX_NAME_LENGTH for database_id in database_ids):
        raise InvalidMessageError(f"a database id has more than {MAX_NAME_LENGTH} characters")
    numbers = [message.revision, message.reviewed, *dict(message.effort).values(), *counts.values()]
    for interval in (message.intervals | message.group_intervals).values():
        numbers.extend(interval or ())
    if not all(number is None or 0 <= number <= MAX_NUMBER for number in numbers):
        raise InvalidMessageError(f"a count, interval, revision or effort value is outside 0 to {MAX_NUMBER}")
