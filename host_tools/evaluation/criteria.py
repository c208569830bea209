"""Chooses the accuracy criteria from the options, the labels and the original's answers."""

import contextlib
import importlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from host_tools.evaluation.options import AccuracyOptions, max_drop, stated_layout
from host_tools.samples.loading import Samples
from sdk.accuracy.check import DEFAULT_MAX_DROP, DEFAULT_MIN_SNR, Criteria
from sdk.accuracy.decisions import Decision
from sdk.accuracy.detection.drops import count_confident
from sdk.accuracy.drops import ClassScores, Metric, score_shape
from sdk.accuracy.readings import LARGEST_LOGIT, are_plainly_logits, find_decisions
from sdk.base.text import suggest
from sdk.bundle.tensor_file import stacked
from sdk.errors import InputError
from sdk.interface import Array, Head, Tensors
from sdk.processing.boxes import CONFIDENT
from sdk.processing.layouts.heads import Evidence, stated_head
from sdk.processing.layouts.statement import DETECTORS, Statement, UnknownLayout
from sdk.processing.layouts.survey import NeedsClassNames, find_head

# An output looks like class scores if its top class has at least this mean probability.
_CONFIDENT = 0.5
# With many classes, it is enough that the top probability is this many times an even share.
_TIMES_CHANCE = 20


def choose_criteria(
    options: AccuracyOptions,
    samples: Samples,
    expected: Sequence[Tensors],
    names: Sequence[str],
    picks: Sequence[Decision] = (),
) -> tuple[Criteria, tuple[str, ...]]:
    """Return the criteria, with any labels, and notes on them for the user.

    The original's answers and the options set the limits. Labels and names only add measures.
    """
    task, min_snr = options.get("task"), options.get("min_snr")
    consecutive = any(len(steps) > 1 for steps in samples.sequences)
    limits = Criteria(float(max_drop(options)), min_snr and float(min_snr), consecutive=consecutive)
    widths = _score_widths(expected)
    named = [output for output, width in widths.items() if max(width, 2) == len(names)]
    notes: list[str] = []
    if samples.synthetic:
        return replace(limits, synthetic=True), tuple(notes)
    if (given := options.get("metric")) is not None:
        metric = load_metric(given)
        return replace(limits, metric=metric, labels=samples.labels, channels=False), tuple(notes)
    decisions = find_decisions(expected, picks)
    stated = stated_layout(options)
    if task == "detect":
        head = _detector_head(expected, names, stated)
        notes = [f"boxes are read from {head}"]
        if samples.labels is not None:
            notes.append("the labels are not used: --task detect needs none; --metric can use them")
        return _with_head(replace(limits, decisions=decisions), head), tuple(notes)

    candidates = {output: ClassScores(expected, output) for output in widths}
    labelled, labels = _labelled_output(candidates, named, samples, expected, names, notes)
    criteria = _from_answers(replace(limits, decisions=decisions), candidates, widths, expected)
    may_hold_boxes = not task and (criteria.scores is None or len(expected[0]) > 1)
    if may_hold_boxes and (guessed := _any_head(expected, names, stated)):
        # Boxes can be pixels off at 30 dB, so a likely detector must pass both measures.
        notes.append(f"boxes are read from {guessed}; --task detect would judge by them alone")
        criteria = replace(criteria, min_snr=criteria.min_snr or DEFAULT_MIN_SNR)
        criteria = _with_head(criteria, guessed)
    if task:
        labelled = labelled or criteria.scores or next(iter(widths), None)
        if labelled is None:
            raise InputError(
                "--task classify needs a float output with one row of scores for each sample, and "
                "the model has none. Leave it out, or give --metric."
            )
        criteria = replace(_with_scores(criteria, candidates[labelled]), min_snr=limits.min_snr)
    elif labelled and labelled != criteria.scores:
        criteria = _with_scores(criteria, candidates[labelled])
    if max_drop(options) != DEFAULT_MAX_DROP and not (criteria.head or criteria.decisions):
        raise InputError(
            "--max-drop has no effect, because no output is known to hold class scores or boxes. "
            "Add --task classify, --task detect or --metric, or set --min-snr instead."
        )
    return replace(criteria, labels=labels), tuple(notes)


