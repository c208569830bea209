"""The guard on a real device: the race's fallback, shared calls, HTTP, figures and status."""

import json

import msgspec
import pytest

import host_tools
import sdk
from agent.state.store_writer import StoreWriter
from host_tools.connection.routes import connect
from host_tools.fleet.home import Fleet
from host_tools.fleet.selection import select_devices
from sdk.app.metering.spool import spooled_tallies
from sdk.base.paths import local_store
from sdk.bundle.guard import Fallback
from tests.bundles import scaler
from tests.doubles import coral
from tests.doubles.coral import compiler
from tests.host_tools.converters.tflite_models import tensor, write_tflite
from tests.lossy import FALLBACK, INSIDE, OUTSIDE, flip_a_bit, make_clipping
from tests.processes import edge_agent, eventually, free_port
from tests.released import run_released
from tests.serving import clipping, figures, run_app
from tests.system.rig import deploy, model_status, scaler_bundle
from tests.system.serving.test_http import INFER, fetch, wait_until_serving
from tests.tools import edge

SECOND = "onnx-second-fallback"
OLD_APP = """
import numpy, sdk
for shared in (False, True):
    model = sdk.load("scaler", shared=shared)
    print(model.variant, model.infer(numpy.full((1, 4), 50, "float32")).item(0))
"""


def guarded(rig, factor, **options):
    return rig.bundle(factor, make=make_clipping, **options)


def held(store):
    manifest = store.manifest(store.pointer("scaler").active.version)
    everything = (*manifest.variants, *manifest.fallbacks)
    return {each.name for each in everything if store.blobs.is_intact(each.file)}


def test_calls_outside_the_range_are_answered_in_float_and_counted(rig, monkeypatch):
    port = free_port()
    agent = rig.device(http=f"127.0.0.1:{port}")
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    # No call is that quick, so it would be rolled back if the fallback's calls counted.
    outcome = deploy(guarded(rig, 2), max_latency_ms=0.0001)
    assert {each.variant for each in outcome.candidates} == {"onnx-int8"}
    assert outcome.selected.fallback == Fallback(FALLBACK, "onnxruntime")

    for model in (sdk.load("scaler", shared=shared) for shared in (False, True)):
        assert all(model.infer(OUTSIDE).item(3) == 100 for _ in range(15))
        assert model.unchecked_calls == 15
    wait_until_serving(agent, port)
    call = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": OUTSIDE.tolist()}
    assert fetch(port, INFER, json.dumps({"inputs": [call]}))[1]["outputs"][0]["data"][3] == 100
    eventually(lambda: figures(agent.store).calls == 31)

    live = model_status().figures
    assert (live.unchecked_calls, live.health, live.p50_ms) == (31, "probation", None)
    assert (live.unguarded_calls, live.old_sdk) == (0, False)
    lines = fetch(port, "/metrics")[1].decode().splitlines()
    [metric] = (line for line in lines if line.startswith("edgeship_model_unchecked_calls_total"))
    assert metric.endswith(" 31")

    old = run_released(OLD_APP, env={"EDGE_STORE": agent.config.store})
    assert old.split() == [FALLBACK, "100.0"] * 2
    eventually(lambda: figures(agent.store).old_sdk)
    said = " ".join(edge("status").stdout.split())
    assert "31 of 33 calls were outside the checked range" in said
    assert "input 'x' has values beyond the checked range" in said
    assert "An app with an old sdk" in said


def test_a_device_keeps_the_first_fallback_that_works_and_without_one_int8_loses(rig, agent):
    def files(factor, second):
        third = {"onnx-third-fallback": scaler(factor, padding=b"3")} if second == factor else {}
        return {"onnx-int8": clipping(factor), FALLBACK: scaler(7), SECOND: scaler(second), **third}

    assert deploy(guarded(rig, 2, files=files(2, 2))).selected.fallback.variant == SECOND
    assert held(agent.store) == {"onnx-int8", FALLBACK, SECOND}

    outcome = deploy(guarded(rig, 3, files=files(3, 8)))
    assert outcome.state == "rejected"
    assert "needs a float fallback, and none works here" in outcome.reason
    assert sdk.load("scaler").infer(OUTSIDE).item(3) == 100


