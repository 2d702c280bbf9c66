"""ONNX Runtime on the CPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import cv2

from trapd.bundles.bundle import AnyBundle
from trapd.bundles.manifest import Graph, RuntimeName, SecondStageGraph
from trapd.errors import TrapdError
from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.runtimes import InferenceFunction
from trapd.vision.runtimes.onnxruntime_loader import load_onnxruntime

# The graphs are too small to keep more cores busy.
MAX_THREAD_COUNT = 4
_LOG_ERRORS_ONLY = 3


def get_default_thread_count() -> int:
    # ONNX Runtime's default counts the host's cores, including those outside this process's affinity.
    return min(len(os.sched_getaffinity(0)), MAX_THREAD_COUNT)


@dataclass(frozen=True)
class CpuRuntime:
    bundle: AnyBundle
    name: RuntimeName
    thread_count: int = field(default_factory=get_default_thread_count)

    def load_graph(self, graph: Graph) -> InferenceFunction:
        content = self.bundle.read_graph(graph, self.name)
        with self._translate_errors(graph):
            infer = create_session(content, self.thread_count, isinstance(graph, SecondStageGraph))

        def infer_batch(batch: ImageArray) -> list[Floats]:
            with self._translate_errors(graph):
                return infer(batch)

        return infer_batch

    @contextmanager
    def _translate_errors(self, graph: Graph) -> Iterator[None]:
        ort = load_onnxruntime().capi.onnxruntime_pybind11_state
        try:
            yield
        # ONNX Runtime's exceptions have no common base class.
        except (
            ort.Fail,
            ort.InvalidArgument,
            ort.InvalidGraph,
            ort.InvalidProtobuf,
            ort.NotImplemented,
        ) as error:
            reason = " ".join(str(error).split())[:200]
            raise TrapdError(
                f"{self.bundle.directory}: {graph.get_file(self.name)} does not run as its manifest "
                f"describes ({reason}). Export the bundle again."
            ) from error


def create_session(content: bytes, thread_count: int, dequantize_weights: bool = False) -> InferenceFunction:
    """Load an ONNX graph. `dequantize_weights` converts its INT8 weights to floats once, at loading."""
    onnxruntime = load_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Otherwise one graph's idle threads spin on the cores that the next graph needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The batch size differs from frame to frame, so planning memory for each shape only costs time.
    options.enable_mem_pattern = False
    if dequantize_weights:
        # The default fuses them into kernels that also quantize activations: slower here, with 3% error.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.log_severity_level = _LOG_ERRORS_ONLY
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    (graph_input,) = session.get_inputs()
    input_name = graph_input.name
    has_four_channels = graph_input.shape[-1] == 4

    def infer_batch(batch: ImageArray) -> list[Floats]:
        if has_four_channels:
            batch = add_alpha_channel(batch)
        outputs: list[Floats] = session.run(None, {input_name: batch})
        return outputs

    return infer_batch


def add_alpha_channel(batch: ImageArray) -> ImageArray:
    stacked = batch.reshape(-1, *batch.shape[2:])
    return cv2.cvtColor(stacked, cv2.COLOR_BGR2BGRA).reshape(*batch.shape[:3], 4)
