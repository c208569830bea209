"""Writes a model as one protobuf message, a weight at a time.

Protobuf itself needs about four copies of the weights for that. So it writes the model with a
short mark for each large weight, and the weights take the marks' places on the way to the file.
"""

import secrets
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from host_tools.graph.maps import restore_map_types
from host_tools.graph.weights import (
    in_memory,
    is_large,
    lazy_tensor,
    tensors_replaced,
    write_tensor,
)

_Piece = bytes | ir.TensorProtocol
# Protobuf's wire types.
_VARINT, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def message_of(model: ir.Model) -> bytes:
    """Serialize the model as it is, leaving external weights outside."""
    proto = ir.to_proto(model)
    restore_map_types(proto.graph)
    data: bytes = proto.SerializeToString(deterministic=True)
    return data


def write_embedded(model: ir.Model, file: BinaryIO) -> None:
    prefix = secrets.token_bytes(16)
    marked: dict[bytes, ir.TensorProtocol] = {}

    def with_mark(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not is_large(tensor):
            return in_memory(tensor)
        mark = prefix + len(marked).to_bytes(4)
        marked[mark] = tensor
        return lazy_tensor(tensor, lambda: ir.Tensor(np.frombuffer(mark, np.uint8)))

    with tensors_replaced(model, with_mark):
        message = message_of(model)
    for piece in _pieces(message, prefix, marked) if marked else [message]:
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            write_tensor(piece, file)


def _pieces(data: bytes, prefix: bytes, marked: Mapping[bytes, ir.TensorProtocol]) -> list[_Piece]:
    """Split `data` at its marks, and correct the length of each field that contains one."""
    if data.startswith(prefix):
        return [marked[data]]
    pieces: list[_Piece] = []
    taken = at = 0
    while at < len(data):
        key, at = _read_varint(data, at)
        if key & 7 == _VARINT:
            _, at = _read_varint(data, at)
        elif key & 7 == _WITH_LENGTH:
            length, start = _read_varint(data, at)
            if data.find(prefix, start, start + length) >= 0:
                inner = _pieces(data[start : start + length], prefix, marked)
                size = sum(len(each) if isinstance(each, bytes) else each.nbytes for each in inner)
                pieces += [data[taken:at], _varint(size), *inner]
                taken = start + length
            at = start + length
        else:
            at += _FIXED_BYTES[key & 7]
    return [*pieces, data[taken:]]


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number at `at`, and the offset after it."""
    number = shift = 0
    while data[at] & 0x80:
        number |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return number | data[at] << shift, at + 1


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
