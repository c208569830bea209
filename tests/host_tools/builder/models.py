"""Small models for the builder's tests."""

import numpy as np
import onnx
from onnx import numpy_helper


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def save(path, text, opset=17, ir_version=8, metadata=None, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}]>{text}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def dense(path, seed=1, **options):
    text = "g (float[N,64] x) => (float[N,16] y) { y = MatMul(x, w) }"
    return save(path, text, w=normal(64, 16, seed=seed) / 20, **options)


def convolutions(path, **options):
    text = """g (float[N,3,H,W] x) => (float[N,8,H,W] y) {
        a = Conv <pads = [1,1,1,1]> (x, v)
        b = Relu(a)
        y = Conv <pads = [1,1,1,1]> (b, w)
    }"""
    return save(path, text, v=normal(8, 3, 3, 3), w=normal(8, 8, 3, 3, seed=1), **options)


def two_branch_detector(path):
    """Boxes up to 640 and scores up to 1, in one output."""
    text = """g (float[N,32] x) => (float[N,12] y) {
        a = MatMul(x, v)
        unit = Sigmoid(a)
        boxes = Mul(unit, size)
        b = MatMul(x, w)
        scores = Sigmoid(b)
        y = Concat <axis = 1> (boxes, scores)
    }"""
    v, w = normal(32, 4, seed=1) / 4, normal(32, 8, seed=2) / 4
    return save(path, text, v=v, w=w, size=np.array(640, np.float32))


def overflowing(path):
    """Its answers are small, and a tensor on the way to them is beyond the end of fp16."""
    text = """g (float[1,3,8,8] x) => (float[1,8,8,8] y) {
        a = Conv <pads = [1,1,1,1]> (x, v)
        b = Relu(a)
        y = Conv <pads = [1,1,1,1]> (b, w)
    }"""
    return save(path, text, v=normal(8, 3, 3, 3) * 1e4, w=normal(8, 8, 3, 3, seed=1) / 1e3)
