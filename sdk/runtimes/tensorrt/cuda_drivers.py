"""The few calls of CUDA's driver API that a runner needs, on cuda-python or on pycuda."""

from __future__ import annotations

import ctypes
import importlib
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, Callable, NamedTuple

import numpy as np

from sdk.base.text import one_line
from sdk.errors import BusyError, EdgeError, InferenceError, UnavailableError
from sdk.hardware import fixes
from sdk.hardware.board import read_board
from sdk.interface import Array
from sdk.runtimes.forking import after_fork

_OUT_OF_MEMORY = "The GPU is out of memory. Stop what else uses it, then try again."
# CU_STREAM_NON_BLOCKING: our work does not wait for other libraries' on the default stream.
_NON_BLOCKING = 1


class Memory(NamedTuple):
    # Pinned bytes, and the address of as many on the GPU.
    host: Array
    address: int
    owner: Any = None


class Stream(NamedTuple):
    handle: int
    owner: Any


class Driver(ABC):
    """Everything but `push` needs the context to be current. Copies end at `synchronize`."""

    name: str
    compute_capability: tuple[int, int]
    memory_bytes: int

    @abstractmethod
    def push(self) -> None: ...

    @abstractmethod
    def pop(self) -> None: ...

    @abstractmethod
    def new_stream(self) -> Stream: ...

    @abstractmethod
    def synchronize(self, stream: Stream) -> None: ...

    @abstractmethod
    def free_stream(self, stream: Stream) -> None: ...

    @abstractmethod
    def allocate(self, size: int) -> Memory: ...

    @abstractmethod
    def free(self, memory: Memory) -> None: ...

    @abstractmethod
    def upload(self, memory: Memory, size: int, stream: Stream) -> None: ...

    @abstractmethod
    def download(self, memory: Memory, size: int, stream: Stream) -> None: ...


class CudaPython(Driver):
    def __init__(self, module: Any) -> None:
        self._cu = cu = module
        _call(cu.cuInit, 0)
        device = _call(cu.cuDeviceGet, 0)
        self.name = _call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        attribute = cu.CUdevice_attribute
        major, minor = (
            _call(cu.cuDeviceGetAttribute, part, device)
            for part in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.compute_capability = (major, minor)
        self.memory_bytes = _call(cu.cuDeviceTotalMem, device)
        self._context = _call(cu.cuDevicePrimaryCtxRetain, device)

    def push(self) -> None:
        _call(self._cu.cuCtxPushCurrent, self._context)

    def pop(self) -> None:
        _call(self._cu.cuCtxPopCurrent)

    def new_stream(self) -> Stream:
        stream = _call(self._cu.cuStreamCreate, _NON_BLOCKING)
        return Stream(int(stream), stream)

    def synchronize(self, stream: Stream) -> None:
        _call(self._cu.cuStreamSynchronize, stream.owner)

    def free_stream(self, stream: Stream) -> None:
        _call(self._cu.cuStreamDestroy, stream.owner)

    def allocate(self, size: int) -> Memory:
        address = int(_call(self._cu.cuMemAlloc, size))
        try:
            pinned = int(_call(self._cu.cuMemHostAlloc, size, 0))
        except EdgeError:
            _call(self._cu.cuMemFree, address)
            raise
        host = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(pinned)), np.uint8)
        return Memory(host, address, pinned)

    def free(self, memory: Memory) -> None:
        _call(self._cu.cuMemFree, memory.address)
        _call(self._cu.cuMemFreeHost, memory.owner)

    def upload(self, memory: Memory, size: int, stream: Stream) -> None:
        _call(self._cu.cuMemcpyHtoDAsync, memory.address, memory.owner, size, stream.owner)

    def download(self, memory: Memory, size: int, stream: Stream) -> None:
        _call(self._cu.cuMemcpyDtoHAsync, memory.owner, memory.address, size, stream.owner)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    """cuda-python returns a status, then the value if there is one."""
    status, *values = function(*arguments)
    if status.name in ("CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_DEVICE_UNAVAILABLE"):
        raise BusyError(_OUT_OF_MEMORY)
    if status.name != "CUDA_SUCCESS":
        raise InferenceError(f"{function.__name__} failed: {status.name}")
    return values[0] if values else None


class PyCuda(Driver):
    def __init__(self, module: Any) -> None:
        self._cu = module
        self._call(module.init)
        device = self._call(module.Device, 0)
        self.name = device.name()
        self.compute_capability = device.compute_capability()
        self.memory_bytes = device.total_memory()
        self._context = self._call(device.retain_primary_context)

    def push(self) -> None:
        self._call(self._context.push)

    def pop(self) -> None:
        self._call(self._cu.Context.pop)

    def new_stream(self) -> Stream:
        stream = self._call(self._cu.Stream, _NON_BLOCKING)
        return Stream(stream.handle, stream)

    def synchronize(self, stream: Stream) -> None:
        self._call(stream.owner.synchronize)

    def free_stream(self, stream: Stream) -> None:
        """pycuda destroys a stream with its last reference, which must go inside the context."""

    def allocate(self, size: int) -> Memory:
        allocation = self._call(self._cu.mem_alloc, size)
        try:
            host = self._call(self._cu.pagelocked_empty, size, np.uint8)
        except EdgeError:
            allocation.free()
            raise
        return Memory(host, int(allocation), allocation)

    def free(self, memory: Memory) -> None:
        pinned: Any = memory.host.base
        self._call(memory.owner.free)
        self._call(pinned.free)

    def upload(self, memory: Memory, size: int, stream: Stream) -> None:
        self._call(self._cu.memcpy_htod_async, memory.address, memory.host[:size], stream.owner)

    def download(self, memory: Memory, size: int, stream: Stream) -> None:
        self._call(self._cu.memcpy_dtoh_async, memory.host[:size], memory.address, stream.owner)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except self._cu.MemoryError as cause:
            raise BusyError(_OUT_OF_MEMORY) from cause
        except self._cu.Error as cause:
            # pycuda has no class or code for CUDA_ERROR_DEVICE_UNAVAILABLE, only CUDA's own words.
            if "busy or unavailable" in str(cause):
                raise BusyError(_OUT_OF_MEMORY) from cause
            raise InferenceError(str(cause)) from cause


# cuda-python moved its modules in 12.6, and dropped the old names in 13.
_BINDINGS: dict[str, Callable[[Any], Driver]] = {
    "cuda.bindings.driver": CudaPython,
    "cuda.cuda": CudaPython,
    "pycuda.driver": PyCuda,
}


def load_driver() -> Driver:
    """The first GPU, through the first binding that works."""
    faults = []
    for name, wrap in _BINDINGS.items():
        try:
            with suppress(ModuleNotFoundError):
                return wrap(importlib.import_module(name))
        except BusyError:
            raise
        except Exception as cause:  # Each binding has errors of its own for a missing driver.
            faults.append(one_line(cause))
    board = read_board()
    if not faults:
        reason = "TensorRT needs cuda-python or pycuda, and neither is installed."
        raise fixes.FixableError(reason, fixes.install_cuda_python(board))
    # What cuInit says when another library, such as PyTorch, started CUDA before a fork.
    if "NOT_INITIALIZED" in faults[0] or "initialization error" in faults[0]:
        likely = after_fork("CUDA")
        raise UnavailableError(f"CUDA does not start ({faults[0]}). Most likely, {likely}")
    raise fixes.FixableError(f"CUDA does not start: {faults[0]}.", fixes.reach_gpu(board))
