"""The decisions that an app takes from an output, and what it costs when a candidate changes them.

A change costs what the original's choice led by, from 0 for a tie to 1, so near ties cost little.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from sdk.accuracy.class_losses import ClassLosses
from sdk.accuracy.drops import Estimate, mean_drop, share_drop
from sdk.bundle.tensor_file import stacked
from sdk.interface import Array, Tensors

# In a sequence or a mask, a change counts in full once the original led by this much. A line is
# wrong by one letter, and a mask's errors all lie on its edges, where leads are small.
_DECISIVE_LEAD = 0.25
_SHARPNESSES = 2 ** (np.arange(41) / 4)


@dataclass(frozen=True)
class Decision:
    """How to read an output."""

    output: str
    # "highest" or "lowest": that score along `axis` wins. "labels": each value is a yes or a no.
    # "decided": the values are the classes.
    rule: str = "highest"
    # The axis of the classes. None reads (C), (N, C) and (N, C, 1, 1) alike, and one label at each
    # position.
    axis: int | None = None
    # Values from 0 to 1, which have been through their softmax or sigmoid already.
    normalised: bool = False
    # How many axes place a decision: 0 for one in each item, 1 in a sequence, more in a mask.
    positions: int = 0

    @property
    def picks_one(self) -> bool:
        """Whether it is a plain classifier's: one class for each item, by its score."""
        return self.rule in ("highest", "lowest") and not self.positions

    @property
    def measure(self) -> str:
        if self.rule == "labels" or self.positions > 1:
            return "mask_drop" if self.positions else "label_drop"
        return "sequence_drop" if self.positions else "expected_drop"

    def tables(self, answers: Iterable[Tensors]) -> Iterator[Array]:
        """Runs of the answers' items, as (items, positions, classes)."""
        stacks = stacked({self.output: answer[self.output]} for answer in answers)
        return (self._table(stack[self.output]) for stack in stacks if stack[self.output].size)

    def _table(self, values: Array) -> Array:
        is_batched = values.ndim > 2 and self.axis != 0
        items = math.prod(values.shape[:2]) if is_batched else len(values)
        if self.axis is not None:
            values = np.moveaxis(values, self.axis + 1, -1)
            table = values.reshape(items, -1, values.shape[-1])
        elif self.positions or self.rule == "decided":
            table = values.reshape(items, -1, 1)
        else:
            table = values.reshape(items, 1, -1)
        return table if self.rule == "decided" else self._as_scores(table.astype(np.float64))

    def _as_scores(self, table: Array) -> Array:
        if self.rule == "lowest":
            table = 1 - table if self.normalised else -table
        if table.shape[2] == 1 and self.rule != "labels":  # A lone score is class 1 of two.
            table = np.concatenate([1 - table if self.normalised else 0 * table, table], axis=2)
        return np.nan_to_num(table, posinf=1e30, neginf=-1e30)

    def probabilities(self, table: Array) -> Array:
        if self.normalised:
            return table
        if self.rule == "labels":
            return np.asarray(np.tanh(table / 2) / 2 + 0.5)
        shares = np.exp(table - table.max(axis=-1, keepdims=True))
        return np.asarray(shares / shares.sum(axis=-1, keepdims=True))

    def classes_of(self, answers: Iterable[Tensors]) -> Iterator[Array]:
        """For each answer, the classes that it holds."""
        for stack in stacked({self.output: answer[self.output]} for answer in answers):
            values = stack[self.output]
            if not values.size:
                yield from (np.zeros(0) for _ in values)
            elif self.rule == "labels":
                is_on = self.probabilities(self._table(values)) > 0.5
                by_answer = is_on.reshape(len(values), -1, is_on.shape[2])
                yield from (np.flatnonzero(each.any(axis=0)) for each in by_answer)
            else:
                table = self._table(values)
                choices = table if self.rule == "decided" else table.argmax(axis=2)
                yield from map(np.unique, choices.reshape(len(values), -1))


class Changes(NamedTuple):
    drop: Estimate
    by_class: ClassLosses


