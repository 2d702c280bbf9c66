"""A night's sample, the messages that carry it, and the records of the office's reviews."""

from datetime import date, datetime, timezone
from typing import Annotated, Literal
from uuid import uuid4

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from trapd.core.audit import AUDIT_SIZE
from trapd.core.records import ObservationRef
from trapd.mqtt.messages import Message
from trapd.mqtt.payload import Payload
from trapd.mqtt.validation import MAX_LABEL_COUNT, MAX_NAME_LENGTH, MAX_NIGHT, MAX_NUMBER, MIN_NIGHT

# A part's JSON is at most twice as long as its text, plus the envelope.
MAX_PART_LENGTH = 15_000
MIN_PART_LENGTH = 1_800
# An upper bound on a part's envelope, topic and MQTT header.
PART_OVERHEAD_BYTES = 500
MAX_SAMPLE_LENGTH = 6_000_000
# As many keys as fit in one `sample` command.
MAX_SAMPLE_INSECTS = 1000
MAX_TIME_S = datetime(MAX_NIGHT.year, 1, 1, tzinfo=timezone.utc).timestamp()
_JPEG_SIGNATURE = b"\xff\xd8\xff"


def _validate_jpeg(content: bytes) -> bytes:
    if not content.startswith(_JPEG_SIGNATURE):
        raise ValueError("the image is not a JPEG")
    return content


# "SWEEP:INDEX". Unlike an integer key, it means the same insect in any of a station's databases.
InsectRef = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}:(0|[1-9][0-9]{0,5})$")]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
# A label, None for a false positive, UNCERTAIN or WITHDRAWN.
AnnotationValue = Annotated[str, Field(max_length=MAX_NAME_LENGTH)] | None
Count = Annotated[int, Field(ge=0, le=MAX_NUMBER)]
Measure = Annotated[float, Field(ge=0, le=100_000)]
_Jpeg = Annotated[bytes, AfterValidator(_validate_jpeg)]
ReviewOutcome = Literal["applied", "conflict", "unknown_insect", "unknown_label"]


def format_insect_ref(ref: ObservationRef) -> str:
    return f"{ref.sweep_id}:{ref.observation_index}"


def parse_insect_ref(text: str) -> ObservationRef:
    sweep_id, _, index = text.rpartition(":")
    return ObservationRef(sweep_id, int(index))


class SampleImage(Payload):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    jpeg: _Jpeg
    px_per_mm: Measure


class SampleInsect(Payload):
    ref: InsectRef
    model_label: Name
    confidence: float = Field(ge=0, le=1)
    is_counted: Annotated[bool, Field(alias="counted")]
    annotation: AnnotationValue
    # The width and height of its box, which is at the center of the square crop.
    box_mm: tuple[Measure, Measure]
    crop_side_mm: float = Field(gt=0, le=100_000)
    # None if the office has it already, if its frame was deleted, or if it exceeded the size limit.
    crop: SampleImage | None = None


class PlateInfo(Payload):
    """The sweep that the plate's image shows."""

    started_s: float = Field(ge=0, le=MAX_TIME_S)
    # In the order of the markers' colors.
    labels: list[Name] = Field(max_length=MAX_LABEL_COUNT)


class AuditDraw(Payload):
    """The insects that a station drew for a night's audit, as its sample states them."""

    id: Identifier = Field(description="Identifies the draw.")
    model: Name = Field(description="The id of the night's model.")
    sweep_count: Annotated[Count, Field(alias="sweeps")] = Field(description="The night's number of sweeps.")
    digest: Identifier = Field(description="A digest of those sweeps and their models.")
    stratum_sizes: Annotated[dict[Name, Count], Field(alias="strata")] = Field(
        max_length=MAX_LABEL_COUNT, description="By predicted label: the night's number of insects."
    )
    predicted_labels: Annotated[dict[InsectRef, Name], Field(alias="drawn")] = Field(
        min_length=1, max_length=AUDIT_SIZE, description="By insect: its predicted label."
    )


