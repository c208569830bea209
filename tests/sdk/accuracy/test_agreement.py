"""The agreement of two sets of answers, for each kind of output."""

import numpy as np
import pytest

from sdk.accuracy.agreement import Tally, measure_agreement
from sdk.accuracy.decisions import Decision, compare_decisions
from sdk.accuracy.detection.drops import compare_detections
from sdk.accuracy.quantities import read_values
from sdk.accuracy.versions import renumbering
from sdk.bundle.reading import Reading
from sdk.interface import Head, Table

CLASSES = Reading("y", "highest")
HEAD = Head(Table("y", False), corners=True, classes=0)
BOXES = Reading("y", "boxes", head=HEAD)


def calls(rows):
    return [{"y": np.asarray(row)[None]} for row in rows]


def agree(reading, expected, actual, **keywords):
    (found,) = measure_agreement([reading], calls(expected), calls(actual), **keywords)
    return found


def normal(*shape, seed=0):
    return np.random.RandomState(seed).normal(size=shape)


def test_a_near_tie_is_a_change_and_hardly_a_loss():
    found = agree(CLASSES, [[5, 4.99, 0], [0, 0, 9.0]], [[4.99, 5, 0], [0, 0, 9.0]])
    assert [each.changed for each in found.calls] == [1, 0]
    assert {name: each.change for name, each in found.by_class.items()} == {0: 1, 2: 0}
    assert 0 < found.total.loss < 0.005


def test_the_loss_is_the_checks_own_and_calls_add_up():
    ours = 3 * normal(200, 10)
    theirs = ours + normal(200, 10, seed=1)
    total = agree(CLASSES, ours, theirs).total
    drop = compare_decisions(Decision("y"), calls(ours), calls(theirs)).drop
    assert 100 * total.loss == pytest.approx(drop.value)
    assert sum((agree(CLASSES, [a], [b]).total for a, b in zip(ours, theirs)), Tally()) == total


def test_classes_are_matched_by_name():
    ours = normal(50, 3)
    theirs = np.hstack([np.full((50, 1), -9), ours[:, [2, 0, 1]]])
    classes = renumbering("abc", "xcab")
    assert classes == (3, 2, 0, 1)
    assert agree(CLASSES, ours, theirs, classes=classes).total.change == 0
    assert agree(CLASSES, ours, theirs).total.change > 0.5
    assert renumbering("abc", "aBcd") == ()


def test_the_background_of_a_mask_is_no_agreement():
    ours = np.zeros((4, 2, 20, 20))
    ours[:, 0], ours[:, 1, :2, :2] = 1, 5
    blind = ours * np.array([1, 0])[:, None, None]
    for background in (0, None):
        mask = Reading("y", "highest", axis=1, positions=2, background=background)
        assert agree(mask, ours, blind).by_class[1] == Tally(16, 16, 16, 16)
        assert agree(mask, ours, blind).total.change == 1


def test_labels_that_are_off_on_both_sides_do_not_count():
    labels = Reading("y", "labels", axis=1, normalised=True)
    total = agree(labels, [[0.9, 0.9, 0, 0, 0]], [[0.9, 0.1, 0, 0, 0]]).total
    assert (total.decisions, total.changed) == (2, 1)


def frames(score, kind=1):
    rows = np.zeros((50, 3, 6))
    rows[::10, 0] = [10, 10, 50, 50, score, kind]
    return rows


@pytest.mark.parametrize(
    ("ours", "theirs", "change"),
    [
        (frames(0.9), frames(0), 1),
        (frames(0.9), frames(0.1), 1),
        (frames(0), frames(0.9), 1),
        (frames(0.9), frames(0.9, kind=2), 1),
        (frames(0.9), frames(0.6), 0),
        (frames(0.27), frames(0.23), 0),
    ],
)
def test_a_detector_is_judged_by_its_boxes_and_not_by_empty_frames(ours, theirs, change):
    found = agree(BOXES, ours, theirs)
    assert found.total.change == change
    assert sum(each.decisions > 0 for each in found.calls) == 5
    drop = compare_detections(HEAD, calls(ours), calls(theirs)).drop
    assert 100 * found.total.loss == pytest.approx(drop.value)


@pytest.mark.parametrize("width", [1, 4, 128])
@pytest.mark.parametrize("shape", [np.positive, lambda x: np.maximum(x, 0), np.exp])
def test_values_change_for_another_model_and_not_for_a_fine_tune(width, shape):
    units = 10.0 ** (np.arange(width) % 3) if width < 16 else 1
    hidden, other = normal(300, width), normal(300, width, seed=1)
    ours = 100 + units * shape(hidden)
    reading = read_values("y", list(ours[:, None]))
    assert agree(reading, ours, 100 + units * shape(hidden + 0.2 * other)).total.change < 0.2
    wrong = [100 + units * shape(other), 0 * ours + ours.mean(axis=0)]
    for theirs in wrong + [np.roll(ours, 1, axis=1)] * (width > 1):
        assert agree(reading, ours, theirs).total.change > 0.5


def test_without_samples_an_answer_is_its_own_yardstick():
    ours, unknown = normal(50, 10), Reading("y", "values")
    assert agree(unknown, ours, ours + 0.2 * normal(50, 10, seed=1)).total.change == 0
    assert agree(unknown, ours, np.roll(ours, 1, axis=1)).total.change > 0.9


@pytest.mark.parametrize("got", [{}, {"y": np.full((1, 3), np.nan)}, {"y": np.ones((2, 3))}])
@pytest.mark.parametrize("rule", ["highest", "labels", "values"])
def test_a_broken_answer_has_changed_entirely(rule, got):
    (found,) = measure_agreement([Reading("y", rule)], calls([[3.0, -1, -1]]), [got])
    assert (found.total.change, found.total.loss) == (1, 1)


def test_only_known_rules_of_outputs_that_are_there_are_measured():
    readings = [Reading("y", "from a later release"), Reading("inner", "highest"), CLASSES]
    found = measure_agreement(readings, calls([[1.0, 0]]), calls([[1.0, 0]]))
    assert [each.reading for each in found] == [CLASSES]
