"""Takes the part of a model that lies between named tensors or nodes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from host_tools.base.memory import collecting_rarely
from host_tools.graph.analysis.fingerprints import fingerprints, unknowns
from host_tools.graph.checking.equivalence import Check, check_identical
from host_tools.graph.checking.running import ensure_types
from host_tools.graph.checking.staging import Written, onnx_destination, write_checked
from host_tools.graph.cutting import Region, cut, region_between
from host_tools.graph.defaults import defaults_of, restore_defaults
from host_tools.graph.files.loading import ModelSource, load_model
from host_tools.graph.naming import Index
from host_tools.graph.shapes import refresh_shapes
from host_tools.graph.walking import (
    ancestry,
    constants,
    count_operators,
    downstream,
    names_of,
    quoted,
    reads,
)
from sdk.errors import InputError


@dataclass(frozen=True)
class Extracted(Written):
    operators_before: int
    operators_after: int


@collecting_rarely()
def extract(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    check: bool = True,
) -> Extracted:
    """Write to `output` the part of an ONNX model that computes `outputs` from `inputs`.

    Both are lists of tensor or node names. A node stands for its own inputs in `inputs`, and for
    its own outputs in `outputs`. If you leave a list out, the model's own inputs or outputs are
    used. Raises `InputError` if the part needs a tensor that `inputs` does not supply.
    """
    original = load_model(model)
    path = onnx_destination(output, original)
    if not inputs and not outputs:
        raise InputError("Name where to cut, with --input, --output or both.")
    refresh_shapes(original)
    region = _region(original, inputs, outputs)
    ensure_types(original, [*region.inputs, *region.outputs])
    part = cut(original, region)
    restore_defaults(part, defaults_of(original))

    def compare(saved: ir.Model) -> Check:
        given, wanted = unknowns(names_of(region.inputs)), names_of(region.outputs)
        return check_identical(*(fingerprints(each, given, wanted) for each in (original, saved)))

    return Extracted(
        **vars(write_checked(part, path, compare if check else None)),
        operators_before=count_operators(original).total(),
        operators_after=count_operators(part).total(),
    )


def outputs_named(index: Index, names: Sequence[str]) -> list[ir.Value]:
    """Return the main graph's tensors with these names. A node stands for its outputs."""
    values = []
    for found in map(index.outer, names):
        values += [v for v in found.outputs if v.name] if isinstance(found, ir.Node) else [found]
    return list(dict.fromkeys(values))


def _region(model: ir.Model, input_names: Sequence[str], output_names: Sequence[str]) -> Region:
    graph, index, constant = model.graph, Index(model), constants(model.graph)
    outputs = outputs_named(index, output_names) or list(graph.outputs)
    inputs = []
    for found in map(index.outer, input_names):
        inputs += (
            [v for v in reads(found) if v not in constant]
            if isinstance(found, ir.Node)
            else [found]
        )
    inputs = list(dict.fromkeys(inputs))
    sources = set(ancestry(outputs, stop=set(inputs))[1])
    if not input_names:
        return region_between(graph, [value for value in graph.inputs if value in sources], outputs)
    if unused := [value for value in inputs if value not in sources]:
        raise InputError(
            f"Computing {quoted(outputs)} does not use {quoted(unused)}. "
            "Leave that out, or name an output that comes after it."
        )
    if missing := [value for value in graph.inputs if value in sources and value not in inputs]:
        # The nearest tensors that would close the cut enter its nodes from outside.
        inside = downstream(graph, inputs) | constant
        outside = {value for node in graph for value in node.outputs if value not in inside}
        entering = [v for v in ancestry(outputs, outside.union(inputs))[1] if v not in inside]
        either = "" if set(entering) == set(missing) else f", or else {quoted(missing)}"
        raise InputError(
            f"Computing {quoted(outputs)} also needs {quoted(entering)}{either}. "
            "Add each with --input."
        )
    return region_between(graph, inputs, outputs)
