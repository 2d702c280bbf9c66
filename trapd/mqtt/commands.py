"""The commands that a station accepts on its `command` topic."""

import re
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import (
    AwareDatetime,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from trapd.mqtt.payload import Payload, finalize_json_schema
from trapd.mqtt.review_batches import MAX_PAGE_COUNT, MAX_REQUESTED_CROPS, Digest
from trapd.mqtt.samples import MAX_SAMPLE_INSECTS, AuditDraw, Identifier, InsectRef, OfficeReview

MAX_COMMAND_BYTES = 64_000
MAX_COMMAND_TTL_S = 3600
# With an audit and the longest labels, these fit in MAX_COMMAND_BYTES.
MAX_REVIEWS_PER_COMMAND = 100
DEFAULT_LOG_LINES = 200
MAX_LOG_LINES = 1000
_COMMAND_DESCRIPTION = "Selects the command."


def _parse_insect_key(text: object) -> int:
    """Parse a key strictly. pydantic reads "1_0" as 10 and "01" as 1, which would annotate another insect."""
    if not re.fullmatch(r"0|[1-9][0-9]{0,17}", str(text)):
        raise ValueError("a key must be a non-negative integer, written exactly as the audit returned it")
    return int(str(text))


InsectKey = Annotated[int, BeforeValidator(_parse_insect_key)]


class _CommandHeader(Payload):
    id: str = Field(
        pattern=r"^[A-Za-z0-9_-]{1,64}$",
        description="Unique for each command, such as a UUID. The reply refers to it.",
    )


class _BaseCommand(_CommandHeader):
    model_config = ConfigDict(extra="forbid", strict=True)

    expires: AwareDatetime = Field(
        description="At most an hour ahead. After this time, by the station's clock, the command is rejected."
    )


class StatusCommand(_BaseCommand):
    """Returns `health`, the latest `night`, and `stops_done` if a sweep is in progress."""

    model_config = ConfigDict(title="Status")

    command: Literal["status"] = Field(default="status", description=_COMMAND_DESCRIPTION)


class SweepCommand(_BaseCommand):
    """Starts a sweep regardless of the schedule. Requires [commands] hardware."""

    model_config = ConfigDict(title="SweepNow")

    command: Literal["sweep"] = Field(default="sweep", description=_COMMAND_DESCRIPTION)


class PauseCommand(_BaseCommand):
    """Suspends sweeps and keeps the lamp off. Requires [commands] hardware."""

    model_config = ConfigDict(title="Pause")

    command: Literal["pause"] = Field(default="pause", description=_COMMAND_DESCRIPTION)
    hours: float = Field(
        default=12,
        gt=0,
        le=24 * 30,
        description="The station resumes after this time, so that a forgotten pause does not lose a season.",
    )


class ResumeCommand(_BaseCommand):
    """Ends a pause. Requires [commands] hardware."""

    model_config = ConfigDict(title="Resume")

    command: Literal["resume"] = Field(default="resume", description=_COMMAND_DESCRIPTION)


class AcknowledgeCommand(_BaseCommand):
    """Marks an open alert as acknowledged. It stays open until its cause is resolved."""

    model_config = ConfigDict(title="Acknowledge")

    command: Literal["acknowledge"] = Field(default="acknowledge", description=_COMMAND_DESCRIPTION)
    alert: str = Field(min_length=4, max_length=64, description="The alert's id, or a unique prefix of it.")


class ThumbnailCommand(_BaseCommand):
    """Returns a mosaic of the latest `sweep` as `jpeg`, in base64."""

    model_config = ConfigDict(title="Thumbnail")

    command: Literal["thumbnail"] = Field(default="thumbnail", description=_COMMAND_DESCRIPTION)


class AuditCommand(_BaseCommand):
    """Starts a night's audit if it has none. Returns the `labels`, and the unannotated `crops` by key."""

    model_config = ConfigDict(title="AuditCrops")

    command: Literal["audit"] = Field(default="audit", description=_COMMAND_DESCRIPTION)
    night: date = Field(description="The night to audit.")


class CorrectionsCommand(_BaseCommand):
    """Annotates insects, which revises their nights. Requires [commands] corrections."""

    model_config = ConfigDict(title="Corrections")

    command: Literal["corrections"] = Field(default="corrections", description=_COMMAND_DESCRIPTION)
    annotations: Annotated[dict[InsectKey, str | None], Field(alias="verdicts")] = Field(
        description='By key: a label, null for a false positive, "?" for uncertain, or "" to withdraw an '
        "annotation."
    )


class ResendCommand(_BaseCommand):
    """Publishes a range of nights again, with their pest alerts and the alerts that `health` lists."""

    model_config = ConfigDict(title="Resend")

    command: Literal["resend"] = Field(default="resend", description=_COMMAND_DESCRIPTION)
    first: date = Field(description="The first night to send.")
    last: date = Field(description="The last night to send.")
    known_revisions: Annotated[dict[date, int], Field(alias="have")] = Field(
        default={}, description="By night: the revision that the sender has. Only newer ones are sent."
    )

    @model_validator(mode="after")
    def _validate_range(self) -> "ResendCommand":
        if self.first > self.last:
            raise ValueError(f"first ({self.first}) is after last ({self.last})")
        return self


class ReviewCommand(_BaseCommand):
    """Applies the dashboard's reviews, each once, and returns `outcomes`. Requires [commands] corrections."""

    model_config = ConfigDict(title="Review")

    command: Literal["review"] = Field(default="review", description=_COMMAND_DESCRIPTION)
    night: date = Field(description="The night that was reviewed.")
    audit: AuditDraw | None = Field(
        default=None, description="The audit to start, unless the night has one or was recounted since."
    )
    reviews: list[OfficeReview] = Field(
        default=[], max_length=MAX_REVIEWS_PER_COMMAND, description="In the order in which they were made."
    )


class SampleCommand(_BaseCommand):
    """Queues a night's sample, which follows on the `sample` topic."""

    model_config = ConfigDict(title="SendSample")

    command: Literal["sample"] = Field(default="sample", description=_COMMAND_DESCRIPTION)
    night: date = Field(description="The night to send.")
    request_id: Annotated[Identifier, Field(alias="request")] = Field(description="The sample repeats this.")
    known_refs: Annotated[list[InsectRef], Field(alias="have")] = Field(
        default=[], max_length=MAX_SAMPLE_INSECTS, description="The insects whose crops the sender has."
    )
    extra_crop_count: Annotated[int, Field(alias="more")] = Field(
        default=0, ge=0, le=MAX_SAMPLE_INSECTS, description="How many crops to add, the least certain first."
    )
    label: str = Field(default="", description="If set, the added crops are of insects with this label.")
    needs_plate: Annotated[bool, Field(alias="plate")] = Field(
        default=True, description="Whether to include the image of the plate."
    )


class SendReviewsCommand(_BaseCommand):
    """Queues a batch of the station's reviews and their crops, which follows on the `sample` topic."""

    model_config = ConfigDict(title="SendReviews")

    command: Literal["send_reviews"] = Field(default="send_reviews", description=_COMMAND_DESCRIPTION)
    known_page_digests: Annotated[list[Digest], Field(alias="have")] = Field(
        default=[], max_length=MAX_PAGE_COUNT, description="The pages of reviews that the sender has."
    )
    crop_refs: Annotated[list[InsectRef], Field(alias="crops")] = Field(
        default=[], max_length=MAX_REQUESTED_CROPS, description="The reviewed insects whose crops to send."
    )


class DoctorCommand(_BaseCommand):
    """Returns the output of `trapd doctor` as `lines`, without secrets. It uses no hardware."""

    model_config = ConfigDict(title="Doctor")

    command: Literal["doctor"] = Field(default="doctor", description=_COMMAND_DESCRIPTION)


class LogCommand(_BaseCommand):
    """Returns the end of the station's log as `lines`, without secrets."""

    model_config = ConfigDict(title="Log")

    command: Literal["log"] = Field(default="log", description=_COMMAND_DESCRIPTION)
    line_count: Annotated[int, Field(alias="lines")] = Field(
        default=DEFAULT_LOG_LINES, ge=1, le=MAX_LOG_LINES, description="The maximum number of lines."
    )


Command = Annotated[
    StatusCommand
    | SweepCommand
    | PauseCommand
    | ResumeCommand
    | AcknowledgeCommand
    | ThumbnailCommand
    | AuditCommand
    | CorrectionsCommand
    | ResendCommand
    | ReviewCommand
    | SampleCommand
    | SendReviewsCommand
    | DoctorCommand
    | LogCommand,
    Field(discriminator="command"),
]
_COMMAND_ADAPTER: TypeAdapter[Command] = TypeAdapter(Command)


def parse_command(payload: bytes | str) -> Command:
    """Parse a JSON command, or raise pydantic's ValidationError."""
    return _COMMAND_ADAPTER.validate_json(payload, by_alias=True, by_name=False)


def parse_command_id(payload: bytes | str) -> str | None:
    """Return the id of a command that may otherwise be invalid, or None if it has no valid id."""
    try:
        return _CommandHeader.from_json(payload).id
    except ValidationError:
        return None


def build_command_schema() -> dict[str, Any]:
    return finalize_json_schema(_COMMAND_ADAPTER.json_schema())
