"""Divides a model into parts under a size, which give its outputs when run in order."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import onnx_ir as ir

from host_tools.base.memory import collecting_rarely
from host_tools.graph.analysis.fingerprints import fingerprints, unknowns
from host_tools.graph.checking.equivalence import Check, check_identical
from host_tools.graph.checking.running import ensure_types
from host_tools.graph.checking.staging import read_back, staging_folder
from host_tools.graph.cutting import Region, cut, divide
from host_tools.graph.files.loading import ModelSource, load_model
from host_tools.graph.files.saving import save_model, serialize
from host_tools.graph.shapes import refresh_shapes
from host_tools.graph.specs import describe_ends
from host_tools.graph.walking import names_of
from host_tools.graph.weights import value_bytes, weight_bytes
from sdk.base.files import move_durably, write_atomically
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import format_size
from sdk.errors import InputError
from sdk.interface import TensorSpec
from sdk.limits import MAX_SPLIT_PARTS

CHAIN_FILE = "parts.json"
CHAIN_FORMAT = 1


@dataclass(frozen=True)
class Part:
    # `file` and `weights` are names within the output folder.
    file: str
    weights: str | None
    size: int
    # Each is an input of the whole model, or an output of an earlier part.
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class Chain:
    """The content of parts.json."""

    format: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Split:
    # The path of parts.json.
    chain: Path
    parts: tuple[Part, ...]
    check: Check


@collecting_rarely()
def split(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    max_size: int,
    check: bool = True,
    progress: Progress = ignore_progress,
) -> Split:
    """Split an ONNX model into parts of at most `max_size` bytes, which run one after another.

    `output` is a new or empty folder. Raises `InputError` if a single node with its weights is
    larger than `max_size`.
    """
    original, folder = load_model(model), Path(output)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"'{folder}' is in use. Name a new or empty folder.")
    regions = _plan(original, max_size)
    is_new = not folder.exists()
    with staging_folder(folder.parent if is_new else folder) as staging:
        staged = staging / "parts"
        staged.mkdir()
        parts = []
        for number, region in enumerate(regions, 1):
            progress(f"Writing part {number} of {len(regions)}")
            name = f"part-{number:0{len(str(len(regions)))}}.onnx"
            parts.append(_write_part(cut(original, region), staged / name, max_size))
        progress("Checking the parts")
        verdict = (
            _compare(original, [staged / p.file for p in parts]) if check else Check("skipped")
        )
        chain = msgspec.json.encode(Chain(CHAIN_FORMAT, *describe_ends(original), tuple(parts)))
        write_atomically(staged / CHAIN_FILE, msgspec.json.format(chain) + b"\n")
        if is_new:
            staged.rename(folder)
        else:
            for file in sorted(staged.iterdir(), key=lambda file: file.name == CHAIN_FILE):
                move_durably(file, folder / file.name)
    return Split(folder / CHAIN_FILE, tuple(parts), verdict)


def _plan(model: ir.Model, max_size: int) -> list[Region]:
    refresh_shapes(model)
    header = len(serialize(cut(model, Region((), (), ())))) + 16
    regions = divide(model, max_size - header)
    if len(regions) > MAX_SPLIT_PARTS:
        raise InputError(
            f"That would make {len(regions):,} parts, and the limit is {MAX_SPLIT_PARTS:,}. "
            "Give a larger --max-size."
        )
    ensure_types(model, (value for region in regions for value in region.outputs))
    if len(regions) == 1:
        return [replace(regions[0], inputs=model.graph.inputs, outputs=model.graph.outputs)]
    return regions


def _write_part(part: ir.Model, path: Path, max_size: int) -> Part:
    size, weights = weight_bytes(part), None
    if size <= max_size:
        weights = save_model(part, path)
        size = sum(file.stat().st_size for file in (path, weights) if file)
    if size > max_size:
        heaviest = max(part.graph.initializers.values(), key=value_bytes, default=None)
        nodes = (heaviest.consumers() if heaviest else ()) or list(part.graph)
        what = f"The node {nodes[-1].name!r}" if nodes else "An output"
        raise InputError(
            f"{what} takes {format_size(size)} with its weights, and cannot be divided to fit "
            f"{format_size(max_size)}. Give a larger --max-size."
        )
    return Part(path.name, weights.name if weights else None, size, *describe_ends(part))


def _compare(original: ir.Model, paths: list[Path]) -> Check:
    known = unknowns(names_of(original.graph.inputs))
    expected = fingerprints(original, known, names_of(original.graph.outputs))
    for path in paths:
        part = read_back(path)
        given = {name: known[name] for name in names_of(part.graph.inputs) if name in known}
        known |= fingerprints(part, given, names_of(part.graph.outputs))
    return check_identical(expected, known)
