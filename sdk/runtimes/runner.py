"""What every runtime module offers: `probe(provider)` and `open_runner(config)`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from types import MappingProxyType
from typing import Dict, Mapping, Optional, Tuple

from msgspec import Struct

from sdk.bundle.manifest import Binding
from sdk.errors import InputError
from sdk.interface import Array, Tensors, TensorSpec

# An input with a default, in the file of a model that draws noise. Only checks feed it.
NOISE_SWITCH = "edgeship_hold_noise"


class RunnerConfig(Struct, frozen=True, kw_only=True):
    """A model file, and how to run it."""

    path: str
    runtime: str
    provider: str
    threads: int
    precision: str = "fp32"
    # The runtime's own options; for ONNX Runtime, session config entries.
    settings: Dict[str, str] = {}
    # The original model's tensors. Left empty, the runner uses the file's own.
    inputs: Tuple[TensorSpec, ...] = ()
    outputs: Tuple[TensorSpec, ...] = ()
    input_bindings: Tuple[Binding, ...] = ()
    output_bindings: Tuple[Binding, ...] = ()
    # Shapes that each input is known to take, for runtimes that plan ahead.
    example_shapes: Dict[str, Tuple[Tuple[int, ...], ...]] = {}
    # A folder of this file's own, for what a runtime compiles from it.
    cache: Optional[str] = None
    # False in apps: they read the agent's cache, and never start a long build.
    may_compile: bool = True
    # What to do about the optimised graph in `cache`: "read", "write" or "ignore" it.
    cached_graph: str = "read"
    # For checks: a file that has `NOISE_SWITCH` answers with a fixed pattern for its noise.
    holds_noise: bool = False


class Runner(ABC):
    """A loaded model: named arrays in, named arrays out.

    `run` gets checked, C-contiguous inputs of the types in `inputs`. It is safe to call from many
    threads, returns exactly `outputs` in that order, and the caller owns those arrays. No call
    leaves a trace in a later answer. It runs on the provider that was asked for or raises:
    `UnavailableError`, `BusyError` or `InferenceError`.
    """

    inputs: Tuple[TensorSpec, ...]
    outputs: Tuple[TensorSpec, ...]
    # What the file says of itself, where its format has a place for that.
    metadata: Mapping[str, str] = MappingProxyType({})
    # Why it loaded the plain file, when there is an optimised graph.
    slow_start: Optional[str] = None
    # It is compiled for `example_shapes`, and compiles again when other sizes come.
    is_specialised = False

    @abstractmethod
    def run(self, feeds: Tensors) -> Tensors: ...

    def graph_share(self, feeds: Tensors) -> Optional[float]:
        """The share of operators, 0 to 1, that the provider runs itself; None when unknown."""
        return 1.0

    def remembering(self) -> Optional[Runner]:
        """For a file with variables of its own, a new runner whose calls carry them on.

        It serves one stream, and raises `StateLostError` once the variables are gone.
        """
        return None

    def close(self) -> None:  # noqa: B027 - most runtimes have nothing to release by hand
        """Release the accelerator. No call may be running or follow."""


def check_32_bits(name: str, array: Array, runtime: str) -> None:
    """For a runtime that takes 64-bit integers, and cuts them to 32 without a word."""
    is_wide = (array.dtype.kind, array.dtype.itemsize) in (("i", 8), ("u", 8), ("u", 4))
    if is_wide and array.size and not -(2**31) <= array.min() <= array.max() < 2**31:
        raise InputError(
            f"Input {name!r} has values beyond 32 bits, which {runtime} cannot hold. "
            "To race without it, set EDGE_SKIP_RUNTIMES for the agent."
        )
