"""Loads a bundle's weights into torch. In ONNX, each batch normalization is folded into its convolution."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from trapd.bundles.bundle import Bundle
from trapd.bundles.manifest import SECOND_STAGE_ROLE, CropClassifierGraph
from trapd.errors import TrapdError
from trapd.vision.head import Head
from trapd_models.crop_classifier import LargeCropClassifier, SmallCropClassifier

CropNetwork = SmallCropClassifier | LargeCropClassifier


class _FoldedConvolution(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


@torch.no_grad()
def load_graph_weights(network: nn.Module, bundle: Bundle, role: str) -> None:
    """Load the graph `role`, so that `network` computes the same outputs in evaluation mode."""
    sources = _read_convolutions(bundle, role) if role in bundle.manifest.graphs else []
    targets = _list_convolutions(network)
    if [source.weight.shape for source in sources] != [
        convolution.weight.shape for convolution, _ in targets
    ]:
        raise _create_architecture_error(bundle, role)
    for source, (convolution, batch_norm) in zip(sources, targets, strict=True):
        convolution.weight.copy_(source.weight)
        bias = convolution.bias
        if batch_norm is not None:
            # Reduce the normalization to the addition of its bias.
            batch_norm.reset_parameters()
            batch_norm.weight.fill_((1 + batch_norm.eps) ** 0.5)
            bias = batch_norm.bias
        if source.bias is not None and bias is not None:
            bias.copy_(source.bias)


def load_second_stage_weights(network: LargeCropClassifier, bundle: Bundle) -> None:
    """Load the backbone. The exporter keeps each parameter's name, except for the matrices of `MatMul`."""
    graph = _read_graph(bundle, SECOND_STAGE_ROLE)
    tensors = _read_tensors(graph)
    matrices = [
        (tensors[f"{node.input[1]}.int8"] * tensors[f"{node.input[1]}.scale"]).T
        for node in graph.node
        if node.op_type == "MatMul" and f"{node.input[1]}.int8" in tensors
    ]
    layer_names = [name for name, layer in network.backbone.named_modules() if isinstance(layer, nn.Linear)]
    try:
        tensors |= {
            f"backbone.{name}.weight": matrix for name, matrix in zip(layer_names, matrices, strict=True)
        }
        network.backbone.load_state_dict(
            {name: tensors[f"backbone.{name}"] for name in network.backbone.state_dict()}
        )
    except (KeyError, ValueError, RuntimeError):
        raise _create_architecture_error(bundle, SECOND_STAGE_ROLE) from None


@torch.no_grad()
def replace_graph_weights(network: nn.Module, bundle: Bundle, role: str) -> onnx.ModelProto:
    """Return the bundle's graph `role` with the weights of `network`: the inverse of `load_graph_weights`."""
    model = onnx.load_from_string(bundle.read_file(bundle.manifest.graphs[role].file))
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.op_type == "Conv"]
    for node, (convolution, batch_norm) in zip(nodes, _list_convolutions(network), strict=True):
        folded = fuse_conv_bn_eval(convolution, batch_norm) if batch_norm else convolution
        for name, parameter in zip(node.input[1:], folded.parameters(), strict=True):
            tensors[name].CopyFrom(numpy_helper.from_array(parameter.numpy(force=True), name))
    return model


def load_head_weights(network: CropNetwork, labels: Sequence[str], bundle: Bundle, role: str) -> None:
    graph = bundle.manifest.graphs[role]
    assert isinstance(graph, CropClassifierGraph)
    copy_head_weights(network, labels, Head.from_bundle(bundle, graph), bundle.manifest.label_names)


@torch.no_grad()
def copy_head_weights(
    network: CropNetwork, labels: Sequence[str], head: Head, head_labels: Sequence[str]
) -> None:
    """Copy the row of each label that `head` has. A new label starts from the mean of all its rows."""
    for index, label in enumerate(labels):
        rows = [head_labels.index(label)] if label in head_labels else list(range(len(head_labels)))
        network.head.weight[index] = torch.tensor(head.weight[rows, : network.head.in_features].mean(axis=0))
        network.head.bias[index] = float(head.bias[rows].mean())


@torch.no_grad()
def unfold_batch_norms(network: nn.Module, images: Tensor) -> None:
    """Give each batch normalization the statistics of `images`, and a scale and shift that cancel them.

    Training normalizes by batch statistics, which would otherwise destroy the loaded features.
    """

    def set_statistics(layer: Any, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        layer.running_mean = mean
        layer.running_var = variance
        layer.weight.copy_((variance + layer.eps).sqrt())
        layer.bias += mean

    batch_norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    hooks = [layer.register_forward_pre_hook(set_statistics) for layer in batch_norms]
    network.eval()(images)
    for hook in hooks:
        hook.remove()


def _create_architecture_error(bundle: Bundle, role: str) -> TrapdError:
    return TrapdError(
        f"{bundle.directory} has no `{role}` graph with the starter's architecture, "
        "so training cannot start from it."
    )


def _read_graph(bundle: Bundle, role: str) -> onnx.GraphProto:
    return onnx.load_from_string(bundle.read_file(bundle.manifest.graphs[role].file)).graph


def _read_tensors(graph: onnx.GraphProto) -> dict[str, Tensor]:
    return {tensor.name: torch.tensor(numpy_helper.to_array(tensor)) for tensor in graph.initializer}


def _read_convolutions(bundle: Bundle, role: str) -> list[_FoldedConvolution]:
    graph = _read_graph(bundle, role)
    tensors = _read_tensors(graph)
    return [
        _FoldedConvolution(*(tensors[name] for name in node.input[1:]))
        for node in graph.node
        if node.op_type == "Conv"
    ]


def _list_convolutions(network: nn.Module) -> list[tuple[nn.Conv2d, nn.BatchNorm2d | None]]:
    """Return each convolution, with the batch normalization that follows it, if any."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
    return [
        (layer, next_layer if isinstance(next_layer, nn.BatchNorm2d) else None)
        for layer, next_layer in zip(layers, [*layers[1:], None], strict=True)
        if isinstance(layer, nn.Conv2d)
    ]
