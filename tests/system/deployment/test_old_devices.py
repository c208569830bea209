"""The last release's real agent, sdk, hub and host, beside today's, over a real broker."""

import json
import os
import subprocess

import pytest

import host_tools
import sdk
from sdk.errors import InputError
from sdk.runtimes.backends import ARM_FP16_VARIANTS
from sdk.runtimes.openvino.library import is_installed
from tests.bundles import X
from tests.doubles import coral
from tests.lossy import FALLBACK, make_guarded_version
from tests.processes import Hub, eventually
from tests.released import as_released, released_command, run_released, upgrade
from tests.stateful import summing
from tests.system.rig import deploy, model_status
from tests.tools import ROOT, edge, missing

MODEL, SAMPLES = ROOT / "examples/fashion.onnx", ROOT / "examples/fashion.npz"
WEIGHTS = os.urandom(200_000)
# It calls outside the checked range.
APP = """
import json, numpy, sdk
model = sdk.load(*sys.argv[1:])
print(json.dumps([model.variant, model.infer(numpy.full((1, 4), 50, "float32")).item(0)]))
"""


def guarded(rig, factor, **options):
    return rig.bundle(factor, make=make_guarded_version, **options)


def old_device(rig, *arguments, **options):
    return as_released(rig.enrol(*arguments, **options)).start().wait_until_connected()


def old_app(agent):
    return json.loads(run_released(APP, "scaler", env={"EDGE_STORE": agent.config.store}))


def raced(outcome):
    return {each.variant for each in outcome.candidates if each.p50_ms}


