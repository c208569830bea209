"""From each layout's outputs to objects in a frame, or to classes."""

import dataclasses
import json
import re

import numpy as np
import pytest

from sdk.bundle.compatibility import breaking_changes
from sdk.errors import InferenceError, InputError
from sdk.interface import Interface, Preparation
from sdk.processing.images import place_image
from sdk.processing.layouts.finding import with_layout
from sdk.processing.layouts.statement import parse_statement
from sdk.processing.results import Geometry, read_classes, read_detections
from tests.sdk.accuracy.test_detections import (
    LAYOUTS,
    answers,
    cornered,
    grids,
    listed,
    unsure,
    with_extras,
    with_objectness,
)

# A frame of 1280x1200 is halved, and gets 20 rows of padding above.
LETTERBOX = Preparation("x", 640, 640, "nchw", "rgb", "letterbox", 1.0, (0.0,), (1.0,))
FRAME = np.zeros((1200, 1280), np.uint8)
GEOMETRY = Geometry((1280, 1200), (640, 640), place_image(FRAME, LETTERBOX))
GRID, NAMES = grids(4), ("cat", "dog", "owl")
BOXES = (cornered(GRID)[0, :4] - [0, 20, 0, 20]) * 2
ULTRALYTICS = {"author": "Ultralytics", "task": "detect"}


def layout_of(outputs, names=(), stated=None, metadata=None, **known):
    statement = stated and parse_statement(stated)
    interface = Interface((), (), LETTERBOX, names)
    return with_layout(interface, metadata or {}, answers(outputs), statement, **known)


def detect(outputs, names=(), stated=None, metadata=None, confidence=0.25, iou=None):
    interface = layout_of(outputs, names, stated, metadata)
    assert interface.head, interface.unknown_layout
    return read_detections(interface.head, answers(outputs)[0], names, GEOMETRY, confidence, iou)


def queries(grid, background):
    """DETR's outputs for the first 10 cells."""
    scores = grid[:, :10, 4:] + 1e-6
    if background:
        logits = np.log(np.dstack([scores, 1 - scores.sum(axis=2)])) + 3
    else:
        logits = np.log(scores / (1 - scores))
    return {"logits": logits, "boxes": grid[:, :10, :4] / 640}


def ssd(grid, order):
    rows = listed(grid)
    rows[:, 4:] = 1e30  # What TFLite leaves beyond the count.
    parts = rows[..., [1, 0, 3, 2]] / 640, rows[..., 5], rows[..., 4], np.full(len(rows), 4)
    return {f"out{place}": parts[part] for place, part in enumerate(order)}


def shares(table):
    return np.dstack([table[..., :4] / 640, table[..., 4:]])


CERTAIN = {
    **LAYOUTS,
    "v5, in shares": lambda grid: shares(with_objectness(grid)),
    "list, in shares": lambda grid: shares(listed(grid)),
    "detr": lambda grid: queries(grid, background=True),
    "rt-detr": lambda grid: queries(grid, background=False),
    "ssd of TensorFlow 1": lambda grid: ssd(grid, (0, 1, 2, 3)),
    "ssd of TensorFlow 2": lambda grid: ssd(grid, (2, 0, 3, 1)),
}


def assert_the_four_objects(found, names=NAMES):
    scores = [each.score for each in found]
    assert scores == sorted(scores, reverse=True)
    found = sorted(found, key=lambda each: each.box)
    np.testing.assert_allclose([each.box for each in found], BOXES, atol=0.01)
    np.testing.assert_allclose([each.score for each in found], 0.8, atol=0.01)
    assert [each.class_id for each in found] == [0, 1, 2, 0]
    assert found[1].name == (names[1] if names else "1")


@pytest.mark.parametrize("names", [(), NAMES])
@pytest.mark.parametrize("layout", CERTAIN)
def test_every_layout_gives_the_same_objects_in_the_frame(layout, names):
    assert_the_four_objects(detect(CERTAIN[layout](GRID), names), names)


def y_first(grid):
    return {"boxes": cornered(grid)[..., [1, 0, 3, 2]] / 640, "scores": grid[..., 4:]}


def three_lists(grid):
    rows = listed(grid)
    return {"labels": rows[..., 5], "boxes": rows[..., :4], "scores": rows[..., 4]}


@pytest.mark.parametrize(
    ("outputs", "cause", "stated"),
    [
        (y_first(GRID), "may begin with x, or with y", "split,yxyx"),
        (three_lists(GRID), "may hold the classes|may be in|no rows", "ssd, XYXY"),
        ({"a": GRID * 0.5, "b": GRID}, "could read 'a'", "yolov8,output=b"),
        (np.dstack([GRID[..., :4], np.maximum(GRID[..., 4:], 0.08)]), "objectness", "yolov8"),
    ],
)
def test_an_ambiguous_layout_says_how_to_state_it(outputs, cause, stated):
    unknown = layout_of(outputs)
    assert unknown.head is None
    assert re.search(f"({cause}).*--layout", unknown.unknown_layout)
    assert_the_four_objects(detect(outputs, stated=stated), ())


