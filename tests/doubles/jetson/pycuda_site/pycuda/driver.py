"""pycuda's driver module: failures are exceptions, and an object frees itself when dropped."""

import atexit
import os
import sys

import double_gpu as _gpu
import numpy as np


class Error(Exception): ...


class MemoryError(Error): ...


class LogicError(Error): ...


def init(flags=0):
    try:
        _gpu.init()
    except _gpu.Refused as refusal:
        said = "initialization error" if _gpu.NAME else "no CUDA-capable device is detected"
        raise LogicError(f"cuInit failed: {said}") from refusal


class Context:
    def push(self):
        _gpu.push()

    @staticmethod
    def pop():
        _gpu.pop()


class Device:
    def __init__(self, number):
        _gpu.require_started()
        _gpu.integer(number)

    def name(self):
        return _gpu.NAME

    def compute_capability(self):
        return _gpu.CAPABILITY

    def total_memory(self):
        return _gpu.TOTAL_BYTES

    def retain_primary_context(self):
        return Context()


class Stream:
    def __init__(self, flags=0):
        self._handle = _gpu.new_stream()

    def __del__(self):
        _gpu.free_stream(self._handle)

    @property
    def handle(self):
        return self._handle

    def synchronize(self):
        _gpu.synchronize(self._handle)


class DeviceAllocation:
    def __init__(self, address):
        self._address = address

    def __int__(self):
        return self._address

    def free(self):
        _gpu.free(self._address)


class PagelockedHostAllocation(bytearray):
    def free(self):
        _gpu.unpin(np.frombuffer(self, np.uint8).ctypes.data)


def mem_alloc(bytes):
    try:
        return DeviceAllocation(_gpu.allocate(bytes))
    except _gpu.Refused as refusal:
        raise MemoryError("cuMemAlloc failed: out of memory") from refusal


def pagelocked_empty(shape, dtype):
    owner = PagelockedHostAllocation(_gpu.integer(shape) * np.dtype(dtype).itemsize)
    _gpu.pin(np.frombuffer(owner, np.uint8))
    return np.ndarray(shape, dtype, owner)


def memcpy_htod_async(dest, src, stream=None):
    _gpu.copy(int(dest), src.ctypes.data, src.nbytes, stream.handle, to_gpu=True)


def memcpy_dtoh_async(dest, src, stream=None):
    _gpu.copy(int(src), dest.ctypes.data, dest.nbytes, stream.handle, to_gpu=False)


@atexit.register
def _abort_if_still_pushed():
    if _gpu.depth():
        print("PyCUDA ERROR: The context stack was not empty", file=sys.stderr)
        os.abort()
