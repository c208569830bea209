"""The GPU of this process: its context, streams and pinned buffers.

Calls are made inside `current()`, from any thread. It borrows the primary context, the one that
TensorRT and PyTorch use, and leaves the calling thread as it found it.
"""

from __future__ import annotations

import re
import threading
from contextlib import contextmanager
from typing import Iterator

import numpy as np

from sdk.base.text import one_line
from sdk.errors import BusyError, EdgeError, InferenceError
from sdk.interface import Array
from sdk.runtimes.forking import ProcessClaim, leak
from sdk.runtimes.tensorrt.cuda_drivers import Driver, Memory, load_driver

_OUT_OF_MEMORY = re.compile(
    r"out.?of.?memory|(failed to|could not be) allocate|ALLOC_FAILED|insufficient memory|"
    r"busy or unavailable",
    re.IGNORECASE,
)

_lock = threading.Lock()
_driver: Driver | None = None
claim = ProcessClaim("CUDA")


def start() -> Driver:
    """The first GPU. Raises `UnavailableError`, or `BusyError` when it has no room for us."""
    global _driver
    claim.make()
    with _lock:
        if _driver is None:
            _driver = load_driver()
            leak(_driver)  # At exit, the context must outlive whatever was made in it.
        return _driver


def failure(subject: str, cause: object) -> EdgeError:
    """The error for a GPU library's complaint: a full GPU may have room later."""
    if _OUT_OF_MEMORY.search(str(cause)):
        return BusyError(
            f"{subject}: the GPU is out of memory. Stop what else uses it. ({one_line(cause)})"
        )
    return InferenceError(f"{subject}: {one_line(cause)}")


@contextmanager
def current(driver: Driver) -> Iterator[None]:
    driver.push()
    try:
        yield
    finally:
        driver.pop()


class Buffer:
    """Pinned memory and a copy on the GPU, made once and replaced only by a larger pair."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._memory: Memory | None = None

    def reserve(self, size: int) -> Memory:
        held = 0 if self._memory is None else self._memory.host.size
        if self._memory is None or size > held:
            self.free()
            # Half as much again, so that slowly growing inputs do not allocate on every call.
            self._memory = self._driver.allocate(max(size, held + held // 2, 1))
        return self._memory

    def free(self) -> None:
        memory, self._memory = self._memory, None
        if memory is not None:
            self._driver.free(memory)


def view(memory: Memory, shape: tuple[int, ...], dtype: str) -> Array:
    """The start of the pinned memory as an array. It dies with the buffer: never hand it out."""
    return np.ndarray(shape, dtype, memory.host.data)
