"""`edge doctor --deep`, with real agents behind Mosquitto."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

import host_tools
import sdk
from host_tools.converters.edgetpu.compiler import COMPILER_VARIABLE
from host_tools.monitoring.doctor import _compiler_finding
from sdk.errors import InputError
from sdk.runtimes.backends import BACKENDS, find_backend
from tests.doubles import coral, jetson
from tests.processes import edge_agent
from tests.released import as_released
from tests.system.rig import deploy, factor_served, files_of
from tests.tools import ROOT, edge, edge_json

# An ONNX Runtime that fails on one of the checks' models, and quotes all that it can see.
INDISCREET = """
import os, pathlib, re
from sdk.runtimes import backends
real = backends.open_runner
def open_runner(config):
    if config.path.endswith("tokens.onnx"):
        config = pathlib.Path(os.environ["CONFIG"]).read_text()
        seen = re.findall(r'(?m)^(?:device_key|http_token|password) = "(.+)"', config)
        raise RuntimeError(" ".join(["no kernel:", *seen, os.environ["S3_KEY"], os.environ["URL"]]))
    return real(config)
backends.open_runner = open_runner
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def only(*runtimes):
    return {"EDGE_SKIP_RUNTIMES": " ".join({b.runtime for b in BACKENDS}.difference(runtimes))}


def check(**options):
    return host_tools.doctor(devices=["cam-1"], deep=True, **options)


def states(checkup, provider):
    return {row.state for row in checkup.checks["cam-1"] if row.provider == provider}


def test_a_failed_check_is_reported_without_secrets(rig, tmp_path):
    secrets = [
        "broker-password-1",
        "http-token-of-the-site",
        "wJalrXUtnFEMI",
        "5d672d79c15b",
        "77.125",
    ]
    (tmp_path / "sitecustomize.py").write_text(INDISCREET)
    env = {
        **only("onnxruntime"),
        "PYTHONPATH": f"{tmp_path}:{ROOT}",
        "CONFIG": str(tmp_path / "cam-1.toml"),
        "S3_KEY": secrets[2],
        "URL": f"https://blobs.example/model?X-Amz-Date=1&sig={secrets[3]}",
    }
    broker = replace(rig.mosquitto.broker, username="cam-1", password=secrets[0])
    agent = rig.device(env=env, broker=broker, http_token=secrets[1])
    with (agent.store.agent / "log").open("a") as log:
        print(f"WARNING 'scaler' failed on the sample [{secrets[4]}]", file=log)

    result = edge("doctor", "--device", "cam-1", "--deep", status=1)

    text = (tmp_path / "doctor-report.json").read_text()
    for secret in (*secrets, agent.config.device_key, rig.fleet.deploy_key().reveal()):
        assert secret not in text + result.stdout + result.stderr
    report = json.loads(text)
    rows = report["checks"]["cam-1"]
    [failed] = [row for row in rows if row["state"] != "passed"]
    assert (failed["check"], failed["state"]) == ("sizes_may_depend_on_int64_values", "failed")
    assert failed["reason"].startswith("RuntimeError: no kernel: [redacted] ")
    assert failed["reason"].count("[redacted]") == 5
    assert {row["variant"] for row in rows} == set(find_backend("onnxruntime", "cpu").variants)
    assert report["devices"]["cam-1"]["board"]["python"] and not report["healthy"]
    assert f"{len(rows) - 1} passed" in result.stdout and "no kernel" in result.stdout
    assert not (agent.store.agent / "bench").exists()


def test_an_old_agent_is_named_and_a_report_replaces_only_a_report(rig, tmp_path):
    as_released(rig.enrol(env=only())).start().wait_until_connected()
    for _ in range(2):
        checkup = check()
    [finding] = checkup.host
    assert "'cam-1' is too old" in finding.detail and not checkup.healthy
    assert finding.fix == "edge device add cam-1"
    assert finding.detail in checkup.report.read_text()

    (other := tmp_path / "labels.json").write_text("{}")
    with pytest.raises(InputError, match="is no report"):
        check(output=other)
    with pytest.raises(InputError, match="Add --deep"):
        host_tools.doctor(output="report.json")


