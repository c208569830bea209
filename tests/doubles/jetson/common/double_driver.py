"""cuda-python's driver module: each call returns a status, then any value."""

import enum
import functools

import double_gpu as _gpu
import numpy as np


class CUresult(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NOT_INITIALIZED = 3
    CUDA_ERROR_NO_DEVICE = 100


class CUdevice_attribute(enum.IntEnum):
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76


class _Handle:
    def __init__(self, value):
        self._value = value

    def __int__(self):
        return self._value


class CUdevice(_Handle): ...


class CUcontext(_Handle): ...


class CUstream(_Handle): ...


class CUdeviceptr(_Handle): ...


def _take(value, kind):
    _gpu.require_started()
    return int(value) if isinstance(value, kind) else _gpu.integer(value)


def _call(function):
    @functools.wraps(function)
    def call(*arguments):
        try:
            value = function(*arguments)
        except _gpu.Refused as refusal:
            return (CUresult[str(refusal)], None)
        return (CUresult.CUDA_SUCCESS,) if value is None else (CUresult.CUDA_SUCCESS, value)

    return call


@_call
def cuInit(Flags):
    _gpu.require(Flags == 0, "the flags must be 0")
    _gpu.init()


@_call
def cuDeviceGet(ordinal):
    return CUdevice(_take(ordinal, int))


@_call
def cuDeviceGetName(length, dev):
    _take(dev, CUdevice)
    return (_gpu.NAME.encode() + b"\0").ljust(_gpu.integer(length))


@_call
def cuDeviceGetAttribute(attrib, dev):
    _take(dev, CUdevice)
    return _gpu.CAPABILITY[attrib.value - 75]


@_call
def cuDeviceTotalMem(dev):
    _take(dev, CUdevice)
    return _gpu.TOTAL_BYTES


@_call
def cuDevicePrimaryCtxRetain(dev):
    _take(dev, CUdevice)
    return CUcontext(1)


@_call
def cuCtxPushCurrent(ctx):
    _gpu.require(_take(ctx, CUcontext) == 1, "no such context")
    _gpu.push()


@_call
def cuCtxPopCurrent():
    _gpu.pop()
    return CUcontext(1)


@_call
def cuStreamCreate(Flags):
    _gpu.require(Flags in (0, 1), "no such flag")
    return CUstream(_gpu.new_stream())


@_call
def cuStreamSynchronize(hStream):
    _gpu.synchronize(_take(hStream, CUstream))


@_call
def cuStreamDestroy(hStream):
    _gpu.free_stream(_take(hStream, CUstream))


@_call
def cuMemAlloc(bytesize):
    return CUdeviceptr(_gpu.allocate(bytesize))


@_call
def cuMemFree(dptr):
    _gpu.free(_take(dptr, CUdeviceptr))


@_call
def cuMemHostAlloc(bytesize, Flags):
    return _gpu.pin(np.empty(_gpu.integer(bytesize), np.uint8))


@_call
def cuMemFreeHost(p):
    _gpu.unpin(_gpu.integer(p))


@_call
def cuMemcpyHtoDAsync(dstDevice, srcHost, ByteCount, hStream):
    address, stream = _take(dstDevice, CUdeviceptr), _take(hStream, CUstream)
    _gpu.copy(address, srcHost, ByteCount, stream, to_gpu=True)


@_call
def cuMemcpyDtoHAsync(dstHost, srcDevice, ByteCount, hStream):
    address, stream = _take(srcDevice, CUdeviceptr), _take(hStream, CUstream)
    _gpu.copy(address, dstHost, ByteCount, stream, to_gpu=False)
