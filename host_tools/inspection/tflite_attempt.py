"""Finds what keeps an ONNX model from becoming TFLite, by converting it."""

import tempfile
from pathlib import Path

import onnx_ir as ir

from host_tools.converters.base import NotApplicableError
from host_tools.converters.tflite.check import graph_problems, shape_problems, unconvertible
from host_tools.converters.tflite.environment import converter_python
from host_tools.converters.tflite.graph import flatbuffer_tools
from host_tools.graph.specs import input_specs
from host_tools.graph.weights import weight_bytes
from host_tools.toolbox.conversion import convert
from sdk.base.progress import Progress
from sdk.errors import ConversionError, EdgeError
from sdk.limits import MAX_TFLITE_WEIGHT_BYTES


def try_tflite(model: ir.Model, progress: Progress) -> tuple[list[str], list[str]]:
    """Return the problems, and notes on what could not be tried.

    A table of operators would not do: the converter refuses some options of most operators, and
    simplifying removes some operators that it lacks.
    """
    if shape_problems(input_specs(model)) or weight_bytes(model) > MAX_TFLITE_WEIGHT_BYTES:
        return unconvertible(model), []
    try:
        flatbuffer_tools()
        converter_python(progress)
    except NotApplicableError as cause:
        return _untried(model, cause)
    try:
        with tempfile.TemporaryDirectory(prefix="edgeship-") as folder:
            convert(model, Path(folder) / "trial.tflite", to="tflite", progress=progress)
    except ConversionError as cause:
        return [str(cause)], []
    except EdgeError as cause:
        return _untried(model, cause)
    return [], []


def _untried(model: ir.Model, cause: EdgeError) -> tuple[list[str], list[str]]:
    note = f"Converting to TFLite could not be tried, so only operators were looked up. {cause}"
    return graph_problems(model), [note]
