"""`edge bench` on devices, over MQTT."""

import threading

import numpy as np
import pytest

import host_tools
import sdk
from host_tools.benchmark.bench import bench
from host_tools.benchmark.runs import bench_history
from host_tools.connection.routes import connect
from host_tools.fleet.devices import find_device
from sdk.errors import InputError
from sdk.protocol.requests import LogsRequest
from tests.bundles import X, scaler
from tests.doubles import coral, jetson
from tests.processes import eventually
from tests.system.rig import files_of, scaler_bundle
from tests.tools import ROOT, edge, edge_json

BRIEF = 0.01


def two_variants(factor):
    return {"onnx-fp32": scaler(factor), "onnx-fp16": scaler(factor, padding=b"1")}


def test_the_local_device_by_default(tmp_path):
    deployed = host_tools.deploy(scaler_bundle(tmp_path, 2))
    [run] = edge_json("bench", "scaler", "--seconds", BRIEF)["runs"]
    [row] = run["timings"]
    assert (run["device"], run["version"], run["inputs"]) == ("local", deployed.version, "golden")
    assert (row["state"], row["deployed"]) == ("measured", True)
    assert row["threads"] == deployed.devices[0].selected.threads
    assert "Did you mean 'scaler'" in edge("bench", "scalar", status=2).stderr


def test_a_deployed_model_and_then_a_bundle_that_is_not(rig):
    agent = rig.device()
    for factor in (2, 3):
        host_tools.deploy(rig.bundle(factor, variants=two_variants(factor)), devices=["cam-1"])
    before = files_of(agent.store)

    [run] = bench("scaler", devices=["cam-1"], batches=[1, 5], seconds=BRIEF).runs
    assert [(row.state, row.batch, row.deployed) for row in run.timings] == [
        ("measured", 1, True),
        ("measured", 5, True),
        ("skipped", None, False),
    ]
    assert "not on the device" in run.timings[2].reason

    trial = rig.bundle(4, variants=two_variants(4))
    [tried] = bench(trial, devices=["cam-1"], seconds=BRIEF).runs
    assert [row.variant for row in tried.measured] == ["onnx-fp32", "onnx-fp16"]
    assert files_of(agent.store) == before
    assert not (agent.store.agent / "bench").exists()
    assert bench_history(devices=["cam-1"]).runs == (run, tried)
    with pytest.raises(InputError, match="does not fit"):
        bench("scaler", devices=["cam-1"], shapes={"x": (1, 9)})


@pytest.mark.full
def test_one_devices_trouble_does_not_cost_anothers_results(rig):
    rig.device("cam-1", tags={"site": "a"})
    rig.device("cam-2", tags={"site": "a"})
    rig.enrol("cam-3", tags={"site": "a"})
    host_tools.deploy(rig.bundle(2), devices=["cam-1"])
    with pytest.raises(InputError, match="--yes"):
        bench("scaler", tags={"site": "a"})
    # Too many rows for one message.
    sweep = {"batches": range(1, 17), "threads": range(900, 916), "seconds": BRIEF}
    good, lacking, offline = bench("scaler", tags={"site": "a"}, confirm=True, **sweep).runs
    assert good.error is None
    assert len({(row.threads, row.batch) for row in good.timings}) == len(good.timings) == 256
    assert "No model 'scaler'" in lacking.error
    assert "does not answer" in offline.error


@pytest.mark.full
def test_a_deployment_stops_a_benchmark_and_a_second_host_waits(rig, monkeypatch):
    agent = rig.device()
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    host_tools.deploy(rig.bundle(2), devices=["cam-1"])
    said, results = [], []
    options = {"devices": ["cam-1"], "batches": [1, 2, 3], "seconds": 600, "progress": said.append}
    long = threading.Thread(target=lambda: results.append(bench("scaler", **options)), daemon=True)
    long.start()
    eventually(lambda: any("timing" in text for text in said))
    assert "Another benchmark" in bench("scaler", devices=["cam-1"]).runs[0].error
    assert host_tools.deploy(rig.bundle(3), devices=["cam-1"]).succeeded
    long.join(90)
    assert "deployment" in results[0].runs[0].error
    assert sdk.infer("scaler", X)[0, 0] == 3


@pytest.mark.full
def test_an_interrupted_host_frees_the_device(rig):
    agent = rig.device()
    host_tools.deploy(rig.bundle(2), devices=["cam-1"])

    def interrupt(text):
        if "timing" in text:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bench("scaler", devices=["cam-1"], seconds=600, progress=interrupt)
    eventually(lambda: not (agent.store.agent / "bench").exists())
    assert bench("scaler", devices=["cam-1"], seconds=BRIEF).succeeded


@pytest.mark.full
def test_a_long_benchmark_outlasts_the_agents_session(rig):
    rig.device()
    with connect(rig.fleet, [find_device(rig.fleet, "cam-1")], print) as session:
        peer = session.peers["cam-1"]
        first = peer.hello.session
        for _ in range(1026):  # One more than a session of the agent answers.
            assert session.ask(peer, LogsRequest(1), 90)
        assert peer.hello.session != first


@pytest.mark.full
def test_a_model_file_is_built_for_a_jetson_and_its_engines_stay_apart(rig, tmp_path):
    agent = rig.device(target="jetson", env=jetson.environment())
    (model := tmp_path / "scaler.onnx").write_bytes(scaler(2))
    [run] = bench(model, target="jetson", seconds=BRIEF).runs
    assert ("onnx-fp16", "tensorrt") in {(row.variant, row.runs_on) for row in run.measured}
    assert not agent.store.names()

    assert host_tools.deploy(model, target="jetson").succeeded
    before = files_of(agent.store)
    [run] = bench("scaler", target="jetson", batches=[1, 64], seconds=BRIEF).runs
    assert [row.batch for row in run.measured if row.deployed] == [1, 64]
    assert files_of(agent.store) == before


@pytest.mark.full
def test_an_edge_tpu_is_borrowed_from_the_serving_worker(rig, tmp_path, monkeypatch):
    board = coral.environment(tmp_path)
    for name, value in board.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("EDGE_STORE", rig.device(target="coral", env=board).config.store)
    example = ROOT / "examples" / "fashion"
    options = {"samples": example.with_suffix(".npz"), "variants": ["edgetpu-int8"]}
    assert host_tools.deploy(example.with_suffix(".onnx"), target="coral", **options).succeeded
    model, image = sdk.load("fashion", shared=True), np.ones((1, 1, 28, 28), np.float32)
    answer = model.infer(image)
    [row] = bench("fashion", target="coral", seconds=BRIEF).runs[0].timings
    assert (row.state, row.provider, row.reason) == ("measured", "edgetpu", None)
    assert np.array_equal(model.infer(image), answer)
