"""Tells PyTorch's files apart, and finds the inputs and outputs of a TorchScript one."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Dict, Literal, Tuple

from msgspec import DecodeError, Struct, json

from sdk.base.formats import decode_versioned
from sdk.base.text import one_line
from sdk.base.zips import ZIP_DAMAGE, open_member, open_zip
from sdk.errors import InputError
from sdk.hardware import fixes
from sdk.interface import TensorSpec
from sdk.limits import MAX_NAMES_DOCUMENT_BYTES

SIGNATURE_FILE = "edgeship.json"

_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_NUMBER_TYPES = {"int": "int64", "float": "float64", "bool": "bool"}
# Operators that hand on their first argument's values, and so its type.
_RESHAPES = {f"aten::{name}" for name in ("view", "reshape", "slice", "unsqueeze", "contiguous")}


class Signature(Struct, frozen=True):
    """The tensors of `forward`. Our export stores this in the file, as `SIGNATURE_FILE`."""

    inputs: Tuple[TensorSpec, ...]
    # Empty when only running the model can tell.
    outputs: Tuple[TensorSpec, ...]
    # The inputs' shapes when the model was traced.
    example_shapes: Dict[str, Tuple[int, ...]]
    format: int = 1


def import_torch() -> Any:
    try:
        import torch
    except (ImportError, OSError) as cause:
        fix = fixes.pip("install", "torch")
        raise fixes.FixableError(f"PyTorch cannot be imported ({cause}).", fix) from cause
    return torch


def file_kind(file: BinaryIO) -> Literal["torchscript", "pt2", "checkpoint"] | None:
    """Which of PyTorch's formats a file has, if any. Nothing is unpickled."""
    file.seek(0)
    if file.read(2) in _PICKLE_STARTS:
        return "checkpoint"
    members = _members(file)
    if members & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "data.pkl" in members:
        return "torchscript" if "constants.pkl" in members else "checkpoint"
    return None


