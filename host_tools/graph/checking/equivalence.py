"""Compares a changed model with its original."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from host_tools.graph.analysis.fingerprints import Fingerprints
from host_tools.graph.checking.noise import random_nodes
from host_tools.graph.checking.running import answers
from host_tools.graph.checking.same_answers import require_same_elements
from host_tools.graph.checking.synthetic import synthetic_inputs
from host_tools.graph.checking.synthetic_shapes import Shapes, shape_guesses
from host_tools.graph.specs import describe
from sdk.accuracy.noise import Mismatch
from sdk.bundle.tensor_file import DTYPES
from sdk.errors import ConversionError, InferenceError, InputError
from sdk.interface import Tensors, TensorSpec, format_shape
from sdk.runtimes.runner import NOISE_SWITCH

SAMPLES = 2
_SQUASHING = ("ArgMax", "Sigmoid", "Softmax")


@dataclass(frozen=True)
class Check:
    """How a result was compared with the original.

    `method` is "identical" if the same operators and weights compute the outputs, and "ran" if both
    models ran on `samples` inputs. It is "loaded" if every output was meant to change, and
    "skipped" if you turned the check off.
    """

    method: Literal["identical", "ran", "loaded", "skipped"]
    samples: int = 0
    max_error: float = 0.0


def mismatch(problem: str, advice: str) -> ConversionError:
    return ConversionError(f"Nothing was written: {problem}. {advice}")


def check_identical(expected: Fingerprints, found: Fingerprints) -> Check:
    for name, fingerprint in expected.items():
        if found.get(name) != fingerprint:
            raise mismatch(
                f"{name!r} is no longer computed as in the original",
                "Unless the input changed meanwhile, this is a fault in edgeship. Report it.",
            )
    return Check("identical" if expected else "loaded")


def show_raw_scores(model: ir.Model) -> None:
    """Add the input of each final Sigmoid, Softmax or ArgMax to the model's outputs.

    That step can hide any error: on noise, a detector's Sigmoid is zero everywhere.
    """
    graph = model.graph
    for value in list(graph.outputs):
        node = value.producer()
        while node is not None and node.op_type == "Identity" and node.inputs[0] is not None:
            node = node.inputs[0].producer()
        if node is not None and node.op_type in _SQUASHING and not node.domain:
            tap = ir.Value(name=f"{value.name}, before its {node.op_type}")
            graph.append(ir.node("Identity", node.inputs[:1], outputs=[tap], name=tap.name))
            graph.outputs.append(tap)


def checkable_inputs(model: ir.Model) -> tuple[TensorSpec, ...]:
    specs = tuple(map(describe, model.graph.inputs))
    for spec in specs:
        if spec.dtype not in DTYPES:
            raise InputError(
                f"The check cannot feed the input {spec.name!r}, whose type is {spec.dtype}. "
                "Pass --no-check to go on without it."
            )
    return specs


def reference_run(
    model: ir.Model, samples: Sequence[Tensors] = ()
) -> tuple[list[Tensors], list[Tensors]]:
    """Return inputs and the original's answers. Synthetic inputs come in several sizes."""
    specs = checkable_inputs(model)
    if samples:
        return list(samples), original_answers(model, samples)
    shapes, inputs, expected = _first_that_runs(model, specs)

    def try_sizes(sized: list[TensorSpec] | None) -> bool:
        # A size that is declared free often is not, and then the original fails as well.
        with suppress(InferenceError, InputError):
            if sized is not None:
                more = synthetic_inputs(sized, 1, seed=1)
                expected.extend(answers(model, more))
                inputs.extend(more)
                return True
        return False

    if not try_sizes(_larger(specs, shapes, vary_all=True)):
        try_sizes(_larger(specs, shapes, vary_all=False))
    try_sizes(_untied(specs, shapes))
    return inputs, expected


def _first_that_runs(
    model: ir.Model, specs: Sequence[TensorSpec]
) -> tuple[Shapes, list[Tensors], list[Tensors]]:
    errors = []
    for shapes in shape_guesses(specs, model.metadata_props):
        inputs = synthetic_inputs(specs, SAMPLES, shapes=shapes)
        try:
            return shapes, inputs, original_answers(model, inputs)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def original_answers(model: ir.Model, inputs: Sequence[Tensors]) -> list[Tensors]:
    drawn = {node.op_type for node in random_nodes(model)}
    if drawn and NOISE_SWITCH not in model.graph.initializers:
        raise InputError(
            f"The model draws random numbers ({min(drawn)}), so its answers cannot be compared. "
            "Pass --no-check to go on without that."
        )
    try:
        return answers(model, inputs)
    except InferenceError as cause:
        shapes = ", ".join(f"{name} {format_shape(x.shape)}" for name, x in inputs[0].items())
        raise InputError(
            f"The original does not run in ONNX Runtime on {shapes or 'no inputs'}, so nothing "
            f"can be compared with it: {cause}. Give edge simplify its inputs' --shape or "
            "--samples, or pass --no-check."
        ) from cause


def result_answers(model: ir.Model, inputs: Sequence[Tensors], advice: str) -> list[Tensors]:
    try:
        return answers(model, inputs)
    except InferenceError as cause:
        raise mismatch(f"the result does not run: {cause}", advice) from cause


def check_close(expected: Sequence[Tensors], found: Sequence[Tensors], advice: str) -> Check:
    worst = 0.0
    for old, new in zip(expected, found, strict=True):
        for name in filter(new.__contains__, old):
            pairs = [(old[name], new[name])]
            if isinstance(old[name], list):  # A sequence: its length, then each tensor.
                pairs = [(np.array(len(old[name])), np.array(len(new[name])))]
                pairs += zip(old[name], new[name], strict=False)
            for before, after in pairs:
                try:
                    error = require_same_elements(name, np.asarray(before), np.asarray(after))
                except Mismatch as cause:
                    raise mismatch(str(cause), advice) from cause
                worst = max(worst, error)
    return Check("ran", len(expected), worst)


def _larger(
    specs: Sequence[TensorSpec], examples: Shapes, vary_all: bool
) -> list[TensorSpec] | None:
    """Return the specs with a batch of 2 and other free sizes grown, or None if none is free."""
    larger = []
    for spec in specs:
        sizes = list(examples[spec.name])
        for axis, declared in enumerate(spec.shape or ()):
            if isinstance(declared, str) and sizes[axis] == 1:
                sizes[axis] = 2
            elif isinstance(declared, str) and vary_all and sizes[axis] > 3:
                sizes[axis] += sizes[axis] // 2
        larger.append(TensorSpec(spec.name, spec.dtype, tuple(sizes)))
    return larger if any(spec.shape != examples[spec.name] for spec in larger) else None


def _untied(specs: Sequence[TensorSpec], examples: Shapes) -> list[TensorSpec] | None:
    """Give each repeated use of a size's name another size. Return None if no name repeats."""
    uses = Counter[str]()
    untied = []
    for spec in specs:
        sizes = list(examples[spec.name])
        for axis, declared in enumerate(spec.shape or ()):
            if isinstance(declared, str):
                uses[declared] += 1
                sizes[axis] *= uses[declared]
        untied.append(TensorSpec(spec.name, spec.dtype, tuple(sizes)))
    return untied if max(uses.values(), default=0) > 1 else None
