"""Turns a TorchScript module's number arguments and internal state into tensor inputs."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from host_tools.models.pytorch.calls import Flat, ForwardCall
from sdk.runtimes.torch.files import named_leaves
from sdk.runtimes.torch.state import changes_itself

_STEPS_COMPARED = 3


class Stateless(NamedTuple):
    """A model that takes its state as its last inputs, and returns it as its last outputs."""

    model: Any
    call: ForwardCall
    state: tuple[str, ...]


class _Holder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner


def with_tensors_for(numbers: Collection[str], model: Any, arguments: Sequence[str]) -> Any:
    """Wrap the model so that it takes the arguments named in `numbers` as scalar tensors."""
    kinds = {each.name: str(each.type) for each in model.forward.schema.arguments}
    taken = [f"argument_{index}" for index in range(len(arguments))]
    given = (
        f"{kinds[name]}({own})" if name in numbers else own
        for name, own in zip(arguments, taken, strict=True)
    )
    holder = torch.jit.script(_Holder(model).eval())
    holder.define(
        f"def forward(self, {', '.join(taken)}):\n  return self.inner({', '.join(given)})\n"
    )
    return holder


def copy_if_stateful(model: Any) -> Any:
    """Return a copy of a stateful model, or else the model, so that running it changes nothing."""
    is_stateful = isinstance(model, torch.jit.ScriptModule) and changes_itself(model)
    return copy.deepcopy(model) if is_stateful else model


def without_state(model: Any, call: ForwardCall) -> Stateless | None:
    """Make the model's state into inputs and outputs.

    Return None unless its answers depend on a state of fixed size that starts as zeros.
    """
    if (scratch_model := copy_if_stateful(model)) is model:
        return None
    tensors = list(call.tensors().values())
    with torch.no_grad():
        start = _attributes(scratch_model)
        (first, early), (second, late) = (
            (_answers(Flat(scratch_model, call), tensors), _attributes(scratch_model))
            for _ in range(2)
        )
        changed = [
            path for path, value in late.items() if not _same(value, start[path], early[path])
        ]
        paths = [path for path in changed if _is_tensors(late[path])]
        if _same(first, second) or not paths or _numbers(early) != _numbers(late):
            return None
        state = {_name_for(path, call, paths): late[path] for path in paths}
        whole = ForwardCall(call.arguments | state, len(call.arguments) + len(state))
        example = whole.tensors()
        try:
            # The trace goes through the interpreter, and raises where that branches on a value.
            with torch.jit.optimized_execution(False):
                graph = make_fx(Flat(_Explicit(scratch_model, call, paths), whole))(
                    *example.values()
                )
            if not _follows(
                graph, Flat(copy_if_stateful(model), call), list(example.values()), len(tensors)
            ):
                return None
        except RuntimeError:
            return None
    return Stateless(graph, ForwardCall(example, len(example)), tuple(example)[len(tensors) :])


class _Explicit:
    """Calls a model with explicit state. As a module, its state would be traced as weights."""

    def __init__(self, model: Any, call: ForwardCall, paths: Sequence[str]) -> None:
        self._model, self._call = model, call
        self._places = [
            (_part(model, path.rpartition(".")[0]), path.rpartition(".")[2]) for path in paths
        ]

    def __call__(self, *values: Any) -> Any:
        count = len(self._call.arguments)
        for (part, name), value in zip(self._places, values[count:], strict=True):
            setattr(part, name, pytree.tree_map(torch.clone, value))
        call = ForwardCall(
            dict(zip(self._call.arguments, values, strict=False)), self._call.positional
        )
        outputs = Flat(self._model, call).named(list(call.tensors().values()))
        return (*outputs.values(), *(getattr(part, name) for part, name in self._places))


def _follows(graph: Any, original: Flat, example: Sequence[Any], inputs: int) -> bool:
    """Whether a few steps from a state of zeros give what the original's first calls do."""
    state = [torch.zeros_like(each) for each in example[inputs:]]
    for _ in range(_STEPS_COMPARED):
        found = graph(*(each.clone() for each in example[:inputs]), *state)
        outputs, state = found[: -len(state)], found[-len(state) :]
        for ours, theirs in zip(outputs, _answers(original, example[:inputs]), strict=True):
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 1e-4, 1e-6):
                return False
    return all(new.shape == old.shape for new, old in zip(state, example[inputs:], strict=True))


def _answers(module: Flat, tensors: Sequence[Any]) -> list[Any]:
    outputs = module.named([each.clone() for each in tensors])
    return [torch.as_tensor(each).clone() for each in outputs.values()]


def _attributes(model: Any) -> dict[str, Any]:
    """Copy every attribute that is not a weight, by its dotted path."""
    return {
        f"{path}.{name}".lstrip("."): pytree.tree_map_only(
            torch.Tensor, torch.clone, getattr(part, name)
        )
        for path, part in model.named_modules()
        for name, (_, is_weight) in part._concrete_type.get_attributes().items()
        if not is_weight
    }


def _part(model: Any, path: str) -> Any:
    return dict(model.named_modules())[path]


def _name_for(path: str, call: ForwardCall, paths: Sequence[str]) -> str:
    def plain(each: str) -> str:
        return each.rpartition(".")[2].strip("_")

    is_taken = plain(path) in call.arguments or list(map(plain, paths)).count(plain(path)) > 1
    return f"state_{path.replace('.', '_')}" if is_taken else plain(path)


def _is_tensors(value: Any) -> bool:
    leaves = named_leaves(value).values()
    return bool(leaves) and all(map(torch.is_tensor, leaves))


def _numbers(attributes: dict[str, Any]) -> list[Any]:
    """Return the plain numbers among the attributes. A trace would freeze one that counts calls."""
    return [leaf for leaf in named_leaves(attributes).values() if isinstance(leaf, int | float)]


def _same(value: Any, *others: Any) -> bool:
    """Whether all the arguments hold equal tensors."""
    first, *rest = (
        [leaf for leaf in named_leaves(each).values() if torch.is_tensor(leaf)]
        for each in (value, *others)
    )
    return all(len(each) == len(first) and all(map(torch.equal, each, first)) for each in rest)
