"""Each row of `SYSTEMS` has real aarch64 wheels, and they run the example under emulation."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest
from packaging.version import Version

import host_tools
import sdk
from agent.service.runtimes import OPTIONAL
from sdk.hardware.packages import PAIRINGS, SYSTEMS
from tests.reference.packages import own_target
from tests.system.machines.arm_wheels import requirements, resolve
from tests.system.machines.emulated import STAND_INS, board_python
from tests.tools import ROOT

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

MODEL, SAMPLES = ROOT / "examples/fashion.onnx", ROOT / "examples/fashion.npz"
RUN_THE_EXAMPLE = """
import json, numpy, sys
from sdk.hardware.board import read_board, system_release
from sdk.runtimes.backends import open_runner, probe
from sdk.runtimes.runner import RunnerConfig

model, samples, *runtimes = sys.argv[1:]
feeds, scores = {"image": numpy.load(samples)["image"][:2]}, {}
for runtime in ("onnxruntime", "openvino"):
    runner = open_runner(RunnerConfig(path=model, runtime=runtime, provider="cpu", threads=1))
    [scores[runtime]] = [each.tolist() for each in runner.run(feeds).values()]
faults = [found.reason for found in (probe(each, "cpu") for each in runtimes) if not found.works]
print(json.dumps([system_release(read_board()), sys.version_info[:2], scores, faults]))
"""


@pytest.mark.parametrize("has_coral", [False, True], ids=["alone", "with a Coral"])
@pytest.mark.parametrize("system", SYSTEMS)
def test_each_system_has_wheels_that_go_with_its_numpy(system, has_coral):
    row, target = SYSTEMS[system], "coral" if has_coral else own_target(system)
    wheels = resolve(system, row.python, *requirements(system, target))
    assert {"onnxruntime", *(each.modules[0] for each in OPTIONAL)} <= wheels.keys()
    assert not [name for name in wheels if "opencv" in name]
    # Only a numpy that is too old for ONNX Runtime moves, and never to the next major version.
    own, chosen = Version(row.numpy), Version(wheels["numpy"])
    assert chosen == own or (own < Version("1.21.6") and chosen.major == own.major)


@pytest.mark.parametrize("pairing", PAIRINGS, ids=lambda each: each.requirements[0])
def test_each_litert_for_a_coral_has_wheels_for_its_pythons(pairing):
    for python in pairing.pythons:
        wheels = resolve("Pi OS Bookworm", python, pairing.requirements)
        assert ("ai-edge-litert" if pairing.takes_ai_edge_litert else "tflite-runtime") in wheels


@pytest.mark.parametrize(
    ("board", "system", "target"),
    [
        ("orin", "JetPack 5", "coral"),
        ("orin", "JetPack 6", "jetson"),
        ("orin", "JetPack 7", "jetson"),
        ("pi4", "Pi OS Bookworm", "rpi"),
        ("pi5", "Pi OS Trixie", "coral"),
    ],
)
def test_the_wheels_of_each_system_run_the_example(tmp_path, board, system, target):
    python = board_python(board, tmp_path, system, target)
    runtimes = [each.runtime for each in OPTIONAL.values()] + ["litert"] * (target != "jetson")
    command = [python, "-c", RUN_THE_EXAMPLE, MODEL, SAMPLES, *runtimes]
    said = subprocess.check_output(command, env={**os.environ, "EDGE_SKIP_RUNTIMES": ""})
    recognised, version, scores, faults = json.loads(said.splitlines()[-1])
    assert (recognised, tuple(version), faults) == (system, STAND_INS[system].python, [])
    expected = sdk.load(MODEL).infer(np.load(SAMPLES)["image"][:2])
    for runtime in ("onnxruntime", "openvino"):
        np.testing.assert_allclose(scores[runtime], expected, atol=1e-3, err_msg=runtime)


def test_a_jetson_with_cores_offline_serves_on_the_cpu(rig, tmp_path):
    python = board_python("orin", tmp_path, "JetPack 6", "jetson")
    agent = rig.device("orin", "jetson", python=python)
    [outcome] = host_tools.deploy(rig.bundle(3, target="jetson")).devices
    assert outcome.state == "active", outcome.reason
    assert outcome.selected.runtime == "onnxruntime"
    app = (
        "import numpy, sdk; model = sdk.load('scaler'); "
        "print(model.provider, model.infer(numpy.ones((1, 4), 'f'))[0, 0])"
    )
    env = {**os.environ, "EDGE_STORE": agent.config.store}
    said = subprocess.check_output([python, "-c", app], env=env, text=True)
    assert said.split() == ["cpu", "3.0"]


def test_a_wheel_that_would_abort_there_is_refused(tmp_path):
    python = board_python("orin", tmp_path, "JetPack 6", "jetson", instead="onnxruntime==1.23.2")

    def run(code):
        command = [python, "-c", code, MODEL]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    unguarded = run("import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1])")
    assert unguarded.returncode == -signal.SIGABRT and "__n < this->size()" in unguarded.stderr
    refused = run("import sdk, sys; sdk.load(sys.argv[1])")
    assert refused.returncode == 1
    assert "1.23.2 aborts while some cores are offline" in refused.stderr
    assert "pip install 'onnxruntime>=1.16,<1.19' 'numpy<2'" in refused.stderr
