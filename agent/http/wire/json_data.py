"""Converts tensors to and from JSON, in pieces: Python numbers take 20 times the memory."""

from __future__ import annotations

import math
from typing import Any, Iterator, List, Literal, Sequence, Union

import msgspec
import numpy as np

from agent.http.wire.tensors import numpy_type, shaped
from sdk.errors import InputError
from sdk.interface import Array
from sdk.limits import KIB, MAX_HTTP_OBJECTS

# JSON has no number for these, so they go as text, spelt as protobuf spells them.
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "b": msgspec.json.Decoder(List[bool]),
    "i": msgspec.json.Decoder(List[int]),
    "u": msgspec.json.Decoder(List[int]),
    "f": msgspec.json.Decoder(List[Union[float, Literal["NaN", "Infinity", "-Infinity"]]]),
}
_ALL_BUT_PUNCTUATION = bytes(byte for byte in range(256) if byte not in b"[],")
_PIECE = 64 * KIB


def from_json(data: bytes, datatype: str, shape: Sequence[int]) -> Array:
    """Parse `data`, which is flat or nested as `shape`. No value is rounded or wrapped."""
    if datatype == "BYTES":
        return _read_strings(data, shape)
    dtype, count = numpy_type(datatype), math.prod(shape)
    values = data.translate(None, b"[]")
    found = values.count(b",") + 1 if values.strip(b", \t\r\n") else 0
    if found != count:
        raise InputError(f"shape {list(shape)} takes {count} values, not {found}")
    if not count:
        return shaped(np.empty(0, dtype), shape)
    if not (_is_nested_as(data, [count]) or _is_nested_as(data, shape)):
        raise _not_nested(shape)
    array = np.concatenate([_read_numbers(piece, datatype) for piece in _pieces(values)])
    return shaped(array, shape)


def to_json(array: Array) -> msgspec.Raw:
    flat = array.ravel()
    pieces = (flat[start : start + _PIECE] for start in range(0, flat.size, _PIECE))
    texts = [msgspec.json.encode(_as_values(piece))[1:-1] for piece in pieces]
    return msgspec.Raw(b"[%b]" % b",".join(texts))


def quote_not_finite(text: bytes) -> bytes:
    """Quote the bare NaN and Infinity that Python and Triton's clients write, which JSON lacks.

    Where a string holds one of these words, the result is malformed, so no text is ever changed.
    """
    quoted = text.replace(b"NaN", b'"NaN"').replace(b"Infinity", b'"Infinity"')
    return quoted.replace(b'-"Infinity"', b'"-Infinity"')


def _is_nested_as(data: bytes, shape: Sequence[int]) -> bool:
    """Return whether the brackets and commas of `data` match `shape`."""
    found, wanted = data.translate(None, _ALL_BUT_PUNCTUATION), b""
    for size in reversed(shape):
        if size * len(wanted) > len(found):
            return False
        wanted = b"[%b%b]" % (wanted, (b"," + wanted) * (size - 1))
    return found == wanted


def _pieces(values: bytes) -> Iterator[bytes]:
    start = 0
    while (end := values.find(b",", start + _PIECE)) >= 0:
        yield values[start:end]
        start = end + 1
    yield values[start:]


def _read_numbers(piece: bytes, datatype: str) -> Array:
    dtype = numpy_type(datatype)
    try:
        values = _DECODERS[dtype.kind].decode(b"[%b]" % piece)
    except (msgspec.DecodeError, UnicodeDecodeError) as cause:
        what = str(cause).partition(" - at ")[0]  # That position is relative to the piece.
        raise InputError(f"its data is not {datatype}: {what}") from None
    beyond = InputError(f"a value is beyond the range of {datatype}")
    if dtype.kind in "iu" and values:
        limits = np.iinfo(dtype)
        if min(values) < limits.min or max(values) > limits.max:
            raise beyond
    if dtype.kind != "f":
        return np.array(values, dtype)
    wide = np.array(values, np.float64)
    with np.errstate(over="ignore"):
        array = wide.astype(dtype)
    if (np.isinf(array) & np.isfinite(wide)).any():
        raise beyond
    return array


def _read_strings(data: bytes, shape: Sequence[int]) -> Array:
    if data.count(b",") + data.count(b"[") > MAX_HTTP_OBJECTS:
        raise InputError(f"it has over {MAX_HTTP_OBJECTS:,} strings and lists. Split the batch")
    try:
        array = np.array(msgspec.json.decode(data), object)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise _not_nested(shape) from None
    if array.shape not in (tuple(shape), (math.prod(shape),)):
        raise _not_nested(shape)
    if not all(isinstance(each, str) for each in array.flat):
        raise InputError("its data is not BYTES: give strings")
    return shaped(array, shape)


def _not_nested(shape: Sequence[int]) -> InputError:
    return InputError(f"its data is neither a flat list nor nested as its shape {list(shape)}")


def _as_values(piece: Array) -> list[Any]:
    values: list[Any] = piece.tolist()
    if piece.dtype.kind == "f" and not np.isfinite(piece).all():
        return [value if math.isfinite(value) else _NOT_FINITE[repr(value)] for value in values]
    return values
