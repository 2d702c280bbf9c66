"""TensorRT 10.3 to 11. This module can be imported only where TensorRT is installed."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorrt

from trapd.bundles.bundle import Bundle
from trapd.bundles.manifest import Graph, RuntimeName
from trapd.utils.arrays import Floats, ImageArray
from trapd.vision.runtimes import GpuError, InferenceFunction
from trapd.vision.runtimes.cuda import CudaDevice, DeviceBuffer
from trapd.vision.runtimes.engine_cache import EngineCache

# TensorRT retains the first logger that it receives, for the life of the process.
_LOGGER = tensorrt.Logger(tensorrt.Logger.ERROR)


class GpuRuntime:
    def __init__(self, bundle: Bundle, name: RuntimeName, engine_directory: Path) -> None:
        self.name = name
        self._bundle = bundle
        self._device = CudaDevice()
        self._trt_runtime = tensorrt.Runtime(_LOGGER)
        self._cache = EngineCache(engine_directory, f"TensorRT {tensorrt.__version__} on {self._device.name}")

    def load_graph(self, graph: Graph) -> InferenceFunction:
        content = self._bundle.read_graph(graph, self.name)
        engine = self._cache.load_engine(
            content, graph.shape_profile, self._trt_runtime.deserialize_cuda_engine
        )
        return _EngineExecutor(self._device, self._trt_runtime, engine, graph.shape_profile.maximum)


class _EngineExecutor:
    """An execution context, with buffers for the engine's largest input."""

    def __init__(self, device: CudaDevice, trt_runtime: Any, engine: Any, max_shape: tuple[int, ...]) -> None:
        self._device = device
        self._context = engine.create_execution_context()
        # A context must not outlive its engine, nor an engine its runtime.
        self._owners = (engine, trt_runtime)
        _require_success(self._context is not None, "allocate an execution context")

        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        (self._input_name,) = [
            name for name in names if engine.get_tensor_mode(name) == tensorrt.TensorIOMode.INPUT
        ]
        # The graph's outputs are sorted by name, but an engine need not preserve that order.
        self._output_names = sorted(name for name in names if name != self._input_name)
        self._set_input_shape(max_shape)
        self._buffers = {self._input_name: DeviceBuffer(device, max_shape, np.uint8)}
        for name in self._output_names:
            _require_success(
                engine.get_tensor_dtype(name) == tensorrt.DataType.FLOAT, f"return {name} as FP32"
            )
            self._buffers[name] = DeviceBuffer(device, self._get_shape(name), np.float32)
        for name, buffer in self._buffers.items():
            _require_success(self._context.set_tensor_address(name, buffer.address), f"bind {name}")

    def __call__(self, batch: ImageArray) -> list[Floats]:
        self._set_input_shape(batch.shape)
        self._buffers[self._input_name].copy_to_device(batch)
        _require_success(self._context.execute_async_v3(self._device.stream), "execute the engine")
        outputs = [self._buffers[name].copy_to_host(self._get_shape(name)) for name in self._output_names]
        self._device.synchronize_stream()
        # An FP16 overflow would otherwise look like an empty plate.
        if not all(np.isfinite(output).all() for output in outputs):
            raise GpuError("TensorRT's output contains NaN or infinity")
        return [output.copy() for output in outputs]

    def _set_input_shape(self, shape: tuple[int, ...]) -> None:
        _require_success(
            self._context.set_input_shape(self._input_name, shape), f"accept the input shape {shape}"
        )

    def _get_shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._context.get_tensor_shape(name))


def _require_success(succeeded: bool, operation: str) -> None:
    if not succeeded:
        raise GpuError(f"TensorRT did not {operation}")
