"""Runs an ONNX or TFLite model with every inner float tensor as an output. Runs in the worker."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from host_tools.converters.tflite.graph import Graph
from host_tools.graph.checking.running import answers
from host_tools.graph.files.loading import load_model
from host_tools.graph.inlining import inline_functions
from host_tools.graph.naming import name_nodes
from host_tools.graph.walking import downstream, names_of, operator_name, reads
from host_tools.models.opening import OpenedModel
from sdk.errors import InputError
from sdk.interface import Tensors, TensorSpec
from sdk.runtimes.backends import open_runner
from sdk.runtimes.model_formats import ONNX, TFLITE, ModelFormat

_FLOATS = (None, ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)


class TappedNode(NamedTuple):
    node: str
    operator: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]


class Tapped(NamedTuple):
    # In running order.
    steps: list[TappedNode]
    # For each sample: the outputs, and the float tensors that the steps write.
    run: Callable[[Sequence[Tensors]], list[Tensors]]


def tap(opened: OpenedModel, path: Path) -> Tapped:
    """Expose the model's inner tensors. A TFLite model is copied to `path` for that."""
    if opened.runner_config.provider != "cpu":
        raise InputError(
            "The Edge TPU does not show its inner tensors, so --layers cannot work. "
            "Give the int8 file that it was compiled from."
        )
    if opened.runner_config.runtime == "openvino":
        raise InputError(
            "OpenVINO does not show its inner tensors, so --layers cannot work for bf16. "
            "Leave --layers out."
        )
    require_inner_tensors(opened.format)
    return _tap_onnx(opened) if opened.format == ONNX else _tap_tflite(opened, path)


def require_inner_tensors(model_format: ModelFormat) -> None:
    if model_format not in (ONNX, TFLITE):
        raise InputError(
            f"--layers cannot work, since {model_format.noun} does not show its inner tensors. "
            "Leave it out, or give the ONNX model."
        )


def _tap_onnx(opened: OpenedModel) -> Tapped:
    model = load_model(opened.runner_config.path)
    inline_functions(model)
    name_nodes(model)
    graph = model.graph
    varying = downstream(graph, graph.inputs)
    nodes = [node for node in graph if not varying.isdisjoint(node.outputs)]
    inner = [
        value
        for node in nodes
        if "QuantizeLinear" not in node.op_type and node.op_type != "DequantizeLinear"
        for value in node.outputs
        if value.name and value.dtype in _FLOATS
    ]
    shown = {value.name or "": _as_read(value) for value in inner}
    shown |= {value.name or "": value for value in graph.outputs}
    outputs = list(dict.fromkeys(shown.values()))
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    steps = [
        TappedNode(
            node.name or "", operator_name(node), names_of(reads(node)), names_of(node.outputs)
        )
        for node in nodes
    ]

    def run(samples: Sequence[Tensors]) -> list[Tensors]:
        return [
            {
                name: array
                for name, value in shown.items()
                if isinstance(array := found[value.name or ""], np.ndarray)
            }
            for found in answers(model, samples)
        ]

    return Tapped(steps, run)


def _as_read(value: ir.Value) -> ir.Value:
    """Return a tensor as the next layer sees it, after any quantizing and dequantizing."""
    readers = value.consumers()
    if not readers or any(reader.op_type != "QuantizeLinear" for reader in readers):
        return value
    restorers = (n for n in readers[0].outputs[0].consumers() if n.op_type == "DequantizeLinear")
    return next((node.outputs[0] for node in restorers), value)


def _tap_tflite(opened: OpenedModel, path: Path) -> Tapped:
    graph, config = Graph(Path(opened.runner_config.path)), opened.runner_config
    names = {index: graph.name(index) for index in graph.inputs} | _output_names(graph, opened)
    taken = {spec.name for spec in opened.tensors} | set(names.values())
    varying, steps, added = set(graph.inputs), [], []
    for operator in graph.operators:
        inputs = [index for index in operator.inputs if index in varying]
        if not inputs:
            continue
        varying.update(operator.outputs)
        for index in operator.outputs:
            if index in names:
                continue
            name = graph.name(index)
            names[index] = name = f"{name}#{index}" if not name or name in taken else name
            taken.add(name)
            graph.tensors[index].name = name.encode()
            if graph.dtype(index).startswith("float") or graph.quantization(index):
                graph.outputs.append(index)
                added.append(TensorSpec(name, "float32", None))
        read, written = (tuple(names[i] for i in side) for side in (inputs, operator.outputs))
        steps.append(TappedNode(written[0], graph.kind(operator), read, written))
    graph.write(path)
    tapped = replace(config, path=str(path), outputs=(*opened.tensors, *added))

    def run(samples: Sequence[Tensors]) -> list[Tensors]:
        with closing(open_runner(tapped)) as runner:
            return [runner.run(feeds) for feeds in samples]

    return Tapped(steps, run)


def _output_names(graph: Graph, opened: OpenedModel) -> dict[int, str]:
    """Return the runner's name for each output: from its binding, the signature or the tensor."""
    names = {index: graph.name(index) for index in graph.outputs}
    for signature in graph.model.signatureDefs or ():
        names |= {entry.tensorIndex: entry.name.decode() for entry in signature.outputs or ()}
    bound = {binding.tensor: binding.name for binding in opened.runner_config.output_bindings}
    return {index: bound.get(name, name) for index, name in names.items()}
