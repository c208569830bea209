"""Turns two versions' answers into the figures of a comparison."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from host_tools.builder.options import BuildOptions
from host_tools.deployment.comparing.answers import Answered
from host_tools.deployment.comparing.verdict import (
    ChangedClass,
    LabelledAccuracy,
    VersionComparison,
)
from host_tools.evaluation.criteria import beats_chance, choose_criteria, class_numbers, load_metric
from host_tools.evaluation.recording import read_outputs, survey_places
from sdk.accuracy.agreement import Agreement
from sdk.accuracy.drops import (
    ClassScores,
    Metric,
    metric_drop,
    paired_drop,
    score_shape,
    stretches_of,
    widened,
)
from sdk.accuracy.versions import VersionPair, renumbering
from sdk.bundle.manifest import Manifest
from sdk.bundle.reading import Reading, Rule
from sdk.errors import EdgeError
from sdk.interface import Array, Tensors

_LISTED_CLASSES = 3


def with_figures(
    comparison: VersionComparison, old: Answered, new: Answered, options: BuildOptions
) -> VersionComparison:
    """Raises `EdgeError` if the versions have nothing that can be compared."""
    pair = VersionPair(_with_readings(old), _with_readings(new))
    agreements = pair.measure(old.answers, new.answers)
    if not agreements:
        raise EdgeError("the outputs of the two versions do not correspond.")
    accuracy, notes = None, comparison.notes
    if new.samples.labels is not None:
        try:
            accuracy = _on_labels(pair, old, new, options)
        except EdgeError as error:
            notes += (f"The labels are not used: {error}",)
    if accuracy and accuracy.measure == "accuracy":
        # The labels vouch for guessed logits, which then need not keep their values.
        decided = {each.output for each in pair.readings if each.rule != Rule.VALUES}
        agreements = [
            x
            for x in agreements
            if x.reading.rule != Rule.VALUES or x.reading.output not in decided
        ]
    if (worst := next((each for each in agreements if each.total.decisions), None)) is None:
        raise EdgeError("neither version finds anything in the samples. Give some that show more.")
    return replace(
        comparison,
        samples=len(new.answers),
        output=worst.reading.output,
        unit=_unit(worst.reading),
        decisions=int(worst.total.decisions),
        changed=int(worst.total.changed),
        change=round(100 * worst.total.change, 2),
        classes=_changed_classes(worst, old.manifest.interface.class_names),
        accuracy=accuracy,
        notes=notes,
    )


def _with_readings(side: Answered) -> Manifest:
    """Read the outputs now, if the version was built without samples or by an earlier release."""
    manifest, interface = side.manifest, side.manifest.interface
    if manifest.readings and not any(each.accuracy.synthetic for each in manifest.variants):
        return manifest
    judged = {spec.name for spec in manifest.golden.judged} - interface.hidden_outputs
    answers = [
        {name: values for name, values in answer.items() if name in judged}
        for answer in side.answers.select(survey_places(side.answers))
    ]
    unlabelled = replace(side.samples, labels=None)
    criteria, _ = choose_criteria({}, unlabelled, answers, interface.class_names)
    results = (each for each in manifest.readings if each.output not in judged)
    readings = (*read_outputs(answers, criteria, interface), *results)
    return msgspec.structs.replace(manifest, readings=readings)


def _unit(reading: Reading) -> str:
    if reading.rule == Rule.BOXES:
        return "boxes"
    if reading.positions:
        return "positions" if reading.positions == 1 else "pixels"
    return "labels" if reading.rule == Rule.LABELS else "answers"


def _changed_classes(agreement: Agreement, names: Sequence[str]) -> tuple[ChangedClass, ...]:
    most = sorted(agreement.by_class.items(), key=lambda item: -item[1].changed)
    return tuple(
        ChangedClass(
            names[number] if 0 <= number < len(names) else f"class {number}",
            int(tally.decisions),
            int(tally.changed),
        )
        for number, tally in most[:_LISTED_CLASSES]
        if tally.changed and len(most) > 1
    )


def _on_labels(
    pair: VersionPair, old: Answered, new: Answered, options: BuildOptions
) -> LabelledAccuracy:
    if (metric := options.get("metric")) is not None:
        if not pair.has_one_form:
            raise EdgeError("the metric would have to read each version's outputs differently.")
        return _by_metric(load_metric(metric), old, new)
    found = []
    for reading in pair.readings:
        is_flat = sum(size > 1 for size in old.answers[0][reading.output].shape[1:]) <= 1
        if is_flat and not (reading.head or reading.positions):
            with contextlib.suppress(ValueError):  # The labels are not this output's.
                found.append(_choices_and_labels(pair, reading.output, old, new))
    if not found:
        raise EdgeError("they are not the classes of any output. --metric can use them.")
    before, after, labels = max(
        found, key=lambda each: max((x == each[2]).mean() for x in each[:2])
    )
    was_right, is_right = before == labels, after == labels
    sides = ((was_right, before), (is_right, after))
    if not any(beats_chance(right.mean(), [labels], choices) for right, choices in sides):
        raise EdgeError("neither version gets more of them right than chance would.")
    running, now = (round(100 * float(right.mean()), 2) for right in (was_right, is_right))
    drop = paired_drop(was_right, is_right)
    if _are_steps(new) and (stretches := stretches_of(len(labels))):
        drop = widened(drop, [paired_drop(was_right[at], is_right[at]) for at in stretches], -100)
    return LabelledAccuracy("accuracy", running, now, _rounded(drop.interval))


def _are_steps(side: Answered) -> bool:
    """Neighbouring steps of a sequence are alike, so they prove less than as many samples."""
    return any(len(steps) > 1 for steps in side.samples.sequences)


def _choices_and_labels(
    pair: VersionPair, output: str, old: Answered, new: Answered
) -> tuple[Array, Array, Array]:
    """Return each version's choices and the labels, all in the new version's class numbers."""
    ours = [{output: answer[output]} for answer in old.answers]
    theirs = [{output: pair.with_old_names(answer)[output]} for answer in new.answers]
    (before, _), (after, width) = _choices(ours, output), _choices(theirs, output)
    names = new.manifest.interface.class_names
    if width and new.samples.guessed_classes not in (0, max(width, 2)):
        raise ValueError("a class has no sub-folder, so the others are misnumbered")
    if moved := renumbering(names, old.manifest.interface.class_names):
        before = np.array([moved[at] if 0 <= at < len(moved) else at for at in before])
    # An ArgMax does not say how many classes there are.
    width = width or len(names) or 2**31
    labels = [
        class_numbers(label, score_shape(answer[output].shape)[0], width, names)
        for label, answer in zip(new.samples.labels or (), theirs, strict=True)
    ]
    if not len(before) == len(after) == sum(map(len, labels)):
        raise ValueError("the versions give different numbers of answers")
    return before, after, np.concatenate(labels)


def _choices(answers: Sequence[Tensors], output: str) -> tuple[Array, int]:
    """Return the best class of each item, and the number of scores if the output has them."""
    first = answers[0][output]
    if first.dtype.kind in "iu" and first.dtype.itemsize >= 4:
        rows = (each[output].reshape(score_shape(each[output].shape)) for each in answers)
        return np.concatenate([row[:, 0] for row in rows]), 0
    with np.errstate(invalid="ignore"):  # A broken version may give NaN.
        return ClassScores(answers, output).choices, score_shape(first.shape)[1]


def _by_metric(metric: Metric, old: Answered, new: Answered) -> LabelledAccuracy:
    judged, labels = [spec.name for spec in new.manifest.golden.judged], new.samples.labels or ()
    before, after = ([{n: x[n] for n in judged} for x in side.answers] for side in (old, new))
    drop = metric_drop(metric, before, after, labels, _are_steps(new))
    running = 100 * float(metric(before, list(labels)))
    now = running - drop.value
    return LabelledAccuracy("metric", round(running, 2), round(now, 2), _rounded(drop.interval))


def _rounded(interval: tuple[float, float] | None) -> tuple[float, float] | None:
    return interval and (round(interval[0], 2), round(interval[1], 2))
