"""The figures of single calls."""

import numpy as np
import pytest

from sdk.bundle.baseline import Pixels, TensorBaseline
from sdk.bundle.reading import Reading
from sdk.drift.summaries import summarise
from sdk.interface import Head, Preparation, Table
from sdk.processing.images import prepare_image

UNIT = Pixels((0.0,), (1.0,))
RANDOM = np.random.RandomState(0)
FRAME = RANDOM.randint(0, 100, (36, 64, 3)).astype(np.uint8) + np.uint8([120, 40, 0])


def summary(values, kind, **fields):
    tensor = TensorBaseline(name="x", kind=kind, **fields)
    return summarise([tensor], {"x": values}, {"x": values}).tensors[0]


def picture(frame, size, channels="rgb", layout="nchw", pixels=UNIT):
    preparation = Preparation("x", *size, layout, channels, "letterbox", 1 / 255, (0,), (1,))
    axis = -3 if layout == "nchw" else -1
    return summary(prepare_image(frame, preparation), "picture", axis=axis, pixels=pixels)


@pytest.mark.parametrize("padding", [114 / 255, None], ids=["recorded", "unrecorded"])
@pytest.mark.parametrize("size", [(64, 64), (36, 90)])
def test_a_letterbox_s_padding_is_left_out(size, padding):
    pixels = Pixels((0.0,), (1.0,), padding=padding)
    whole = picture(FRAME, FRAME.shape[:2])
    assert picture(FRAME, size, pixels=pixels).figures == pytest.approx(whole.figures, rel=1e-4)
    assert picture(0 * FRAME, size, pixels=pixels).blank == "black"


def test_an_object_on_a_plain_ground_is_not_taken_for_a_letterbox():
    disc = np.float32(np.hypot(*np.mgrid[-16:16, -16:16]) < 8)
    found = summary(disc[None, None], "picture", axis=-3, pixels=UNIT)
    assert found.figures["brightness"] == pytest.approx(disc.mean())


def test_neither_the_layout_nor_the_order_of_channels_changes_a_figure():
    rgb = picture(FRAME, (36, 64), pixels=Pixels((0.0,), (1.0,), "rgb")).figures
    bgr = picture(FRAME, (36, 64), "bgr", "nhwc", Pixels((0.0,), (1.0,), "bgr")).figures
    assert bgr == pytest.approx(rgb, rel=1e-4)
    assert rgb["tint"] > 0.5


def test_less_light_changes_only_the_brightness():
    usual, dim = (picture(frame, (36, 64)).figures for frame in (FRAME, FRAME // 3))
    assert dim.pop("brightness") == pytest.approx(usual.pop("brightness") / 3, rel=0.03)
    assert dim == pytest.approx(usual, rel=0.05)


@pytest.mark.parametrize("ids", [[5, 6, 6, 7, 0, 0, 0], [1, 1, 1, 5, 6, 6, 7], [5, 6, 6, 7]])
def test_the_padding_of_tokens_is_left_out(ids):
    figures = summary(np.array([ids]), "tokens").figures
    assert (figures["length"], figures["variety"]) == (4, 0.75)


def test_boxes_are_counted_as_an_app_sees_them():
    reading = Reading("x", "boxes", head=Head(Table("x"), corners=True, classes=2))
    rows = [
        [0, 0, 9, 9, 0.9, 0],
        [0, 0, 9, 10, 0.8, 0],
        [20, 20, 30, 30, 0, 0.5],
        [1, 1, 2, 2, 0, 0],
    ]
    found = summary(np.float32([rows]), "boxes", is_output=True, reading=reading)
    assert found.figures == pytest.approx({"boxes": 2, "doubt": 0.3})
    assert found.classes == {0: 0.5, 1: 0.5}
    empty = summary(np.zeros((1, 0, 6), np.float32), "boxes", is_output=True, reading=reading)
    assert (empty.figures, empty.classes) == ({"boxes": 0}, None)


def test_a_mask_s_background_is_no_class():
    reading = Reading("x", "decided", positions=2, background=0)
    found = summary(np.array([[[0, 0, 0, 0], [0, 0, 3, 5]]]), "classes", reading=reading)
    assert (found.figures, found.classes) == ({"coverage": 0.25}, {3: 0.5, 5: 0.5})


@pytest.mark.parametrize("kind", ["picture", "audio", "tokens", "columns", "values", "newer"])
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (1, 3, 1, 1), (2, 3, 20, 20)])
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_odd_values_give_no_figure_that_is_not_a_number(kind, shape, value):
    found = summary(np.full(shape, value, np.float32), kind, axis=-3, pixels=UNIT)
    assert np.isfinite(list(found.figures.values())).all()
