"""A fake of the TensorRT API that trapd calls, on ONNX Runtime. A test checks it against the real bindings.

FAKE_GPU_FAULT injects one fault, and each build appends a line to the file FAKE_GPU_BUILD_LOG.
"""

import os
import pickle
import signal
from enum import IntEnum
from itertools import count

import numpy as np
import onnxruntime
from fake_cuda import STREAM, device_buffers, pending_operations

__version__ = os.environ.get("FAKE_GPU_VERSION", "10.3.0")
_FAULT = os.environ.get("FAKE_GPU_FAULT")
_EXECUTION_COUNTER = count()
# The factor by which a fault multiplies an output.
_OUTPUT_FACTORS = {
    ("low-scores", "scores"): 0.8,
    ("false-negatives", "scores"): 0.3,
    ("wrong-labels", "embeddings"): -1,
    ("overflow", "scores"): np.nan,
}
DataType = IntEnum("DataType", "FLOAT UINT8")
MemoryPoolType = IntEnum("MemoryPoolType", "WORKSPACE")
NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
TensorIOMode = IntEnum("TensorIOMode", "INPUT OUTPUT")


class Logger:
    ERROR = 1

    def __init__(self, min_severity): ...


class ITensor:
    name = "pixels"


class INetworkDefinition:
    def get_input(self, index):
        return ITensor()


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, model):
        self._network._graph = model
        return True


class IOptimizationProfile:
    def set_shape(self, input, min, opt, max):
        self._limits = min, max


class IBuilderConfig:
    def set_memory_pool_limit(self, pool, pool_size): ...

    def add_optimization_profile(self, profile):
        self._limits = profile._limits


class Builder:
    def __init__(self, logger): ...

    def create_network(self, flags):
        return INetworkDefinition()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        if _FAULT == "builder-crash" or (
            _FAULT == "int8-build-failure" and b"QuantizeLinear" in network._graph
        ):
            os.kill(os.getpid(), signal.SIGKILL)
        with open(os.environ["FAKE_GPU_BUILD_LOG"], "a") as build_log:  # noqa: PTH123
            print("built", file=build_log)
        return pickle.dumps((network._graph, config._limits, _FAULT == "rejected-engine"))


class Runtime:
    def __init__(self, logger): ...

    def deserialize_cuda_engine(self, serialized_engine):
        graph, limits, is_rejected = pickle.loads(serialized_engine)
        return None if is_rejected else ICudaEngine(graph, limits)


class ICudaEngine:
    def __init__(self, *graph_and_limits):
        graph, self._limits = graph_and_limits
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(graph, options)
        self._names = ["pixels", *(output.name for output in self._session.get_outputs())]

    @property
    def num_io_tensors(self):
        return len(self._names)

    def get_tensor_name(self, index):
        return self._names[::-1][index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name == "pixels" else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return DataType.UINT8 if name == "pixels" else DataType.FLOAT

    def create_execution_context(self):
        context = IExecutionContext()
        context._engine = self
        context._buffers = {}
        context._outputs_by_shape = {}
        return context


class IExecutionContext:
    def set_input_shape(self, name, shape):
        self._shape = shape
        min_shape, max_shape = self._engine._limits
        return all(low <= size <= high for low, size, high in zip(min_shape, shape, max_shape, strict=True))

    def get_tensor_shape(self, name):
        if self._shape not in self._outputs_by_shape:
            self._outputs_by_shape[self._shape] = self._run_session(np.zeros(self._shape, np.uint8))
        return self._outputs_by_shape[self._shape][name].shape

    def set_tensor_address(self, name, memory):
        self._buffers[name] = device_buffers[memory]
        return True

    def execute_async_v3(self, stream_handle):
        if _FAULT == "driver-crash":
            os.kill(os.getpid(), signal.SIGKILL)
        pending_operations.append(self._write_outputs)
        if _FAULT == "late-failure" and next(_EXECUTION_COUNTER) > 9:
            return False
        return stream_handle == STREAM

    def _write_outputs(self):
        batch = np.frombuffer(self._buffers["pixels"], np.uint8, np.prod(self._shape)).reshape(self._shape)
        for name, values in self._run_session(batch).items():
            output = np.frombuffer(self._buffers[name], np.float32, values.size)
            output[:] = values.ravel() * _OUTPUT_FACTORS.get((_FAULT, name), 1)

    def _run_session(self, batch):
        outputs = self._engine._session.run(None, {"pixels": batch})
        return dict(zip(self._engine._names[1:], outputs, strict=True))
