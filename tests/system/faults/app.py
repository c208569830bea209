"""An app that calls a model and a release all the time, in process, and prints what it gets.

It prints a `Sighting` whenever the answers change, and loads both afresh for each line on stdin.
A failed call ends it.
"""

import json
import select
import sys
import time
from collections import Counter
from typing import NamedTuple

import numpy as np

import sdk

MEMBERS = {"scaler": ("scaler",), "ocr": ("det", "rec")}
FACTORS_FILE = "factors.json"
_X = np.float32([[1, 2, 3, 4]])
_PAUSE_SECONDS = 0.02


class Sighting(NamedTuple):
    model: str
    version: str
    # What each member multiplied by.
    factors: dict
    # True for the first call after a load.
    is_fresh: bool
    # The app's calls since its last sighting, and the switches that fell inside a snapshot.
    counts: dict


class App:
    def __init__(self):
        self._counts, self._last = Counter(), {}
        self._models = {name: sdk.load(name) for name in MEMBERS}
        # Its files must outlast every update.
        self._first = self._models["ocr"].snapshot()
        self._first_factors = self._read_release(self._first)

    def run(self):
        self._call(self._models, is_fresh=True)
        while True:
            self._call(self._models, is_fresh=False)
            if select.select([sys.stdin], [], [], 0)[0]:
                if not sys.stdin.buffer.raw.read(1):
                    return
                self._call({it: sdk.load(it, follow=False) for it in MEMBERS}, is_fresh=True)
                assert self._read_release(self._first) == self._first_factors

    def _call(self, models, *, is_fresh):
        with models["ocr"].snapshot() as ocr:
            self._show("ocr", ocr.version, self._read_release(ocr), is_fresh)
            self._counts["switches inside a snapshot"] += models["ocr"].version != ocr.version
        factor, version = self._infer(models["scaler"])
        self._show("scaler", version, {"scaler": factor}, is_fresh)

    def _read_release(self, ocr):
        factors = {}
        for member in MEMBERS["ocr"]:
            factors[member], _ = self._infer(ocr[member])
            time.sleep(_PAUSE_SECONDS)  # So that switches fall inside snapshots.
        stated = json.loads(ocr.files[FACTORS_FILE].read_bytes())["factors"]
        assert factors == stated, f"a snapshot mixes versions: {factors} beside the file {stated}"
        return factors

    def _infer(self, model):
        answer, version = model.infer_with_version(_X)
        self._counts["calls"] += 1
        assert (answer == answer[0, 0] * _X).all(), answer
        assert model.fallback is None, model.fallback
        return float(answer[0, 0]), version

    def _show(self, model, version, factors, is_fresh):
        if is_fresh or self._last.get(model) != (version, factors):
            print(json.dumps(Sighting(model, version, factors, is_fresh, self._counts)), flush=True)
            self._counts.clear()
        if not is_fresh:
            self._last[model] = version, factors


def main():
    App().run()
