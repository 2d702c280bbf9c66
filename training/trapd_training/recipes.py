"""Recipes: a network and its training settings. They are defined in `recipes.toml`.

A field's alias, where it has one, is its key in `recipes.toml`, `--set` and `run.json`.
"""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import cache
from importlib import resources
from typing import Annotated, Any, Literal

import tomlkit
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError
from tomlkit.exceptions import ParseError

from trapd.bundles.manifest import Fraction
from trapd.errors import TrapdError

OptimizerName = Literal["adamw", "sgd"]
ScheduleName = Literal["cosine", "constant", "halving"]
PlateAugmentation = Literal["crops", "flips", "light", "plates"]
ImageAugmentation = Literal["crops", "turns", "flips", "brightness", "specks", "occlusion"]
CutoutMethod = Literal["outline", "otsu", "dictionary"]
Probability = Annotated[float, Field(ge=0, le=1)]
PositiveFloats = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
BatchSize = Annotated[int, Field(ge=2)]
PatchSide = Annotated[int, Field(ge=64, le=2048, multiple_of=32)]

_PATCH_DESCRIPTION = "Side of a square training patch."
_IMAGE_AUGMENTATION_DESCRIPTION = (
    "Augmentations: random `crops`, small rotations (`turns`), `flips`, `brightness`, "
    "salt-and-pepper noise (`specks`), and random erasing (`occlusion`)."
)


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True)


class BaseRecipe(_Settings):
    """The optimization settings that every recipe has."""

    steps: PositiveInt = Field(default=1000, description="Number of optimizer steps.")
    epochs: PositiveInt | None = Field(
        default=None,
        alias="passes",
        description="Number of epochs. Overrides `steps`, unless `--set steps` is given.",
    )
    batch_size: BatchSize = Field(description="Samples per step, summed over all processes.")
    optimizer: OptimizerName = Field(default="adamw", description="AdamW, or SGD with momentum 0.9.")
    learning_rate: PositiveFloat = Field(description="Peak learning rate.")
    schedule: ScheduleName = Field(
        default="cosine",
        description="Learning-rate schedule: `cosine` decay after a warm-up, `constant`, "
        "or `halving` every 500 steps.",
    )
    weight_decay: float = Field(
        default=0.05, ge=0, description="Weight decay. Biases and normalization layers have none."
    )


class SetSettings(_Settings):
    """How the images of one data set are sampled."""

    patch_weight: PositiveFloat = Field(
        default=1, description="How often the set supplies a patch's background, relative to other sets."
    )
    insect_weight: PositiveFloat = Field(
        default=1, description="How often the set supplies an insect, relative to other sets."
    )
    unlabeled: Literal["detect", "insects", "debris", "background"] = Field(
        default="detect",
        description="How to treat objects that have no box: whatever the starter detects is an insect "
        "(`detect`), any blob may be one (`insects`), every blob is `debris`, or all is `background`.",
    )
    paste_probability: Probability | None = Field(
        default=None, description="Overrides the recipe's `lay_odds` for this set."
    )
    tighten_boxes: bool = Field(default=False, description="Shrink loose boxes to their insects.")


class PlateRecipe(BaseRecipe):
    """The sampling settings of recipes that train a detector on plates."""

    patch_px: PatchSide = Field(description=_PATCH_DESCRIPTION)
    augmentations: tuple[PlateAugmentation, ...] = Field(
        default=("crops", "flips", "light"),
        alias="augment",
        description="Augmentations: random `crops`, `flips`, photometric changes (`light`), "
        "and synthetic colors and marks on the background (`plates`).",
    )
    scales: PositiveFloats = Field(
        default=(0.85, 1, 1.18),
        alias="zooms",
        description="Scale factors relative to the detector's px/mm. Each patch draws one.",
    )
    paste_probability: Probability = Field(
        default=0,
        alias="lay_odds",
        description="Probability that cutouts of training insects are pasted on a patch.",
    )
    truncation_probability: Probability = Field(
        default=0, alias="piece_odds", description="Probability that a pasted insect is truncated."
    )
    cutout_method: CutoutMethod = Field(
        default="outline",
        alias="cutouts",
        description="How insects are cut out: by polygon or fixed thresholds (`outline`), by Otsu's "
        "threshold (`otsu`), or by Otsu's threshold and sparse reconstruction (`dictionary`).",
    )
    sets: dict[str, SetSettings] = Field(
        default={}, description="Sampling settings for each data set, keyed by its directory name."
    )

    def get_paste_probability(self, set_name: str) -> float:
        probability = self.sets.get(set_name, SetSettings()).paste_probability
        return self.paste_probability if probability is None else probability


