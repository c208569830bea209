import math

import numpy as np
import pytest

from sdk.accuracy.check import Criteria, judge
from sdk.errors import InputError


def rows(array, name="y"):
    return [{name: row[None].astype(np.float32)} for row in array]


def noisy(array, size, seed=1):
    return array + np.random.default_rng(seed).normal(0, size, array.shape)


def signal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def classifier(count, changed=0):
    """Logits with a clear winner, their labels, and a copy in which some winners narrowly lose."""
    labels = np.arange(count) % 10
    logits = signal(count, 10) * 0.1 + 8 * np.eye(10)[labels]
    logits[np.arange(count), (labels + 1) % 10] = logits[np.arange(count), labels] - 0.5
    other = noisy(logits, 0.03)
    other[np.arange(changed), (labels[:changed] + 1) % 10] += 1
    return rows(logits), rows(other), list(labels)


@pytest.mark.parametrize(("size", "verdict"), [(0.03, "passed"), (0.3, "inaccurate")])
def test_snr_is_error_against_spread_whatever_the_offset(size, verdict):
    values = signal(200, 32) + 100
    result = judge(rows(values), rows(noisy(values, size)), Criteria())
    assert (result.measure, result.verdict, result.samples) == ("snr", verdict, 200)
    assert result.value == pytest.approx(-20 * math.log10(size), abs=0.4)
    assert result.interval[0] < -20 * math.log10(size) < result.interval[1]


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
@pytest.mark.parametrize("scores", [1, 80])
def test_boxes_cannot_hide_ruined_scores(axes, scores):
    values = np.random.default_rng(0).random((8, 4 + scores, 100))
    values[:, :4] *= 640
    ruined = values.copy()
    ruined[:, 4:] = 0
    result = judge(rows(values.transpose(axes)), rows(ruined.transpose(axes)), Criteria())
    assert result.verdict == "inaccurate"
    assert ("channel 4 " if scores == 1 else "channels 4 to 83") in result.reason


def test_signed_channels_cannot_hide_sparse_scores():
    values = signal(8, 40, 500) * 0.4
    values[:, :8] = 0.9 * (signal(8, 8, 500) > 3)
    ruined = values.copy()
    ruined[:, :8] = 0
    assert "channels 0 to 7" in judge(rows(values), rows(ruined), Criteria()).reason


def test_dead_channels_and_silent_classes_have_no_range_of_their_own():
    embedding = signal(50, 64) * np.where(np.arange(64) == 9, 1e-9, 1)
    scores = np.random.default_rng(0).random((50, 8)) * np.where(np.arange(8) < 4, 1e-4, 1)
    for values in (embedding, scores):
        assert judge(rows(values), rows(noisy(values, 1e-3)), Criteria()).verdict == "passed"


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_fails_only_where_the_reference_has_none(bad):
    values = signal(20, 8)
    broken = values.copy()
    broken[3, 3] = bad
    result = judge(rows(values), rows(broken), Criteria(max_drop=100, scores="y"))
    assert result.verdict == "inaccurate" and "NaN" in result.reason
    assert math.isfinite(result.snr_db)
    assert judge(rows(broken), rows(broken), Criteria()).verdict == "passed"


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo("f").min, -np.inf])
def test_masked_scores_cannot_hide_the_others(mask):
    values, allowed = signal(50, 32), np.random.default_rng(2).random((50, 32)) < 0.7
    expected, sound, ruined = (
        rows(np.where(allowed, scores, mask)) for scores in (values, noisy(values, 0.01), -values)
    )
    assert judge(expected, sound, Criteria()).value == pytest.approx(40, abs=1)
    assert judge(expected, ruined, Criteria()).verdict == "inaccurate"


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("instead", "verdict"),
    [(65504, "passed"), (0, "inaccurate"), (-np.inf, "inaccurate"), (np.nan, "inaccurate")],
)
def test_an_infinity_must_stay_beyond_the_other_values(sign, instead, verdict):
    values, other = signal(20, 8), signal(20, 8)
    values[3, 3], other[3, 3] = sign * np.inf, sign * instead
    assert judge(rows(values), rows(other), Criteria()).verdict == verdict


@pytest.mark.parametrize(
    ("answer", "reason"),
    [({}, "no output"), ({"y": np.ones(3, "f")}, "shape"), ({"y": np.ones(2)}, "float64")],
)
def test_another_form_of_answer_fails(answer, reason):
    assert reason in judge([{"y": np.ones(2, "f")}], [answer], Criteria()).reason


@pytest.mark.parametrize(
    ("same", "other"), [([1, 2, 3], [1, 2, 0]), (["a", "b"], ["a", "c"]), (True, False), (2.0, 3.0)]
)
def test_integers_strings_and_scalars_are_judged_too(same, other):
    expected = [{"y": np.array(same), "empty": np.zeros((0, 4))}]
    assert judge(expected, expected, Criteria()).verdict == "passed"
    assert judge(expected, [{**expected[0], "y": np.array(other)}], Criteria()).reason


