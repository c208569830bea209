"""Automatic capture, with a real agent behind Mosquitto."""

import numpy as np
import pytest

import host_tools
import sdk
from sdk.bundle.reading import Reading, Rule
from sdk.captures.folder import CaptureFolder
from sdk.captures.record import KEPT
from tests.audited import Caller, make_audited
from tests.processes import eventually
from tests.system.rig import deploy


@pytest.mark.parametrize("capture", [True, pytest.param(False, marks=pytest.mark.full)])
def test_uncertain_inputs_are_captured_once_and_only_if_the_config_allows(
    rig, tmp_path, monkeypatch, capture
):
    agent = rig.device(capture=capture)
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    deploy(rig.bundle(1, readings=(Reading("y", Rule.HIGHEST),)))
    model, folder = sdk.load("scaler"), CaptureFolder(agent.store.root)
    sure, tie, other_tie = np.float32([[[9, 0, 0, 0]], [[5, 5, 0, 0]], [[0, 0, 5, 5]]])
    noise, rounds = np.random.default_rng(0), iter(range(10**6))

    def call(*inputs):
        for x in inputs * 10:
            model.infer(x + noise.normal(0, 0.01, (1, 4)).astype(np.float32))
        return next(rounds)

    if not capture:
        eventually(lambda: call(tie) > 100)
        assert not folder.path.exists()
        return
    eventually(lambda: call(sure, tie) > 60 and folder.held())
    eventually(lambda: call(other_tie) and len(folder.held()) > 1)
    model.keep(sure)
    eventually(lambda: len(folder.held()) > 2)
    [device] = host_tools.collect("scaler", tmp_path / "field", uncertain=True).devices
    inputs = [np.load(each.path)["x"].round().tolist() for each in device.samples]
    assert inputs == [tie.tolist(), other_tie.tolist()]
    assert [each.kind for each in folder.held()] == [KEPT]


@pytest.mark.full
def test_inputs_on_which_the_audit_disagreed_are_captured(rig, tmp_path, monkeypatch):
    agent = rig.device(capture=True)
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    deploy(rig.bundle(2, make=make_audited))
    caller, folder = Caller(sdk.load("scaler")), CaptureFolder(agent.store.root)
    eventually(lambda: caller.large() or folder.held())
    [device] = host_tools.collect("scaler", tmp_path / "field", disagreed=True).devices
    assert device.samples[0].reason == "the audit, with onnx-fp32, decided otherwise"
    assert np.load(device.samples[0].path)["x"].min() >= 20


@pytest.mark.full
def test_inputs_on_which_a_shadow_disagreed_are_captured(rig, tmp_path, monkeypatch):
    agent = rig.device(capture=True)
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    readings = (Reading("y", Rule.HIGHEST),)
    deploy(rig.bundle(1, readings=readings))
    deploy(rig.bundle(-1, readings=readings), shadow=True)
    model, folder = sdk.load("scaler"), CaptureFolder(agent.store.root)
    eventually(lambda: model.infer(np.float32([[9, 0, 0, 0]])).any() and folder.held())
    [sample] = host_tools.collect("scaler", tmp_path / "field").devices[0].samples
    assert (sample.kind, sample.reason[:10]) == ("disagreed", "the shadow")