def test_the_compilers_command_stays_out_of_the_findings(monkeypatch):
    monkeypatch.setenv(COMPILER_VARIABLE, "sshpass -p hunter2 ssh builder edgetpu_compiler")
    finding = _compiler_finding()
    assert (finding.level, finding.detail) == ("ok", f"the command in {COMPILER_VARIABLE}")


def test_a_key_that_only_watches_is_refused(rig, tmp_path, monkeypatch):
    rig.enrol()
    host_tools.add_key("wall", tmp_path / "wall.key", watch=True)
    monkeypatch.setenv("EDGE_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("EDGE_KEY_FILE", str(tmp_path / "wall.key"))
    with pytest.raises(InputError, match="can only watch"):
        check()
    assert not (tmp_path / "doctor-report.json").exists()


@pytest.mark.full
def test_the_local_device_and_the_agents_own_command(monkeypatch):
    monkeypatch.setenv("EDGE_SKIP_RUNTIMES", only("onnxruntime")["EDGE_SKIP_RUNTIMES"])
    found = edge_json("doctor", "--deep", "-o", "mine.json")
    assert {row["state"] for row in found["checks"]["local"]} == {"passed"}
    assert found["report"] == "mine.json"
    assert f"{len(found['checks']['local'])} passed" in edge_agent("doctor", "--deep").stdout


@pytest.mark.full
def test_a_jetson_is_checked_on_each_backend_and_a_deployment_comes_first(rig, monkeypatch):
    env = jetson.environment(ort_providers=True, favour_fp16=False)
    agent = rig.device(target="jetson", env={**env, **only("onnxruntime", "tensorrt")})
    monkeypatch.setenv("EDGE_STORE", agent.config.store)

    def deploy_once(text):
        if "checking" in text and not agent.store.names():
            assert deploy(rig.bundle(2)).state == "active"

    stopped = check(progress=deploy_once)
    assert "A deployment is under way" in stopped.host[0].detail and not stopped.healthy

    before, checkup = files_of(agent.store), check()
    assert checkup.healthy
    assert {(row.runtime, row.provider, row.state) for row in checkup.checks["cam-1"]} == {
        *(("onnxruntime", provider, "passed") for provider in ("cpu", "cuda", "tensorrt")),
        ("tensorrt", "tensorrt", "passed"),
    }
    assert (files_of(agent.store), factor_served()) == (before, 2)


@pytest.mark.full
def test_a_coral_lends_its_edge_tpu_and_never_passes_unchecked(rig, tmp_path, monkeypatch):
    board = coral.environment(tmp_path)
    for name, value in board.items():
        monkeypatch.setenv(name, value)
    agent = rig.device(target="coral", env={**board, **only("litert")})
    monkeypatch.setenv("EDGE_STORE", agent.config.store)
    example = ROOT / "examples" / "fashion"
    options = {"samples": example.with_suffix(".npz"), "variants": ["edgetpu-int8"]}
    assert host_tools.deploy(example.with_suffix(".onnx"), target="coral", **options).succeeded
    model, image = sdk.load("fashion", shared=True), np.ones((1, 1, 28, 28), np.float32)
    answer = model.infer(image)

    def call_meanwhile(text):
        assert np.array_equal(model.infer(image), answer)

    checkup = check(progress=call_meanwhile)
    assert (states(checkup, "edgetpu"), checkup.healthy) == ({"passed"}, True)

    monkeypatch.setenv(
        COMPILER_VARIABLE, coral.environment(tmp_path, maps="none")[COMPILER_VARIABLE]
    )
    checkup = check()
    assert "failed" in states(checkup, "edgetpu") and not checkup.healthy
    assert "not compiled for the Edge TPU" in checkup.report.read_text()

    monkeypatch.setenv(COMPILER_VARIABLE, "")
    monkeypatch.setenv("PATH", str(tmp_path))
    checkup = check()
    assert states(checkup, "edgetpu") == {"skipped"}
    assert "edgetpu_compiler is not installed" in checkup.host[0].detail
    assert checkup.devices["cam-1"].findings[-1].level == "problem"
