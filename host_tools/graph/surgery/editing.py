"""Removes nodes, changes outputs, renames, and sets the batch size."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from host_tools.base.memory import collecting_rarely
from host_tools.graph.analysis.fingerprints import fingerprints, unknowns
from host_tools.graph.checking.equivalence import Check, check_identical
from host_tools.graph.checking.running import ensure_types
from host_tools.graph.checking.staging import Written, onnx_destination, write_checked
from host_tools.graph.cutting import cut, region_between
from host_tools.graph.defaults import defaults_of, restore_defaults
from host_tools.graph.files.loading import ModelSource, load_model
from host_tools.graph.naming import Index, name_nodes, values_of
from host_tools.graph.shapes import refresh_shapes
from host_tools.graph.surgery.batching import check_batch, set_batch
from host_tools.graph.surgery.extraction import outputs_named
from host_tools.graph.surgery.removal import Removal, remove_nodes
from host_tools.graph.walking import ancestry, bodies, downstream, names_of
from host_tools.graph.weights import all_graphs
from sdk.base.text import suggest
from sdk.errors import InputError
from sdk.limits import MAX_EDIT_BATCH


@dataclass(frozen=True)
class Edited(Written):
    removed: tuple[Removal, ...]
    # The `dropped_` fields list what was removed because it depended on something that you named.
    dropped_nodes: tuple[str, ...]
    dropped_inputs: tuple[str, ...]
    dropped_outputs: tuple[str, ...]


@collecting_rarely()
def edit(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    remove_nodes: Sequence[str] = (),
    remove_outputs: Sequence[str] = (),
    add_outputs: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    batch: int | str | None = None,
    check: bool = True,
) -> Edited:
    """Write a changed copy of an ONNX model to `output`.

    `remove_nodes`, `remove_outputs` and `add_outputs` are lists of names in the original model.
    `rename` maps the old names of tensors or nodes to new ones. `batch` is a fixed size, or a name
    for a size that may vary. Raises `ConversionError` if an output changes although no removed node
    fed it.
    """
    original = load_model(model)
    path = onnx_destination(output, original)
    if not (remove_nodes or remove_outputs or add_outputs or rename or batch is not None):
        raise InputError(
            "Name a change: --remove-node, --remove-output, --add-output, --rename or --batch."
        )
    _check_batch_value(batch)
    refresh_shapes(original)
    working = load_model(original)
    index = Index(working)
    to_remove = list(dict.fromkeys(map(index.node, remove_nodes)))
    for name in rename or ():
        index.find(name)
    _change_outputs(working, index, add_outputs, remove_outputs)
    asked = names_of(working.graph.outputs)
    changed = _affected_by(working, to_remove)
    removed = _remove(working, to_remove)
    result = _pruned(working, original)
    kept_inputs, kept_outputs = names_of(result.graph.inputs), names_of(result.graph.outputs)
    kept_nodes = {node.name for node in (*result.graph, *to_remove)}

    before_batch = load_model(result)
    if batch is not None:
        set_batch(result, batch)
    names = _rename(result, rename or {})
    name_nodes(result)
    restore_defaults(result, [names.get(name, name) for name in defaults_of(original)])

    def compare(saved: ir.Model) -> Check:
        given = unknowns(kept_inputs)
        same = [name for name in kept_outputs if name not in changed]
        expected = fingerprints(original, given, same)
        if batch is not None:
            check_identical(expected, fingerprints(before_batch, given, same))
            return check_batch(before_batch, saved, names)
        expected = {names.get(name, name): value for name, value in expected.items()}
        given = {names.get(name, name): value for name, value in given.items()}
        return check_identical(expected, fingerprints(saved, given, expected))

    return Edited(
        **vars(write_checked(result, path, compare if check else None)),
        removed=tuple(removed),
        dropped_nodes=tuple(
            n.name or ""
            for n in original.graph
            if n.name not in kept_nodes and n.op_type != "Constant"
        ),
        dropped_inputs=tuple(n for n in names_of(original.graph.inputs) if n not in kept_inputs),
        dropped_outputs=tuple(name for name in asked if name not in kept_outputs),
    )


def _check_batch_value(batch: int | str | None) -> None:
    if batch is None:
        return
    if not (batch.isidentifier() if isinstance(batch, str) else 0 < batch <= MAX_EDIT_BATCH):
        raise InputError(
            f"--batch takes a size from 1 to {MAX_EDIT_BATCH}, or a name such as N to leave it "
            f"free, not {batch!r}."
        )


def _change_outputs(
    model: ir.Model, index: Index, add: Sequence[str], remove: Sequence[str]
) -> None:
    outputs = model.graph.outputs
    present = names_of(outputs)
    for name in remove:
        if name not in present:
            raise InputError(f"The model has no output {name!r}. {suggest(name, present)}")
    added = outputs_named(index, add)
    for value in added:
        if value.name in present:
            raise InputError(f"{value.name!r} is an output already. Leave out that --add-output.")
    ensure_types(model, added)
    kept = [value for value in outputs if value.name not in remove]
    outputs.clear()
    outputs.extend(kept + added)
    if not outputs:
        raise InputError("No output would be left. Name a new one with --add-output.")


def _remove(model: ir.Model, nodes: list[ir.Node]) -> list[Removal]:
    removed = remove_nodes(model, nodes)
    if not model.graph.outputs:
        cause = next(removal for removal in removed if removal.reason)
        raise InputError(
            f"Every output depends on {cause.node!r}, which cannot be bypassed: {cause.reason}. "
            "Name a tensor before it with --add-output, or cut the model with `edge extract`."
        )
    return removed


def _affected_by(model: ir.Model, nodes: Sequence[ir.Node]) -> set[str]:
    """Return the names of the main graph's tensors that change when `nodes` are removed."""
    to_remove = set(nodes)

    def holds_one(node: ir.Node) -> bool:
        function = model.functions.get(node.op_identifier())
        inner = [*bodies(node), *([function.graph] if function else [])]
        return node in to_remove or any(holds_one(child) for body in inner for child in body)

    starts = [
        value for node in model.graph if to_remove and holds_one(node) for value in node.outputs
    ]
    return set(names_of(downstream(model.graph, starts)))


