"""The original model's inputs and outputs, as `edge convert` records them in a converted file."""

from __future__ import annotations

from pathlib import Path
from typing import Tuple

from msgspec import Struct
from msgspec.structs import replace

from sdk.base.formats import decode_versioned
from sdk.bundle.manifest import Binding
from sdk.errors import InputError
from sdk.interface import TensorSpec
from sdk.runtimes.runner import RunnerConfig


class Ends(Struct, frozen=True):
    inputs: Tuple[TensorSpec, ...]
    outputs: Tuple[TensorSpec, ...]
    # As in a bundle's `Golden`.
    judged: Tuple[TensorSpec, ...]
    input_bindings: Tuple[Binding, ...]
    output_bindings: Tuple[Binding, ...]
    format: int = 1

    def apply_to(self, config: RunnerConfig) -> RunnerConfig:
        """Return a `config` whose runner shows the original's names, layout and types."""
        return replace(
            config,
            inputs=self.inputs,
            outputs=self.outputs,
            input_bindings=self.input_bindings,
            output_bindings=self.output_bindings,
        )


def decode_ends(data: bytes, path: Path) -> Ends:
    return decode_versioned(data, Ends, 1, f"The record of tensors in {path}", InputError)
