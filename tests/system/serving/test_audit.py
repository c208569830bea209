"""The audit, with a real agent behind Mosquitto."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from paho.mqtt import client as mqtt

import host_tools
import sdk
from agent.live.audit.progress import read_progress
from tests.audited import Caller, make_audited
from tests.browser import chromium
from tests.lossy import FALLBACK
from tests.processes import Hub, eventually, free_port, is_listening
from tests.release_bundles import make_release
from tests.released import as_released
from tests.serving import error_on_large, figures, run_app
from tests.system.rig import deploy, model_status, scaler_bundle
from tests.tools import edge

FIFTY = np.full((1, 4), 50, np.float32)
# Calls until an answer to a large input is right.
CALLERS = """
import http.client, json, os
client, random = http.client.HTTPConnection("127.0.0.1", sys.argv[2]), np.random.default_rng(0)

def post(x):
    tensor = {"name": "x", "shape": x.shape, "datatype": "FP32", "data": x.ravel().tolist()}
    body, headers = json.dumps({"inputs": [tensor]}), {"Content-Type": "application/json"}
    client.request("POST", "/v2/models/scaler/infer", body, headers)
    return np.array(json.load(client.getresponse())["outputs"][0]["data"])

call = post
if sys.argv[1] == "fork":
    call = sdk.load("scaler").infer
    if os.fork():
        sys.exit(os.wait()[1] != 0)
