"""The Open Inference Protocol's datatypes, and its tensors as little-endian bytes."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from sdk.errors import InferenceError, InputError
from sdk.interface import Array
from sdk.limits import MAX_HTTP_OBJECTS

_DTYPES = {
    "BOOL": "bool",
    **{f"UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BYTES": "str",
}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}


def datatype_of(dtype: str) -> str:
    return _DATATYPES.get(dtype, dtype.upper())


def datatype_of_array(array: Array) -> str:
    name = "str" if array.dtype.kind in "OU" else array.dtype.name
    if name not in _DATATYPES:
        raise InferenceError(f"The protocol has no datatype for an output of {name}.")
    return _DATATYPES[name]


def numpy_type(datatype: str) -> np.dtype[Any]:
    if datatype not in _DTYPES:
        raise InputError(f"the protocol has no datatype for {datatype}")
    return np.dtype(object if datatype == "BYTES" else _DTYPES[datatype]).newbyteorder("<")


def from_bytes(data: memoryview, datatype: str, shape: Sequence[int]) -> Array:
    dtype, count = numpy_type(datatype), math.prod(shape)
    if datatype == "BYTES":
        return shaped(np.array(_read_strings(data, count), dtype), shape)
    if len(data) != (size := count * dtype.itemsize):
        raise InputError(f"{datatype} of shape {list(shape)} takes {size} bytes, not {len(data)}")
    array = np.frombuffer(data, dtype)
    if dtype.kind == "b" and (array.view(np.uint8) > 1).any():
        raise InputError("a BOOL must be the byte 0 or 1")
    return shaped(np.require(array, requirements="A"), shape)


def to_bytes(array: Array) -> bytes:
    if array.dtype.kind not in "OU":
        return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    texts = (str(text).encode() for text in array.flat)
    return b"".join(len(text).to_bytes(4, "little") + text for text in texts)


def shaped(array: Array, shape: Sequence[int]) -> Array:
    try:
        return array.reshape(shape)
    except ValueError:  # An empty tensor can name a size that no array can have.
        raise InputError(f"shape {list(shape)} is too large") from None


def _read_strings(data: memoryview, count: int) -> list[str]:
    if count > MAX_HTTP_OBJECTS:
        raise InputError(f"it has over {MAX_HTTP_OBJECTS:,} strings. Split the batch")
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
