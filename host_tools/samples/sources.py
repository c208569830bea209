"""Finds the user's samples in an archive, a mapping or a folder, and reads them one at a time."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from host_tools.samples.arrays import by_input, check_sample_size, open_arrays, row_of
from host_tools.samples.audio import files as sound_files
from host_tools.samples.audio.rows import sound_rows
from host_tools.samples.fitting import fit_shape, is_pixels
from host_tools.samples.images import files as image_files
from host_tools.samples.labels import Classes, classes_by_folder, no_labels
from host_tools.samples.options import SampleOptions
from host_tools.samples.pinned import without_pinned
from host_tools.samples.row import SampleRow, SampleRows
from sdk.base.text import file_trouble
from sdk.captures.record import KINDS
from sdk.errors import InputError
from sdk.interface import Interface, Preparation, TensorSpec

ARRAY_SUFFIXES = (".npy", ".npz")
# The end of the name of a sample from `edge collect`, with the start of its id.
COLLECTED_NAME = re.compile(rf"-(?:{'|'.join(KINDS)})-([0-9a-f]{{16}})$")
COLLECTED_TABLE = "suggestions.csv"
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")


def find_rows(
    options: SampleOptions, interface: Interface, metadata: Mapping[str, str], scratch: Path
) -> SampleRows:
    source = options.get("samples")
    if isinstance(source, Mapping):
        return _table(source, interface, "`samples`")
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"The samples are a {type(source).__name__}. Give a path, or a dict by input name."
        )
    path = Path(source)
    try:
        is_folder = path.is_dir()
    except OSError as cause:
        raise InputError(file_trouble(cause, "read")) from cause
    if is_folder:
        files, classes = samples_in(path, interface)
        if files[0].suffix.lower() in sound_files.SUFFIXES:
            return sound_rows(files, classes, options, interface, metadata)
        return _folder(path, files, classes, interface, scratch)
    if path.suffix.lower() in sound_files.SUFFIXES:
        return sound_rows([path], Classes(), options, interface, metadata)
    if path.suffix.lower() in image_files.SUFFIXES:
        raise InputError(f"'{path}' is one image. Give a folder of them.")
    return _table(open_arrays(path, interface, scratch), interface, f"'{path}'")


def _table(arrays: Mapping[str, Any], interface: Interface, origin: str) -> SampleRows:
    given, labels = by_input(
        without_pinned(arrays, interface.pinned, origin), interface.inputs, origin
    )
    columns = {
        spec.name: _column(given[spec.name], spec, interface.preparation)
        for spec in interface.inputs
    }
    # A scalar, such as a sample rate, applies to every sample.
    lengths = {name: len(columns[name]) for name in columns if not _is_scalar(given[name])}
    if labels is not None:
        labels = [labels] if _is_scalar(labels) else labels
        lengths["labels"] = len(labels)
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{length} for {name!r}" for name, length in lengths.items())
        raise InputError(
            f"{origin} has rows that do not pair up: {counts}. Give each array the same number of "
            "rows."
        )

    def read(index: int) -> SampleRow:
        try:
            row = {
                name: row_of(rows, index if name in lengths else 0, origin)
                for name, rows in columns.items()
            }
        except InputError:
            raise
        except ValueError as cause:
            raise InputError(f"{origin} has a ragged row, {index}. Give arrays.") from cause
        label = None if labels is None else labels[index]
        check_sample_size(label, origin)
        return SampleRow(origin, row, label, int(index))

    return SampleRows(max(lengths.values(), default=1), read)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, list | tuple) and np.ndim(value) == 0


def _column(value: Any, spec: TensorSpec, preparation: Preparation | None) -> Any:
    """Return the rows of an array. A single sample without an axis for rows becomes one row."""
    if isinstance(value, list | tuple):
        return value
    array = value if isinstance(value, np.memmap) else np.asarray(value)
    if array.ndim == 0:
        return [array]
    if is_pixels(array, spec, preparation):
        is_one = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
        return [array] if is_one else array
    if (
        len(array)
        and fit_shape(np.asarray(array[0]), spec) is None
        and fit_shape(array, spec) is not None
    ):
        return [array]
    return array


def samples_in(folder: Path, interface: Interface) -> tuple[list[Path], Classes]:
    """Return the folder's samples, and their classes with any notes."""
    found = _files_in(folder)
    files = [
        path for path in found if path.suffix.lower() in (*image_files.SUFFIXES, *ARRAY_SUFFIXES)
    ]
    sounds = [path for path in found if path.suffix.lower() in sound_files.SUFFIXES]
    # Arrays may lie beside the sound that they were made from, and a picture beside an album.
    has_arrays = any(path.suffix.lower() in ARRAY_SUFFIXES for path in files)
    if sounds and not has_arrays and not (files and interface.preparation):
        files = sounds
    if not files:
        raise InputError(f"'{folder}' has no images, WAV, .npy or .npz files. Check --samples.")
    notes = []
    if others := sorted({path.suffix.lower() or path.name for path in set(found) - set(files)}):
        kinds = ", ".join(others[:5]).encode(errors="replace").decode()
        notes.append(f"{len(found) - len(files)} of the files are not samples: {kinds}")
    root = Path(os.path.commonpath([path.parent for path in files]))
    folders = [path.name for path in root.iterdir() if path.is_dir() and _is_wanted(path.name)]
    classes = classes_by_folder(
        [path.relative_to(root) for path in files], folders, interface.class_names
    )
    if classes.numbers and (unchecked := next(filter(_lies_as_collected, files), None)):
        cause = f"'{unchecked.parent.name}' holds samples from `edge collect`, which have none"
        classes = no_labels(cause)
    return files, classes._replace(notes=(*notes, *classes.notes))


