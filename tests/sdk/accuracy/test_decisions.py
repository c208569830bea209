"""The check on what an app decides: classes, labels, sequences, masks and quantities."""

import numpy as np
import pytest

from sdk.accuracy.check import Criteria, judge
from sdk.accuracy.decisions import Decision
from sdk.accuracy.readings import are_plainly_logits, find_decisions


def rows(array):
    array = np.asarray(array)
    return [{"y": row[None].astype("f") if row.dtype.kind == "f" else row[None]} for row in array]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def softmax(logits, axis=-1):
    return np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def clear_logits(classes, count, lead=8):
    return lead * np.eye(count)[classes] + 0.1 * normal(*np.shape(classes), count)


def judged(right, other, **criteria):
    expected = rows(right)
    return judge(expected, rows(other), Criteria(decisions=find_decisions(expected), **criteria))


def test_a_rare_class_cannot_hide_in_the_mean():
    classes = np.arange(2000) % 3
    classes[::250] = 3
    right, other = (softmax(clear_logits(each, 4)) for each in (classes, classes % 3))
    for labels in (None, list(classes)):
        result = judged(right, other, scores="y", labels=labels)
        assert (result.verdict, result.measure, result.samples) == ("inaccurate", "class_drop", 8)
        assert result.value == pytest.approx(100, abs=1) and "class 3" in result.reason


def test_one_change_among_a_thousand_classes_is_chance():
    classes = np.arange(300) * 3
    right = clear_logits(classes, 1000, lead=12)
    right[:, 999] = 11.5
    other = right + 0.02 * normal(300, 1000, seed=1)
    other[0, 999] = 13
    assert judged(right, other, scores="y").verdict == "passed"


def test_labels_that_call_the_damage_a_gain_do_not_excuse_it():
    classes = np.arange(1000) % 2
    classes[::25] = 2
    right, other = (softmax(clear_logits(each, 3)) for each in (classes, classes % 2))
    result = judged(right, other, scores="y", labels=list(classes % 2))
    assert (result.verdict, result.measure) == ("inaccurate", "expected_drop")
    assert result.value == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize("form", [np.asarray, softmax], ids=["logits", "probabilities"])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)], ids=["classes last", "classes first"])
def test_one_wrong_letter_loses_its_line(form, axes):
    letters = np.random.default_rng(0).integers(11, size=(400, 40))
    changed = letters.copy()
    changed[:16, 7] = (changed[:16, 7] + 1) % 11
    right, other = (form(clear_logits(each, 11)).transpose(axes) for each in (letters, changed))
    result = judged(right, other)
    assert result.snr_db > 25
    assert (result.verdict, result.measure, result.value) == ("inaccurate", "sequence_drop", 4)


@pytest.mark.parametrize(
    "form",
    [
        lambda mask: sigmoid(8 * mask[:, None] - 4.0),
        lambda mask: 8 * mask[:, None] - 4.0,
        lambda mask: np.moveaxis(clear_logits(mask, 3), -1, 1),
        lambda mask: mask,
    ],
    ids=["probabilities", "logits", "class scores", "class numbers"],
)
def test_a_small_object_is_not_hidden_by_its_background(form):
    mask = np.zeros((40, 64, 64), np.int64)
    mask[:, 10:20, 10:20] = 1
    shrunk = mask.copy()
    shrunk[:, 10, 10:13] = 0
    result = judged(form(mask), form(shrunk), min_snr=10)
    assert (result.verdict, result.measure) == ("inaccurate", "mask_drop")
    assert result.value == pytest.approx(3, abs=0.01)


def test_each_label_of_a_multi_label_output_is_judged():
    is_on = np.random.default_rng(0).random((2000, 20)) < 0.3
    is_on[:, 7] = np.arange(2000) < 10
    right = sigmoid(8 * is_on - 4.0)
    other = np.where(np.arange(20) == 7, right.min(), right)
    result = judged(right, other)
    assert (result.verdict, result.measure) == ("inaccurate", "class_drop")
    assert "class 7" in result.reason


def test_near_ties_cost_next_to_nothing():
    right = np.tile([0.4999, 0.5001], (300, 1))
    right[::2] = [0.9, 0.1]
    other = right.copy()
    other[1::2] = [0.5001, 0.4999]
    assert judged(right, other, scores="y").verdict == "passed"


@pytest.mark.parametrize("shape", [(2,), (2, 6, 6), (30, 2)])
def test_each_quantity_is_held_to_its_own_variation(shape):
    axis = shape.index(2) + 1
    spread, offset = (
        np.expand_dims(x, tuple(range(1, len(shape) + 1 - axis))) for x in ([5, 0.8], [120, 37])
    )
    right = normal(300, *shape) * spread + offset
    result = judged(right, right + 0.4 * normal(300, *shape, seed=1))
    assert result.verdict == "inaccurate" and "channel 1 " in result.reason
    assert result.value == pytest.approx(6, abs=0.6)
    assert judged(right, right + 0.02 * normal(300, *shape, seed=1)).verdict == "passed"


def test_an_offset_that_every_embedding_shares_is_not_signal():
    right = 10 * normal(1, 256) + 0.5 * normal(300, 256, seed=1)
    result = judged(right, right + 0.1 * normal(300, 256, seed=2))
    assert result.verdict == "inaccurate" and "without its offsets" in result.reason
    assert result.value == pytest.approx(14, abs=0.5)


def test_features_are_not_taken_for_decisions():
    assert find_decisions(rows(normal(50, 20, 64))) == ()
    embeddings, logits = normal(100, 384), clear_logits(np.arange(100), 384, lead=2)
    assert not are_plainly_logits(Decision("y"), rows(embeddings))
    assert not are_plainly_logits(Decision("y"), rows(np.maximum(embeddings, 0) ** 3))
    assert are_plainly_logits(Decision("y"), rows(logits))


def test_a_few_huge_values_cannot_hide_the_typical_ones():
    right = np.exp(2.5 * normal(1000, 1))
    result = judged(right, np.round(right / 4) * 4)
    assert result.snr_db > 30
    assert result.verdict == "inaccurate" and "typical values" in result.reason


def test_a_lone_logit_is_a_yes_or_a_no():
    right = np.random.default_rng(0).laplace(0, 10, (1000, 1))
    result = judged(right, right + 1.3 * normal(1000, 1, seed=1))
    assert result.snr_db > 20 and (result.verdict, result.measure) == (
        "inaccurate",
        "expected_drop",
    )
