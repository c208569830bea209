"""One suite for every runner. TensorRT, CUDA and the Edge TPU are doubles; the rest are real."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from sdk.base.process import Child
from sdk.checks import runner_checks
from sdk.runtimes.backends import BACKENDS, find_backend, probe
from tests.doubles import coral, jetson
from tests.doubles.coral import app
from tests.tools import ROOT, missing

# Each TensorRT meets another binding, and each binding another TensorRT.
JETSONS = [("8.5", "cuda-python-11"), ("8.6", "pycuda"), ("10.3", "cuda-python"), ("11", "pycuda")]
SETUPS = [
    (backend, board)
    for backend in BACKENDS
    if not backend.rare
    for board in (JETSONS if backend.runtime == "tensorrt" else [()])
]


def compile_for_the_double(environment, folder):
    command = shlex.split(environment["EDGE_EDGETPU_COMPILER"])
    model = runner_checks.MODELS / "pair.int8.tflite"
    subprocess.run([*command, model], cwd=folder, check=True, capture_output=True)
    return folder / "pair.int8_edgetpu.tflite"


@pytest.mark.parametrize(
    ("backend", "board"),
    SETUPS,
    ids=["-".join([backend.runtime, backend.provider, *board]) for backend, board in SETUPS],
)
def test_runner(backend, board, tmp_path):
    environment, compiled = {}, None
    if backend.provider in ("cuda", "tensorrt"):
        environment = jetson.environment(*board, ort_providers=True, favour_fp16=False)
    elif backend.provider == "edgetpu":
        environment = coral.environment(tmp_path)
        compiled = compile_for_the_double(environment, tmp_path)
    with Child({**environment, "EDGE_SKIP_RUNTIMES": ""}) as child:
        found = child.call(probe, backend.runtime, backend.provider, timeout=300)
        if found.version is None and not environment:
            missing(backend.runtime)
        assert found.available, found.reason
        for variant in runner_checks.variants(backend):
            launch = runner_checks.pair_launch(backend, variant, tmp_path / variant, compiled)
            for check in runner_checks.checks(backend, variant):
                print(variant, check.__name__)
                child.call(check, launch, timeout=300)


@pytest.mark.full
def test_torchscript_refuses_a_forked_child_where_it_would_hang(tmp_path):
    launch = runner_checks.pair_launch(find_backend("torch", "cpu"), "torchscript", tmp_path)
    with Child() as child:
        child.call(app.hold, launch, timeout=300)
        assert child.call(app.is_refused_after_fork, launch, timeout=300)


def hardware_check(folder, environment, *arguments):
    command = [sys.executable, ROOT / "scripts/hardware-check", *arguments]
    env = {**os.environ, **environment}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done, json.loads((folder / "hardware-report.json").read_text())


def test_hardware_check_fails_when_nothing_can_run(tmp_path):
    done, report = hardware_check(tmp_path, jetson.environment(gpu=None), "--only", "tensorrt")
    assert (done.returncode, report["ok"], report["doubles"]) == (1, False, True)
    assert "NO_DEVICE" in report["backends"][0]["reason"] and "to fix: " in done.stdout


@pytest.mark.full
def test_hardware_check_reports_each_check(tmp_path):
    environment = jetson.environment(favour_fp16=False)
    done, report = hardware_check(tmp_path, environment, "--only", "tensorrt")
    assert (done.returncode, report["ok"]) == (0, True), done.stdout
    assert len(report["backends"][0]["checks"]) == 20
    assert "error" not in report["doctor"]


@pytest.mark.full
def test_hardware_check_goes_on_after_a_failure(tmp_path):
    uncompiled = runner_checks.MODELS / "pair.int8.tflite"
    arguments = "--only", "litert", "--edgetpu-model", uncompiled
    done, report = hardware_check(tmp_path, coral.environment(tmp_path), *arguments)
    cpu, edgetpu = (backend["checks"] for backend in report["backends"])
    assert done.returncode == 1 and {row["result"] for row in cpu} == {"passed"}
    assert "not compiled" in edgetpu[0]["reason"] and len(edgetpu) == 6
