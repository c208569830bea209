import numpy as np
import onnx
import pytest

from host_tools.toolbox.comparing.comparison import compare
from host_tools.toolbox.coverage import quantizable_operators
from host_tools.toolbox.quantization import quantize, warnings_for
from host_tools.toolbox.speed import Speed
from sdk.bundle.manifest import Accuracy
from sdk.errors import ConversionError, InputError
from tests.host_tools.graph.models import files_in, model, noise, run, save_external
from tests.host_tools.toolbox.models import CUBE_SAMPLES, EXAMPLE, FASHION, cubes, saved
from tests.tools import edge, edge_json


def fates(result):
    return {row.operator: (row.count, row.reason) for row in result.operators}


def test_static_keeps_the_interface_and_says_what_stayed_in_float(tmp_path):
    path, original = tmp_path / "int8.onnx", onnx.load(EXAMPLE)
    result = quantize(EXAMPLE, path, mode="static", samples=FASHION, max_drop=3)
    assert (result.accuracy.verdict, result.accuracy.samples) == ("passed", 300)
    assert fates(result)["Conv"] == (4, None) and fates(result)["Gemm"] == (1, None)
    assert "not between convolutions" in fates(result)["GlobalAveragePool"][1]
    assert result.size == path.stat().st_size < result.size_before / 3
    written = onnx.load(path)
    for field in ("metadata_props", "ir_version", "producer_name"):
        assert getattr(written, field) == getattr(original, field)
    assert [each.version for each in written.opset_import] == [17]
    classes = run(path, {"image": FASHION["image"]})["scores"].argmax(1)
    assert (classes == FASHION["labels"]).mean() > 0.85


def test_dynamic_is_honoured_on_a_convolutional_model_and_points_to_static(tmp_path):
    result = quantize(EXAMPLE, tmp_path / "out.onnx", mode="dynamic")
    assert fates(result)["Gemm"] == (1, None) and "--mode static" in fates(result)["Conv"][1]
    assert result.accuracy.verdict == "unproven" and "--samples" in result.warnings[0]
    operators = {node.op_type for node in onnx.load(result.path).graph.node}
    assert "MatMulInteger" in operators and "ConvInteger" not in operators


@pytest.mark.full
def test_a_mode_that_cannot_apply_is_refused_and_not_swapped(tmp_path):
    with pytest.raises(ConversionError, match="no float32 MatMul, Gemm or LSTM"):
        quantize(cubes(), tmp_path / "out.onnx", mode="dynamic", samples=CUBE_SAMPLES)
    assert files_in(tmp_path) == []


def test_fp16_names_what_would_overflow_and_drops_the_judged_outputs(tmp_path):
    text = """g (float[1,64] x) => (int64[1,1] y) {
        h = MatMul(x, w) square = Mul(h, h) mean = ReduceMean<axes=[1]>(square) root = Sqrt(mean)
        scores = Div(h, root) y = ArgMax<axis=1>(scores) }"""
    source = save_external(model(text, w=noise(64, 64)), tmp_path / "in.onnx")
    samples = {"x": noise(16, 64) * 50}
    result = quantize(source, tmp_path / "out.onnx", mode="fp16", samples=samples)
    assert fates(result)["MatMul"] == (1, None) and "overflow" in fates(result)["Mul"][1]
    feeds = {"x": samples["x"][:1]}
    assert run(result.path, feeds) == run(source, feeds)


def test_an_inaccurate_result_is_written_only_on_request_and_layers_find_its_cause(tmp_path):
    # One loud channel, which the next layer ignores, takes all of the int8 range.
    w2, w3 = noise(8, 8, 3, 3, seed=2) / 8, noise(8, 8, 3, 3, seed=3) / 8
    w2[0] *= 300
    w3[:, 0] = 0
    source, path = saved(cubes(w2=w2, w3=w3), tmp_path / "in.onnx"), tmp_path / "out.onnx"
    with pytest.raises(ConversionError, match="inaccurate, so nothing was written"):
        quantize(source, path, mode="static", samples=CUBE_SAMPLES)
    assert files_in(tmp_path) == ["in.onnx"]

    np.savez(tmp_path / "s.npz", **CUBE_SAMPLES)
    options = ("--mode=static", "--samples", tmp_path / "s.npz", "--keep-inaccurate")
    said = edge("quantize", source, "-o", path, *options, status=1).stdout
    assert "Warning: The result is inaccurate" in said
    layers = compare(source, path, samples=CUBE_SAMPLES, layers=True).layers
    assert (layers.first_error.node, layers.suspects) == ("second_relu", ("second",))


@pytest.mark.parametrize(("after", "said"), [(2, "2.00x slower"), (1, "no faster"), (0.5, None)])
def test_a_result_that_is_not_faster_gets_a_warning(after, said):
    passed = Accuracy("passed", "snr", 40, None, 20, 8, 40)
    warnings = warnings_for(passed, Speed(1, after, 1 / after, 1), "static")
    assert [said in warning for warning in warnings] == ([True] if said else [])


@pytest.mark.parametrize(
    ("output", "options", "said"),
    [
        ("out.onnx", {"mode": "statik"}, "Did you mean 'static'"),
        ("out.onnx", {"mode": "static"}, "Add --samples"),
        ("out.onnx", {"mode": "fp16", "example_inputs": noise(2)}, "is for PyTorch"),
        ("out.onnx", {"mode": "fp16", "variants": ["onnx-int8"]}, "no option 'variants'"),
        ("out.tflite", {"mode": "fp16"}, "End it in .onnx"),
        ("in.onnx", {"mode": "fp16"}, "would change the input"),
    ],
)
def test_bad_requests_are_refused(tmp_path, output, options, said):
    with pytest.raises(InputError, match=said):
        quantize(saved(cubes(), tmp_path / "in.onnx"), tmp_path / output, **options)
    assert files_in(tmp_path) == ["in.onnx"]


def test_each_mode_lists_its_operators():
    modes = edge_json("quantize", "--list-ops")["modes"]
    assert "Conv" in modes["static"] and "Conv" not in modes["dynamic"]
    assert "Softmax" in modes["fp16"] and "TopK" not in modes["fp16"]
    assert quantizable_operators("dynamic") == {"dynamic": tuple(modes["dynamic"])}


def test_a_file_has_no_guard_so_batches_must_pass_and_its_range_is_said(tmp_path):
    text = "g (float[N,16] x) => (float[N,4] y) { a = MatMul(x, w) y = LpNormalization(a) }"
    embedder, path = model(text, w=noise(16, 4)), tmp_path / "int8.onnx"
    uneven = noise(300, 16, seed=1) * np.geomspace(1e-3, 1, 300, dtype="f")[:, None]
    with pytest.raises(ConversionError, match="in batches of 64"):
        quantize(embedder, path, mode="dynamic", samples={"x": uneven})
    even = np.sign(noise(300, 16, seed=1)) * np.linspace(0.9, 1, 16, dtype="f")
    notes = quantize(embedder, path, mode="static", samples={"x": even}).notes
    assert any("checked only for 'x' from -1.01 to 1.01" in note for note in notes)
