"""The oracle is ONNX's reference evaluator: unlike ONNX Runtime, it really computes in fp16."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from host_tools.converters.base import ConverterInput, NotApplicableError
from host_tools.converters.fp16.conversion import to_fp16
from sdk.hardware.targets import find_target
from tests.tools import ROOT

NORM = """g (float[1,4] x) => (float[1,4] y) {
    r = Relu(x)  s = Mul(r, r)  m = ReduceMean(s)  q = Sqrt(m)  n = Div(r, q)  y = Abs(n) }"""


def convert(folder, graph, samples, real=True, opset=17):
    path = graph
    if isinstance(graph, str):
        path = folder / "in.onnx"
        header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
        onnx.save(onnx.parser.parse_model(header + graph), path)
    (folder / "out").mkdir()
    target = find_target("jetson")
    converted = to_fp16(
        ConverterInput(path, (), (), samples * real, samples, target, folder / "out")
    )
    onnx.checker.check_model(converted.path, full_check=True)
    expected, found = (
        onnxruntime.InferenceSession(file).run(None, samples[0]) for file in (path, converted.path)
    )
    for before, after in zip(expected, found, strict=True):
        assert after.dtype == before.dtype
        np.testing.assert_allclose(after, before, rtol=1e-2, atol=2e-2)
    return converted


def in_fp16(converted):
    graph = onnx.load(converted.path).graph
    halves = {v.name for v in graph.value_info if v.type.tensor_type.elem_type == 10}
    return [
        node.op_type for node in graph.node if node.op_type != "Cast" and node.output[0] in halves
    ]


def really_run(converted, x):
    return ReferenceEvaluator(str(converted.path)).run(None, {"x": x})[0]


def full(value, shape=(1, 4)):
    return np.full(shape, value, np.float32)


@pytest.mark.parametrize("seen", [300, 1])
def test_a_normalization_does_not_overflow(tmp_path, seen):
    converted = convert(tmp_path, NORM, [{"x": full(seen)}])
    np.testing.assert_allclose(really_run(converted, full(300)), 1)
    assert {"Relu", "Abs"} <= set(in_fp16(converted))
    assert "Mul_1, ReduceMean_2" in converted.notes[0]
    names = [node.name for node in onnx.load(converted.path).graph.node]
    assert len(set(names)) == len(names) and all(names)


def test_any_sample_that_overflows_counts(tmp_path):
    graph = "g (float[1,4] x) => (float[1,4] y) { r = Relu(x)  e = Exp(r)  l = Log(e)  y = Neg(l) }"
    converted = convert(tmp_path, graph, [{"x": full(1)}, {"x": full(20)}, {"x": full(2)}])
    assert in_fp16(converted) == ["Relu", "Neg"]
    np.testing.assert_allclose(really_run(converted, full(20)), -20)


def test_an_epsilon_still_guards_a_blank_input(tmp_path):
    graph = """g (float[1,4] x) => (float[1,4] y) <float eps = {1e-12}> {
        r = Relu(x)  n = ReduceL2(r)  c = Clip(n, eps)  s = Shape(r)  e = Expand(c, s)
        y = Div(r, e) }"""
    converted = convert(tmp_path, graph, [{"x": full(1)}])
    assert really_run(converted, full(0)).tolist() == [[0] * 4]


def test_a_weight_beyond_fp16_stays_whole(tmp_path):
    graph = """g (float[1,4] x) => (float[1,4] y) <float big = {1e8}> {
        m = Mul(x, big)  d = Div(m, big)  y = Relu(d) }"""
    converted = convert(tmp_path, graph, [{"x": full(0)}])
    np.testing.assert_allclose(really_run(converted, full(1e-4)), 1e-4, rtol=1e-2)
    assert in_fp16(converted) == ["Relu"]


def test_an_operator_that_squares_inside_is_kept(tmp_path):
    graph = "g (float[1,4] x) => (float[1,1] y) { r = Relu(x)  y = ReduceL2(r) }"
    assert really_run(convert(tmp_path, graph, [{"x": full(300)}]), full(300)) == 600


def test_sizes_branches_and_integers_keep_their_types(tmp_path):
    graph = """g (float[1,1,N,2] x, bool c) => (float[1,1,M,4] big, float[1,1,N,2] r,
            int64[1,1,N,1] best, float[1,1,N,2] chosen, float[4] sizes, float[1,1,N,2] x)
        <float[4] scales = {1, 1, 2, 2}> {
        r = Relu(x)  big = Resize(r, "", scales)  best = ArgMax<axis = 3>(r)
        s = Shape(r)  f = Cast<to = 1>(s)  sizes = Mul(f, scales)
        chosen = If(c) <then_branch = a () => (float[1,1,N,2] t) { t = Neg(r) },
                        else_branch = b () => (float[1,1,N,2] e) { e = Abs(r) }> }"""
    x = np.tile(np.float32([1, 2]), (1, 1, 2049, 1))
    converted = convert(tmp_path, graph, [{"x": x, "c": np.array(True)}])
    assert in_fp16(converted) == ["Relu", "Resize"]


WEIGHTS = """<float[1] one = {1}, float[1,1] b = {1}, float[1,1,1] h = {0}, int32[1] lengths = {1},
    float[1,1,1] w1 = {1}, float[1,3,1] w3 = {1, 1, 1}, float[1,4,1] w4 = {1, 1, 1, 1}>"""


@pytest.mark.parametrize(
    ("shape", "step", "halved"),
    [
        ((1, 1, 4), "InstanceNormalization(r, one, one)", False),
        ((1, 1), "Mean(r, r)", False),
        ((1, 1), "Gemm<alpha = 2.0>(r, b)", False),
        ((1, 1), "Gemm<beta = 2.0>(r, b, one)", False),
        ((1, 1), "Gemm<alpha = 1.0, beta = 0.0>(r, b)", True),
        ((1, 1, 1), 'GRU<hidden_size = 1>(r, w3, w3, "", "", h)', False),
        ((1, 1, 1), 'RNN<hidden_size = 1>(r, w1, w1, "", lengths, h)', False),
        ((1, 1, 1), 'LSTM<hidden_size = 1>(r, w4, w4, "", "", h)', False),
        ((1, 1, 1), 'LSTM<hidden_size = 1>(r, w4, w4, "", "", h, h)', True),
    ],
)
def test_what_tensorrt_mishandles_in_fp16_stays_in_fp32(tmp_path, shape, step, halved):
    graph = f"""g (float{list(shape)} x) => (float[1,N] y) {WEIGHTS} {{
        r = Relu(x)  s = {step}  y = Flatten(s) }}"""
    x = np.linspace(1, 2, np.prod(shape), dtype=np.float32).reshape(shape)
    converted = convert(tmp_path, graph, [{"x": x}])
    kind = step.replace("<", "(").partition("(")[0]
    assert in_fp16(converted) == ["Relu", *[kind] * halved, "Flatten"]


def test_all_that_follows_a_final_selection_stays_in_fp32(tmp_path):
    graph = """g (float[1,4000] x) => (float[1,2] y) <int64[1] k = {1}> {
        r = Relu(x)  best, place = TopK(r, k)  kind = Cast<to = 1>(place)
        y = Concat<axis = 1>(best, kind) }"""
    x = full(0, (1, 4000))
    x[0, 3001] = 1
    converted = convert(tmp_path, graph, [{"x": x}])
    assert in_fp16(converted) == ["Relu"]
    assert really_run(converted, x).tolist() == [[1, 3001]]


@pytest.mark.parametrize(
    ("step", "expected"),
    [("Mul(r, ten)", 65504 / 20), ("Mul(r, r)", 64), ("Exp(r)", 4), ("ReduceL2(r)", 64)],
)
def test_inputs_can_grow_by_the_headroom_without_overflow(tmp_path, step, expected):
    graph = f"g (float[1,1] x) => (float[1,1] y) <float ten = {{10}}> {{ r = Relu(x) y = {step} }}"
    converted = convert(tmp_path, graph, [{"x": full(seen, (1, 1))} for seen in (1, 2, 0)])
    assert converted.headroom == pytest.approx(expected)
    assert np.isfinite(really_run(converted, full(1.999 * expected, (1, 1))))


def test_token_ids_have_no_headroom(tmp_path):
    graph = """g (int64[1] x) => (float[1] y) <float[2] table = {1, 2}> {
        e = Gather(table, x)  y = Relu(e) }"""
    assert convert(tmp_path, graph, [{"x": np.array([1])}]).headroom is None


def test_an_empty_tensor_and_an_old_opset_convert(tmp_path):
    graph = "g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }"
    assert in_fp16(convert(tmp_path, graph, [{"x": full(0, (0, 4))}], opset=7)) == ["Relu"]


@pytest.mark.parametrize(
    ("graph", "x", "reason"),
    [
        ("g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }", full(1e6), "overflow"),
        ("g (int64[1] x) => (int64[1] y) { y = Neg(x) }", np.array([1]), "no float32 operator"),
    ],
)
def test_a_model_that_cannot_gain_says_why(tmp_path, graph, x, reason):
    with pytest.raises(NotApplicableError, match=reason):
        convert(tmp_path, graph, [{"x": x}])


def test_the_example_halves_and_repeats(tmp_path):
    model = ROOT / "examples/fashion.onnx"
    samples = [{"image": np.load(ROOT / "examples/fashion.npz")["image"][:4]}]
    for name in "ab":
        (tmp_path / name).mkdir()
    first, second = (convert(tmp_path / name, model, samples, real=False) for name in "ab")
    assert first.path.read_bytes() == second.path.read_bytes()
    assert first.path.stat().st_size < 0.55 * model.stat().st_size
    assert "--samples" in first.notes[-1]
    assert onnx.load(first.path).metadata_props == onnx.load(model).metadata_props
