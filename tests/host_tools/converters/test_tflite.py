import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from host_tools.converters.base import NotApplicableError
from host_tools.converters.edgetpu.check import unmapped_operators
from host_tools.converters.tflite.binding import bind
from host_tools.converters.tflite.check import unconvertible
from host_tools.converters.tflite.graph import Graph
from host_tools.converters.tflite.interface import describe
from host_tools.converters.tflite.variants import to_tflite_fp32, to_tflite_int8
from host_tools.graph.files.loading import load_model
from sdk.errors import ConversionError
from tests.host_tools.converters.tflite_models import (
    answers,
    both_variants,
    following,
    snr_db,
    source_of,
    tensor,
    write_tflite,
)

# Hard swish in its three spellings, a squeeze-and-excite gate, and a padded pool.
MOBILE_BLOCK = """
g (float[N,4,16,16] x) => (float[N,8] y)
<float three = {3}, float zero = {0}, float six = {6}> {
    a = Conv<pads=[1,1,1,1]>(x, w1, b1)
    positive = Relu(a)
    pooled = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(positive)
    b = Conv(pooled, w2, b1)
    shifted = Add(b, three)  clipped = Clip(shifted, zero, six)
    product = Mul(b, clipped)  first = Div(product, six)
    c = Conv<group=8, pads=[1,1,1,1]>(first, w3, b1)
    second = HardSwish(c)
    mean = GlobalAveragePool(second)
    d = Conv(mean, w4, b1)  gate = HardSigmoid(d)  gated = Mul(second, gate)
    e = Conv(gated, w5, b1)  slope = HardSigmoid<alpha=0.16666667>(e)  third = Mul(e, slope)
    f = GlobalAveragePool(third)
    y = Flatten(f)
}"""


@pytest.fixture(scope="module")
def mobile(tmp_path_factory):
    pointwise = dict.fromkeys(["w2", "w4", "w5"], (8, 8, 1, 1))
    folder = tmp_path_factory.mktemp("mobile")
    source = source_of(folder, MOBILE_BLOCK, w1=(8, 4, 3, 3), w3=(8, 1, 3, 3), b1=(8,), **pointwise)
    return source, *both_variants(source)


def kinds(converted):
    graph = Graph(converted.path)
    return {graph.kind(operator): graph.code(operator).version for operator in graph.operators}


def test_a_mobile_block_keeps_its_answers_for_any_batch(mobile):
    source, fp32, int8 = mobile
    for rows in (1, 5):
        x = np.random.default_rng(rows).uniform(-3, 3, (rows, 4, 16, 16)).astype(np.float32)
        for converted, least_db in ((fp32, 100), (int8, 30)):
            expected, found = answers(source, converted, {"x": x})
            assert snr_db(expected["y"], found["y"]) > least_db


def test_a_mobile_block_is_all_integer_and_fit_for_the_edge_tpu(mobile):
    _, fp32, int8 = mobile
    graph = Graph(int8.path)
    assert {graph.dtype(index) for index in range(len(graph.tensors))} == {"int8", "int32"}
    assert unmapped_operators(int8.path) == []
    assert kinds(int8).items() >= {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "PAD": 2}.items()
    assert not kinds(fp32).keys() & {"RELU_0_TO_1", "PADV2"}


def test_the_same_source_gives_the_same_bytes_and_is_left_alone(mobile):
    source, *first = mobile
    before = source.path.read_bytes()
    for old, new in zip(first, both_variants(source), strict=True):
        assert old.path.read_bytes() == new.path.read_bytes()
    assert source.path.read_bytes() == before


def test_a_detectors_split_and_concat_keep_fixed_shapes_for_the_edge_tpu(tmp_path):
    text = """g (float[1,3,8,8] x) => (float[1,8,64] y)
    <int64[2] halves = {4,4}, int64[3] flat = {1,8,64}> {
        a = Conv<pads=[1,1,1,1]>(x, w)  s = Sigmoid(a)  b = Mul(a, s)
        left, right = Split<axis=1>(b, halves)
        pooled = MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(right)
        c = Concat<axis=1>(left, pooled)  d = Conv(c, v)  y = Reshape(d, flat) }"""
    source = source_of(tmp_path, text, w=(8, 3, 3, 3), v=(8, 8, 1, 1))
    _, int8 = both_variants(source)
    assert unmapped_operators(int8.path) == []
    expected, found = answers(source, int8, source.examples[0])
    assert snr_db(expected["y"], found["y"]) > 30


def test_a_clamp_still_clamps_in_int8_beyond_what_calibration_saw(tmp_path):
    source = source_of(tmp_path, "g (float[1,64] x) => (float[1,64] y) { y = HardSigmoid(x) }")
    _, int8 = both_variants(source)
    x = np.linspace(-30, 30, 64, dtype=np.float32)[None] ** 3 / 900
    expected, found = answers(source, int8, {"x": x})
    np.testing.assert_allclose(found["y"], expected["y"], atol=0.01)
    assert "MINIMUM" not in kinds(int8)


