"""A file of samples, each a set of named tensors. It is written and read one sample at a time.

After `MAGIC`, each sample is a 4-byte length, a JSON list of entries, and the entries' data:
little-endian numbers in C order, or a JSON list for strings. Nothing in it is ever unpickled.
"""

from __future__ import annotations

from itertools import groupby, islice
from pathlib import Path
from typing import BinaryIO, Iterable, Iterator, List, Sequence, Tuple, overload

import msgspec
import numpy as np

from sdk.base.text import format_limit
from sdk.errors import BundleError
from sdk.interface import Array, Tensors
from sdk.limits import MAX_TENSOR_HEADER_BYTES, MIB

MAGIC = b"edgeship tensors 1\n"

# By name, which gives the platform's usual int64: OpenVINO refuses the alias "long long".
_NAMES = [np.dtype(code).name for code in "?bhiqBHIQefdFD"]
_NUMBER_TYPES = {name: np.dtype(name).newbyteorder("<") for name in _NAMES}
_TYPE_NAMES = {dtype: name for name, dtype in _NUMBER_TYPES.items()}
DTYPES = frozenset({"str", *_NUMBER_TYPES})
_STACK_BYTES = _SMALL_BYTES = MIB


class _Entry(msgspec.Struct):
    name: str
    dtype: str
    shape: Tuple[int, ...]
    size: int


_HEADER = msgspec.json.Decoder(List[_Entry])


class TensorFile(Sequence[Tensors]):
    """Samples that stay on disk until they are asked for. Cheap to hand to a child process."""

    def __init__(self, path: Path, offsets: Sequence[int]) -> None:
        self.path = path
        self.offsets = offsets
        # By offset. A check passes over a small file many times, and decoding is most of that.
        self._decoded: dict[int, Tensors] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return TensorFile, (self.path, self.offsets)

    @classmethod
    def write(cls, path: Path, samples: Iterable[Tensors]) -> TensorFile:
        offsets = []
        with path.open("wb") as file:
            file.write(MAGIC)
            for sample in samples:
                offsets.append(file.tell())
                _write_sample(file, sample)
        return cls(path, offsets)

    def select(self, indices: Iterable[int]) -> TensorFile:
        return self._part([self.offsets[index] for index in indices])

    def _part(self, offsets: Sequence[int]) -> TensorFile:
        part = TensorFile(self.path, offsets)
        part._decoded = self._decoded
        return part

    def __len__(self) -> int:
        return len(self.offsets)

    @overload
    def __getitem__(self, index: int) -> Tensors: ...

    @overload
    def __getitem__(self, index: slice) -> TensorFile: ...

    def __getitem__(self, index: int | slice) -> Tensors | TensorFile:
        if isinstance(index, slice):
            return self._part(self.offsets[index])
        return next(iter(self.select([index])))

    def __iter__(self) -> Iterator[Tensors]:
        end = self.path.stat().st_size
        with self.path.open("rb") as file:
            for offset in self.offsets:
                sample = self._decoded.get(offset)
                if sample is None:
                    file.seek(offset)
                    sample = _read_sample(file, end)
                if end <= _SMALL_BYTES:
                    self._decoded[offset] = sample
                    sample = {name: values.copy() for name, values in sample.items()}
                yield sample


def write_samples(file: BinaryIO, samples: Iterable[Tensors]) -> None:
    file.write(MAGIC)
    for sample in samples:
        _write_sample(file, sample)


def read_samples(file: BinaryIO, end: int) -> Iterator[Tensors]:
    """Every sample of a file of `end` bytes. Raises `BundleError` where it is damaged."""
    if file.read(len(MAGIC)) != MAGIC:
        raise BundleError("This is not a tensor file that this edgeship reads. Upgrade edgeship.")
    while file.tell() < end:
        yield _read_sample(file, end)


def stacked(samples: Iterable[Tensors]) -> Iterator[Tensors]:
    """Runs of like samples, each stacked along a new first axis, for numpy to take in one go."""

    def layout(sample: Tensors) -> list[object]:
        return [(name, values.shape, values.dtype) for name, values in sample.items()]

    for _, alike in groupby(samples, layout):
        for first in alike:
            size = sum(values.nbytes for values in first.values())
            run = [first, *islice(alike, _STACK_BYTES // max(size, 1))]  # noqa: B031
            yield {name: np.stack([sample[name] for sample in run]) for name in first}


def _write_sample(file: BinaryIO, sample: Tensors) -> None:
    entries, chunks = [], []
    for name, value in sample.items():
        array = np.asarray(value)
        if array.dtype.kind in "OU":
            dtype, data = "str", msgspec.json.encode([str(item) for item in array.flat])
        else:
            array = array.astype(array.dtype.newbyteorder("<"), copy=False)
            dtype, data = _TYPE_NAMES[array.dtype], array.tobytes()
        entries.append(_Entry(name, dtype, array.shape, len(data)))
        chunks.append(data)
    header = msgspec.json.encode(entries)
    file.writelines([len(header).to_bytes(4, "little"), header, *chunks])


def _read_sample(file: BinaryIO, end: int) -> Tensors:
    def take(size: int) -> bytes:
        if not 0 <= size <= end - file.tell():
            raise ValueError("it is cut short")
        return file.read(size)

    try:
        length = int.from_bytes(take(4), "little")
        if length > MAX_TENSOR_HEADER_BYTES:
            limit = format_limit(MAX_TENSOR_HEADER_BYTES)
            raise ValueError(f"a sample's list of tensors is over the limit of {limit}")
        entries = _HEADER.decode(take(length))
        return {entry.name: _decode(entry, take(entry.size)) for entry in entries}
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError) as cause:
        raise BundleError(f"A tensor file is damaged: {cause}. Build the model again.") from cause


def _decode(entry: _Entry, data: bytes) -> Array:
    if entry.dtype == "str":
        values = np.array(msgspec.json.decode(data, type=List[str]), dtype=object)
    elif entry.dtype in _NUMBER_TYPES:
        values = np.frombuffer(data, _NUMBER_TYPES[entry.dtype]).copy()
    else:
        raise ValueError(f"{entry.dtype[:40]!r} is not a tensor type")
    if min(entry.shape, default=0) < 0:  # numpy would work such a size out by itself.
        raise ValueError("a shape is negative")
    return values.reshape(entry.shape)
