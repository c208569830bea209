"""Parses an inference request and encodes its response, without any I/O."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, List, NamedTuple, Optional, Sequence, Union

import msgspec
from msgspec import Raw, Struct

from agent.http.wire import json_data, tensors
from sdk.base.text import format_limit, suggest
from sdk.errors import InputError
from sdk.interface import Array, PinnedInput, Tensors, TensorSpec
from sdk.limits import MAX_HTTP_AXES, MAX_HTTP_JSON_BYTES, MAX_HTTP_OBJECTS

JSON_LENGTH = "Inference-Header-Content-Length"

# Triton's other extensions are refused, because ignoring one would give a wrong answer.
_UNSUPPORTED = ("classification", "shared_memory_region", "sequence_id")


class TooLargeError(InputError):
    """A request is beyond one of the server's limits."""


class _Parameters(Struct):
    """The parameters of a request, an input or an output. Unknown ones are skipped."""

    binary_data_size: Optional[int] = None
    binary_data: Optional[bool] = None
    binary_data_output: Optional[bool] = None
    classification: Optional[int] = None
    shared_memory_region: Optional[str] = None
    sequence_id: Union[int, str, None] = None


class _Input(Struct):
    name: str
    shape: List[int]
    datatype: str
    parameters: Optional[_Parameters] = None
    data: Raw = Raw(b"null")


class _Output(Struct):
    name: str
    parameters: Optional[_Parameters] = None


class _Request(Struct):
    inputs: List[_Input]
    id: Optional[str] = None
    parameters: Optional[_Parameters] = None
    outputs: Optional[List[_Output]] = None


_NO_PARAMETERS = _Parameters()
_DECODER = msgspec.json.Decoder(_Request)


class InferenceRequest(NamedTuple):
    id: str | None
    feeds: Tensors
    # The requested outputs in order, and whether each is sent as binary data.
    binary: dict[str, bool]


class InferenceResponse(NamedTuple):
    body: bytes
    # None when the whole body is JSON.
    json_length: int | None


def read_request(
    body: bytes,
    json_length: int | None,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    pinned: Sequence[PinnedInput] = (),
) -> InferenceRequest:
    """Parse a request, or raise `InputError`. The model checks shapes and missing inputs."""
    if json_length == 0:
        return InferenceRequest(
            None, _bare_tensor(memoryview(body), inputs), {o.name: True for o in outputs}
        )
    length = len(body) if json_length is None else json_length
    if length > len(body):
        raise InputError(f"{JSON_LENGTH} is {length}, and the body has only {len(body)} bytes.")
    if length > MAX_HTTP_JSON_BYTES:
        limit = format_limit(MAX_HTTP_JSON_BYTES)
        raise TooLargeError(f"The JSON is over {limit}. Send the tensors as binary data.")
    request = _decode(memoryview(body)[:length])
    parts: list[Any] = [request, *request.inputs, *(request.outputs or ())]
    for name in _UNSUPPORTED:
        if any(getattr(part.parameters, name, None) for part in parts):
            raise InputError(f"This server has no {name!r} parameter. Leave it out.")
    accepted = (*inputs, *(each.spec for each in pinned))
    feeds = _read_inputs(request.inputs, memoryview(body)[length:], accepted)
    return InferenceRequest(request.id, feeds, _wanted_outputs(request, outputs))


def write_response(
    call: InferenceRequest, results: Tensors, model: str, version: str
) -> InferenceResponse:
    outputs, chunks = [], []
    for name, binary in call.binary.items():
        array = results[name]
        output: dict[str, Any] = {
            "name": name,
            "datatype": tensors.datatype_of_array(array),
            "shape": array.shape,
        }
        if binary:
            chunks.append(tensors.to_bytes(array))
            output["parameters"] = {"binary_data_size": len(chunks[-1])}
        elif array.size > MAX_HTTP_OBJECTS:
            raise InputError(
                f"Output {name!r} has {array.size:,} values, and JSON carries up to "
                f"{MAX_HTTP_OBJECTS:,}. Ask for it as binary data."
            )
        else:
            output["data"] = json_data.to_json(array)
        outputs.append(output)
    identity = {} if call.id is None else {"id": call.id}
    document = {"model_name": model, "model_version": version, **identity, "outputs": outputs}
    header = msgspec.json.encode(document)
    return InferenceResponse(b"".join([header, *chunks]), len(header) if chunks else None)