def _lies_as_collected(path: Path) -> bool:
    """Whether nobody has sorted it by class yet, so that its folder's name means nothing."""
    return bool(COLLECTED_NAME.search(path.stem)) and path.with_name(COLLECTED_TABLE).exists()


def _folder(
    folder: Path, files: Sequence[Path], classes: Classes, interface: Interface, scratch: Path
) -> SampleRows:
    def read(index: int) -> SampleRow:
        path = files[index]
        label = classes.numbers[index] if classes.numbers else None
        if path.suffix.lower() in ARRAY_SUFFIXES:
            held = open_arrays(path, interface, scratch)
            for array in held.values():
                check_sample_size(array, f"'{path}'")
            held = without_pinned(held, interface.pinned, f"'{path}'")
            arrays, own = by_input(held, interface.inputs, f"'{path}'")
            return SampleRow(f"'{path}'", arrays, label if own is None else own)
        if interface.preparation is None:
            raise InputError(
                f"'{folder}' has images, and how to prepare them is never guessed. "
                "Add --preprocess imagenet or yolo, or --fit and --scale, "
                "with --mean, --std and --channels as needed."
            )
        if len(interface.inputs) > 1:
            raise InputError("The model has more inputs than the image. Give the samples as .npz.")
        picture = image_files.read_picture(path)
        arrays = {interface.preparation.input: picture.pixels}
        return SampleRow(f"'{path}'", arrays, label, picture=picture)

    has_arrays = any(path.suffix.lower() in ARRAY_SUFFIXES for path in files)
    labelled = () if has_arrays else list(zip_longest(files, classes.numbers))
    return SampleRows(len(files), read, classes.notes, labelled, classes.guessed)


def _files_in(folder: Path) -> list[Path]:
    def refuse(cause: OSError) -> None:
        raise InputError(file_trouble(cause, "read"))

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        above = {path.resolve() for path in (here, *here.parents)}
        # A link back to a folder above would never end.
        folders[:] = [n for n in folders if _is_wanted(n) and (here / n).resolve() not in above]
        files += [here / name for name in names if _is_wanted(name)]
    return sorted(files, key=lambda path: path.parts)


def _is_wanted(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES
