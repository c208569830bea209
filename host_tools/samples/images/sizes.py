"""Chooses the size of an image where the model leaves it free, by trying the model."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from host_tools.base.options import flag
from host_tools.base.worker import BuildWorker
from host_tools.graph.checking.synthetic import synthetic_inputs
from host_tools.graph.checking.synthetic_shapes import stated_size
from host_tools.samples.options import SampleOptions
from sdk.errors import InferenceError, InputError
from sdk.interface import FreeSides, Preparation, Tensors, TensorSpec
from sdk.runtimes.runner import RunnerConfig

# PaddleOCR's bounds on a page's longer side, and on the width of a line of text.
_PAGE_SIDE, _LINE_WIDTH = 960, 3200
# Networks halve a picture several times, or cut it into patches of 14.
_MULTIPLES = (1, 2, 4, 8, 14, 16, 32, 64, 128)
# Nearly every network takes this multiple. It serves commands that record no preprocessing.
_USUAL_MULTIPLE = 32
# The heights of a line of text at which recognisers are trained.
_LINE_HEIGHTS = (16, 32, 48, 64)
# A side this long is above the minimum of any usual network, and still quick to run.
_TRIED_SIDE = 160

_Sides = tuple[int | None, int | None]


class Trial(NamedTuple):
    """The model on which sizes are tried."""

    worker: BuildWorker
    model: RunnerConfig


def chosen_sides(
    spec: TensorSpec, own: _Sides, options: SampleOptions, metadata: Mapping[str, str]
) -> _Sides:
    """Return the height and width of every image, with None for a side that follows the frame."""
    given = options.get("image_height"), options.get("image_width")
    for name, fixed, wanted in zip(("image_height", "image_width"), own, given, strict=True):
        if fixed and wanted and fixed != wanted:
            raise InputError(f"{flag(name)} is {wanted}, and the input is {spec}. Leave it out.")
    height, width = own[0] or given[0], own[1] or given[1]
    if options.get("max_side") is None:
        return (height, width) if height or width else stated_size(metadata) or (None, None)
    if height and width:
        raise InputError(
            f"--max-side has no effect, since every image becomes {width}x{height}. Leave it out."
        )
    return height, width


def with_free_sides(
    preparation: Preparation,
    sides: _Sides,
    max_side: int | None,
    inputs: Sequence[TensorSpec],
    trial: Trial | None,
) -> Preparation:
    """Give `preparation` its bounds, and the multiple that the model needs."""
    if preparation.fit == "crop" and sides == (None, None):
        raise InputError(
            f"Input {preparation.input!r} has a free height and width, so there is no size to crop "
            "to. Give the size that it was trained at, as in --image-height 224 --image-width 224"
        )
    if trial is None:
        return _bounded(preparation, sides, max_side, _USUAL_MULTIPLE, _USUAL_MULTIPLE)
    trial.worker.progress("Trying which image sizes the model takes")
    found: Preparation = trial.worker.run_with(
        _search,
        [trial.model],
        preparation=preparation,
        sides=sides,
        max_side=max_side,
        inputs=inputs,
    )
    return found


def sized_inputs(
    inputs: Sequence[TensorSpec], preparation: Preparation, height: int, width: int
) -> tuple[TensorSpec, ...]:
    """Return the inputs, with the image's free sides at this size."""

    def sized(spec: TensorSpec) -> TensorSpec:
        shape = list(spec.shape or ())
        for axis, size in enumerate((height, width), preparation.height_axis):
            shape[axis] = size if isinstance(shape[axis], str) else shape[axis]
        return replace(spec, shape=tuple(shape))

    return tuple(
        sized(spec) if spec.name == preparation.input and spec.shape else spec for spec in inputs
    )


def _bounded(
    preparation: Preparation, sides: _Sides, max_side: int | None, multiple: int, least: int
) -> Preparation:
    height, width = sides
    fixed = height or width or _PAGE_SIDE
    most = (max_side or max(fixed, min(_LINE_WIDTH, _PAGE_SIDE**2 // fixed))) // multiple * multiple
    if most < least:
        raise InputError(
            f"--max-side is {max_side}, and the model needs {least} or more. Raise it."
        )
    free = FreeSides(height is None, width is None, multiple, least)
    return replace(preparation, height=height or most, width=width or most, free=free)


def _search(
    run: Callable[[Tensors], Tensors],
    *,
    preparation: Preparation,
    sides: _Sides,
    max_side: int | None,
    inputs: Sequence[TensorSpec],
) -> Preparation:
    """Runs in the worker."""
    failures: list[str] = []

    @cache
    def runs_at(height: int, width: int) -> bool:
        try:
            run(*synthetic_inputs(sized_inputs(inputs, preparation, height, width), 1))
        except (InferenceError, InputError) as cause:
            failures.append(f"At {width}x{height}: {str(cause).rstrip('.')}")
            return False
        return True

    def runs(fixed: _Sides, down: int, across: int) -> bool:
        return runs_at(fixed[0] or down, fixed[1] or across)

    def multiple_for(fixed: _Sides) -> int | None:
        for multiple in _MULTIPLES:
            # Five counts in a row, on each side, include some that any larger multiple refuses.
            first = math.ceil(_TRIED_SIDE / multiple)
            counts = [(first + step, first + (step + 1) % 5) for step in range(5)]
            if all(runs(fixed, down * multiple, across * multiple) for down, across in counts):
                return multiple
        return None

    multiple = multiple_for(sides)
    if multiple is None and sides == (None, None):
        # A recogniser's file may leave open a height that is not free at all.
        heights = [height for height in _LINE_HEIGHTS if multiple_for((height, None))]
        if len(heights) > 1:
            raise InputError(
                f"Input {preparation.input!r} does not take every height, though its file says "
                f"so. It takes {', '.join(map(str, heights))}. Give the height that it was trained "
                "at, such as --image-height 48 for PP-OCR."
            )
        if heights:
            sides = (heights[0], None)
            multiple = multiple_for(sides)
    if multiple is None:
        raise InputError(
            f"Input {preparation.input!r} has a free size, but the model fails on the sizes that "
            f"were tried. {failures[-1]}. Give its size with --image-height and --image-width."
        )
    shortest = (multiple << power for power in range(_TRIED_SIDE.bit_length() + 1))
    tried = math.ceil(_TRIED_SIDE / multiple) * multiple
    least = next(
        (side for side in shortest if side < tried and runs(sides, side, side)),
        tried,
    )
    found = _bounded(preparation, sides, max_side, multiple, least)
    if not runs_at(found.height, found.width):
        raise InputError(f"The model fails on large images. {failures[-1]}. Lower --max-side.")
    return found