def describe_tensor(spec: TensorSpec) -> dict[str, object]:
    sizes = ("?",) if spec.shape is None else spec.shape
    shape = [size if isinstance(size, int) else -1 for size in sizes]
    return {"name": spec.name, "datatype": tensors.datatype_of(spec.dtype), "shape": shape}


def _decode(text: memoryview) -> _Request:
    malformed = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
    try:
        return _DECODER.decode(text)
    except malformed as cause:
        with suppress(*malformed):
            return _DECODER.decode(json_data.quote_not_finite(bytes(text)))
        raise InputError(f"The body is not an inference request: {cause}.") from cause


def _read_inputs(given: list[_Input], binary: memoryview, specs: Sequence[TensorSpec]) -> Tensors:
    feeds: Tensors = {}
    datatypes = {spec.name: tensors.datatype_of(spec.dtype) for spec in specs}
    for each in given:
        if each.name not in datatypes:
            raise _unknown("input", each.name, list(datatypes))
        size = (each.parameters or _NO_PARAMETERS).binary_data_size
        try:
            if each.name in feeds:
                raise InputError("it is given twice")
            if datatypes[each.name] != each.datatype:
                raise InputError(
                    f"the model takes {datatypes[each.name]}, not {each.datatype[:40]}"
                )
            feeds[each.name] = _read_input(each, size, binary)
        except InputError as cause:
            raise InputError(f"Input {each.name[:80]!r}: {str(cause).rstrip('.')}.") from cause
        binary = binary[size or 0 :]
    if len(binary):
        raise InputError(f"{len(binary)} bytes belong to no input. Check each binary_data_size.")
    return feeds


def _read_input(given: _Input, size: int | None, binary: memoryview) -> Array:
    if len(given.shape) > MAX_HTTP_AXES or not all(0 <= each < 2**63 for each in given.shape):
        raise InputError(f"a shape is up to {MAX_HTTP_AXES} real sizes, none negative")
    data = bytes(given.data)
    if (size is None) == (data == b"null"):
        raise InputError("give either `data` or the parameter binary_data_size")
    if size is None:
        return json_data.from_json(data, given.datatype, given.shape)
    if not 0 <= size <= len(binary):
        raise InputError(
            f"binary_data_size is {size}, and {len(binary)} bytes are left after the JSON. "
            f"Check it, and the header {JSON_LENGTH}"
        )
    return tensors.from_bytes(binary[:size], given.datatype, given.shape)


def _bare_tensor(body: memoryview, specs: Sequence[TensorSpec]) -> Tensors:
    """Read a body without JSON as the only input, whose shape follows from the body's length."""
    spec = specs[0] if len(specs) == 1 else None
    free = [size for size in (spec and spec.shape) or () if isinstance(size, str)]
    if spec is None or spec.shape is None or spec.dtype == "str" or len(free) > 1:
        raise InputError(
            f"{JSON_LENGTH}: 0 needs a model with one numeric input that has at most one free "
            "size. Describe the inputs in JSON."
        )
    datatype = tensors.datatype_of(spec.dtype)
    fixed = math.prod(size for size in spec.shape if isinstance(size, int))
    rows = max(1, len(body) // max(1, fixed * tensors.numpy_type(datatype).itemsize))
    shape = [size if isinstance(size, int) else rows for size in spec.shape]
    try:
        return {spec.name: tensors.from_bytes(body, datatype, shape)}
    except InputError as cause:
        raise InputError(f"Input {spec.name!r}: {cause}.") from cause


def _wanted_outputs(request: _Request, specs: Sequence[TensorSpec]) -> dict[str, bool]:
    names = [spec.name for spec in specs]
    default = bool((request.parameters or _NO_PARAMETERS).binary_data_output)
    wanted: dict[str, bool] = {}
    for output in request.outputs or map(_Output, names):
        if output.name not in names:
            raise _unknown("output", output.name, names)
        if output.name in wanted:
            raise InputError(f"Output {output.name!r} is asked for twice. Name it once.")
        binary = (output.parameters or _NO_PARAMETERS).binary_data
        wanted[output.name] = default if binary is None else binary
    return wanted


def _unknown(kind: str, name: str, names: Sequence[str]) -> InputError:
    return InputError(f"The model has no {kind} {name[:80]!r}. {suggest(name[:80], names)}")
