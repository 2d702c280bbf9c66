"""The schema of a bundle's `manifest.json`, and the runtime names that it uses."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from trapd.core.detections import MIN_PX_PER_MM
from trapd.core.labels import (
    MAX_CHINESE_NAME_LENGTH,
    MAX_SCIENTIFIC_NAME_LENGTH,
    OTHER_GROUP,
    SubjectInfo,
    build_taxonomy,
)
from trapd.core.records import UNCERTAIN, WITHDRAWN, ErrorRates

RuntimeName = Literal["tensorrt-int8", "tensorrt-fp16", "onnxruntime-int8", "onnxruntime-fp32"]
RuntimeChoice = Literal["auto", RuntimeName]
# Fastest first.
RUNTIMES: tuple[RuntimeName, ...] = get_args(RuntimeName)
FULL_PRECISION: RuntimeName = "onnxruntime-fp32"
# The runtime that replaces each INT8 runtime where quantization costs too much accuracy.
INT8_FALLBACKS: dict[RuntimeName, RuntimeName] = {
    "tensorrt-int8": "tensorrt-fp16",
    "onnxruntime-int8": FULL_PRECISION,
}

# A bundle declares the oldest format version that has all its fields.
LATEST_FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
MODEL_CARD_FILE = "MODEL_CARD.md"
# A graph's role is its key in the manifest file. It also names the graph's files and checkpoints.
DETECTOR_ROLE = "finder"
CROP_CLASSIFIER_ROLE = "identifier"
SECOND_STAGE_ROLE = "second_stage"
# The key in the manifest file of each field whose Python name differs, including those of `ErrorRates`.
_STORED_KEYS = {
    "detector": DETECTOR_ROLE,
    "crop_classifier": CROP_CLASSIFIER_ROLE,
    "nms_iou_threshold": "max_overlap",
    "min_length_mm": "from_mm",
    "blur_sigma_mm": "soften_mm",
    "attributes": "aspects",
    "confusion_matrix": "named_as",
    "support": "specimens",
    "miss_rate": "missed_share",
}

# At the detector's scale. Larger tiles exceed the CPU cache and are no faster.
TILE_PX = 1024
# Above this scale, tiles would be mostly overlap.
MAX_DETECTOR_PX_PER_MM = 50
# Separates the attribute values in the name of a label that has several.
ATTRIBUTE_SEPARATOR = " / "
_TYPICAL_FRAME_HW_MM = (58, 79)
_TYPICAL_INSECTS_PER_FRAME = 10
# The confusion matrix is rounded, so a row may sum to slightly more than 1.
_MAX_CONFUSION_ROW_SUM = 1.01

# No path separators, so a bundle cannot refer to a file outside its directory.
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
ChineseName = Annotated[str, Field(min_length=1, max_length=MAX_CHINESE_NAME_LENGTH)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Scale = Annotated[float, Field(ge=0.1, le=1000)]
SidePx = Annotated[int, Field(gt=0, le=4096)]
_Self = TypeVar("_Self", bound="BaseManifest")


def get_runtime_family(runtime: RuntimeName) -> str:
    """Return the runtime's name without its precision."""
    return runtime.partition("-")[0]


def requires_gpu(runtime: RuntimeName) -> bool:
    return get_runtime_family(runtime) == "tensorrt"


class ShapeProfile(NamedTuple):
    """The range of a graph's input shape, as a TensorRT optimization profile takes it."""

    minimum: tuple[int, ...]
    optimum: tuple[int, ...]
    maximum: tuple[int, ...]


def _get_stored_key(field_name: str) -> str:
    return _STORED_KEYS.get(field_name, field_name)


def _is_none(value: object) -> bool:
    return value is None


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


