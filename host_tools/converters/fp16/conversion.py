"""fp16 for GPUs, with fp32 inputs and outputs, and fp32 wherever fp16 would break the answer.

ONNX Runtime's own converter casts to fp16 between two nodes that it was told to keep in fp32,
which is just where a normalization overflows.
"""

import numpy as np
import onnx_ir as ir
from onnx import defs
from onnx_ir.passes import common

from host_tools.base.memory import collecting_rarely
from host_tools.converters.base import Converted, ConverterInput, NotApplicableError
from host_tools.converters.fp16.operators import ALWAYS_FP32, tensorrt_needs_fp32
from host_tools.converters.fp16.ranges import headroom, is_single, measure_peaks, needing_fp32
from host_tools.converters.opsets import lowest_precision, opset_of, raise_opset
from host_tools.graph.analysis.selections import selecting_nodes
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import save_model
from host_tools.graph.inlining import inline_functions
from host_tools.graph.naming import fresh_tensor_names, name_nodes
from host_tools.graph.shapes import infer_shapes
from host_tools.graph.walking import bodies, reads
from sdk.errors import ConversionError, InferenceError

# This is the first opset with `Where`, which the range probes use. TensorRT starts there too.
_OLDEST_OPSET = 9
_NAMES_SHOWN = 5


@collecting_rarely()
def to_fp16(source: ConverterInput) -> Converted:
    model = load_model(source.path)
    if (precision := lowest_precision(model)) != "fp32":
        raise NotApplicableError(f"the model is {precision} already")
    inline_functions(model)
    model = raise_opset(model, _OLDEST_OPSET)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    name_nodes(model)
    infer_shapes(model)
    source.progress("Measuring ranges for fp16")
    samples = source.calibration or source.examples
    try:
        measured = measure_peaks(model, samples)
    except InferenceError as cause:
        raise ConversionError(f"the model's ranges cannot be measured: {cause}") from cause
    able, delicate = _able_nodes(model), needing_fp32(model, measured)
    halved = {node: inputs for node, inputs in able.items() if node not in delicate}
    if not any(is_single(value) for node in halved for value in node.outputs):
        raise NotApplicableError(
            "every float32 operator of the model would overflow or vanish in fp16"
            if able
            else "no float32 operator outside If and Loop bodies, and before a final ArgMax, "
            "TopK or NMS, can run in fp16"
        )
    factor = headroom(model, halved, samples, measured)
    _halve(model, halved)
    path = source.folder / "model.onnx"
    in_fp32 = [node.name or "" for node in able if node in delicate]
    notes = _notes(in_fp32, bool(source.calibration))
    return Converted(path, save_model(model, path), notes=notes, headroom=factor)


def _able_nodes(model: ir.Model) -> dict[ir.Node, list[int]]:
    """Return the nodes that can run in fp16, each with the indices of its fp16 inputs."""
    able, selecting = {}, selecting_nodes(model.graph)
    # Arithmetic on sizes must be exact, so only what follows from the inputs' values is changed.
    data = set(model.graph.inputs)
    for node in model.graph:
        if node.op_type not in ("Shape", "Size") and not data.isdisjoint(reads(node)):
            data.update(node.outputs)
            places = _fp16_inputs(node, opset_of(model) or _OLDEST_OPSET)
            if places and node not in selecting:
                able[node] = places
    return able


def _fp16_inputs(node: ir.Node, opset: int) -> list[int]:
    values = [value for value in (*node.inputs, *node.outputs) if value and value.name]
    if (
        node.domain
        or node.op_type in ALWAYS_FP32
        or tensorrt_needs_fp32(node)
        or any(bodies(node))
        or not all(isinstance(value.type, ir.TensorType) for value in values)
    ):
        return []
    schema = defs.get_schema(node.op_type, opset)
    # The last parameter of a variadic operator stands for all the rest.
    taken, given = (
        {
            index: formal[min(index, len(formal) - 1)]
            for index, value in enumerate(actual)
            if is_single(value)
        }
        for formal, actual in ((schema.inputs, node.inputs), (schema.outputs, node.outputs))
    )
    places = [index for index, formal in taken.items() if "tensor(float16)" in formal.types]
    # An output whose type no input sets, as that of a Cast, would stay float32.
    follows = {formal.type_str for formal in given.values()} <= {taken[i].type_str for i in places}
    return places if follows else []


def _halve(model: ir.Model, nodes: dict[ir.Node, list[int]]) -> None:
    """Switch `nodes` to fp16. A Cast keeps each tensor's name and type for its other readers."""
    graph, fresh = model.graph, fresh_tensor_names(model)
    halves: dict[ir.Value, ir.Value] = {}

    def new_value(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        name = fresh.like(f"{value.name}_fp16")
        return ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)

    def cast(value: ir.Value, result: ir.Value) -> ir.Node:
        return ir.node("Cast", [value], {"to": int(result.dtype or 0)}, outputs=[result])

    for node, places in nodes.items():
        for index in places:
            value = node.inputs[index]
            assert value is not None
            if value not in halves:
                halves[value] = half = new_value(value, ir.DataType.FLOAT16)
                if value.const_value is None:
                    graph.insert_before(node, cast(value, half))
                else:
                    half.const_value = ir.tensor(value.const_value.numpy().astype(np.float16))
                    graph.register_initializer(half)
            node.replace_input_with(index, halves[value])
        for half in filter(is_single, node.outputs):
            single = new_value(half, ir.DataType.FLOAT)
            half.replace_all_uses_with(single, replace_graph_outputs=True)
            half.name, single.name = single.name, half.name
            half.type = ir.TensorType(ir.DataType.FLOAT16)
            graph.insert_after(node, cast(half, single))
            halves[single] = half
    # Asking for a size is no reason to widen a whole tensor.
    for node in graph:
        if node.op_type in ("Shape", "Size") and (value := node.inputs[0]) in halves:
            writer = value.producer()
            if writer is not None and writer.inputs[:1] == (halves[value],):
                node.replace_input_with(0, halves[value])
    common.RemoveUnusedNodesPass()(model)
    name_nodes(model)


def _notes(in_fp32: list[str], real_samples: bool) -> tuple[str, ...]:
    notes = []
    if in_fp32:
        more = f" and {len(in_fp32) - _NAMES_SHOWN} more" if len(in_fp32) > _NAMES_SHOWN else ""
        names = ", ".join(in_fp32[:_NAMES_SHOWN])
        notes.append(f"kept in fp32, where fp16 could overflow or vanish: {names}{more}")
    if not real_samples:
        notes.append(
            "ranges come from synthetic inputs; --samples would show overflow on real ones"
        )
    return tuple(notes)
