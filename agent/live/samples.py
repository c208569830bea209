"""A sampled call as the agent holds it: in the app's unnamed shared memory, and never on disk."""

from __future__ import annotations

import os
import socket
import weakref
from typing import Callable, NamedTuple

from sdk.errors import InputError
from sdk.interface import Tensors
from sdk.ipc.channel import seals_of
from sdk.ipc.messages import Sampled
from sdk.limits import MAX_HELD_SAMPLE_BYTES, MAX_HELD_SAMPLES, MAX_LIVE_SAMPLE_BYTES

_held: dict[int, int] = {}


class LiveCall(NamedTuple):
    """A sample as a task's function gets it. The arrays are read-only."""

    about: Sampled
    feeds: Tensors
    # What the app got. A failed call has none.
    outputs: Tensors


class Sample:
    """The supervisor's handle on a sample. The memory is freed once nothing refers to it.

    Among a task's arguments, it reaches the task's function as a `LiveCall`.
    """

    def __init__(self, about: Sampled, descriptor: int, size: int) -> None:
        self.about = about
        self.size = size
        # For a kept input, the connection on which its app waits to hear that it is written.
        self.sender: socket.socket | None = None
        self._descriptor = descriptor
        _held[descriptor] = size
        weakref.finalize(self, _release, descriptor)

    def __reduce__(self) -> tuple[object, tuple[Sampled, str]]:
        return _open_call, (self.about, f"/proc/{os.getpid()}/fd/{self._descriptor}")


# Hears of a call that another variant or version decides otherwise, with words that say which.
OnDisagreement = Callable[[Sample, str], None]


def hold(about: Sampled, descriptor: int) -> Sample | None:
    """Take over an app's descriptor. Return None if the agent has no room for the sample."""
    try:
        seals_of(descriptor)  # Raises unless it is memory, where a read cannot block.
    except OSError as cause:
        os.close(descriptor)
        raise InputError("A sample must come in shared memory. Call through `sdk`.") from cause
    size, sizes = sum(each.size for each in (*about.inputs, *about.outputs)), list(_held.values())
    # Half of the room is kept for failed and kept calls, which do not come again.
    share = 0.5 if about.kind == "call" else 1
    is_full = len(sizes) >= share * MAX_HELD_SAMPLES or sum(sizes) >= share * MAX_HELD_SAMPLE_BYTES
    if is_full or size > MAX_LIVE_SAMPLE_BYTES:
        os.close(descriptor)
        return None
    return Sample(about, descriptor, size)


def _release(descriptor: int) -> None:
    del _held[descriptor]
    os.close(descriptor)


def _open_call(about: Sampled, path: str) -> LiveCall:
    from sdk.ipc.memory import read_sample  # It loads numpy, which the supervisor does without.

    return LiveCall(about, *read_sample(about, os.open(path, os.O_RDONLY)))