def _pruned(model: ir.Model, original: ir.Model) -> ir.Model:
    """Remove what the outputs no longer need. An input that was never used stays."""
    graph = model.graph
    once_used = set(names_of(ancestry(original.graph.outputs)[1]))
    used = set(ancestry(graph.outputs)[1])
    inputs = [value for value in graph.inputs if value in used or value.name not in once_used]
    return cut(model, region_between(graph, inputs, graph.outputs))


def _rename(model: ir.Model, pairs: Mapping[str, str]) -> dict[str, str]:
    """Rename all at once, so that two names can swap. Returns the pairs that are tensors."""
    index = Index(model)
    tensors = {old: new for old, new in pairs.items() if old in index.tensors}
    nodes = {old: new for old, new in pairs.items() if old not in tensors}
    for old in nodes:
        if old not in index.nodes:
            raise InputError(f"{old!r} is removed by the other changes. Leave out that --rename.")
    for renamed, taken in ((tensors, set(index.tensors)), (nodes, set(index.nodes))):
        taken -= set(renamed)
        for old, new in renamed.items():
            if not new or new in taken:
                raise InputError(
                    f"{old!r} cannot become {new!r}, which is empty or in use. Pick another."
                )
            taken.add(new)
    values = [v for graph in all_graphs(model) for v in values_of(graph) if v.name in tensors]
    ir.convenience.rename_values(values, [tensors[value.name or ""] for value in values])
    for old, new in nodes.items():
        index.nodes[old].name = new
    return tensors
