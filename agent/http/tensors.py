"""Tensors as the Open Inference Protocol writes them: in JSON, or as little-endian bytes."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, List, Literal, Sequence, Union

import msgspec
import numpy as np

from sdk.errors import InferenceError, InputError
from sdk.interface import Array
from sdk.text import suggest

_DTYPES = {
    "BOOL": "bool",
    **{f"UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BYTES": "str",
}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}
# JSON has no number for these, so they go as text, spelt as protobuf spells them.
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_ELEMENTS: dict[str, Any] = {
    "b": bool,
    "i": int,
    "u": int,
    "f": Union[float, Literal["NaN", "Infinity", "-Infinity"]],
    "O": str,
}


def datatype_of(dtype: str) -> str:
    return _DATATYPES.get(dtype, dtype.upper())


def datatype_of_array(array: Array) -> str:
    name = "str" if array.dtype.kind in "OU" else array.dtype.name
    if name not in _DATATYPES:
        raise InferenceError(f"The protocol has no datatype for an output of {name}.")
    return _DATATYPES[name]


def numpy_type(datatype: str) -> np.dtype[Any]:
    if datatype not in _DTYPES:
        raise InputError(
            f"there is no datatype {datatype[:40]!r}. {suggest(datatype[:40], _DTYPES)}"
        )
    return np.dtype(object if datatype == "BYTES" else _DTYPES[datatype]).newbyteorder("<")


def from_json(data: msgspec.Raw, datatype: str, shape: Sequence[int]) -> Array:
    """`data` is flat, or nested as `shape`. No value is rounded to an integer, or wrapped."""
    dtype = numpy_type(datatype)
    depth = len(shape) if bytes(memoryview(data)[1:256]).lstrip().startswith(b"[") else 1
    try:
        values = _decoder(dtype.kind, max(depth, 1)).decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as cause:
        raise InputError(
            f"its data is not {datatype}, flat or nested as its shape: {cause}"
        ) from None
    for size in shape[1:depth]:
        if any(len(row) != size for row in values):
            raise InputError(f"its data is not nested as its shape {list(shape)}")
        values = [value for row in values for value in row]
    if len(values) != math.prod(shape):
        raise InputError(f"shape {list(shape)} takes {math.prod(shape)} values, not {len(values)}")
    beyond = InputError(f"a value is beyond the range of {datatype}")
    if dtype.kind in "iu" and values:
        limits = np.iinfo(dtype)
        if min(values) < limits.min or max(values) > limits.max:
            raise beyond
    if dtype.kind != "f":
        return _shaped(np.array(values, dtype), shape)
    wide = np.array(values, np.float64)
    with np.errstate(over="ignore"):
        array = wide.astype(dtype)
    if (np.isinf(array) & np.isfinite(wide)).any():
        raise beyond
    return _shaped(array, shape)


def from_bytes(data: memoryview, datatype: str, shape: Sequence[int]) -> Array:
    dtype, count = numpy_type(datatype), math.prod(shape)
    if datatype == "BYTES":
        return _shaped(np.array(_read_strings(data, count), dtype), shape)
    if len(data) != (size := count * dtype.itemsize):
        raise InputError(f"{datatype} of shape {list(shape)} takes {size} bytes, not {len(data)}")
    array = np.frombuffer(data, dtype)
    if dtype.kind == "b" and (array.view(np.uint8) > 1).any():
        raise InputError("a BOOL must be the byte 0 or 1")
    return _shaped(np.require(array, requirements="A"), shape)


def to_json(array: Array) -> list[Any]:
    values: list[Any] = array.ravel().tolist()
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        return [value if math.isfinite(value) else _NOT_FINITE[repr(value)] for value in values]
    return values


def to_bytes(array: Array) -> bytes:
    if array.dtype.kind not in "OU":
        return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    texts = (str(text).encode() for text in array.flat)
    return b"".join(len(text).to_bytes(4, "little") + text for text in texts)


@lru_cache(maxsize=None)
def _decoder(kind: str, depth: int) -> msgspec.json.Decoder[Any]:
    nested = _ELEMENTS[kind]
    for _ in range(depth):
        nested = List[nested]  # type: ignore[valid-type]
    return msgspec.json.Decoder(nested)


def _read_strings(data: memoryview, count: int) -> list[str]:
    texts: list[str] = []
    end = 0
    while end < len(data) and len(texts) < count:
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        try:
            texts.append(str(data[start:end], "utf-8"))
        except UnicodeDecodeError:
            raise InputError(f"string {len(texts)} is not UTF-8") from None
    if (len(texts), end) != (count, len(data)):
        raise InputError(f"its bytes are not {count} strings, each after its length in 4 bytes")
    return texts


def _shaped(array: Array, shape: Sequence[int]) -> Array:
    try:
        return array.reshape(shape)
    except ValueError:  # No values, beside a size that no array can have.
        raise InputError(f"shape {list(shape)} is too large") from None
