"""The rule for every file that a command writes for the user.

An output replaces only an earlier file of its own kind, and never one that the command reads.
"""

import itertools
import mmap
import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sdk.base.text import file_trouble
from sdk.bundle.archive import is_bundle_path
from sdk.errors import InputError
from sdk.limits import KIB
from sdk.runtimes.model_formats import ONNX, PYTORCH, ModelFormat, format_by_suffix
from sdk.runtimes.torch.files import file_kind

_END_BYTES = 64 * KIB
# The entry of an external tensor that names its file, up to the end of the name's length.
_LOCATION = re.compile(rb"\x0a\x08location\x12(?:([\x01-\x7f])|([\x80-\xff])([\x01-\x1f]))")


class Kind(NamedTuple):
    # The noun for errors, as in "is no bundle".
    name: str
    # Tells whether a non-empty file is of this kind. None for a kind that never replaces a file.
    matches: Callable[[Path], bool] | None


def check_output(
    output: str | os.PathLike[str], kind: Kind, inputs: Iterable[object] = (), option: str = "-o"
) -> Path:
    """Return the output's path, after checking that writing there destroys nothing else.

    Only the `inputs` that are paths or open files are checked.
    """
    path, other = Path(output), f"Choose another {option}."
    try:
        if path.is_dir():
            raise InputError(f"'{path}' exists, and is a folder. Give {option} a file's name.")
        if not path.parent.is_dir():
            raise InputError(f"There is no folder '{path.parent}'. Make it, or change {option}.")
        if not os.access(path.parent, os.W_OK):
            raise InputError(f"Cannot write '{path}': its folder is read-only. {other}")
        if not path.exists():
            return path
        refuse_if_input(path, inputs, option)
        if kind.matches is None:
            raise InputError(f"'{path}' exists, and a {kind.name} replaces no file. {other}")
        if not path.is_file():
            raise InputError(f"'{path}' is not a regular file. {other}")
        # An empty file is what `mktemp` leaves. A link is judged by what it leads to.
        if path.stat().st_size and not kind.matches(path.resolve()):
            raise InputError(
                f"'{path}' exists, and is no {kind.name}. Move it away, or change {option}."
            )
    except OSError as cause:
        raise InputError(file_trouble(cause, "write", path)) from cause
    return path


def check_model_output(
    output: str | os.PathLike[str], model_format: ModelFormat, inputs: Collection[object]
) -> Path:
    """`check_output` for a model, and for its weights if its format has two files."""
    path = check_output(output, _kind_of(model_format), inputs)
    weights = model_format.weights_beside(path)
    if weights == path:
        raise InputError(f"'{path}' is a name for weights. End it in {model_format.suffixes[0]}.")
    if weights is not None:
        # Weights have no magic bytes, so only the model beside them shows whose they are.
        check_output(weights, Kind(f"part of {path.name}", lambda _: path.exists()), inputs)
    return path


def refuse_if_input(path: Path, inputs: Iterable[object], option: str = "-o") -> None:
    """Refuse a `path` that is one of `inputs`, under any name."""
    for given in inputs if path.exists() else ():
        name = given if isinstance(given, str | os.PathLike) else getattr(given, "name", None)
        if isinstance(name, str | os.PathLike) and _is_read(path, Path(name)):
            raise InputError(f"Writing '{path}' would change the input. Choose another {option}.")


def weights_name_for(path: Path) -> str:
    """Return a name for a new model's external weights that overwrites no other model's.

    The name is NAME.data, unless that file exists and is not the replaced model's alone.
    """
    replaced = path.parent.resolve() / path.name
    numbered = (f"{path.name}.{number}.data" for number in itertools.count(2))

    def is_free(name: str) -> bool:
        file = path.with_name(name)
        return not os.path.lexists(file) or set(_readers_of(file)) == {replaced}

    return next(filter(is_free, itertools.chain([f"{path.name}.data"], numbered)))


def starts_with(path: Path, start: bytes) -> bool:
    return _head(path).removeprefix(b"\xef\xbb\xbf").startswith(start)


def csv_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    # A spreadsheet runs text that starts like a formula, unless an apostrophe comes first.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def _is_read(path: Path, given: Path) -> bool:
    # Of all outputs, only a picture can be one of a folder's samples.
    if path.resolve().suffix.lower() == ".png" and os.path.isdir(given):  # noqa: PTH112
        return any(_is_same(path, file) for file in given.rglob("*"))
    return _is_same(path, given)


def _is_same(path: Path, other: Path) -> bool:
    with suppress(OSError, ValueError):
        return path.samefile(other)
    return False


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_END_BYTES)


def _readers_of(weights: Path) -> Iterator[Path]:
    """The ONNX models beside `weights` that keep tensors in it, whatever they are called."""
    for model in weights.parent.iterdir():
        with suppress(OSError):
            if model.is_file() and ONNX.has_magic(_head(model)):
                files = (model.parent / name for name in _locations(model))
                if any(_is_same(weights, file) for file in files):
                    yield model.resolve()


def _locations(model: Path) -> set[str]:
    """Return the names of a model's external files. A search, unlike parsing, loads no weights."""
    names = set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for found in _LOCATION.finditer(data):
            length = ord(found[1]) if found[1] else ord(found[2]) - 128 + 128 * ord(found[3])
            names.add(data[found.end() : found.end() + length].decode(errors="replace"))
    # Skip absolute paths: on Windows, checking one may contact another computer.
    return {name for name in names if not Path(name).anchor}


def _kind_of(model_format: ModelFormat) -> Kind:
    if model_format == PYTORCH:
        return Kind("TorchScript model", _is_torchscript)

    def matches(path: Path) -> bool:
        # Other programs use the rarer suffixes too, such as .plan.
        has_suffix = path.suffix.lower() == model_format.suffixes[0]
        return has_suffix or model_format.has_magic(_head(path))

    _article, name = model_format.noun.split(" ", 1)
    return Kind(name, _is_onnx if model_format == ONNX else matches)


def _is_onnx(path: Path) -> bool:
    signs = (format_by_suffix(path) == ONNX, ONNX.has_magic(_head(path)))
    return all(signs) or (any(signs) and not any(_readers_of(path)))


def _is_torchscript(path: Path) -> bool:
    """Decide by the contents, because a training checkpoint has the same suffix."""
    with path.open("rb") as file:
        return file_kind(file) == "torchscript"


def _is_chart(path: Path) -> bool:
    """Whether Matplotlib made the file. PNG and SVG say so at the start, and PDF near the end."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _END_BYTES))
        return b"Matplotlib" in file.read() + _head(path)


def _is_packed_wheel(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as wheel:
        about = (name for name in wheel.namelist() if name.endswith(".dist-info/WHEEL"))
        return any(b"Generator: edgeship" in wheel.read(name) for name in about)
    return False


BUNDLE = Kind("bundle", is_bundle_path)
CHART = Kind("chart", _is_chart)
WHEEL = Kind("wheel that `edge device` packed", _is_packed_wheel)
DOCTOR_REPORT = Kind(
    "report of `edge doctor`", lambda path: starts_with(path, b'{\n  "doctor_report"')
)
SECRET = Kind("new secret", None)
