"""The events that a station records. Nights and alerts are derived from these alone.

Field names are not storage names: `trapd.station.db` maps them to columns and journal keys.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trapd.core.alerts import Alert
from trapd.core.clock import Boot, ClockSource
from trapd.core.faults import Component, Fault
from trapd.core.geometry import Geometry
from trapd.core.labels import OTHER_GROUP, SubjectInfo, build_taxonomy, sort_by_group

# An observation's *key* is `sweep_number * KEYS_PER_SWEEP + observation_index`.
KEYS_PER_SWEEP = 1_000_000
# An annotation's value is a label, None for a false positive, or one of these two.
UNCERTAIN = "?"
WITHDRAWN = ""
# The `boot_id` of a sweep that an image file dates, so that no correction of the station's clock moves it.
NO_BOOT_ID = ""


@dataclass(frozen=True)
class ErrorRates:
    """A model's error rates, measured on insects outside its training set."""

    # True label -> predicted label -> fraction of the detected insects with that true label.
    confusion_matrix: dict[str, dict[str, float]]
    # True label -> number of insects that its row was measured on.
    support: dict[str, float]
    miss_rate: float


@dataclass(frozen=True)
class ModelMetadata:
    id: str
    # Label -> group.
    groups: dict[str, str]
    error_rates: ErrorRates | None
    # The labels and groups that have a Chinese or a scientific name.
    named_subjects: dict[str, SubjectInfo] = field(default_factory=dict)

    @property
    def taxonomy(self) -> dict[str, SubjectInfo]:
        return build_taxonomy(self.groups, self.named_subjects)

    @property
    def debris_label(self) -> str | None:
        """The label that is correct for a false positive: the first in `OTHER_GROUP`."""
        return next((label for label, group in self.groups.items() if group == OTHER_GROUP), None)

    def get_member_labels(self, name: str) -> list[str]:
        """Return the labels of the group `name`, or `[name]` if there is no such group."""
        return [label for label, group in self.groups.items() if group == name] or [name]

    def sum_by_group(self, counts: Mapping[str, int]) -> dict[str, int]:
        return {
            group: sum(counts[label] for label in self.get_member_labels(group))
            for group in sort_by_group(dict.fromkeys(self.groups.values()))
        }


class Observation(NamedTuple):
    """An insect in one sweep: its plate position, and its box in the frame with the most complete view."""

    x_mm: float
    z_mm: float
    label: str
    score: float
    frame_index: int
    left_px: int
    top_px: int
    right_px: int
    bottom_px: int
    # Added by a technician, because the detector missed it.
    is_manual: bool = False

    @property
    def box_px(self) -> tuple[float, ...]:
        return float(self.left_px), float(self.top_px), float(self.right_px), float(self.bottom_px)

    @property
    def is_withdrawn(self) -> bool:
        """Whether a technician withdrew this manual observation. It remains only to reserve its index."""
        return self.is_manual and self.label == WITHDRAWN


class ObservationRef(NamedTuple):
    """Identifies an observation. Unlike a key, it does not depend on the database's sweep numbers."""

    sweep_id: str
    observation_index: int


class FrameRecord(NamedTuple):
    x_mm: float
    z_mm: float
    # Relative to the state directory. The file is deleted when disk space is low.
    image_path: str | None


@dataclass(frozen=True)
class SweepRun:
    """The timing and outcome of a sweep's acquisition."""

    boot_id: str
    started_uptime_s: float
    started_s: float
    clock_source: ClockSource
    duration_s: float
    # Why some stops were not observed, or why the count is unreliable.
    fault: Fault | None
    # Time with the lamp on, and with rain, since the previous sweep. None if the PLC does not measure it.
    lamp_s: float | None
    rain_s: float | None


@dataclass(frozen=True)
class SweepRecord:
    id: str
    run: SweepRun
    stops_planned: int
    stops_observed: int
    # The fraction of the plate's area that was imaged.
    coverage: float
    # Clusters of insects hide some of them, so the count is too low.
    is_occluded: bool
    model: ModelMetadata
    runtime: str
    geometry: Geometry
    observations: tuple[Observation, ...] = ()
    frames: tuple[FrameRecord, ...] = ()
    # Set retroactively if the sweep missed insects that earlier and later sweeps both show.
    is_obscured: bool = False
    # Only after a recount, which replaces `model` and the labels: the model that detected the insects.
    original_model_id: str | None = None

    @property
    def is_complete(self) -> bool:
        is_unreliable = self.run.fault is not None and self.run.fault.code.makes_count_unreliable
        return self.stops_observed == self.stops_planned and not self.is_obscured and not is_unreliable