def test_rotated_boxes_and_offsets_are_never_read_as_boxes():
    angles = np.random.default_rng(0).uniform(0.4, 1, (*GRID.shape[:2], 1))
    assert "OBB" in layout_of(GRID, metadata={**ULTRALYTICS, "task": "obb"}).unknown_layout
    for table in (np.dstack([GRID, angles * 2]), np.dstack([GRID, angles])):
        assert layout_of(table, NAMES).head is None
        assert layout_of(table).head is None
    assert "angle" in layout_of(with_extras(listed(GRID), 1)).unknown_layout
    offsets = np.dstack([GRID[..., :2] / 640, np.log(GRID[..., 2:4] / 8), GRID[..., 4:]])
    assert "outside the image" in layout_of(with_objectness(offsets)).unknown_layout


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ("yolo9", "Begin it with one of"),
        ("yolov8,xxyy", "Did you mean 'xyxy'"),
        ("yolov8,xyxy,yxyx", "contradicts"),
        ("logits,pixels", "no effect"),
        ("yolov5", "does not fit this model.*objectness, class scores \\(3\\)"),
        ("detr", "does not fit this model"),
        ("logits", "no output is one row"),
    ],
)
def test_a_wrong_statement_is_refused(stated, message):
    with pytest.raises(InputError, match=message):
        layout_of(GRID, NAMES, stated)


def test_metadata_settles_what_the_answers_leave_open():
    assert layout_of(unsure(GRID)).head is None
    assert layout_of(unsure(GRID), metadata=ULTRALYTICS).head.classes == 3
    # With two classes, a grid has as many columns as a list.
    assert layout_of(grids(4, 2), NAMES[:2], metadata=ULTRALYTICS).head.classes == 2
    assert layout_of(listed(grids(4, 2)), NAMES[:2], metadata=ULTRALYTICS).head.classes == 0
    empty = np.zeros((2, 300, 6))
    assert "no sample shows" in layout_of(empty, metadata=ULTRALYTICS).unknown_layout
    exported = {**ULTRALYTICS, "args": "{'nms': True, 'opset': None}"}
    assert detect(empty, metadata=exported) == []


def test_an_end_to_end_export_is_believed_though_its_idle_boxes_are_inside_out():
    rows = listed(GRID)
    rows[:, 4:, :5] = 300, 300, 290, 280, 0.01
    assert_the_four_objects(detect(rows, NAMES, metadata={**ULTRALYTICS, "end2end": "True"}))


def test_an_ssd_whose_labels_begin_with_the_background():
    found = detect(ssd(GRID, (0, 1, 2, 3)), ("???", *NAMES))
    assert [(each.class_id, each.name) for each in found[:2]] == [(1, "cat"), (2, "dog")]


def test_thresholds_and_clipping():
    assert len(detect(GRID, iou=1)) == 8
    assert len(detect(GRID, confidence=0.7985)) == 2
    twice = listed(GRID)[:, [0, 0, 1, 2, 3, 9]]
    assert (len(detect(twice, confidence=0)), len(detect(twice, iou=0.5))) == (5, 4)
    moved = GRID.copy()
    moved[0, [0, 10], :4], moved[0, [1, 11], :4] = (5, 25, 40, 40), (300, 5, 20, 10)
    found = detect(moved)
    assert (len(found), found[0].box) == (3, (0, 0, 50, 50))


@pytest.mark.parametrize("layout", [np.asarray, listed, shares])
@pytest.mark.parametrize("values", [2, 3])
def test_keypoints_are_in_the_frame(layout, values):
    unit = 640 if layout is shares else 1
    table = layout(GRID)
    points = np.tile([100 / unit, 70 / unit, 0.9][:values] * 2, (*table.shape[:2], 1))
    pose = {**ULTRALYTICS, "task": "pose", "kpt_shape": f"[2, {values}]"}
    found = detect(np.dstack([table, points]), NAMES, metadata=pose)
    assert_the_four_objects(found)
    np.testing.assert_allclose(found[0].keypoints, [[200, 100, 0.9][:values]] * 2, atol=1e-3)
    assert found[0].mask is None
    points[..., 1] = 5 / unit  # In the padding.
    assert detect(np.dstack([table, points]), NAMES, metadata=pose)[0].keypoints[0, 1] == 0