def _labelled_output(
    candidates: Mapping[str, ClassScores],
    named: Sequence[str],
    samples: Samples,
    expected: Sequence[Tensors],
    names: Sequence[str],
    notes: list[str],
) -> tuple[str | None, list[Array] | None]:
    """Return the output that the labels or class names belong to, and the labels as numbers."""
    possible = [candidates[output] for output in named or candidates]
    if samples.labels is not None and possible:
        scores, labels, accuracy = _best_match(possible, samples.labels, expected, names)
        if beats_chance(accuracy, labels, scores.choices):
            return scores.name, labels
        notes.append(
            f"the labels are not used: the original gets {accuracy:.0%} of them right, which is "
            "no better than chance; check their order and the preprocessing"
        )
    elif samples.labels is not None:
        notes.append("the labels are not used: no output holds class scores; --metric can use them")
    return max(named, key=lambda output: candidates[output].first.mean(), default=None), None


def _from_answers(
    criteria: Criteria,
    candidates: Mapping[str, ClassScores],
    widths: Mapping[str, int],
    expected: Sequence[Tensors],
) -> Criteria:
    """Add each output that looks like class scores. The likeliest one leads the report."""
    confidence = {name: _confidence(scores, widths[name]) for name, scores in candidates.items()}
    min_snr = criteria.min_snr
    for name in sorted(filter(confidence.get, candidates), key=confidence.__getitem__):
        if candidates[name].normalised:
            is_plain = confidence[name] >= min(_CONFIDENT, _TIMES_CHANCE / widths[name])
        else:
            is_plain = are_plainly_logits(Decision(name), expected)
        # Any numbers look confident after a softmax, so doubtful logits must pass both measures.
        if is_plain or confidence[name] >= _CONFIDENT:
            criteria = _with_scores(criteria, candidates[name])
            criteria = replace(criteria, min_snr=min_snr) if is_plain else criteria
    return criteria


def _with_scores(criteria: Criteria, scores: ClassScores) -> Criteria:
    """Add the output's top class as a measure, and apply the full limit on signal to noise."""
    decisions = criteria.decisions
    if not any(each.output == scores.name and each.picks_one for each in decisions):
        decisions += (Decision(scores.name, normalised=scores.normalised),)
    min_snr = criteria.min_snr or DEFAULT_MIN_SNR
    return replace(criteria, scores=scores.name, decisions=decisions, min_snr=min_snr)


def _with_head(criteria: Criteria, head: Head) -> Criteria:
    others = tuple(each for each in criteria.decisions if each.output not in head.outputs)
    return replace(criteria, head=head, decisions=others)


def _any_head(
    expected: Sequence[Tensors], names: Sequence[str], stated: Statement | None
) -> Head | None:
    """Find a detector's head with the class names, or without them if they do not fit."""
    for attempt in (names, ()) if names else ((),):
        with contextlib.suppress(InputError):
            return _detector_head(expected, attempt, stated)
    return None


def _stated_head(
    expected: Sequence[Tensors], names: Sequence[str], stated: Statement | None
) -> Head | None:
    if stated is None or stated.kind not in DETECTORS:
        return None
    # A layout describes the outputs, so it may not fit the tensors before a final selection.
    with contextlib.suppress(UnknownLayout):
        return stated_head(stated, Evidence(expected, names))
    return None


def _detector_head(
    expected: Sequence[Tensors], names: Sequence[str], stated: Statement | None
) -> Head:
    try:
        head = _stated_head(expected, names, stated) or find_head(expected, len(names))
    except UnknownLayout as cause:
        fix = "Give --class-names, or" if isinstance(cause, NeedsClassNames) else "Leave it out, or"
        raise InputError(
            f"--task detect cannot tell how to read this model's boxes: {cause}. "
            f"{fix} state the layout with --layout, or score the boxes yourself with --metric."
        ) from cause
    if not any(count_confident(head, [answer]) for answer in expected):
        raise InputError(
            f"The original finds no box with a score of {CONFIDENT} or more in the {len(expected)} "
            "samples, so there is nothing to compare. Give samples that show its objects, and "
            "check their preprocessing."
        )
    return head