class StationPosition(Payload):
    """Identifies a state of a station's database."""

    database_id: Annotated[Name, Field(alias="database")]
    # Orders the states of one database.
    journal_position: Annotated[Count, Field(alias="position")]


class SampleSummary(StationPosition):
    """The state of a night when its sample was built."""

    revision: Count
    # The labels that a reviewer can assign.
    labels: list[Name] = Field(max_length=MAX_LABEL_COUNT)
    # The night's number of reviewable insects.
    insect_count: Count
    # None if the night has no insects.
    audit: AuditDraw | None
    # Whether the station has stored `audit`. If not, it does so when the office starts the audit.
    is_audit_started: Annotated[bool, Field(alias="audit_started")] = False
    # The model of an earlier audit that has become stale.
    stale_audit_model: Annotated[str, Field(max_length=MAX_NAME_LENGTH)] | None = None


class NightSample(Payload):
    summary: SampleSummary
    insects: list[SampleInsect] = Field(max_length=MAX_SAMPLE_INSECTS + AUDIT_SIZE)
    plate_info: PlateInfo | None = None
    plate: SampleImage | None = None
    # The office's request that this answers.
    request_id: Annotated[Identifier | None, Field(alias="request")] = None


class SampleMessage(Message):
    """One part of a night's sample, with the audit's crops and a marked plate, or of a batch of reviews."""

    kind = "sample"
    night: date | None = Field(
        ge=MIN_NIGHT, le=MAX_NIGHT, description="The local date of the night's dusk. Null for reviews."
    )
    sample_id: Annotated[Identifier, Field(alias="sample")] = Field(
        description="The same in all parts of one sample."
    )
    part_index: Annotated[int, Field(alias="part")] = Field(ge=0, description="This part's index, from 0.")
    part_count: Annotated[int, Field(alias="parts")] = Field(
        le=MAX_SAMPLE_LENGTH // MIN_PART_LENGTH, description="The sample's number of parts."
    )
    text: str = Field(max_length=MAX_PART_LENGTH, description="The parts' texts, joined, are a JSON object.")

    @model_validator(mode="after")
    def _validate_size(self) -> "SampleMessage":
        if self.part_index >= self.part_count:
            raise ValueError(f"part is {self.part_index}, but parts is {self.part_count}")
        if self.part_count * len(self.text) > MAX_SAMPLE_LENGTH:
            raise ValueError(f"{self.part_count} such parts exceed {MAX_SAMPLE_LENGTH} characters")
        return self


def split_sample(
    sample: Payload, station_id: str, night: date | None, time: datetime, part_length: int = MAX_PART_LENGTH
) -> list[SampleMessage]:
    text = sample.model_dump_json(ensure_ascii=True)
    starts = range(0, len(text), part_length)
    sample_id = uuid4().hex
    return [
        SampleMessage(
            station=station_id,
            time=time,
            night=night,
            sample_id=sample_id,
            part_index=index,
            part_count=len(starts),
            text=text[start : start + part_length],
        )
        for index, start in enumerate(starts)
    ]


class OfficeReview(Payload):
    """One reviewer's annotation of one insect."""

    id: Identifier = Field(description="The station applies each id at most once.")
    insect: InsectRef = Field(description="The sweep's id and the insect's index, joined by a colon.")
    label: AnnotationValue = Field(description="As in `corrections`.")
    expected: AnnotationValue = Field(
        description="The annotation that the reviewer saw. If the station has another, it keeps that."
    )


class ReviewReceipt(StationPosition):
    """The `result` of a `review` command."""

    # By review id.
    outcomes: dict[Identifier, ReviewOutcome]
    # The current annotation of each insect that the station has.
    annotations: dict[InsectRef, AnnotationValue]
    # The id of the night's audit, if it has one that is not stale.
    audit_id: Annotated[Identifier | None, Field(alias="audit")]
