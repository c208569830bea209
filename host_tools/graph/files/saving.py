"""Writes a model atomically, streaming its weights so that no copy of them all is made."""

import gc
import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from host_tools.base.memory import COLLECT_ABOVE_BYTES
from host_tools.graph.files.embedding import message_of, write_embedded
from host_tools.graph.weights import (
    all_tensors,
    detached,
    external_tensor,
    in_memory,
    is_bulky,
    is_large,
    lazy_tensor,
    replace_tensors,
    tensors_replaced,
    weight_bytes,
    write_tensor,
)
from sdk.base.files import replacing
from sdk.limits import GIB, MIB

# Protobuf holds 2 GiB, and the graph needs some of that.
MAX_EMBEDDED_BYTES = GIB + GIB // 2
# Runtimes copy embedded weights to load them, so those that came as external mostly stay so.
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
        with replacing(path) as file:
            write_embedded(model, file)
        return None
    weights = path.with_name(weights_name or default_weights_name(path))
    with replacing(path) as model_file, replacing(weights) as weights_file:
        with _stored_in(model, weights_file, weights):
            model_file.write(message_of(model))
        model_file.flush()  # A full disk must show before either file is replaced.
    return weights


def serialize(model: ir.Model) -> bytes:
    """The model as one self-contained message."""
    buffer = io.BytesIO()
    write_embedded(model, buffer)
    return buffer.getvalue()


@contextmanager
def weights_on_disk(model: ir.Model, folder: Path) -> Iterator[None]:
    """Move the embedded weights of a large model to a file in `folder`, which ends with the block.

    They are read whenever they are needed, and still count as embedded.
    """
    if weight_bytes(model) <= COLLECT_ABOVE_BYTES:
        yield
        return
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch) / "weights"

        def move(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if isinstance(tensor, ir.ExternalTensor) or not is_large(tensor):
                return detached(tensor)
            return lazy_tensor(tensor, partial(in_memory, _append(tensor, file, path)))

        with path.open("wb") as file:
            replace_tensors(model, move)
        gc.collect()
        yield


def needs_weights_file(model: ir.Model) -> bool:
    external = sum(t.nbytes for t in all_tensors(model) if isinstance(t, ir.ExternalTensor))
    return external > MAX_READ_BACK_BYTES or weight_bytes(model) > MAX_EMBEDDED_BYTES


def default_weights_name(path: Path) -> str:
    return f"{path.name}.data"


@contextmanager
def _stored_in(model: ir.Model, file: BinaryIO, path: Path) -> Iterator[None]:
    def store(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return _append(tensor, file, path) if is_bulky(tensor) else in_memory(tensor)

    with tensors_replaced(model, store):
        yield


def _append(tensor: ir.TensorProtocol, file: BinaryIO, path: Path) -> ir.ExternalTensor:
    file.write(bytes(-file.tell() % ALIGNMENT))
    stored = external_tensor(tensor, path.name, file.tell(), path.parent)
    write_tensor(tensor, file)
    return stored
