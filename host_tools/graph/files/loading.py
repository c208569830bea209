"""Reads an ONNX model from wherever the caller has it, and says what is wrong with a bad one."""

import copy
import os
import re
from pathlib import Path
from typing import IO, TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from host_tools.base.memory import collect_before_reading
from host_tools.graph.defaults import IR_WITH_PLAIN_WEIGHTS, defaults_of, freeze_defaults
from host_tools.graph.files.checks import check_file, check_head, invalid_model
from host_tools.graph.files.nesting import check_nesting, too_deep
from host_tools.graph.files.weight_files import locate_weights
from host_tools.graph.maps import is_map, remove_map_types
from host_tools.graph.naming import name_nodes
from host_tools.graph.walking import reads
from host_tools.graph.weights import all_tensors, detached, is_bulky, replace_tensors, weight_bytes
from sdk.base.text import format_limit, one_line
from sdk.errors import InputError
from sdk.limits import MAX_ONNX_BYTES
from sdk.runtimes.model_formats import HEAD_BYTES, ONNX, format_by_magic

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | onnx.ModelProto | ir.Model

_FILES = "edgeship.files"
_CONSTANT_ATTRIBUTES = {"value"} | {
    f"value_{kind}{plural}" for kind in ("float", "int", "string") for plural in ("", "s")
}
_EXPORT = "Export the model as ONNX from the framework that it was trained in"
# Other formats, by their first bytes.
_OTHER_FORMATS = (
    (rb"....ORTM", "in ONNX Runtime's own ORT format", "Give the .onnx file that it was made from"),
    (rb"....ET\d\d", "an ExecuTorch program", _EXPORT),
    (rb"\x89HDF", "an HDF5 file, as Keras saves", _EXPORT),
    (rb"GGUF", "a GGUF file", _EXPORT),
    (rb'....\x00{4}{"', "a safetensors file, with weights but no graph", _EXPORT),
    (rb"\s*<\?xml", "XML, as OpenVINO saves", _EXPORT),
    (rb"(?i)\s*<(!doctype|html)", "a web page", "Download the model by its raw link"),
)


def load_model(source: ModelSource) -> ir.Model:
    """Return a private copy of the model, sorted, with large external weights left unread.

    `source` is never changed. Weights that are also listed as inputs stop being inputs, and nodes
    without a name of their own get one.
    """
    path, label = source_path(source), source_label(source)
    if isinstance(source, ir.Model):
        model = _copy_of(source, label)
    else:
        model = _deserialize(_read_proto(source, label), label)
    weight_files = locate_weights(model, path, label)
    freeze_defaults(model, defaults_of(source) if isinstance(source, ir.Model) else ())
    model.ir_version = max(model.ir_version, IR_WITH_PLAIN_WEIGHTS)
    name_nodes(model)
    model.meta[_FILES] = (*([path] if path else []), *weight_files)
    return model


def files_of(model: ir.Model) -> tuple[Path, ...]:
    """Return the files that `load_model` read: the model's own, then its external weights."""
    files: tuple[Path, ...] = model.meta.get(_FILES, ())
    return files


def size_of(model: ir.Model) -> int:
    """Return the size of the model's files, or of its weights if it came from memory."""
    return sum(file.stat().st_size for file in files_of(model)) or weight_bytes(model)


def source_path(source: ModelSource) -> Path | None:
    """The file that a source stands for, if there is one."""
    if isinstance(source, str | os.PathLike):
        return Path(source)
    name = getattr(source, "name", None)
    return Path(name) if isinstance(name, str) and Path(name).is_file() else None


def source_label(source: ModelSource) -> str:
    """Return the name of the source for the start of a message."""
    path = source_path(source)
    return "The model" if path is None else f"'{path}'"


def _read_proto(source: ModelSource, label: str) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        proto.CopyFrom(source)
        return proto
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        _refuse_other_formats(check_file(path), label)
        if path.stat().st_size > MAX_ONNX_BYTES:
            raise InputError(
                f"{label} is over {format_limit(MAX_ONNX_BYTES + 1)}, which no ONNX file can be. "
                "Give the .onnx file, with its external weights beside it."
            )
        collect_before_reading(path)
        data = path.read_bytes()
    else:
        data = read_bytes(source)
        check_head(data[:HEAD_BYTES], label)
        _refuse_other_formats(data[:HEAD_BYTES], label)
    try:
        proto.ParseFromString(data)
    except DecodeError as cause:
        if "MaxDepth" in str(cause):
            raise too_deep(label) from cause
        raise InputError(
            f"{label} is not an ONNX model, or is truncated. Export or download it again."
        ) from cause
    return proto


