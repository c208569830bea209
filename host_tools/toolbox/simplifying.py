"""`simplify`, taking samples in any of the formats that a build takes."""

import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Unpack

import numpy as np
from msgspec.structs import replace

from host_tools.base.options import refuse_unknown
from host_tools.base.outputs import refuse_if_input
from host_tools.base.paths import PathLike
from host_tools.graph.analysis.recurrent import recurrence_of
from host_tools.graph.checking.equivalence import checkable_inputs
from host_tools.graph.files.loading import ModelSource, load_model, source_path
from host_tools.graph.pinning import pin_inputs
from host_tools.graph.shapes import fix_input_shapes
from host_tools.graph.simplify import simplification
from host_tools.graph.specs import describe_ends
from host_tools.models.state import find_state
from host_tools.samples.loading import load_samples
from host_tools.samples.options import (
    SampleOptions,
    check_sample_options,
    has_samples,
    prepares_images,
    require_samples,
)
from host_tools.samples.sequences import with_any_state
from sdk.base.progress import Progress, ignore_progress
from sdk.errors import InputError
from sdk.interface import Interface, Tensors
from sdk.limits import MAX_SIMPLIFY_SAMPLES


def simplify(
    model: ModelSource,
    output: PathLike,
    *,
    skip: Collection[str] = (),
    check: bool = True,
    progress: Progress = ignore_progress,
    **options: Unpack[SampleOptions],
) -> simplification.Simplified:
    """Write a simplified copy of an ONNX model to `output`.

    `shapes` fixes the sizes of inputs, `set` pins their values, and `skip` names passes to leave
    out. The copy is compared with the original on `samples`, or else on synthetic inputs. If their
    answers differ, nothing is written and `ConversionError` is raised.
    """
    refuse_unknown(options, SampleOptions)
    check_sample_options(options)
    refuse_if_input(Path(output), [options.get("samples")])
    feeds: list[Tensors] = []
    if has_samples(options):
        if not check:
            raise InputError("--samples has no effect with --no-check. Leave one of them out.")
        model = source_path(model) or load_model(model)  # A stream can be read only once.
        feeds = _feeds(model, options)
    elif prepares_images(options):
        raise InputError("There are no images to prepare. Add --samples, or leave that out.")
    elif options.get("state"):
        require_samples(options, "--state")
    shapes, values = options.get("shapes", {}), options.get("set")
    return simplification.simplify(
        model,
        output,
        shapes=shapes,
        values=values,
        skip=skip,
        samples=feeds,
        check=check,
        progress=progress,
    )


def _feeds(model: ModelSource, options: SampleOptions) -> list[Tensors]:
    sized = load_model(model)
    fix_input_shapes(sized, options.get("shapes", {}))
    pinned = pin_inputs(sized, options.get("set", {}))
    interface = Interface(checkable_inputs(sized), describe_ends(sized)[1], pinned=pinned)
    state, _ = find_state(interface, options.get("state"), lambda: recurrence_of(sized))
    interface = replace(interface, state=state)
    with tempfile.TemporaryDirectory(prefix="edgeship-") as folder:
        feeds = load_samples(options, interface, Path(folder)).feeds
        spread = np.linspace(0, len(feeds) - 1, min(len(feeds), MAX_SIMPLIFY_SAMPLES))
        return with_any_state(feeds.select(spread.round().astype(int).tolist()), interface)
