"""Drift from end to end: a real build, broker, agent and app."""

import json
import time

import numpy as np
import pytest

import host_tools
import sdk
from host_tools.cli.app import run
from host_tools.connection.routes import connect
from host_tools.fleet.devices import find_device
from sdk.errors import InputError
from tests.browser import chromium
from tests.processes import eventually
from tests.released import as_released
from tests.system.rig import deploy, scaler_bundle
from tests.tools import ROOT

MODEL = ROOT / "examples" / "fashion.onnx"
HURRIED = {"agent.live.drift._RATE": 8, "agent.live.drift._FIRST_RATE": 8}


@pytest.fixture(scope="module")
def pictures():
    return np.load(MODEL.with_suffix(".npz"))["image"]


@pytest.fixture
def camera(rig, monkeypatch):
    started = rig.device(waits=HURRIED, tags={"site": "north"})
    monkeypatch.setenv("EDGE_STORE", started.config.store)
    return started


def deploy_fashion(pictures):
    assert (
        deploy(MODEL, samples={"image": pictures[:200]}, variants=["onnx-fp32"]).state == "active"
    )


def verdict(name="fashion", device="cam-1"):
    return host_tools.drift(name, devices=[device]).devices[0].models[0]


def call_until(name, frames, is_done):
    """Call as an app with a fast camera does, so that many calls are sampled."""
    model, random = sdk.load(name, follow=False), np.random.default_rng(0)
    deadline = time.monotonic() + 120
    while not is_done():
        assert time.monotonic() < deadline
        for index in random.integers(len(frames), size=700):
            model.infer(frames[index : index + 1])
            time.sleep(0.0005)


def reported(rig):
    """The verdict that the broker retains, read without asking the device."""
    with connect(rig.fleet, [find_device(rig.fleet, "cam-1")], str, greet=False) as session:
        report = eventually(
            lambda: session.wait(lambda: False, 0.05) or session.peers["cam-1"].report
        )
    figures = report.models["fashion"].figures
    return figures and figures.findings.drift and figures.findings.drift.state


def printed(capsys, *arguments):
    capsys.readouterr()
    assert run(arguments) == 0
    return " ".join(capsys.readouterr().out.split())


def test_black_frames_are_reported_unasked_and_outlast_the_link(rig, camera, pictures, capsys):
    deploy_fashion(pictures)
    eventually(lambda: "too few calls yet: 0 of the 20" in verdict().text)
    call_until("fashion", 0 * pictures[:1], lambda: reported(rig) == "drifted")
    assert "cam-1: the pictures are black." in printed(capsys, "drift", "fashion")
    assert "the pictures are black. See `edge drift fashion`" in printed(capsys, "status")
    [device] = json.loads(printed(capsys, "drift", "fashion", "--tag", "site=north", "--json"))[
        "devices"
    ]
    assert (device["name"], device["drifted"]) == ("cam-1", True)
    camera.stop()
    said = printed(capsys, "drift", "fashion")
    assert "cam-1 (offline, as of " in said
    assert " s ago): the pictures are black." in said
    with pytest.raises(InputError, match=r"No device has 'fashon'\. Did you mean 'fashion'"):
        host_tools.drift("fashon")


@pytest.mark.full
def test_dark_frames_show_on_the_dashboard_and_clear_again(rig, camera, pictures, tmp_path):
    deploy_fashion(pictures)
    call_until("fashion", pictures[200:], lambda: reported(rig) == "steady")
    call_until("fashion", pictures[200:] / 5, lambda: reported(rig) == "drifted")
    assert "darker" in verdict().text
    with host_tools.open_dashboard(port=0) as dashboard, chromium(tmp_path) as browser:
        browser.open(dashboard.url)
        eventually(lambda: "darker" in browser.text(".drift dd"))
        assert "edge drift fashion" in browser.text(".alerts")
        call_until("fashion", pictures[200:], lambda: "No drift" in browser.text(".drift"))
        assert browser.errors() == []
    assert reported(rig) == "steady"


@pytest.mark.full
def test_each_member_of_a_release_has_its_own_verdict(rig, camera, pictures, tmp_path):
    np.save(tmp_path / "samples.npy", pictures[:200])
    model = f"model = '{MODEL}'\nvariant = ['onnx-fp32']\n"
    members = f"[models.a]\n{model}samples = 'samples.npy'\n[models.b]\n{model}"
    (tmp_path / "edge.toml").write_text(f"name = 'pair'\n{members}")
    assert deploy(tmp_path / "edge.toml").state == "active"
    call_until("pair/a", 0 * pictures[:1], lambda: verdict("pair/a").drifted)
    [device] = host_tools.drift("pair").devices
    states = {each.model: each.state for each in device.models}
    assert device.drifted
    assert states == {"pair/a": "drifted", "pair/b": "no_samples"}


@pytest.mark.full
def test_what_keeps_a_device_from_a_verdict_is_said(rig, camera, pictures, tmp_path):
    as_released(rig.enrol("old")).start().wait_until_connected()
    host_tools.deploy(scaler_bundle(tmp_path, 2), devices=["cam-1", "old", "local"])
    eventually(lambda: "built without samples" in verdict("scaler").text)
    assert "the agent is too old" in verdict("scaler", "old").text
    assert "no agent runs on local" in verdict("scaler", "local").text
    # The old agent reads a manifest that has a baseline.
    built = host_tools.deploy(
        MODEL, samples={"image": pictures[:50]}, variants=["onnx-fp32"], devices=["old"]
    )
    assert built.devices[0].state == "active"