def read_bytes(source: object) -> bytes:
    """Return the bytes of an in-memory source, or of an open file, whose position is restored."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not hasattr(source, "read"):
        raise InputError(
            f"A {type(source).__name__} is not a model. "
            "Give a path, bytes, an open file, an onnx.ModelProto or an onnx_ir.Model."
        )
    file: IO[bytes] = source  # type: ignore[assignment]
    try:
        start = file.tell() if file.seekable() else None
        if not isinstance(file.read(0), bytes):
            raise ValueError("it is open as text")
        data = file.read()
    except (OSError, ValueError) as cause:
        raise InputError(f"Cannot read the model's file: {cause}. Open it with 'rb'.") from cause
    if start is not None:
        file.seek(start)
    return data


def _refuse_other_formats(head: bytes, label: str) -> None:
    if (found := format_by_magic(head)) and found != ONNX:
        raise InputError(f"{label} is {found.noun}, and this needs ONNX. Give the original.")
    for signature, kind, advice in _OTHER_FORMATS:
        if re.match(signature, head, re.DOTALL):
            raise InputError(f"{label} is {kind}, and this needs ONNX. {advice}.")
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x80\x05")):
        raise InputError(
            f"{label} is a zip archive or a pickle, and this needs ONNX. "
            "For a PyTorch file, run: edge convert FILE --to onnx -o model.onnx"
        )


def _deserialize(proto: onnx.ModelProto, label: str) -> ir.Model:
    if not (proto.ir_version and proto.opset_import and proto.graph.output):
        raise InputError(
            f"{label} is not a whole ONNX model: it has no IR version, opset or outputs. "
            "It may be truncated; export or download it again."
        )
    if proto.graph.sparse_initializer:
        raise InputError(f"{label} has sparse weights, which are not supported. Export them dense.")
    remove_map_types(proto.graph)
    for value in (*proto.graph.input, *proto.graph.output):
        if is_map(value.type):
            raise InputError(
                f"{label} has a map, {value.name!r}, among its inputs and outputs. Export it with "
                "tensors only."
            )
    try:
        model = ir.from_proto(proto)
        _put_in_order(model)
        _check_constants(model)
    except (ir.serde.SerdeError, TypeError, ValueError) as cause:
        raise invalid_model(label, _first_cause(cause)) from cause
    check_nesting(model, label)
    return model


def _copy_of(source: ir.Model, label: str) -> ir.Model:
    check_nesting(source, label)
    try:
        model = source.clone()
    except RuntimeError as cause:
        raise InputError(
            f"{label} reads a tensor before it is computed. Call model.graph.sort() first."
        ) from cause
    # A clone shares its tensors, and renaming a weight renames its tensor.
    replace_tensors(model, _own_tensor)
    return model


def _own_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.serde.TensorProtoTensor):
        return copy.copy(tensor)
    if is_bulky(tensor):
        return ir.LazyTensor(lambda: tensor, tensor.dtype, tensor.shape, name=tensor.name)
    return detached(tensor)


def _put_in_order(model: ir.Model) -> None:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        known, ordered = {*graph.inputs, *graph.initializers.values()}, True
        for node in graph:
            ordered = ordered and known.issuperset(reads(node))
            known.update(node.outputs)
        if ordered and known.issuperset(graph.outputs):
            continue
        for value in (*graph.outputs, *(value for node in graph for value in reads(node))):
            if value not in known:
                raise ValueError(f"nothing computes the tensor {value.name!r}")
        graph.sort()


def _check_constants(model: ir.Model) -> None:
    """Refuse malformed small tensors now, since later steps read them as shapes and axes."""
    for node in model.graph.all_nodes():
        if (node.domain, node.op_type) == ("", "Constant") and (
            len(node.attributes) != 1 or not _CONSTANT_ATTRIBUTES.issuperset(node.attributes)
        ):
            raise ValueError(f"the Constant node {node.name!r} has no plain value")
    for tensor in all_tensors(model):
        if not isinstance(tensor, ir.ExternalTensor) and not is_bulky(tensor):
            tensor.numpy()


def _first_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return one_line(error)
