"""The messages that a station publishes, and their topics."""

from datetime import date, datetime, timedelta
from typing import Annotated, Any, ClassVar, Literal
from uuid import uuid4

from pydantic import AwareDatetime, ConfigDict, Field, computed_field

from trapd.core.alert_rules import restate_pest_cause
from trapd.core.alerts import Alert, Severity
from trapd.core.clock import ClockSource
from trapd.core.estimation import CalibrationSource
from trapd.core.labels import SubjectInfo
from trapd.core.tracking import CountMethod
from trapd.mqtt.message_parts import (
    GROUP_COUNTS_DESCRIPTION,
    EffortInfo,
    FaultInfo,
    Inventory,
    LabelInfo,
    LatestNight,
    NullableCounts,
)
from trapd.mqtt.payload import Payload, finalize_json_schema
from trapd.mqtt.temperature_history import TemperatureHistory

SCHEMA_VERSION = 1
# Distinguishes this process from any other, even one that runs from a clone of its disk.
INSTANCE_ID = uuid4().hex[:12]
# A pest alert never clears with time, so `health` lists it only for this long after its night.
PEST_ALERT_RETENTION = timedelta(days=2)

Outcome = Literal[
    "done", "failed", "forbidden", "retained", "expired", "repeated", "oversized", "malformed", "busy"
]
OfflineReason = Literal["stopped", "sleeping", "connection_lost"]
Intervals = dict[str, tuple[int, int | None] | None]

_LABEL_COUNTS_DESCRIPTION = "The counts by label. Null if nothing was observed."
_CLOCK_DESCRIPTION = 'The source of the station\'s time. With "none", times are estimates.'


def build_topic(station_id: str, kind: str) -> str:
    return f"trapd/{station_id}/{kind}"


def build_schema_name(kind: str) -> str:
    return f"trapd/{kind}/{SCHEMA_VERSION}"


def _publish_default(value: str | int | None) -> dict[str, Any]:
    """Return the `default` annotation that the published schema has for a field that is always sent."""
    return {"default": value}


def _is_empty(value: object) -> bool:
    """The `exclude_if` of optional fields: those that 0.1.0 does not send."""
    return value in (None, {}, ())


class Message(Payload):
    """The envelope of every message."""

    model_config = ConfigDict(json_schema_serialization_defaults_required=True)
    # The last level of the topic.
    kind: ClassVar[str]

    id: str = Field(
        default_factory=lambda: str(uuid4()),
        description="A UUID. Delivery is at least once, so drop a message whose id you have seen.",
    )
    station: str = Field(description="The station's id.")
    time: AwareDatetime = Field(description="When the message was created, by the station's clock.")

    # pydantic reserves the name `schema`.
    @computed_field(alias="schema")  # type: ignore[prop-decorator]
    @property
    def schema_name(self) -> str:
        return build_schema_name(self.kind)

    @property
    def topic(self) -> str:
        return build_topic(self.station, self.kind)

    @classmethod
    def build_json_schema(cls) -> dict[str, Any]:
        schema = cls.model_json_schema(mode="serialization")
        schema["properties"]["schema"] = {
            "const": build_schema_name(cls.kind),
            "description": "The kind of message, and the version of its format.",
        }
        return finalize_json_schema(schema)


class StatusMessage(Message):
    """Whether the station is connected. It is retained, and is also the station's last will."""

    kind = "status"
    state: Literal["online", "offline"] = Field(description="The state of the station's connection.")
    instance_id: Annotated[str | None, Field(alias="run")] = Field(
        default=None,
        description="New at each start of the daemon. Alternating values mean two stations with one id.",
    )
    reason: OfflineReason | None = Field(
        default=None,
        exclude_if=_is_empty,
        description='With "offline": why. "connection_lost" is the last will, so its `time` is when the '
        "connection was opened. 0.1.0 sends none.",
    )
    sleeping_until: AwareDatetime | None = Field(
        default=None, exclude_if=_is_empty, description='With "sleeping": when the station is due to wake.'
    )


