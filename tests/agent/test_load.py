"""`edge-agent load`: the device's whole way of a model, with no host and no network."""

import json
import os
import shutil
import socket
from functools import partial

import pytest

import sdk
from agent.deployment.handover import Handover
from agent.sideload import load_bundle
from agent.state.ledger_file import read_ledger
from sdk.base.locks import is_locked
from sdk.errors import EdgeError
from sdk.store.policy import RunPolicy
from tests.bundles import Keys, X, scaler
from tests.formats import NEWER
from tests.processes import Agent, edge_agent, eventually
from tests.serving import NEGATIVE, nan_on_negatives, serving

# Stands in for a runtime that segfaults or hangs, which no small real model makes one do.
FAULTY_RUNTIME = """
import ctypes, sys, time
if "sdk.base.process" in sys.argv:
    import onnxruntime
    real = onnxruntime.InferenceSession

    class Session(real):
        def __init__(self, model, *arguments, **options):
            self.content = open(model, "rb").read() if isinstance(model, str) else b""
            if b"segfault" in self.content:
                ctypes.string_at(0)
            super().__init__(model, *arguments, **options)

        def run(self, *arguments, **options):
            if b"hang" in self.content:
                time.sleep(600)
            return super().run(*arguments, **options)

    onnxruntime.InferenceSession = Session
"""


@pytest.fixture
def keys():
    return Keys()


@pytest.fixture
def agent(keys, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", str(tmp_path / "store"))
    made = Agent(keys.config(tmp_path / "store", call_timeout=8), tmp_path)
    yield made
    made.stop()


def load(agent, bundle, *options, **expected):
    result = edge_agent(
        "load", bundle, "--config", agent.config_path, "--json", *options, **expected
    )
    return json.loads(result.stdout)


def test_a_bundle_is_raced_and_served(keys, agent, tmp_path):
    result = load(agent, keys.bundle(tmp_path / "a.edge", 2), "--max-threads", "1")
    assert (result["state"], result["selected"]["variant"]) == ("active", "onnx-fp32")
    assert {each["threads"] for each in result["candidates"]} - {None} == {1}
    assert sdk.infer("scaler", X)[0, 0] == 2
    assert f"scaler: {result['version']} serves as onnx-fp32" in edge_agent("status").stdout


def test_a_foreign_or_wrong_bundle_changes_nothing(keys, agent, tmp_path):
    load(agent, keys.bundle(tmp_path / "a.edge", 2))
    assert "unknown key" in load(agent, Keys().bundle(tmp_path / "b.edge", 3), status=2)["error"]
    wrong = keys.bundle(tmp_path / "c.edge", 3, variants={"onnx-fp32": scaler(4)})
    assert "No variant passed" in load(agent, wrong, status=1)["reason"]
    refused = load(agent, keys.bundle(tmp_path / "d.edge", 3), "--require", "cuda", status=1)
    assert "cuda is required" in refused["reason"]
    assert sdk.infer("scaler", X)[0, 0] == 2
    assert len(list(agent.store.versions.iterdir())) == 1


def test_a_bundle_that_is_rejected_at_once_leaves_no_file(keys, agent, tmp_path, monkeypatch):
    # The rejection then comes within the supervisor's first round.
    monkeypatch.setattr("agent.supervisor._TICK_SECONDS", 90)
    options = {"name": None, "policy": RunPolicy(require="cuda"), "timeout": 90}
    bundle = keys.bundle(tmp_path / "a.edge", 2)
    assert load_bundle(bundle, agent.config, **options).state == "rejected"
    assert [*agent.store.versions.iterdir(), *agent.store.blobs.folder.iterdir()] == []


def test_an_agent_whose_store_was_emptied_still_serves_and_rolls_back(keys, agent, tmp_path):
    serving(agent)
    eventually(lambda: read_ledger(agent.store).starts)
    shutil.rmtree(agent.store.root)
    eventually(lambda: "were deleted, and are back" in agent.log)
    assert is_locked(agent.store.lock)
    assert read_ledger(agent.store).starts == 1
    load(agent, keys.bundle(tmp_path / "a.edge", 2))
    load(agent, keys.bundle(tmp_path / "b.edge", 3, variants=nan_on_negatives(3)))
    model = sdk.load("scaler", shared=True)
    eventually(lambda: model.infer(NEGATIVE)[0, 0] == -2)


def test_candidates_that_crash_hang_or_err_lose_and_the_agent_lives(keys, agent, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_RUNTIME)
    agent.env = {"PYTHONPATH": str(tmp_path)}
    agent.start()
    # One core: one candidate for each variant.
    os.sched_setaffinity(agent.process.pid, [min(os.sched_getaffinity(0))])
    eventually(lambda: "runs as" in agent.log)
    variants = {
        "onnx-fp16": scaler(2, padding=b"segfault"),
        "onnx-int8": scaler(2, padding=b"hang"),
        "onnx-int8-dynamic": scaler(2.5),
        "onnx-mixed": b"no model",
        "onnx-fp32": scaler(2),
    }
    result = load(agent, keys.bundle(tmp_path / "a.edge", 2, variants=variants))
    said = {
        each["variant"]: f"{each['verdict']}: {each['reason']}" for each in result["candidates"]
    }
    assert said["onnx-fp16"].startswith("failed: it crashed with SIGSEGV")
    assert said["onnx-int8"] == "failed: it gave no answer within 8 s"
    assert said["onnx-int8-dynamic"].startswith("inaccurate")
    assert said["onnx-mixed"].startswith("failed")
    assert (result["selected"]["variant"], result["selected"]["threads"]) == ("onnx-fp32", 1)
    assert agent.process.poll() is None


def test_an_older_running_agent_refuses_a_newer_load_at_once(keys, agent, tmp_path, monkeypatch):
    agent.start()
    eventually(lambda: "runs as" in agent.log)
    monkeypatch.setattr("agent.sideload.Handover", partial(Handover, format=NEWER))
    options = {"name": None, "policy": RunPolicy()}
    with pytest.raises(EdgeError, match=rf"running agent.*format {NEWER}.*Upgrade"):
        load_bundle(keys.bundle(tmp_path / "a.edge", 2), agent.config, timeout=90, **options)
    assert not [*agent.store.agent.glob("*.load"), *agent.store.agent.glob("*.refused")]


def test_a_second_agent_on_one_store_is_refused(agent):
    agent.start()
    eventually(lambda: "runs as" in agent.log)
    assert "Another agent" in edge_agent("run", "--config", agent.config_path, status=1).stderr


def test_doctor_tries_each_runtime(agent):
    found = json.loads(edge_agent("doctor", "--json").stdout)
    levels = {finding["subject"]: finding["level"] for finding in found["findings"]}
    assert levels["onnxruntime on cpu"] == "ok"
    assert "tensorrt" in {each["provider"] for each in found["capabilities"]}


def test_a_taken_http_port_does_not_cost_the_device_its_agent(keys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = keys.config(tmp_path / "store", http=f"127.0.0.1:{taken.getsockname()[1]}")
        with Agent(config, tmp_path) as agent:
            eventually(lambda: "runs as" in agent.log)
    assert "ERROR HTTP is off" in agent.log
