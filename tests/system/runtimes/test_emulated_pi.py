"""The agent and an app on emulated Arm cores. The timings mean nothing; the answers do."""

import os
import subprocess

import numpy as np
import pytest

import host_tools
import sdk
from tests.system.machines.emulated import board_python
from tests.tools import ROOT

MODEL, SAMPLES = ROOT / "examples/fashion.onnx", ROOT / "examples/fashion.npz"
APP = """
import numpy, platform, sdk, sys
assert platform.machine() == "aarch64"
numpy.save(sys.argv[2], sdk.infer("fashion", numpy.load(sys.argv[1])["image"][:32]))
"""


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("board", ["pi4", "pi5"])
def test_a_pi_takes_a_deployment_and_agrees_with_the_original(rig, tmp_path, board):
    python = board_python(board, tmp_path)
    agent = rig.device("pi", "rpi", python=python)
    [outcome] = host_tools.deploy(MODEL, target="rpi", samples=SAMPLES).devices
    assert outcome.state == "active", outcome.reason
    passed = {each.variant for each in outcome.candidates if each.p50_ms}
    assert passed == {"onnx-fp32", "onnx-int8", "tflite-fp32", "tflite-int8"}, outcome.candidates
    [device] = host_tools.status().devices
    assert (device.board.kind, device.board.machine) == ("rpi", "aarch64")
    assert ("asimddp" in device.board.features) == (board == "pi5")

    env = {**os.environ, "EDGE_STORE": agent.config.store}
    subprocess.run([python, "-c", APP, SAMPLES, tmp_path / "scores.npy"], env=env, check=True)
    scores = np.load(tmp_path / "scores.npy")
    original = sdk.load(MODEL).infer(np.load(SAMPLES)["image"][:32])
    assert np.mean(scores.argmax(1) == original.argmax(1)) >= 31 / 32
    assert np.linalg.norm(scores - original) < 0.1 * np.linalg.norm(original)
