"""Records how the accuracy check read the outputs, for comparisons made after the build."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from host_tools.evaluation.evaluator import Evaluator
from sdk.accuracy.check import Criteria
from sdk.accuracy.decisions import Decision
from sdk.accuracy.drops import score_shape
from sdk.accuracy.quantities import read_values
from sdk.accuracy.readings import are_plainly_logits, find_decisions
from sdk.bundle.reading import Reading, Rule
from sdk.bundle.tensor_file import TensorFile
from sdk.interface import Head, Interface, Tensors
from sdk.processing.layouts.statement import UnknownLayout
from sdk.processing.layouts.survey import find_head

# Enough answers and values to know an output's spread and its background.
_SURVEYED, _SURVEYED_VALUES = 256, 2**23
# Of more scores than this, a classifier's winner stands out plainly.
_FEW_CLASSES = 32
# Where one score wins this often, it is more likely the largest of some quantities.
_ALWAYS = 0.9
# Boxes that stay under this are in shares of the input, not in pixels.
_LARGEST_SHARE = 4.0


def record_readings(
    evaluator: Evaluator, interface: Interface, picks: Sequence[Decision] = ()
) -> tuple[Reading, ...]:
    """Read the judged tensors, and the results of any final selection. State is left out."""
    state = interface.hidden_outputs
    chosen = survey_places(evaluator.expected)
    answers = [
        {name: values for name, values in answer.items() if name not in state}
        for answer in evaluator.expected.select(chosen)
    ]
    readings = read_outputs(answers, evaluator.criteria, interface, picks)
    judged = {each.name for each in evaluator.reference.outputs}
    results = tuple(each for each in interface.outputs if each.name not in judged | state)
    if not results:
        return readings
    feeds = evaluator.samples.feeds.select(chosen)
    selected = evaluator.answers(replace(evaluator.reference, outputs=results), feeds)
    return (*readings, *_read_results(selected, interface, picks, evaluator.criteria.synthetic))


def read_outputs(
    answers: Sequence[Tensors],
    criteria: Criteria,
    interface: Interface,
    picks: Sequence[Decision] = (),
) -> tuple[Reading, ...]:
    """Give each output one reading. Beside a detector's boxes, only decisions count."""
    head, decisions, names = criteria.head, criteria.decisions, interface.class_names
    was_read = not (criteria.synthetic or criteria.metric)
    if not was_read:
        head, decisions = _any_head(answers, interface), find_decisions(answers, picks)
    limit = criteria.max_drop if was_read else None
    box_limit, head = limit if head else None, _recorded_head(answers, interface) or head
    readings = [replace(_boxes(head, answers), limit=box_limit)] if head else []
    known = {pick.output for pick in picks}
    if criteria.scores and (criteria.labels is not None or criteria.min_snr is None):
        known.add(criteria.scores)
    for name, values in answers[0].items():
        if head and name in head.outputs:
            continue
        own = [each for each in decisions if each.output == name]
        decision = next((each for each in own if each.picks_one), own[0] if own else None)
        is_named = values.dtype.kind == "f" and score_shape(values.shape)[1] == len(names) > 1
        if is_named and decision is None and values.squeeze().ndim <= 2:
            decision = Decision(name)
        if decision and (name in known or is_named or _is_plain(decision, answers)):
            reading = replace(_decided(decision, answers, criteria.synthetic), limit=limit)
            is_guess = decision.picks_one and not (decision.normalised or name in known or is_named)
            if is_guess and not criteria.synthetic:
                varies = read_values(name, [answer[name] for answer in answers])
                reading = replace(reading, spread=varies.spread, typical=varies.typical)
            readings.append(reading)
        elif criteria.synthetic and not head:
            # Noise hardly drives a network, so its answers say nothing of their real spread.
            readings.append(Reading(name, Rule.VALUES))
        elif not head:
            reading = read_values(name, [answer[name] for answer in answers])
            readings.append(replace(reading, limit=100 / 10 ** (criteria.snr_limit(name) / 10)))
    return tuple(readings)


def _read_results(
    answers: Sequence[Tensors], interface: Interface, picks: Collection[Decision], synthetic: bool
) -> Iterator[Reading]:
    """Read what can be compared after a selection, whose rows one near tie may reorder."""
    if head := _any_head(answers, interface):
        yield _boxes(head, answers)
    elif picks:
        for decision in find_decisions(answers):
            if decision.rule == Rule.DECIDED and _are_rankings(decision, answers):
                yield Reading(decision.output, Rule.RANKED)
            elif decision.rule == Rule.DECIDED:
                yield _decided(decision, answers, synthetic)


def _are_rankings(decision: Decision, answers: Sequence[Tensors]) -> bool:
    """Whether no row holds a class twice, as in a TopK's and unlike a sequence's."""
    tables = [answer[decision.output] for answer in answers]
    if decision.positions != 1 or tables[0].ndim != 2:
        return False
    return all(len(np.unique(row)) == len(row) for table in tables for row in table)


def _is_plain(decision: Decision, answers: Sequence[Tensors]) -> bool:
    """Whether to read decisions. The check may take quantities for logits, as one more measure."""
    if decision.normalised or not decision.picks_one:
        return True
    rows = np.concatenate([table[:, 0] for table in decision.tables(answers)])
    if np.allclose(np.exp(np.minimum(rows, 9)).sum(axis=1), 1, atol=0.05):
        return True
    if rows.shape[1] >= _FEW_CLASSES:
        return are_plainly_logits(decision, answers)
    is_lone = score_shape(answers[0][decision.output].shape)[1] == 1
    return not is_lone and np.bincount(rows.argmax(axis=1)).max() < _ALWAYS * len(rows)


def _decided(decision: Decision, answers: Sequence[Tensors], synthetic: bool) -> Reading:
    counts: Counter[int] = Counter()
    if decision.positions and decision.rule != Rule.LABELS and not synthetic:
        for table in decision.tables(answers):
            choices = table if decision.rule == Rule.DECIDED else table.argmax(axis=2)
            counts.update(dict(zip(*np.unique(choices, return_counts=True), strict=True)))
    background = int(counts.most_common(1)[0][0]) if counts else None
    return Reading(**vars(decision), background=background)


def _boxes(head: Head, answers: Sequence[Tensors]) -> Reading:
    largest = max(head.boxes.read(answer)[..., :4].max(initial=0) for answer in answers)
    head = replace(head, normalised=head.normalised or bool(0 < largest < _LARGEST_SHARE))
    return Reading(head.boxes.output, Rule.BOXES, head=head)


def _recorded_head(answers: Sequence[Tensors], interface: Interface) -> Head | None:
    """The layout that `detect` uses, if it is of these tensors."""
    head = interface.head
    return head if head and all(name in answers[0] for name in head.outputs) else None


def _any_head(answers: Sequence[Tensors], interface: Interface) -> Head | None:
    if head := _recorded_head(answers, interface):
        return head
    for count in dict.fromkeys((len(interface.class_names), 0)):
        with contextlib.suppress(UnknownLayout):
            return find_head(answers, count)
    return None


def survey_places(answers: TensorFile) -> list[int]:
    """Return the places of enough answers, spread evenly, to tell how to read them."""
    size = sum(values.size for values in answers[0].values())
    count = min(len(answers), _SURVEYED, max(8, _SURVEYED_VALUES // max(size, 1)))
    return [index * len(answers) // count for index in range(count)]
