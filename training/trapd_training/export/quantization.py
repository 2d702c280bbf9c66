"""Converts an FP32 ONNX model to FP16 or INT8 for each faster runtime."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from trapd.bundles.manifest import RuntimeName
from trapd.utils.arrays import ImageArray
from trapd.vision.runtimes.cpu import add_alpha_channel


def convert_to_tensorrt_fp16(model: ModelProto, _batches: Sequence[ImageArray]) -> ModelProto:
    """Convert the backbone only. FP16 would round box coordinates to whole pixels."""
    backbone_names = {node.name for node in _find_backbone_nodes(model.graph)}
    fp32_names = [node.name for node in model.graph.node if node.name not in backbone_names]
    converted = OnnxModel(
        convert_float_to_float16(deepcopy(model), keep_io_types=True, node_block_list=fp32_names)
    )
    converted.remove_cascaded_cast_nodes()
    converted.remove_useless_cast_nodes()
    converted.topological_sort()
    result: ModelProto = converted.model
    # The converter leaves stale types here.
    del result.graph.value_info[:]
    return result


def convert_to_tensorrt_int8(model: ModelProto, batches: Sequence[ImageArray]) -> ModelProto:
    """Insert Q/DQ nodes as TensorRT requires: signed, symmetric, on layer inputs only, with float biases."""
    stems = _find_stem_convolutions(model.graph)
    op_types = ["Conv", "Add"]
    nodes = [
        node for node in _find_backbone_nodes(model.graph) if node.op_type in op_types and node not in stems
    ]
    return _quantize_nodes(
        model,
        batches,
        nodes,
        activation_type=quantization.QuantType.QInt8,
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": op_types,
        },
    )


def convert_to_cpu_int8(model: ModelProto, batches: Sequence[ImageArray]) -> ModelProto:
    """Quantize for ONNX Runtime. The result takes images with four channels."""
    model = _pad_input_channels(model)
    batches = [add_alpha_channel(batch) for batch in batches]
    cast, transpose = model.graph.node[:2]
    stem_inputs = [stem.input[0] for stem in _find_stem_convolutions(model.graph)]
    if stem_inputs != [transpose.output[0]]:
        return quantize_to_qoperators(model, batches, {})
    # The stem reads unscaled pixels, so their quantized form is the input's own bytes.
    identity = {"scale": np.array(1, np.float32), "zero_point": np.array(0, np.uint8)}
    quantized = quantize_to_qoperators(model, batches, {transpose.output[0]: [identity]})
    _remove_input_round_trip(quantized.graph, cast.output[0], transpose.output[0])
    return quantized


def quantize_to_qoperators(
    model: ModelProto, batches: Sequence[ImageArray], tensor_overrides: dict[str, Any]
) -> ModelProto:
    """Replace the backbone's nodes by ONNX Runtime's integer operators."""
    return _quantize_nodes(
        model,
        batches,
        _find_backbone_nodes(model.graph),
        activation_type=quantization.QuantType.QUInt8,
        quant_format=quantization.QuantFormat.QOperator,
        # With full 8-bit weights, x86 processors without VNNI overflow.
        reduce_range=True,
        extra_options={"TensorQuantOverrides": tensor_overrides},
    )


def compress_weights(model: ModelProto) -> ModelProto:
    """Store each MatMul's weights as INT8 with a scale per column: a quarter of the size, for any runtime."""
    model = deepcopy(model)
    graph = model.graph
    weight_names = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    matrices = [
        tensor for tensor in graph.initializer if tensor.name in weight_names and len(tensor.dims) == 2
    ]
    for tensor in matrices:
        name = tensor.name
        weights = numpy_helper.to_array(tensor)
        scales = np.maximum(np.abs(weights).max(axis=0) / 127, 1e-12).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(np.round(weights / scales).astype(np.int8), f"{name}.int8"))
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}.scale"))
        inputs = [f"{name}.int8", f"{name}.scale"]
        dequantize = helper.make_node("DequantizeLinear", inputs, [name], f"{name}.dequantize", axis=1)
        graph.node.insert(0, dequantize)
    del graph.value_info[:]
    return model


