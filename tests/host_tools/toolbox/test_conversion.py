import numpy as np
import pytest

import sdk
from host_tools.converters.tflite.interface import describe
from host_tools.toolbox.comparing.comparison import compare
from host_tools.toolbox.conversion import convert
from sdk.base.process import Child
from sdk.errors import ConversionError, InputError, UnavailableError
from sdk.interface import TensorSpec
from tests.doubles import coral, jetson
from tests.host_tools.graph.models import assert_same, files_in, model, noise, run
from tests.host_tools.toolbox.models import CUBE_SAMPLES, cubes, saved
from tests.tools import edge

BATCH = {"x": CUBE_SAMPLES["x"][:3]}


def become(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


def infer(path, feeds):
    return sdk.load(path).infer(feeds)


def assert_loads_as_the_original(path, share):
    """In a new process, which is the only kind that sees a double."""
    with Child() as child:
        found = child.call(infer, path, BATCH, timeout=120)["y"]
    expected = run(cubes(), BATCH)["y"]
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert (found - expected).std() < share * expected.std()


def test_an_int8_tflite_file_loads_with_the_originals_names_layout_and_types(int8_tflite):
    assert sdk.load(int8_tflite.path).inputs == (TensorSpec("x", "float32", ("N", 8, 8, 8)),)
    assert_loads_as_the_original(int8_tflite.path, 0.1)
    stored = int8_tflite.stored[0]
    assert (stored.tensor, stored.axes) == (TensorSpec("x", "int8", (1, 8, 8, 8)), (0, 2, 3, 1))
    assert int8_tflite.accuracy.verdict == "passed" and stored.scale > 0


@pytest.mark.full
def test_the_command_keeps_names_hides_judged_tensors_and_prints_the_mapping(tmp_path):
    text = """g (float[1,6] b, float[1,6] a) => (float[1,6] z, int64[1,1] best) {
        z = Sub(b, a) m = Add(b, a) best = ArgMax<axis=1>(m) }"""
    source, path = saved(model(text), tmp_path / "in.onnx"), tmp_path / "out.tflite"
    said = edge("convert", source, "--to", "tflite", "-o", path).stdout
    assert "(tflite fp32" in said and "b as b: float32 (1, 6)" in said
    feeds = {"a": noise(1, 6), "b": noise(1, 6, seed=1)}
    assert_same(infer(path, feeds), run(source, feeds))
    assert "judged on z, m" in compare(source, path).notes[0]


def test_an_int8_file_is_compiled_for_the_edge_tpu(int8_tflite, tmp_path, monkeypatch):
    become(monkeypatch, coral.environment(tmp_path / "coral"))
    result = convert(int8_tflite.path, tmp_path / "tpu.tflite", to="edgetpu")
    assert describe(result.path).compiled_for_edgetpu
    assert "3 of 3 operators run on the Edge TPU" in result.notes
    assert_loads_as_the_original(result.path, 0.1)
    assert compare(cubes(), result.path, samples=CUBE_SAMPLES).accuracy.verdict == "passed"


@pytest.mark.full
def test_nothing_is_written_when_no_operator_maps(tmp_path, monkeypatch):
    become(monkeypatch, coral.environment(tmp_path / "coral", maps="none"))
    with pytest.raises(ConversionError, match="mapped none"):
        convert(cubes(), tmp_path / "tpu.tflite", to="edgetpu", samples=CUBE_SAMPLES)
    assert files_in(tmp_path) == ["coral"]


def test_an_engine_is_checked_before_it_replaces_a_file(tmp_path, monkeypatch):
    become(monkeypatch, jetson.environment(favour_fp16=False))
    result = convert(cubes(), tmp_path / "m.engine", to="tensorrt")
    assert (result.precision, result.accuracy.verdict) == ("fp16", "passed")
    assert_loads_as_the_original(result.path, 0.01)
    assert 40 < compare(result.path, cubes()).accuracy.snr_db < 100

    before = result.path.read_bytes()
    with pytest.raises(ConversionError, match="inaccurate, so nothing was written"):
        convert(cubes(), result.path, to="tensorrt", min_snr=120)
    assert result.path.read_bytes() == before and files_in(tmp_path) == ["m.engine"]


@pytest.mark.full
def test_without_a_gpu_no_engine_is_written(tmp_path, monkeypatch):
    become(monkeypatch, jetson.environment(gpu=None))
    with pytest.raises(UnavailableError):
        convert(cubes(), tmp_path / "m.engine", to="tensorrt")
    assert files_in(tmp_path) == []


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"to": "tflight"}, "Did you mean 'tflite'"),
        ({"to": "tflite", "precision": "fp16"}, "Give fp32 or int8"),
        ({"to": "tflite", "precision": "int8"}, "Add --samples"),
        ({"to": "edgetpu"}, "Add --samples"),
        ({"to": "tensorrt", "opset": 13}, "would ignore --opset"),
        ({"to": "tflite", "dynamic_axes": {"x": [0]}}, "is for PyTorch"),
        ({"to": "onnx", "precision": "int8"}, "edge quantize"),
        ({"to": "onnx", "min_snr": 30}, "would ignore --min-snr"),
        ({"to": "torchscript", "samples": {"x": np.ones((2, 2))}}, "would ignore --samples"),
        ({"to": "torchscript"}, "Only a PyTorch model"),
    ],
)
def test_what_would_be_ignored_or_cannot_work_is_refused(tmp_path, options, said):
    with pytest.raises(InputError, match=said):
        convert(cubes(), tmp_path / "out", **options)
    assert files_in(tmp_path) == []
