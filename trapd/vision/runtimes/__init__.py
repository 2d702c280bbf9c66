"""The runtimes that execute a bundle's graphs: ONNX Runtime on the CPU, and TensorRT on a GPU."""

from collections.abc import Callable
from typing import Protocol

from trapd.bundles.manifest import Graph
from trapd.errors import TrapdError
from trapd.utils.arrays import Floats, ImageArray

# Maps a batch of images to the graph's outputs, in the graph's order.
InferenceFunction = Callable[[ImageArray], list[Floats]]


class Runtime(Protocol):
    @property
    def name(self) -> str: ...
    def load_graph(self, graph: Graph) -> InferenceFunction: ...


class GpuError(TrapdError):
    pass


class RuntimeUnavailableError(TrapdError):
    """ONNX Runtime cannot run on this computer, whichever the model."""
