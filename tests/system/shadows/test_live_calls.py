"""Shadows and canaries on an app's live calls, with real models and agents."""

import http.client
import json
import signal

import numpy as np
import psutil
import pytest

import host_tools
import sdk
from sdk.bundle.reading import Reading, Rule
from tests import stateful
from tests.browser import chromium
from tests.bundles import X
from tests.processes import eventually, free_port, is_listening
from tests.released import as_released, upgrade
from tests.retrains import MODEL, PICTURES, calling, classifier, fine_tuned, shifted
from tests.serving import NEGATIVE, nan_on_negatives
from tests.system.rig import deploy, model_status
from tests.tools import edge, edge_json

FLOAT = {"variants": ["onnx-fp32"], "name": "fashion"}
READ = {"readings": (Reading("y", Rule.VALUES, spread=(1.0,)),)}


def shadow_after(calls):
    return eventually(lambda: (it := model_status().shadow).calls >= calls and it, timeout=180)


def roll_out(model, **options):
    options = {"canary": 1, "soak": 1, "min_calls": 10, "confirm": True, **FLOAT, **options}
    return host_tools.deploy(model, devices=["cam-1"], **options)


@pytest.mark.full
def test_a_shifted_shadow_is_seen_to_disagree_and_answers_no_call(rig, agent, tmp_path):
    deploy(MODEL, **FLOAT)
    expected = sdk.load("fashion").infer(PICTURES).argmax(axis=1)
    result = host_tools.deploy(
        shifted(tmp_path), devices=["cam-1"], shadow=True, samples={"image": PICTURES[:50]}, **FLOAT
    )
    assert (result.succeeded, result.shipment.comparisons[0].change) == (True, 100)
    with calling(classifier()) as answers:
        found = shadow_after(20)
    assert answers == np.resize(expected, len(answers)).tolist()
    assert (found.agreement, found.faults, found.p50_ms > 0) == (0, 0, True)
    assert {each.name for each in found.classes} <= set(sdk.load("fashion").class_names)
    assert "agrees 0.0% with the active version" in " ".join(edge("status").stdout.split())

    agent.kill()  # The twentieth call has saved the figures.
    agent.start().wait_until_connected(2)
    shown = edge_json("status")["devices"][0]["models"][0]["shadow"]
    assert (shown["version"], shown["agreement"], shown["calls"] >= 20) == (result.version, 0, True)

    deploy(fine_tuned(tmp_path), shadow=True, **FLOAT)
    assert model_status().shadow.calls == 0
    with calling(classifier(shared=True)):
        assert shadow_after(20).agreement > 0.7
    with host_tools.open_dashboard(port=0) as dashboard, chromium(tmp_path) as browser:
        browser.open(dashboard.url)
        eventually(lambda: "It answers no app, and agrees" in browser.text(".shadow"))
        assert browser.errors() == []


@pytest.mark.full
def test_a_shadow_that_fails_crashes_or_hangs_harms_nothing(rig, monkeypatch):
    waits = {"agent.live.comparison.trial._FIRST_PAUSE_SECONDS": 0.1}
    agent = rig.device(call_timeout=2, waits=waits)
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    deploy(rig.bundle(2, **READ))
    deploy(rig.bundle(3, variants=nan_on_negatives(3), **READ), shadow=True)
    model = sdk.load("scaler")

    def signal_the_shadow(number):
        [process] = psutil.Process(agent.process.pid).children()
        process.send_signal(number)

    with calling(lambda n: model.infer(NEGATIVE).item(0)) as answers:
        found = shadow_after(3)
        assert (found.errors, found.agreement) == (found.calls, 0)
        signal_the_shadow(signal.SIGSTOP)
        found = eventually(lambda: (it := model_status().shadow).hangs and it)
        shadow_after(found.calls + 1)
        signal_the_shadow(signal.SIGKILL)
        shadow_after(model_status().shadow.calls + 2)
    live = model_status().figures
    assert (set(answers), live.health) == ({-2}, "probation")
    assert live.errors + live.crashes + live.nans == 0


@pytest.mark.full
def test_calls_over_http_are_compared_and_never_answered_by_the_shadow(rig):
    port = free_port()
    rig.device(http=f"127.0.0.1:{port}")
    deploy(rig.bundle(2, **READ))
    deploy(rig.bundle(3, **READ), shadow=True)
    eventually(lambda: is_listening(port))
    client = http.client.HTTPConnection("127.0.0.1", port)
    tensor = {"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [1, 2, 3, 4]}

    def ask(name):
        client.request("POST", f"/v2/models/{name}/infer", json.dumps({"inputs": [tensor]}))
        return json.load(client.getresponse())

    with calling(lambda n: ask("scaler")["outputs"][0]["data"][0]) as answers:
        assert shadow_after(3).agreement == 0
    assert (set(answers), "No model" in ask("scaler@shadow")["error"]) == ({2}, True)


@pytest.mark.full
def test_versions_with_a_state_are_compared_from_a_fresh_one(rig, agent):
    path = rig.folder / "scaler.onnx"
    path.write_bytes(stateful.summing(2)["onnx-fp32"])
    built = {"state": {"sum_out": "sum"}, "samples": {"x": np.repeat(X, 8, axis=0)}}
    deploy(path, variants=["onnx-fp32"], **built)
    deploy(path, variants=["onnx-fp32"], meta={"run": "2"}, shadow=True, **built)
    with sdk.load("scaler").stream() as stream, calling(lambda n: stream.infer(X)):
        found = shadow_after(5)
    assert (found.agreement, "first step of a sequence" in found.text) == (1, True)


@pytest.mark.full
def test_a_canary_stops_shifted_classes_without_samples_and_passes_a_fine_tune(agent, tmp_path):
    good = host_tools.deploy(MODEL, devices=["cam-1"], **FLOAT).version
    with calling(classifier()):
        eventually(lambda: model_status().figures.calls)
        result = roll_out(shifted(tmp_path), soak=0, min_calls=0)
        assert (result.rollout.state, result.rollout.live_answers.change) == ("stopped", 100)
        assert "add --max-change 100" in result.rollout.reason
        assert model_status().version == good

        result = roll_out(fine_tuned(tmp_path))
        answers = result.rollout.live_answers
        assert (result.succeeded, answers.calls >= 20, answers.notes) == (True, True, ())
        assert roll_out(tmp_path / "shifted" / MODEL.name, max_change=100).succeeded


@pytest.mark.full
def test_a_rollout_says_when_an_old_agent_or_too_few_calls_left_it_without_evidence(rig):
    def answers(factor):
        arguments = ("--device=cam-1", "--canary=1", "--soak=0", "--min-calls=0")
        return " ".join(edge("deploy", rig.bundle(factor, **READ), *arguments).stdout.split())

    agent = as_released(rig.enrol()).start().wait_until_connected()
    assert "NOT compared on cam-1: there was no earlier version." in answers(2)
    assert "NOT compared on cam-1: the agent is too old." in answers(3)
    upgrade(agent).wait_until_connected(2)
    assert "too few calls to compare the answers with confidence: 0 distinct" in answers(4)
