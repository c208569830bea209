"""Turns any kind of PyTorch model into a private copy with named tensors in and out."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from host_tools.graph.checking.synthetic import synthetic_inputs
from host_tools.graph.checking.synthetic_shapes import SAMPLE_RATE_NAME
from host_tools.models.pytorch.base import DynamicAxes, SampleReader, Shapes
from host_tools.models.pytorch.calls import (
    Flat,
    ForwardCall,
    example_call,
    named_call,
    on_cpu,
    parameter_names,
)
from host_tools.models.pytorch.cloning import evaluation_copy, program_copy
from host_tools.models.pytorch.held_noise import HeldNoise
from host_tools.models.pytorch.scripts import copy_if_stateful, with_tensors_for, without_state
from sdk.base.input_shapes import ONLY_INPUT, shapes_by_input
from sdk.base.text import suggest
from sdk.errors import InputError
from sdk.interface import Tensors, TensorSpec
from sdk.runtimes.torch.files import (
    Signature,
    dtype_name,
    named_leaves,
    number_arguments,
    reason,
    script_signature,
)

Axes = dict[str, dict[int, str]]


@dataclass(frozen=True)
class Program:
    module: Flat
    example: Tensors
    output_names: tuple[str, ...]
    # The dynamic axes of the inputs, and of any outputs that the caller listed.
    axes: Axes
    notes: tuple[str, ...]
    # For TorchScript: the inputs that it takes as numbers, and those that carry its state.
    numbers: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    # The number arguments that became constants instead of inputs.
    fixed: tuple[TensorSpec, ...] = ()
    draws_noise: bool = False

    def run(self, feeds: Tensors) -> Tensors:
        with self.holding_noise():
            return dict(zip(self.output_names, _run(self.module, feeds).values(), strict=True))

    def holding_noise(self) -> AbstractContextManager[object]:
        return HeldNoise() if self.draws_noise else nullcontext()


def as_tensors(feeds: Tensors) -> tuple[Any, ...]:
    """Copy the feeds into tensors, since a model may write to its inputs."""
    return tuple(torch.tensor(array) for array in feeds.values())


def make_program(
    source: Any,
    example_inputs: object,
    dynamic_axes: DynamicAxes | None,
    shapes: Shapes,
    samples: SampleReader | None = None,
    fix_numbers: bool = False,
) -> Program:
    """Wrap `source` for export.

    A TorchScript module's number arguments stay inputs, unless it has state or `fix_numbers` is
    set.
    """
    model, signature, recorded = _private_copy(source)
    if example_inputs is not None and shapes:
        raise InputError("Example inputs have their own shapes. Give them or shapes, not both.")
    notes: list[str] = []
    numbers: list[TensorSpec] = []
    unknown: list[str] = []
    if example_inputs is not None:
        call = example_call(model, example_inputs, signature)
    elif recorded is not None and not shapes:
        call = recorded
    else:
        known = signature or _eager_signature(model, shapes)
        scalars = number_arguments(model) if isinstance(model, torch.jit.ScriptModule) else set()
        numbers = [spec for spec in known.inputs if spec.name in scalars]
        shapes = shapes_by_input(shapes, [x.name for x in known.inputs if x not in numbers])
        call, unknown = _synthetic_call(model, known, shapes, recorded, numbers, samples)
        notes.append("No example inputs were given, so the export was checked on synthetic ones.")
    stateless = without_state(model, call)
    live = () if stateless or fix_numbers else tuple(spec.name for spec in numbers)
    if live:
        model = with_tensors_for(live, model, list(call.arguments))
        arrays = {spec.name: np.array(call.arguments[spec.name], spec.dtype) for spec in numbers}
        call = on_cpu(ForwardCall(call.arguments | arrays, call.positional))
    elif unknown:
        raise InputError(
            f"Argument {unknown[0]!r} is a number that the export must fix. Give --samples in "
            "which it has one value."
        )
    elif numbers:
        values = ", ".join(f"{spec.name} = {call.arguments[spec.name]}" for spec in numbers)
        notes.append(f"These numbers are fixed, and so no inputs: {values}.")
    elif constants := [x for x in named_leaves(call.arguments) if x not in call.tensors()]:
        notes.append(f"Not tensors, and so fixed at the example's values: {', '.join(constants)}.")
    model, call, state = stateless or (model, call, ())
    if state:
        notes.append(
            f"The model keeps a state, which is now in the inputs {', '.join(state)}. Start with "
            f"zeros, and give each call the last one's {', '.join(f'{x}_out' for x in state)}. "
            "Once it is deployed, `model.stream()` does that."
        )

    module, example = Flat(model, call), _as_arrays(call.tensors(), "Input")
    outputs, draws_noise = _run_example(module, example)
    outputs = outputs[: len(outputs) - len(state)]
    if signature and len(signature.outputs) == len(outputs):
        outputs = [spec.name for spec in signature.outputs]
    names = tuple(f"{name}_out" if name in example else name for name in (*outputs, *state))
    if dynamic_axes is None:
        dynamic_axes = {
            spec.name: _named_axes(spec)
            for spec in (signature.inputs if signature else ())
            if spec.name in example and spec.name not in shapes
        }
    axes, fixed = _check_axes(dynamic_axes, example, names), () if live else tuple(numbers)
    return Program(module, example, names, axes, tuple(notes), live, state, fixed, draws_noise)


def _named_axes(spec: TensorSpec) -> dict[int, str]:
    sizes = enumerate(spec.shape or ())
    return {axis: size for axis, size in sizes if isinstance(size, str) and size != "?"}


def _private_copy(source: Any) -> tuple[Any, Signature | None, ForwardCall | None]:
    """Return a copy of the model, with the signature and example call that it records, if any."""
    if isinstance(source, tuple):
        return source[0], source[1], None
    if isinstance(source, torch.export.ExportedProgram):
        return _from_exported(source)
    return evaluation_copy(source), None, None


def _from_exported(program: Any) -> tuple[Any, Signature, ForwardCall | None]:
    model = program_copy(program)
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    traced = [values.get(name, name) for name in program.graph_signature.user_inputs]
    positional, by_name = pytree.tree_unflatten(traced, program.call_spec.in_spec)
    layout = named_call(model, positional, by_name)
    inputs = tuple(
        TensorSpec(
            name,
            dtype_name(tensor.dtype),
            tuple(size if isinstance(size, int) else str(size) for size in tensor.shape),
        )
        for name, tensor in layout.tensors().items()
    )
    if not program.example_inputs:
        return model, Signature(inputs, (), {}), None
    recorded = on_cpu(named_call(model, *program.example_inputs))
    example_shapes = {name: tuple(tensor.shape) for name, tensor in recorded.tensors().items()}
    return model, Signature(inputs, (), example_shapes), recorded


def _eager_signature(model: Any, shapes: Shapes) -> Signature:
    if isinstance(model, torch.jit.ScriptModule):
        return script_signature(model, "The model")
    if not shapes:
        raise InputError("A module needs example_inputs, such as torch.rand(1, 3, 224, 224).")
    names = parameter_names(model)
    # A shape without a name is that of the first parameter, as a lone example is.
    given = shapes_by_input(shapes, names[:1] if ONLY_INPUT in shapes else names)
    return Signature(tuple(TensorSpec(x, "float32", None) for x in names if x in given), (), {})


def _synthetic_call(
    model: Any,
    signature: Signature,
    shapes: Shapes,
    recorded: ForwardCall | None,
    numbers: Sequence[TensorSpec],
    samples: SampleReader | None,
) -> tuple[ForwardCall, list[str]]:
    """Make synthetic arguments. Also return the `numbers` whose value could not be determined."""
    sizes = signature.example_shapes | {name: tuple(shape) for name, shape in shapes.items()}
    specs = [TensorSpec(x.name, x.dtype, sizes.get(x.name, x.shape)) for x in signature.inputs]
    feeds = synthetic_inputs(specs, 1)[0]
    names = [spec.name for spec in numbers]
    unknown = [name for name in names if not SAMPLE_RATE_NAME.search(name.lower())]
    if names and samples:
        rows = samples(specs)
        feeds |= {name: rows[0][name] for name in names}
        unknown = [name for name in names if any(row[name] != feeds[name] for row in rows)]
    given = {name: feeds[name].item() for name in names}

    def call_with(values: Tensors) -> ForwardCall:
        tensors = dict(zip(values, as_tensors(values), strict=True)) | given
        if recorded is not None:
            return recorded.with_tensors(tensors.values())
        return ForwardCall(
            tensors, len(tensors) if isinstance(model, torch.jit.ScriptModule) else 0
        )

    try:
        _run(
            Flat(copy_if_stateful(model), call_with(feeds)),
            {n: x for n, x in feeds.items() if n not in given},
        )
    except Exception:  # Perhaps the integers index a small table.
        feeds = {name: x.clip(0, 1) if x.dtype.kind == "i" else x for name, x in feeds.items()}
    return call_with(feeds), unknown


def _run(module: Flat, feeds: Tensors) -> Tensors:
    with torch.no_grad():
        return _as_arrays(module.named(as_tensors(feeds)), "Output")


def _run_example(module: Flat, example: Tensors) -> tuple[list[str], bool]:
    """Run the example. Return the outputs' names, and whether the model draws random numbers."""
    if not example:
        raise InputError("The example inputs hold no tensor. Give the tensors that forward takes.")
    try:
        first, second = _run(module, example), _run(module, example)
    except InputError:
        raise
    except Exception as cause:
        given = "; ".join(
            str(TensorSpec(name, x.dtype.name, x.shape)) for name, x in example.items()
        )
        raise InputError(
            f"The model fails on its example ({given}): {reason(cause)}. Give inputs that it takes."
        ) from cause
    if not first:
        raise InputError("The model returns no tensor. Make forward return its results.")
    if (name := _changed(first, second)) is None:
        return list(first), False
    with HeldNoise() as held:
        is_steady = _changed(_run(module, example), _run(module, example)) is None
    if not (held.was_drawn and is_steady):
        raise InputError(
            f"Output {name!r} changes from call to call, so no export can be checked. Pass the "
            "model's state in as inputs, and draw random numbers with torch.rand or torch.randn."
        )
    return list(first), True


