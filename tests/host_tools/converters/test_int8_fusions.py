import numpy as np
import pytest

from host_tools.converters.int8.dynamic import to_dynamic_int8
from host_tools.converters.int8.fusions import fuse_for_dynamic, fuse_for_static
from host_tools.converters.int8.preparing import load_float_model
from host_tools.converters.int8.static import to_static_int8
from host_tools.graph.files.loading import load_model
from tests.host_tools.builder import models
from tests.host_tools.builder.models import normal
from tests.host_tools.converters.int8_models import IMAGES, ROWS, kernels, snr, source

NUMBERS = {"root": 2**0.5, "one": 1, "half": 0.5, "zero": 0, "three": 3, "six": 6}
CONSTANTS = {name: np.array(number, "f") for name, number in NUMBERS.items()}
GATE = "s = Div(a, root)  e = Erf(s)  p = Add(e, one)"


def between_products(path, steps):
    text = f"""g (float[4,32] x) => (float[4,32] y) {{
        m = MatMul(x, v)  a = Add(bias, m)  {steps}  y = MatMul(b, w)
    }}"""
    weights = {"v": normal(32, 32) / 4, "w": normal(32, 32, seed=1), "bias": normal(32, seed=2)}
    return models.save(path, text, factors=normal(32, seed=3), **weights, **CONSTANTS)


@pytest.mark.parametrize(
    "halving",
    [
        "t = Mul(a, p)  b = Mul(t, half)",
        "t = Mul(half, a)  b = Mul(t, p)",
        "t = Mul(p, half)  b = Mul(a, t)",
    ],
)
def test_each_spelling_of_gelu_gets_the_quick_kernel_from_standard_operators(tmp_path, halving):
    path = between_products(tmp_path / "m.onnx", f"{GATE}  {halving}")
    fuse_for_dynamic(model := load_float_model(path))
    assert 60 < snr(path, model, ROWS) < 100
    quantized = to_dynamic_int8(source(path, ROWS)).path
    assert {node.domain for node in load_model(quantized).graph} == {""}
    assert kernels(quantized) == ["DynamicQuantizeMatMul", "FastGelu", "DynamicQuantizeMatMul"]


@pytest.mark.parametrize("rest", ["b = Mul(a, p)", "t = Mul(m, p)  b = Mul(t, half)"])
def test_what_only_looks_like_gelu_keeps_its_answers(tmp_path, rest):
    path = between_products(tmp_path / "m.onnx", f"{GATE}  {rest}")
    fuse_for_dynamic(model := load_float_model(path))
    assert snr(path, model, ROWS) > 100


def test_a_factor_for_each_channel_goes_into_the_weights(tmp_path):
    path = between_products(tmp_path / "m.onnx", "b = Mul(a, factors)")
    fuse_for_dynamic(model := load_float_model(path))
    assert [node.op_type for node in model.graph] == ["MatMul", "Add", "MatMul"]
    assert snr(path, model, ROWS) > 100


@pytest.mark.parametrize(
    "steps",
    [
        "b = HardSwish(a)",
        "s = HardSigmoid <alpha = 0.16666667> (a)  b = Mul(s, a)",
        "s = Add(a, three)  c = Clip(s, zero, six)  t = Mul(a, c)  b = Div(t, six)",
        "m = ReduceMean <axes = [2,3]> (a)  s = Sigmoid(m)  b = Mul(a, s)",
    ],
)
def test_mobile_blocks_run_in_int8_from_end_to_end(tmp_path, steps):
    text = f"""g (float[1,8,6,6] x) => (float[1,8,6,6] y) {{
        a = Conv(x, v)  {steps}  y = Conv(b, w)
    }}"""
    weights = {"v": normal(8, 8, 1, 1), "w": normal(8, 8, 1, 1, seed=1)}
    path = models.save(tmp_path / "m.onnx", text, **weights, **CONSTANTS)
    fuse_for_static(model := load_float_model(path))
    assert snr(path, model, IMAGES) > 100
    quantized = to_static_int8(source(path, IMAGES[:32])).path
    assert snr(path, quantized, IMAGES[32:]) > 25
    first, *inner, last = kernels(quantized)
    assert (first, last) == ("QuantizeLinear", "DequantizeLinear")
    assert all(kernel.startswith("QLinear") for kernel in inner)