@pytest.mark.parametrize("metadata", [None, {**ULTRALYTICS, "task": "segment"}])
def test_a_mask_is_in_the_frame_and_ends_at_its_box(metadata):
    # The first prototype is positive left of x = 100 in the input, and the second above y = 96.
    centres = (np.arange(160) + 0.5) * 4
    maps = np.stack(np.broadcast_arrays(100 - centres[None], 96 - centres[:, None]))
    ys, xs = np.mgrid[:1200, :1280] + 0.5
    x1, y1, x2, y2 = BOXES[0]
    inside = (xs > x1) & (xs < x2) & (ys > y1) & (ys < y2)
    for mix, wanted in (([2, 0], xs < 200), ([0, 2], ys < 152)):
        table = np.dstack([GRID, np.tile(np.subtract(mix, 1e-9), (*GRID.shape[:2], 1))])
        table[:, -1, -2:] = -3
        found = detect({"y": table.swapaxes(1, 2), "maps": [maps] * 4}, NAMES, metadata=metadata)
        assert (wanted & inside).any()
        np.testing.assert_array_equal(found[0].mask, wanted & inside)
    assert json.loads(json.dumps(dataclasses.asdict(found[0])))["name"] == "cat"


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("layout", CERTAIN)
def test_a_broken_answer_is_not_an_empty_scene(layout, value):
    outputs = CERTAIN[layout](GRID)
    head, answer = layout_of(outputs, NAMES).head, answers(outputs)[0]
    count = head.listing and head.listing.count
    broken = {name: x if name == count else np.full_like(x, value) for name, x in answer.items()}
    with pytest.raises(InferenceError, match="NaN or infinity"):
        read_detections(head, broken, NAMES, GEOMETRY, 0.25, None)


LOGITS = np.random.default_rng(0).normal(0, 2, (20, 5))
SOFTMAX = np.exp(LOGITS) / np.exp(LOGITS).sum(axis=1, keepdims=True)
SIGMOID = 1 / (1 + np.exp(-LOGITS))


def classify(rows, names=(), stated=None, **known):
    interface = layout_of(rows, names, stated, **{"is_real": True, **known})
    assert interface.scores, interface.unknown_layout
    return read_classes(interface.scores, answers(rows)[0], names, None)


@pytest.mark.parametrize(
    ("rows", "stated", "wanted"),
    [
        (LOGITS, None, SOFTMAX[0]),
        (LOGITS[..., None, None] + 1000, None, SOFTMAX[0]),
        (np.log(SOFTMAX), None, SOFTMAX[0]),
        (SOFTMAX, None, SOFTMAX[0]),
        (np.floor(SOFTMAX * 256) / 256, None, SOFTMAX[0]),
        (SIGMOID, None, SIGMOID[0]),
        (LOGITS, "multi-label", SIGMOID[0]),
        (LOGITS[:, :1], None, [1 - SIGMOID[0, 0], SIGMOID[0, 0]]),
        (SIGMOID[:, :1], None, [1 - SIGMOID[0, 0], SIGMOID[0, 0]]),
    ],
)
def test_scores_are_probabilities(rows, stated, wanted):
    found = classify(rows, stated=stated)
    assert [each.class_id for each in found] == np.argsort(wanted)[::-1].tolist()
    np.testing.assert_allclose([each.score for each in found], np.sort(wanted)[::-1], atol=0.004)


def test_scores_that_could_be_read_two_ways():
    few = SIGMOID[:2, :1]
    assert "probabilities or logits" in layout_of(few).unknown_layout
    assert layout_of(few, squashed={"y": True}).scores.activation == "none"
    assert layout_of(few, squashed={"y": False}).scores.activation == "sigmoid"
    labels = np.sign(LOGITS) * 6 + LOGITS / 4
    assert "several labels" in layout_of(labels, is_real=True).unknown_layout
    assert [each.name for each in classify(SIGMOID[:, :1], ("smoke",))] == ["smoke"]
    both = {"features": LOGITS, "y": LOGITS[:, :3]}
    assert "'features' or 'y'" in layout_of(both).unknown_layout
    assert layout_of(both, NAMES).scores.output == "y"


def test_bytes_and_nan():
    given = [{"y": np.uint8(row[None] * 255)} for row in SOFTMAX]
    scores = with_layout(Interface((), ()), {}, given).scores
    assert read_classes(scores, given[0], (), 1)[0].score == pytest.approx(SOFTMAX[0].max(), 0.02)
    with pytest.raises(InferenceError, match="NaN"):
        read_classes(scores, {"y": np.float32([[1, np.nan]])}, (), 1)


def test_logits_that_often_say_no_to_every_label_get_no_softmax():
    rows = LOGITS / 4 + np.where(np.eye(20, 5), 5, -5)
    assert "several labels" in layout_of(rows, is_real=True).unknown_layout


def test_only_a_lost_layout_changes_the_interface():
    unrecorded, grid = Interface((), (), LETTERBOX), layout_of(GRID)
    logits, labels = layout_of(LOGITS), layout_of(LOGITS, stated="multi-label")
    unknown = layout_of(unsure(GRID))
    for old, new in [
        (unrecorded, grid),
        (unrecorded, unknown),
        (grid, unrecorded),
        (unknown, grid),
        (grid, layout_of(shares(GRID))),
        (logits, layout_of(SOFTMAX)),
        (logits, labels),
    ]:
        assert breaking_changes(old, new) == []
    assert "`detect` cannot read" in breaking_changes(grid, unknown)[0]
    assert "multi-label again" in breaking_changes(labels, logits)[0]
