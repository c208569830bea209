"""Deployments to a Jetson and a Coral. The accelerators are the doubles in tests/doubles."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.doubles import coral, jetson
from tests.processes import eventually
from tests.system.rig import deploy, factor_served, model_status
from tests.tools import ROOT, edge, edge_json

MODEL, SAMPLES = ROOT / "examples/fashion.onnx", ROOT / "examples/fashion.npz"
APP = f"""
import json, numpy, sdk
samples = numpy.load({str(SAMPLES)!r})
model = sdk.load("fashion")
answers = [int(sdk.infer("fashion", image[None]).argmax()) for image in samples["image"][:100]]
print(json.dumps([model.variant, model.provider, model.fallback, answers]))
"""


def check_app_runs_on(variant, provider, env):
    result = subprocess.run([sys.executable, "-c", APP], env=env, capture_output=True, timeout=500)
    assert result.returncode == 0, result.stderr.decode()
    *placement, answers = json.loads(result.stdout)
    assert placement == [variant, provider, None]
    assert np.mean(np.load(SAMPLES)["labels"][:100] == answers) > 0.8


@pytest.fixture(scope="module")
def small_samples(tmp_path_factory):
    path = tmp_path_factory.mktemp("samples") / "fashion.npz"
    np.savez(path, **{name: rows[:900] for name, rows in np.load(SAMPLES).items()})
    return path


def test_a_jetson_builds_an_fp16_engine_and_apps_run_it_from_the_cache(edge_home):
    env = {**os.environ, **jetson.environment()}
    [device] = edge_json("deploy", MODEL, "--target", "jetson", "--device", "local", env=env)[
        "devices"
    ]
    winner = device["selected"]
    assert (winner["variant"], winner["runtime"]) == ("onnx-fp16", "tensorrt")
    assert (winner["graph_share"], device["accelerator_unused"]) == (1, None)
    assert "cpu" in {each["provider"] for each in device["candidates"] if each["p50_ms"]}

    def cache():
        return {path: path.stat().st_mtime_ns for path in edge_home.glob("local/store/cache/*/*")}

    built = cache()
    check_app_runs_on("onnx-fp16", "tensorrt", env)
    assert cache() == built != {}

    for path in built:
        path.write_bytes(path.read_bytes()[:-9])
    edge("deploy", MODEL, "--target", "jetson", "--device", "local", env=env)
    check_app_runs_on("onnx-fp16", "tensorrt", env)


def test_a_coral_runs_the_compiled_model(tmp_path, small_samples):
    env = {**os.environ, **coral.environment(tmp_path)}
    options = ("--target", "coral", "--device", "local", "--samples", small_samples)
    [device] = edge_json("deploy", MODEL, *options, env=env)["devices"]
    winner = device["selected"]
    assert (winner["variant"], winner["provider"]) == ("edgetpu-int8", "edgetpu")
    assert winner["graph_share"] == 1
    check_app_runs_on("edgetpu-int8", "edgetpu", env)

    # An app keeps the Edge TPU to itself.
    holder = "import sdk; model = sdk.load('fashion', shared=False); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder], env=env, **pipes) as app:
        app.stdout.readline()
        again = ("--meta", "again=1", "--timeout", "20")
        [device] = edge_json("deploy", MODEL, *options, *again, env=env, status=1)["devices"]
        app.kill()
    assert device["state"] == "pending"
    assert "edgetpu is busy" in device["reason"]


@pytest.mark.full
def test_a_coral_that_never_opens_serves_on_the_cpu_and_says_why(tmp_path, small_samples):
    env = {**os.environ, **coral.environment(tmp_path, opens=False)}
    command = ("deploy", MODEL, "--target", "coral", "--device", "local")
    command += ("--samples", small_samples)
    [device] = edge_json(*command, env=env)["devices"]
    assert device["selected"]["provider"] == "cpu"
    assert "no other process is using it" in device["accelerator_unused"]

    [device] = edge_json(*command, "--require", "edgetpu", env=env, status=1)["devices"]
    assert device["state"] == "rejected" and "will not open" in device["reason"]


def test_a_rehearsal_says_first_that_the_accelerator_is_absent_and_require_rejects():
    rehearsal = ("deploy", MODEL, "--target", "jetson", "--device", "local")
    printed = edge(*rehearsal).stdout
    assert printed.startswith("local: the accelerator is NOT used. This is a rehearsal")
    serving = edge_json("status")["devices"][0]["models"][0]
    assert "tensorrt" in serving["accelerator_unused"]

    required = edge_json(*rehearsal, "--meta", "v=2", "--require", "tensorrt", status=1)
    assert required["devices"][0]["state"] == "rejected"
    assert "tensorrt is required" in required["devices"][0]["reason"]
    assert edge_json("status")["devices"][0]["models"][0]["version"] == serving["version"]


def test_a_device_races_again_by_itself_when_its_runtimes_change(rig, agent):
    assert deploy(rig.bundle(2)).selected.provider == "cpu"
    for env, cpu_alone in ((jetson.environment(favour_fp16=False), False), ({}, True)):
        agent.stop()
        agent.env = env
        races = agent.log.count("is repaired")
        agent.start()
        eventually(lambda: agent.log.count("is repaired") > races)  # noqa: B023
        providers = {each.provider for each in model_status().candidates if each.p50_ms}
        assert (providers == {"cpu"}) == cpu_alone
    assert factor_served() == 2
