"""Few-line models, and an independent way to run them."""

import json

import numpy as np
import onnx
import onnxruntime as ort


def model(text, opset=17, ir_version=8, **weights):
    """A model from ONNX's text syntax. A weight is an array, or the shape of a random one."""
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1'
    used = ", ".join(part for part in imports.split(", ") if part.split('"')[1] + "." in text + ".")
    proto = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{used}]> {text}")
    random = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = random.uniform(0.1, 1, value).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return proto


def save_external(proto, path, location="w.bin"):
    copy = onnx.load_from_string(proto.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def run(source, feeds):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    session = ort.InferenceSession(data, options)
    values = session.run(None, {entry.name: feeds[entry.name] for entry in session.get_inputs()})
    return dict(zip((entry.name for entry in session.get_outputs()), values, strict=True))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 1e-4, 1e-4, strict=True)


def files_in(folder):
    return sorted(path.name for path in folder.iterdir())


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def chain():
    """Three layers with a skip connection, and 16 kB in each weight."""
    proto = model(
        """g (float[N,64] x) => (float[N,64] y) {
            [first] a = MatMul(x, w1)
            [relu] b = Relu(a)
            [second] c = MatMul(b, w2)
            [skip] d = Add(c, b)
            [third] e = MatMul(d, w3)
            [squash] y = Softsign(e)
        }""",
        w1=(64, 64),
        w2=(64, 64),
        w3=(64, 64),
    )
    onnx.helper.set_model_props(proto, {"labels": "cat,dog"})
    return proto


def branching():
    """An If whose branches borrow a tensor and a weight from outside."""
    return model(
        """g (float[2,32] x, bool flag) => (float[2,32] y) {
            [relu] a = Relu(x)
            [choice] b = If(flag) <
                then_branch = yes () => (float[2,32] t) {
                    [inner] m = MatMul(a, w)
                    [inner_neg] n = Neg(m)
                    t = Tanh(n)
                },
                else_branch = no () => (float[2,32] f) { f = Neg(a) }
            >
            [last] y = MatMul(b, v)
        }""",
        w=(32, 32),
        v=(32, 32),
    )


def with_function():
    return model(
        """g (float[N,32] x) => (float[N,32] y) {
            [call] a = local.Block(x, w)
            [again] y = local.Block(a, v)
        }
        <domain: "local", opset_import: ["": 17]>
        Block (p, q) => (r) { m = MatMul(p, q)  [idle] i = Identity(m)  r = Tanh(i) }""",
        w=(32, 32),
        v=(32, 32),
    )


def looping():
    """A Loop and a Scan, each of which borrows from outside."""
    return model(
        """g (float[3,32] x) => (float[3,32] y) <int64 trips = {2}, bool go = {1}> {
            a = Tanh(x)
            b = Loop(trips, go, x) <
                body = step (int64 i, bool on, float[3,32] s) => (bool still, float[3,32] t) {
                    still = Identity(on)
                    m = MatMul(s, w)
                    t = Add(m, a)
                }
            >
            y = Scan(b) <
                num_scan_inputs = 1,
                body = row (float[32] r) => (float[32] o) { k = Identity(r)  o = MatMul(k, v) }
            >
        }""",
        w=(32, 32),
        v=(32, 32),
    )


def run_parts(folder, feeds):
    chain_file = json.loads((folder / "parts.json").read_text())
    tensors = dict(feeds)
    for part in chain_file["parts"]:
        tensors |= run(
            folder / part["file"], {s["name"]: tensors[s["name"]] for s in part["inputs"]}
        )
    return {spec["name"]: tensors[spec["name"]] for spec in chain_file["outputs"]}
