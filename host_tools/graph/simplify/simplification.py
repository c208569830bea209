"""Makes a graph smaller without changing its answers.

No one optimizer is the best on every model, so three take turns until none removes an operator.
"""

import gc
import itertools
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir
from onnx_ir.passes import common

from host_tools.base.disk import raise_if_full
from host_tools.base.memory import COLLECT_ABOVE_BYTES, collecting_rarely
from host_tools.base.pinned_values import Values
from host_tools.graph.checking.equivalence import (
    Check,
    check_close,
    reference_run,
    result_answers,
    show_raw_scores,
)
from host_tools.graph.checking.noise import hold_noise, random_nodes
from host_tools.graph.checking.staging import Written, onnx_destination, write_checked
from host_tools.graph.cutting import with_header_of
from host_tools.graph.defaults import frozen_notes
from host_tools.graph.files.loading import ModelSource, load_model, size_of
from host_tools.graph.inlining import inline_functions
from host_tools.graph.naming import name_nodes
from host_tools.graph.pinning import pin_inputs
from host_tools.graph.shapes import (
    Shapes,
    filled,
    fix_input_shapes,
    forget_shapes,
    infer_shapes,
    loop_row_shapes,
    restore_loop_rows,
    shaped_values,
    to_shape,
)
from host_tools.graph.simplify.optimizers import OPTIMIZERS
from host_tools.graph.simplify.passes import MAX_FOLDED_BYTES, LibrarySteps, steps_without
from host_tools.graph.simplify.portions import left_unfolded, merge_equal_weights
from host_tools.graph.specs import dimensions
from host_tools.graph.walking import count_operators, names_of
from host_tools.graph.weights import weight_bytes
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import one_line
from sdk.errors import ConversionError
from sdk.interface import Tensors

_MAX_TURNS = 30
# Folding must not swell a file that travels over a poor link.
_MIN_FOLDED_BYTES = 128 * 1024
_FOLDED_SHARE = 1 / 32
_FREE_SIZE = "edgeship_free_"
_ADVICE = "Leave out the pass at fault with --skip; --list-passes names them."


@dataclass(frozen=True)
class OperatorChange:
    operator: str
    before: int
    after: int


@dataclass(frozen=True)
class Simplified(Written):
    size_before: int
    operators_before: int
    operators_after: int
    by_operator: tuple[OperatorChange, ...]
    # What was not done, and why.
    notes: tuple[str, ...]


@collecting_rarely()
def simplify(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    shapes: Shapes | None = None,
    values: Values | None = None,
    skip: Collection[str] = (),
    samples: Sequence[Tensors] = (),
    check: bool = True,
    progress: Progress = ignore_progress,
) -> Simplified:
    """Do the work of `host_tools.simplify`, with samples that are ready to feed."""
    steps_without(skip)
    original = load_model(model)
    path = onnx_destination(output, original)
    fix_input_shapes(original, shapes or {})
    pin_inputs(original, values or {})
    bare = _without_recorded_shapes(original)
    if check:
        progress("Running the original")
        reference = bare.clone()
        restore_loop_rows(reference, loop_row_shapes(original))
        show_raw_scores(reference)
        hold_noise(reference)
        inputs, expected = reference_run(reference, samples)
    result, notes = _simplified(bare, original, skip, progress)

    def compare(saved: ir.Model) -> Check:
        progress("Comparing the answers")
        show_raw_scores(saved)
        hold_noise(saved)
        return check_close(expected, result_answers(saved, inputs, _ADVICE), _ADVICE)

    written = write_checked(result, path, compare if check else None)
    before, after = count_operators(original), count_operators(result)
    names = sorted(before | after, key=lambda name: (-before[name], name))
    return Simplified(
        **vars(written),
        size_before=size_of(original),
        operators_before=before.total(),
        operators_after=after.total(),
        by_operator=tuple(OperatorChange(name, before[name], after[name]) for name in names),
        notes=(*frozen_notes(original), *notes),
    )


def simplify_model(
    model: ir.Model, shapes: Shapes | None = None, folded_bytes: int | None = None
) -> ir.Model:
    """Return a simplified, unchecked copy with the same interface, metadata and versions.

    `folded_bytes` bounds a folded tensor. By default that is a small share of the weights.
    """
    return simplify_with_notes(model, shapes, folded_bytes)[0]


@collecting_rarely()
def simplify_with_notes(
    model: ir.Model, shapes: Shapes | None = None, folded_bytes: int | None = None
) -> tuple[ir.Model, tuple[str, ...]]:
    """Like `simplify_model`, with a sentence for each thing that could not be done."""
    original = load_model(model)
    fix_input_shapes(original, shapes or {})
    bare = _without_recorded_shapes(original)
    return _simplified(bare, original, (), ignore_progress, folded_bytes)


def _simplified(
    current: ir.Model,
    original: ir.Model,
    skip: Collection[str],
    progress: Progress,
    folded_bytes: int | None = None,
) -> tuple[ir.Model, tuple[str, ...]]:
    share = max(int(weight_bytes(current) * _FOLDED_SHARE), _MIN_FOLDED_BYTES)
    steps = replace(steps_without(skip), folded_bytes=folded_bytes or min(share, MAX_FOLDED_BYTES))
    if "inline-functions" not in skip:
        inline_functions(current)
    _name_free_sizes(current)
    _tidy(current)
    if "merge-duplicates" not in skip:
        merge_equal_weights(current)
    current, failures = _take_turns(current, steps, progress)
    notes = []
    if hidden := left_unfolded(current):
        notes.append(f"The {len(hidden)} largest weights were kept out of constant folding.")
    return _finished(current, original), (*notes, *failures)


