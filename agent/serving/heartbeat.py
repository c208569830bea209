"""The heartbeat that a serving worker sends to the supervisor."""

from __future__ import annotations

from typing import Optional

from msgspec import Struct

from sdk.ipc.messages import Subject

HEARTBEAT_SECONDS = 0.5


class Heartbeat(Struct, frozen=True):
    # The worker is hung if it is silent for this long. A runtime that hangs may hold the GIL.
    within: float
    loading: Optional[Subject] = None
    # True once the worker has answered a call. After a crash, it then restarts at once.
    proven: bool = False
