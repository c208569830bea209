"""Models that misbehave on chosen inputs, and ways to look at an agent's workers."""

import contextlib
import struct
import subprocess
import sys

import numpy as np
import psutil

from sdk.errors import EdgeError
from sdk.ipc.channel import is_served
from sdk.ipc.client import read_metrics
from tests.bundles import X, _fields
from tests.processes import eventually
from tests.tools import ROOT

NEGATIVE, LARGE = -X, np.full((1, 4), 1000, np.float32)


def _model(nodes, inputs=("x",), outputs=("y",), **constants):
    shape = _fields((1, _fields((2, "N"))), (1, _fields((1, 4))))
    kind = _fields((1, _fields((1, 1), (2, shape))))
    graph = [
        (1, _fields(*((1, name) for name in reads.split()), (2, output), (4, operator), *more))
        for operator, reads, output, *more in nodes
    ]
    for name, value in constants.items():
        values = value if isinstance(value, list) else [value]
        sizes = [(1, len(values))] * isinstance(value, list)
        data = struct.pack(f"<{len(values)}f", *values)
        graph.append((5, _fields(*sizes, (2, 1), (8, name), (9, data))))
    graph.append((2, "g"))
    for field, names in ((11, inputs), (12, outputs)):
        graph += [(field, _fields((1, name), (2, kind))) for name in names]
    return {"onnx-fp32": _fields((1, 8), (7, _fields(*graph)), (8, _fields((2, 13))))}


def nan_on_negatives(factor):
    """The variants of `x * factor` by way of a square root, so NaN for `NEGATIVE`."""
    nodes = [("Sqrt", "x", "b"), ("Mul", "b zero", "c"), ("Add", "x c", "d")]
    return _model([*nodes, ("Mul", "d factor", "y")], factor=factor, zero=0)


def error_on_large(factor):
    """The variants of `x * factor` by way of a table, which `LARGE` is beyond."""
    to_int64 = (5, _fields((1, "to"), (3, 7), (20, 2)))
    nodes = [("Cast", "x", "i", to_int64), ("Gather", "table i", "y")]
    return _model(nodes, table=[factor * index for index in range(10)])


def clipping(factor):
    """The file of `x * factor`, where `x` is clipped at 0 and 10 as an int8 input would be."""
    nodes = [("Clip", "x low high", "b"), ("Mul", "b factor", "y")]
    return _model(nodes, factor=factor, low=0, high=10)["onnx-fp32"]


def workers(parent, module="agent.serving.worker"):
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if module in child.cmdline():
                found.append(child)
    return found


def serving(agent):
    """Start an agent, and wait for its socket."""
    agent.start()
    eventually(lambda: is_served(agent.store) or agent.process.poll() is not None)
    assert agent.process.poll() is None, agent.log
    return agent


def figures(store, name="scaler"):
    return read_metrics(store).get(name)


def attempt(model, inputs):
    """The outputs, or the error."""
    try:
        return model.infer(inputs)
    except EdgeError as error:
        return error


def run_app(code, *arguments):
    command = [sys.executable, "-c", f"import sdk\nfrom tests.serving import *\n{code}", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