def test_inputs_and_outputs_of_one_shape_are_matched_by_name(tmp_path):
    text = """g (float[1,4] b, float[1,4] "a:0") => (float[1,4] z, float[1,4] "m@1/x") {
        z = Sub(b, "a:0")  "m@1/x" = Add(b, "a:0") }"""
    source = source_of(tmp_path, text)
    feeds = {"b": np.float32([[2, 1, 0, -1]]), "a:0": np.float32([[1, -1, 2, 0.5]])}
    for converted in both_variants(source):
        _, found = answers(source, converted, feeds)
        assert list(found) == ["z", "m@1/x"]
        np.testing.assert_allclose(found["z"], [[1, 2, -2, -1.5]], atol=0.06)
        np.testing.assert_allclose(found["m@1/x"], [[3, 0, 2, -0.5]], atol=0.06)
        assert [spec.name for spec in describe(converted.path).inputs] == ["b", "a:0"]


def test_a_layout_that_shapes_cannot_tell_is_found_from_blank_examples(tmp_path):
    text = "g (float[1,4,4,4] x) => (float[1,4,4,4] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    source = source_of(tmp_path, text, w=(4, 4, 3, 3))
    blank = [{"x": np.zeros((1, 4, 4, 4), np.float32)}]
    converted = to_tflite_fp32(replace(source, examples=blank))
    assert converted.input_bindings[0].axes == (0, 2, 3, 1)
    expected, found = answers(source, converted, source.examples[0])
    assert snr_db(expected["y"], found["y"]) > 100


def test_integers_and_scalars_keep_their_types_and_float_remains_are_named(tmp_path):
    text = """g (int64[1,3] ids, float gain) => (int64[1,3] best, float[1,3,8] y, float total) {
        rows = Gather(table, ids)  waves = Sin(rows)  y = Mul(waves, gain)
        best = ArgMax<axis=2, keepdims=0>(rows)  total = ReduceSum<keepdims=0>(y) }"""
    source = source_of(tmp_path, text, table=(6, 8))
    feeds = [{**row, "ids": np.abs(row["ids"])} for row in source.calibration]
    source = replace(source, calibration=feeds, examples=feeds[:3])
    fp32, int8 = both_variants(source)
    expected, found = answers(source, fp32, feeds[5])
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-5, strict=True)
    assert int8.notes[0] == "These operators stay in float: 1 SIN."
    assert "SIN" in [row.operator for row in unmapped_operators(int8.path)]


# The scores and boxes are outputs too, as in a build. Each tail makes `y` of them, and of `x`.
DETECTOR = """
g (float[1,4,6,6] x, float[1] zoom) => (float[1,8,36] scores, float[1,36,4] boxes, float[?,?,?] y)
<int64[3] by_class = {1,8,36}, int64[3] by_side = {1,4,36}, int64[2] flat = {1,288},
 int64[1] k = {3}, int64[1] one = {1}, int64[1] last = {2}, int64 cells = {36}, float side = {640},
 float iou = {0.5}>
{   a = Conv(x, ws)  b = Sigmoid(a)  scores = Reshape(b, by_class)
    c = Conv(x, wb)  d = Sigmoid(c)  e = Mul(d, side)  f = Reshape(e, by_side)
    boxes = Transpose<perm=[0,2,1]>(f)
    %s }"""
TAILS = {
    "TopK": """all = Reshape(scores, flat)  best, place = TopK(all, k)
        cell = Mod(place, cells)  row = Squeeze(cell)  found = Gather<axis=1>(boxes, row)
        class = Div(place, cells)  kind = Cast<to=1>(class)  zoomed = Mul(found, zoom)
        p = Unsqueeze(best, last)  q = Unsqueeze(kind, last)  y = Concat<axis=2>(zoomed, p, q)""",
    "ArgMin": """worst = ArgMin<axis=1>(scores)  kind = Cast<to=1>(worst)
        pixels = Reshape(x, by_side)  moved = Add(kind, pixels)  y = Mul(moved, zoom)""",
    # The two runtimes' NMS order equal scores differently, so these are made to differ.
    "NMS": """top = ReduceMax<axes=[1]>(scores)  untied = Add(top, ramp)
        picked = NonMaxSuppression(boxes, untied, k, iou)
        column = Gather<axis=1>(picked, last)  row = Squeeze(column, one)
        found = Gather<axis=1>(boxes, row)  y = Mul(found, zoom)""",
}


