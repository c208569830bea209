"""Everyday networks at every opset, and unusual tensors, from the file to an app's answer."""

import numpy as np
import onnx
import pytest

import host_tools
import sdk
from sdk.errors import EdgeError
from sdk.runtimes.backends import probe
from tests.host_tools.graph.models import assert_same, model, noise, run

OPSETS = range(7, onnx.defs.onnx_opset_version() + 1)
pytestmark = pytest.mark.usefixtures("shared_worker")


def exported(text, opset, **weights):
    """With the IR version of that opset's day. Version 3 lists the weights as inputs too."""
    ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    proto = model(text, opset, ir_version, **weights)
    if ir_version < 4:
        describe = onnx.helper.make_tensor_value_info
        proto.graph.input.extend(
            describe(weight.name, weight.data_type, weight.dims)
            for weight in proto.graph.initializer
        )
    return proto


def cnn(opset):
    clip = "Clip(s, low, high)" if opset >= 11 else "Clip<min = 0.0, max = 6.0>(s)"
    mean = "ReduceMean(t, axes)" if opset >= 18 else "ReduceMean<axes = [2, 3]>(t)"
    text = f"""g (float[N,3,8,8] x) => (float[N,10] y)
        <float low = {{0}}, float high = {{6}}, int64[2] axes = {{2, 3}}> {{
        c = Conv<pads = [1, 1, 1, 1]>(x, w1)
        n = BatchNormalization(c, scale, shift, shift, scale)
        r = Relu(n)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        d = Conv<pads = [1, 1, 1, 1]>(p, w2, shift)
        s = Add(d, p)
        t = {clip}
        m = {mean}
        f = Flatten(m)
        y = Gemm<transB = 1>(f, w3, bias)
    }}"""
    weights = {"w1": noise(16, 3, 3, 3) / 5, "w2": noise(16, 16, 3, 3) / 12, "w3": noise(10, 16)}
    proto = exported(text, opset, **weights, scale=(16,), shift=(16,), bias=(10,))
    return proto, {"x": noise(512, 3, 8, 8, seed=1)}


def mlp(opset):
    text = """g (float[N,32] x) => (float[N,10] y) {
        m = MatMul(x, w1)  a = Add(m, b1)  r = Relu(a)  d = Dropout(r)  y = Gemm(d, w2, b2)
    }"""
    proto = exported(text, opset, w1=noise(32, 64), b1=(64,), w2=noise(64, 10), b2=(10,))
    return proto, {"x": noise(64, 32, seed=1)}


def go_all_the_way(proto, feeds, folder, **options):
    """Returns what the build made."""
    path, expected = folder / "model.onnx", run(proto, feeds)
    onnx.save(proto, path)
    simple = host_tools.simplify(path, folder / "simple.onnx", samples=options.get("samples"))
    assert onnx.load(simple.path).opset_import == proto.opset_import
    built = host_tools.build(path, folder / "model.edge", cache=False, **options)
    for file in (path, simple.path, built.path):
        assert_same(sdk.load(file).infer(feeds), expected)
    assert not [each for each in built.variants if each.verdict == "failed"]
    assert built.variants[0].notes == ()
    return built


@pytest.mark.parametrize("network", [cnn, mlp])
@pytest.mark.parametrize(
    "opset", [pytest.param(n, marks=() if n == 7 else pytest.mark.full) for n in OPSETS]
)
def test_network_is_simplified_quantized_and_run(tmp_path, network, opset):
    proto, samples = network(opset)
    if opset > probe("onnxruntime", "cpu").max_opset:
        with pytest.raises(EdgeError, match=f"has opset {opset}, and ONNX Runtime"):
            host_tools.build(proto, tmp_path / "model.edge")
        return
    built = go_all_the_way(proto, samples, tmp_path, samples=samples, min_snr=20)
    assert "onnx-int8" in [each.variant for each in built.variants if each.verdict == "shipped"]


# Each stands beside a dense layer, as the input `u` and the output `v`.
UNUSUAL = {
    "scalar": ("float", "float", "v = Neg(u)", np.array(2, np.float32)),
    "scalar bool": ("bool", "bool", "v = Not(u)", np.array(True)),
    "scalar integer": ("int64", "int64", "v = Neg(u)", np.array(2**53 + 1)),
    "bool": ("bool[1,2]", "bool[1,2]", "v = Not(u)", np.array([[True, False]])),
    "byte": ("uint8[1,2]", "int8[1,2]", "v = Cast<to = 3>(u)", np.array([[0, 127]], np.uint8)),
    "integer": ("int32[N,2]", "int32[N,2]", "v = Add(u, u)", np.array([[-1, 9]], np.int32)),
    "handed through": ("uint64[1]", "uint64[1]", "v = Identity(u)", np.array([2**63], np.uint64)),
    "empty": ("float[1,0]", "float[1,0]", "v = Neg(u)", np.zeros((1, 0), np.float32)),
    "no rows": ("float[0,4]", "float[0,4]", "v = Neg(u)", np.zeros((0, 4), np.float32)),
    "empty cache": (
        "float[1,2,past]",
        "float[1,2,?]",
        "v = Concat<axis = 2>(u, u)",
        np.zeros((1, 2, 0), np.float32),
    ),
    "nothing found": ("bool[1,2]", "int64[2,?]", "v = NonZero(u)", np.zeros((1, 2), bool)),
}
QUICK = ("scalar integer", "empty cache")


@pytest.mark.parametrize("with_samples", [pytest.param(False, marks=pytest.mark.full), True])
@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.full) for kind in UNUSUAL],
)
def test_unusual_tensor_comes_through(tmp_path, kind, with_samples):
    given, made, node, value = UNUSUAL[kind]
    text = (
        f"g (float[N,32] x, {given} u) => (float[N,32] y, {made} v) {{ y = MatMul(x, w) {node} }}"
    )
    proto, rows = model(text, w=noise(32, 32)), noise(16, 32, seed=1)
    samples = {"x": rows, "u": np.stack([value] * len(rows))} if with_samples else None
    go_all_the_way(proto, {"x": rows[:1], "u": value}, tmp_path, samples=samples)
