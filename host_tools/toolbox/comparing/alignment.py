"""Finds one model's inputs and outputs in another's. Runs in the worker.

A tensor is paired with the one of the same name, if there is one. Otherwise, and for the layout,
every pairing that the shapes allow is run, and the answers decide. Position or shape alone never
does.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from host_tools.converters.tflite.layouts import disturbed, fits, moved, moved_back, relative_error
from sdk.bundle.manifest import Binding
from sdk.errors import InferenceError, InputError
from sdk.interface import Array, Tensors, TensorSpec
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import Runner, RunnerConfig

_MAX_PAIRINGS = 720
_PROBES = 3
# Between unrelated models every pairing is wrong, so a less likely one must be clearly better.
_CLEARLY = 0.8


@dataclass(frozen=True)
class Alignment:
    """Each `Binding.name` is the reference's, and each `tensor` the candidate's."""

    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...] = ()

    def feed(self, feeds: Tensors, specs: Sequence[TensorSpec]) -> Tensors:
        """Convert the reference's inputs to what a candidate with those `specs` takes."""
        types = {spec.name: spec.dtype for spec in specs}
        return {
            each.tensor: _cast(moved(feeds[each.name], each.axes), types[each.tensor])
            for each in self.inputs
        }

    def read(self, answers: Tensors, like: Tensors) -> Tensors:
        """Convert the candidate's answers to the names, layout and types of the reference's."""
        return {
            each.name: restored(answers[each.tensor], each, like[each.name])
            for each in self.outputs
            if each.name in like
        }


def align(
    reference: RunnerConfig, candidate: RunnerConfig, samples: Sequence[Tensors]
) -> Alignment:
    """Pair the two models' tensors. An output that the candidate lacks gets no binding."""
    random = np.random.default_rng(0)
    rows = itertools.islice(itertools.cycle(samples[:_PROBES]), _PROBES)
    probes = [{name: disturbed(array, random) for name, array in row.items()} for row in rows]
    with closing(open_runner(reference)) as runner:
        expected = [runner.run(feeds) for feeds in probes]
    choices = [
        _places(name, array, candidate.inputs, probes[0]) for name, array in probes[0].items()
    ]
    best: tuple[float, Alignment] | None = None
    failure: Exception | None = None
    with closing(open_runner(candidate)) as runner:
        for inputs in itertools.islice(_one_to_one(choices), _MAX_PAIRINGS):
            if len(inputs) != len(candidate.inputs):
                break
            try:
                answers = [runner.run(Alignment(inputs).feed(x, candidate.inputs)) for x in probes]
            except (InferenceError, InputError) as cause:
                failure = failure or cause
                continue
            error, outputs = _pair_outputs(expected, answers)
            if best is None or error < _CLEARLY * best[0]:
                best = error, Alignment(inputs, outputs)
    if best is not None:
        return best[1]
    if failure is not None:
        raise InferenceError(f"The second model fails on the first one's inputs. {failure}")
    raise InputError(
        f"The models do not take the same inputs. The first takes {_listed(reference.inputs)}, and "
        f"the second {_listed(candidate.inputs)}. Check both with `edge inspect`, or give --shape."
    )


class AlignedRunner(Runner):
    """Runs the candidate with the reference's names and layout, and the types in `like`."""

    def __init__(
        self, reference: RunnerConfig, candidate: RunnerConfig, alignment: Alignment, like: Tensors
    ) -> None:
        self.inputs, self.outputs = reference.inputs, reference.outputs
        self._specs, self._alignment, self._like = candidate.inputs, alignment, like
        self._runner = open_runner(candidate)

    def run(self, feeds: Tensors) -> Tensors:
        answers = self._runner.run(self._alignment.feed(feeds, self._specs))
        return self._alignment.read(answers, self._like)

    def close(self) -> None:
        self._runner.close()


def _places(name: str, array: Array, specs: Sequence[TensorSpec], taken: Tensors) -> list[Binding]:
    """Return where `array` fits among `specs`, skipping the other names in `taken`."""
    free = [spec for spec in specs if spec.name == name or spec.name not in taken]
    sized = [
        replace(spec, shape=("?",) * array.ndim) if spec.shape is None else spec
        for spec in free
        if _family(spec.dtype) == _family(array.dtype.name)
    ]
    return list(fits(name, array.shape, sized))


def _one_to_one(choices: Sequence[Sequence[Binding]]) -> Iterator[tuple[Binding, ...]]:
    if not all(choices):
        return
    if not choices:
        yield ()
        return
    for first in choices[0]:
        rest = [[each for each in later if each.tensor != first.tensor] for later in choices[1:]]
        yield from ((first, *others) for others in _one_to_one(rest))


def _pair_outputs(
    expected: Sequence[Tensors], answers: Sequence[Tensors]
) -> tuple[float, tuple[Binding, ...]]:
    specs = [TensorSpec(name, array.dtype.name, array.shape) for name, array in answers[0].items()]
    pairings = []
    for name, array in expected[0].items():
        wanted = [sample[name] for sample in expected]
        for binding in _places(name, array, specs, expected[0]):
            found = [restored(x[binding.tensor], binding, array) for x in answers]
            error = relative_error(wanted, found) + 1e-6
            pairings.append((error, binding))
        if name in answers[0]:  # If its shape or type is wrong, the verdict will say so.
            pairings.append((math.inf, Binding(name, name)))
    chosen: dict[str, Binding] = {}
    total, used = 0.0, set()
    pairings.sort(key=lambda pairing: pairing[0] / _CLEARLY if pairing[1].axes else pairing[0])
    for error, binding in pairings:
        if binding.name not in chosen and binding.tensor not in used:
            chosen[binding.name] = binding
            used.add(binding.tensor)
            total += min(error, 1)
    total += len(expected[0]) - len(chosen)
    return total, tuple(chosen[name] for name in expected[0] if name in chosen)


def restored(array: Array, binding: Binding, like: Array) -> Array:
    array = moved_back(array, binding.axes)
    if like.ndim == 0 and array.size == 1:  # TFLite has no scalars.
        array = array.reshape(())
    is_alike = _family(array.dtype.name) == _family(like.dtype.name)
    return _cast(array, like.dtype.name) if is_alike else array


def _cast(array: Array, dtype: str) -> Array:
    return np.asarray(array, dtype if _family(dtype) in ("float", "int") else None, order="C")


def _family(dtype: str) -> str:
    """Group the types that hold the same quantity. A byte may be a pixel or a quantized value."""
    if dtype.startswith("float"):
        return "float"
    return {"int32": "int", "int64": "int", "object": "str"}.get(dtype, dtype)


def _listed(specs: Sequence[TensorSpec]) -> str:
    return "; ".join(map(str, specs))
