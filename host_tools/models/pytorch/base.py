"""The options and the report of an export. Importing this module does not import PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from sdk.interface import Tensors, TensorSpec

# By input name: {axis: name}, or a list of axes. Axes that share a name share a size.
DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]
Shapes = Mapping[str, Sequence[int]]
# Reads the user's samples, for a model with these inputs.
SampleReader = Callable[[Sequence[TensorSpec]], Sequence[Tensors]]


class ExportOptions(TypedDict, total=False):
    """The options for a PyTorch model, which is exported first. They have no flags."""

    # The arguments of `forward`.
    example_inputs: object
    dynamic_axes: DynamicAxes | None


@dataclass(frozen=True)
class ExportReport:
    path: Path
    # External ONNX weights, for a model too large for one file.
    weights: Path | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # How the model's code became a graph: "trace", "script" or "torch.export".
    method: str
    # None for TorchScript.
    opset: int | None
    # The input shapes of each comparison with the model, the example's first.
    checked_shapes: tuple[dict[str, tuple[int, ...]], ...]
    # The lowest signal to noise in those comparisons.
    snr_db: float
    # What the user should know about the export. The notes hold no paths or times.
    notes: tuple[str, ...]
    # The inputs that carry a TorchScript module's internal state. Each has an output NAME_out.
    state: tuple[str, ...] = ()
    # The module's number arguments that became constants.
    fixed: tuple[TensorSpec, ...] = ()
    draws_noise: bool = False
