"""`edge deploy` on this computer. test_readme.py has the example."""

import json
import os
import re
import signal
import subprocess
from functools import partial

import psutil
import pytest

import sdk
from sdk.base.process import python_command
from tests.bundles import X, scaler
from tests.system.rig import scaler_bundle
from tests.tools import ROOT, edge, edge_json

MODEL = ROOT / "examples/fashion.onnx"


def processes_of(home):
    def uses_home(process):
        try:
            return process.environ().get("EDGE_HOME") == str(home)
        except psutil.Error:
            return False

    return [each for each in psutil.process_iter() if each.pid != os.getpid() and uses_home(each)]


def stored_files(home):
    store = home / "local/store"
    return {path for path in store.rglob("*") if path.is_file() and path.parent.name != "agent"}


def test_json_has_the_promised_fields_and_rollback_needs_no_options(tmp_path):
    (tmp_path / "my model.onnx").write_bytes(scaler(2))
    first = edge_json("deploy", tmp_path / "my model.onnx", "--meta", "run=[7]")
    [device] = first["devices"]
    assert (first["model"], len(first["version"])) == ("my-model", 8)
    assert (device["name"], device["state"], device["reason"]) == ("local", "active", None)
    assert device["bytes_received"] > 0
    assert sdk.load("my-model").metadata["run"] == "[7]"
    assert {"variant", "runtime", "provider", "threads", "p50_ms"} <= device["selected"].keys()
    assert all({"verdict", "reason", "p50_ms"} <= each.keys() for each in device["candidates"])

    edge("deploy", scaler_bundle(tmp_path, 3), "--name", "my-model")
    assert sdk.load("my-model").infer(X)[0, 0] == 3
    assert first["version"] in edge("rollback", "my-model").stdout
    assert sdk.load("my-model").infer(X)[0, 0] == 2


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_deployment_leaves_the_old_version_and_nothing_else(
    edge_home, tmp_path, how
):
    edge("deploy", scaler_bundle(tmp_path, 2))
    before = stored_files(edge_home)
    update = scaler_bundle(tmp_path, 3, padding=os.urandom(40_000_000))
    command = python_command("host_tools.cli.main", "deploy", str(update))
    # A shell's background job ignores Ctrl-C, and so would its children.
    heed = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as host:
        # Progress is sampled, so on a fast computer the first step may go unseen.
        assert any(re.search("(fetching|unpacking|checking) onnx", line) for line in host.stderr)
        host.send_signal(how)
        said = host.stderr.read()
    assert "Traceback" not in said
    if how == signal.SIGINT:
        assert (host.returncode, "did not take effect on local." in said) == (130, True), said
    else:
        assert host.returncode != 0
        psutil.wait_procs(processes_of(edge_home), timeout=60)
    assert processes_of(edge_home) == []
    assert stored_files(edge_home) == before
    assert sdk.infer("scaler", X)[0, 0] == 2


BAD_MODELS = {
    "empty": (b"", "empty"),
    "truncated": (MODEL.read_bytes()[:5000], "truncated"),
    "text": (b"hello, world\n", "ONNX"),
    "pointer": (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
        "git lfs pull",
    ),
}


@pytest.mark.parametrize("kind", BAD_MODELS)
def test_a_bad_model_gives_one_message_and_status_2(tmp_path, kind):
    content, said = BAD_MODELS[kind]
    (tmp_path / "m.onnx").write_bytes(content)
    result = edge("deploy", tmp_path / "m.onnx", "--json", status=2)
    assert said in json.loads(result.stdout)["error"]
    assert result.stderr.count("Error:") == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent.onnx"], "absent.onnx"),
        (["absent.edge"], "absent.edge"),
        ([MODEL, "--target", "jetsen"], "jetson"),
        ([MODEL, "--target", "jetson"], "--device local"),
        ([MODEL, "--device", "cam-9"], "edge device add"),
        ([MODEL, "--variant", "int4"], "onnx-int8"),
        ([MODEL, "--require", "gpu"], "tensorrt"),
        ([MODEL, "--name", "../up"], "cannot name a model"),
        ([MODEL, "--timeout", "0"], "--timeout"),
        ([MODEL, "--timeout", "soon"], "--timeout"),
    ],
)
def test_a_bad_option_gives_status_2(arguments, said):
    assert said in json.loads(edge("deploy", *arguments, "--json", status=2).stdout)["error"]


def test_a_bundle_takes_no_build_options_and_must_be_of_this_fleet(tmp_path, monkeypatch):
    bundle = scaler_bundle(tmp_path, 2)
    assert "built already" in edge("deploy", bundle, "--max-drop", "0", status=2).stderr
    monkeypatch.setenv("EDGE_HOME", str(tmp_path / "another"))
    assert "does not trust" in edge("deploy", bundle, status=2).stderr
