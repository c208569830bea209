"""Tries a converted file against the original, at every kind of size that the model leaves free.

ncnn checks no sizes. Where the original refuses one, ncnn may read past a tensor's end and answer
or crash. So the two must agree on what they refuse as well.
"""

from collections.abc import Callable, Collection
from contextlib import closing, suppress

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from host_tools.converters.base import Converted, ConverterInput, NotApplicableError
from host_tools.converters.tflite.layouts import disturbed
from host_tools.graph.analysis.slices import untried_limit
from host_tools.graph.checking.same_answers import OTHER_KERNELS_DB, require_same_answers
from sdk.accuracy.noise import Mismatch
from sdk.base.process import Child
from sdk.errors import ChildError, ConversionError, InferenceError, InputError
from sdk.interface import Tensors, describe_sizes
from sdk.limits import MAX_CHECK_SECONDS
from sdk.runtimes.backends import open_runner
from sdk.runtimes.model_formats import NCNN, ONNX
from sdk.runtimes.ncnn.sizes import Axis, free_sizes
from sdk.runtimes.rows import batched_inputs
from sdk.runtimes.runner import RunnerConfig

Resize = Callable[[int], int]

_ROWS = 3
# A detector halves an image five times, and takes only sizes that keep each half whole.
_LARGER: tuple[Resize, ...] = (lambda size: size + 32, lambda size: size + 1, lambda size: size * 2)
_SMALLER: tuple[Resize, ...] = (lambda size: -(-size // 2), lambda size: 1)


class Trials:
    def __init__(self, source: ConverterInput) -> None:
        self._source = source
        self._original = open_runner(ONNX.runner_config(source.path, 1))
        self._random = np.random.default_rng(0)
        self._batch = [(name, 0) for name in batched_inputs(source.inputs)]
        self._row = _resized(source.examples[0], self._batch, _to(1))
        # Axes that share a name change together.
        self._groups = list(free_sizes(source.inputs).values())
        self._free = [axis for group in self._groups for axis in group]

    def examples_for_pnnx(self) -> list[Tensors]:
        """Return one row, and a second in which every free size differs."""
        if not self._free:
            return [self._row]
        for resize in _LARGER:
            if self._expected(other := _resized(self._row, self._free, resize)) is not None:
                return [self._row, other]
        raise NotApplicableError(f"The model refuses the other sizes that were tried. {self._fix}")

    def require_no_untried_limit(self, model: ir.Model) -> None:
        large = _resized(self.examples_for_pnnx()[-1], self._batch, _to(_ROWS))
        shapes = ({name: feeds[name].shape for name in feeds} for feeds in (self._row, large))
        if limit := untried_limit(model, *shapes):
            raise NotApplicableError(
                f"The model cuts a free size at {limit}, which pnnx would leave out. {self._fix}"
            )

    def require_agreement(self, converted: Converted) -> None:
        config = replace(
            NCNN.runner_config(converted.path, 1),
            inputs=self._source.inputs,
            outputs=self._source.outputs,
            input_bindings=converted.input_bindings,
            output_bindings=converted.output_bindings,
        )
        others = [(group, resize) for group in self._groups for resize in (*_LARGER, *_SMALLER)]
        others = others if len(self._groups) > 1 else []
        others += [(self._free, resize) for resize in (*_LARGER, *_SMALLER) if self._free]
        others += [(group, edge) for group in self._groups for edge in self._lower_edge(group)]
        # The runner refuses unequal sizes of one name, so the original must not need them.
        others += [([axis], _LARGER[0]) for group in self._groups for axis in group[1:]]
        others += [(self._batch, _to(_ROWS))] if self._batch else []
        # ncnn gets a process of its own, as a wrong size can damage its memory.
        with Child() as child:
            advice = "Find the operator at fault by cutting the model with `edge extract`."
            self._try(child, config, self._row, advice)
            for axes, resize in others:
                self._try(child, config, _resized(self._row, axes, resize), self._fix)

    def _lower_edge(self, axes: list[Axis]) -> list[Resize]:
        """Find two small sizes next to each other, of which the original takes only the larger.

        A kernel that overhangs its input by one is where ncnn is likeliest to answer anyway.
        """
        name, axis = axes[0]
        refused, taken = 0, self._row[name].shape[axis]
        while taken - refused > 1:
            middle = (refused + taken) // 2
            if self._expected(_resized(self._row, axes, _to(middle))) is None:
                refused = middle
            else:
                taken = middle
        return [_to(refused), _to(taken)] if refused else []

    def _try(self, child: Child, config: RunnerConfig, plain: Tensors, advice: str) -> None:
        # A blank input, or one whose rows are alike, would hide most faults.
        feeds = {name: disturbed(array, self._random) for name, array in plain.items()}
        expected, sizes = self._expected(feeds), describe_sizes(feeds)
        try:
            found = child.call(_answer, config, feeds, timeout=MAX_CHECK_SECONDS)
            if expected is not None:
                require_same_answers([expected], [found], OTHER_KERNELS_DB)
                return
        except (InferenceError, InputError, ChildError, Mismatch) as cause:
            if expected is not None:
                raise ConversionError(
                    f"For {sizes}, ncnn does not answer as the model does: "
                    f"{str(cause).rstrip('.')}. {advice}"
                ) from cause
            if not isinstance(cause, ChildError):
                return
        raise NotApplicableError(
            f"The model refuses {sizes}, where ncnn would crash or give a wrong answer. {self._fix}"
        )

    def _expected(self, feeds: Tensors) -> Tensors | None:
        with suppress(InferenceError, InputError):
            return self._original.run(feeds)
        return None

    @property
    def _fix(self) -> str:
        names = dict.fromkeys(name for name, _ in (*self._batch, *self._free))
        example = self._source.examples[0]
        flags = (f"--shape {name}={'x'.join(map(str, example[name].shape))}" for name in names)
        return f"Fix the sizes, such as with {' '.join(flags)}"


def _to(size: int) -> Resize:
    return lambda _: size


def _resized(feeds: Tensors, axes: Collection[Axis], resize: Resize) -> Tensors:
    """Crop or repeat the values, so that they stay in the range that the model knows."""
    resized = dict(feeds)
    for name, axis in axes:
        array = resized[name]
        resized[name] = array.take(range(resize(array.shape[axis])), axis, mode="wrap")
    return resized


def _answer(config: RunnerConfig, feeds: Tensors) -> Tensors:
    with closing(open_runner(config)) as runner:
        return runner.run(feeds)
