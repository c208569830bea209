"""Reads the inputs, outputs and precision of a TFLite file, without running it."""

from dataclasses import dataclass
from pathlib import Path

from host_tools.converters.tflite.graph import Graph
from sdk.errors import InputError
from sdk.interface import TensorSpec
from sdk.runtimes.litert.edgetpu import CUSTOM_OPERATOR

_QUANTIZED = ("int8", "uint8", "int16")


@dataclass(frozen=True)
class Description:
    # The tensors as the runner shows them: named as in the signature, and float32 if quantized.
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # The lowest precision that the file stores or computes in: "fp32", "fp16" or "int8".
    precision: str
    compiled_for_edgetpu: bool
    # Each operator, with the shapes that it reads. New weights leave it as it is.
    wiring: tuple[tuple[str, tuple[tuple[int, ...], ...]], ...]


def describe(path: Path) -> Description:
    graph = Graph(path)
    signatures = graph.model.signatureDefs or []
    if len(signatures) > 1:
        raise InputError(f"'{path}' has {len(signatures)} signatures. Export it with one.")
    inputs = {e.tensorIndex: e.name for found in signatures for e in found.inputs or ()}
    outputs = {e.tensorIndex: e.name for found in signatures for e in found.outputs or ()}
    compiled = bool(graph.of_kind(CUSTOM_OPERATOR))
    return Description(
        tuple(_spec(graph, index, inputs.get(index)) for index in graph.inputs),
        tuple(_spec(graph, index, outputs.get(index)) for index in graph.outputs),
        "int8" if compiled else _precision(graph),
        compiled,
        tuple(
            (graph.kind(each), tuple(graph.shape(i) for i in each.inputs or () if i >= 0))
            for each in graph.operators or ()
        ),
    )


def _spec(graph: Graph, index: int, name: bytes | None) -> TensorSpec:
    quantized = graph.dtype(index) in _QUANTIZED and graph.quantization(index)
    sizes = graph.tensors[index].shapeSignature or graph.shape(index)
    return TensorSpec(
        name.decode(errors="replace") if name else graph.name(index),
        "float32" if quantized else graph.dtype(index),
        tuple("?" if size < 0 else size for size in sizes),
    )


def _precision(graph: Graph) -> str:
    stored = {graph.dtype(index) for index in range(len(graph.tensors))}
    scaled = any(
        tensor.quantization and tensor.quantization.scale is not None for tensor in graph.tensors
    )
    if scaled and stored & {"int4", *_QUANTIZED}:
        return "int8"
    return "fp16" if "float16" in stored else "fp32"