def compare_decisions(
    decision: Decision, expected: Sequence[Tensors], actual: Sequence[Tensors]
) -> Changes:
    """Measure the cost of the decisions that `actual` changes. The shapes must match."""
    losses, costs, leads = ClassLosses(), [np.zeros(0)], [np.zeros(0)]
    for wanted, got in zip(decision.tables(expected), decision.tables(actual)):
        if decision.rule == "labels":
            ours, theirs, cost = label_costs(decision, wanted, got)
            losses.add_table((ours | theirs).sum(axis=1), cost.sum(axis=1))
            continue
        ours, theirs, lost, cost = choice_costs(decision, wanted, got)
        if decision.rule == "decided":
            leads.append(np.ones(len(ours)))
        elif not decision.positions:
            shares = decision.probabilities(wanted)
            leads.append(np.diff(np.partition(shares[:, 0], -2)[:, -2:])[:, 0])
        costs.append((cost if decision.positions else lost).max(axis=1))
        losses.add_choices(ours, theirs, cost)
    if decision.measure in ("mask_drop", "label_drop"):
        return Changes(share_drop(*losses.by_item(decision.rule != "labels")), losses)
    # Most costs are zero, so a classifier's interval allows for one more change at a usual cost.
    unseen = None if decision.positions else float(np.concatenate(leads).sum())
    each = np.concatenate(costs)
    return Changes(mean_drop(each, unseen and unseen / len(each)), losses)


def choice_costs(decision: Decision, wanted: Array, got: Array) -> tuple[Array, ...]:
    """For two tables: each side's choices, the probability that each change loses, and its cost."""
    if decision.rule == "decided":
        ours, theirs = wanted[..., 0], got[..., 0]
        changed = (ours != theirs).astype(np.float64)
        return ours, theirs, changed, changed
    ours, theirs = wanted.argmax(axis=2), got.argmax(axis=2)
    shares = decision.probabilities(wanted)
    lost = _at(shares, ours) - _at(shares, theirs)
    cost = _weighted(decision, np.maximum(lost, _relative_lead(wanted, ours, theirs)))
    return ours, theirs, lost, cost


def label_costs(decision: Decision, wanted: Array, got: Array) -> tuple[Array, ...]:
    """For two tables: the labels that each side turns on, and the cost of each change."""
    shares = decision.probabilities(wanted)
    ours, theirs = shares > 0.5, decision.probabilities(got) > 0.5
    return ours, theirs, _weighted(decision, np.abs(2 * shares - 1)) * (ours != theirs)


def _at(table: Array, choices: Array) -> Array:
    return np.take_along_axis(table, choices[..., None], axis=2)[..., 0]


def _relative_lead(table: Array, ours: Array, theirs: Array) -> Array:
    """The lead as a share of the item's range. A faint input's winner has flat probabilities."""
    lead = _at(table, ours) - _at(table, theirs)
    if table.shape[1] * table.shape[2] < 3:  # Two scores are their own range.
        return np.zeros_like(lead)
    span = (table.max(axis=(1, 2)) - table.min(axis=(1, 2)))[:, None]
    return np.asarray(lead / np.maximum(span, 1e-30))


def _weighted(decision: Decision, cost: Array) -> Array:
    return np.asarray(np.minimum(cost / _DECISIVE_LEAD if decision.positions else cost, 1))


def smooth_drop(
    decision: Decision,
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    usual: Sequence[Tensors],
) -> Estimate:
    """Estimate a classifier's expected drop from how far its probabilities move.

    A few dozen inputs show too few changed answers to count. For small errors the drop tends to 3/4
    of the probabilities' squared distance. `usual` are the answers to the unchanged inputs.
    """
    ours, theirs, known = (_logits(decision, side) for side in (expected, actual, usual))
    plain = Decision(decision.output)
    if decision.normalised and not np.allclose(np.exp(ours).sum(axis=1), 1, atol=0.05):
        distances = np.square(np.exp(ours) - np.exp(theirs)).max(axis=1) * 2
    else:
        sharpness = _sharpness(plain, ours, known)
        p, q = (plain.probabilities(side * sharpness) for side in (ours, theirs))
        distances = np.square(p - q).sum(axis=1)
    return mean_drop(np.minimum(0.75 * distances, 1))


def _logits(decision: Decision, answers: Sequence[Tensors]) -> Array:
    rows = np.concatenate([table[:, 0] for table in decision.tables(answers)])
    return np.asarray(np.log(np.maximum(rows, 1e-30)) if decision.normalised else rows)


def _sharpness(plain: Decision, logits: Array, usual: Array) -> float:
    """Return the factor on logits that makes a model as confident as it is correct."""
    unchanged = (logits.argmax(1) == usual.argmax(1)).mean() if len(logits) == len(usual) else 1
    right = unchanged * plain.probabilities(usual).max(axis=1).mean()
    sure = (x for x in _SHARPNESSES if plain.probabilities(logits * x).max(axis=1).mean() >= right)
    return float(next(sure, _SHARPNESSES[-1]))
