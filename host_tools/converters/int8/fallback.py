"""Writes an int8 variant's fallback: the same int8 weights, with every activation in float.

The fallback clips nothing. Its weights have the same names and bytes as the variant's, so it is
sent as a small delta.
"""

from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir

from host_tools.converters.base import Converted
from host_tools.converters.editor import Editor, weights_of
from host_tools.converters.int8.preparing import save_tidily
from host_tools.converters.int8.qdq import output_axis, weight_steps, whole_steps


def write_in_float(model: ir.Model, layers: Iterable[ir.Node], top: int, path: Path) -> Converted:
    """Write the fallback by modifying `model`, whose `layers` have rounded weights already."""
    edit = Editor(model)
    restored: dict[tuple[ir.Value | None, int], ir.Value] = {}
    for layer in layers:
        key = (layer.inputs[1], output_axis(layer))
        if key not in restored:
            weights, name = weights_of(layer), (layer.inputs[1] or layer).name
            steps = weight_steps(weights, output_axis(layer), top)
            whole = edit.constant(f"{name}_quantized", whole_steps(weights, steps))
            # Runtimes fold these two while loading, which they do not for a DequantizeLinear.
            floats = edit.before(layer, "Cast", [whole], f"{name}_whole", to=ir.DataType.FLOAT)
            scale = edit.constant(f"{name}_steps", steps)
            restored[key] = edit.before(layer, "Mul", [floats, scale], f"{name}_restored")
        layer.replace_input_with(1, restored[key])
    return save_tidily(model, path)
