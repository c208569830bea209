"""`--set` makes an input a constant, in every command and for apps."""

import json

import numpy as np
import onnx
import pytest

import host_tools
import sdk
from agent.http.wire.inference import read_request
from host_tools.base.pinned_values import as_array, read_pinned
from host_tools.builder.pipeline import build_files
from sdk.bundle.compatibility import breaking_changes
from sdk.errors import InputError
from sdk.interface import Interface, PinnedInput, TensorSpec
from tests.host_tools.builder import models
from tests.host_tools.builder.models import normal

pytestmark = pytest.mark.usefixtures("shared_worker")

WIDE, NARROW = normal(16, 8), normal(16, 8, seed=1)
X = normal(40, 16, seed=2)
SR = PinnedInput("sr", "int64", (), (8000,))


@pytest.fixture
def path(tmp_path):
    text = """g (float[N,16] x, int64 sr) => (float[N,8] y) {
        is_wide = Equal(sr, rate)
        y = If(is_wide) <then_branch = a () => (float[N,8] r) { r = MatMul(x, wide) },
                         else_branch = b () => (float[N,8] s) { s = MatMul(x, narrow) }>
    }"""
    return models.save(tmp_path / "m.onnx", text, rate=np.array(16000), wide=WIDE, narrow=NARROW)


def test_an_app_may_pass_the_value_or_not_but_no_other(path, tmp_path):
    bundle, samples = tmp_path / "m.edge", {"x": X, "sr": np.full(len(X), 8000)}
    host_tools.build(path, bundle, set={"sr": "8000"}, samples=samples, variants=["onnx-fp32"])
    model = sdk.load(bundle)
    assert ([spec.name for spec in model.inputs], model.pinned) == (["x"], (SR,))
    np.testing.assert_allclose(model.infer(X), X @ NARROW, atol=1e-4)
    for same in (8000, np.array(8000), np.int32([8000])):
        np.testing.assert_allclose(model.infer({"x": X, "sr": same})["y"], X @ NARROW, atol=1e-4)
    for other in (16000, 8000.5, [8000, 8000], "8000", None):
        with pytest.raises(InputError, match="built with --set sr=8000"):
            model.infer({"x": X, "sr": other})
    # The bundle says what to pin in the original.
    assert not host_tools.compare(path, bundle, samples=samples).differs


def test_the_build_suggests_it_and_refuses_samples_with_another_value(path, tmp_path):
    notes = build_files(path, {"variants": ["onnx-fp32"]}, tmp_path).notes
    assert ["--set sr=16000" in note for note in notes if "If" in note] == [True]
    np.savez(tmp_path / "s.npz", x=X[:2], sr=[8000, 16000])
    with pytest.raises(InputError, match="another value for 'sr' than --set sr=8000"):
        build_files(path, {"set": {"sr": 8000}, "samples": tmp_path / "s.npz"}, tmp_path)


def test_the_if_folds_away(path, tmp_path):
    host_tools.simplify(path, tmp_path / "simple.onnx", set={"sr": 16000}, samples={"x": X})
    assert [node.op_type for node in onnx.load(tmp_path / "simple.onnx").graph.node] == ["MatMul"]
    np.testing.assert_allclose(sdk.load(tmp_path / "simple.onnx").infer(X), X @ WIDE, atol=1e-4)
    assert [spec.name for spec in host_tools.inspect(path, set={"sr": 16000}).inputs] == ["x"]
    assert host_tools.compare(path, tmp_path / "simple.onnx", set={"sr": 8000}).differs


@pytest.mark.parametrize(
    ("dtype", "shape", "given", "wanted"),
    [
        ("int64", (), "16e3", 16000),
        ("int64", (1,), "9007199254740993", [9007199254740993]),
        ("bool", ("N",), "True", [True]),
        ("float32", (3,), "[0.5, 1, 2]", [0.5, 1, 2]),
        ("float32", ("N", 2), np.ones((2, 2)), [[1, 1], [1, 1]]),
        ("int32", ("N", "L"), "1,2,3", [[1, 2, 3]]),
        ("uint8", (2,), 7, [7, 7]),
        ("str", (1,), "a, b", ["a, b"]),
    ],
)
def test_a_value_takes_its_inputs_type(dtype, shape, given, wanted):
    (pinned,) = read_pinned({"a": given}, [TensorSpec("a", dtype, shape)])
    assert as_array(pinned).tolist() == wanted


@pytest.mark.parametrize(
    ("dtype", "values", "message"),
    [
        ("int64", {"rat": 1}, "no such input.*rate"),
        ("int64", {"rate": "16,000"}, "2 values.*Give one value"),
        ("int64", {"rate": []}, "0 values"),
        *(("int8", {"rate": x}, "whole number") for x in ("16k", "", 1.5, 128, "nan", True)),
        ("float16", {"rate": 1e6}, "finite"),
        ("bool", {"rate": "2"}, "true or false"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(dtype, values, message):
    with pytest.raises(InputError, match=message):
        read_pinned(values, [TensorSpec("rate", dtype, ())])


def test_pinning_changes_the_interface_and_so_does_another_value():
    x = TensorSpec("x", "float32", (1,))
    pinned = Interface((x,), (), pinned=(SR,))
    assert breaking_changes(pinned, pinned) == []
    assert breaking_changes(Interface((x, SR.spec), ()), pinned) == [
        "input sr: int64 () is pinned as sr=8000"
    ]
    other = Interface((x,), (), pinned=(PinnedInput("sr", "int64", (), (16000,)),))
    assert breaking_changes(pinned, other) == ["pinned input sr=8000 became sr=16000"]
    assert breaking_changes(pinned, Interface((x,), ())) == ["pinned input sr=8000 is gone"]


def test_a_request_over_http_may_hold_the_input():
    body = json.dumps({"inputs": [{"name": "sr", "shape": [], "datatype": "INT64", "data": [5]}]})
    assert read_request(body.encode(), None, (), (), (SR,)).feeds == {"sr": 5}
