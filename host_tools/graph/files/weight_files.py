"""Finds and checks the files that external tensors name. None may be outside the model's folder."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import onnx_ir as ir

from host_tools.graph.files.checks import check_file, invalid_model
from host_tools.graph.weights import (
    all_graphs,
    external_tensor,
    in_memory,
    is_bulky,
    replace_tensors,
)
from sdk.errors import InputError


def locate_weights(model: ir.Model, model_path: Path | None, label: str) -> tuple[Path, ...]:
    """Point each external tensor at its real file, and read the small ones. Returns the files."""
    for name, tensor in _tensors_that_are_no_weights(model):
        if isinstance(tensor, ir.ExternalTensor):
            raise InputError(
                f"{label} keeps the attribute {name!r} in another file, which is not supported. "
                "Save it with convert_attribute=False."
            )
    finder = _Finder(model_path, label)
    replace_tensors(model, finder.locate)
    return tuple(dict.fromkeys(finder.found.values()))


def _tensors_that_are_no_weights(model: ir.Model) -> Iterator[tuple[str, object]]:
    """Yield the tensors that `replace_tensors` misses: functions' defaults, and tensor lists."""
    defaults = [each for f in model.functions.values() for each in f.attributes.values()]
    yield from ((each.name, each.value) for each in defaults)
    nodes = (node for graph in all_graphs(model) for node in graph)
    for each in chain(defaults, (each for node in nodes for each in node.attributes.values())):
        if each.type == ir.AttributeType.TENSORS:
            yield from ((each.name, tensor) for tensor in each.value or ())


class _Finder:
    def __init__(self, model_path: Path | None, label: str) -> None:
        self._model_path, self._label = model_path, label
        self.found: dict[tuple[str, str], Path] = {}

    def locate(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.UNDEFINED:
            raise invalid_model(self._label, f"the weight {tensor.name!r} has no type")
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        key = (os.fspath(tensor.base_dir), os.fspath(tensor.location))
        if key not in self.found:
            self.found[key] = self._find(*key)
        path, offset = self.found[key], tensor.offset or 0
        if offset < 0 or tensor.length not in (None, 0, tensor.nbytes):
            raise invalid_model(self._label, f"{tensor.name!r} has a wrong offset or length")
        if (size := path.stat().st_size) < offset + tensor.nbytes:
            check_file(path)
            raise InputError(
                f"The weights file '{path}' is too short: {tensor.name!r} ends at byte "
                f"{offset + tensor.nbytes}, and the file has {size}. Copy or download it again."
            )
        located = external_tensor(tensor, path.name, offset, path.parent)
        return located if is_bulky(located) else in_memory(located)

    def _find(self, base: str, location: str) -> Path:
        folders = self._folders(base, location)
        # Check this before touching the disk, since on Windows a path may name another computer.
        if Path(location).anchor:
            raise self._outside(location)
        named = [folder / location.replace("\0", " ") for folder in folders]
        path = Path(os.path.realpath(next(filter(os.path.lexists, named), named[0])))
        if not any(map(path.is_relative_to, folders)):
            raise self._outside(location)
        if not os.path.isfile(path):  # noqa: PTH113 - Path raises for a name that is too long
            raise InputError(
                f"{self._label} keeps its weights in {location!r}, which is missing. "
                f"Copy that file to '{named[0]}'."
            )
        if not os.access(path, os.R_OK):
            check_file(path)
        if path.stat().st_nlink > 1:
            raise InputError(
                f"The weights file '{path}' is a hard link, which ONNX refuses to read. "
                "Put a plain copy in its place."
            )
        return path

    def _folders(self, base: str, location: str) -> list[Path]:
        if base:
            return [Path(base).resolve()]
        if self._model_path is None:
            raise InputError(
                f"{self._label} keeps its weights in {location!r}, which cannot be found from "
                "memory. Give the path of the .onnx file instead."
            )
        # The model may be a link, and a download cache links its weights into that folder too.
        return [self._model_path.parent.resolve(), self._model_path.resolve().parent]

    def _outside(self, location: str) -> InputError:
        return InputError(
            f"{self._label} takes weights from {location!r}, outside its own folder. "
            "Save it again with the weights beside it."
        )
