"""Runs a bundle's graphs in torch, so that the daemon's code can use networks that are not yet exported."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from trapd.bundles.bundle import GenericBundle
from trapd.bundles.manifest import BaseManifest, EmbeddingGraph, Graph
from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.head import Head
from trapd.vision.runtimes import InferenceFunction


class TorchRuntime:
    name = "torch"

    def __init__(self, manifest: BaseManifest, networks: Mapping[str, nn.Module], device: str) -> None:
        """`networks` is keyed by role."""
        self._networks_by_file = {graph.file: networks[role] for role, graph in manifest.graphs.items()}
        self._device = device

    def load_graph(self, graph: Graph) -> InferenceFunction:
        return partial(run_in_torch, self._networks_by_file[graph.file].to(self._device))


@dataclass(frozen=True)
class _InMemoryBundle(GenericBundle[BaseManifest]):
    files: Mapping[str, bytes]

    def read_file(self, name: str) -> bytes:
        return self.files[name]


def create_unexported_bundle(
    manifest: BaseManifest, networks: Mapping[str, nn.Module], run_directory: Path
) -> GenericBundle[Any]:
    """Return a bundle that has only the heads of `networks`, for use with a `TorchRuntime`."""
    files = {
        graph.head_file: extract_head(networks[role]).to_bytes()
        for role, graph in manifest.graphs.items()
        if isinstance(graph, EmbeddingGraph)
    }
    return _InMemoryBundle(run_directory, manifest, manifest.name, files)


def extract_head(network: Any) -> Head:
    """Return a classifier's linear head, padded with zeros for the features that it was not trained on."""
    weight = network.get_parameter("head.weight").numpy(force=True)
    bias = network.get_parameter("head.bias").numpy(force=True)
    unused_count = network.embedding_size - weight.shape[1]
    return Head(np.pad(weight, ((0, 0), (0, unused_count))), bias)


@torch.no_grad()
def run_in_torch(network: nn.Module, batch: ImageArray) -> list[Floats]:
    device = next(network.parameters()).device
    outputs = network(torch.tensor(np.ascontiguousarray(batch), device=device))
    if not isinstance(outputs, tuple):
        outputs = (outputs,)
    return [output.numpy(force=True) for output in outputs]
