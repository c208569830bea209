"""Describes a TFLite model without running it."""

import copy
import math
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from host_tools.converters.tflite.graph import Graph, Operator, schema
from host_tools.converters.tflite.interface import describe
from host_tools.inspection.report import (
    SHOWN_VALUES,
    ModelReport,
    NodeDetail,
    OperatorTally,
    Quantization,
    TensorDetail,
)
from sdk.errors import InputError

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_RECURRENT = ("LSTM", "RNN", "SVDF")
_ENUMERATIONS = {"padding": "Padding", "fusedActivationFunction": "ActivationFunctionType"}


def describe_tflite(path: Path, nodes: bool) -> ModelReport:
    interface, main = describe(path), Graph(path)
    try:
        tally = _tally(main)
        details = tuple(_nodes(main)) if nodes else None
        metadata = {
            entry.name.decode(errors="replace"): _text(main.model.buffers[entry.buffer].data)
            for entry in main.model.metadata or ()
        }
    except (struct.error, AttributeError, LookupError, TypeError, ValueError) as cause:
        raise InputError(f"'{path}' is damaged or cut short. Copy it again.") from cause
    return ModelReport(
        format="tflite",
        size=path.stat().st_size,
        producer=(main.model.description or b"").decode(errors="replace"),
        opsets={},
        ir_version=None,
        inputs=interface.inputs,
        outputs=interface.outputs,
        metadata=metadata,
        operators=tally.rows(),
        totals=tally.totals(),
        weight_bytes_by_type=dict(tally.bytes_by_type.most_common()),
        nodes=details,
    )


def subgraphs(main: Graph) -> Iterator[Graph]:
    """Yield the main graph, then the bodies of IF and WHILE."""
    for subgraph in main.model.subgraphs:
        view = copy.copy(main)
        view.tensors, view.operators = subgraph.tensors or [], subgraph.operators or []
        yield view


def _tally(main: Graph) -> OperatorTally:
    tally = OperatorTally()
    seen: set[int] = set()
    for graph in subgraphs(main):
        # Half-precision weights reach their operator through a DEQUANTIZE.
        stored = {
            operator.outputs[0]: operator.inputs[0]
            for operator in graph.of_kind("DEQUANTIZE")
            if graph.is_constant(operator.inputs[0])
        }
        for operator in graph.operators:
            kind = graph.kind(operator)
            tally.counts[kind] += 1
            if kind == "DEQUANTIZE" and operator.outputs[0] in stored:
                continue
            inputs = [stored.get(index, index) for index in operator.inputs if index >= 0]
            for index in filter(graph.is_constant, inputs):
                buffer, dtype, shape = (
                    graph.tensors[index].buffer,
                    graph.dtype(index),
                    graph.shape(index),
                )
                if buffer not in seen:
                    seen.add(buffer)
                    is_index = dtype in ("int32", "int64") and _scaling(graph, index) is None
                    size = len(graph.model.buffers[buffer].data)
                    tally.add_weight(kind, dtype, size, 0 if is_index else int(math.prod(shape)))
            if kind not in _CONVERSIONS and any(_scaling(graph, index) for index in inputs):
                tally.quantized[kind] += 1
            tally.multiply_adds[kind] += _multiply_adds(graph, operator)
            tally.uncounted += kind.endswith(_RECURRENT) or bool(graph.code(operator).customCode)
    return tally


def _multiply_adds(graph: Graph, operator: Operator) -> int:
    def sizes(index: int) -> list[int]:
        return list(map(int, graph.shape(index)))

    kind = graph.kind(operator)
    if kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
        kernel = sizes(operator.inputs[1])
        each = kernel[1:3] if kind == "DEPTHWISE_CONV_2D" else kernel[1:]
        return math.prod(sizes(operator.outputs[0]) + each)
    if kind == "CONV_3D":
        return math.prod(sizes(operator.outputs[0]) + sizes(operator.inputs[1])[:-1])
    if kind == "TRANSPOSE_CONV":
        return math.prod(sizes(operator.inputs[2]) + sizes(operator.inputs[1])[:-1])
    if kind == "BATCH_MATMUL":
        depth = sizes(operator.inputs[0])[-2 if getattr(operator.builtinOptions, "adjX", 0) else -1]
        return math.prod(sizes(operator.outputs[0])) * depth
    return 0


def _nodes(main: Graph) -> Iterator[NodeDetail]:
    for number, graph in enumerate(subgraphs(main)):
        for position, operator in enumerate(graph.operators):
            options = vars(operator.builtinOptions) if operator.builtinOptions else {}
            yield NodeDetail(
                f"{graph.kind(operator)}_{position}",
                graph.kind(operator),
                f"subgraph {number}" if number else None,
                {name: _option(name, value) for name, value in options.items()},
                tuple(_tensor(graph, index) for index in operator.inputs),
                tuple(_tensor(graph, index) for index in operator.outputs),
            )


def _option(name: str, value: object) -> object:
    if name in _ENUMERATIONS:
        members = vars(getattr(schema(), _ENUMERATIONS[name]))
        return next((key for key in members if key.isupper() and members[key] == value), value)
    return _text(value) if isinstance(value, bytes) else np.asarray(value).tolist()


def _tensor(graph: Graph, index: int) -> TensorDetail | None:
    if index < 0:
        return None
    dtype, shape, weight = (
        graph.dtype(index),
        tuple(map(int, graph.shape(index))),
        graph.is_constant(index),
    )
    few = weight and math.prod(shape) <= SHOWN_VALUES and dtype in ("int32", "int64", "float32")
    values = tuple(graph.constant(index).ravel().tolist()) if few else None
    return TensorDetail(graph.name(index), dtype, shape, weight, values, _scaling(graph, index))


def _scaling(graph: Graph, index: int) -> Quantization | None:
    found = graph.tensors[index].quantization
    if (
        found is None
        or found.scale is None
        or not len(found.scale)
        or "int" not in graph.dtype(index)
    ):
        return None
    scale = tuple(map(float, found.scale))
    zero = (0,) * len(scale) if found.zeroPoint is None else tuple(map(int, found.zeroPoint))
    return Quantization(scale, zero, found.quantizedDimension if len(scale) > 1 else None)


def _text(data: bytes | None) -> str:
    raw = b"" if data is None else bytes(data)
    text = raw.rstrip(b"\0").decode(errors="replace")
    return text if text.isascii() and text.isprintable() else f"({len(raw)} bytes)"