class SweepMessage(Message):
    """The insects on the plate in one sweep. Do not sum sweeps: they see the same insects."""

    kind = "sweep"
    night: date | None = Field(description="The sweep's night. Null while the station has no reliable time.")
    counts: NullableCounts = Field(description=_LABEL_COUNTS_DESCRIPTION)
    groups: NullableCounts = Field(description=GROUP_COUNTS_DESCRIPTION)
    complete: bool = Field(
        description="Whether every stop was observed, in frames that the model can count reliably."
    )
    is_occluded: Annotated[bool, Field(alias="piled_up")] = Field(
        description="Whether insects lie in piles, which hide some of them."
    )
    is_lower_bound: Annotated[bool, Field(alias="at_least")] = Field(
        description="Whether the counts are lower bounds: the sweep is incomplete, or insects lie in piles."
    )
    cause: FaultInfo | None = Field(description="Why the sweep is incomplete. Null if it is complete.")
    started: AwareDatetime = Field(description="When the sweep started.")
    clock: ClockSource = Field(description=_CLOCK_DESCRIPTION)
    duration_s: float = Field(description="How long the sweep took.")
    stops_planned: int = Field(description="The number of stops in the sweep plan.")
    stops_observed: int = Field(description="The number of stops with a valid frame.")
    coverage: Annotated[float, Field(alias="imaged_share")] = Field(
        description="The fraction of the plate that the frames cover."
    )
    model: str = Field(description="The model's id.")
    runtime: str = Field(description="The inference runtime, such as `onnxruntime-fp32`.")


class NightMessage(Message):
    """A night's counts. Keep the highest revision of each night, as long as `database` stays the same."""

    kind = "night"
    night: date = Field(description="The local date of the night's dusk.")
    revision: int = Field(description="Increases each time the night's result changes.")
    status: Literal["running", "complete", "partial", "missed"] = Field(
        description='"running" until the night ends. Then "missed" if nothing was observed, "partial" if '
        '`lacks` has an entry, and otherwise "complete".'
    )
    method: CountMethod = Field(
        description='"live" counts the most new insects present at once; "retaining" counts all arrivals, '
        "also on an emptied plate. It differs from the configured kind if `lacks` has `wrong_plate_kind`."
    )
    counts: NullableCounts = Field(description=_LABEL_COUNTS_DESCRIPTION)
    groups: NullableCounts = Field(description=GROUP_COUNTS_DESCRIPTION)
    is_lower_bound: Annotated[bool, Field(alias="at_least")] = Field(
        description="Whether the counts are lower bounds: true unless the night is complete."
    )
    intervals: Annotated[Intervals, Field(alias="ranges")] = Field(
        description="By label: the 90% interval of the true count. With `at_least`, the upper bound is null."
    )
    group_intervals: Annotated[Intervals, Field(alias="group_ranges")] = Field(
        description="The same intervals, by group."
    )
    calibration_source: Annotated[CalibrationSource, Field(alias="ranges_from")] = Field(
        description="Where the error rates behind the intervals come from: the bundle's own evaluation, this "
        "site's audits, or this night's audit.",
        json_schema_extra=_publish_default("bundle"),
    )
    site_audited: bool = Field(
        description="Whether technicians at this site have audited at least 30 insects.",
        json_schema_extra=_publish_default(False),
    )
    reviewed: int = Field(
        description="How many of the night's insects a technician has labeled or rejected.",
        json_schema_extra=_publish_default(0),
    )
    model_counts: NullableCounts | None = Field(
        description="By label: the counts before review. Null if the night has not been reviewed.",
        json_schema_extra=_publish_default(None),
    )
    confirmed_labels: Annotated[list[str], Field(alias="beyond_doubt")] = Field(
        description="The labels and groups that were certainly present: confirmed by a technician, or more "
        "numerous than misclassification can explain."
    )
    carried_over: dict[str, int] = Field(
        description="By group: how many counted insects may have arrived in an earlier night."
    )
    incomplete_reasons: Annotated[list[FaultInfo], Field(alias="lacks")] = Field(
        description="Why the night is partial or missed."
    )
    plate_changed: bool = Field(description="Whether the plate was found cleaned or replaced.")
    effort: EffortInfo = Field(description="The sampling effort behind the counts.")
    model: str | None = Field(description="The model's id. Null if there was no sweep.")
    runtime: str | None = Field(description="The last sweep's inference runtime. Null if there was no sweep.")
    database_id: Annotated[str | None, Field(alias="database")] = Field(
        default=None,
        exclude_if=_is_empty,
        description="The station database that created this revision. It changes at a restore or a recovery, "
        "and with a new board. Revisions of different databases are not comparable. 0.1.0 sends none.",
    )
    inherited_revisions: Annotated[dict[str, int], Field(alias="inherits")] = Field(
        default={},
        exclude_if=_is_empty,
        description="By earlier database: its last revision of this night that this one builds on. The key "
        '"" stands for 0.1.0.',
    )
    labels: dict[str, LabelInfo] = Field(
        default={},
        exclude_if=_is_empty,
        description="The group and names of each label and group, except the starter's. 0.1.0 sends none.",
    )

    @property
    def taxonomy(self) -> dict[str, SubjectInfo]:
        return {subject: SubjectInfo(**dict(info)) for subject, info in self.labels.items()}

    @property
    def subject_counts(self) -> NullableCounts:
        """The groups' counts, then the labels'. A group takes precedence over a label of the same name."""
        return self.groups | self.counts | self.groups

    @property
    def version_vector(self) -> dict[str, int]:
        """By database id: the latest revision that this message includes."""
        return self.inherited_revisions | {self.database_id or "": self.revision}

    def add_lineage(self, database_id: str, previous: "NightMessage | None") -> "NightMessage":
        """Return this message as created by `database_id`, which stored `previous` for the same night."""
        inherited = dict(previous.version_vector) if previous else {}
        inherited.pop(database_id, None)
        return self.model_copy(update={"database_id": database_id, "inherited_revisions": inherited})


