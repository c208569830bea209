"""Flattens the nested arguments of a model's `forward` into a sequence of named tensors."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from sdk.runtimes.torch.files import Signature, named_leaves


@dataclasses.dataclass(frozen=True)
class ForwardCall:
    """The arguments of `forward`, each under its name. The first `positional` go by position."""

    arguments: dict[str, Any]
    positional: int

    def tensors(self) -> dict[str, Any]:
        leaves = named_leaves(self.arguments)
        return {name: leaf for name, leaf in leaves.items() if torch.is_tensor(leaf)}

    def with_tensors(self, tensors: Iterable[Any]) -> "ForwardCall":
        """Return the same call with other tensors, given in the order of `tensors()`."""
        remaining = iter(tensors)
        filled = _map_leaves(lambda x: next(remaining) if torch.is_tensor(x) else x, self.arguments)
        return ForwardCall(filled, self.positional)


class Flat(torch.nn.Module):  # type: ignore[misc]
    """A model that takes the tensors of `call` in order, and returns a tensor or a flat tuple."""

    def __init__(self, model: Any, call: ForwardCall) -> None:
        super().__init__()
        self.model, self.call, self.training = model, call, False

    def forward(self, *tensors: Any) -> Any:
        outputs = tuple(self.named(tensors).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def named(self, tensors: Sequence[Any]) -> dict[str, Any]:
        items, count = list(self.call.with_tensors(tensors).arguments.items()), self.call.positional
        return named_leaves(self.model(*(x for _, x in items[:count]), **dict(items[count:])))

    def train(self, mode: bool = True) -> "Flat":
        """Do nothing. Exporters switch modes, which the module of an exported program refuses."""
        return self


def example_call(model: Any, example_inputs: Any, signature: Signature | None) -> ForwardCall:
    """Build the call from `example_inputs`: one argument, a tuple or list, or a dict by name."""
    known = [spec.name for spec in signature.inputs] if signature else []
    if isinstance(example_inputs, Mapping):
        if sorted(example_inputs) != sorted(known):
            return on_cpu(named_call(model, (), example_inputs))
        example_inputs = [example_inputs[name] for name in known]
    values = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    if isinstance(model, torch.jit.ScriptModule) and len(values) == len(known):
        return on_cpu(ForwardCall(dict(zip(known, values, strict=True)), len(values)))
    return on_cpu(named_call(model, values, {}))


def named_call(model: Any, positional: Sequence[Any], by_name: Mapping[str, Any]) -> ForwardCall:
    names = parameter_names(model)
    names += [f"input_{index}" for index in range(len(names), len(positional))]
    order = {name: index for index, name in enumerate(names)}
    keywords = sorted(by_name.items(), key=lambda item: order.get(item[0], len(order)))
    return ForwardCall(dict([*zip(names, positional, strict=False), *keywords]), len(positional))


def parameter_names(model: Any) -> list[str]:
    if isinstance(model, torch.jit.ScriptModule):
        return [argument.name for argument in model.forward.schema.arguments[1:]]
    parameters = inspect.signature(model.forward).parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def on_cpu(call: ForwardCall) -> ForwardCall:
    """Return the call with its arrays as tensors, and its tensors on the CPU."""

    def moved(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return torch.tensor(value.copy())
        return value.detach().cpu() if torch.is_tensor(value) else value

    return ForwardCall(_map_leaves(moved, call.arguments), call.positional)


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the leaves that `named_leaves` finds, which differ from pytree's."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            mapping: Any = type(leaf)
            return mapping(_map_leaves(function, dict(leaf)))
        if not dataclasses.is_dataclass(leaf):
            return function(leaf)
        result = copy.copy(leaf)
        for field in dataclasses.fields(leaf):  # It may be frozen.
            object.__setattr__(result, field.name, _map_leaves(function, getattr(leaf, field.name)))
        return result

    return pytree.tree_map(visit, value, is_leaf=lambda x: not isinstance(x, dict | tuple | list))
