"""The three simplifiers, each called as its own documentation does, with its defaults."""

from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir

from host_tools.graph.shapes import Shapes
from host_tools.graph.walking import count_operators


def _onnxsim(model: onnx.ModelProto) -> onnx.ModelProto:
    import onnxsim

    return onnxsim.simplify(model)[0]


def _onnxslim(model: onnx.ModelProto) -> onnx.ModelProto:
    import onnxslim

    return onnxslim.slim(model)


def _onnxscript(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxscript import optimizer

    return optimizer.optimize(model)


PEERS: dict[str, Callable[[onnx.ModelProto], onnx.ModelProto]] = {
    "onnxsim": _onnxsim,
    "onnxslim": _onnxslim,
    "onnxscript": _onnxscript,
}


def operators_left(peer: str, path: Path, shapes: Shapes) -> dict[str, int]:
    """Counted as ours are: without Constant nodes, and with the nodes of If and Loop bodies."""
    model = onnx.load(path)
    for value in model.graph.input:
        for dimension, size in zip(
            value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False
        ):
            dimension.dim_value = size
    return dict(count_operators(ir.from_proto(PEERS[peer](model))))