# Each takes a model and its calibration batches.
CONVERTERS: dict[RuntimeName, Callable[[ModelProto, Sequence[ImageArray]], ModelProto]] = {
    "tensorrt-int8": convert_to_tensorrt_int8,
    "tensorrt-fp16": convert_to_tensorrt_fp16,
    "onnxruntime-int8": convert_to_cpu_int8,
}


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, input_name: str, batches: Sequence[ImageArray]) -> None:
        self._feeds = ({input_name: batch} for batch in batches)

    def get_next(self) -> dict[str, ImageArray] | None:
        return next(self._feeds, None)


def _quantize_nodes(
    model: ModelProto, batches: Sequence[ImageArray], nodes: Iterable[NodeProto], **options: Any
) -> ModelProto:
    """Apply static, per-channel quantization to `nodes`. `options` are those of `quantize_static`."""
    reader = _CalibrationReader(model.graph.input[0].name, batches)
    node_names = [node.name for node in nodes]
    with tempfile.TemporaryDirectory() as temp_directory:
        path = Path(temp_directory, "graph.onnx")
        onnx.save(model, path)
        quantization.quantize_static(
            path, path, reader, per_channel=True, nodes_to_quantize=node_names, **options
        )
        return onnx.load(path)


def _find_reachable_nodes(graph: GraphProto, upstream: bool = False) -> list[NodeProto]:
    """Return the convolutions, and each node that their values flow to (or, if `upstream`, flow from)."""
    reached_tensors: set[str] = set()
    reached_nodes = []
    for node in reversed(graph.node) if upstream else graph.node:
        sources = node.output if upstream else node.input
        targets = node.input if upstream else node.output
        if node.op_type == "Conv" or (node.op_type != "Shape" and reached_tensors.intersection(sources)):
            reached_tensors.update(targets)
            reached_nodes.append(node)
    return reached_nodes


def _find_backbone_nodes(graph: GraphProto) -> list[NodeProto]:
    """Return the convolutions and the nodes between them.

    A final convolution is excluded, since its output channels differ in scale.
    """
    upstream_names = {node.name for node in _find_reachable_nodes(graph, upstream=True)}
    nodes = [
        node for node in _find_reachable_nodes(graph) if node.name in upstream_names or node.op_type == "Relu"
    ]
    return nodes[:-1] if nodes[-1].op_type == "Conv" else nodes


def _find_stem_convolutions(graph: GraphProto) -> list[NodeProto]:
    """Return the convolutions that no other convolution precedes."""
    feature_names = {output for node in _find_reachable_nodes(graph) for output in node.output}
    return [node for node in graph.node if node.op_type == "Conv" and node.input[0] not in feature_names]


def _pad_input_channels(model: ModelProto) -> ModelProto:
    """Add a fourth input channel with zero weights. Fast integer convolution needs a multiple of four."""
    model = deepcopy(model)
    graph = model.graph
    graph.input[0].type.tensor_type.shape.dim[3].dim_value = 4
    del graph.value_info[:]
    weight_names = {stem.input[1] for stem in _find_stem_convolutions(graph)}
    for tensor in graph.initializer:
        if tensor.name in weight_names:
            padded = np.pad(numpy_helper.to_array(tensor), [(0, 0), (0, 1), (0, 0), (0, 0)])
            tensor.CopyFrom(numpy_helper.from_array(padded, tensor.name))
    return model


def _remove_input_round_trip(graph: GraphProto, cast_output: str, transpose_output: str) -> None:
    """Replace Cast, Transpose and QuantizeLinear by the Transpose alone, which gives the same bytes."""
    cast = next(node for node in graph.node if cast_output in node.output)
    transpose = next(node for node in graph.node if transpose_output in node.output)
    quantize = next(
        node for node in graph.node if transpose_output in node.input and node.op_type == "QuantizeLinear"
    )
    transpose.input[0] = cast.input[0]
    transpose.output[0] = quantize.output[0]
    graph.node.remove(cast)
    graph.node.remove(quantize)
    del graph.value_info[:]