def load_metric(metric: str | Metric) -> Metric:
    """Import "module:function", looking in the working folder too, or "path/file.py:function"."""
    if not isinstance(metric, str):
        return metric
    where, _, name = metric.rpartition(":")
    file = Path(where)
    folder, module = (file.parent, file.stem) if file.suffix == ".py" else (Path(), where)
    entry = str(folder.resolve())
    sys.path.insert(0, entry)
    try:
        importlib.invalidate_caches()
        found = vars(importlib.import_module(module))
    except Exception as cause:
        raise InputError(
            f"Cannot import {where!r} for --metric: {type(cause).__name__}: {cause}. "
            "Run from the folder that holds it, or give the file's path."
        ) from cause
    finally:
        sys.path.remove(entry)
    functions = {key: value for key, value in found.items() if callable(value)}
    if name not in functions:
        raise InputError(f"{where!r} has no function {name!r}. {suggest(name, functions)}")
    function: Metric = functions[name]
    return function


def _score_widths(expected: Sequence[Tensors]) -> dict[str, int]:
    """Return C for each output that could be class scores, such as (N, C) or (N, C, 1, 1)."""
    widths: dict[str, set[int]] = {}
    for stack in stacked(expected):
        for name, values in stack.items():
            shape = values.shape[1:]
            is_flat = sum(size != 1 for size in shape[1:]) <= 1 and values.size > 0
            could = is_flat and values.dtype.kind == "f" and np.isfinite(values).all()
            widths.setdefault(name, set()).add(score_shape(shape)[1] if could else 0)
    return {name: max(seen) for name, seen in widths.items() if len(seen) == 1 and max(seen)}


def _confidence(scores: ClassScores, width: int) -> float:
    """Return the mean top probability, or 0 if the output is unlikely to be class scores."""
    is_distribution = width > 1 and np.allclose(scores.total, 1, atol=0.05)
    return float(scores.first.mean()) if is_distribution and scores.peak < LARGEST_LOGIT else 0.0


def _best_match(
    candidates: Sequence[ClassScores],
    labels: Sequence[Array],
    expected: Sequence[Tensors],
    names: Sequence[str],
) -> tuple[ClassScores, list[Array], float]:
    """Return the output that fits the labels best, their class numbers, and its accuracy."""
    matches, refusals = [], []
    for scores in candidates:
        try:
            classes = [
                class_numbers(label, *score_shape(sample[scores.name].shape), names)
                for label, sample in zip(labels, expected, strict=True)
            ]
        except ValueError as cause:
            refusals.append(f"{cause} for the output {scores.name!r}")
        else:
            accuracy = float((scores.choices == np.concatenate(classes)).mean())
            matches.append((scores, classes, accuracy))
    if not matches:
        raise InputError(
            f"The labels have {refusals[0]}. Give class numbers from 0, class names or one-hot "
            "rows; other labels need --metric."
        )
    return max(matches, key=lambda match: match[2])


def class_numbers(label: Array, rows: int, width: int, names: Sequence[str]) -> Array:
    classes = max(width, 2)
    if label.dtype.kind in "USO":
        texts = label.astype(str).ravel().tolist()
        if unknown := [text for text in texts if text not in names]:
            raise ValueError(f"{unknown[0]!r}, which is not among the class names")
        label = np.array([names.index(text) for text in texts])
    if label.size == rows * classes:
        one_hot = label.reshape(rows, classes)
        if not np.allclose(one_hot.sum(axis=1), 1, atol=0.01):
            raise ValueError("rows that are not one-hot")
        label = one_hot.argmax(axis=1)
    if label.size != rows:
        raise ValueError(f"{label.size} values for each sample, where {rows} is needed")
    numbers = label.ravel()
    if wrong := [n for n in numbers.tolist() if not (0 <= n < classes and n == int(n))]:
        raise ValueError(f"{wrong[0]}, which is not one of the classes 0 to {classes - 1}")
    return numbers.astype(np.int64)


def beats_chance(accuracy: float, labels: Sequence[Array], choices: Array) -> bool:
    """Whether `accuracy` clearly beats what the same answers would score in a random order."""
    truth = np.concatenate(labels)
    chance = sum((truth == c).mean() * (choices == c).mean() for c in np.unique(truth))
    return bool(accuracy >= chance + (1 - chance) / 4)
