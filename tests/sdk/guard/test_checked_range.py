import numpy as np
import pytest

from sdk.bundle.guard import CheckedRange
from sdk.guard.checked_range import RangeCheck, amplitudes

PICTURE = np.random.default_rng(0).random((1, 3, 40, 40), np.float32)


def outside(values, **checked):
    return RangeCheck([CheckedRange("x", **checked)]).outside({"x": np.asarray(values)})


@pytest.mark.parametrize("value", [1.01, -0.01, np.nan, np.inf])
def test_one_value_beyond_the_ends_leaves_the_range(value):
    values = PICTURE.copy()
    assert outside(values, low=(0,), high=(1,)) is None
    values[0, 2, 17, 5] = value
    assert "beyond" in outside(values, low=(0,), high=(1,))


@pytest.mark.parametrize(("axis", "shape"), [(-1, (4, 2)), (-2, (1, 2, 5))])
def test_each_column_has_its_own_ends(axis, shape):
    ends = {"low": (0, 900), "high": (1, 1100), "axis": axis}
    inside = np.zeros(shape, np.float32)
    np.moveaxis(inside, axis, 0)[1] = 1000
    assert outside(inside, **ends) is None
    assert "beyond" in outside(inside + 5, **ends)
    assert "shape" in outside(np.zeros((1, 3, 3), np.float32), **ends)


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_one_faint_item_takes_its_batch_out_of_the_range(dtype):
    picture = (255 * PICTURE).astype(dtype)
    usual = float(amplitudes(picture, batched=True)[0])
    assert usual == pytest.approx(255 / 3, rel=0.1)
    bounds = {"least_amplitude": 0.99 * usual, "most_amplitude": 1.01 * usual, "batched": True}
    assert outside(picture, **bounds) is outside(np.vstack([picture] * 3), **bounds) is None
    assert "fainter" in outside(picture // 4, **bounds)
    assert "fainter" in outside(np.vstack([picture, picture // 4]), **bounds)
    assert "more strongly" in outside((picture > 127).astype(dtype) * 255, **bounds)
    assert outside(0 * picture, **bounds) and not outside(0 * picture, **bounds, flat=True)


def test_the_offsets_between_colours_are_no_amplitude():
    black = np.broadcast_to(np.float32([-2.1, -2.0, -1.8]), (1, 64, 64, 3))
    assert amplitudes(black, batched=True).tolist() == [0]


@pytest.mark.parametrize(
    ("shape", "is_inside"), [((99, 8), True), ((1, 17), False), ((1, 3), False), ((0, 8), False)]
)
def test_sizes_have_a_range_too(shape, is_inside):
    assert (outside(np.ones(shape), sizes=((1, None), (4, 16))) is None) == is_inside
