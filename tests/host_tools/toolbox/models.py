"""Small models for the tests of compare, quantize and convert."""

import numpy as np
import onnx

from tests.host_tools.graph.models import model, noise
from tests.tools import ROOT

EXAMPLE = ROOT / "examples/fashion.onnx"
FASHION = {name: rows[:400] for name, rows in np.load(ROOT / "examples/fashion.npz").items()}

# Every axis has one size, so a shape cannot tell the layouts apart.
CUBES = """
g (float[N,8,8,8] x) => (float[N,8,8,8] y) {
    [first] a = Conv<pads=[1,1,1,1]>(x, w1)
    [first_relu] b = Relu(a)
    [second] c = Conv<pads=[1,1,1,1]>(b, w2)
    [second_relu] d = Relu(c)
    [third] y = Conv<pads=[1,1,1,1]>(d, w3)
}"""
CUBE_SAMPLES = {"x": noise(256, 8, 8, 8)}


def cubes(text=CUBES, **changed):
    weights = {f"w{n}": noise(8, 8, 3, 3, seed=n) / 8 for n in (1, 2, 3)}
    return model(text, **weights | changed)


def saved(proto, path):
    onnx.save(proto, path)
    return path
