import numpy as np
import pytest

from host_tools.graph.analysis.integers import wide_integers
from host_tools.graph.files.loading import load_model
from tests.host_tools.graph.models import model

ENDS = "g (int64[N,T] ids, int64[N,T] other, int64[N,T] attention_mask, float[N,8] x)"
NUMBERS = {"zero": 0, "one": 1, "small": 31, "many": 997, "large": 10**7, "huge": 2**40}
LOOP = """y = Loop(many, , zero) <body = step (int64 i, bool on, int64 h) => (bool go, int64 n) {{
    go = Identity(on)  b = ReduceSum<keepdims=0>(attention_mask)  {} }}>"""


def reason(body, result="int64"):
    weights = {name: np.array(number) for name, number in NUMBERS.items()}
    weights |= {"k": np.array([5]), "codes": np.int64([1, 2**40]), "giga": np.float32(1e9)}
    text = f"{ENDS} => ({result}[] y) {{ {body} }}"
    return wide_integers(load_model(model(text, table=(997, 8), w=(8, 8400), **weights)))


@pytest.mark.parametrize(
    ("body", "result", "culprit"),
    [
        ("m = Mul(ids, small)  b = Mod(m, many)  y = Gather(table, b)", "float", "Mul"),
        ("b = Mod(ids, many)  y = Gather(table, b)", "float", "Mod"),
        ("b = Div(ids, large)  y = Gather(table, b)", "float", "Div"),
        ("b = Sub(ids, other)  y = Gather(table, b)", "float", "Sub"),
        ("r = Gather(table, ids)  y = Mul(ids, large)", "int64", "Mul"),
        ("n = Cast<to=6>(ids)  y = ReduceSum(n)", "int32", "ReduceSum"),
        ("y = ReduceMax(ids)", "int64", "ReduceMax"),
        ("y = Equal(ids, other)", "bool", "Equal"),
        ("y = Cast<to=11>(ids)", "double", "Cast"),
        ("y = Cast<to=7>(x)", "int64", "Cast"),
        ("s = Sigmoid(x)  f = Mul(s, giga)  n = Cast<to=7>(f)  y = Mod(n, many)", "int64", "Mod"),
        ("best = ArgMax<axis=1>(x)  y = Gather(codes, best)", "int64", "Gather"),
        (LOOP.format("m = Mul(h, small)  n = Add(m, b)"), "int64", "Mul"),
        (
            """c = Cast<to=9>(one)  y = If(c) <
            then_branch = a () => (int64[N,T] t) { t = Identity(ids) },
            else_branch = b () => (int64[N,T] f) { f = Mod(ids, many) }>""",
            "int64",
            "Mod",
        ),
    ],
)
def test_arithmetic_that_may_grow_wide_is_named(body, result, culprit):
    assert reason(body, result).startswith(f"the {culprit} that makes ")


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("y = Gather(table, ids)", "float"),
        ("y = Concat<axis=0>(ids, other)", "int64"),
        ("y = Cast<to=1>(ids)", "float"),
        ("shifted = Add(ids, small)  y = Gather(table, shifted)", "float"),
        ("c = Clip(ids, zero, many)  y = Mul(c, small)", "int64"),
        ("n = Cast<to=7>(x)  y = Gather(table, n)", "float"),
        ("rest = Sub(one, attention_mask)  y = ReduceSum(rest)", "int64"),
        ("s = Shape(ids)  n = ReduceProd(s)  y = Mul(n, large)", "int64"),
        (  # RoBERTa's positions.
            """e = Equal(ids, one)  n = Not(e)  m = Cast<to=7>(n)  c = CumSum(m, one)
            p = Mul(c, m)  y = Add(p, one)""",
            "int64",
        ),
        (  # CLIP takes the row of the highest token.
            "r = Gather(table, ids)  n = Cast<to=6>(ids)  y = ArgMax<axis=1>(n)",
            "int64",
        ),
        (  # An end-to-end head's class, with a count of classes that is not folded.
            """s = MatMul(x, w)  v, i = TopK(s, k)  z = Shape(s)  c = Gather(z, one)
            row = Div(i, c)  start = Mul(row, c)  y = Sub(i, start)""",
            "int64",
        ),
        ("s = Shape(x)  n = ReduceProd(s)  i = ArgMax(x)  y = Mod(i, n)", "int64"),
        ("boxes = MatMul(x, w)  y = Cast<to=7>(boxes)", "int64"),
        (LOOP.format("n = Add(h, b)"), "int64"),
    ],
)
def test_indices_masks_and_sizes_are_not(body, result):
    assert reason(body, result) is None


def test_a_local_function_is_looked_into():
    text = """g (int64[4] ids) => (int64[4] y) { y = local.Square(ids) }
        <domain: "local", opset_import: ["": 17]> Square (p) => (r) { r = Mul(p, p) }"""
    assert "Mul" in wide_integers(load_model(model(text)))
