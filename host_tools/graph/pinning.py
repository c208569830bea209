"""Turns inputs into constants for `--set`, and finds the inputs for which that is worth doing."""

import shlex

import numpy as np
import onnx_ir as ir

from host_tools.base.pinned_values import Values, as_array, read_pinned
from host_tools.graph.checking.synthetic_shapes import SAMPLE_RATE, SAMPLE_RATE_NAME
from host_tools.graph.defaults import defaults_of, freeze_defaults
from host_tools.graph.specs import describe
from sdk.errors import InputError
from sdk.interface import PinnedInput


def pin_inputs(model: ir.Model, values: Values) -> tuple[PinnedInput, ...]:
    """Make the named inputs weights. That includes inputs which have a default."""
    if not values:
        return ()
    graph = model.graph
    defaults = [graph.initializers[name] for name in defaults_of(model) if name in values]
    inputs = {value.name: value for value in (*graph.inputs, *defaults)}
    pinned = read_pinned(values, [describe(value) for value in inputs.values()])
    if all(value.name in values for value in graph.inputs):
        raise InputError("--set pins every input, which leaves apps none to give. Leave one out.")
    for each in pinned:
        value, array = inputs[each.name], as_array(each)
        if value in graph.inputs:
            graph.inputs.remove(value)
        value.shape = ir.Shape(each.shape)
        value.const_value = (
            ir.StringTensor(np.char.encode(array.astype(str)), shape=value.shape, name=each.name)
            if each.dtype == "str"
            else ir.tensor(array, name=each.name)
        )
        graph.initializers[each.name] = value
    freeze_defaults(model, [name for name in defaults_of(model) if name not in values])
    return pinned


def steering_notes(model: ir.Model) -> tuple[str, ...]:
    """Suggest `--set` for each input that does nothing but choose the branch of an If."""
    names = (value.name or "" for value in model.graph.inputs if _only_steers(value))
    return tuple(
        f"the input {name!r} only chooses the branch of an If, which keeps the layers inside from "
        f"being converted. If your app always gives the same value, add --set {_example(name)}"
        for name in names
        if len(model.graph.inputs) > 1
    )


def _example(name: str) -> str:
    return shlex.quote(
        f"{name}={SAMPLE_RATE if SAMPLE_RATE_NAME.search(name.lower()) else 'VALUE'}"
    )


def _only_steers(start: ir.Value) -> bool:
    waiting, seen, steers = [start], {start}, False
    while waiting:
        value = waiting.pop()
        if value.is_graph_output():
            return False
        for node in value.consumers():
            steers |= node.op_type == "If"
            found = [] if node.op_type == "If" else [x for x in node.outputs if x not in seen]
            seen.update(found)
            waiting += found
    return steers
