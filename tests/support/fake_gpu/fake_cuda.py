"""A fake GPU in host memory. Each call first goes to the real bindings, which check its argument types.

Work on the stream runs only when the stream is synchronized, and no copy may overrun its buffer.
"""

import ctypes
import os

from cuda.bindings import runtime as cudart

assert os.environ["CUDA_VISIBLE_DEVICES"] == "", "the real bindings must not reach a real GPU"
STREAM = 0x57
# Each allocation, by its address.
host_buffers = {}
device_buffers = {}
pending_operations = []


def replace_binding(fake_function):
    real_function = getattr(cudart, fake_function.__name__)

    def call_both(*arguments):
        result_length = len(real_function(*arguments))
        return (cudart.cudaError_t.cudaSuccess, fake_function(*arguments))[:result_length]

    setattr(cudart, fake_function.__name__, call_both)


def allocate_buffer(size, buffers):
    buffer = ctypes.create_string_buffer(b"\xff" * size, size)
    buffers[ctypes.addressof(buffer)] = buffer
    return ctypes.addressof(buffer)


@replace_binding
def cudaGetDeviceProperties(device):
    properties = cudart.cudaDeviceProp()
    properties.name = os.environ.get("FAKE_GPU_NAME", "Orin").encode().ljust(256, b"\0")
    properties.major = 8
    properties.minor = 7
    return properties


@replace_binding
def cudaStreamCreate():
    return cudart.cudaStream_t(STREAM)


@replace_binding
def cudaMallocHost(size):
    return allocate_buffer(size, host_buffers)


@replace_binding
def cudaMalloc(size):
    return allocate_buffer(size, device_buffers)


@replace_binding
def cudaMemcpyAsync(destination, source, size, kind, stream):
    is_to_device = kind == cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
    host_address, device_address = (source, destination) if is_to_device else (destination, source)
    assert stream == STREAM
    assert size <= len(host_buffers[host_address])
    assert size <= len(device_buffers[device_address])
    pending_operations.append(lambda: ctypes.memmove(destination, source, size))


@replace_binding
def cudaStreamSynchronize(stream):
    while pending_operations:
        pending_operations.pop(0)()
