"""A model with a state that can be followed by eye, made without any host package."""

from sdk.interface import Interface, StateTensor, TensorSpec
from tests.bundles import _fields, install
from tests.serving import _model


def summing(factor):
    """The file of `y = sum_out = sum + x * factor`, by way of a table that `LARGE` is beyond."""
    to_int64 = (5, _fields((1, "to"), (3, 7), (20, 2)))
    nodes = [
        ("Cast", "x", "i", to_int64),
        ("Gather", "table i", "step"),
        ("Add", "sum step", "y"),
        ("Identity", "y", "sum_out"),
    ]
    table = [factor * index for index in range(10)]
    return _model(nodes, ("x", "sum"), ("y", "sum_out"), table=table)


def interface():
    x, total, y, out = (TensorSpec(n, "float32", ("N", 4)) for n in ("x", "sum", "y", "sum_out"))
    state = StateTensor("sum_out", "sum", (1, 4), ((0, "x", 0),))
    return Interface((x, total), (y, out), state=(state,))


def install_summing(root, factor):
    """Deploy it as "scaler", and give the version's first digits."""
    return install(root, factor, variants=summing(factor), interface=interface())[:8]
