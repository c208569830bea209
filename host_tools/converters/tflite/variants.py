"""The variants `tflite-fp32` and `tflite-int8`."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from host_tools.converters.base import Converted, ConverterInput, NotApplicableError
from host_tools.converters.tflite.binding import bind, open_bound, single_rows
from host_tools.converters.tflite.check import graph_problems, shape_problems
from host_tools.converters.tflite.environment import run_worker
from host_tools.converters.tflite.graph import Graph, flatbuffer_tools, tally
from host_tools.converters.tflite.int8.quantization import quantize
from host_tools.converters.tflite.int8.tail import find_tail, join_tail
from host_tools.converters.tflite.layouts import moved
from host_tools.converters.tflite.lowering.operators import lower
from host_tools.converters.tflite.rewrites import tidy
from host_tools.graph.analysis.slices import untried_limit
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import save_model
from host_tools.graph.shapes import Shapes
from host_tools.graph.simplify.passes import MAX_FOLDED_BYTES
from host_tools.graph.simplify.simplification import simplify_model
from host_tools.graph.walking import constants
from sdk.base.text import one_line
from sdk.errors import ConversionError, InferenceError
from sdk.runtimes.rows import batched_inputs

# The quantizer needs ranges from inside these layers, which no run shows.
_FUSED_LAYERS = [
    f"{ways}DIRECTIONAL_SEQUENCE_{kind}" for ways in ("UNI", "BI") for kind in ("LSTM", "RNN")
]


def to_tflite_fp32(source: ConverterInput) -> Converted:
    return _convert(source, source.folder / "model.tflite", may_fuse=True)


def _convert(source: ConverterInput, path: Path, may_fuse: bool) -> Converted:
    flatbuffer_tools()  # Name a missing extra before the converter is downloaded.
    model = _fixed_model(source)
    lower(model, may_fuse)
    names = _use_plain_names(model)
    plain = source.folder / "plain.onnx"
    save_model(model, plain)
    source.progress("Converting to TFLite")
    run_worker("convert", plain, path, source.progress)
    graph = Graph(path)
    _restore_names(graph, names)
    _refuse_unusable(graph)
    _settle_shapes(graph, path)
    tidy(graph)
    graph.write(path)
    notes = ("A batch runs one row at a time.",) if batched_inputs(source.inputs) else ()
    return replace(bind(source, path), notes=notes)


def to_tflite_int8(source: ConverterInput) -> Converted:
    if not source.calibration:
        raise NotApplicableError("int8 needs real inputs to calibrate on. Give --samples.")
    floats = source.built["tflite-fp32"]
    original = Graph(floats.path)
    if original.of_kind(*_FUSED_LAYERS):
        floats = _convert(source, source.folder / "unrolled.tflite", may_fuse=False)
        original = Graph(floats.path)
    if len(original.model.subgraphs) > 1 or original.of_kind(*_FUSED_LAYERS):
        raise NotApplicableError(
            "A model with a Loop, an If or a recurrent layer of many steps stays in float."
        )
    feeds = [
        {found.tensor: moved(row[found.name], found.axes) for found in floats.input_bindings}
        for row in single_rows(source, source.calibration)
    ]
    path = source.folder / "model.tflite"
    tail = find_tail(original, floats.path, feeds)
    quantize(floats.path, tail, feeds, path, source.progress)
    graph = Graph(path)
    notes = (*floats.notes, *_float_remains(graph))
    if tail:
        notes += (f"The {len(tail)} operators after the last layers stay in float.",)
    join_tail(graph, original, tail)
    graph.write(path)
    converted = replace(floats, path=path, notes=notes)
    try:
        open_bound(source, converted).run(source.calibration[0])
    except InferenceError as cause:
        raise ConversionError(f"The int8 file does not run. {cause}") from cause
    return converted


def _float_remains(graph: Graph) -> list[str]:
    kinds = [
        graph.kind(operator)
        for operator in graph.operators
        if graph.kind(operator) not in ("QUANTIZE", "DEQUANTIZE")
        and any(graph.dtype(index) == "float32" for index in graph.variables(operator))
    ]
    return [f"These operators stay in float: {tally(kinds)}."] if kinds else []


def _fixed_model(source: ConverterInput) -> ir.Model:
    """Load the model with a batch of one and its constants folded."""
    if problems := shape_problems(source.inputs):
        raise NotApplicableError(" ".join(problems))
    model = load_model(source.path)
    if batched_inputs(source.inputs) or _has_unfolded_constants(model):
        shapes = {
            spec.name: tuple(size if isinstance(size, int) else 1 for size in spec.shape)
            for spec in source.inputs
            if spec.shape
        }
        _refuse_cut_batch(model, shapes, batched_inputs(source.inputs))
        model = simplify_model(model, shapes, MAX_FOLDED_BYTES)
    if problems := graph_problems(model):
        raise NotApplicableError(" ".join(problems))
    return model


def _refuse_cut_batch(model: ir.Model, one_row: Shapes, batched: list[str]) -> None:
    two_rows = {**one_row, **{name: (2, *one_row[name][1:]) for name in batched}}
    if batched and (limit := untried_limit(model, one_row, two_rows)):
        example = "x".join(map(str, one_row[batched[0]]))
        raise NotApplicableError(
            f"The model cuts its batch at {limit}, and TFLite runs one row at a time. Fix the "
            f"size, such as with --shape {batched[0]}={example}"
        )


def _has_unfolded_constants(model: ir.Model) -> bool:
    """Whether large constants were left unfolded, which TFLite would compute in every call."""
    constant = constants(model.graph)
    stored = ("Constant", "DequantizeLinear")
    return any(node.op_type not in stored and node.outputs[0] in constant for node in model.graph)


def _use_plain_names(model: ir.Model) -> dict[str, str]:
    """Give the inputs and outputs names that the converter leaves alone; return the real ones."""
    names: dict[str, str] = {}
    for value in dict.fromkeys([*model.graph.inputs, *model.graph.outputs]):
        plain = f"edgeship_{len(names)}"
        names[plain], value.name = value.name or "", plain
    return names


def _restore_names(graph: Graph, names: dict[str, str]) -> None:
    inputs, outputs = ([names.get(name, name) for name in side] for side in graph.end_names())
    graph.name_ends(inputs, outputs)


def _refuse_unusable(graph: Graph) -> None:
    """Refuse a custom operator or a broken graph, which the converter reports as success."""
    custom = [graph.kind(found) for found in graph.operators if graph.code(found).customCode]
    if custom:
        raise NotApplicableError(
            f"These operators have no TFLite equivalent as this model uses them: {tally(custom)}. "
            "Export the model without them, or cut them off with `edge extract`."
        )
    computed = {*graph.inputs, *(index for found in graph.operators for index in found.outputs)}
    needed = {*graph.outputs, *(index for found in graph.operators for index in found.inputs)}
    for index in sorted(needed - computed - {-1}):
        has_value = graph.is_constant(index) or graph.tensors[index].isVariable
        if not has_value and all(graph.shape(index)):
            raise ConversionError(
                f"The TFLite converter left '{graph.name(index)}' without a value. Export the "
                "model without that node or output, or cut it off with `edge extract`."
            )


def _settle_shapes(graph: Graph, path: Path) -> None:
    """Fix the shapes that the converter wrongly marks as dynamic, or the Edge TPU maps nothing."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    computed = [index for operator in graph.operators for index in operator.outputs]
    if any(graph.dtype(index) != "float32" for index in computed):
        return  # Integers that are computed may be sizes, and depend on the data.
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    try:
        interpreter = Interpreter(
            model_content=path.read_bytes(), experimental_op_resolver_type=plain
        )
        interpreter.allocate_tensors()
    except (RuntimeError, ValueError) as cause:
        raise ConversionError(f"The converted file does not load: {one_line(cause)}") from cause
    shapes = {found["index"]: found["shape"].tolist() for found in interpreter.get_tensor_details()}
    for index in shapes.keys() & computed:
        graph.tensors[index].shape, graph.tensors[index].shapeSignature = shapes[index], None
