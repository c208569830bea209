"""Uses of operators that the converter takes only once they are restated."""

import numpy as np
import onnx_ir as ir
import pytest

from host_tools.converters.edgetpu.check import unmapped_operators
from host_tools.converters.tflite.graph import Graph
from host_tools.converters.tflite.lowering.operators import lower
from host_tools.converters.tflite.variants import to_tflite_fp32
from host_tools.graph.files.loading import load_model
from tests.host_tools.converters.tflite_models import answers, both_variants, snr_db, source_of
from tests.host_tools.graph.models import assert_same, run

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
BOTH_WAYS = ', direction="bidirectional"'
# Each layer's kind, options, inputs after the weights, and outputs.
LAYERS = [
    ("LSTM", "", "", '"", last'),
    ("LSTM", BOTH_WAYS, "", "every, last"),
    ("LSTM", ', direction="reverse"', "", '"", last'),
    ("LSTM", "", "", '"", "", cell'),
    ("LSTM", BOTH_WAYS, ', "", h, c', "every, last, cell"),
    ("LSTM", BOTH_WAYS + ", clip=0.7", ', lengths, h, "", P', "every, last, cell"),
    ("LSTM", ", input_forget=1", "", "every"),
    ("LSTM", ', activations=["HardSigmoid","Tanh","Relu"], activation_alpha=[0.3], '
             "activation_beta=[0.4]", "", "every"),
    ("GRU", "", "", '"", last'),
    ("GRU", BOTH_WAYS + ", linear_before_reset=1", ', "", h', "every, last"),
    ("GRU", ', direction="reverse"', ", lengths", "every, last"),
    ("RNN", ', activations=["Relu"]', ', "", h', '"", last'),
    ("RNN", BOTH_WAYS, "", "every, last"),
]  # fmt: skip


def layer(folder, kind, options, inputs, outputs, opset=17, batch=2):
    sides, rows = 1 + ("bidirectional" in options), 6 * GATES[kind]
    state = f"float[{sides},{batch},6]"
    shapes = {"every": f"float[5,{sides},{batch},6]", "last": state, "cell": state}
    taken = "".join(f", {state} {name}" for name in "hc" if name in inputs.split(", "))
    given = ", ".join(f"{shape} {name}" for name, shape in shapes.items() if name in outputs)
    text = f"""g (float[5,{batch},3] x{taken}) => ({given}) {{
        {outputs} = {kind}<hidden_size=6{options}>(x, W, R, B{inputs}) }}"""
    weights = {"W": (sides, rows, 3), "R": (sides, rows, 6), "B": (sides, 2 * rows)}
    more = {"P": (sides, 18), "lengths": np.int32([3, 5][:batch])}
    weights |= {name: value for name, value in more.items() if name in inputs}
    return source_of(folder, text, opset=opset, **weights)


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize("form", LAYERS, ids=" ".join)
def test_a_restated_recurrent_layer_answers_as_before(tmp_path, form, opset):
    source = layer(tmp_path, *form, opset=opset)
    lower(model := load_model(source.path))
    assert all(len(node.outputs) == 1 for node in model.graph if node.op_type in GATES)
    feeds = source.examples[0]
    assert_same(run(ir.to_proto(model), feeds), run(source.path, feeds))


@pytest.mark.parametrize(
    "form",
    [pytest.param(f, marks=() if f in LAYERS[:1] else pytest.mark.full) for f in LAYERS],
    ids=" ".join,
)
def test_a_recurrent_layer_converts(tmp_path, form):
    source = layer(tmp_path, *form)
    converted = to_tflite_fp32(source)
    assert_same(*answers(source, converted, source.calibration[5]))
    if form in LAYERS[:3]:
        assert len(Graph(converted.path).operators) < 16


@pytest.mark.full
@pytest.mark.parametrize("form", [LAYERS[0], LAYERS[4], LAYERS[8], LAYERS[9]], ids=" ".join)
def test_a_recurrent_layer_converts_to_int8(tmp_path, form):
    source = layer(tmp_path, *form, batch=1)
    _, int8 = both_variants(source)
    expected, found = answers(source, int8, source.examples[0])
    assert min(snr_db(expected[name], found[name]) for name in expected) > 20
    assert "FULLY_CONNECTED" not in [row.operator for row in unmapped_operators(int8.path)]


@pytest.mark.full
def test_the_steps_of_a_layer_share_its_weights(tmp_path):
    text = 'g (float[8,1,64] x) => (float[1,1,64] y) { "", y = GRU<hidden_size=64>(x, W, R) }'
    source = source_of(tmp_path, text, W=(1, 192, 64), R=(1, 192, 64))
    assert to_tflite_fp32(source).path.stat().st_size < 1.5 * source.path.stat().st_size


def test_a_linear_upsample_converts(tmp_path):
    text = """g (float[1,3,4,4] x) => (float[1,3,8,8] y, float[1,3,8,8] z) {
        y = Upsample<mode="linear">(x, scales)  z = Upsample(x, scales) }"""
    source = source_of(tmp_path, text, opset=9, scales=np.float32([1, 1, 2, 2]))
    assert_same(*answers(source, to_tflite_fp32(source), source.examples[0]))


@pytest.mark.full
def test_each_way_to_pick_the_nearest_pixel_converts(tmp_path):
    ways = [
        f'coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}"'
        for coordinates in ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners")
        for rounding in ("floor", "round_prefer_floor", "round_prefer_ceil")
    ]
    outputs = ", ".join(f"float[1,2,7,10] y{n}" for n in range(len(ways)))
    body = " ".join(f'y{n} = Resize<{way}>(x, "", "", sizes)' for n, way in enumerate(ways))
    text = f"g (float[1,2,3,4] x) => ({outputs}) {{ {body} }}"
    source = source_of(tmp_path, text, sizes=np.int64([1, 2, 7, 10]))
    assert_same(*answers(source, to_tflite_fp32(source), source.examples[0]))


@pytest.mark.parametrize("centred", [1, pytest.param(0, marks=pytest.mark.full)])
def test_nms_converts_even_where_boxes_are_empty(tmp_path, centred):
    text = """g (float[1,64,4] raw, float[1,1,64] scores) => (int64[K,3] kept)
    <int64[1] most = {64}, float[1] overlap = {0.02}> {
        boxes = Relu(raw)
        kept = NonMaxSuppression<center_point_box=%d>(boxes, scores, most, overlap) }"""
    source = source_of(tmp_path, text % centred)
    expected, found = answers(source, to_tflite_fp32(source), source.calibration[5])
    assert 1 < len(expected["kept"]) < 64
    assert_same(found, expected)
