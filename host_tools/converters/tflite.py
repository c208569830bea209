"""The variants `tflite-fp32` and `tflite-int8`."""

from dataclasses import replace

import onnx_ir as ir

from host_tools.converters.base import Converted, NotApplicableError, Source
from host_tools.converters.tflite_binding import bind
from host_tools.converters.tflite_check import batched_inputs, graph_problems, shape_problems
from host_tools.converters.tflite_environment import run_worker
from host_tools.converters.tflite_graph import Graph, flatbuffer_tools, tally
from host_tools.converters.tflite_rewrites import tidy
from host_tools.graph.loading import load_model
from host_tools.graph.saving import save_model
from host_tools.graph.simplification import simplify_model
from sdk.errors import ConversionError


def to_tflite_fp32(source: Source) -> Converted:
    flatbuffer_tools()  # Name a missing extra before the converter is downloaded.
    model = _fixed_model(source)
    names = _use_plain_names(model)
    plain, path = source.folder / "plain.onnx", source.folder / "model.tflite"
    save_model(model, plain)
    source.progress("Converting to TFLite")
    try:
        run_worker("convert", plain, path, source.progress)
    except NotApplicableError:
        raise
    except ConversionError as cause:
        raise ConversionError(f"The TFLite converter failed: {cause}") from cause
    graph = Graph(path)
    _refuse_custom_operators(graph)
    _restore_names(graph, names)
    tidy(graph)
    graph.write(path)
    notes = ("A batch runs one row at a time.",) if batched_inputs(source.inputs) else ()
    return replace(bind(source, path), notes=notes)


def _fixed_model(source: Source) -> ir.Model:
    """The model for a batch of one."""
    if problems := shape_problems(source.inputs):
        raise NotApplicableError(" ".join(problems))
    model = load_model(source.path)
    if batched_inputs(source.inputs):
        shapes = {
            spec.name: tuple(size if isinstance(size, int) else 1 for size in spec.shape)
            for spec in source.inputs
            if spec.shape
        }
        model = simplify_model(model, shapes)
    if problems := graph_problems(model):
        raise NotApplicableError(" ".join(problems))
    return model


def _use_plain_names(model: ir.Model) -> dict[str, str]:
    """Give the inputs and outputs names that the converter leaves alone; return the real ones."""
    names: dict[str, str] = {}
    for value in dict.fromkeys([*model.graph.inputs, *model.graph.outputs]):
        plain = f"edgeship_{len(names)}"
        names[plain], value.name = value.name or "", plain
    return names


def _restore_names(graph: Graph, names: dict[str, str]) -> None:
    """Let the tensors carry the names as well, which the Edge TPU compiler keeps."""
    for index, tensor in enumerate(graph.tensors):
        if graph.name(index) in names.values():
            tensor.name += f"/{index}".encode()
    for signature in graph.model.signatureDefs:
        for entry in (*signature.inputs, *signature.outputs):
            entry.name = names.get(entry.name.decode(), entry.name.decode()).encode()
            graph.tensors[entry.tensorIndex].name = entry.name


def _refuse_custom_operators(graph: Graph) -> None:
    """The converter reports success after writing an operator that no runtime has."""
    custom = [graph.kind(found) for found in graph.operators if graph.code(found).customCode]
    if custom:
        raise NotApplicableError(
            f"These operators have no TFLite form as this model uses them: {tally(custom)}. "
            "Export the model without them, or cut them off with `edge extract`."
        )
