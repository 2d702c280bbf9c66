"""A station's report of the settings and the model that it runs, and of its latest deployment."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from trapd.mqtt.desired_state import MAX_SEQUENCE, ModelId, RejectionCode
from trapd.mqtt.messages import Message
from trapd.mqtt.payload import Payload
from trapd.mqtt.samples import Count, Identifier, Name
from trapd.mqtt.validation import MAX_LABEL_COUNT

MAX_REASON_LENGTH = 1000
MAX_MODEL_COUNT = 50

Reason = Annotated[str, Field(max_length=MAX_REASON_LENGTH)]
DeploymentState = Literal["downloading", "comparing", "installed", "rejected"]
_ByteCount = Annotated[int, Field(ge=0, le=MAX_SEQUENCE)]
_CountsByGroup = Annotated[dict[Name, Count], Field(max_length=MAX_LABEL_COUNT)]


class CountComparison(Payload):
    """What the previous and the new model count on the same recent frames, by pest group."""

    frame_count: Annotated[Count, Field(alias="frames")] = Field(ge=1, description="The number of frames.")
    before: _CountsByGroup = Field(description="The previous model's counts.")
    after: _CountsByGroup = Field(description="The new model's counts.")
    confirmed_groups: Annotated[tuple[Name, ...], Field(alias="confirmed")] = Field(
        default=(), max_length=MAX_LABEL_COUNT, description="The groups whose change its reviews confirm."
    )


class DeploymentStatus(Payload):
    """What became of the model in the desired state."""

    deployment_id: Annotated[Identifier, Field(alias="deployment")] = Field(
        description="As in the desired state."
    )
    model: ModelId = Field(description="The id of the deployed model.")
    state: DeploymentState = Field(description='"installed" and "rejected" are final.')
    received_bytes: _ByteCount = Field(default=0, description="How much of `total_bytes` has arrived.")
    total_bytes: _ByteCount = Field(default=0, description="The size of the files that the station lacked.")
    code: Identifier | None = Field(
        default=None,
        description='With "rejected": "invalid", "corrupt", "unknown_model", or the code of the '
        'comparison that it failed, such as "false_detections".',
    )
    reason: Reason = Field(
        default="", description="Why the model was rejected or is delayed, or the comparison's result."
    )
    counts: CountComparison | None = Field(
        default=None, description='With "installed". Null if no frames were compared.'
    )

    @property
    def is_final(self) -> bool:
        return self.state in ("installed", "rejected")


class Rejection(Payload):
    """A message on the `desired` topic that had no effect."""

    code: RejectionCode = Field(description="The kind of reason.")
    reason: Reason = Field(description="The reason, for people.")


class DeploymentMessage(Message):
    """What a station runs, and how far it has applied the office's desired state. It is retained."""

    kind = "deployment"
    public_key: str = Field(max_length=100, description="The key that the station's config pins.")
    nonce: Identifier = Field(description="A desired state must repeat this. It is new after a restore.")
    sequence: int = Field(ge=0, le=MAX_SEQUENCE, description="That of the accepted desired state, or 0.")
    receipt: str = Field(default="", description="As in the accepted desired state.")
    settings: dict[str, JsonValue] = Field(
        description="The value in effect of each key that the office may set, from either source."
    )
    office_settings: dict[str, JsonValue] = Field(
        default={}, description="Those of the settings in effect that the office has set."
    )
    settings_state: Literal["applied", "pending", "rejected"] = Field(
        default="applied",
        description='Of the desired settings. "pending" waits for the model whose labels they name.',
    )
    settings_reason: Reason = Field(default="", description='With "rejected": why.')
    model: ModelId = Field(description="The id of the model that counts.")
    models: list[ModelId] = Field(
        max_length=MAX_MODEL_COUNT, description="The ids of the models that the station has, newest first."
    )
    deployment: DeploymentStatus | None = Field(default=None, description="Null if no model is desired.")
    rejection: Rejection | None = Field(
        default=None, description="The last rejected message since a desired state was accepted."
    )