@pytest.mark.parametrize(("changed", "verdict"), [(5, "passed"), (30, "inaccurate")])
def test_labels_give_the_drop_in_accuracy(changed, verdict):
    expected, actual, labels = classifier(1000, changed)
    result = judge(expected, actual, Criteria(scores="y", labels=labels))
    assert (result.measure, result.value, result.verdict) == (
        "accuracy_drop",
        changed / 10,
        verdict,
    )


def test_too_few_samples_are_unproven_and_the_count_asked_for_does():
    def check(count):
        expected, actual, labels = classifier(count)
        return judge(expected, actual, Criteria(scores="y", labels=labels))

    few = check(20)
    assert (few.verdict, few.value) == ("unproven", 0)
    assert f"about {few.samples_needed} " in few.reason
    assert check(few.samples_needed).verdict == "passed"


def test_mere_rounding_needs_no_statistics():
    expected, _, labels = classifier(2)
    assert judge(expected, expected, Criteria(scores="y", labels=labels)).verdict == "passed"


def test_the_interval_covers_the_true_drop():
    expected, changed, labels = classifier(300, 300)
    random, covered = np.random.default_rng(0), 0
    for _ in range(40):
        actual = [b if random.random() < 0.02 else a for a, b in zip(expected, changed)]
        low, high = judge(expected, actual, Criteria(100, scores="y", labels=labels)).interval
        covered += low <= 2 <= high
    assert covered >= 36


def test_expected_drop_applies_softmax_once():
    expected = np.tile([[0.7, 0.2, 0.1]], (100, 1))
    actual = expected.copy()
    actual[:4] = [0.44, 0.46, 0.1]
    for form in (np.asarray, np.log):
        result = judge(rows(form(expected)), rows(form(actual)), Criteria(scores="y"))
        assert (result.measure, result.verdict) == ("expected_drop", "inaccurate")
        assert result.value == pytest.approx(4 * (0.7 - 0.2))


def test_flat_probabilities_do_not_let_garbage_pass():
    flat = signal(500, 10) * 1e-3
    result = judge(rows(flat), rows(flat[::-1]), Criteria(scores="y"))
    assert (result.measure, result.verdict) == ("snr", "inaccurate")


def test_other_outputs_of_a_classifier_face_the_full_limit():
    expected, actual, labels = classifier(400)
    features = signal(400, 16)
    expected = [{**a, **b} for a, b in zip(expected, rows(features, "features"))]
    actual = [{**a, **b} for a, b in zip(actual, rows(noisy(features, 0.2), "features"))]
    assert "'features'" in judge(expected, actual, Criteria(scores="y", labels=labels)).reason


def test_a_metric_of_the_whole_set_gives_the_drop():
    def top_1(outputs, labels):
        return np.mean([output["y"].argmax() == label for output, label in zip(outputs, labels)])

    expected, actual, labels = classifier(400, 13)
    result = judge(expected, actual, Criteria(metric=top_1, labels=labels))
    assert (result.measure, result.value, result.verdict) == ("metric_drop", 3.25, "inaccurate")
    assert result.interval[0] < 3.25 < result.interval[1]


@pytest.mark.parametrize(
    ("metric", "message"), [(lambda a, b: 93.0, "from 0"), (lambda a: 1, "TypeError")]
)
def test_a_bad_metric_is_bad_input(metric, message):
    expected, actual, _ = classifier(10)
    with pytest.raises(InputError, match=message):
        judge(expected, actual, Criteria(metric=metric))


def test_steps_that_repeat_their_neighbours_prove_no_more():
    """Twelve different samples, each held for fifty steps."""
    values = signal(12, 1)
    other = noisy(values, 0.07)
    before, after, labels = classifier(12, changed=1)
    for expected, actual, criteria in (
        (rows(values), rows(other), {}),
        (before, after, {"scores": "y", "max_drop": 50, "labels": labels}),
        (before, after, {"metric": _share_right, "max_drop": 50, "labels": labels}),
    ):
        few = judge(expected, actual, Criteria(**criteria))
        held = [[x for x in side for _ in range(50)] for side in (expected, actual, labels)]
        criteria = {**criteria, "labels": held[2] if criteria else None}
        naive, aware = (
            np.ptp(judge(*held[:2], Criteria(**criteria, consecutive=each)).interval)
            for each in (False, True)
        )
        assert aware > 3 * naive and aware > 0.4 * np.ptp(few.interval)


def _share_right(outputs, labels):
    return np.mean([each["y"].argmax() == label for each, label in zip(outputs, labels)])
