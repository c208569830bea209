"""Reads an ONNX model from wherever the caller has it, and says what is wrong with a bad one."""

import copy
import os
from pathlib import Path
from typing import IO, TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from host_tools.graph.naming import name_nodes
from host_tools.graph.walking import reads
from host_tools.graph.weights import all_tensors, in_memory, is_bulky, replace_tensors, weight_bytes
from sdk.errors import InputError
from sdk.text import one_line

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | onnx.ModelProto | ir.Model

_FILES = "edgeship.files"
_CONSTANT_FORMS = {"value"} | {
    f"value_{kind}{plural}" for kind in ("float", "int", "string") for plural in ("", "s")
}
_LFS_POINTER = b"version https://git-lfs"
# Before this IR version, every weight had to be listed as an input too.
_IR_WITH_PLAIN_WEIGHTS = 4


def load_model(source: ModelSource) -> ir.Model:
    """A model of the caller's own, in running order, with large external weights left unread.

    `source` is never changed. Weights that are also listed as inputs stop being inputs, and nodes
    without a name of their own get one.
    """
    path, label = source_path(source), source_label(source)
    if isinstance(source, ir.Model):
        model = _copy_of(source, label)
    else:
        model = _deserialize(_read_proto(source, label), label)
    weights = _WeightFiles(path, label)
    replace_tensors(model, weights.locate)
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)
    model.ir_version = max(model.ir_version, _IR_WITH_PLAIN_WEIGHTS)
    name_nodes(model)
    model.meta[_FILES] = (*([path] if path else []), *weights.files)
    return model


def files_of(model: ir.Model) -> tuple[Path, ...]:
    """The files that `load_model` took the model from: its own, then its external weights."""
    files: tuple[Path, ...] = model.meta.get(_FILES, ())
    return files


def size_of(model: ir.Model) -> int:
    """Bytes of the files that a model came from; for one from memory, of its weights."""
    return sum(file.stat().st_size for file in files_of(model)) or weight_bytes(model)


def source_path(source: ModelSource) -> Path | None:
    """The file that a source stands for, if there is one."""
    if isinstance(source, str | os.PathLike):
        return Path(source)
    name = getattr(source, "name", None)
    return Path(name) if isinstance(name, str) and Path(name).is_file() else None


def source_label(source: ModelSource) -> str:
    """What a message calls the source, at the start of a sentence."""
    path = source_path(source)
    return "The model" if path is None else f"'{path}'"


def check_file(path: Path) -> bytes:
    """Refuse what cannot be a model of any format; return the file's first bytes."""
    if path.is_dir():
        raise InputError(f"'{path}' is a folder. Give the model file in it.")
    if not path.exists():
        raise InputError(f"'{path}' does not exist. Check the path.")
    if not path.is_file():
        raise InputError(f"'{path}' is not a regular file. Save the model to a file first.")
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as cause:
        raise InputError(f"Cannot read '{path}': {cause.strerror}. Check its rights.") from cause
    _check_head(head, f"'{path}'")
    return head


def _check_head(head: bytes, label: str) -> None:
    if not head:
        raise InputError(f"{label} is empty. Export or download it again.")
    if head.startswith(_LFS_POINTER):
        raise InputError(f"{label} is a Git LFS pointer, not the file itself. Run: git lfs pull")


def _read_proto(source: ModelSource, label: str) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        proto.CopyFrom(source)
        return proto
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        _refuse_other_formats(check_file(path), label)
        if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise InputError(
                f"{label} is over 2 GB, which no ONNX file can be. "
                "Give the .onnx file, with its external weights beside it."
            )
        data = path.read_bytes()
    else:
        data = read_bytes(source)
        _check_head(data[:64], label)
        _refuse_other_formats(data[:64], label)
    try:
        proto.ParseFromString(data)
    except DecodeError as cause:
        if "MaxDepth" in str(cause):
            raise InputError(
                f"{label} nests If, Loop or Scan about 30 deep or more, which protobuf cannot "
                "read. Export it with fewer levels."
            ) from cause
        raise InputError(
            f"{label} is not an ONNX model, or is truncated. Export or download it again."
        ) from cause
    return proto


