import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from host_tools.converters.base import ConverterInput, NotApplicableError
from host_tools.converters.int8.static import to_static_int8
from host_tools.converters.tensorrt.check import unsupported
from host_tools.converters.tensorrt.engine import build_engine
from host_tools.converters.tensorrt.int8 import to_symmetric_int8
from host_tools.graph.checking.running import answers
from host_tools.graph.files.loading import load_model
from sdk.accuracy.replay.golden import worst_snr
from sdk.base.process import Child
from sdk.errors import ConversionError, InputError, UnavailableError
from sdk.hardware.targets import find_target
from tests.doubles.jetson import environment
from tests.host_tools.builder.models import normal, save
from tests.tools import ROOT

EXAMPLE = ROOT / "examples/fashion.onnx"
IMAGES = np.load(ROOT / "examples/fashion.npz")["image"]
SAMPLES = [{"image": image[None]} for image in IMAGES[:32]]


def parse(graph, opset=17):
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "com.example" : 1]>'
    return onnx.parser.parse_model(header + graph)


def source(path, folder, samples):
    folder.mkdir()
    return ConverterInput(path, (), (), samples, samples, find_target("jetson"), folder)


@pytest.fixture
def jetson(monkeypatch):
    def become(*arguments, **options):
        for name, value in environment(*arguments, favour_fp16=False, **options).items():
            monkeypatch.setenv(name, value)

    return become


@pytest.mark.parametrize(
    ("version", "precision"), [("11", "fp16"), ("10.3", "fp32"), ("8.6", "int8"), ("11", "int8")]
)
def test_an_engine_file_gives_the_models_answers(tmp_path, jetson, version, precision):
    jetson(version)
    said, path = [], tmp_path / "model.engine"
    built = build_engine(EXAMPLE, path, precision=precision, samples=SAMPLES, progress=said.append)
    assert (built.gpu, built.shapes) == ("Orin", "image (1 to 8, 1, 28, 28)")
    assert built.tensorrt.startswith(version) and f"{precision} TensorRT engine" in said[-1]
    assert (b'"fp16": true' in path.read_bytes()) == (precision == "fp16")
    with Child() as child:
        scores = child.call("sdk:infer", str(path), IMAGES[100:108], timeout=120)
    expected = onnxruntime.InferenceSession(EXAMPLE).run(None, {"image": IMAGES[100:108]})[0]
    assert np.std(scores - expected) < 0.05 * np.std(expected)


@pytest.mark.parametrize("version", ["8.5", "8.6"])
def test_tensorrt_8_is_held_to_fp32_only_where_the_file_has_it(tmp_path, jetson, version):
    """The fp16 parts start at a cast and at a table of weights. One constant needs fp32."""
    jetson(version)
    graph = """g (float[1,2] x, int64[1] row) => (float[1,2] y)
        <float[2,2] table = {1, 2, 3, 4}, float[2] bias = {1, 1}, float big = {1e8}> {
        found = Gather(table, row)  a = Neg(found)  b = Add(x, bias)  c = Sub(a, b)
        large = Mul(c, big)  small = Div(large, big)  d = Abs(small)  y = Relu(d) }"""
    onnx.save(parse(graph), tmp_path / "model.onnx")
    samples = [{"x": np.ones((1, 2), np.float32), "row": np.array([1])}]
    engine = tmp_path / "model.engine"
    build_engine(tmp_path / "model.onnx", engine, precision="fp16", samples=samples)
    how_built = json.loads(engine.read_bytes()[4:].partition(b"\n")[0])
    assert how_built["kept_fp32"] == ["Constant", "Mul", "Div"]


def test_refusals_leave_no_file(tmp_path, jetson):
    output = tmp_path / "model.engine"
    with pytest.raises(InputError, match="--samples"):
        build_engine(EXAMPLE, output, precision="int8")
    with pytest.raises(InputError, match="Did you mean 'image'"):
        build_engine(EXAMPLE, output, example_shapes={"imag": [(1, 1, 28, 28)]})
    jetson(gpu=None)
    with pytest.raises(UnavailableError, match=r"NO_DEVICE.* Run: "):
        build_engine(EXAMPLE, output)
    jetson()
    onnx.save(parse("g (float[2,2] x) => (float y) { y = Det(x) }"), tmp_path / "det.onnx")
    with pytest.raises(ConversionError, match="op: Det"):
        build_engine(tmp_path / "det.onnx", output, precision="fp32")
    onnx.save(parse("g (int32[2] x) => (int32[2] y) { y = Neg(x) }"), tmp_path / "whole.onnx")
    with pytest.raises(ConversionError, match=r"cannot be converted to fp16: .*--precision fp32"):
        build_engine(tmp_path / "whole.onnx", output)
    assert not output.exists()


