"""What a worker tells the supervisor."""

from __future__ import annotations

from typing import Optional

from msgspec import Struct

from sdk.ipc.messages import Subject

PULSE_SECONDS = 0.5


class Heartbeat(Struct, frozen=True):
    # The worker is hung if it is silent for this long. A runtime that hangs may hold the GIL.
    within: float
    loading: Optional[Subject] = None
    # It has answered a call, so it is worth starting again at once.
    proven: bool = False