def read_bytes(source: object) -> bytes:
    """The bytes of a source that is held in memory, or of an open file, which stays where it is."""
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
    if head[4:8] == b"TFL3":
        raise InputError(f"{label} is a TFLite model, and this needs ONNX. Give the original.")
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
    for value in (*proto.graph.input, *proto.graph.output):
        if value.type.HasField("map_type") or value.type.sequence_type.elem_type.HasField(
            "map_type"
        ):
            raise InputError(
                f"{label} has a map, {value.name!r}, among its inputs and outputs. Export it with "
                "tensors only; in skl2onnx, that is options={'zipmap': False}."
            )
    try:
        model = ir.from_proto(proto)
        _put_in_order(model)
        _check_constants(model)
    except (ir.serde.SerdeError, TypeError, ValueError) as cause:
        raise _invalid(label, cause) from cause
    return model


def _copy_of(source: ir.Model, label: str) -> ir.Model:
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
    return ir.serde.TensorProtoTensor(copy.deepcopy(tensor.raw))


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
    """Later steps read small tensors as shapes and axes, and must not stumble there."""
    for node in model.graph.all_nodes():
        if (node.domain, node.op_type) == ("", "Constant") and (
            len(node.attributes) != 1 or not _CONSTANT_FORMS.issuperset(node.attributes)
        ):
            raise ValueError(f"the Constant node {node.name!r} has no plain value")
    for tensor in all_tensors(model):
        if not isinstance(tensor, ir.ExternalTensor) and not is_bulky(tensor):
            tensor.numpy()


def _invalid(label: str, cause: BaseException) -> InputError:
    while cause.__cause__ is not None:
        cause = cause.__cause__
    return InputError(f"{label} is not a valid ONNX model: {one_line(cause)}. Export it again.")


class _WeightFiles:
    """Finds and checks the files that external tensors name."""

    def __init__(self, model_path: Path | None, label: str) -> None:
        self._model_path, self._label = model_path, label
        self._found: dict[tuple[str, str], tuple[Path, int]] = {}

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(path for path, _ in self._found.values()))

    def locate(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.UNDEFINED:
            raise _invalid(self._label, ValueError(f"the weight {tensor.name!r} has no type"))
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        key = (os.fspath(tensor.base_dir), os.fspath(tensor.location))
        if key not in self._found:
            self._found[key] = self._find(*key)
        path, size = self._found[key]
        offset = tensor.offset or 0
        if offset < 0 or tensor.length not in (None, 0, tensor.nbytes):
            raise _invalid(self._label, ValueError(f"{tensor.name!r} has a wrong offset or length"))
        if size < offset + tensor.nbytes:
            check_file(path)
            raise InputError(
                f"The weights file '{path}' is too short: {tensor.name!r} ends at byte "
                f"{offset + tensor.nbytes}, and the file has {size}. Copy or download it again."
            )
        located = external_tensor(tensor, path.name, offset, path.parent)
        return located if is_bulky(located) else in_memory(located)

    def _find(self, base: str, location: str) -> tuple[Path, int]:
        if base:
            folders = [Path(base).resolve()]
        elif self._model_path is not None:
            # A download cache links both the model and its weights into one other folder.
            folders = [self._model_path.parent.resolve(), self._model_path.resolve().parent]
        else:
            raise InputError(
                f"{self._label} keeps its weights in {location!r}, which cannot be found from "
                "memory. Give the path of the .onnx file instead."
            )
        named = folders[0] / location.replace("\0", " ")
        path = Path(os.path.realpath(named))
        if Path(location).is_absolute() or not any(map(path.is_relative_to, folders)):
            raise InputError(
                f"{self._label} takes weights from {location!r}, outside its own folder. "
                "Save it again with the weights beside it."
            )
        if not path.is_file():
            raise InputError(
                f"{self._label} keeps its weights in {location!r}, which is missing. "
                f"Copy that file to '{named}'."
            )
        status = path.stat()
        if status.st_nlink > 1:
            raise InputError(
                f"The weights file '{path}' is a hard link, which ONNX refuses to read. "
                "Put a plain copy in its place."
            )
        return path, status.st_size


def external_tensor(
    like: ir.TensorProtocol, location: str, offset: int, folder: Path
) -> ir.ExternalTensor:
    return ir.ExternalTensor(
        location,
        offset,
        like.nbytes,
        like.dtype,
        shape=ir.Shape(like.shape.numpy()),
        name=like.name or "",
        doc_string=like.doc_string,
        metadata_props=dict(like.metadata_props),
        base_dir=folder,
    )
