"""A CUDA device with one stream, and buffers for transfers between it and the host."""

import ctypes
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import runtime as cudart
from numpy.typing import DTypeLike, NDArray

from trapd.vision.runtimes import GpuError


def _call_cuda(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Return the result of a CUDA runtime function, or raise `GpuError` with its status."""
    status, *results = function(*arguments)
    if status != cudart.cudaError_t.cudaSuccess:
        raise GpuError(f"{function.__name__} returned {status.name}")
    return results[0] if results else None


class CudaDevice:
    def __init__(self) -> None:
        properties = _call_cuda(cudart.cudaGetDeviceProperties, 0)
        product_name = properties.name.decode().rstrip("\0")
        self.name = f"{product_name}, sm {properties.major}.{properties.minor}"
        self.stream = int(_call_cuda(cudart.cudaStreamCreate))
        weakref.finalize(self, cudart.cudaStreamDestroy, self.stream)

    def synchronize_stream(self) -> None:
        _call_cuda(cudart.cudaStreamSynchronize, self.stream)


class DeviceBuffer:
    """Device memory for a tensor of up to `max_shape`, with a pinned staging buffer on the host."""

    def __init__(self, device: CudaDevice, max_shape: tuple[int, ...], dtype: DTypeLike) -> None:
        size_bytes = math.prod(max_shape) * np.dtype(dtype).itemsize
        self._device = device
        self._host_address = int(_call_cuda(cudart.cudaMallocHost, size_bytes))
        weakref.finalize(self, cudart.cudaFreeHost, self._host_address)
        self.address = int(_call_cuda(cudart.cudaMalloc, size_bytes))
        weakref.finalize(self, cudart.cudaFree, self.address)
        host_memory = (ctypes.c_byte * size_bytes).from_address(self._host_address)
        self._host_array: NDArray[Any] = np.frombuffer(memoryview(host_memory), dtype)

    def copy_to_device(self, values: NDArray[Any]) -> None:
        self._get_host_view(values.shape)[:] = values
        direction = cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._enqueue_copy(self.address, self._host_address, values.nbytes, direction)

    def copy_to_host(self, shape: tuple[int, ...]) -> NDArray[Any]:
        """Return a view that is valid from the stream's next synchronization until the next copy."""
        view = self._get_host_view(shape)
        direction = cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._enqueue_copy(self._host_address, self.address, view.nbytes, direction)
        return view

    def _get_host_view(self, shape: tuple[int, ...]) -> NDArray[Any]:
        return self._host_array[: math.prod(shape)].reshape(shape)

    def _enqueue_copy(self, destination: int, source: int, size_bytes: int, direction: object) -> None:
        _call_cuda(cudart.cudaMemcpyAsync, destination, source, size_bytes, direction, self._device.stream)
