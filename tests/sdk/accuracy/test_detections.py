"""`--task detect`: telling a head's layout, and the drop in its boxes."""

import numpy as np
import pytest

from sdk.accuracy.check import Criteria, judge
from sdk.accuracy.detection.drops import compare_detections
from sdk.processing.layouts.statement import UnknownLayout
from sdk.processing.layouts.survey import find_head

CELLS, CLASSES, OBJECTS = 120, 3, 4


def grids(count=60, classes=CLASSES):
    """(count, cells, 4 + classes). Object n is in cell n, and a little fainter in cell 10 + n."""
    rng = np.random.default_rng(0)
    centres, sizes = rng.uniform(0, 640, (count, CELLS, 2)), rng.uniform(60, 90, (count, CELLS, 2))
    scores = rng.uniform(0, 0.002, (count, CELLS, classes))
    for n in range(OBJECTS):
        centres[:, n] = 100 + 140 * n + rng.uniform(-10, 10, (count, 2))
        centres[:, 10 + n], sizes[:, 10 + n] = centres[:, n] + 5, sizes[:, n]
        scores[:, n, n % classes], scores[:, 10 + n, n % classes] = 0.8 - n / 1e3, 0.796
    return np.concatenate([centres, sizes, scores], axis=2)


def cornered(grid):
    return np.dstack([grid[..., :2] - grid[..., 2:4] / 2, grid[..., :2] + grid[..., 2:4] / 2])


def with_objectness(grid):
    scores = grid[..., 4:] + 1e-9
    best = scores.max(axis=2, keepdims=True)
    return np.dstack([grid[..., :4], best, scores / scores.sum(axis=2, keepdims=True)])


def listed(grid):
    """The first cells alone, as if suppressed, by score, and filled up with zeros."""
    grid = grid[:, :10]
    rows = np.dstack([cornered(grid), grid[..., 4:].max(axis=2), grid[..., 4:].argmax(axis=2)])
    rows[rows[..., 4] < 0.01] = 0
    return np.take_along_axis(rows, np.argsort(-rows[..., 4:5], axis=1), axis=1)


def with_extras(table, count=5):
    return np.dstack([table, np.random.default_rng(1).normal(size=(*table.shape[:2], count))])


def answers(outputs):
    outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
    return [
        {name: row[None].astype(np.float32) for name, row in zip(outputs, rows)}
        for rows in zip(*outputs.values())
    ]


def judged(right, other, layout=np.asarray):
    expected = answers(layout(right))
    return judge(expected, answers(layout(other)), Criteria(head=find_head(expected)))


def points(right, other, layout=np.asarray, names=0):
    expected = answers(layout(right))
    return compare_detections(
        find_head(expected, names), expected, answers(layout(other))
    ).drop.value


LAYOUTS = {
    "v8": lambda grid: grid.swapaxes(1, 2),
    "v8, rows first": np.asarray,
    "v8, in shares": lambda grid: np.dstack([grid[..., :4] / 640, grid[..., 4:]]).swapaxes(1, 2),
    "v8 with masks": lambda grid: with_extras(grid).swapaxes(1, 2),
    "v5": with_objectness,
    "v5, columns first": lambda grid: with_objectness(grid).swapaxes(1, 2),
    "v5 with masks": lambda grid: with_extras(with_objectness(grid)),
    "corners": lambda grid: np.dstack([cornered(grid), grid[..., 4:]]),
    "list": listed,
    "list with masks": lambda grid: with_extras(listed(grid)),
    "apart": lambda grid: {
        "boxes": cornered(grid),
        "best": grid[..., 4:].max(axis=2),
        "scores": grid[..., 4:].swapaxes(1, 2),
    },
}


@pytest.mark.parametrize("classes", [1, 2, 4, 9])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_charges_a_quarter_for_one_object_of_four(layout, classes):
    right = grids(4, classes)
    other = right.copy()
    other[:, [1, 11], 4:] *= 1e-3
    for names in (0, classes):
        assert points(right, right, LAYOUTS[layout], names) == pytest.approx(0, abs=1e-6)
        assert points(right, other, LAYOUTS[layout], names) == pytest.approx(25, abs=0.3)


def changed(cells, columns, change):
    other = grids(4)
    other[np.ix_(range(4), cells, columns)] = change(other[np.ix_(range(4), cells, columns)])
    return other


