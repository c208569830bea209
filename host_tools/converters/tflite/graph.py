"""Reads, edits and writes the main graph of a TFLite file."""

import copy
import hashlib
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from host_tools.converters.tflite.availability import missing_extra
from host_tools.graph.files.checks import check_file
from sdk.errors import InputError
from sdk.interface import Array
from sdk.runtimes.model_formats import TFLITE

# An `OperatorT` of the TFLite schema. Tensors go by their index; -1 is an input left out.
Operator: TypeAlias = Any


def flatbuffer_tools() -> ModuleType:
    try:
        from ai_edge_litert.tools import flatbuffer_utils
    except ImportError as cause:
        raise missing_extra() from cause
    tools: ModuleType = flatbuffer_utils
    return tools


def schema() -> Any:
    return flatbuffer_tools().schema_fb


@cache
def _names(enumeration: str) -> dict[int, str]:
    members = vars(getattr(schema(), enumeration))
    return {value: name for name, value in members.items() if name.isupper()}


def tally(kinds: Iterable[str]) -> str:
    """Count the kinds, as in "2 GELU, 1 DIV"."""
    return ", ".join(f"{count} {kind}" for kind, count in Counter(kinds).most_common())


class Graph:
    def __init__(self, path: Path) -> None:
        if not TFLITE.has_magic(check_file(path)):
            raise InputError(f"'{path}' is not a TFLite model. Give a .tflite file.")
        try:
            self.model = flatbuffer_tools().read_model_from_bytearray(path.read_bytes())
            main = self.model.subgraphs[0]
            self.tensors: list[Any] = main.tensors
            self.operators: list[Operator] = main.operators
            self.inputs: list[int] = main.inputs
            self.outputs: list[int] = main.outputs
            for operator in self.operators:
                self.kind(operator)
            for index in self._used_tensors():
                self.model.buffers[self.tensors[index].buffer]
                self.name(index)
        except (struct.error, AttributeError, LookupError, TypeError, ValueError) as cause:
            raise InputError(f"'{path}' is damaged or cut short. Copy it again.") from cause

    def code(self, operator: Operator) -> Any:
        return self.model.operatorCodes[operator.opcodeIndex]

    def kind(self, operator: Operator | None) -> str:
        """A builtin's name such as "CONV_2D", or a custom operator's own; empty for None."""
        if operator is None:
            return ""
        code = self.code(operator)
        if code.customCode:
            return str(code.customCode.decode())
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        return _names("BuiltinOperator").get(number, f"builtin {number}")

    def of_kind(self, *kinds: str) -> list[Operator]:
        return [operator for operator in self.operators if self.kind(operator) in kinds]

    def activation(self, operator: Operator) -> str:
        """The fused activation, such as "RELU" or "NONE"."""
        number = getattr(operator.builtinOptions, "fusedActivationFunction", 0)
        return _names("ActivationFunctionType")[number]

    def name(self, index: int) -> str:
        return str((self.tensors[index].name or b"").decode())

    def shape(self, index: int) -> tuple[int, ...]:
        return tuple(self.tensors[index].shape or ())

    def dtype(self, index: int) -> str:
        """The stored type: a numpy name where numpy has the type, or "str"."""
        name = _names("TensorType").get(self.tensors[index].type, "unknown").lower()
        return "str" if name == "string" else name

    def quantization(self, index: int) -> tuple[float, int] | None:
        """Scale and zero point, for a tensor that has one of each."""
        found = self.tensors[index].quantization
        if found is None or found.scale is None or len(found.scale) != 1 or not found.scale[0]:
            return None
        return float(found.scale[0]), 0 if found.zeroPoint is None else int(found.zeroPoint[0])

    def is_constant(self, index: int) -> bool:
        data = self.model.buffers[self.tensors[index].buffer].data
        return index >= 0 and data is not None and len(data) > 0

    def constant(self, index: int) -> Array:
        data = self.model.buffers[self.tensors[index].buffer].data
        return np.frombuffer(bytes(data), self.dtype(index)).reshape(self.shape(index))

    def variables(self, operator: Operator) -> list[int]:
        """The operator's inputs that are computed, not stored."""
        return [index for index in operator.inputs if index >= 0 and not self.is_constant(index)]

    def producer(self, index: int) -> Operator | None:
        return next((found for found in self.operators if index in found.outputs), None)

    def consumers(self, index: int) -> list[Operator]:
        return [found for found in self.operators if index in found.inputs]

    def only_consumer(self, index: int) -> Operator | None:
        """Return the only operator that reads a tensor, unless it is also a graph output."""
        found = self.consumers(index)
        return found[0] if len(found) == 1 and index not in self.outputs else None

    def add_tensor(self, like: int) -> int:
        tensor = copy.copy(self.tensors[like])
        tensor.name, tensor.buffer = f"{self.name(like)}/{len(self.tensors)}".encode(), 0
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def copy_tensor(self, other: "Graph", index: int) -> int:
        tensor = copy.copy(other.tensors[index])
        self.model.buffers.append(other.model.buffers[tensor.buffer])
        tensor.name = f"{other.name(index)}/{len(self.tensors)}".encode()
        tensor.buffer = len(self.model.buffers) - 1
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def copy_operator(
        self, other: "Graph", operator: Operator, placed: Callable[[int], int]
    ) -> Operator:
        """Copy an operator of `other`. `placed` maps that graph's tensors to this one's."""
        made = copy.copy(operator)
        made.inputs, made.outputs = (
            list(map(placed, ends)) for ends in (made.inputs, made.outputs)
        )
        self.model.operatorCodes.append(other.code(operator))
        made.opcodeIndex = len(self.model.operatorCodes) - 1
        return made

    def add_constant(self, values: Array) -> int:
        """Add a float32 constant. Edits never change one in place, since operators may share it."""
        buffer, tensor = schema().BufferT(), schema().TensorT()
        buffer.data = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8)
        tensor.name, tensor.shape = f"constant/{len(self.tensors)}".encode(), list(values.shape)
        tensor.buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def new_operator(
        self, kind: str, inputs: Sequence[int], output: int, activation: str = "NONE"
    ) -> Operator:
        operator, code = schema().OperatorT(), schema().OperatorCodeT()
        code.builtinCode = getattr(schema().BuiltinOperator, kind)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        self.model.operatorCodes.append(code)
        operator.opcodeIndex = len(self.model.operatorCodes) - 1
        operator.inputs, operator.outputs = list(inputs), [output]
        if kind in ("ADD", "MUL", "PAD"):
            operator.builtinOptionsType = getattr(schema().BuiltinOptions, f"{kind.title()}Options")
            operator.builtinOptions = getattr(schema(), f"{kind.title()}OptionsT")()
        if activation != "NONE":
            self.set_activation(operator, activation)
        return operator

    def name_ends(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Name the inputs and outputs, in the signature and on the tensors themselves."""
        for index, tensor in enumerate(self.tensors):
            if self.name(index) in (*inputs, *outputs):
                tensor.name += f"/{index}".encode()
        signature = schema().SignatureDefT()
        signature.signatureKey, signature.inputs, signature.outputs = b"serving_default", [], []
        for entries, indices, names in (
            (signature.inputs, self.inputs, inputs),
            (signature.outputs, self.outputs, outputs),
        ):
            for index, name in zip(indices, names, strict=True):
                entry = schema().TensorMapT()
                entry.tensorIndex, entry.name = index, name.encode()
                self.tensors[index].name = entry.name
                entries.append(entry)
        self.model.signatureDefs = [signature]

    def end_names(self) -> tuple[list[str], list[str]]:
        return [self.name(i) for i in self.inputs], [self.name(i) for i in self.outputs]

    def set_activation(self, operator: Operator, activation: str) -> None:
        number = getattr(schema().ActivationFunctionType, activation)
        operator.builtinOptions.fusedActivationFunction = number

    def replace(self, old: Operator, *new: Operator) -> None:
        position = self.operators.index(old)
        self.operators[position : position + 1] = new

    def write(self, path: Path, share_weights: bool = True) -> None:
        """Write one flatbuffer with the weights inside it, less whatever edits left unused.

        Equal weights are stored once, unless the file is for a tool that changes them in place.
        """
        model = copy.copy(self.model)
        model.subgraphs = copy.deepcopy(self.model.subgraphs)
        model.signatureDefs = copy.deepcopy(self.model.signatureDefs)
        model.metadata = model.metadataBuffer = None
        _keep_tensors(model, sorted(self._used_tensors()))
        _store_buffers(model, share_weights)
        _drop_unused_codes(model)
        path.write_bytes(flatbuffer_tools().convert_object_to_bytearray(model))

    def _used_tensors(self) -> set[int]:
        used = {*self.inputs, *self.outputs}
        for operator in self.operators:
            used.update(operator.inputs, operator.outputs, operator.intermediates or ())
        return used - {-1}


def _keep_tensors(model: Any, kept: list[int]) -> None:
    main = model.subgraphs[0]
    moved = {-1: -1} | {old: new for new, old in enumerate(kept)}
    main.tensors = [main.tensors[index] for index in kept]
    for holder in (main, *main.operators):
        for field in ("inputs", "outputs", "intermediates"):
            if indices := getattr(holder, field, None):
                setattr(holder, field, [moved[index] for index in indices])
    for signature in model.signatureDefs or ():
        for entry in (*signature.inputs, *signature.outputs):
            entry.tensorIndex = moved[entry.tensorIndex]


def _store_buffers(model: Any, share: bool) -> None:
    buffers = [schema().BufferT()]  # The format reserves the first, which is empty.
    places: dict[object, int] = {}
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors):
        buffer = model.buffers[tensor.buffer]
        if buffer.data is None or not len(buffer.data):
            tensor.buffer = 0
            continue
        key = hashlib.sha256(bytes(buffer.data)).digest() if share else len(buffers)
        tensor.buffer = places.setdefault(key, len(buffers))
        if tensor.buffer == len(buffers):
            buffers.append(buffer)
    model.buffers = buffers


def _drop_unused_codes(model: Any) -> None:
    codes: dict[tuple[Any, ...], tuple[int, Any]] = {}
    for subgraph in model.subgraphs:
        for operator in subgraph.operators:
            code = model.operatorCodes[operator.opcodeIndex]
            key = tuple(vars(code).values())
            operator.opcodeIndex = codes.setdefault(key, (len(codes), code))[0]
    model.operatorCodes = [code for _, code in codes.values()]