def test_symmetric_int8_has_the_form_that_tensorrt_fuses(tmp_path):
    model = parse("""g (float[1,4,6,6] x) => (float[1,4,6,6] y) {
        a = Conv(x, w)  r = Relu(a)  b = Conv(r, v, bias)  s = Add(r, b)  y = Softmax(s) }""")
    random = np.random.default_rng(0)
    for name, shape in (("w", (4, 4, 1, 1)), ("v", (4, 4, 1, 1)), ("bias", (4,))):
        weight = random.normal(0, 0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, path := tmp_path / "in.onnx")
    samples = [{"x": random.random((1, 4, 6, 6), np.float32)} for _ in range(8)]
    first, second = (to_symmetric_int8(source(path, tmp_path / name, samples)) for name in "ab")
    assert first.path.read_bytes() == second.path.read_bytes()
    onnx.checker.check_model(first.path, full_check=True)
    result = load_model(first.path)
    assert unsupported(result) == []
    before = {node.op_type: [n.op_type for n in node.predecessors()] for node in result.graph}
    assert before["Relu"] == ["Conv"]
    assert before["Conv"] == ["DequantizeLinear"] * 2
    assert before["Add"] == ["DequantizeLinear", "Conv"]
    found, expected = (
        onnxruntime.InferenceSession(file).run(None, samples[0])[0] for file in (first.path, path)
    )
    np.testing.assert_allclose(found, expected, atol=0.01)

    for_cpu = to_static_int8(source(path, tmp_path / "cpu", samples))
    assert "zero point of 0" in unsupported(load_model(for_cpu.path))[0]
    with pytest.raises(NotApplicableError, match="--samples"):
        to_symmetric_int8(source(path, tmp_path / "none", []))


@pytest.mark.parametrize(
    ("beta", "shape"), [(0.5, (6,)), (1.0, (1, 6)), (2.0, (4, 1)), (1.0, (1,))]
)
def test_symmetric_int8_keeps_any_bias_of_a_gemm(tmp_path, beta, shape):
    text = f"g (float[4,8] x) => (float[4,6] y) {{ y = Gemm <beta = {beta}> (x, w, bias) }}"
    path = save(tmp_path / "m.onnx", text, w=normal(8, 6), bias=5 + normal(*shape))
    samples = [{"x": x} for x in normal(8, 4, 8, seed=1)]
    result = to_symmetric_int8(source(path, tmp_path / "work", samples)).path
    # Unfused, since this processor's int8 products may saturate.
    found, expected = (answers(load_model(file), samples) for file in (result, path))
    assert worst_snr(expected, found)[0] > 30


def test_symmetric_int8_copes_with_shared_tensors_and_dead_channels(tmp_path):
    text = """g (float[4,8] x) => (float[4,8] y, float[4,8] a) {
        a = MatMul(x, u)  b = Gemm(a, dead, bias)  c = MatMul(b, u)  d = Gemm(b, v, bias)
        y = Sum(a, c, d) }"""
    dead = normal(8, 8, seed=2) * np.array([0, 1e-9, *[1] * 6], np.float32)
    weights = {"u": normal(8, 8), "v": normal(8, 8, seed=3), "dead": dead, "bias": 5 + normal(8)}
    path = save(tmp_path / "m.onnx", text, **weights)
    samples = [{"x": x} for x in normal(8, 4, 8, seed=1)]
    result = to_symmetric_int8(source(path, tmp_path / "work", samples)).path
    onnx.checker.check_model(result, full_check=True)
    graph = load_model(result).graph
    read = Counter(node.inputs[0].name for node in graph if node.op_type == "QuantizeLinear")
    assert (read["b"], read["u"], read["bias"]) == (2, 1, 0)
    steps = [graph.initializers[f"{name}_scale"].const_value.numpy() for name in ("a", "dead")]
    assert (np.abs(weights["bias"] / (steps[0] * steps[1])) < 2**31).all()
    found, expected = (answers(load_model(file), samples) for file in (result, path))
    assert worst_snr(expected, found)[0] > 30


def test_the_static_check_names_each_obstacle_once():
    model = parse(
        """g (float[1,1,4,4] x, int64 axis, string[1] text, bool c)
        => (float[1,1] y, string[1] text) {
        a = Gelu(x)  b = CumSum(a, axis)  p, where = MaxPool<kernel_shape = [1, 1]>(b)
        q = com.example.Magic(p)  first = Det(q)
        y = If(c) <then_branch = t () => (float[1,1] d) { d = Det(q) },
                   else_branch = e () => (float[1,1] n) { n = Neg(first) }> }""",
        opset=20,
    )
    assert unsupported(load_model(model)) == [
        "'text' is str, which TensorRT cannot take or give",
        "Gelu needs a later TensorRT than JetPack 5's 8.5 ('Gelu_0')",
        "CumSum needs a constant 'axis' ('CumSum_1')",
        "MaxPool cannot give its indices ('MaxPool_2')",
        "com.example.Magic needs a TensorRT plugin ('Magic_3')",
        "Det is not supported ('Det_4' and 1 more)",
    ]
    assert unsupported(load_model(EXAMPLE)) == []


def test_the_static_check_names_cast_like_and_what_fails_in_fp16():
    model = parse(
        """g (float[1,4] x, float16[1,4] h) => (float16[1,4] y) {
        fine = Mean(x, x)  wrong = Mean(h, h)  y = CastLike(fine, wrong) }"""
    )
    assert unsupported(load_model(model)) == [
        "Mean must be in fp32 ('Mean_1')",
        "CastLike needs a later TensorRT than JetPack 5's 8.5 ('CastLike_2')",
    ]


def test_the_static_check_knows_what_must_be_constant_or_positive():
    model = parse(
        """g (float[1,4] x, int64[1] k) => (float[1,?] y) <float scale = {0}, int16 zero = {0}> {
        q = QuantizeLinear(x, scale, zero)  y, places = TopK(x, k) }""",
        opset=21,
    )
    count, scale, zero = unsupported(load_model(model))
    assert "TopK needs a constant 'K'" in count
    assert "scales above zero" in scale and "must be int8" in zero
