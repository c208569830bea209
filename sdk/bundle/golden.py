"""What the manifest says of the golden inputs, which a device replays on each candidate."""

from __future__ import annotations

from typing import Callable, Optional, Tuple

from msgspec import Struct
from msgspec.structs import replace

from sdk.base.text import format_limit
from sdk.bundle.blob import Blob
from sdk.errors import InputError
from sdk.interface import TensorSpec
from sdk.limits import MAX_GOLDEN_BYTES


class Replay(Struct, frozen=True):
    """Dozens of inputs, and a subsample of the original model's answers to them."""

    # A recipe that generates them, or a file of tensors, as with `--golden samples`.
    inputs: Blob
    answers: Blob


class Golden(Struct, frozen=True):
    # A few whole inputs and answers. Agents of the first release read only these.
    inputs: Blob
    outputs: Blob
    # The tensors that are compared. Every variant has them as outputs. They are the model's own
    # outputs, except that the tensors feeding a final ArgMax, TopK or NMS stand in for its result.
    judged: Tuple[TensorSpec, ...]
    # The first release's bundles have none.
    replay: Optional[Replay] = None

    def __post_init__(self) -> None:
        if max(blob.size for blob in self.blobs) > MAX_GOLDEN_BYTES:
            limit = format_limit(MAX_GOLDEN_BYTES)
            raise InputError(f"the golden tensors are over the limit of {limit}")

    @property
    def blobs(self) -> Tuple[Blob, ...]:
        """Every file that a bundle holds for it."""
        return tuple(dict.fromkeys((self.inputs, self.outputs, *self.replayed_blobs)))

    @property
    def replayed_blobs(self) -> Tuple[Blob, Blob]:
        """The files that this agent's replay reads: the inputs, and the answers."""
        if self.replay is None:
            return (self.inputs, self.outputs)
        return (self.replay.inputs, self.replay.answers)

    @property
    def replayed_inputs(self) -> Blob:
        return self.replayed_blobs[0]

    @property
    def private_blobs(self) -> Tuple[Blob, ...]:
        """All its files if the inputs are samples, and none if a recipe generates them."""
        return self.blobs if self.replayed_inputs == self.inputs else ()

    def as_held(self, holds: Callable[[Blob], bool]) -> Golden:
        """Return the golden files to use: without `replay` if the device has only the older ones.

        The first release's agent fetched no others, and such a device must still be able to roll
        back, and to race again, with no host in reach.
        """
        whole = replace(self, replay=None)
        has_only_whole = all(map(holds, whole.blobs)) and not all(map(holds, self.replayed_blobs))
        return whole if has_only_whole else self
