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


def small_yolo(path):
    """A YOLO in miniature: SiLU, a split block, an upsampled neck, and boxes decoded from bins."""
    text = """g (float[1,3,32,32] x) => (float[1,8,64] y) {
        a = Conv <pads = [1,1,1,1], strides = [2,2]> (x, stem)  sa = Sigmoid(a)  b = Mul(a, sa)
        c = Conv <pads = [1,1,1,1], strides = [2,2]> (b, down)  sc = Sigmoid(c)  d = Mul(c, sc)
        left, right = Split <axis = 1> (d, halves)
        e = Conv <pads = [1,1,1,1]> (right, inner)  se = Sigmoid(e)  f = Mul(e, se)
        g = Add(right, f)
        pooled = MaxPool <kernel_shape = [2,2], strides = [2,2]> (g)
        up = Resize <
            mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"
        > (pooled, , twice)
        neck = Concat <axis = 1> (left, g, up)
        bins = Conv(neck, box_head)  sides = Reshape(bins, by_side)
        ordered = Transpose <perm = [0,2,1,3]> (sides)  shares = Softmax <axis = 1> (ordered)
        mean = Conv(shares, steps)  reach = Reshape(mean, by_cell)
        cells = Add(reach, anchors)  boxes = Mul(cells, stride)
        logits = Conv(neck, class_head, rarely)  flat = Reshape(logits, by_cell)
        scores = Sigmoid(flat)
        y = Concat <axis = 1> (boxes, scores)
    }"""
    shapes = {"stem": (16, 3, 3, 3), "down": (32, 16, 3, 3), "inner": (16, 16, 3, 3)}
    shapes |= {"box_head": (32, 48, 1, 1), "class_head": (4, 48, 1, 1)}
    weights = {
        name: normal(*shape, seed=seed) * np.float32(2 / np.sqrt(np.prod(shape[1:])))
        for seed, (name, shape) in enumerate(shapes.items())
    }
    centres = np.indices((8, 8), np.float32).reshape(2, 64) + 0.5
    return save(
        path,
        text,
        **weights,
        rarely=np.full(4, -9, np.float32),
        twice=np.float32([1, 1, 2, 2]),
        halves=np.array([16, 16]),
        by_side=np.array([1, 4, 8, 64]),
        by_cell=np.array([1, 4, 64]),
        steps=np.arange(8, dtype=np.float32).reshape(1, 8, 1, 1),
        anchors=np.concatenate([centres, 0 * centres])[None],
        stride=np.array(4, np.float32),
    )
