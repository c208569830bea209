import hashlib
import io
import sys
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from typer.testing import CliRunner

from host_tools.cli.app import app
from host_tools.inspection.inspector import inspect
from host_tools.inspection.report import OperatorRow, Quantization, Totals
from sdk.bundle.manifest import LeftOut
from sdk.errors import InputError
from tests import bundles
from tests.host_tools.graph import models
from tests.host_tools.graph.models import chain, model, save_external
from tests.tools import ROOT, edge_json

FIXTURES = ROOT / "sdk/checks/models"


def reasons(source, target):
    return [
        (found.runtime, found.reason)
        for found in inspect(source, target=target).on_target.obstacles
    ]


def test_counts_weights_and_work():
    proto = model(
        """g (float[N,4,8,8] x) => (float[N,10] y) <int64[2] flat = {-1, 216}> {
            a = Conv<group=2>(x, k)  b = Relu(a)  c = Reshape(b, flat)  y = Gemm<transB=1>(c, w)
        }""",
        k=(6, 2, 3, 3),
        w=(10, 216),
    )
    report = inspect(proto)
    assert report.operators == (
        OperatorRow("Conv", 1, 108 * 4, 6 * 6 * 6 * 2 * 9, 0),
        OperatorRow("Gemm", 1, 2160 * 4, 2160, 0),
        OperatorRow("Relu", 1, 0, 0, 0),
        OperatorRow("Reshape", 1, 16, 0, 0),
    )
    assert report.totals == Totals(4, 108 + 2160, 2268 * 4 + 16, 3888 + 2160, 0)
    assert (report.opsets, str(report.inputs[0])) == ({"ai.onnx": 17}, "x: float32 (N, 4, 8, 8)")


def test_work_of_unknown_size_is_said_to_be_missing():
    proto = model("g (float[1,1,H,W] x) => (float[1,1,?,?] y) { y = Conv(x, k) }", k=(1, 1, 3, 3))
    assert inspect(proto).totals.uncounted == 1
    assert inspect(proto, shapes={"x": (1, 1, 4, 4)}).totals == Totals(1, 9, 36, 36, 0)


def test_bodies_and_functions_are_followed():
    report = inspect(models.with_function(), nodes=True)
    assert report.totals == Totals(6, 2048, 8192, 2048, 0)
    assert {node.inside for node in report.nodes} == {None, "function Block"}
    report = inspect(models.branching(), nodes=True)
    assert report.totals == Totals(7, 2048, 8192, 2 * 2 * 32 * 32, 0)
    assert next(n for n in report.nodes if n.name == "inner").inside == "then_branch of choice"


def test_quantized_operator_has_its_weights_and_scales():
    proto = model(
        """g (float[1,4] x) => (float[1,2] y) <float[2] s = {0.5, 0.25}> {
            w = DequantizeLinear<axis=1>(q, s)  m = MatMul(x, w)  y = Relu(m)
        }""",
        q=np.ones((4, 2), np.int8),
    )
    report = inspect(proto, nodes=True)
    assert [row for row in report.operators if row.quantized] == [
        OperatorRow("MatMul", 1, 16, 8, 1)
    ]
    assert report.weight_bytes_by_type == {"int8": 8, "float32": 8}
    assert report.nodes[0].attributes == {"axis": 1}
    assert report.nodes[0].inputs[0].quantization == Quantization((0.5, 0.25), (0, 0), 1)


def test_every_kind_of_source_gives_the_same_figures(tmp_path):
    path = models.save_external(chain(), tmp_path / "m.onnx")
    data = chain().SerializeToString()
    with path.open("rb") as file:
        sources = (path, file, data, io.BytesIO(data), chain(), ir.load(path))
        assert {inspect(source).totals for source in sources} == {Totals(6, 12288, 49152, 12288, 0)}
    assert inspect(path).size == path.stat().st_size + 49152


def test_tflite_is_described_like_its_onnx():
    original = inspect(FIXTURES / "pair.onnx")
    report = inspect((FIXTURES / "pair.int8.tflite").read_bytes(), nodes=True)
    assert {spec.name for spec in report.inputs} == {spec.name for spec in original.inputs}
    assert report.totals.multiply_adds == original.totals.multiply_adds == 64
    assert report.weight_bytes_by_type == {"int8": 64}
    assert all(row.quantized == row.count for row in report.operators)
    assert report.nodes[0].inputs[0].quantization.scale[0] > 0
    assert not any(row.quantized for row in inspect(FIXTURES / "pair.fp32.tflite").operators)


