"""Embeds reviewed crops once with each classifier stage, then fits and applies heads on the embeddings."""

from collections.abc import Sequence

import numpy as np

from trapd.adaptation.cross_validation import EXCLUDED, FOLD_COUNT
from trapd.adaptation.embedding_cache import EmbeddingCache
from trapd.adaptation.head_fitting import fit_head
from trapd.bundles.bundle import Bundle
from trapd.bundles.manifest import Label
from trapd.core.records import Crop
from trapd.utils.arrays import Floats, Indices
from trapd.vision.crop_classifier import ClassifierStage, extract_crops, load_stages, run_cascade
from trapd.vision.head import Head, LabelGroups
from trapd.vision.image_io import decode_image
from trapd.vision.normalization import normalize_image
from trapd.vision.runtimes.cpu import CpuRuntime

CROPS_PER_CHUNK = 64


class CropEmbeddings:
    def __init__(
        self,
        bundle: Bundle,
        crops: Sequence[Crop],
        fast: bool,
        thread_count: int,
        augment: bool = True,
        cache: EmbeddingCache | None = None,
    ) -> None:
        """With `fast`, only the first stage predicts. All heads are fitted, since the mode may change."""
        stages = load_stages(bundle, CpuRuntime(bundle, bundle.cpu_runtime, thread_count))
        self._predicting_graphs = [stage.graph for stage in (stages[:1] if fast else stages)]
        self.current_heads = [stage.head for stage in stages]
        self.original_heads = load_original_heads(bundle)
        # For each stage: (crops, views, features). View 0 is the plain crop.
        self._embeddings = [load_embeddings(bundle, stage, crops, augment, cache) for stage in stages]

    def fit_heads(self, labels: Sequence[Label], targets: Indices, rows: Indices) -> list[Head]:
        """Fit each stage's head to `rows`, from the original, so that a withdrawn review has no effect."""
        return [
            fit_head(head, labels, embeddings[rows], targets[rows])
            for head, embeddings in zip(self.original_heads, self._embeddings, strict=True)
        ]

    def predict_labels(self, heads: Sequence[Head], labels: Sequence[Label], rows: Indices) -> Indices:
        def run_stage(index: int, subset: Indices) -> Floats:
            return heads[index].compute_probabilities(self._embeddings[index][rows[subset], 0])

        return LabelGroups(labels).select_labels(run_cascade(self._predicting_graphs, len(rows), run_stage))

    def cross_validate(self, labels: Sequence[Label], targets: Indices, folds: Indices) -> Indices:
        """Return each crop's label as predicted by heads that were fitted to the other folds."""
        predictions = np.full(len(targets), EXCLUDED)
        for fold in range(FOLD_COUNT):
            validation_rows = np.flatnonzero(folds == fold)
            training_rows = np.flatnonzero((folds != fold) & (folds != EXCLUDED))
            if len(validation_rows) and len(training_rows):
                heads = self.fit_heads(labels, targets, training_rows)
                predictions[validation_rows] = self.predict_labels(heads, labels, validation_rows)
        return predictions


def load_original_heads(bundle: Bundle) -> list[Head]:
    """Return each stage's head as it was before any adaptation."""
    manifest = bundle.manifest
    if manifest.adaptation:
        file_names = manifest.adaptation.head_files
    else:
        file_names = [graph.head_file for graph in manifest.classifier_stages]
    return [Head.from_file(bundle, name) for name in file_names]


def load_embeddings(
    bundle: Bundle, stage: ClassifierStage, crops: Sequence[Crop], augment: bool, cache: EmbeddingCache | None
) -> Floats:
    """Return (crops, views, features). Without `augment`, each crop has only its plain view."""

    def embed(selected: Sequence[Crop]) -> Floats:
        return _embed_crops(bundle, stage, selected, augment)

    return cache.load_embeddings(bundle, stage.graph, crops, augment, embed) if cache else embed(crops)


def _embed_crops(bundle: Bundle, stage: ClassifierStage, crops: Sequence[Crop], augment: bool) -> Floats:
    chunks = []
    for start in range(0, len(crops), CROPS_PER_CHUNK):
        views = []
        for crop in crops[start : start + CROPS_PER_CHUNK]:
            image = normalize_image(decode_image(crop.jpeg), crop.px_per_mm, bundle.manifest.flat_field)
            center_px = np.array(image.shape[1::-1]) / 2
            if augment:
                views.append(stage.extract_views(image, crop.px_per_mm, center_px))
            else:
                views.append(extract_crops(image, crop.px_per_mm, center_px[None], stage.graph))
        chunks.append(stage.embed_crops(np.concatenate(views)).reshape(len(views), len(views[0]), -1))
    return np.concatenate(chunks)
