"""Seeded random graphs keep their answers through every transform."""

import random

import numpy as np
import onnx
import pytest

from host_tools.graph.simplify.simplification import simplify
from host_tools.graph.surgery.editing import edit
from host_tools.graph.surgery.extraction import extract
from host_tools.graph.surgery.splitting import split
from tests.host_tools.graph.models import assert_same, model, noise, run, run_parts

SEEDS = [*range(25), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(25, 300))]
# Each makes {y} of the tensors {a} and {b}. All have the shape (N, 4, 4, 4).
STEPS = [
    "{y} = Relu({a})",
    "{y} = Tanh({a})",
    "{y} = Identity({a})",
    "{y} = Dropout({a})",
    "{y} = Add({a}, {b})",
    "{y} = Sub({a}, {b})",
    "{y} = Add({a}, bias)",
    "{y} = Mul(bias, {a})",
    "{y} = Mul({a}, one)",
    "{y} = Sub(zero, {a})",
    "{y} = Clip({a}, zero, one)",
    "{y} = MatMul({a}, square)",
    "{y} = Transpose<perm=[0,2,3,1]>({a})",
    "{y} = Transpose<perm=[0,1,3,2]>({a})",
    "{y} = Conv<pads=[1,1,1,1]>({a}, kernel)",
    "{y}p = Pad({a}, pads)  {y} = Conv({y}p, kernel)",
    "{y}p = Pad({a}, pads)  {y} = MaxPool<kernel_shape=[3,3]>({y}p)",
    "{y} = BatchNormalization({a}, scale, scale, scale, scale)",
    # ONNX Runtime itself fails where a branch borrows the result of such a pair directly.
    "{y}c = Cast<to=11>({a})  {y}d = Cast<to=1>({y}c)  {y} = Neg({y}d)",
    "{y}u = Unsqueeze({a}, second)  {y} = Squeeze({y}u, second)",
    "{y}f = Flatten({a})  {y}s = Shape({b})  {y} = Reshape({y}f, {y}s)",
    "{y}l, {y}r = Split<axis=1>({a})  {y} = Concat<axis=1>({y}r, {y}l)",
    "{y}c = Concat<axis=1>({a}, {b})  {y} = Slice({y}c, second, far, second, two)",
    "{y} = Slice({a}, back, before, second, back)",
    "{y}k = Sin(bias)  {y} = Add({a}, {y}k)",
    "{y} = If(flag) <then_branch = t () => (float[N,4,4,4] {y}t) {{ {y}t = Mul({a}, bias) }},"
    " else_branch = e () => (float[N,4,4,4] {y}e) {{ {y}e = Identity({b}) }}>",
]
CONSTANTS = """float one = {1}, float zero = {0}, int64[1] second = {1}, int64[1] two = {2},
    int64[1] far = {8}, int64[1] back = {-1}, int64[1] before = {-9},
    int64[8] pads = {0,0,1,1,0,0,1,1}"""


def random_graph(seed):
    """A model, and the names of its inner tensors."""
    choose = random.Random(seed)
    tensors, lines = ["x"], []
    for index in range(choose.randint(4, 16)):
        a, b = choose.choice(tensors[-2:]), choose.choice(tensors)
        tensors.append(f"t{index}")
        lines.append(choose.choice(STEPS).format(y=tensors[-1], a=a, b=b))
    shape = f"float[{choose.choice(['N', '2'])},4,4,4]"
    outputs = dict.fromkeys([tensors[-1], *choose.sample(tensors[1:], 2)])
    proto = model(
        f"g ({shape} x, bool flag) => ({', '.join(f'{shape} {name}' for name in outputs)})"
        f"<{CONSTANTS}> {{ {' '.join(lines)} }}",
        opset=choose.choice([13, 17]),
        kernel=noise(4, 4, 3, 3) / 6,
        square=noise(4, 4) / 2,
        bias=(1, 4, 1, 1),
        scale=(4,),
    )
    return proto, tensors[1:]


def inputs(seed):
    return [{"x": noise(2, 4, 4, 4, seed=seed), "flag": np.array(flag)} for flag in (True, False)]


@pytest.mark.parametrize("seed", SEEDS)
def test_simplify_keeps_answers(tmp_path, seed):
    proto, _ = random_graph(seed)
    result = simplify(proto, tmp_path / "out.onnx")
    assert result.operators_after <= result.operators_before
    onnx.checker.check_model(result.path, full_check=True)
    for feeds in inputs(seed):
        assert_same(run(result.path, feeds), run(proto, feeds))


@pytest.mark.parametrize("seed", SEEDS)
def test_extract_keeps_answers(tmp_path, seed):
    proto, tensors = random_graph(seed)
    middle, end = sorted(random.Random(seed).sample(tensors, 2), key=tensors.index)
    exposed = onnx.load_from_string(proto.SerializeToString())
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors)
    # Every earlier tensor that the steps after the middle read, directly or in a branch.
    known = ["x", "flag", *tensors[: tensors.index(middle) + 1]]
    starts = sorted(_sources(proto, end, known))
    extract(proto, tmp_path / "head.onnx", outputs=[middle])
    extract(proto, tmp_path / "tail.onnx", inputs=starts, outputs=[end])
    for feeds in inputs(seed):
        expected = feeds | run(exposed, feeds)
        assert_same(run(tmp_path / "head.onnx", feeds), {middle: expected[middle]})
        assert_same(run(tmp_path / "tail.onnx", expected), {end: expected[end]})


def _sources(proto, name, known):
    if name in known:
        return {name}
    for node in proto.graph.node:
        if name in node.output:
            inner = [n for a in node.attribute for child in a.g.node for n in child.input]
            return set().union(*(_sources(proto, n, known) for n in (*node.input, *inner)))
    return set()


@pytest.mark.parametrize("seed", SEEDS)
def test_split_keeps_answers(tmp_path, seed):
    proto, _ = random_graph(seed)
    max_size = random.Random(seed).randint(1300, 2000)
    parts = split(proto, tmp_path / "parts", max_size=max_size).parts
    assert all(part.size <= max_size for part in parts)
    for feeds in inputs(seed):
        assert_same(run_parts(tmp_path / "parts", feeds), run(proto, feeds))


@pytest.mark.parametrize("seed", SEEDS)
def test_rename_keeps_answers(tmp_path, seed):
    proto, _ = random_graph(seed)
    old = ["x", *(value.name for value in proto.graph.output)]
    names = dict(zip(old, random.Random(seed).sample([*old, "a:0", "/b c"], len(old)), strict=True))
    edit(proto, tmp_path / "out.onnx", rename=names)
    for feeds in inputs(seed):
        found = run(tmp_path / "out.onnx", {names.get(n, n): x for n, x in feeds.items()})
        assert_same(found, {names[name]: value for name, value in run(proto, feeds).items()})
