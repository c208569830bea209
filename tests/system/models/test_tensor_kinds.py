"""Scalar, bool, integer, text and empty tensors, from a deployment to an app's call."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from msgspec.structs import replace

import sdk
from agent.state.store_writer import StoreWriter
from sdk.store.race_results import Race
from tests.system.rig import deploy

# Arithmetic on the ids would keep it off OpenVINO.
NUMBERS = """(float gain, bool flip, uint8[N,2] pixels, int64[N,2] ids, float[0,2] past)
    => (float twice, bool other, int64[N,4] both, uint8[N,2] same, float[0,2] none) {
    twice = Add(gain, gain)  other = Not(flip)  wide = Cast<to = 7>(pixels)
    both = Concat<axis = 1>(wide, ids)  same = Identity(pixels)  none = Relu(past) }"""
# Only ONNX Runtime has these types.
OTHERS = """(string[N] words, double[N] times) => (string[N] same, double[K] late)
    <double noon = {1e9}> { same = Identity(words)  is = Greater(times, noon)
    late = Compress(times, is) }"""


def numbers(rows):
    return {
        "gain": np.array(1.5, np.float32),
        "flip": np.array(True),
        "pixels": np.full((rows, 2), 200, np.uint8),
        "ids": np.full((rows, 2), 2**24 + 1),
        "past": np.zeros((0, 2), np.float32),
    }


def others(*times):
    return {"words": np.array(["é"] * len(times), object), "times": np.array(times, np.float64)}


@pytest.mark.parametrize(
    ("graph", "calls", "skipped", "runtimes"),
    [
        (NUMBERS, [numbers(2), numbers(0)], "openvino", ["onnxruntime"]),
        pytest.param(
            NUMBERS,
            [numbers(2), numbers(0)],
            "",
            ["onnxruntime", "openvino"],
            marks=pytest.mark.full,
        ),
        pytest.param(
            OTHERS,
            [others(1, 1.7e9 + 0.125), others(1), others()],
            "",
            ["onnxruntime"],
            marks=pytest.mark.full,
        ),
    ],
    ids=["numbers", "numbers-on-openvino", "text-and-float64"],
)
def test_each_candidate_answers_exactly(rig, monkeypatch, graph, calls, skipped, runtimes):
    monkeypatch.setenv("EDGE_SKIP_RUNTIMES", skipped)
    store = StoreWriter(Path(rig.device().config.store))
    monkeypatch.setenv("EDGE_STORE", str(store.root))
    path = rig.folder / "kinds.onnx"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {graph}'), path)
    assert deploy(path, max_threads=1, variants=["onnx-fp32"]).state == "active"

    plain, active = onnxruntime.InferenceSession(path), store.pointer("kinds").active
    assert sorted(each.runtime for each in active.race.passing) == runtimes
    for candidate in active.race.passing:
        if candidate.verdict != "selected":
            race = Race((replace(candidate, verdict="selected"),))
            store.switch("kinds", replace(active, race=race))
        for shared in (False, True):
            model = sdk.load("kinds", follow=False, shared=shared)
            for feeds in calls:
                answers = model.infer(feeds).values()
                for answer, wanted in zip(answers, plain.run(None, feeds), strict=True):
                    np.testing.assert_array_equal(answer, wanted, strict=True)
                    assert type(answer) is np.ndarray and answer.flags.writeable