def released(module, *arguments):
    result = subprocess.run(
        released_command(module, *arguments), capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.full
def test_a_stream_keeps_its_version_on_an_old_agent(rig, monkeypatch):
    def deploy_summing(factor):
        (path := rig.folder / "scaler.onnx").write_bytes(summing(factor)["onnx-fp32"])
        options = {"state": {"sum_out": "sum"}, "samples": {"x": X.repeat(16, axis=0)}}
        outcome = deploy(path, variants=["onnx-fp32"], max_change=100, **options)
        assert outcome.state == "active", outcome

    monkeypatch.setenv("EDGE_STORE", old_device(rig).config.store)
    deploy_summing(1)
    models = [sdk.load("scaler", shared=shared) for shared in (False, True)]
    streams = [model.stream() for model in models]
    for count, factor in enumerate((10, 100, 1000), 1):
        deploy_summing(factor)
        eventually(lambda: all(each.stream().infer(X)[0, 0] == factor for each in models))  # noqa: B023
        assert [each.infer(X)[0, 0] for each in streams] == [count, count]


def test_an_old_agent_runs_float_and_is_refused_what_has_none(rig):
    agent = old_device(rig)
    outcome = deploy(guarded(rig, 2))
    assert (outcome.state, raced(outcome)) == ("active", {"onnx-fp32"})
    assert {each.variant for each in outcome.candidates} == {"onnx-fp32", "onnx-int8"}
    assert "runs float and not onnx-int8 until you upgrade" in outcome.old_agent

    with pytest.raises(InputError, match=r"'cam-1' is too old.*`edge device add cam-1`"):
        deploy(guarded(rig, 3, racing=["onnx-int8"]))
    assert old_app(agent) == ["onnx-fp32", 100]


@pytest.mark.full
def test_an_upgraded_agent_races_what_it_passed_over_and_rolls_back_without_a_host(rig):
    agent, hub = old_device(rig), rig.enter_context(Hub(rig.folder))
    for factor in (2, 3):
        assert deploy(guarded(rig, factor)).state == "active"
    upgrade(agent)
    eventually(lambda: "onnx-int8" in raced(model_status()))
    assert old_app(agent) in (["onnx-fp32", 150], [FALLBACK, 150])

    hub.stop()
    for folder in (rig.fleet.folder / "versions").iterdir():
        folder.rename(rig.folder / folder.name)
    host_tools.rollback("scaler", devices=["cam-1"], timeout=1)
    eventually(lambda: old_app(agent)[1] == 100)


@pytest.mark.full
def test_allow_unguarded_is_for_old_agents_only(rig):
    old, new = old_device(rig), rig.device("cam-2")
    bundle = guarded(rig, 2, racing=["onnx-int8"])
    printed = edge("deploy", bundle, "--allow-unguarded", "--device=cam-1", "--device=cam-2").stdout
    assert "cam-1: the agent is too old. It may run onnx-int8 UNGUARDED" in printed
    assert "cam-2: the agent" not in printed
    assert f"onnx-int8 is guarded: outside its checked range, {FALLBACK} answers." in printed
    assert (old_app(old), old_app(new)) == (["onnx-int8", 100], [FALLBACK, 100])


@pytest.mark.full
def test_an_old_agent_that_the_host_has_never_heard_runs_no_guarded_variant(rig):
    agent = as_released(rig.enrol())
    bundle = guarded(rig, 2, racing=["onnx-int8"])
    rig.enter_context(Hub(rig.folder))
    assert deploy(bundle, detach=True).state == "pending"
    agent.start().wait_until_connected()
    eventually(lambda: "is rejected" in agent.log)
    assert "Upgrade it with `edge device add`" in model_status().reason


@pytest.mark.full
def test_an_old_agent_and_an_old_app_take_a_bundle_from_a_file(rig):
    agent, bundle = rig.enrol(), guarded(rig, 2)
    released("agent.cli", "load", bundle, "--config", agent.config_path)
    assert old_app(agent) == json.loads(run_released(APP, bundle)) == ["onnx-fp32", 100]
    manifest = agent.store.manifest(agent.store.pointer("scaler").active.version)
    assert all(
        agent.store.blobs.is_intact(manifest.variant(n).file) for n in ("onnx-int8", FALLBACK)
    )


@pytest.mark.full
def test_an_old_hub_serves_a_fallback_as_a_delta_and_an_old_host_reads_the_report(rig):
    agent = rig.device()
    rig.enter_context(as_released(Hub(rig.folder)))
    bundle = guarded(rig, 2, racing=["onnx-int8"], weights=WEIGHTS)
    result = host_tools.deploy(bundle, devices=["cam-1"])
    [outcome] = result.devices
    assert (result.shipment.source, outcome.state, outcome.old_agent) == ("hub", "active", None)
    assert result.shipment.least_bytes <= outcome.bytes_received < 1.1 * len(WEIGHTS)
    assert old_app(agent) == [FALLBACK, 100]

    [device] = json.loads(released("host_tools.cli.main", "status", "--json"))["devices"]
    assert (device["models"][0]["state"], device["online"]) == ("active", True)


@pytest.mark.full
@pytest.mark.parametrize("old", ["agent", "host"])
def test_every_request_is_understood_across_releases(rig, old):
    def ask(*arguments):
        if old == "host":
            return released("host_tools.cli.main", *arguments)
        return edge(*arguments).stdout

    old_device(rig) if old == "agent" else rig.device()
    assert deploy(rig.bundle(2)).state == "active"
    assert len(json.loads(ask("logs", "cam-1", "--lines", "2", "--json"))["lines"]) == 2
    assert "onnxruntime on cpu" in ask("doctor", "--device", "cam-1")
    timed = ask("bench", "scaler", "--device", "cam-1", "--seconds", "0.05", "--json")
    assert json.loads(timed)["runs"][0]["timings"][0]["state"] == "measured"


@pytest.mark.full
def test_an_old_coral_is_not_taken_off_its_edge_tpu(rig, monkeypatch):
    env = coral.environment(rig.folder)
    monkeypatch.setenv("EDGE_EDGETPU_COMPILER", env["EDGE_EDGETPU_COMPILER"])
    old_device(rig, target="coral", env=env)
    bundle = host_tools.build(MODEL, rig.folder / "f.edge", target="coral", samples=SAMPLES).path
    with pytest.raises(InputError, match=r"'cam-1'.*nothing else runs on edgetpu"):
        deploy(bundle)
    assert deploy(bundle, allow_unguarded=True, require="edgetpu").selected.provider == "edgetpu"


@pytest.mark.full
def test_a_model_with_wide_integers_reaches_no_old_agent_that_would_cut_them(rig):
    if not is_installed():
        missing("openvino")
    bundle = rig.bundle(2, wide_integers="it hashes ids")
    old_device(rig, env={"EDGE_SKIP_RUNTIMES": "openvino"})
    assert deploy(bundle).state == "active"

    agent = old_device(rig, "cam-2", env={"EDGE_SKIP_RUNTIMES": ""})
    with pytest.raises(InputError, match=r"'cam-2' is too old.*may try openvino"):
        host_tools.deploy(bundle, devices=["cam-2"], allow_unguarded=True)
    assert agent.store.pointer("scaler") is None

    upgrade(agent).wait_until_connected()
    eventually(lambda: host_tools.status(devices=["cam-2"]).devices[0].online)
    [outcome] = host_tools.deploy(bundle, devices=["cam-2"]).devices
    assert {each.runtime for each in outcome.candidates if each.p50_ms} == {"onnxruntime"}


@pytest.mark.full
def test_each_agent_gets_only_its_own_golden_files_also_through_an_old_hub(rig):
    old, new = old_device(rig), rig.device("cam-2")
    hub = rig.enter_context(as_released(Hub(rig.folder)))
    for number in "12":
        options = {"variants": ["onnx-fp32"], "meta": {"number": number}}
        result = host_tools.deploy(MODEL, samples=SAMPLES, devices=["cam-1", "cam-2"], **options)
        assert result.shipment.source == "hub"
        for outcome in result.devices:
            assert outcome.state == "active"
            assert {each.variant for each in outcome.candidates} == {"onnx-fp32"}
    version = new.store.pointer("fashion").active.version
    golden = new.store.manifest(version).golden
    assert [old.store.blobs.holds(blob) for blob in golden.blobs] == [True, True, False, False]
    assert [new.store.blobs.holds(blob) for blob in golden.blobs] == [False, False, True, True]

    upgrade(old)
    hub.stop()
    for folder in (rig.fleet.folder / "versions").iterdir():
        folder.rename(rig.folder / folder.name)
    host_tools.rollback("fashion", devices=["cam-1"], timeout=1)
    eventually(lambda: old.store.pointer("fashion").active.version != version)


@pytest.mark.full
def test_an_old_agent_passes_over_ncnn_and_the_fp16_variants(rig):
    old_device(rig, target="rpi")
    variants = ["onnx-fp32", "tflite-fp32", "ncnn-fp32", *ARM_FP16_VARIANTS]
    outcome = deploy(MODEL, samples=SAMPLES, variants=variants, allow_unguarded=True)
    assert (outcome.state, raced(outcome)) == ("active", {"onnx-fp32", "tflite-fp32"})
