"""Pairs the tensors of two versions of a model file, so that the codec can send differences."""

import mmap
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

from host_tools.artifacts.tensor_places import TensorPlace, onnx_tensors, tflite_tensors
from sdk.limits import MAX_DELTA_SPANS
from sdk.runtimes.model_formats import HEAD_BYTES, TFLITE
from sdk.transfer.codec import Span

# A span costs about eight bytes, which a smaller tensor does not earn back.
_SMALLEST_BYTES = 32


def matching_spans(
    new: Path, base: Path, new_graph: Path | None = None, base_graph: Path | None = None
) -> list[Span]:
    """Return the tensors of `new` that have a counterpart in `base`, in file order.

    The files are ONNX, TFLite, or the external weights that the ONNX files `new_graph` and
    `base_graph` describe. Anything else has no spans.
    """
    pairs = _pair(_tensors(new, new_graph), _tensors(base, base_graph))
    spans = [Span(tensor.offset, old.offset, tensor.length, tensor.width) for tensor, old in pairs]
    return sorted(sorted(spans, key=lambda span: -span.length)[:MAX_DELTA_SPANS])


def _pair(
    new: list[TensorPlace], base: list[TensorPlace]
) -> Iterator[tuple[TensorPlace, TensorPlace]]:
    """Match tensors by name, and the rest by order, because exporters renumber their tensors."""
    keys: tuple[Callable[[TensorPlace], Hashable], ...] = (
        lambda tensor: (tensor.name, tensor.kind, tensor.length, tensor.width),
        lambda tensor: (tensor.kind, tensor.length, tensor.width),
    )
    for key in keys:
        waiting: dict[Hashable, deque[TensorPlace]] = defaultdict(deque)
        for tensor in base:
            waiting[key(tensor)].append(tensor)
        unmatched = []
        for tensor in new:
            if waiting[key(tensor)]:
                yield tensor, waiting[key(tensor)].popleft()
            else:
                unmatched.append(tensor)
        new, base = unmatched, sorted(tensor for queue in waiting.values() for tensor in queue)


def _tensors(file: Path, graph: Path | None) -> list[TensorPlace]:
    """Return the tensors that spans can cover, in file order: inside `file`, with no overlap."""
    with (graph or file).open("rb") as opened:
        try:
            with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
                if TFLITE.has_magic(data[:HEAD_BYTES]):
                    found = sorted(tflite_tensors(data))
                else:
                    found = sorted(onnx_tensors(data, external=graph is not None))
        except (ValueError, IndexError, struct.error, RecursionError):
            return []
    usable, end, size = [], 0, file.stat().st_size
    for tensor in found:
        inside = end <= tensor.offset <= size - tensor.length
        if inside and tensor.length >= _SMALLEST_BYTES and tensor.length % tensor.width == 0:
            usable.append(tensor)
            end = tensor.offset + tensor.length
    return usable
