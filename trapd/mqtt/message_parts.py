"""Objects that are nested in a station's messages."""

from datetime import date
from typing import Annotated

from pydantic import ConfigDict, Field

from trapd.core.faults import Fault
from trapd.mqtt.payload import Payload

NullableCounts = dict[str, int | None]

GROUP_COUNTS_DESCRIPTION = (
    "The counts by group of labels, `planthopper` first. Every group but `other` is a pest group. Null if "
    "nothing was observed. A group that the model lacks is absent or null."
)


class FaultInfo(Payload):
    """Why a sweep or a night is incomplete."""

    model_config = ConfigDict(title="Cause")

    # A plain string, so that an office accepts the codes of a newer station.
    code: str = Field(description="A stable fault code, such as `plc_link`.")
    text: str = Field(description="The cause in English, and the fix if there is one.")

    @classmethod
    def from_fault(cls, fault: Fault) -> "FaultInfo":
        return cls(code=fault.code.value, text=fault.text)


class EffortInfo(Payload):
    """The sampling effort of a night."""

    model_config = ConfigDict(title="Effort")

    planned_minutes: int = Field(description="The total length of the night's scheduled windows.")
    lamp_minutes: int | None = Field(description="How long the lamp was on. Null if it was not measured.")
    rain_minutes: int | None = Field(description="How long it rained. Null if it was not measured.")
    sweeps: int = Field(description="The number of sweeps.")
    complete_sweeps: int = Field(description="The number of complete sweeps.")
    coverage: Annotated[float, Field(alias="imaged_share")] = Field(
        description="The largest fraction of the plate that one sweep imaged."
    )
    clock_trusted: bool = Field(description="Whether every sweep had a reliable time.")


class LatestNight(Payload):
    """A summary of the station's latest night."""

    night: date = Field(description="The local date of the night's dusk.")
    status: str = Field(description="As in the `night` message.")
    groups: NullableCounts = Field(description=GROUP_COUNTS_DESCRIPTION)


class LabelInfo(Payload):
    """The group and the names of a label, or the names of a group."""

    group: str = Field(description="The label's group. For a group: its own name.")
    chinese_name: str | None = Field(default=None, description="Null if it has none.")
    scientific_name: str | None = Field(default=None, description="Null if it has none.")


class Inventory(Payload):
    """The nights that a station stores. A subscriber with lower totals for the range has missed a message."""

    model_config = ConfigDict(title="Holdings")

    first: date = Field(description="The first night.")
    last: date = Field(description="The last night.")
    nights: int = Field(description="The number of nights.")
    revisions: int = Field(description="The sum of the nights' revisions.")