@pytest.mark.full
def test_new_weights_bring_the_proven_fallback_alone_and_a_damaged_one_is_mended(rig, agent):
    for factor in (2, 3):
        files = {"onnx-int8": clipping(factor), FALLBACK: scaler(-factor), SECOND: scaler(factor)}
        bundle = guarded(rig, factor, files=files)
        assert deploy(bundle).state == "active"
    assert held(agent.store) == {"onnx-int8", SECOND}

    flip_a_bit(agent.store, agent.store.pointer("scaler").active.version, SECOND)
    eventually(lambda: model_status().state == "damaged")
    assert f"stored file of {SECOND}" in model_status().problem
    assert deploy(bundle).state == model_status().state == "active"
    assert sdk.load("scaler").infer(OUTSIDE).item(3) == 150


@pytest.mark.full
def test_the_agent_runs_a_fallback_whose_runtime_the_app_lacks(rig, agent):
    x, y = (tensor(name, (1, 4), "float32") for name in "xy")
    relu, absolute = (
        write_tflite(rig.folder / kind, kind, [x], y).read_bytes() for kind in ("RELU", "ABS")
    )
    files = {"tflite-int8": relu, "tflite-int8-fallback": absolute, FALLBACK: scaler(1)}
    offered = [Fallback("tflite-int8-fallback", "litert"), Fallback(FALLBACK, "onnxruntime")]
    app = """
sys.modules["onnxruntime"] = None
model = sdk.load("scaler")
print(model.shared, model.infer(-X).item(3), model.infer(-X).item(3), bool(model.fallback))
"""
    deploy(guarded(rig, 1, files=files, fallbacks=offered))
    assert run_app(app).stdout.split() == ["False", "4.0", "4.0", "False"]
    del files["tflite-int8-fallback"]
    deploy(guarded(rig, 1, files=files, fallbacks=offered[1:]))
    assert run_app(app).stdout.split() == ["False", "-4.0", "-4.0", "False"]
    eventually(lambda: figures(agent.store).unchecked_calls == 2)


@pytest.mark.full
def test_an_onnx_fallback_guards_an_edge_tpu_that_is_required(rig, tmp_path):
    board = coral.environment(tmp_path)
    agent = rig.device(env=board)
    x, y = (tensor(name, (1, 4), "float32") for name in "xy")
    relu = write_tflite(tmp_path / "model", "RELU", [x], y).read_bytes()
    files = {"edgetpu-int8": compiler.compiled(relu, mapped=1), FALLBACK: scaler(1)}
    assert deploy(guarded(rig, 1, files=files), require="edgetpu").state == "active"
    app = (
        "m = sdk.load('scaler'); print(m.provider, m.shared, m.infer(-X).min(), m.unchecked_calls)"
    )
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**board, "EDGE_STORE": agent.config.store}.items():
            patch.setenv(name, value)
        assert run_app(app).stdout.split() == ["edgetpu", "True", "-4.0", "1"]
        agent.stop()
        assert run_app(app).stdout.split() == ["edgetpu", "False", "-4.0", "1"]


def test_status_of_the_local_device_counts_and_sees_damage_with_no_agent(tmp_path):
    def local():
        return msgspec.to_builtins(host_tools.status().devices[0].models[0])

    for factor in (3, 2):
        host_tools.deploy(scaler_bundle(tmp_path, factor, make=make_clipping), devices=["local"])
    app = f"print(*(sdk.infer('scaler', x).item(3) for x in ({INSIDE.tolist()}, LARGE, LARGE)))"
    for _ in range(2):
        assert run_app(app).stdout.split() == ["20.0", "2000.0", "2000.0"]
    [on_device] = json.loads(edge_agent("status", "--json").stdout)["models"]
    before = local()
    with connect(Fleet.open(), select_devices(Fleet.open(), ["local"], None, {}), print):
        pass  # Its agent takes over what the apps left.
    assert not spooled_tallies(StoreWriter(local_store()), take=False)
    for model in (on_device, before, local()):
        assert (model["state"], model["figures"]["calls"]) == ("active", 6)
        assert model["figures"]["unchecked_calls"] == 4

    store = StoreWriter(local_store())
    pointer = store.pointer("scaler")
    for variant in ("onnx-int8", FALLBACK):
        flip_a_bit(store, pointer.active.version, variant)
    assert sdk.load("scaler").infer(INSIDE).item(3) == 30
    [on_device] = json.loads(edge_agent("status", "--json").stdout)["models"]
    for model in (on_device, local()):
        assert model["state"] == "damaged"
        assert f"the previous version, {pointer.previous.version[:8]}" in model["problem"]
