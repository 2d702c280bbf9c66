"""Decides which FP16 and INT8 variants of its graphs a counter's bundle ships."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import nn

from trapd.bundles.manifest import (
    DETECTOR_ROLE,
    FULL_PRECISION,
    INT8_FALLBACKS,
    CounterManifest,
    RuntimeName,
    SecondStageGraph,
)
from trapd.vision.counter import InsectCounter
from trapd.vision.runtime_selection import find_reference_mismatch
from trapd.vision.runtimes.cpu import CpuRuntime
from trapd_models.center_point import CenterPointDetector
from trapd_models.crop_classifier import SmallCropClassifier
from trapd_models.faster_rcnn import TwoStageDetector
from trapd_training.export.onnx_export import get_variant_file, write_bundle

MAX_METRIC_DROP = 0.005


@dataclass(frozen=True)
class QuantizationTrial:
    runtime: RuntimeName
    quantized_roles: tuple[str, ...]
    # The largest decrease of any metric from its FP32 value.
    metric_drop: float
    matches_reference: bool

    @property
    def is_accepted(self) -> bool:
        return self.matches_reference and self.metric_drop < MAX_METRIC_DROP


def add_variants(
    manifest: CounterManifest, networks: Mapping[str, nn.Module], include_int8: bool
) -> CounterManifest:
    """Return `manifest` with every candidate variant listed. `networks` is keyed by role.

    Only the center-point detector and the small crop classifier are quantized. Faster R-CNN has no variants.
    """
    if isinstance(networks[DETECTOR_ROLE], TwoStageDetector):
        return manifest
    graphs = {}
    for role, graph in manifest.graphs.items():
        variants: dict[RuntimeName, str] = {"tensorrt-fp16": get_variant_file(graph, "tensorrt-fp16")}
        if isinstance(graph, SecondStageGraph):
            # One file serves every runtime, since each copy would add 22 MB.
            variants["tensorrt-fp16"] = graph.file
        if include_int8 and manifest.crop_classifier:
            for runtime, fallback in INT8_FALLBACKS.items():
                if isinstance(networks[role], CenterPointDetector | SmallCropClassifier):
                    variants[runtime] = get_variant_file(graph, runtime)
                else:
                    variants[runtime] = variants.get(fallback, graph.file)
        graphs[role] = graph.model_copy(
            update={"runtimes": ("onnxruntime", "tensorrt"), "variants": variants}
        )
    return manifest.replace_graphs(graphs)


def prune_int8_variants(
    manifest: CounterManifest,
    files: Mapping[str, bytes],
    trial_directory: Path,
    compute_metrics: Callable[[InsectCounter], list[float]],
) -> tuple[CounterManifest, list[QuantizationTrial]]:
    """Return `manifest` with only the INT8 variants that preserve its metrics, and the trials that were run.

    For each INT8 runtime, graphs revert to the fallback precision from last to first, until a trial is
    accepted. ONNX Runtime runs TensorRT's graphs. Trials omit the second stage, which would mask the first
    stage's errors.
    """

    def create_counter(runtime: RuntimeName) -> InsectCounter:
        bundle = write_bundle(manifest, files, trial_directory)
        return InsectCounter(bundle, CpuRuntime(bundle, runtime), fast=True)

    fp32_metrics = np.array(compute_metrics(create_counter(FULL_PRECISION)))
    trials = []
    for runtime, fallback in INT8_FALLBACKS.items():
        quantized_roles = [
            role
            for role, graph in manifest.graphs.items()
            if graph.get_file(runtime) != graph.get_file(fallback)
        ]
        while quantized_roles:
            counter = create_counter(runtime)
            trial = QuantizationTrial(
                runtime,
                tuple(quantized_roles),
                metric_drop=float((fp32_metrics - compute_metrics(counter)).max()),
                matches_reference=not find_reference_mismatch(counter),
            )
            trials.append(trial)
            if trial.is_accepted:
                break
            manifest = _revert_to_fallback(manifest, quantized_roles.pop(), runtime)
        if not quantized_roles:
            manifest = _remove_runtime(manifest, runtime)
    return manifest, trials


def _revert_to_fallback(manifest: CounterManifest, role: str, runtime: RuntimeName) -> CounterManifest:
    graph = manifest.graphs[role]
    variants = graph.variants | {runtime: graph.get_file(INT8_FALLBACKS[runtime])}
    return manifest.replace_graphs({role: graph.model_copy(update={"variants": variants})})


def _remove_runtime(manifest: CounterManifest, runtime: RuntimeName) -> CounterManifest:
    graphs = {}
    for role, graph in manifest.graphs.items():
        variants = {name: file for name, file in graph.variants.items() if name != runtime}
        graphs[role] = graph.model_copy(update={"variants": variants})
    return manifest.replace_graphs(graphs)