def _changed(first: Tensors, second: Tensors) -> str | None:
    for name, values in first.items():
        again = second.get(name, np.empty(0))
        if values.shape != again.shape or not np.allclose(values, again, 1e-4, equal_nan=True):
            return name
    return None


def _as_arrays(tensors: Mapping[str, Any], role: str) -> Tensors:
    arrays = {}
    for name, tensor in tensors.items():
        if not torch.is_tensor(tensor):
            raise InputError(f"{role} {name!r} has type {type(tensor).__name__}. Make it a tensor.")
        if tensor.layout != torch.strided:
            raise InputError(f"{role} {name!r} is {tensor.layout}. Use .to_dense().")
        try:
            arrays[name] = tensor.numpy(force=True).copy()
        except TypeError as cause:
            raise InputError(
                f"{role} {name!r} is {tensor.dtype}, a type that numpy lacks. Use .float()."
            ) from cause
    return arrays


def _check_axes(dynamic_axes: DynamicAxes, example: Tensors, outputs: Sequence[str]) -> Axes:
    known = [*example, *outputs]
    axes: Axes = {}
    sizes: dict[str, int] = {}
    for name, listed in dynamic_axes.items():
        if name not in known:
            raise InputError(f"The model has no tensor {name!r}. {suggest(name, known)}")
        if not isinstance(listed, Mapping | list | tuple):
            raise InputError(f"Give the dynamic axes of {name!r} as {{0: 'batch'}} or as [0].")
        for axis in listed:
            label = listed[axis] if isinstance(listed, Mapping) else f"{name}_{axis}"
            if name in example:
                shape = example[name].shape
                if axis not in range(-len(shape), len(shape)):
                    raise InputError(f"Input {name!r} has no axis {axis!r}: its shape is {shape}.")
                axis %= len(shape)
                if not shape[axis]:
                    raise InputError(
                        f"Input {name!r} is empty along its dynamic axis {axis}, so there are no "
                        "values to check with. Give an example that has some."
                    )
                if sizes.setdefault(label, shape[axis]) != shape[axis]:
                    raise InputError(
                        f"The axes named {label!r} have sizes {sizes[label]} and {shape[axis]} in "
                        "the example. Give them one size, or different names."
                    )
            axes.setdefault(name, {})[axis] = str(label)
    return axes
