from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.numpy_helper import to_array

from host_tools.converters.base import NotApplicableError
from host_tools.converters.int8 import dynamic, ort_quantizer
from host_tools.converters.int8.calibration.ranges import Range, clipped_ranges
from host_tools.converters.int8.dynamic import to_dynamic_int8
from host_tools.converters.int8.outliers import bypass_outliers
from host_tools.converters.int8.preparing import load_float_model
from host_tools.converters.int8.rounding import round_weights
from host_tools.converters.int8.static import to_static_int8
from host_tools.graph.files.loading import load_model
from sdk.accuracy.replay.golden import worst_snr
from tests.host_tools.builder import models
from tests.host_tools.builder.models import normal
from tests.host_tools.converters.int8_models import snr, source


def correlated(shape, count):
    """Inputs whose values move together, as real ones do."""
    common = normal(count, *[1] * len(shape), seed=5)
    return [{"x": x} for x in common + normal(count, *shape, seed=6) / 10]


@pytest.mark.parametrize(
    ("node", "shape", "weights", "axes"),
    [
        ("MatMul", (1, 9, 700), (700, 8), 0),
        ("Gemm <transB = 1>", (9, 40), (8, 40), 1),
        ("Conv <strides = [2,2]>", (1, 4, 9, 9), (8, 4, 3, 3), (1, 2, 3)),
        ("Conv <group = 2, dilations = [2]>", (1, 16, 40), (8, 8, 3), (1, 2)),
    ],
)
def test_rounding_beats_nearest_and_stays_on_the_grid(tmp_path, node, shape, weights, axes):
    sizes = ",".join("?" * len(shape))
    text = f"g (float{list(shape)} x) => (float[{sizes}] y) {{ y = {node} (x, w) }}"
    w, feeds = normal(*weights), correlated(shape, 80)
    step = np.abs(w).max(axis=axes, keepdims=True) / 15
    original = models.save(tmp_path / "m.onnx", text, w=w)
    nearest = models.save(tmp_path / "nearest.onnx", text, w=np.rint(w / step) * step)
    model = load_float_model(original)
    round_weights(model, list(model.graph), feeds[:60], 15, tmp_path).apply(model.graph)
    steps = model.graph.initializers["w"].const_value.numpy() / step
    np.testing.assert_allclose(steps, np.rint(steps), atol=1e-4)
    np.testing.assert_allclose(np.abs(steps).max(axis=axes), 15, atol=1e-4)
    assert snr(original, model, feeds[60:]) > snr(original, nearest, feeds[60:]) + 4


def test_outsized_channels_go_around_the_int8_product(tmp_path):
    sizes = np.where(np.isin(np.arange(64), (3, 40)), 200, 1).astype("f")
    text = "g (float[N,64] x) => (float[N,16] y) { y = MatMul(x, w) }"
    path = models.save(tmp_path / "m.onnx", text, w=normal(64, 16) / sizes[:, None])
    feeds = [{"x": x * sizes} for x in normal(60, 4, 64, seed=1)]
    model = load_float_model(path)
    assert len(bypass_outliers(model, feeds, tmp_path)) == 1
    assert snr(path, model, feeds) > 100
    blind = snr(path, to_dynamic_int8(source(path, [])).path, feeds[30:])
    tuned = snr(path, to_dynamic_int8(source(path, feeds[:30])).path, feeds[30:])
    assert blind < 15 and tuned > 30


def test_each_kind_is_built_only_where_it_can_help(tmp_path):
    path, feeds = models.convolutions(tmp_path / "m.onnx"), correlated((1, 3, 8, 8), 8)
    with pytest.raises(NotApplicableError, match="no float32 MatMul"):
        to_dynamic_int8(source(path, feeds))
    quantized = to_static_int8(source(path, feeds)).path
    assert snr(path, quantized, feeds) > 30
    with pytest.raises(NotApplicableError, match="quantized already"):
        to_static_int8(source(quantized, feeds))
    models.save(path, "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }")
    with pytest.raises(NotApplicableError, match="no float32 Conv"):
        to_static_int8(source(path, feeds))


@pytest.mark.parametrize("convert", [to_static_int8, to_dynamic_int8])
def test_layers_in_a_branch_are_not_said_to_be_absent(tmp_path, convert):
    text = """g (float[1,8] x, bool c) => (float[1,8] y) { y = If(c) <
        then_branch = a () => (float[1,8] p) { p = MatMul(x, w) },
        else_branch = b () => (float[1,8] q) { q = Neg(x) }> }"""
    path = models.save(tmp_path / "m.onnx", text, w=np.eye(8, dtype="f"))
    with pytest.raises(NotApplicableError, match="outside If, Loop and Scan"):
        convert(source(path, [{"x": np.ones((1, 8), "f"), "c": np.array(True)}]))