class _Schema(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        alias_generator=_get_stored_key,
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Label(_Schema):
    name: str
    group: str
    scientific_name: str | None = None
    chinese_name: ChineseName | None = Field(default=None, exclude_if=_is_none)

    @property
    def info(self) -> SubjectInfo:
        # Format 1 has no limit, but an office does.
        scientific_name = self.scientific_name and self.scientific_name[:MAX_SCIENTIFIC_NAME_LENGTH]
        return SubjectInfo(self.group, self.chinese_name, scientific_name)


class Group(_Schema):
    """The names of a group of labels."""

    name: str
    scientific_name: str | None = Field(
        default=None, max_length=MAX_SCIENTIFIC_NAME_LENGTH, exclude_if=_is_none
    )
    chinese_name: ChineseName | None = Field(default=None, exclude_if=_is_none)

    @property
    def info(self) -> SubjectInfo:
        return SubjectInfo(self.name, self.chinese_name, self.scientific_name)


class Graph(_Schema):
    """One ONNX graph. `file` is its FP32 form, and `variants` has its file for each other runtime."""

    file: FileName
    input: Literal["uint8_nhwc_bgr"] = "uint8_nhwc_bgr"
    batch_limit: PositiveInt
    # Runtime families.
    runtimes: tuple[str, ...] = ("onnxruntime",)
    variants: dict[str, FileName] = {}

    def get_file(self, runtime: RuntimeName) -> str | None:
        """Return the name of the file that `runtime` loads, or None if the graph does not support it."""
        if get_runtime_family(runtime) not in self.runtimes:
            return None
        return self.file if runtime == FULL_PRECISION else self.variants.get(runtime)

    @property
    def files(self) -> set[str]:
        return {self.file, *self.variants.values()}

    @property
    @abstractmethod
    def shape_profile(self) -> ShapeProfile: ...


class LargeBoxLimits(_Schema):
    """Stricter thresholds for long boxes. One with a low score is usually a screw, shadow or moth part."""

    min_length_mm: PositiveFloat
    min_score: Fraction
    nms_iou_threshold: Fraction


class DetectorGraph(Graph):
    px_per_mm: Annotated[float, Field(ge=MIN_PX_PER_MM, le=MAX_DETECTOR_PX_PER_MM)]
    size_multiple_px: SidePx
    min_score: Fraction
    nms_iou_threshold: Fraction
    large: LargeBoxLimits | None = None

    @property
    def shape_profile(self) -> ShapeProfile:
        # Rounding to the image's own pixels can make a tile slightly larger than TILE_PX.
        max_side_px = TILE_PX + self.px_per_mm
        typical_hw_px = [min(side_mm * self.px_per_mm, TILE_PX) for side_mm in _TYPICAL_FRAME_HW_MM]
        return ShapeProfile(
            minimum=self._get_padded_shape(1, 1),
            optimum=self._get_padded_shape(*typical_hw_px),
            maximum=self._get_padded_shape(max_side_px, max_side_px),
        )

    def _get_padded_shape(self, height_px: float, width_px: float) -> tuple[int, ...]:
        multiple_px = self.size_multiple_px
        return (1, _round_up(round(height_px), multiple_px), _round_up(round(width_px), multiple_px), 3)


class EmbeddingGraph(Graph):
    head_file: FileName
    crop_wh_px: tuple[SidePx, SidePx]

    @property
    def files(self) -> set[str]:
        return super().files | {self.head_file}

    @property
    def shape_profile(self) -> ShapeProfile:
        width, height = self.crop_wh_px
        batch_sizes = (1, min(_TYPICAL_INSECTS_PER_FRAME, self.batch_limit), self.batch_limit)
        return ShapeProfile(*((batch_size, height, width, 3) for batch_size in batch_sizes))


class CropClassifierGraph(EmbeddingGraph):
    px_per_mm: Scale
    blur_sigma_mm: Annotated[float, Field(ge=0, le=1)] = 0
    # A crop is rotated onto the principal axis of what is darker than the plate ("dark"), or of what
    # differs from it either way ("contrast"); or it is an unrotated square ("none").
    alignment: Literal["dark", "contrast", "none"] = Field(
        default="dark", exclude_if=lambda alignment: alignment == "dark"
    )

    @model_validator(mode="after")
    def _validate_crop_shape(self) -> "CropClassifierGraph":
        if self.alignment == "none" and self.crop_wh_px[0] != self.crop_wh_px[1]:
            raise ValueError(f'crop_wh_px is {self.crop_wh_px}; with alignment "none" it must be square')
        return self


class VerifierSettings(_Schema):
    """A second head on the second stage, which separates insects from debris; see `trapd.vision.verifier`."""

    head_file: FileName
    # It is applied to the detections whose scores lie between these two.
    min_score: Fraction
    skip_above: Fraction


class SecondStageGraph(CropClassifierGraph):
    """A larger classifier, for the insects that the first stage does not classify with confidence."""

    # It is skipped where the first stage assigns one label at least this probability.
    skip_above: Fraction
    # Its weight in the mean of the two stages' probabilities.
    weight: Annotated[float, Field(gt=0, le=1)]
    verifier: VerifierSettings | None = None

    @property
    def files(self) -> set[str]:
        return super().files | ({self.verifier.head_file} if self.verifier else set())


class SegmenterGraph(Graph):
    size_multiple_px: SidePx
    longest_px: SidePx
    closing_px: Annotated[int, Field(ge=0, le=99)] = 0

    @property
    def shape_profile(self) -> ShapeProfile:
        max_side_px = _round_up(self.longest_px, self.size_multiple_px)
        sides_px = (self.size_multiple_px, max_side_px, max_side_px)
        return ShapeProfile(*((1, side_px, side_px, 3) for side_px in sides_px))


class FlatField(_Schema):
    """Flat-field normalization; see `trapd.vision.normalization`."""

    # The side of the square in which the plate's color is estimated.
    window_mm: Annotated[int, Field(ge=3, le=101)]


DEFAULT_FLAT_FIELD = FlatField(window_mm=41)


class Reference(_Schema):
    """An image with insects, on which a runtime's output is compared with FP32."""

    file: FileName
    px_per_mm: Scale


class Adaptation(_Schema):
    """The additional files of a bundle that was refitted or fine-tuned on reviews."""

    # The heads as originally trained. Their rows are the first labels of the manifest.
    head_file: FileName
    second_stage_head_file: FileName | None = Field(default=None, exclude_if=_is_none)
    # The fingerprint of each reviewed insect that the heads were fitted to.
    learned_file: FileName

    @property
    def head_files(self) -> list[str]:
        """The original head of each classifier stage."""
        return [name for name in (self.head_file, self.second_stage_head_file) if name]


class BaseManifest(_Schema):
    format_version: int = 1
    kind: str
    name: str
    labels: Annotated[tuple[Label, ...], Field(min_length=1)]
    # Only the groups that have names. The labels define which groups exist.
    groups: tuple[Group, ...] = Field(default=(), exclude_if=lambda groups: not groups)
    sha256: dict[FileName, str] = {}

    @property
    def taxonomy(self) -> dict[str, SubjectInfo]:
        """The group and the names of each group and label."""
        known = {group.name: group.info for group in self.groups}
        known |= {label.name: label.info for label in self.labels}
        return build_taxonomy({label.name: label.group for label in self.labels}, known)

    @property
    def graphs(self) -> dict[str, Graph]:
        """Each graph, by its role."""
        return {_get_stored_key(name): value for name, value in self if isinstance(value, Graph)}

    @property
    def label_names(self) -> list[str]:
        return [label.name for label in self.labels]

    @property
    def other_labels(self) -> list[str]:
        """The names of the labels that are not pests."""
        return [label.name for label in self.labels if label.group == OTHER_GROUP]

    @property
    def files(self) -> list[str]:
        """Every file that the manifest refers to."""
        return sorted(self._list_auxiliary_files().union(*(graph.files for graph in self.graphs.values())))

    @property
    def runtimes(self) -> list[RuntimeName]:
        """The runtimes for which every graph has a file, fastest first."""
        return [name for name in RUNTIMES if all(graph.get_file(name) for graph in self.graphs.values())]

    def replace_graphs(self: _Self, graphs: Mapping[str, Graph]) -> _Self:
        """Return a copy with `graphs`, which are keyed by role."""
        field_names = {_get_stored_key(name): name for name in type(self).model_fields}
        return self.model_copy(update={field_names[role]: graph for role, graph in graphs.items()})

    def _list_auxiliary_files(self) -> set[str]:
        return set()

    @field_validator("labels")
    @classmethod
    def _validate_unique_names(cls, labels: tuple[Label, ...]) -> tuple[Label, ...]:
        for name, count in Counter(label.name for label in labels).items():
            if count > 1:
                raise ValueError(f'two labels have the name "{name}"')
        return labels


class CounterManifest(BaseManifest):
    """The manifest of a counter, which is the only kind of bundle that a station runs."""

    kind: Literal["counter"] = "counter"
    flat_field: FlatField | None = Field(default=None, exclude_if=_is_none)
    # The expected range of the median pest's box length. With it, a wrong scale is flagged.
    pest_length_mm: tuple[PositiveFloat, PositiveFloat] | None = Field(default=None, exclude_if=_is_none)
    detector: DetectorGraph
    # Without it, the detector scores each label itself.
    crop_classifier: CropClassifierGraph | None = None
    second_stage: SecondStageGraph | None = Field(default=None, exclude_if=_is_none)
    reference: Reference | None = None
    errors: ErrorRates | None = None
    adaptation: Adaptation | None = Field(default=None, exclude_if=_is_none)

    @property
    def classifier_stages(self) -> list[CropClassifierGraph]:
        return [graph for graph in (self.crop_classifier, self.second_stage) if graph]

    def _list_auxiliary_files(self) -> set[str]:
        files = set()
        if self.reference:
            files.add(self.reference.file)
        if self.adaptation:
            files.update([*self.adaptation.head_files, self.adaptation.learned_file])
        return files

    @model_validator(mode="after")
    def _validate_consistency(self) -> "CounterManifest":
        if not self.reference and any(map(requires_gpu, self.runtimes)):
            raise ValueError("reference is missing; TensorRT requires a reference image")
        if self.second_stage and not self.crop_classifier:
            raise ValueError(f"{SECOND_STAGE_ROLE} requires {CROP_CLASSIFIER_ROLE}")
        if self.adaptation and len(self.adaptation.head_files) != len(self.classifier_stages):
            raise ValueError(
                f"adaptation has {len(self.adaptation.head_files)} head files; "
                f"expected {len(self.classifier_stages)}, one for each classifier stage"
            )
        for name in (UNCERTAIN, WITHDRAWN):
            if name in self.label_names:
                raise ValueError(f'the label name "{name}" is reserved for reviews')
        group_names = {label.group for label in self.labels}
        for label in self.labels:
            if label.name in group_names and label.name != label.group:
                raise ValueError(
                    f'the label "{label.name}" has the name of a group, but is in "{label.group}"'
                )
        return self

    @field_validator("errors")
    @classmethod
    def _validate_error_rates(cls, errors: ErrorRates | None) -> ErrorRates | None:
        if errors is None:
            return None
        if not 0 <= errors.miss_rate <= 1:
            raise ValueError(f"missed_share is {errors.miss_rate:g}; expected 0 to 1")
        for label, row in errors.confusion_matrix.items():
            if min(row.values(), default=0) < 0 or sum(row.values()) > _MAX_CONFUSION_ROW_SUM:
                raise ValueError(
                    f"named_as.{label} is {list(row.values())}; expected no negative value and a sum of 1"
                )
            if errors.support.get(label, -1) < 0:
                raise ValueError(f"specimens.{label} is missing or negative; expected a count")
        return errors


class ClassifierManifest(BaseManifest):
    kind: Literal["classifier"] = "classifier"
    classifier: EmbeddingGraph
    # What each part of a label's name describes, such as a disease and its severity.
    attributes: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _validate_attributes(self) -> "ClassifierManifest":
        for name in self.label_names:
            part_count = len(name.split(ATTRIBUTE_SEPARATOR))
            if self.attributes and part_count != len(self.attributes):
                raise ValueError(
                    f'the label "{name}" has {part_count} parts; '
                    f"expected {len(self.attributes)}, one for each of aspects"
                )
        return self


class SegmenterManifest(BaseManifest):
    """The first label is the background."""

    kind: Literal["segmenter"] = "segmenter"
    segmenter: SegmenterGraph