def _members(file: BinaryIO) -> set[str]:
    """The names in a PyTorch archive, without the one folder that holds them all."""
    try:
        with zipfile.ZipFile(file) as archive:
            return {name.split("/", 1)[-1] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return set()
    finally:
        file.seek(0)


def script_metadata(path: Path) -> dict[str, str]:
    """What Ultralytics packs into a TorchScript file, as the text that it gives an ONNX one."""
    with contextlib.suppress(DecodeError, UnicodeError, *ZIP_DAMAGE), open_zip(path) as archive:
        for name in archive.namelist():
            if name.endswith("/extra/config.txt"):
                with open_member(archive, name) as member:
                    said = json.decode(member.read(MAX_NAMES_DOCUMENT_BYTES), type=Dict[str, Any])
                return {key: str(value) for key, value in said.items()}
    return {}


def load_script(file: BinaryIO, label: str) -> tuple[Any, Signature]:
    """The module of a TorchScript file, in evaluation mode on the CPU, and its tensors."""
    kind = file_kind(file)
    if kind == "checkpoint":
        raise InputError(
            f"{label} is a pickled checkpoint. Opening it could run any code, and it needs your "
            "model's class. Export the model where that class is:\n"
            "    model = YourModel()\n"
            "    model.load_state_dict(torch.load('checkpoint.pt', weights_only=True))\n"
            "    example = torch.rand(1, 3, 224, 224)\n"
            "    torch.jit.trace(model.eval(), example).save('traced.pt')"
        )
    if kind == "pt2":
        raise InputError(f"{label} is a .pt2 program. Run: edge convert FILE --to onnx -o OUT.onnx")
    if kind is None:
        raise InputError(f"{label} is not a whole TorchScript or .pt2 file. Save or copy it again.")
    torch, extra = import_torch(), {SIGNATURE_FILE: b""}
    options: dict[str, Any] = {"map_location": "cpu", "_extra_files": extra}
    can_restore = "_restore_shapes" in inspect.signature(torch.jit.load).parameters
    if can_restore and "traced_inputs.pkl" in _members(file):
        options["_restore_shapes"] = True
    try:
        module = torch.jit.load(file, **options).eval()
    except Exception as cause:
        raise InputError(
            f"PyTorch {torch.__version__} cannot load {label}: {reason(cause)}. Save it again with "
            "this version, or import the package that has its operators first."
        ) from cause
    if extra[SIGNATURE_FILE]:
        return module, decode_versioned(extra[SIGNATURE_FILE], Signature, 1, label, InputError)
    return module, script_signature(module, label)


def script_signature(module: Any, label: str) -> Signature:
    """What the code of a TorchScript module tells of its tensors. Defaults are left to apply."""
    if not hasattr(module, "forward"):
        raise InputError(f"{label} has no forward method. Save a module that has one.")
    schema, inputs, shapes = module.forward.schema, [], {}
    floats = [each.dtype for each in module.parameters() if each.is_floating_point()]
    usual = dtype_name(floats[0]) if floats else "float32"
    graph = module.inlined_graph
    for argument, value in list(zip(schema.arguments, graph.inputs()))[1:]:
        name, kind = argument.name, value.type()
        if argument.has_default_value():
            continue
        if str(argument.type) in _NUMBER_TYPES:
            inputs.append(TensorSpec(name, _NUMBER_TYPES[str(argument.type)], ()))
        elif str(argument.type) != "Tensor":
            raise InputError(
                f"{label} takes {name!r} as {argument.type}. Wrap it in a module that takes "
                "tensors, and save that."
            )
        elif kind.sizes() is not None:
            shapes[name] = tuple(kind.sizes())
            inputs.append(TensorSpec(name, dtype_name(kind.dtype()), ("?",) * len(shapes[name])))
        else:
            inputs.append(TensorSpec(name, "int64" if _is_looked_up(value) else usual, None))
    traced = len(shapes) == len(inputs)
    names = () if traced else _output_names(schema.returns[0].type)
    return Signature(tuple(inputs), tuple(TensorSpec(x, "unknown", None) for x in names), shapes)


def number_arguments(module: Any) -> set[str]:
    """The arguments of a TorchScript module that are Python numbers."""
    return {
        each.name for each in module.forward.schema.arguments if str(each.type) in _NUMBER_TYPES
    }


def _is_looked_up(value: Any) -> bool:
    return any(
        (use.user.kind(), use.offset) == ("aten::embedding", 1)
        or (use.user.kind() in _RESHAPES and not use.offset and _is_looked_up(use.user.output()))
        for use in value.uses()
    )


def _output_names(kind: Any) -> tuple[str, ...]:
    if str(kind) == "Tensor":
        return ("output",)
    if kind.kind() == "TupleType" and all(str(each) == "Tensor" for each in kind.elements()):
        return tuple(f"output_{index}" for index in range(len(kind.elements())))
    return ()


def named_leaves(value: Any, name: str = "") -> dict[str, Any]:
    """The values in nested tuples, lists, dicts and dataclasses, named by where they lie."""
    if isinstance(value, Mapping):
        parts = list(value.items())
    elif dataclasses.is_dataclass(value):
        parts = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif hasattr(value, "_fields"):
        parts = list(zip(value._fields, value))
    elif isinstance(value, (tuple, list)):
        name, parts = name or "output", list(enumerate(value))
    else:
        return {} if value is None else {name or "output": value}
    leaves: dict[str, Any] = {}
    for key, part in parts:
        for leaf_name, leaf in named_leaves(part, f"{name}_{key}" if name else str(key)).items():
            while leaf_name in leaves:
                leaf_name += "_"
            leaves[leaf_name] = leaf
    return leaves


def dtype_name(dtype: object) -> str:
    return str(dtype).rpartition(".")[2]


def reason(cause: BaseException) -> str:
    """A PyTorch error in one line. TorchScript puts its own stack before the cause."""
    while cause.__cause__ is not None:
        cause = cause.__cause__
    lines = str(cause).strip().splitlines() or [type(cause).__name__]
    stacked = "TorchScript interpreter" in lines[0]
    return one_line(lines[-1] if stacked else " ".join(lines[:2])).rstrip(".: ")
