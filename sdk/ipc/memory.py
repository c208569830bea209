"""Passes tensors in unnamed shared memory, which crosses namespaces and cannot be left behind."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import socket
from typing import Callable, Tuple

import msgspec
import numpy as np
from msgspec.structs import replace

from sdk.base.text import format_limit, one_line
from sdk.errors import BusyError, InputError
from sdk.interface import Array, Tensors
from sdk.ipc.channel import seals_of, send
from sdk.ipc.messages import Placed, Sampled
from sdk.limits import MAX_SHARED_TENSOR_BYTES, MIB

# Python builds made against an old C library lack these, and `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2
_ALIGNMENT = 64
_TEXT = "str"


def anonymous_file() -> int:
    library = ctypes.CDLL(None, use_errno=True)
    descriptor: int = library.memfd_create(b"edgeship", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Exchange:
    """One end of a connection: the memory that it writes, and its view of the other end's."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._ours: mmap.mmap | None = None
        self._theirs: mmap.mmap | bytes = b""
        # Nearly every message repeats the last one's layout.
        self._last: tuple[Tuple[Placed, ...], Tensors] | None = None

    def send(self, kind: Callable[[Tuple[Placed, ...]], object], tensors: Tensors) -> None:
        placed, contents, end = _lay_out(tensors)
        descriptor = None if self._fits(end) else self._allocate(end)
        try:
            for where, content in zip(placed, contents):
                np.ndarray(content.shape, content.dtype, self._ours, where.offset)[...] = content
            send(self._connection, kind(tuple(placed)), descriptor)
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def read(self, placed: Tuple[Placed, ...], descriptor: int | None) -> Tensors:
        """Read-only views, which last until the other end sends again. Closes `descriptor`."""
        if descriptor is None and self._last is not None and self._last[0] == placed:
            return self._last[1]
        self._last = None
        try:
            if descriptor is not None:
                # If mapping the new memory fails, the old must not be read instead.
                self._theirs = b""
                self._theirs = _map_theirs(descriptor)
            views = {where.name: _view(self._theirs, where) for where in placed}
            if all(where.dtype != _TEXT for where in placed):  # Text is a copy, not a view.
                self._last = placed, views
            return views
        except (OSError, ValueError, TypeError, OverflowError, msgspec.DecodeError) as cause:
            raise InputError(
                f"The tensors cannot be read: {one_line(cause)}. Call the model through `sdk`."
            ) from cause
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def start_afresh(self) -> None:
        """Send new memory with the next message, in case the other end could not take the last."""
        self._ours = None

    def _fits(self, size: int) -> bool:
        # One large call must not pin its memory for good.
        return self._ours is not None and size <= len(self._ours) <= max(8 * size, 16 * MIB)

    def _allocate(self, size: int) -> int:
        import fcntl

        if size > MAX_SHARED_TENSOR_BYTES:
            raise InputError(
                f"The tensors take {size:,} bytes, and a shared call carries up to "
                f"{format_limit(MAX_SHARED_TENSOR_BYTES)}. Use a smaller batch."
            )
        capacity = max(mmap.PAGESIZE, 1 << (size - 1).bit_length())
        descriptor = None
        try:
            descriptor = anonymous_file()
            os.ftruncate(descriptor, capacity)
            fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
            self._ours = mmap.mmap(descriptor, capacity)
        except OSError as cause:
            if descriptor is not None:
                os.close(descriptor)
            raise _no_memory(cause) from cause
        return descriptor


def send_sample(
    connection: socket.socket, about: Sampled, feeds: Tensors, outputs: Tensors
) -> None:
    """Send a call in memory of its own, which this process never writes again."""
    import fcntl

    inputs, given, middle = _lay_out(feeds)
    answers, answered, end = _lay_out(outputs, middle)
    descriptor = anonymous_file()
    try:
        os.ftruncate(descriptor, max(end, 1))
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
        # For memory that is written once, this costs much less than mapping it.
        for where, content in zip((*inputs, *answers), (*given, *answered)):
            if (
                os.pwrite(descriptor, content.ravel().view(np.uint8).data, where.offset)
                < where.size
            ):
                raise BusyError("There is no memory for a sample.")
        send(connection, replace(about, inputs=tuple(inputs), outputs=tuple(answers)), descriptor)
    finally:
        os.close(descriptor)


def read_sample(about: Sampled, descriptor: int) -> tuple[Tensors, Tensors]:
    """Return read-only views of a sampled call's inputs and outputs. Closes `descriptor`."""
    try:
        memory = _map_theirs(descriptor)
    finally:
        os.close(descriptor)
    feeds, outputs = (
        {where.name: _view(memory, where) for where in side}
        for side in (about.inputs, about.outputs)
    )
    return feeds, outputs


def _lay_out(tensors: Tensors, start: int = 0) -> tuple[list[Placed], list[Array], int]:
    """Return each tensor's place and content, and where the last one ends."""
    placed, contents, end = [], [], start
    for name, array in tensors.items():
        dtype, content = _as_content(name, array)
        placed.append(Placed(name, dtype, array.shape, end, content.nbytes))
        contents.append(content)
        end += -(-content.nbytes // _ALIGNMENT) * _ALIGNMENT
    return placed, contents, end


def _view(memory: mmap.mmap | bytes, where: Placed) -> Array:
    if min(where.offset, where.size, *where.shape) < 0:
        raise ValueError(f"{where.name!r} has a negative size")
    if where.offset % _ALIGNMENT or where.offset + where.size > len(memory):
        raise ValueError(f"{where.name!r} lies outside the shared memory")
    if where.dtype == _TEXT:
        content = memory[where.offset : where.offset + where.size]
        texts = msgspec.json.decode(content, type=Tuple[str, ...])
        return np.array(texts, object).reshape(where.shape)
    # numpy would evaluate a leading count.
    if not (where.dtype.isalnum() and where.dtype[0].isalpha()):
        raise ValueError(f"{where.name!r} has no known type")
    dtype = np.dtype(where.dtype)
    if dtype.kind not in "biufc" or math.prod(where.shape) * dtype.itemsize != where.size:
        raise ValueError(f"the type and shape of {where.name!r} do not match its size")
    return np.ndarray(where.shape, dtype, memory, where.offset)


def _as_content(name: str, array: Array) -> tuple[str, Array]:
    if not isinstance(array, np.ndarray):
        raise InputError(f"'{name}' is not a tensor, so it cannot be shared. Use `shared=False`.")
    if array.dtype.kind not in "OU":
        return array.dtype.str[1:], array
    # As ONNX Runtime does, take any object by its text.
    texts = [str(each) for each in array.flat]
    return _TEXT, np.frombuffer(msgspec.json.encode(texts), np.uint8)


def _map_theirs(descriptor: int) -> mmap.mmap:
    # Memory that shrank under a reader would end the reader with SIGBUS.
    if not seals_of(descriptor) & _F_SEAL_SHRINK:
        raise ValueError("the shared memory is not sealed against shrinking")
    size = os.fstat(descriptor).st_size
    if size > MAX_SHARED_TENSOR_BYTES:
        raise ValueError(f"the shared memory is over {format_limit(MAX_SHARED_TENSOR_BYTES)}")
    try:
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
    except OSError as cause:
        raise _no_memory(cause) from cause


def _no_memory(cause: OSError) -> BusyError:
    return BusyError(f"Shared memory cannot be allocated: {cause}. Try again, or send less.")
