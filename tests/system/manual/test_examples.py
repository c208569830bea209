"""The examples, run as a user would. The camera's is in tests/host_tools/builder/test_detect.py."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import host_tools
import sdk
from tests.bundles import Keys
from tests.processes import Agent, eventually, free_port, is_listening
from tests.tools import ROOT, program

pytestmark = pytest.mark.full
EXAMPLES = ROOT / "examples"


def run(*command, **env):
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})


def test_pytorch_to_a_device():
    result = run(sys.executable, EXAMPLES / "pytorch_to_device.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("local runs onnx-")
    with np.load(EXAMPLES / "fashion.npz") as data:
        classes = sdk.load("clothes", follow=False).infer(data["image"][1000:]).argmax(1)
        assert (classes == data["labels"][1000:]).mean() > 0.7


def test_the_client_in_curl(tmp_path, edge_home):
    program("curl")
    assert host_tools.deploy(EXAMPLES / "fashion.onnx", variants=["onnx-fp32"]).succeeded
    port, token = free_port(), "a-token-for-this-test"
    config = Keys().config(edge_home / "local/store", http=f"127.0.0.1:{port}", http_token=token)
    client = (EXAMPLES / "curl_client.sh", f"http://127.0.0.1:{port}")
    with Agent(config, tmp_path):
        eventually(lambda: is_listening(port))
        answered, refused = run(*client, TOKEN=token), run(*client, TOKEN="")
    assert answered.returncode == 0, answered.stdout + answered.stderr
    model, answer = map(json.loads, answered.stdout.splitlines())
    assert model["inputs"][0]["name"] == "image"
    assert np.argmax(answer["outputs"][0]["data"]) == 1
    assert refused.returncode != 0
    assert "Bearer" in json.loads(refused.stdout)["error"]
