"""Writes a model atomically, streaming external weights so that they are never all in memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from host_tools.graph.maps import restore_map_types
from host_tools.graph.weights import (
    all_tensors,
    external_tensor,
    in_memory,
    is_bulky,
    tensors_replaced,
    weight_bytes,
)
from sdk.files import replacing, write_atomically
from sdk.limits import GIB, MIB

# Protobuf holds 2 GiB, and the graph needs room too.
MAX_EMBEDDED_BYTES = GIB + GIB // 2
# Embedding takes several copies in memory, so weights that came as external mostly stay so.
MAX_READ_BACK_BYTES = 32 * MIB
# Runtimes map aligned weights straight from the file.
ALIGNMENT = 64


def save_model(
    model: ir.Model, path: str | os.PathLike[str], *, weights_name: str | None = None
) -> Path | None:
    """Write `model`, which is left as it is; the same model always gives the same bytes.

    Weights go in one file beside `path` when they are large or `weights_name` is given. That
    file's path is returned.
    """
    path = Path(path)
    if weights_name is None and not needs_weights_file(model):
        write_atomically(path, serialize(model))
        return None
    weights = path.with_name(weights_name or default_weights_name(path))
    with replacing(path) as model_file, replacing(weights) as weights_file:
        with _stored_in(model, weights_file, weights):
            model_file.write(_message(model))
        model_file.flush()  # A full disk must show before either file is replaced.
    return weights


def serialize(model: ir.Model) -> bytes:
    """The model as one self-contained message."""
    with tensors_replaced(model, in_memory):
        return _message(model)


def _message(model: ir.Model) -> bytes:
    proto = ir.to_proto(model)
    restore_map_types(proto.graph)
    data: bytes = proto.SerializeToString(deterministic=True)
    return data


def needs_weights_file(model: ir.Model) -> bool:
    external = sum(t.nbytes for t in all_tensors(model) if isinstance(t, ir.ExternalTensor))
    return external > MAX_READ_BACK_BYTES or weight_bytes(model) > MAX_EMBEDDED_BYTES


def default_weights_name(path: Path) -> str:
    return f"{path.name}.data"


@contextmanager
def _stored_in(model: ir.Model, file: BinaryIO, path: Path) -> Iterator[None]:
    def store(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not is_bulky(tensor):
            return in_memory(tensor)
        file.write(bytes(-file.tell() % ALIGNMENT))
        stored = external_tensor(tensor, path.name, file.tell(), path.parent)
        if isinstance(tensor, ir.ExternalTensor):
            tensor.tofile(file)
        else:
            file.write(tensor.tobytes())
        return stored

    with tensors_replaced(model, store):
        yield
