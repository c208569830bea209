"""The agent and an app on emulated Arm cores. The timings mean nothing; the answers do."""

import os
import subprocess

import numpy as np
import pytest
from msgspec.structs import replace

import host_tools
import sdk
from host_tools.builder.options import BuildOptions
from host_tools.builder.pipeline import build_files
from host_tools.builder.variants import RECIPES
from sdk.bundle.guard import Fallback, Guard
from sdk.bundle.manifest import encode_manifest
from sdk.runtimes.backends import ARM_FP16_VARIANTS
from tests.host_tools.builder import models
from tests.host_tools.builder.models import normal
from tests.system.machines.emulated import board_python
from tests.tools import ROOT

MODEL, SAMPLES = ROOT / "examples/fashion.onnx", ROOT / "examples/fashion.npz"
APP = """
import numpy, platform, sdk, sys
assert platform.machine() == "aarch64"
numpy.save(sys.argv[2], sdk.infer("fashion", numpy.load(sys.argv[1])["image"][:32]))
"""
FP16 = set(ARM_FP16_VARIANTS)
FLOATS = [RECIPES[name].fp16_of for name in ARM_FP16_VARIANTS]


def deploy(model, **options):
    """Each further number of threads would only repeat the same emulated kernels."""
    [outcome] = host_tools.deploy(model, target="rpi", max_threads=1, **options).devices
    return outcome


def check_floats(outcome, has_fp16):
    """Every float candidate computes in the precision that its name says, or cannot race."""
    assert outcome.state == "active", outcome.reason
    exact = [each for each in outcome.candidates if each.variant in FLOATS]
    assert {each.runtime for each in exact} == {"onnxruntime", "openvino", "litert", "ncnn"}
    assert all(each.p50_ms and each.snr_db > 90 for each in exact), exact
    halves = [each for each in outcome.candidates if each.variant in FP16]
    assert {each.variant for each in halves} == FP16
    for each in halves:
        if has_fp16:
            # Rounding the answers to fp16 just once would leave 74 dB.
            assert each.p50_ms and 30 < each.snr_db < 70, each
        else:
            assert each.verdict == "unavailable" and "asimdhp" in each.reason, each


def check_classifier(agent, python, folder, has_fp16):
    outcome = deploy(MODEL, samples=SAMPLES)
    check_floats(outcome, has_fp16)
    passed = {each.variant for each in outcome.candidates if each.p50_ms}
    assert passed - FP16 == {*FLOATS, "onnx-int8", "tflite-int8"}, outcome.candidates

    manifest = agent.store.manifest(agent.store.pointer("fashion").active.version)
    once = sum(manifest.variant(name).size for name in passed - FP16)
    assert outcome.bytes_received < once + manifest.variant("tflite-fp16").size / 4

    env = {**os.environ, "EDGE_SKIP_RUNTIMES": "", "EDGE_STORE": agent.config.store}
    subprocess.run([python, "-c", APP, SAMPLES, folder / "scores.npy"], env=env, check=True)
    scores = np.load(folder / "scores.npy")
    original = sdk.load(MODEL).infer(np.load(SAMPLES)["image"][:32])
    assert np.mean(scores.argmax(1) == original.argmax(1)) >= 31 / 32
    assert np.linalg.norm(scores - original) < 0.1 * np.linalg.norm(original)


def make_unchecked_overflow(folder, _):
    """A version whose fp16 variants overflow, as if the host had let them through."""
    samples = {"x": normal(40, 3, 8, 8)}
    options = BuildOptions(name="overflowing", variants=[*FLOATS, *FP16], samples=samples)
    built = build_files(models.overflowing(folder / "m.onnx"), options, folder, target="rpi")
    assert {each.name: each.verdict for each in built.left_out} == dict.fromkeys(FP16, "inaccurate")
    halves = (
        replace(
            built.variant(floats),
            name=name,
            precision="fp16",
            guard=Guard((), (Fallback("onnx-fp32", "onnxruntime"),)),
            replay_snr_db=(25.0,),
        )
        for name, floats in zip(ARM_FP16_VARIANTS, FLOATS, strict=True)
    )
    spare = (built.variant("onnx-fp32"),)
    return encode_manifest(replace(built, variants=tuple(halves), fallbacks=spare, left_out=()))


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("board", "has_fp16"), [("pi4", False), ("pi5", True)])
def test_a_pi_takes_deployments_and_agrees_with_the_originals(rig, tmp_path, board, has_fp16):
    """One agent takes them all, since starting it under emulation is slow."""
    python = board_python(board, tmp_path)
    # Only the device has OpenVINO. Each replay gets a quarter of `call_timeout`.
    agent = rig.device("pi", "rpi", python=python, env={"EDGE_SKIP_RUNTIMES": ""}, call_timeout=24)
    check_classifier(agent, python, tmp_path, has_fp16)
    [device] = host_tools.status().devices
    assert (device.board.kind, device.board.machine) == ("rpi", "aarch64")
    assert ("asimddp" in device.board.features) == (board == "pi5")

    detector = models.small_yolo(tmp_path / "detector.onnx")
    samples = {"x": normal(300, 3, 32, 32)}
    check_floats(
        deploy(detector, samples=samples, variants=[*FLOATS, *ARM_FP16_VARIANTS]), has_fp16
    )

    if has_fp16:
        outcome = deploy(rig.bundle(1, make=make_unchecked_overflow))
        assert outcome.state == "rejected"
        found = {each.variant: each.verdict for each in outcome.candidates}
        assert found == dict.fromkeys(FP16, "inaccurate"), outcome.candidates