class AlertMessage(Message):
    """Raises or clears an alert. It is raised again, with `previous_count`, if a review moves it by half."""

    kind = "alert"
    alert: str = Field(description="The id of the message that raised this alert.")
    state: Literal["raised", "cleared"] = Field(description="Whether this message raises or clears it.")
    code: str = Field(description="A stable alert code, such as `surge` or `camera`.")
    severity: Severity = Field(description='The alert\'s severity. A "cleared" message has "notice".')
    cause: str = Field(description="What happened, in English.")
    action: str = Field(description="What a technician should do, in English.")
    night: date | None = Field(description="For pests: the night, unless the station has no reliable time.")
    subject: str | None = Field(description="For pests: the label or group.")
    count: int | None = Field(description="For pests: the night's count of `subject`.")
    is_uncertain: Annotated[bool, Field(alias="doubtful")] = Field(
        description="For pests: whether misclassification alone could explain the count.",
        json_schema_extra=_publish_default(False),
    )
    carried_over: int | None = Field(
        default=None,
        exclude_if=_is_empty,
        description="For pests: how many may have arrived in an earlier night, if the alert depends on them.",
    )
    fault_code: Annotated[str | None, Field(alias="fault")] = Field(
        default=None, exclude_if=_is_empty, description="For equipment: the fault code, such as `stalled`."
    )
    revision: int | None = Field(
        default=None, exclude_if=_is_empty, description="How many times the alert was raised again."
    )
    previous_count: int | None = Field(
        default=None, exclude_if=_is_empty, description="With `revision`: the count before the review."
    )
    station_ids: Annotated[tuple[str, ...], Field(alias="stations")] = Field(
        default=(),
        exclude_if=_is_empty,
        description="Only in the office's own `regional_rise` alert: the stations that rise.",
    )

    @classmethod
    def from_alert(
        cls, alert: Alert, alert_id: str, night: date | None, *, station: str, time: datetime
    ) -> "AlertMessage":
        """Return the message that raises `alert`."""
        return cls(
            id=alert_id,
            station=station,
            time=time,
            alert=alert_id,
            state="raised",
            night=night,
            **vars(alert),
        )

    def replace_content(self, alert: Alert) -> "AlertMessage":
        """Return this message with the texts and values of `alert`. Its identity and severity stay."""
        names = ("cause", "action", "count", "is_uncertain", "carried_over", "fault_code", "station_ids")
        return self.model_copy(update={name: getattr(alert, name) for name in names})

    def replace_count(self, count: int, is_uncertain: bool) -> "AlertMessage":
        """Return this pest alert with another count, in its cause too."""
        carried_count = min(self.carried_over, count) if self.carried_over is not None else None
        cause = restate_pest_cause(self.cause, count, is_uncertain, carried_count)
        changes = {
            "count": count,
            "is_uncertain": is_uncertain,
            "carried_over": carried_count,
            "cause": cause,
        }
        return self.model_copy(update=changes)


class AlertDetail(Payload):
    """The current values of the `alert` message's fields of the same names."""

    cause: str = Field(description="What is wrong now, in English.")
    action: str = Field(description="What a technician should do, in English.")
    count: int | None = Field(description="For pests: the count of `subject`.")
    fault_code: Annotated[str | None, Field(alias="fault")] = Field(description="The fault code, if any.")