@pytest.mark.parametrize(
    ("other", "least", "most"),
    [
        (changed([50], [4], lambda _: 0.8), 24, 26),
        (changed([50], [4], lambda _: 0.2), 0, 0),
        (changed([0, 10], [4, 5], lambda x: x[..., ::-1]), 49, 51),
        (changed([0, 10], [0], lambda x: x + 60), 49, 51),
        (changed([0, 10], [0], lambda x: x + 1), 0.01, 0.3),
        (changed([0, 10], [4], lambda x: x / 2), 6, 6.5),
        (changed([10], [4], lambda _: 0.801), 0, 0.3),
    ],
    ids=["spurious", "faint", "misnamed", "misplaced", "nudged", "doubted", "near tie"],
)
def test_what_each_fault_costs(other, least, most):
    assert least <= points(grids(4), other) <= most


def test_crossing_the_threshold_costs_only_what_the_score_moved():
    right, other = (changed([50], [4], lambda _, s=score: s) for score in (0.26, 0.24))
    assert 0 < points(right, other) < 0.02


def test_verdicts_and_the_number_of_samples_that_would_do():
    right = grids(200)
    other = right * np.random.default_rng(2).normal(1, 0.03, right.shape)
    other[..., :4] = right[..., :4]
    few = judged(right[:5], other[:5])
    assert (few.verdict, few.measure) == ("unproven", "detection_drop")
    enough = judged(right[: few.samples_needed], other[: few.samples_needed])
    assert enough.verdict == "passed"
    assert enough.interval[0] <= enough.value <= enough.interval[1] <= 2
    other[:20, [0, 10], 4] = 0
    lossy = judged(right, other)
    assert (lossy.verdict, lossy.measure) == ("inaccurate", "detection_drop")
    assert lossy.interval[0] < 2.5 < lossy.interval[1]


def test_samples_without_boxes_prove_nothing():
    right = grids(30)
    criteria = Criteria(head=find_head(answers(right)))
    right[..., 4:] /= 10
    result = judge(answers(right), answers(right * 1.02), criteria)
    assert result.verdict == "unproven"
    assert "confident of no box" in result.reason


def test_the_floor_catches_what_no_confident_box_shows():
    right = grids()
    other = right.copy()
    other[:, 20:, 4:] += 0.2
    result = judged(right, other)
    assert (result.verdict, result.measure, result.limit) == ("inaccurate", "snr", 10)


@pytest.mark.parametrize("layout", [np.asarray, listed])
def test_mask_columns_keep_the_usual_limit(layout):
    right = with_extras(layout(grids()))
    other = right.copy()
    other[..., -5:] *= 1.2
    result = judged(right, other)
    assert (result.verdict, result.limit) == ("inaccurate", 20)
    assert "after its scores" in result.reason


def test_a_list_may_change_its_order_and_length_but_not_its_boxes():
    right = with_extras(listed(grids()))
    assert judged(right, right[:, 5::-1]).verdict == "passed"
    repeated, broken, nudged = right[:, [0, 0, 1, 2, 3]], right.copy(), right[:3].copy()
    assert judged(right, repeated).value == pytest.approx(25, abs=0.3)
    broken[3, 8, 0] = np.nan
    assert "NaN" in judged(right, broken).reason
    assert "shape" in judged(right, right[..., :6]).reason
    nudged[..., 0] += 1
    assert judged(right[:3], nudged).verdict == "unproven"


def unsure(grid):
    """Every cell has some faint class scores, as neither layout has."""
    return np.dstack([grid[..., :4], grid[..., 4:] + 0.08])


@pytest.mark.parametrize(
    ("outputs", "names", "message"),
    [
        (grids(3)[:, 0], 0, r"no rows of a box .* 'y' \(1, 7\)"),
        (np.dstack([grids(3)[..., :4], np.log(grids(3)[..., 4:])]), 0, "no rows"),
        (np.random.default_rng(0).random((3, 100, 9)), 0, "no rows|class names"),
        (grids(3, classes=9)[..., 4:], 0, "no rows"),
        (np.dstack([np.zeros((3, 10, 1)), listed(grids(3))]), 0, "no rows"),
        (with_extras(grids(3), 1), 0, "an angle"),
        (grids(3), 5, "do not fit 5 class names"),
        (grids(3), CLASSES - 1, "do not fit"),
        (with_objectness(grids(3)), CLASSES + 1, "do not fit"),
        (unsure(grids(3)), 0, "objectness"),
        (with_extras(grids(3) / [640, 640, 640, 640, 1, 1, 1]), 0, "where the scores"),
        ({"a": grids(3), "b": grids(3)}, 0, "could read 'a' .*; or 'b'"),
    ],
)
def test_an_unknown_or_ambiguous_layout_is_refused(outputs, names, message):
    with pytest.raises(UnknownLayout, match=message):
        find_head(answers(outputs), names)


def test_class_names_settle_what_the_scores_leave_open():
    expected = answers(unsure(grids(3)))
    assert not find_head(expected, CLASSES).objectness
    assert find_head(expected, CLASSES - 1).objectness
