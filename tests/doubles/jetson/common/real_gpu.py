"""What the TensorRT double needs of `double_gpu`, on a real GPU, through the driver itself."""

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p

from double_gpu import Refused, require

_cuda = ctypes.CDLL("libcuda.so.1")


def require_context():
    context = c_void_p()
    _cuda.cuCtxGetCurrent(byref(context))
    require(context.value, "no context is current on this thread")


def allocate(size):
    address = c_uint64()
    if _cuda.cuMemAlloc_v2(byref(address), c_size_t(size)):
        raise Refused("CUDA_ERROR_OUT_OF_MEMORY")
    return address.value


def free(address):
    require(_cuda.cuMemFree_v2(c_uint64(address)) == 0, "cuMemFree failed")


def synchronize(handle):
    require(_cuda.cuStreamSynchronize(c_void_p(handle)) == 0, "no such stream")


def enqueue(handle, work):
    synchronize(handle)
    work()


def read(address, size):
    data = ctypes.create_string_buffer(size)
    require(_cuda.cuMemcpyDtoH_v2(data, c_uint64(address), c_size_t(size)) == 0, "bad address")
    return data.raw


def write(address, data):
    status = _cuda.cuMemcpyHtoD_v2(c_uint64(address), data, c_size_t(len(data)))
    require(status == 0, "bad address")
    synchronize(0)  # From pageable memory, the call returns before the bytes arrive.
