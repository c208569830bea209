"""Retrains of the example classifier, and an app that calls it."""

import threading
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import numpy_helper

import sdk
from tests.tools import ROOT

MODEL = ROOT / "examples" / "fashion.onnx"
PICTURES = np.load(MODEL.with_suffix(".npz"))["image"]


def retrained(folder, title, change):
    """Write `folder/title/fashion.onnx`, with `change` applied to the last layer's two tensors."""
    model = onnx.load(MODEL)
    for tensor in model.graph.initializer:
        if tensor.name.startswith("16."):
            values = change(numpy_helper.to_array(tensor)).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    (folder / title).mkdir()
    onnx.save(model, folder / title / MODEL.name)
    return folder / title / MODEL.name


def shifted(folder):
    return retrained(folder, "shifted", lambda values: np.roll(values, 1, axis=0))


def fine_tuned(folder, seed=0):
    noise = np.random.default_rng(seed).normal
    return retrained(folder, f"tuned-{seed}", lambda it: it + noise(0, it.std() / 5, it.shape))


@contextmanager
def calling(call, pause=0.002):
    """Run an app in a thread. `call` gets a counter, and what it returns is collected."""
    stop, answers = threading.Event(), []

    def run():
        while not stop.wait(pause):
            answers.append(call(len(answers)))

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield answers
        assert thread.is_alive(), "the app has failed"
    finally:
        stop.set()
        thread.join()


def classifier(name="fashion", **options):
    model = sdk.load(name, **options)
    return lambda n: int(model.infer(PICTURES[n % len(PICTURES)][None]).argmax())
