"""The contents of `run.json`: a run's request, its bundle's manifest, and its images.

A field's alias, where it has one, is its key in that file.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trapd.bundles.manifest import (
    CROP_CLASSIFIER_ROLE,
    DETECTOR_ROLE,
    ClassifierManifest,
    CounterManifest,
    Label,
    SegmenterManifest,
)
from trapd.core.labels import OTHER_GROUP, PLANTHOPPER_GROUP, SubjectInfo
from trapd.errors import TrapdError, format_validation_error
from trapd.utils.filesystem import write_atomically
from trapd_training.datasets.schema import AbsolutePath, DatasetSpec, ImageRecord
from trapd_training.recipes import ClassifierRecipe, CounterRecipe, FineTuneRecipe, Recipe

RUN_FILE = "run.json"
# Where `export` writes the bundle by default, within the run directory.
BUNDLE_DIRECTORY = "bundle"
RunManifest = CounterManifest | ClassifierManifest | SegmenterManifest


class RunConflictError(TrapdError):
    """A directory has checkpoints of a different run."""


class _StoredModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True)


class TrainingRequest(_StoredModel):
    name: str
    recipe_name: str
    recipe: Recipe
    dataset_spec: Annotated[DatasetSpec, Field(alias="source")]
    pretrained: bool = True
    # The bundle that supplies a counter's initial weights. None means the starter.
    initial_bundle: Annotated[AbsolutePath | None, Field(alias="start")] = None
    pest_labels: Annotated[tuple[str, ...], Field(alias="pests")] = ()
    # Empty if the user named none.
    pest_group: str = PLANTHOPPER_GROUP
    # The groups and names from `--label-table`.
    taxonomy: dict[str, SubjectInfo] = Field(default={}, exclude_if=lambda taxonomy: not taxonomy)

    @property
    def weight_source(self) -> Literal["random", "bundle", "imagenet"]:
        """Where the initial weights come from. A second stage that the bundle lacks starts from DINOv2."""
        if not self.pretrained:
            return "random"
        if isinstance(self.recipe, FineTuneRecipe):
            return "bundle"
        return self.recipe.initial_weights if isinstance(self.recipe, CounterRecipe) else "imagenet"


class TrainingRun(_StoredModel):
    request: TrainingRequest
    manifest: Annotated[RunManifest, Field(discriminator="kind")]
    train_paths: Annotated[tuple[Path, ...], Field(alias="trained_on")]
    validation_paths: Annotated[tuple[Path, ...], Field(alias="held_out")]
    # Prevents resuming with other training images or labels.
    label_digest: Annotated[str, Field(alias="digest")]

    @classmethod
    def load(cls, run_directory: Path) -> "TrainingRun":
        path = run_directory / RUN_FILE
        try:
            return cls.model_validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise TrapdError(
                f"{run_directory} is not a run directory of `trapd-train fit`: it has no {RUN_FILE}."
            ) from None
        except ValidationError as error:
            raise TrapdError(f"{path} is corrupt ({format_validation_error(error)}).") from None

    @property
    def trained_roles(self) -> list[str]:
        """The roles that have a checkpoint. A classifier recipe keeps the initial bundle's detector."""
        if isinstance(self.request.recipe, FineTuneRecipe):
            return [CROP_CLASSIFIER_ROLE]
        roles = list(self.manifest.graphs)
        if isinstance(self.request.recipe, ClassifierRecipe):
            return [role for role in roles if role != DETECTOR_ROLE]
        return roles

    def save_to_directory(self, run_directory: Path) -> None:
        """Write `run.json`. An existing run may be replaced only if it is equal or has no checkpoint."""
        if (run_directory / RUN_FILE).exists() and any(run_directory.glob("*.pt")):
            differences = self._list_differences(TrainingRun.load(run_directory))
            if differences:
                raise RunConflictError(
                    f"{run_directory} contains a run that differs in: {', '.join(differences)}. "
                    "Remove it, or choose another directory."
                )
        write_atomically(run_directory / RUN_FILE, self.model_dump_json(indent=1).encode())

    def _list_differences(self, other: "TrainingRun") -> list[str]:
        """Return the keys of the request that differ; failing that, what differs in consequence."""
        keys = [
            field.alias or name
            for name, field in TrainingRequest.model_fields.items()
            if getattr(self.request, name) != getattr(other.request, name)
        ]
        # The default is stored as an empty string or as its name. Only its effect on the labels matters.
        if "pest_group" in keys and self.manifest.labels == other.manifest.labels:
            keys.remove("pest_group")
        if keys:
            return keys
        if self.label_digest != other.label_digest:
            return ["images or labels"]
        return ["initial bundle"] if self.manifest != other.manifest else []


def list_pest_labels(labels: Sequence[Label]) -> list[str]:
    return [label.name for label in labels if label.group != OTHER_GROUP]


def compute_label_digest(records: Sequence[ImageRecord]) -> str:
    digest = hashlib.sha256()
    for record in records:
        digest.update(ascii((record.path, record.labels, record.px_per_mm)).encode())
        digest.update(record.boxes_px.tobytes())
        if record.mask_path:
            digest.update(record.mask_path.read_bytes())
    return digest.hexdigest()[:16]