class CounterRecipe(PlateRecipe):
    """A center-point detector and its crop classifiers. `steps` and `batch_size` are the detector's."""

    task: Literal["counter"] = Field(alias="method", description="The kind of recipe.")
    initial_weights: Literal["bundle", "imagenet"] = Field(
        default="bundle",
        description="Start from the `bundle` that `--from` names, by default the starter, "
        "or from published `imagenet` weights.",
    )
    inherit_manifest: bool = Field(
        default=True,
        description="Keep the initial bundle's normalization, crop sizes and thresholds, "
        "in place of the current defaults.",
    )
    classifier_steps: PositiveInt | None = Field(
        default=None, description="Steps for the first classifier stage. Defaults to the detector's."
    )
    classifier_batch_size: BatchSize | None = Field(
        default=None, description="Batch size of the first classifier stage. Defaults to twice `batch_size`."
    )
    second_stage_steps: int = Field(
        default=0, ge=0, description="Steps for the second classifier stage. With 0, the bundle has none."
    )
    second_stage_batch_size: BatchSize = Field(default=32, description="Batch size of the second stage.")
    second_stage_learning_rate: PositiveFloat = Field(
        default=3e-5, description="Peak learning rate of the second stage's backbone."
    )


class FineTuneRecipe(BaseRecipe):
    """A counter's first classifier stage, on reviewed crops, for the shorter of `steps` and `passes`."""

    task: Literal["fine-tune"] = Field(alias="method", description="The kind of recipe.")
    rehearsal_fraction: float = Field(
        default=0.125,
        ge=0,
        lt=1,
        description="Fraction of the samples that the initial bundle labels, so that its knowledge is kept.",
    )
    label_noise_rate: float = Field(
        default=0.3,
        ge=0,
        lt=0.5,
        description="Fraction of wrong labels that the loss allows for. More also slows learning.",
    )


class DetectorRecipe(PlateRecipe):
    """An anchor-based detector, which classifies its own boxes."""

    task: Literal["detector"] = Field(alias="method", description="The kind of recipe.")
    network: Literal["ssd", "faster-rcnn"] = Field(description="The detector's architecture.")
    insect_px: PositiveFloat = Field(
        description="Images are resampled so that the median insect has this length."
    )
    anchor_sizes_px: PositiveFloats = Field(description="Square roots of the anchors' areas.")
    anchor_ratios: PositiveFloats | Literal["clustered"] = Field(
        description="The anchors' ratios of height to width, or `clustered` from the training boxes."
    )
    width: int = Field(ge=8, description="Width of the layers that follow the backbone.")
    max_proposals: PositiveInt = Field(
        default=500, alias="proposals", description="Faster R-CNN: maximum region proposals at inference."
    )
    boxes_per_patch: PositiveInt = Field(
        default=128, description="Faster R-CNN: proposals sampled from each patch to train the box head."
    )
    dropout: Probability = Field(default=0, description="Faster R-CNN: dropout rate in the box head.")
    min_score: Fraction = Field(default=0.5, description="Score threshold for a detection.")
    nms_iou_threshold: Fraction = Field(
        alias="max_overlap", description="IoU threshold of non-maximum suppression."
    )


class ClassifierRecipe(BaseRecipe):
    """An image classifier. Trained on boxes, it becomes a counter's crop classifier."""

    task: Literal["classifier"] = Field(alias="method", description="The kind of recipe.")
    network: str = Field(
        description="A timm model, `torchvision:NAME`, or one of trapd's backbones, such as `dvgg-16`."
    )
    size_px: int = Field(ge=32, le=1024, description="Side of the network's square input.")
    augmentations: tuple[ImageAugmentation, ...] = Field(
        default=("crops", "turns", "flips", "brightness"),
        alias="augment",
        description=_IMAGE_AUGMENTATION_DESCRIPTION,
    )
    dropout: Probability = Field(default=0, description="Dropout rate before the head.")
    label_smoothing: Probability = Field(default=0, alias="smoothing", description="Label smoothing.")
    head_lr_multiplier: PositiveFloat = Field(
        default=1,
        alias="head_boost",
        description="Multiplies the head's learning rate. A rate low enough to preserve a pretrained "
        "backbone barely trains a new head.",
    )
    frozen: bool = Field(
        default=False, description="Freeze the backbone and train only the head. `augment` is ignored."
    )
    init_std: PositiveFloat | None = Field(
        default=None,
        alias="initial_spread",
        description="Draw the initial weights from a normal distribution with this standard deviation, "
        "in place of ImageNet weights.",
    )


