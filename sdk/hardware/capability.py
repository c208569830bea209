"""Whether a backend works on this board, as probes find it and reports carry it."""

from __future__ import annotations

from typing import Optional

from msgspec import Struct


class Capability(Struct, frozen=True, omit_defaults=True):
    """Whether one provider of one runtime works here, found by really using it."""

    runtime: str
    provider: str
    available: bool
    # The runtime's version, or None if the runtime or this provider of it is not installed.
    version: Optional[str] = None
    # The accelerator's name, such as a GPU model.
    hardware: Optional[str] = None
    # True if the accelerator is there, but another process is using it.
    busy: bool = False
    reason: Optional[str] = None
    # The command that would make it available.
    fix: Optional[str] = None
    max_opset: Optional[int] = None
    max_ir_version: Optional[int] = None
    # True if it has an fp16 variant for Arm cores, and this processor has fp16 arithmetic.
    arm_fp16: bool = False

    @property
    def works(self) -> bool:
        """Whether the backend runs models now, or will once another process releases it."""
        return self.available or self.busy
