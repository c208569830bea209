"""Records in the interface how `detect` and `classify` read the model's outputs."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from host_tools.evaluation.evaluator import Evaluator
from host_tools.evaluation.options import AccuracyOptions, stated_layout
from host_tools.models.original import Original
from sdk.errors import InputError
from sdk.interface import Interface, Tensors, TensorSpec
from sdk.processing.layouts.finding import with_layout
from sdk.processing.layouts.metadata import own_task

# So many answers show a layout. They are held in memory, and a detector's take megabytes each.
_ANSWERS = 32


def record_layout(
    interface: Interface,
    original: Original,
    evaluator: Evaluator,
    options: AccuracyOptions,
    metadata: Mapping[str, str],
) -> tuple[Interface, tuple[str, ...]]:
    """Return the interface with its layout, and notes on that for the user."""
    statement, samples = stated_layout(options), evaluator.samples
    if interface.preparation is None or interface.state:
        if statement and options.get("task") != "detect":
            raise InputError(
                "--layout is for `detect` and `classify`, which take one frame at a time. Say how "
                "frames are prepared, with --preprocess, or --fit and --scale; or leave it out."
            )
        return interface, ()
    found = with_layout(
        interface,
        metadata,
        _some_answers(evaluator, interface.outputs),
        statement,
        squashed=dict(original.structure.squashed),
        is_real=not samples.synthetic,
    )
    criteria = evaluator.criteria
    if found.head and str(found.head) != str(criteria.head):
        return found, (f"detect reads {found.head}",)
    if (
        found.scores
        and found.scores.activation == "softmax"
        and found.class_names
        and not statement
    ):
        return found, (f"classify reads {found.scores}; for a sigmoid, add --layout multi-label",)
    if found.unknown_layout and (own_task(metadata) or criteria.head or criteria.scores):
        return found, (f"detect and classify cannot read this model: {found.unknown_layout}",)
    return found, ()


def check_layout(
    evaluator: Evaluator, outputs: tuple[TensorSpec, ...], options: AccuracyOptions
) -> None:
    """Refuse a `--layout` that does not fit, for a command that records none."""
    if statement := stated_layout(options):
        interface = Interface((), outputs, evaluator.samples.preparation, evaluator.class_names)
        with_layout(interface, {}, _some_answers(evaluator, outputs), statement)


def _some_answers(evaluator: Evaluator, outputs: tuple[TensorSpec, ...]) -> list[Tensors]:
    count = len(evaluator.samples.feeds)
    chosen = np.linspace(0, count - 1, min(count, _ANSWERS)).astype(int).tolist()
    answers = evaluator.expected.select(chosen)
    if any(spec.name not in answers[0] for spec in outputs):
        # The check judges what goes into a final selection, and an app gets what comes out.
        config = replace(evaluator.reference, outputs=outputs)
        answers = evaluator.answers(config, evaluator.samples.feeds.select(chosen))
    return [{spec.name: answer[spec.name] for spec in outputs} for answer in answers]