class SegmenterRecipe(BaseRecipe):
    """A semantic segmentation network."""

    task: Literal["segmenter"] = Field(alias="method", description="The kind of recipe.")
    network: Literal["atrous-resnet", "deeplabv3plus", "linknet"] = Field(
        description="The segmenter's architecture."
    )
    max_side_px: PatchSide = Field(
        alias="longest_px", description="Images are resized so that their longer side has this length."
    )
    patch_px: PatchSide = Field(description=_PATCH_DESCRIPTION)
    augmentations: tuple[ImageAugmentation, ...] = Field(
        default=("crops", "flips", "occlusion"), alias="augment", description=_IMAGE_AUGMENTATION_DESCRIPTION
    )
    closing_px: Literal[0, 3, 5, 7, 9] = Field(
        default=3,
        description="Kernel size of the morphological closing that removes dark specks from the input; "
        "0 disables it.",
    )
    width: int = Field(ge=8, description="Atrous-ResNet: channel count of the upsampling pyramid.")


Recipe = Annotated[
    CounterRecipe | FineTuneRecipe | DetectorRecipe | ClassifierRecipe | SegmenterRecipe,
    Field(discriminator="task"),
]
DATASET_KINDS_BY_TASK = {
    "counter": ["boxes"],
    "fine-tune": ["boxes"],
    "detector": ["boxes"],
    "classifier": ["classes", "boxes"],
    "segmenter": ["masks"],
}
DEFAULT_RECIPE_BY_DATASET_KIND = {"boxes": "counter", "classes": "classifier", "masks": "atrous-resnet"}
FINE_TUNE_RECIPE = "fine-tune"
_RECIPE_ADAPTER = TypeAdapter[Recipe](Recipe)


def list_recipes() -> dict[str, str]:
    """Return each recipe's description, keyed by its name."""
    return {name: table["about"] for name, table in _load_tables().items()}


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Return the recipe `name`, with each `key=value` in `overrides` applied."""
    if name not in _load_tables():
        raise TrapdError(
            f"Unknown recipe {name}.{_suggest_name(name, _load_tables())} See `trapd-train recipes`."
        )
    settings = _RECIPE_ADAPTER.validate_python(_resolve_settings(name)).model_dump()
    changes = dict(map(_parse_override, overrides))
    valid_keys = [key for key in settings if key != "method"]
    for key in changes:
        if key not in valid_keys:
            raise TrapdError(
                f"Recipe {name} has no setting {key}.{_suggest_name(key, valid_keys)} "
                f"Its settings are: {', '.join(valid_keys)}."
            )
    if "steps" in changes:
        settings["passes"] = None
    try:
        return _RECIPE_ADAPTER.validate_python(settings | changes)
    except ValidationError as error:
        detail = error.errors()[0]
        # The location starts with the discriminator's value.
        key = str(detail["loc"][1])
        raise TrapdError(f"--set {key}: {detail['msg']} (got {detail['input']!r}).") from None


@cache
def _load_tables() -> dict[str, dict[str, Any]]:
    text = (resources.files("trapd_training") / "recipes.toml").read_text("utf-8")
    return tomlkit.parse(text).unwrap()


def _resolve_settings(name: str) -> dict[str, Any]:
    """Return a recipe's settings, merged over those that it inherits through `like`."""
    table = _load_tables()[name]
    inherited = _resolve_settings(table["like"]) if "like" in table else {}
    return inherited | {key: value for key, value in table.items() if key not in ("about", "like")}


def _parse_override(override: str) -> tuple[str, object]:
    key, separator, text = (part.strip() for part in override.partition("="))
    if not separator:
        raise TrapdError(f"--set expects key=value, such as steps=500; got {override}.")
    key = key.replace("-", "_")
    try:
        return key, tomlkit.value(text).unwrap()
    except ParseError:
        # The shell strips quotes, so bare words are read as strings.
        if text.startswith("["):
            return key, [word.strip() for word in text[1:-1].split(",")]
        return key, text


def _suggest_name(name: str, candidates: Iterable[str]) -> str:
    matches = get_close_matches(name, candidates, n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
