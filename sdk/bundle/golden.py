"""What the manifest says of the golden inputs, which a device replays on each candidate."""

from __future__ import annotations

from typing import Tuple

from msgspec import Struct

from sdk.bundle.blob import Blob
from sdk.errors import InputError
from sdk.interface import TensorSpec
from sdk.limits import MAX_GOLDEN_BYTES
from sdk.text import format_limit


class Golden(Struct, frozen=True):
    """A few inputs and the original model's answers, for the device to check each candidate."""

    inputs: Blob
    outputs: Blob
    # The tensors that are compared. Every variant has them as outputs. They are the model's own
    # outputs, except that the tensors feeding a final ArgMax, TopK or NMS stand in for its result.
    judged: Tuple[TensorSpec, ...]

    def __post_init__(self) -> None:
        if max(self.inputs.size, self.outputs.size) > MAX_GOLDEN_BYTES:
            limit = format_limit(MAX_GOLDEN_BYTES)
            raise InputError(f"the golden tensors are over the limit of {limit}")

    @property
    def blobs(self) -> Tuple[Blob, ...]:
        """Every file that a bundle holds for it."""
        return (self.inputs, self.outputs)

    @property
    def replayed_blobs(self) -> Tuple[Blob, ...]:
        """The files that this agent's replay reads."""
        return self.blobs