def _take_turns(
    model: ir.Model, steps: LibrarySteps, progress: Progress
) -> tuple[ir.Model, list[str]]:
    count = count_operators(model).total()
    failures: dict[str, str] = {}
    settled: set[str] = set()
    # Weights that are stored as float16 double when their Cast is folded.
    most_bytes = 2 * weight_bytes(model) + 4 * steps.folded_bytes
    for name in itertools.islice(itertools.cycle(OPTIMIZERS), _MAX_TURNS):
        if name in settled or name in failures:
            continue
        progress(f"Simplifying {count:,} operators with {name}")
        try:
            candidate = OPTIMIZERS[name](model.clone(), steps)
            if weight_bytes(candidate) > most_bytes:  # Their own limits miss a broadcast.
                candidate = OPTIMIZERS[name](model.clone(), steps.without_folding())
            _restore_interface(candidate, model)
            _tidy(candidate)
            # The check uses fixed noise, so it would miss two random nodes merged, or one folded
            # away.
            if len(random_nodes(candidate)) != len(random_nodes(model)):
                raise ValueError("it changed what the model draws at random")
        # An optimizer may raise anything, and the others may still help.
        except Exception as cause:
            raise_if_full(cause)
            failures[name] = f"{name} failed and was left out: {one_line(cause)}"
            continue
        if weight_bytes(candidate) > COLLECT_ABOVE_BYTES:
            gc.collect()  # Earlier turns' copies of the weights hang in reference cycles.
        left = count_operators(candidate).total()
        if left < count:
            settled.clear()
        settled.add(name)
        if left <= count:
            model, count = candidate, left
    if len(failures) == len(OPTIMIZERS):
        raise ConversionError(f"The model cannot be simplified. {' '.join(failures.values())}")
    return model, list(failures.values())


def _without_recorded_shapes(model: ir.Model) -> ir.Model:
    """Return a copy without recorded sizes, since a stale one would be folded into a constant."""
    copy = load_model(model)
    _infer_anew(copy, forget_shapes(copy))
    return copy


def _infer_anew(model: ir.Model, recorded: dict[ir.Value, ir.Shape]) -> None:
    infer_shapes(model)
    for value in model.graph.outputs:
        if value.shape is None and value in recorded:  # ONNX's checker demands a rank.
            value.shape = ir.Shape([None] * len(recorded[value]))


def _name_free_sizes(model: ir.Model) -> None:
    """Name each free size uniquely, so that only sizes which inference proves equal share one.

    Optimizers take two sizes with the same name, or with none, to be equal.
    """
    names = (f"{_FREE_SIZE}{number}" for number in itertools.count())
    recorded = forget_shapes(model)
    for value in shaped_values(model):
        sizes = dimensions(value.shape) or ()
        value.shape = ir.Shape([next(names) if isinstance(size, str) else size for size in sizes])
    _infer_anew(model, recorded)


def _unname_free_sizes(model: ir.Model) -> None:
    for value in shaped_values(model):
        sizes = dimensions(value.shape) or ()
        value.shape = to_shape("?" if str(size).startswith(_FREE_SIZE) else size for size in sizes)


def _tidy(model: ir.Model) -> None:
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.RemoveUnusedNodesPass()(model)
    name_nodes(model)


def _restore_interface(result: ir.Model, source: ir.Model) -> None:
    """Put back the inputs that an optimizer found unused, and refuse any other change."""
    found = {value.name: value for value in result.graph.inputs}
    result.graph.inputs.clear()
    for old in source.graph.inputs:
        value = found.get(old.name) or ir.Value(name=old.name)
        value.type, value.shape = old.type, old.shape
        result.graph.inputs.append(value)
    if names_of(result.graph.outputs) != names_of(source.graph.outputs):
        raise ValueError("it changed the model's outputs")
    domains = {node.domain for node in result.graph.all_nodes()}
    if any(result.opset_imports.get(name) != source.opset_imports.get(name) for name in domains):
        raise ValueError("it changed the model's opset")
    result.opset_imports.clear()
    result.opset_imports.update(source.opset_imports)
    result.ir_version = source.ir_version


def _finished(result: ir.Model, original: ir.Model) -> ir.Model:
    """Give `result` the original's metadata, and remove the size names that were added here."""
    graph = result.graph
    graph.name, graph.doc_string = original.graph.name, original.graph.doc_string
    graph.metadata_props.clear()
    graph.metadata_props.update(original.graph.metadata_props)
    interface = list(
        zip(
            (*graph.inputs, *graph.outputs),
            (*original.graph.inputs, *original.graph.outputs),
            strict=True,
        )
    )
    forget_shapes(result)
    _unname_free_sizes(result)
    for new, old in interface[: len(graph.inputs)]:
        new.shape = old.shape
    infer_shapes(result)
    restore_loop_rows(result, loop_row_shapes(original))
    for new, old in interface:
        new.type, new.shape = old.type or new.type, filled(new.shape, old.shape)
        new.doc_string = old.doc_string
        new.metadata_props.update(old.metadata_props)
    return with_header_of(original, graph, result.functions.values())
