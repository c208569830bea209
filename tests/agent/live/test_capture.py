import numpy as np
import pytest

from agent.live.capture.capturer import WriteBudget
from agent.live.capture.doubt import doubt
from sdk.bundle.reading import Reading, Rule
from sdk.interface import Head, Table
from sdk.limits import CAPTURE_BYTES_A_DAY, CAPTURES_A_DAY, MIB

CLASSES = Reading("y", Rule.HIGHEST)
LABELS = Reading("y", Rule.LABELS, normalised=True)
BOXES = Reading("y", Rule.BOXES, head=Head(Table("y"), corners=True, classes=0))
MASK = Reading("y", Rule.HIGHEST, axis=1, positions=2, background=0)


def mask(close):
    """Ten of a hundred pixels are an object's, and `close` of those are near ties."""
    leads = np.array([0.1] * close + [9] * (10 - close) + [-9] * 90).reshape(1, 1, 10, 10)
    return np.concatenate([0 * leads, leads], axis=1)


@pytest.mark.parametrize(
    ("reading", "sure", "unsure"),
    [
        (CLASSES, [[5, 1, 0]], [[5, 4.8, 0]]),
        (LABELS, [[0.9, 0.1, 0.2]], [[0.9, 0.45, 0.1]]),
        (BOXES, [[[0, 0, 9, 9, 0.8, 0], [0, 0, 9, 9, 0.05, 1]]], [[[0, 0, 9, 9, 0.2, 0]]]),
        (MASK, mask(1), mask(5)),
    ],
)
def test_an_answer_is_uncertain_when_its_decisions_are_close(reading, sure, unsure):
    assert doubt([reading], {"y": np.float32(sure)}) is None
    assert doubt([reading], {"y": np.float32(unsure)})


@pytest.mark.parametrize("size", [100, 5 * MIB])
def test_a_day_of_hard_inputs_writes_no_more_than_the_allowance(size):
    budget, count = WriteBudget(), 0
    for now in range(0, 24 * 3600, 5):
        if budget.is_left(now):
            budget.spend(size)
            count += 1
    most = min(CAPTURES_A_DAY, CAPTURE_BYTES_A_DAY / size) / 2
    assert 0.9 * most <= count <= 1.1 * most
