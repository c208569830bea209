"""Defines a converter, which is a function from `ConverterInput` to `Converted`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sdk.accuracy.check import Criteria
from sdk.base.progress import Progress, ignore_progress
from sdk.bundle.manifest import Binding
from sdk.errors import ConversionError
from sdk.hardware.targets import Target
from sdk.interface import Tensors, TensorSpec
from sdk.runtimes.runner import RunnerConfig

DEFAULT_TRIALS = 24


class NotApplicableError(ConversionError):
    """The variant cannot help this model, or a tool that it needs is missing.

    Its verdict is `unavailable`; that of any other `ConversionError` is `failed`.
    """


@dataclass(frozen=True)
class Converted:
    path: Path
    # One file beside `path`: external ONNX weights, or the second of a format's two files.
    weights: Path | None = None
    input_bindings: tuple[Binding, ...] = ()
    output_bindings: tuple[Binding, ...] = ()
    mapped_operators: tuple[int, int] | None = None
    # What the user should know, such as which nodes stay in float. Notes hold no paths or times.
    notes: tuple[str, ...] = ()
    # The file that gives the same answers on the host, when `path` needs an accelerator.
    stand_in: "Converted | None" = None
    # How many times larger than the calibration's an input may be before something overflows.
    headroom: float | None = None
    # The rows of a batch share one scale, so a row of large values coarsens the others.
    shares_scales: bool = False
    # The same int8 weights with float activations, which is sent as a small delta against `path`.
    in_float: "Converted | None" = None


@dataclass(frozen=True)
class SearchPlan:
    """The accuracy check on the calibration samples alone, which is all that may guide a search."""

    # How the host runs a candidate, once `path` is replaced.
    runner_config: RunnerConfig
    # The original's answers, one for each real sample of `ConverterInput.calibration`.
    expected: Sequence[Tensors]
    # The criteria, with the labels of those samples and a metric that can be pickled.
    criteria: Criteria
    # The most candidates that the search may try.
    trials: int = DEFAULT_TRIALS


@dataclass(frozen=True)
class ConverterInput:
    # The simplified ONNX file. A converter never changes it.
    path: Path
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # The user's samples that may calibrate, and then stressed copies. Empty when there are none.
    calibration: Sequence[Tensors]
    # A few valid inputs: from `calibration`, or else synthetic.
    examples: Sequence[Tensors]
    target: Target
    # An empty folder for this converter's files.
    folder: Path
    # Variants built before this one, by name.
    built: Mapping[str, Converted] = field(default_factory=dict)
    progress: Progress = ignore_progress
    # For a converter that searches.
    search_plan: SearchPlan | None = None