class OpenAlert(Payload):
    """An alert that is raised and not yet cleared."""

    id: str = Field(description="The id of the message that raised the alert.")
    code: str = Field(description="The alert's code.")
    subject: str | None = Field(description="For pests: the label or group.")
    acknowledged: bool = Field(description="Whether an `acknowledge` command has marked it.")
    detail: AlertDetail | None = Field(
        default=None,
        exclude_if=_is_empty,
        description="Only for an alert without a night. The others' counts are in the `night` message.",
    )

    @classmethod
    def from_message(cls, message: AlertMessage, is_acknowledged: bool) -> "OpenAlert":
        detail = AlertDetail(
            cause=message.cause, action=message.action, count=message.count, fault_code=message.fault_code
        )
        return cls(
            id=message.alert,
            code=message.code,
            subject=message.subject,
            acknowledged=is_acknowledged,
            detail=None if message.night else detail,
        )


class HealthMessage(Message):
    """The station's current state. It is retained, and only the latest one is sent."""

    kind = "health"
    version: str = Field(description="The version of trapd.")
    uptime_s: int = Field(description="The time since the computer booted.")
    clock: ClockSource = Field(description=_CLOCK_DESCRIPTION)
    next_sweep: AwareDatetime | None = Field(
        description="When the next sweep is due. Null if tonight has none."
    )
    free_mb: int = Field(description="The free space on the state directory's disk.")
    temperature_c: float | None = Field(description="The computer's temperature. Null without a sensor.")
    pending_message_count: Annotated[int, Field(alias="waiting_messages")] = Field(
        description="The number of messages in the outbox."
    )
    open_alerts: list[str] = Field(description="The codes of the equipment alerts that are raised.")
    model: str = Field(description="The active model's id.")
    runtime: str = Field(description="The active inference runtime.")
    instance_id: Annotated[str | None, Field(alias="run")] = Field(
        default=None, description="As in the `status` message."
    )
    alerts: list[OpenAlert] | None = Field(
        default=None,
        description="The open equipment alerts, and the pest alerts of the last three nights. Null if the "
        "database cannot be read.",
    )
    paused_until: AwareDatetime | None = Field(
        default=None, description="When the current pause ends. Null if the station is not paused."
    )
    latest_night: LatestNight | None = Field(default=None, description="Null if there is no night yet.")
    inventory: Annotated[Inventory | None, Field(alias="holdings")] = Field(
        default=None, description="The nights that the station stores. Null while the outbox has messages."
    )
    database_id: Annotated[str | None, Field(alias="database")] = Field(
        default=None, exclude_if=_is_empty, description="The current database, as in the `night` message."
    )
    name: str | None = Field(default=None, exclude_if=_is_empty, description="The station's display name.")
    latitude: float | None = Field(default=None, exclude_if=_is_empty, description="Degrees north.")
    longitude: float | None = Field(default=None, exclude_if=_is_empty, description="Degrees east.")
    air_temperature_c: float | None = Field(
        default=None, description="The air temperature. Null without a reading, as are the next two."
    )
    supply_voltage_v: float | None = Field(default=None, description="The battery's or the supply's voltage.")
    signal_dbm: float | None = Field(default=None, description="The link's received signal strength.")
    temperature_history: Annotated[TemperatureHistory | None, Field(alias="air_temperatures")] = Field(
        default=None, exclude_if=_is_empty, description="The air temperatures of the last 60 days."
    )
    accepts_reviews: Annotated[bool | None, Field(alias="reviews")] = Field(
        default=None,
        exclude_if=_is_empty,
        description="Whether the station applies the office's reviews: its [commands] corrections. 0.1.0 "
        "sends none.",
    )
    review_digest: str | None = Field(
        default=None,
        exclude_if=_is_empty,
        description="Changes with the station's reviews, so that the office requests them. Null without any.",
    )


class ReplyMessage(Message):
    """The response to a command."""

    kind = "reply"
    command_id: Annotated[str | None, Field(alias="to")] = Field(
        description="The command's id. Null if it could not be parsed."
    )
    outcome: Outcome = Field(description='Unless this is "done", the command had no effect.')
    text: str = Field(description="The outcome in English.")
    result: dict[str, Any] = Field(description="The data that the command returns, if any.")


MESSAGE_TYPES = (StatusMessage, SweepMessage, NightMessage, AlertMessage, HealthMessage, ReplyMessage)