def test_damaged_tflite_is_explained():
    with pytest.raises(InputError, match="damaged"):
        inspect((FIXTURES / "pair.int8.tflite").read_bytes()[:200])


def test_target_names_both_versions():
    proto = model("g (float[2] x) => (float[2] y) { y = Gelu(x) }", opset=20)
    assert reasons(proto, "local") == []
    assert any("opset 20" in text and "up to 17" in text for _, text in reasons(proto, "jetson"))
    relu = model("g (float[2] x) => (float[2] y) { y = Relu(x) }", ir_version=11)
    relu.graph.input[0].type.tensor_type.ClearField("shape")  # Spares the trial conversion.
    text = dict(reasons(relu, "rpi"))["onnxruntime"]
    assert "IR version 11" in text and "up to 10" in text


def test_target_names_operators_by_runtime():
    proto = model("g (float[2] x) => (float[2] y) { y = local.Plugin(x) }")
    for target, expected in (("local", []), ("jetson", ["tensorrt"]), ("coral", ["tflite"])):
        found = reasons(proto, target)
        assert [runtime for runtime, _ in found] == ["onnxruntime", *expected]
        assert all("Plugin" in text for _, text in found)
    assert {runtime for runtime, _ in reasons(FIXTURES / "pair.fp32.tflite", "coral")} == {
        "edgetpu"
    }
    assert reasons(FIXTURES / "pair.fp32.tflite", "rpi") == []


def test_target_says_what_converting_would():
    refused = model(
        """g (float[1,2,4,4,4] x) => (float[1,2,2,2,2] y) {
        y = MaxPool<kernel_shape=[2,2,2], strides=[2,2,2]>(x) }"""
    )
    [(runtime, text)] = reasons(refused, "rpi")
    assert runtime == "tflite" and "MaxPool" in text


@pytest.mark.full
def test_an_operator_that_simplifying_removes_is_no_obstacle(tmp_path):
    proto = model(
        """g (float[1,2] x) => (float[1,200] y) <int64 first = {0}> {
        s = SequenceConstruct(x)  a = SequenceAt(s, first)  y = MatMul(a, w) }""",
        w=(2, 200),
    )
    check = inspect(save_external(proto, tmp_path / "m.onnx"), target="rpi").on_target
    assert (check.obstacles, check.notes) == ((), ())


def test_without_the_converter_operators_are_still_looked_up(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.tools", None)
    proto = model("g (float[1,2] x) => (int32[1,1] y) { y = Multinomial(x) }")
    check = inspect(proto, target="rpi").on_target
    assert "Multinomial has no TFLite equivalent" in check.obstacles[0].reason
    assert "could not be tried" in check.notes[0]


def test_bundle_shows_its_build_and_one_variant(tmp_path):
    tflite = (FIXTURES / "pair.int8.tflite").read_bytes()
    left_out = (LeftOut("onnx-int8", "inaccurate", "it loses 9 points"),)
    variants = {"onnx-fp32": bundles.scaler(2), "tflite-int8": tflite}
    path = tmp_path / "m.edge"
    bundles.Keys().bundle(path, 2, variants=variants, left_out=left_out)
    with zipfile.ZipFile(path) as archive:
        version = hashlib.sha256(archive.read("manifest.json")).hexdigest()
    report = inspect(path.read_bytes(), target="coral")
    assert (report.variant, report.contents.operators[0].operator) == ("onnx-fp32", "Mul")
    assert [found.runtime for found in report.on_target.obstacles] == ["edgetpu"]
    assert inspect(path, variant="tflite-int8").contents.format == "tflite"
    document = edge_json("inspect", path)
    assert (document["version"], document["model"]) == (version[:8], "scaler")
    assert [each["verdict"] for each in document["variants"]] == [*["shipped"] * 2, "inaccurate"]
    assert "it loses 9 points" in CliRunner().invoke(app, ["inspect", str(path)]).stdout


def test_sequence_output_is_described():
    proto = model("g (float[2] x) => (seq(float) y) { y = SequenceConstruct(x) }")
    onnx.checker.check_model(proto)
    assert inspect(proto).outputs[0].dtype == "sequence of float32"
    assert "not a plain tensor" in reasons(proto, "local")[0][1]