class SourceFile(NamedTuple):
    """A dated image file in a directory station's source, as it was read."""

    # Relative to the source directory.
    path: str
    captured_s: float
    size: int
    modified_ns: int
    # Why it could not be decoded. None if it was counted, or is a copy of a counted image.
    error: str | None = None


@dataclass(frozen=True)
class FileBatch:
    """Files that a directory station has read, in any order, and the sweeps of those that were new."""

    id: str
    time_s: float
    files: tuple[SourceFile, ...]
    sweeps: tuple[SweepRecord, ...]


@dataclass(frozen=True)
class Crop:
    """A square image centered on an insect."""

    jpeg: bytes
    px_per_mm: float


@dataclass(frozen=True)
class Annotation:
    """A technician's label for an insect, stored on its first observation or on a manual one."""

    sweep_id: str
    observation_index: int
    label: str | None
    crop: Crop | None = None
    # When the insect was last observed at that position.
    last_seen_s: float | None = None
    # For a false negative: the observation to add to the sweep.
    manual_observation: Observation | None = None
    # For a manual observation of an insect that was observed before: its first observation. The label
    # overrides that observation's annotation without replacing it, so a withdrawal restores it.
    origin: ObservationRef | None = None


class LabeledObservation(NamedTuple):
    """An annotated observation that can serve as a training example."""

    key: int
    # None for a false positive.
    label: str | None
    night: str
    # On a live plate, the same insect may walk and be observed again at another position.
    is_live_plate: bool
    x_mm: float
    z_mm: float
    first_seen_s: float
    last_seen_s: float
    sweep_id: str = ""


@dataclass(frozen=True)
class Correction:
    id: str
    time_s: float
    annotations: tuple[Annotation, ...]
    # By id: the outcome of each office review that this settles, so that none is applied twice.
    review_outcomes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class NewLabel:
    name: str
    group: str
    chinese_name: str | None = None
    scientific_name: str | None = None


@dataclass(frozen=True)
class LabelChange:
    """Renames, regroups or removes the site label `name`. Its annotations get the label `new_name`."""

    id: str
    time_s: float
    name: str
    # For a removal: another label, or WITHDRAWN if no annotation has `name`.
    new_name: str
    # None removes the label.
    new_group: str | None
    chinese_name: str | None = None
    scientific_name: str | None = None


class AuditItem(NamedTuple):
    sweep_id: str
    observation_index: int
    predicted_label: str


@dataclass(frozen=True)
class AuditSample:
    """A random sample of one night's insects, stratified by predicted label."""

    id: str
    time_s: float
    model_id: str
    # The night's number of sweeps, and of insects with each predicted label, at the time of sampling.
    sweep_count: int
    stratum_sizes: dict[str, int]
    items: tuple[AuditItem, ...]


class Prediction(NamedTuple):
    label: str
    score: float


@dataclass(frozen=True)
class Recount:
    """Another model's predictions for some sweeps of one night."""

    id: str
    time_s: float
    model: ModelMetadata
    # Sweep id -> one prediction per observation.
    predictions: dict[str, tuple[Prediction, ...]]


@dataclass(frozen=True)
class Tick:
    """A periodic event between sweeps, with the time and the station's status."""

    boot: Boot
    # Whether the current night has no more sweeps scheduled.
    is_night_over: bool
    next_sweep_s: float | None
    temperature_c: float | None
    # True just after a boot, while a time server may still respond.
    is_awaiting_clock: bool = False
    # Of the real-time clock. None if there is none, or it has not responded.
    is_battery_low: bool | None = None
    # Whether the last request to switch the lamp off failed. None before the first.
    has_lamp_off_failed: bool | None = None


@dataclass(frozen=True)
class EquipmentChange:
    """An equipment alert that was raised between sweeps, or cleared if `alert` is None."""

    id: str
    time_s: float
    component: Component
    alert: Alert | None


Review = Correction | NewLabel | LabelChange | AuditSample | Recount
StationEvent = SweepRecord | FileBatch | Review | Tick | EquipmentChange