def test_the_runtime_runs_static_convolutions_in_int8(tmp_path):
    path = models.convolutions(tmp_path / "m.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    quantized = to_static_int8(source(path, correlated((1, 3, 8, 8), 4)))
    onnxruntime.InferenceSession(quantized.path, options)
    fused = [node.op_type for node in load_model(tmp_path / "fused.onnx").graph]
    assert fused == ["QuantizeLinear", "QLinearConv", "QLinearConv", "DequantizeLinear"]


def test_static_int8_keeps_inner_outputs_shared_weights_and_what_a_branch_reads(tmp_path):
    text = """g (float[1,4,6,6] x) => (float[1,4,6,6] y, float[1,4,6,6] b, float[1,4,6,6] z) {
        a = Conv(x, w, bias)  b = Relu(a)
        c = Conv(b, w)  d = Add(c, c)  y = Conv(d, w)
        z = If(always) <
            then_branch = t () => (float[1,4,6,6] p) { p = Neg(c) },
            else_branch = e () => (float[1,4,6,6] q) { q = Abs(c) }>
    }"""
    w, feeds = normal(4, 4, 1, 1), [{"x": x} for x in normal(40, 1, 4, 6, 6, seed=1)]
    w[2] = 0  # A dead channel, whose bias must survive.
    path = models.save(tmp_path / "m.onnx", text, w=w, bias=np.ones(4, "f"), always=np.array(True))
    quantized = to_static_int8(source(path, feeds)).path
    onnx.checker.check_model(quantized, full_check=True)
    before, after = (
        [dict(zip("ybz", session.run([*"ybz"], feed), strict=True)) for feed in feeds]
        for session in map(onnxruntime.InferenceSession, (path, quantized))
    )
    assert 25 < worst_snr(before, after)[0] < 60


def test_other_calibrators_give_up_only_rare_extremes():
    values = np.append(np.abs(normal(60_000)), np.float32(9))
    samples = [{"t": values}] + [{"t": values[:-1]}] * 9
    for ranges in clipped_ranges({"t": Range().including(values)}, samples).values():
        assert ranges["t"].low == 0 and 3.5 < ranges["t"].high < 7


@pytest.mark.parametrize(
    "middle",
    [
        "AveragePool <kernel_shape = [2,2], dilations = [1,1]> (a)",
        "AveragePool <kernel_shape = [2,2], dilations = [2,2]> (a)",
        "AveragePool <kernel_shape = [3,3], strides = [2,2], ceil_mode = 1, count_include_pad = 1>"
        " (a)",
        "Resize <axes = [2,3]> (a, , twice)",
    ],
)
def test_what_breaks_in_int8_kernels_is_kept_from_them(tmp_path, middle):
    text = f"""g (float[1,4,8,8] x) => (float[1,4,?,?] y) {{
        a = Conv(x, w)  b = {middle}  y = Conv(b, w)
    }}"""
    twice = np.full(2, 2, "f")
    path = models.save(tmp_path / "m.onnx", text, 19, 9, w=normal(4, 4, 1, 1), twice=twice)
    feeds = [{"x": x} for x in normal(8, 1, 4, 8, 8, seed=1)]
    assert snr(path, to_static_int8(source(path, feeds)).path, feeds) > 25


def test_static_int8_avoids_what_onnx_runtime_1_19_gets_wrong(tmp_path):
    text = """g (float[1,4,4,4] x) => (float[1,8] y) {
        a = Conv(x, u)  b = Resize <mode = "cubic"> (a, , scales)  c = Conv(b, u)
        d = Flatten(c)  e = MatMul(d, v)  y = Gemm <alpha = 0.5> (e, w, bias)
    }"""
    constants = {"u": normal(4, 4, 1, 1), "v": normal(256, 8), "w": normal(8, 8), "bias": normal(8)}
    scales = np.array([1, 1, 2, 2], "f")
    path = models.save(tmp_path / "m.onnx", text, 21, 10, scales=scales, **constants)
    feeds = [{"x": x} for x in normal(8, 1, 4, 4, 4, seed=1)]
    model = load_model(to_static_int8(source(path, feeds)).path)
    nodes = {node.op_type: node for node in model.graph}
    assert model.opset_imports[""] == 20 and "alpha" not in nodes["Gemm"].attributes
    assert nodes["Resize"].inputs[0].producer().op_type == "Reshape"
    assert snr(path, model, feeds) > 25


@pytest.mark.parametrize("convert", [to_static_int8, to_dynamic_int8])
def test_a_stack_of_matrices_stays_in_float(tmp_path, convert):
    text = "g (float[4,8,8] x) => (float[4,8,8] y) { a = MatMul(x, w)  y = MatMul(a, stack) }"
    path = models.save(tmp_path / "m.onnx", text, w=normal(8, 8), stack=normal(4, 8, 8, seed=1))
    feeds = [{"x": x} for x in normal(8, 4, 8, 8, seed=2)]
    assert 25 < snr(path, convert(source(path, feeds)).path, feeds) < 60


@pytest.mark.parametrize("attribute", ["alpha = 2.0", "beta = 0.5", "transA = 1"])
def test_a_gemm_that_would_stay_in_float_is_not_passed_off_as_dynamic_int8(tmp_path, attribute):
    text = f"g (float[8,8] x) => (float[8,8] y) {{ y = Gemm <{attribute}> (x, w, bias) }}"
    path = models.save(tmp_path / "m.onnx", text, w=normal(8, 8), bias=normal(8))
    with pytest.raises(NotApplicableError, match="Gemm"):
        to_dynamic_int8(source(path, correlated((8, 8), 4)))


def test_outsized_channels_go_around_two_products_in_a_row(tmp_path):
    sizes = np.where(np.arange(64) == 3, 200, 1).astype("f")
    text = "g (float[N,64] x) => (float[N,16] y) { a = MatMul(x, v)  y = MatMul(a, w) }"
    v, w = normal(64, 64) / sizes[:, None] * sizes, normal(64, 16, seed=1) / sizes[:, None]
    model = load_float_model(path := models.save(tmp_path / "m.onnx", text, v=v, w=w))
    feeds = [{"x": x * sizes} for x in normal(20, 4, 64, seed=2)]
    assert len(bypass_outliers(model, feeds, tmp_path)) == 2
    assert snr(path, model, feeds) > 100


@pytest.mark.parametrize("at_once", [1, 3])
def test_dynamic_int8_in_parts_is_the_same_as_in_one_go(tmp_path, monkeypatch, at_once):
    text = """g (float[4,8] x) => (float[4,8] y, float[4,8] a) {
        a = MatMul(x, u)  r = Relu(a)  b = Gemm <transB = 1> (r, v, bias)
        c = MatMul(b, u)  d = MatMul(b, w)  e = Add(c, d)  f = Unsqueeze(e, one)
        all, last = LSTM <hidden_size = 2> (f, gates, state)  h = Squeeze(last, zero)
        i = Gemm(h, wide)  j = Add(i, e)  y = Gemm <transB = 1> (j, v)
    }"""
    shapes = {"u": (8, 8), "v": (8, 8), "w": (8, 8), "bias": (8,), "wide": (2, 8)}
    shapes |= {"gates": (1, 8, 8), "state": (1, 8, 2)}
    weights = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    path = models.save(tmp_path / "m.onnx", text, zero=np.array([0]), one=np.array([1]), **weights)
    feeds = [{"x": x} for x in normal(8, 4, 8, seed=9)]
    whole = onnx.load(to_dynamic_int8(source(path, feeds)).path)
    for module in (dynamic, ort_quantizer):
        monkeypatch.setattr(module, "LAYERS_AT_ONCE", at_once)
    parts = onnx.load(to_dynamic_int8(source(path, feeds)).path)

    def contents(model):
        nodes = Counter((n.op_type, n.name, *n.input, *n.output) for n in model.graph.node)
        return nodes, {w.name: to_array(w).tobytes() for w in model.graph.initializer}

    onnx.checker.check_model(parts, full_check=True)
    assert contents(parts) == contents(whole)
    assert {"MatMulInteger", "DynamicQuantizeLSTM"} < {node.op_type for node in parts.graph.node}
    assert snr(whole, parts, feeds) == 150


def test_static_int8_takes_an_opset_that_is_newer_than_the_int8_kernels(tmp_path):
    text = "g (float[4,8] x) => (float[4,8] y) { y = MatMul(x, w) }"
    path = models.save(tmp_path / "m.onnx", text, 28, 13, w=normal(8, 8))
    feeds = correlated((4, 8), 8)
    assert snr(path, to_static_int8(source(path, feeds)).path, feeds) > 25
