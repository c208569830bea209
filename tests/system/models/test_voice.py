"""The voice example, with the real Silero VAD, on synthesised speech."""

import re
import runpy
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import host_tools
import sdk
from benchmarks.models.cache import from_wheel
from tests.processes import eventually
from tests.speech import write_talk
from tests.tools import ROOT

pytestmark = pytest.mark.full
APP = ROOT / "examples/voice/segments.py"


def silero(folder, release):
    path = folder / f"silero-{release}.onnx"
    path.write_bytes(from_wheel(f"silero-vad=={release}", "silero_vad/data/silero_vad.onnx"))
    return path


def by_hand(path, chunks):
    session, state = onnxruntime.InferenceSession(path), np.zeros((2, 1, 128), "float32")
    for chunk in chunks:
        speech, state = session.run(None, {"input": chunk, "state": state, "sr": np.array(16000)})
        yield speech.item()


def test_the_example_finds_the_sentences_and_an_update_flips_no_decision(tmp_path):
    def deploy(path):
        options = {"samples": tmp_path / "talks", "set": {"sr": 16000}, "variants": ["onnx-fp32"]}
        deployment = host_tools.deploy(path, name="vad", **options)
        assert deployment.succeeded, deployment.devices

    (tmp_path / "talks").mkdir()
    for seed in range(2):
        write_talk(tmp_path / f"talks/{seed}.wav", seed)
    spoken = write_talk(talk := tmp_path / "talk.wav", 99)
    deploy(old := silero(tmp_path, "5.1.2"))

    chunks, model = list(runpy.run_path(APP)["chunks"](str(talk))), sdk.load("vad")
    version, state, streamed, plain = model.version, np.zeros((2, 1, 128), "float32"), [], []
    with model.stream() as stream:
        for step, chunk in enumerate(chunks):
            if step == 80:  # In the middle of the first sentence.
                deploy(silero(tmp_path, "6.3"))
                eventually(lambda: model.version != version)
            streamed.append(stream.infer(chunk).item())
            outputs = model.infer({"input": chunk, "state": state.copy(), "sr": 16000})
            state = outputs["stateN"]
            plain.append(outputs["output"].item())
    wanted = np.array(list(by_hand(old, chunks)))
    for answers in (streamed, plain):
        np.testing.assert_allclose(answers, wanted, atol=1e-3)
        np.testing.assert_array_equal(np.array(answers) > 0.5, wanted > 0.5)

    def run(path):
        return subprocess.run([sys.executable, APP, path], capture_output=True, text=True)

    printed = re.findall(r"([\d.]+) to ([\d.]+) s", run(talk).stdout)
    np.testing.assert_allclose(np.array(printed, float), spoken, atol=0.2)
    assert "Convert it: ffmpeg" in run(old).stderr