@pytest.mark.parametrize("kind", ["TopK", "ArgMin", pytest.param("NMS", marks=pytest.mark.full)])
def test_int8_gives_the_originals_selection_of_its_own_scores(tmp_path, kind):
    text, ramp = DETECTOR % TAILS[kind], np.arange(36, dtype=np.float32) / 1e6
    source = source_of(tmp_path, text, ws=(8, 4, 1, 1), wb=(4, 4, 1, 1), ramp=ramp)
    _, int8 = both_variants(source)
    cut = onnx.utils.Extractor(onnx.load(source.path))
    ending = cut.extract_model(["x", "zoom", "scores", "boxes"], ["y"]).SerializeToString()
    for feeds in source.calibration[:4]:
        expected, found = answers(source, int8, feeds)
        assert 25 < snr_db(expected["scores"], found["scores"]) < 70
        judged = {name: found[name] for name in ("scores", "boxes")}
        [selected] = onnxruntime.InferenceSession(ending).run(None, feeds | judged)
        np.testing.assert_allclose(found["y"], selected, rtol=1e-6, strict=True)
    assert "CONV_2D" not in [row.operator for row in unmapped_operators(int8.path)]


@pytest.mark.parametrize(
    "ending",
    [
        "boxes = Mul(b, side)  y = Concat<axis=1>(boxes, scores)",
        pytest.param("c = Concat<axis=1>(b, scores)  y = Mul(c, sides)", marks=pytest.mark.full),
    ],
)
def test_int8_scores_do_not_share_the_scale_of_the_boxes(tmp_path, ending):
    text = f"""g (float[1,4,6,6] x) => (float[1,8,6,6] y) <float side = {{640}}> {{
        a = Conv(x, wb)  b = Sigmoid(a)  s = Conv(x, ws)  scores = Sigmoid(s)  {ending} }}"""
    sides = np.float32([640] * 4 + [1] * 4).reshape(8, 1, 1)
    source = source_of(tmp_path, text, ws=(4, 4, 1, 1), wb=(4, 4, 1, 1), sides=sides)
    _, int8 = both_variants(source)
    expected, found = answers(source, int8, source.examples[0])
    assert snr_db(expected["y"][:, 4:], found["y"][:, 4:]) > 30
    assert "CONV_2D" not in [row.operator for row in unmapped_operators(int8.path)]


def test_a_batch_whose_rows_meet_is_refused(tmp_path):
    text = "g (float[N,4] x) => (float[N,4] y) { m = ReduceMax<axes=[0]>(x)  y = Add(x, m) }"
    with pytest.raises(ConversionError, match=r"one row at a time.*--shape x=1x4"):
        to_tflite_fp32(source_of(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }", "--shape x=SIZEx3xSIZExSIZE"),
        ("(float[A] a, float[B] b) => (float[C] y) { y = Concat<axis=0>(a, b) }", "--shape b=SIZE"),
        (
            "(float[2] x) => (float[2] y) { s = SequenceConstruct(x)"
            "  y = ConcatFromSequence<axis=0>(s) }",
            "SequenceConstruct has no TFLite equivalent",
        ),
    ],
)
def test_what_cannot_be_converted_is_named_before_and_when_converting(tmp_path, text, cause):
    source = source_of(tmp_path, f"g {text}")
    assert cause in " ".join(unconvertible(load_model(source.path)))
    with pytest.raises(NotApplicableError, match=cause):
        to_tflite_fp32(source)


def test_a_convertible_model_has_no_findings(mobile):
    assert unconvertible(load_model(mobile[0].path)) == []


def test_a_use_of_an_operator_that_the_converter_refuses_is_named(tmp_path):
    text = """g (float[1,1,4,4] x) => (float[1,1,3,3] y) {
        y = LpPool<kernel_shape=[2,2], p=0>(x) }"""
    with pytest.raises(ConversionError, match=r"LpPool|LPPOOL"):
        to_tflite_fp32(source_of(tmp_path, text))


def test_a_broken_graph_from_the_converter_is_refused(tmp_path):
    text = """g (float[1,2,4,4,4] x) => (float[1,2,2,2,2] y) {
        y = MaxPool<kernel_shape=[2,2,2], strides=[2,2,2]>(x) }"""
    with pytest.raises(ConversionError, match="MaxPool"):
        to_tflite_fp32(source_of(tmp_path, text))


def test_a_file_that_computes_something_else_is_refused(tmp_path):
    source = source_of(tmp_path, "g (float[1,8] x) => (float[1,8] y) { y = Relu(x) }")
    x, y = (tensor(name, (1, 8), "float32") for name in "xy")
    with pytest.raises(ConversionError, match="does not give the model's output 'y'"):
        bind(source, write_tflite(tmp_path / "other", "TANH", [x], y))


def test_int8_without_samples_asks_for_them(mobile):
    source, fp32, _ = mobile
    with pytest.raises(NotApplicableError, match="--samples"):
        to_tflite_int8(replace(following(source, tflite_fp32=fp32), calibration=[]))


def test_samples_with_nan_are_refused(mobile):
    source, fp32, _ = mobile
    broken = [{"x": np.full((1, 4, 16, 16), np.nan, np.float32)}]
    with pytest.raises(ConversionError, match="'x' holds NaN"):
        to_tflite_int8(replace(following(source, tflite_fp32=fp32), calibration=broken))


def test_a_missing_extra_gives_the_install_command(mobile, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.tools", None)
    with pytest.raises(NotApplicableError, match=r"pip install '\.\[host,tflite\]'"):
        to_tflite_fp32(following(mobile[0]))
