"""Reads .npy and .npz files without unpickling, and pairs their arrays with a model's inputs."""

import mmap
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from host_tools.base.disk import raise_if_full
from host_tools.graph.files.checks import check_head
from sdk.base.text import file_trouble, format_limit, format_size, suggest
from sdk.base.zips import ZIP_DAMAGE, open_member, open_zip
from sdk.errors import InputError
from sdk.interface import Array, Interface, TensorSpec, format_shape
from sdk.limits import MAX_FILE_BYTES, MAX_SAMPLE_BYTES, MIB

LABELS = "labels"
# What numpy calls an array that was saved without a name.
_UNNAMED = "arr_0"
# Larger arrays stay on disk, so memory does not grow with the number of samples.
_MAX_IN_MEMORY_BYTES = 16 * MIB
_DAMAGE = (*ZIP_DAMAGE, ValueError, OverflowError, TokenError)
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


def open_arrays(path: Path, interface: Interface | None, scratch: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            head = file.read(32)
        if head.startswith(b"\x93NUMPY"):
            with path.open("rb") as file:
                _refuse_objects(file, path)
            return {_UNNAMED: np.load(path, mmap_mode="r", allow_pickle=False)}
        if head.startswith(b"PK"):
            return _open_archive(path, interface, scratch)
    except OSError as cause:
        raise_if_full(cause)
        raise InputError(file_trouble(cause, "read", path)) from cause
    except InputError:
        raise
    except _DAMAGE as cause:
        raise InputError(
            f"'{path}' is damaged or is not a numpy file: {cause}. Save it again with numpy. "
            "If it is a zip of images, unpack it."
        ) from cause
    check_head(head, f"'{path}'")
    raise InputError(
        f"'{path}' is not an .npz or .npy file. Give one of those, or a folder of samples."
    )


def _open_archive(path: Path, interface: Interface | None, scratch: Path) -> dict[str, Array]:
    with open_zip(path) as archive:
        sizes = {
            member.filename.removesuffix(".npy"): member.file_size
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }
        if not sizes:
            raise InputError(f"'{path}' holds no arrays. If it holds images, unpack it first.")
        if interface is not None:  # Check the names before unpacking anything.
            pinned = {each.name for each in interface.pinned}
            names = {name: None for name in sizes if name not in pinned}
            by_input(names, interface.inputs, f"'{path}'")
        _check_disk_space(path, sum(sizes.values()), scratch)
        arrays = {}
        for name, size in sizes.items():
            with open_member(archive, f"{name}.npy") as packed:
                _refuse_objects(packed, path)
            with open_member(archive, f"{name}.npy") as packed:
                is_small = size <= _MAX_IN_MEMORY_BYTES
                arrays[name] = _read_small(packed) if is_small else _unpack(packed, scratch)
    return arrays


def _refuse_objects(file: IO[bytes], path: Path) -> None:
    """Refuse object arrays clearly. numpy's own error for them is that of a damaged file."""
    read_header = _HEADER_READERS.get(np.lib.format.read_magic(file))
    if read_header and read_header(file)[2].hasobject:
        raise InputError(
            f"'{path}' holds Python objects, which are never unpickled. Save plain arrays; "
            "samples of different sizes go in a folder, one file each."
        )


def _check_disk_space(path: Path, size: int, scratch: Path) -> None:
    found = f"'{path}' unpacks to {format_size(size)}"
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{found}, over the limit of {format_limit(MAX_FILE_BYTES)}. Give fewer samples."
        )
    if size > shutil.disk_usage(scratch).free:
        raise InputError(f"{found}, and the disk has no room for that. Give fewer samples.")


def _read_small(file: IO[bytes]) -> Array:
    try:
        return np.asarray(np.lib.format.read_array(file, allow_pickle=False))
    except MemoryError as cause:
        raise ValueError("an array claims more data than the file has") from cause


def _unpack(packed: IO[bytes], scratch: Path) -> Any:
    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as unpacked:
        shutil.copyfileobj(packed, unpacked)
    return np.lib.format.open_memmap(unpacked.name, mode="r")


def check_sample_size(sample: Any, origin: str) -> None:
    """Refuse a memory-mapped sample that is too large, before any of it is read."""
    # Empty strings take no space in the file, but a pointer each once they are read.
    if isinstance(sample, np.ndarray) and sample.size * (sample.itemsize or 8) > MAX_SAMPLE_BYTES:
        raise InputError(
            f"{origin} has a sample of shape {format_shape(sample.shape)}, over the limit of "
            f"{format_limit(MAX_SAMPLE_BYTES)}. Give smaller samples, one in each row."
        )


def row_of(rows: Any, index: int, origin: str) -> Array:
    """Return one row of `rows`.

    A memory-mapped row is read from its file, because mapped pages would stay in the process.
    """
    row = np.asarray(rows[index])
    check_sample_size(row, origin)
    is_whole_file = isinstance(rows, np.memmap) and isinstance(rows.base, mmap.mmap)
    if not (is_whole_file and rows.flags.c_contiguous and rows.mode == "r" and rows.filename):
        return row
    offset = rows.offset + int(index) * row.size * rows.itemsize
    return np.fromfile(rows.filename, rows.dtype, row.size, offset=offset).reshape(row.shape)


def by_input(
    arrays: Mapping[str, Any], inputs: Sequence[TensorSpec], label: str
) -> tuple[dict[str, Any], Any]:
    """Return the arrays in the order of `inputs`, and the labels or None."""
    names = [spec.name for spec in inputs]
    rest = dict(arrays)
    labels = None if LABELS in names else rest.pop(LABELS, None)
    if list(rest) == [_UNNAMED] and len(names) == 1:
        return {names[0]: rest[_UNNAMED]}, labels
    if list(rest) == [_UNNAMED]:
        raise InputError(
            f"{label} has one unnamed array, and the model takes {', '.join(map(repr, names))}. "
            "Give an .npz with an array for each."
        )
    unknown = [name for name in rest if name not in names]
    missing = [name for name in names if name not in rest]
    if missing:
        hint = f"Add one of that name, or rename {unknown[0]!r}." if unknown else "Add one."
        if unknown and get_close_matches(str(unknown[0]), missing):
            hint = f"It has {unknown[0]!r}. {suggest(str(unknown[0]), missing)}"
        raise InputError(f"{label} has no array for the input {missing[0]!r}. {hint}")
    if unknown:
        raise InputError(
            f"{label} has an array {unknown[0]!r}, which is neither an input nor {LABELS!r}. "
            f"Remove it, or if it holds the labels, name it {LABELS!r}."
        )
    return {name: rest[name] for name in names}, labels
