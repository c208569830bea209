"""Streams of a TFLite file that keeps its state in variables of its own."""

import os
import time

import numpy as np
import pytest
from msgspec.structs import replace

import sdk
from agent.serving import pool
from sdk.errors import InferenceError, StateLostError, UnavailableError
from sdk.interface import Interface
from tests.agent.serving.conftest import open_desk, store
from tests.bundles import install
from tests.processes import eventually
from tests.serving import workers
from tests.system.runtimes import test_litert_state as files

__all__ = ["open_desk", "store"]
X, TAKE, BEYOND = np.float32([[1, 2]]), np.int32([0]), np.int32([7])
# Each file, and the first value of its answers to `X`, call by call.
KINDS = {
    "tensor": (files.recurrent, [6, 12, 18]),
    "resource": (lambda: files.with_resource(True), [6, 7, 8]),
}


def deploy(store, tmp_path, kind):
    """The file then picks the row `row` of its answer, and so can fail after its state changed."""
    (tensors, operators), *others = KINDS[kind][0]()
    tensors[1][0].name = "whole"
    tensors += [files.tensor("row", (1,), "int32"), files.floats("y")]
    row, picked = len(tensors) - 2, len(tensors) - 1
    operators.append(("GATHER", [1, row], [picked], "GatherOptions", {}))
    path = tmp_path / "model.tflite"
    files.write(path, (tensors, operators), *others, inputs=[0, row], outputs=[picked])
    model = sdk.load(path)
    interface = Interface(model.inputs, model.outputs)
    install(store.root, 1, variants={"tflite-fp32": path.read_bytes()}, interface=interface)
    return KINDS[kind][1]


def call(caller, row=TAKE):
    return caller.infer({"x": X, "row": row})["y"][0, 0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shared", [False, True])
def test_each_stream_has_variables_of_its_own(store, open_desk, tmp_path, kind, shared):
    one, two, three = deploy(store, tmp_path, kind)
    open_desk()
    model = sdk.load("scaler", shared=shared)
    with model.stream() as first, model.stream() as second:
        callers = (first, model, first, second, model)
        assert list(map(call, callers)) == [one, one, two, one, one]
        for failing in (first, model.stream()):
            with pytest.raises(InferenceError):
                call(failing, BEYOND)
        if kind == "tensor":
            assert (call(first), call(failing)) == (three, one)
        else:
            with pytest.raises(StateLostError, match="cannot be put back"):
                call(first)
        first.reset()
        assert (call(first), call(second)) == (one, two)


def test_the_worker_keeps_them_through_a_pause_and_its_end_is_an_error(store, open_desk, tmp_path):
    one, two, _ = deploy(store, tmp_path, "tensor")
    open_desk(idle_limit=1)
    with sdk.load("scaler", shared=True).stream() as stream:
        call(stream)
        time.sleep(1.3)
        assert call(stream) == two
        for worker in workers(os.getpid()):
            worker.kill()
        eventually(lambda: not workers(os.getpid()))
        for _ in range(2):
            with pytest.raises(StateLostError, match="Call `reset`"):
                call(stream)
        stream.reset()
        assert [call(stream), call(stream)] == [one, two]


def test_an_agent_that_ignores_streams_is_noticed(store, open_desk, tmp_path, monkeypatch):
    deploy(store, tmp_path, "tensor")
    monkeypatch.setattr(pool, "replace", lambda old, **new: replace(old, **new, remembers=False))
    open_desk()
    with pytest.raises(UnavailableError, match="too old"):
        call(sdk.load("scaler", shared=True).stream())
