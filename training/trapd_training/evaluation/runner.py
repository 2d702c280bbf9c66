"""Selects the images to evaluate a model on, and runs the evaluation for the model's kind."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from trapd.bundles.bundle import Bundle, GenericBundle
from trapd.bundles.manifest import BaseManifest, ClassifierManifest
from trapd.errors import TrapdError
from trapd.vision.counter import InsectCounter
from trapd.vision.runtimes import Runtime
from trapd_training.datasets.loader import load_dataset
from trapd_training.datasets.schema import Dataset, DatasetKind, DatasetSpec, ImageRecord, Split
from trapd_training.evaluation.classification import build_classification_report, predict_classes
from trapd_training.evaluation.crops import build_crop_table, classify_crops
from trapd_training.evaluation.detection import build_detection_report
from trapd_training.evaluation.metrics import validate_tag
from trapd_training.evaluation.predictions import predict_windows
from trapd_training.evaluation.segmentation import evaluate_segmenter
from trapd_training.report import ReportSection

SplitSelection = Literal["val", "test", "train", "all"]
# By the kind of bundle.
DATASET_KINDS: dict[str, DatasetKind] = {"counter": "boxes", "classifier": "classes", "segmenter": "masks"}


def evaluate_model(
    bundle: GenericBundle[Any],
    runtime: Runtime,
    records: Sequence[ImageRecord],
    tag: str = "set",
    frame_mm: float | None = None,
) -> list[ReportSection]:
    """Return the evaluation report, grouped by `tag`. `frame_mm` applies only to a counter."""
    validate_tag(records, tag)
    if bundle.manifest.kind == "counter":
        return _evaluate_counter(bundle, runtime, records, tag, frame_mm)
    if bundle.manifest.kind == "classifier":
        return build_classification_report(predict_classes(bundle, runtime, records), tag)
    return evaluate_segmenter(bundle, runtime, records, tag)


def _evaluate_counter(
    bundle: Bundle, runtime: Runtime, records: Sequence[ImageRecord], tag: str, frame_mm: float | None
) -> list[ReportSection]:
    sections: list[ReportSection] = []
    if plates := [record for record in records if not record.is_crop]:
        sections += build_detection_report(
            predict_windows(bundle, runtime, plates, frame_mm), bundle.manifest, tag
        )
    if crops := [record for record in records if record.is_crop]:
        predictions = {bundle.id: classify_crops(InsectCounter(bundle, runtime), crops)}
        for value in sorted({crop.tags[tag] for crop in crops}):
            subset = [crop for crop in crops if crop.tags[tag] == value]
            sections.append(build_crop_table(f"Crops of {value}", subset, predictions, bundle.metadata))
    return sections


def load_run_records(
    spec: DatasetSpec, train_paths: Iterable[Path], validation_paths: Iterable[Path]
) -> tuple[list[ImageRecord], list[ImageRecord]]:
    """Return a run's training and validation records, without the images that no longer exist."""
    record_by_path = {record.path: record for record in load_dataset(spec).records}
    train_records = [record_by_path[path] for path in train_paths if path in record_by_path]
    validation_records = [record_by_path[path] for path in validation_paths if path in record_by_path]
    return train_records, validation_records


def load_evaluation_dataset(
    manifest: BaseManifest, spec: DatasetSpec, run_spec: DatasetSpec | None
) -> Dataset:
    """Load `spec`, with the model's label columns or mask labels as defaults.

    `run_spec` is the dataset that the model was trained on, if its run is known.
    """
    if manifest.kind == "segmenter" and not spec.mask_labels:
        spec = spec.model_copy(update={"mask_labels": tuple(manifest.label_names)})
    elif isinstance(manifest, ClassifierManifest) and not spec.label_columns:
        label_columns = run_spec.label_columns if run_spec else manifest.attributes
        spec = spec.model_copy(update={"label_columns": label_columns})
    dataset = load_dataset(spec)
    expected_kind = DATASET_KINDS[manifest.kind]
    if dataset.kind != expected_kind:
        raise TrapdError(
            f"A {manifest.kind} is evaluated on {expected_kind}, but the dataset has {dataset.kind}."
        )
    if dataset.kind == "masks" and list(dataset.labels) != manifest.label_names:
        raise TrapdError(
            f"The masks have the labels {', '.join(dataset.labels)}; expected the model's labels, in order: "
            f"{', '.join(manifest.label_names)}."
        )
    return dataset


def select_records(
    dataset: Dataset,
    requested_split: SplitSelection | None,
    train_paths: Collection[Path] | None = None,
    validation_paths: Collection[Path] = (),
) -> tuple[list[ImageRecord], list[str]]:
    """Return the records to evaluate, and notes about them for the report.

    The default is the validation split or, if there is none, every image that the run did not train on.
    The run's own split overrides the dataset's. `train_paths` is None if the run is unknown.
    """
    real_paths = {record: record.path.resolve() for record in dataset.records}
    real_train_paths = {path.resolve() for path in train_paths or ()}
    real_validation_paths = {path.resolve() for path in validation_paths}
    trained_records = {record for record, path in real_paths.items() if path in real_train_paths}

    def get_split(record: ImageRecord) -> Split | None:
        if record in trained_records:
            return "train"
        return "val" if real_paths[record] in real_validation_paths else record.split

    selection = requested_split
    if not selection and any(get_split(record) == "val" for record in dataset.records):
        selection = "val"
    if selection:
        records = [record for record in dataset.records if selection in (get_split(record), "all")]
        if not records:
            raise TrapdError(f"No image is in the split {selection!r}. Pass other images, or --split all.")
    else:
        records = [record for record in dataset.records if record not in trained_records]
        if not records:
            raise TrapdError(
                "The model was trained on all of these images. Pass other images, or --split all."
            )

    summary = f"Evaluated {len(records)} of {len(dataset.records)} images"
    notes = [f"{summary}: {selection}." if selection else f"{summary}."]
    if train_paths is None:
        leaked_count = sum(record.split == "train" for record in records)
    else:
        leaked_count = len(trained_records.intersection(records))
    if leaked_count:
        notes.append(f"{leaked_count} of them are training images, which inflate a trained model's metrics.")
    if not trained_records:
        # The dataset may have been moved since training.
        train_names = {path.name for path in real_train_paths}
        if same_name_count := sum(record.path.name in train_names for record in records):
            notes.append(
                f"{same_name_count} of them have the file names of training images. "
                "If they are the same images, the metrics are inflated."
            )
    return records, notes
