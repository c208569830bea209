"""What the README tells a new user to type is taken from it, and run.

| It says | Here |
|---|---|
| `scripts/edge ...`, `source ...`, the Python | Run by bash, with the tests' own environment |
| the commands for a board | Only parsed. test_enrolment_over_ssh.py runs their like with `--full` |
| `pip install ...` | Its extras must exist. test_installing.py installs the package |
| `scripts/test` | Is what runs this |
"""

import os
import re
import shlex
import stat
import tomllib

import numpy as np
import pytest

import sdk
from tests import pages
from tests.commands import parse
from tests.reader import Reader
from tests.system.deployment.test_local_deployment import processes_of
from tests.tools import ROOT, edge, edge_json

README = (ROOT / "README.md").read_text("utf-8")
MODEL, SAMPLES = ROOT / "examples/fashion.onnx", ROOT / "examples/fashion.npz"


@pytest.fixture
def reader(tmp_path):
    with Reader(tmp_path) as started:
        yield started


def span(start):
    [found] = (each for each in pages.spans(README) if each.startswith(start))
    return found


def wording(output):
    """The lines that every computer prints, without the figures and names that a race decides."""
    lines = re.findall(r"^(?:variant |Accuracy: |local: |.* selected).*", output, re.MULTILINE)
    varying = r"\S*\d\S*|[0-9a-f]{8}|[kM]B|onnx\S*|openvino|with|the speed of plain"
    return [re.findall(r"\w+", re.sub(varying, "", line)) for line in lines]


def test_the_first_deployment_and_the_call_from_python(reader, edge_home, tmp_path):
    decoys = [reader.clone / f"{name}.py" for name in ("agent", "sdk", "host_tools")]
    for decoy in decoys:
        decoy.write_text("raise SystemExit('imported a file of the user')")
    deployed = reader.run(pages.blocks(README, "sh")[0])
    for decoy in decoys:
        decoy.unlink()
    [(_, _, shown)] = pages.blocks(README, "text")
    assert len(wording(shown)) == 4
    assert wording(deployed.stdout) == wording(shown)
    for expected in ("onnx-fp32", "onnx-int8", "add --tflite", 'sdk.infer("fashion", image)'):
        assert expected in deployed.stdout
    assert "Not built: onnx-int8-dynamic (" in deployed.stdout
    assert "local: " in deployed.stderr
    assert processes_of(edge_home) == []
    assert stat.S_IMODE((edge_home / "keys/deploy.key").stat().st_mode) == 0o600

    [app] = pages.blocks(README, "python")
    called = reader.run(app)
    assert called.stdout.splitlines() == re.findall(r"^print.*# (.*)", app.code, re.MULTILINE)

    samples, model = np.load(SAMPLES), sdk.load("fashion")
    answers = (each.infer(samples["image"]).argmax(1) for each in (model, sdk.load(MODEL)))
    right, right_at_first = (np.mean(each == samples["labels"]) for each in answers)
    assert right >= right_at_first - 0.01 > 0.85
    assert len(model.class_names) == 10
    assert model.version in edge("status").stdout
    built = edge_json("build", MODEL, "--samples", SAMPLES, "-o", tmp_path / "f.edge")
    assert built["version"] == model.version
    assert edge_json("inspect", tmp_path / "f.edge")["version"].startswith(model.version)


def test_the_other_commands_parse():
    lines = [line for block in pages.blocks(README, "sh")[1:] for line in block.code.splitlines()]
    assert lines
    for line in lines:
        parse(shlex.split(line))
    assert os.access(ROOT / span("scripts/test"), os.X_OK)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = re.fullmatch(r'pip install "\.\[(.*)\]"', span("pip install"))[1].split(",")
    assert set(extras) <= project["optional-dependencies"].keys()
