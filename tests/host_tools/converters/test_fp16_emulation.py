"""The graph that stands in for an Arm core's fp16, against numpy's own fp16."""

import numpy as np
import onnxruntime
import pytest

from host_tools.converters.base import ConverterInput, NotApplicableError
from host_tools.converters.fp16.emulation import to_emulated_fp16
from sdk.hardware.targets import find_target
from tests.host_tools.builder.models import normal, save


@pytest.fixture
def emulated(tmp_path):
    def answer(text, x, **weights):
        path = save(tmp_path / "m.onnx", text, **weights)
        source = ConverterInput(path, (), (), (), (), find_target("rpi"), tmp_path)
        session = onnxruntime.InferenceSession(to_emulated_fp16(source).path)
        return session.run(["y"], {"x": np.asarray(x, np.float32)})[0]

    return answer


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(x, w)  y = Div(a, w)",
        """y = If <
            then_branch = one () => (float[N] b) { a = Mul(x, w)  b = Div(a, w) },
            else_branch = other () => (float[N] c) { c = Neg(x) }
        > (yes)""",
    ],
    ids=["plain", "in a branch"],
)
def test_inputs_weights_and_results_round_overflow_and_vanish_as_in_fp16(emulated, body):
    x, w = np.float32([*normal(50), 1e-9, 3e-7, 3e4]), np.array(np.pi, np.float32)
    text = f"""g (float[N] x) => (float[N] y) {{
        most = ReduceMax <keepdims = 0> (x)  yes = Greater(most, w)  {body}
    }}"""
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16) * np.float16(w) / np.float16(w)
    assert (expected[-3], expected[-1]) == (0, np.inf)
    np.testing.assert_array_equal(emulated(text, x, w=w), expected)


@pytest.mark.parametrize("terms", [9, 64, 1152])
def test_a_sum_errs_a_little_more_than_one_that_is_kept_in_fp16(emulated, terms):
    x, w = np.maximum(normal(64, terms), 0), normal(terms, 32, seed=1)
    total = np.zeros((64, 32), np.float16)
    for column, row in zip(x.T.astype(np.float16), w.astype(np.float16), strict=True):
        total = (total + np.outer(column, row.astype(np.float32))).astype(np.float16)
    found = emulated(f"g (float[N,{terms}] x) => (float[N,32] y) {{ y = MatMul(x, w) }}", x, w=w)
    assert 1 < np.linalg.norm(found - x @ w) / np.linalg.norm(total - x @ w) < 4


def test_the_squares_inside_a_normalization_overflow(emulated):
    text = "g (float[N,4] x) => (float[N,4] y) { y = LayerNormalization(x, scale) }"
    y = emulated(text, [[200, -200, 1, 2], [300, -300, 1, 2]], scale=np.ones(4, np.float32))
    assert np.isfinite(y).all(axis=1).tolist() == [True, False]


def test_arithmetic_on_sizes_stays_exact(emulated):
    text = """g (float[N] x) => (float[M] y) {
        size = Shape(x)  real = Cast <to = 1> (size)  same = Mul(real, one)
        whole = Cast <to = 7> (same)  y = Reshape(x, whole)
    }"""
    assert emulated(text, np.ones(2049), one=np.ones(1, np.float32)).shape == (2049,)


def test_a_model_without_float32_has_no_fp16_form(emulated):
    with pytest.raises(NotApplicableError, match="nothing in float32"):
        emulated("g (int64[N] x) => (int64[N] y) { y = Neg(x) }", [1])
