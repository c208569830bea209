"""Models that some runtimes would answer wrongly, on each way to those runtimes."""

import numpy as np
import onnx
import pytest

import sdk
from host_tools.benchmark.bench import bench
from host_tools.builder.options import BuildOptions
from host_tools.builder.pipeline import build_files
from host_tools.converters.tensorrt.check import unsupported
from host_tools.converters.tensorrt.engine import build_engine
from host_tools.converters.tflite.check import unconvertible
from host_tools.graph.files.loading import load_model
from sdk.errors import ConversionError, UnavailableError
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import RunnerConfig
from tests.bundles import Keys, scaler
from tests.doubles import jetson

HASHING = """g (int64[N,2] ids) => (float[N,2] y)
    <int64 prime = {31}, int64 buckets = {3}, float[3] table = {1, 2, 3}> {
    product = Mul(ids, prime)  bucket = Mod(product, buckets)  y = Gather(table, bucket) }"""
TWO_TOWERS = """g (float[N,4] a, float[N,4] b) => (float[N,4] y, float[N,4] z) {
    p = Relu(a)  q = Sin(p)  y = Cos(q)  r = Tanh(b)  s = Sin(r)  t = Cos(s)  z = Neg(t) }"""


def saved(folder, text):
    path = folder / "model.onnx"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'), path)
    return path


@pytest.mark.full
def test_a_build_records_wide_integers_and_makes_no_tflite_of_them(tmp_path):
    options = BuildOptions(cache=False)
    manifest = build_files(saved(tmp_path, HASHING), options, tmp_path / "out", target="rpi")
    assert "the Mul that makes 'product'" in manifest.wide_integers
    [tflite] = [each for each in manifest.left_out if each.name == "tflite-fp32"]
    assert tflite.verdict == "unavailable" and manifest.wide_integers in tflite.reason


def test_wide_integers_convert_neither_to_tensorrt_nor_to_tflite(tmp_path, monkeypatch):
    for name, value in jetson.environment().items():
        monkeypatch.setenv(name, value)
    path = saved(tmp_path, HASHING)
    with pytest.raises(ConversionError, match="the Mul that makes 'product'"):
        build_engine(path, tmp_path / "model.engine", precision="fp32")
    for problems in (unsupported, unconvertible):
        assert "the Mul that makes 'product'" in problems(load_model(path))[0]


def test_a_bundle_with_wide_integers_does_not_load_where_they_are_narrowed(tmp_path):
    path, variants = tmp_path / "wide.edge", {"onnx-bf16": scaler(2)}
    Keys().bundle(path, 2, variants=variants, wide_integers="it hashes ids")
    with pytest.raises(UnavailableError, match="it hashes ids"):
        sdk.load(path)


@pytest.mark.full
def test_wide_integers_are_timed_only_where_they_stay_exact(tmp_path, monkeypatch):
    pytest.importorskip("openvino")
    monkeypatch.setenv("EDGE_SKIP_RUNTIMES", "")
    [run] = bench(saved(tmp_path, HASHING), seconds=0.01).runs
    rows = {row.runtime: row for row in run.timings if row.provider == "cpu"}
    assert rows["onnxruntime"].reason is None
    assert "would not keep exact" in rows["openvino"].reason


def test_a_variant_takes_inputs_whose_sizes_differ_under_one_name(tmp_path):
    out = tmp_path / "out"
    manifest = build_files(saved(tmp_path, TWO_TOWERS), BuildOptions(cache=False), out)
    path = str(out / manifest.variant("onnx-fp32").file.sha256)
    runner = open_runner(RunnerConfig(path=path, runtime="onnxruntime", provider="cpu", threads=1))
    found = runner.run({"a": np.zeros((50, 4), "float32"), "b": np.zeros((2, 4), "float32")})
    assert (found["y"].tolist(), found["z"].tolist()) == ([[1] * 4] * 50, [[-1] * 4] * 2)
    assert [spec.shape for spec in manifest.interface.inputs] == [("N", 4)] * 2
