"""The pretend GPU that the doubles share. Work on a stream happens only when it is waited for."""

import itertools
import os
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np

NAME = os.environ["DOUBLE_GPU"]
CAPABILITY = (8, 7)
TOTAL_BYTES = int(os.environ["DOUBLE_GPU_BYTES"])
# Fresh and freed memory hold this, which as a float is NaN.
JUNK = 0xFF

memory, pinned, streams = {}, {}, {}
allocations = 0
_handles = itertools.count(1 << 40, 1 << 32)
_thread = threading.local()
_started_in = None


class Misuse(BaseException):
    """Undefined on a real GPU. It is no `Exception`, so that no handler of ours can hide it."""


class Refused(Exception):
    """A failure that the real driver reports, by the name of its status."""


def require(condition, complaint):
    if not condition:
        raise Misuse(complaint)


def integer(value):
    if type(value) is not int:
        raise TypeError(f"an int is required, not {type(value).__name__}")
    return value


def init():
    global _started_in
    if not NAME:
        raise Refused("CUDA_ERROR_NO_DEVICE")
    if _started_in not in (None, os.getpid()):
        raise Refused("CUDA_ERROR_NOT_INITIALIZED")
    _started_in = os.getpid()


def require_started():
    require(_started_in is not None, "CUDA was not initialised")
    require(_started_in == os.getpid(), "CUDA was used after a fork")


def depth():
    return getattr(_thread, "depth", 0)


def push():
    require_started()
    _thread.depth = depth() + 1


def pop():
    require_context()
    _thread.depth -= 1


def require_context():
    require_started()
    require(depth() > 0, "no context is current on this thread")


def allocate(size):
    global allocations
    require_context()
    require(integer(size) > 0, "an allocation of no bytes")
    if size + sum(block.size for block in memory.copy().values()) > TOTAL_BYTES:
        raise Refused("CUDA_ERROR_OUT_OF_MEMORY")
    allocations += 1
    address = next(_handles)
    memory[address] = np.full(size, JUNK, np.uint8)
    return address


def free(address):
    require_context()
    require(memory.pop(address, None) is not None, "freed what is not allocated")


def pin(block):
    require_context()
    block[:] = JUNK
    pinned[block.ctypes.data] = block
    return block.ctypes.data


def unpin(address):
    require_context()
    require(address in pinned, "freed what is not pinned")
    pinned.pop(address)[:] = JUNK


def new_stream():
    require_context()
    handle = next(_handles)
    streams[handle] = []
    return handle


def free_stream(handle):
    require_context()
    require(streams.pop(handle, None) == [], "destroyed a stream that is unknown or has work")


def enqueue(handle, work):
    require_context()
    require(handle in streams, "no such stream")
    streams[handle].append(work)


def synchronize(handle):
    enqueue(handle, lambda: None)
    while streams[handle]:
        streams[handle].pop(0)()


def copy(address, host, size, stream, *, to_gpu):
    def ends():
        sides = _block(memory, address, size), _block(pinned, host, size)
        return sides if to_gpu else sides[::-1]

    ends()
    enqueue(stream, lambda: np.copyto(*ends()))


def read(address, size):
    return _block(memory, address, size).tobytes()


def write(address, data):
    _block(memory, address, len(data))[:] = np.frombuffer(data, np.uint8)


def _block(blocks, address, size):
    require(integer(address) in blocks, "not the address of GPU or pinned memory")
    require(integer(size) <= blocks[address].size, "past the end of an allocation")
    return blocks[address][:size]


@contextmanager
def handicap():
    """Take far longer than the same work without it, however busy this computer is."""
    started = time.perf_counter()
    yield
    if os.environ["DOUBLE_FAVOUR_FP16"]:
        time.sleep(0.03 + min(0.5, 4 * (time.perf_counter() - started)))


def _die_of_misuse(unraisable):
    """Python would only print one that is raised while an object is destroyed."""
    sys.__unraisablehook__(unraisable)
    if unraisable.exc_type is Misuse:
        os._exit(70)


sys.unraisablehook = _die_of_misuse