inputs = lambda: random.uniform(20, 100, (80, 8, 4)).astype(np.float32)
eventually(lambda: all([call(x).min() > 20 for x in inputs()]))
"""


def audited(rig, factor, **options):
    return rig.bundle(factor, make=make_audited, **options)


def audit_of(agent):
    found = figures(agent.store)
    return found and found.findings.audit


def until(call, condition):
    return eventually(lambda: call() or condition())


def overhear(rig):
    """Return a list that receives every message on the broker."""
    heard, client = [], mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    client.on_message = lambda client, data, message: heard.append(message.payload)
    client.connect("127.0.0.1", rig.mosquitto.port)
    client.subscribe("#")
    client.loop_start()
    rig.callback(client.loop_stop)
    rig.callback(client.disconnect)
    eventually(lambda: heard)
    return heard


def test_a_wrong_variant_is_demoted_with_no_network_and_stays_so(rig, agent):
    bundle = audited(rig, 2)
    assert deploy(bundle).selected.variant == "onnx-int8"
    rig.mosquitto.stop()
    model, pinned = sdk.load("scaler"), sdk.load("scaler", follow=False)
    assert model.infer(FIFTY)[0, 0] == 20
    until(Caller(model).large, lambda: model.variant == pinned.variant == "onnx-fp32")
    assert model.infer(FIFTY)[0, 0] == pinned.infer(FIFTY)[0, 0] == 100
    assert "onnx-int8 is demoted: in an audit of" in agent.log

    agent.kill()
    rig.mosquitto.start()
    agent.start().wait_until_connected(times=2)
    why = "points against the original, over the limit of 1"
    assert why in " ".join(edge("status").stdout.split())
    [shown] = json.loads(edge("status", "--json").stdout)["devices"][0]["models"]
    assert "onnx-int8 was demoted, and onnx-fp32 serves" in shown["problem"]
    assert {it["verdict"] for it in shown["candidates"] if "int8" in it["variant"]} >= {"demoted"}

    # Another number of threads makes it race again.
    assert deploy(bundle, max_threads=1).selected.variant == "onnx-fp32"
    assert deploy(audited(rig, 3), max_threads=1).selected.variant == "onnx-int8"
    assert model_status().problem is None
    told = host_tools.history("scaler").events[::-1]
    assert [each.action for each in told] == [
        *("deploy", "activated", "demoted"),
        *("deploy", "activated") * 2,
    ]
    assert (told[2].version, told[2].key) == (told[0].version, None)
    assert told[2].reason.startswith("onnx-int8: ") and why in told[2].reason


@pytest.mark.full
def test_a_sound_variant_stays_though_one_hard_input_comes_again_and_again(rig, agent):
    deploy(audited(rig, 2, original=False))
    model = sdk.load("scaler", shared=True)
    caller, hard = Caller(model), np.float32([[20, 50, 90, 30]])
    until(caller.ordinary, lambda: (it := audit_of(agent)) and it.calls >= 25)
    assert audit_of(agent).loss == 0

    def repeat():
        for noise in np.random.default_rng(0).normal(0, 0.3, (80, 1, 4)).astype(np.float32):
            model.infer(hard + noise)
            model.infer(hard * 10 + noise)  # The fallback answers this one.

    until(repeat, lambda: audit_of(agent).repeats >= 25)
    assert model.variant == "onnx-int8"
    shown = " ".join(edge("status").stdout.split())
    assert "onnx-int8 is audited against its float fallback" in shown
    assert "The bundle has no float variant with its weights" in shown

    until(caller.large, lambda: model.variant == FALLBACK)
    assert model.infer(FIFTY)[0, 0] == 100


@pytest.mark.full
@pytest.mark.parametrize("metered", [False, True])
def test_a_fine_tunes_original_comes_only_once_apps_use_it(rig, monkeypatch, metered):
    agent = rig.device(metered=metered)
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    rig.enter_context(Hub(rig.folder))
    for factor in (2, 3):
        assert deploy(audited(rig, factor)).selected.variant == "onnx-int8"
    manifest = agent.store.manifest(agent.store.pointer("scaler").active.version)
    original = manifest.variant("onnx-fp32").file
    assert not agent.store.blobs.holds(original)

    caller = Caller(sdk.load("scaler"))
    if metered:
        found = until(caller.ordinary, lambda: (it := audit_of(agent)) and it.calls > 30 and it)
        assert (found.reference, "metered" in found.why_not_original) == ("fallback", True)
    else:
        until(caller.ordinary, lambda: (it := audit_of(agent)) and it.reference == "original")
        calls = audit_of(agent).calls
        until(caller.ordinary, lambda: audit_of(agent).calls > calls)
    assert agent.store.blobs.holds(original) != metered


@pytest.mark.full
@pytest.mark.parametrize("way", ["http", "fork"])
def test_calls_over_http_and_in_a_forked_child_are_audited_too(rig, monkeypatch, way):
    port = free_port()
    agent = rig.device(http=f"127.0.0.1:{port}")
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    deploy(audited(rig, 2))
    eventually(lambda: is_listening(port))
    app = run_app(CALLERS, way, str(port))
    assert app.returncode == 0, app.stderr
    assert "onnx-int8 was demoted" in model_status().problem


@pytest.mark.full
def test_one_member_of_a_release_is_demoted_and_stays_so_when_another_changes(rig, agent):
    def release(det):
        members = {"det": det, "rec": 3}
        members = {name: {"make": make_audited, "factor": it} for name, it in members.items()}
        return scaler_bundle(rig.folder, members, make=make_release)

    deploy(release(2))
    rec = sdk.load("ocr/rec")
    until(Caller(rec).large, lambda: rec.variant == "onnx-fp32")
    deploy(release(4))
    status = model_status()
    assert [each.selected.variant for each in status.members] == ["onnx-int8", "onnx-fp32"]
    assert "onnx-int8 of ocr/rec was demoted" in status.problem


@pytest.mark.full
def test_an_old_agent_still_hears_of_a_new_apps_failures(rig, monkeypatch):
    agent = as_released(rig.enrol()).start().wait_until_connected()
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    deploy(rig.bundle(2))
    deploy(rig.bundle(3, variants=error_on_large(3)))
    for _ in range(3):
        assert "InferenceError" in run_app("sdk.infer('scaler', LARGE)").stderr
    eventually(lambda: model_status().state == "rolled_back")


@pytest.mark.full
def test_evidence_outlasts_a_power_cut_and_shows_on_the_dashboard(rig, agent, tmp_path):
    def saved_calls():
        return sum(each.evidence.calls for each in read_progress(agent.store).values())

    deploy(audited(rig, 2))
    caller = Caller(sdk.load("scaler"))
    until(caller.ordinary, lambda: (it := audit_of(agent)) and it.calls)
    saved = until(caller.ordinary, saved_calls)
    agent.kill()
    agent.start().wait_until_connected(times=2)
    assert until(caller.ordinary, lambda: audit_of(agent)).calls >= saved
    with host_tools.open_dashboard(port=0) as dashboard, chromium(tmp_path) as browser:
        browser.open(dashboard.url)
        eventually(lambda: "0 of 1 points vs original" in browser.text(".metrics"))
        assert browser.errors() == []


@pytest.mark.full
def test_a_demotion_on_a_canary_stops_the_rollout(rig, agent):
    with ThreadPoolExecutor(1) as pool:
        options = {"devices": ["cam-1"], "canary": 1, "soak": 100, "timeout": 120, "confirm": True}
        rollout = pool.submit(host_tools.deploy, audited(rig, 2), **options)
        eventually(lambda: agent.store.pointer("scaler") or (rollout.done() and rollout.result()))
        model = sdk.load("scaler", follow=False)
        until(Caller(model).large, lambda: rollout.done() or "is demoted" in agent.log)
    assert rollout.result().rollout.state == "stopped"
    assert "The audit demoted onnx-int8: in an audit" in rollout.result().rollout.reason


@pytest.mark.full
def test_the_audit_can_be_turned_off(rig, monkeypatch):
    agent = rig.device(audit=False)
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    deploy(audited(rig, 2))
    model = sdk.load("scaler")
    until(Caller(model).large, lambda: (it := figures(agent.store)) and it.calls > 10_000)
    assert (model.variant, audit_of(agent)) == ("onnx-int8", None)


def test_no_live_input_or_output_reaches_the_broker_or_the_disk(rig, tmp_path, monkeypatch):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    agent = rig.device(env={"TMPDIR": str(temporary)})
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    monkeypatch.setenv("TMPDIR", str(temporary))
    deploy(audited(rig, 2))
    for factor in (2, 3):
        deploy(rig.bundle(factor, variants=error_on_large(factor)), name="table")
    secret, beyond = np.float32(7.654321), np.float32(8642975)
    overheard = overhear(rig)
    # A runtime's error quotes the input, and the agent tries it on the previous version.
    app = run_app(f"sdk.load('table', shared=True).infer(X * 0 + {beyond})")
    assert str(int(beyond)) in app.stderr
    model, random = sdk.load("scaler"), np.random.default_rng(0)

    def call():
        for x in random.uniform(0, 10, (80, 8, 4)).astype(np.float32):
            x[::2] = secret
            model.infer(x)

    until(call, lambda: (it := audit_of(agent)) and it.calls >= 4)
    children = psutil.Process(agent.process.pid).children()
    holders = [each for each in children if "sdk.base.process" in each.cmdline()]
    filters = {Path(f"/proc/{each.pid}/coredump_filter").read_text() for each in holders}
    assert "00000000\n" in filters
    assert model_status().figures.findings.audit.calls >= 4
    host_tools.logs("cam-1")
    agent.stop()
    traffic = b"".join(overheard)
    assert b"onnx-int8" in traffic
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    for value in (secret, secret * 2, beyond):
        forms = (value.tobytes(), np.float64(value).tobytes(), f"{value:f}"[:7].encode())
        assert not [form for form in forms for data in (traffic, *stored) if form in data]
