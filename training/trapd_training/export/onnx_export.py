"""Exports a network to ONNX, checks the result against torch, and writes bundles."""

import logging
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import ModelProto
from torch import nn
from torch.export import Dim

from trapd.bundles.bundle import GenericBundle, ManifestT, open_bundle_as, serialize_manifest
from trapd.bundles.manifest import (
    INT8_FALLBACKS,
    MANIFEST_FILE,
    DetectorGraph,
    EmbeddingGraph,
    Graph,
    RuntimeName,
    SecondStageGraph,
    SegmenterGraph,
)
from trapd.errors import TrapdError
from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.runtimes.cpu import create_session, get_default_thread_count
from trapd_models.faster_rcnn import TwoStageDetector
from trapd_training.export.quantization import CONVERTERS, compress_weights
from trapd_training.export.torch_runtime import extract_head, run_in_torch

# The newest that TensorRT 10.3 and ONNX Runtime 1.20 both read without conversion.
OPSET_VERSION = 18
# Relative to an output's largest value. A different summation order causes about 1% of this error.
MAX_RELATIVE_ERROR = 1e-3
COMPARED_PROPOSAL_COUNT = 100


class ReferenceOutput(NamedTuple):
    """An input batch, and the outputs that torch computes for it."""

    batch: ImageArray
    outputs: list[Floats]


class ExportMismatchError(TrapdError):
    """An ONNX graph does not reproduce its torch network."""


def export_graph(
    graph: Graph,
    network: nn.Module,
    calibration_batches: Sequence[ImageArray],
    reference_outputs: Iterable[ReferenceOutput] = (),
) -> dict[str, bytes]:
    """Return the files of `graph` by name: its ONNX model, the variants that it lists, and its head.

    `calibration_batches` set the INT8 ranges. The model must reproduce `reference_outputs`.
    """
    model = _export_network(graph, network)
    _check_outputs(network, model.SerializeToString(), reference_outputs)
    if isinstance(graph, SecondStageGraph):
        model = compress_weights(model)
    files = {graph.file: model.SerializeToString()}
    for runtime, convert in CONVERTERS.items():
        if _has_variant_file(graph, runtime):
            files[get_variant_file(graph, runtime)] = convert(model, calibration_batches).SerializeToString()
    if isinstance(graph, EmbeddingGraph):
        files[graph.head_file] = extract_head(network).to_bytes()
    return files


def get_variant_file(graph: Graph, runtime: RuntimeName) -> str:
    """Return the name of the file that holds `graph` as converted for `runtime`."""
    return f"{Path(graph.file).stem}.{runtime}.onnx"


def requires_calibration(graph: Graph) -> bool:
    return any(_has_variant_file(graph, runtime) for runtime in INT8_FALLBACKS)


def write_bundle(
    manifest: ManifestT, files: Mapping[str, bytes], directory: Path
) -> GenericBundle[ManifestT]:
    """Write the `files` that `manifest` lists, delete the other `files`, and open the bundle."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if name in manifest.files:
            (directory / name).write_bytes(content)
        else:
            (directory / name).unlink(missing_ok=True)
    (directory / MANIFEST_FILE).write_bytes(serialize_manifest(manifest, files))
    return open_bundle_as(type(manifest), directory)


def check_against_torch(network: nn.Module, model_bytes: bytes, batches: Sequence[ImageArray]) -> None:
    """Raise ExportMismatchError unless the ONNX model and `network` agree on `batches`."""
    references = (ReferenceOutput(batch, run_in_torch(network, batch)) for batch in batches)
    _check_outputs(network, model_bytes, references)


def _has_variant_file(graph: Graph, runtime: RuntimeName) -> bool:
    return get_variant_file(graph, runtime) in graph.variants.values()


def _export_network(graph: Graph, network: nn.Module) -> ModelProto:
    if isinstance(graph, DetectorGraph | SegmenterGraph):
        output_names = ["boxes", "scores"] if isinstance(graph, DetectorGraph) else ["probabilities"]
        unit_px = graph.size_multiple_px
        dynamic_axes = {1: unit_px * Dim("rows"), 2: unit_px * Dim("columns")}
        return _trace_network(network, (1, 4 * unit_px, 6 * unit_px), dynamic_axes, output_names)
    height_px, width_px = graph.shape_profile.minimum[1:3]
    if graph.batch_limit == 1:
        # A static shape is traced in half the time.
        return _trace_network(network, (1, height_px, width_px), {}, ["embeddings"])
    return _trace_network(network, (2, height_px, width_px), {0: Dim("crops")}, ["embeddings"])


def _trace_network(
    network: nn.Module, shape: tuple[int, int, int], dynamic_axes: dict[int, Dim], output_names: list[str]
) -> ModelProto:
    """Export `network` for inputs of (batch, height, width) `shape`, and check it on a larger input."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        # The exporter warns of deprecations within torch itself.
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            network.eval(),
            (torch.from_numpy(_generate_noise(shape)),),
            input_names=["pixels"],
            output_names=output_names,
            dynamic_shapes=(dynamic_axes,),
            opset_version=OPSET_VERSION,
            # Folds batch normalization into convolutions, which quantization and `--from` rely on.
            optimize=True,
            verbose=False,
        )
    assert program is not None
    model: ModelProto = program.model_proto
    _strip_metadata(model)
    doubled_shape = tuple(2 * size if axis in dynamic_axes else size for axis, size in enumerate(shape))
    check_against_torch(network, model.SerializeToString(), [_generate_noise(doubled_shape)])
    return model


def _strip_metadata(model: ModelProto) -> None:
    """Remove the exporter's stack traces, which contain paths of the training machine."""
    graph: Any = model.graph
    tensors = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
    for message in (model, graph, *graph.node, *tensors):
        message.ClearField("metadata_props")


def _generate_noise(shape: tuple[int, ...]) -> ImageArray:
    return np.random.default_rng(0).integers(96, 160, (*shape, 3), np.uint8)


def _check_outputs(network: nn.Module, model_bytes: bytes, references: Iterable[ReferenceOutput]) -> None:
    infer = create_session(model_bytes, get_default_thread_count())
    for batch, expected in references:
        actual = infer(batch)
        if isinstance(network, TwoStageDetector):
            error = _compute_proposal_error(expected, actual)
        else:
            error = max(map(_compute_relative_error, expected, actual))
        # Negated, so that NaN fails.
        if not error <= MAX_RELATIVE_ERROR:
            raise ExportMismatchError(
                f"The ONNX model differs from torch by {error:.2%} of its largest output; "
                f"the limit is {MAX_RELATIVE_ERROR:.2%}."
            )


def _compute_relative_error(expected: Floats, actual: Floats) -> float:
    if expected.shape != actual.shape:
        return 1
    return float(np.abs(actual - expected).max() / np.abs(expected).max(initial=1))


def _compute_proposal_error(expected: Sequence[Floats], actual: Sequence[Floats]) -> float:
    """Return the 90th percentile of the distance from each top expected proposal to the nearest actual one.

    Tied proposals may be reordered, or suppress each other in the opposite order.
    """
    box_scale = np.abs(expected[0]).max(initial=1)
    expected_rows, actual_rows = (
        np.hstack([boxes[0] / box_scale, scores[0]]) for boxes, scores in (expected, actual)
    )
    top_rows = expected_rows[np.argsort(-expected_rows[:, 4:].sum(axis=1))[:COMPARED_PROPOSAL_COUNT]]
    distances = np.abs(top_rows[:, None] - actual_rows).max(axis=2)
    return float(np.quantile(distances.min(axis=1), 0.9))
