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
import shutil
import stat
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import sdk
from tests import pages
from tests.commands import parse
from tests.system.test_local_deployment import processes_of
from tests.tools import ROOT, edge, edge_json, missing, program

README = (ROOT / "README.md").read_text("utf-8")
MODEL, SAMPLES = ROOT / "examples/fashion.onnx", ROOT / "examples/fashion.npz"


@pytest.fixture
def clone(tmp_path):
    """As much of a clone as the README uses, in which the installing is already done."""
    if not Path(sys.prefix, "bin/edge").exists():
        missing("an environment with edgeship")
    clone = tmp_path / "my clone"
    (clone / "scripts").mkdir(parents=True)
    shutil.copy(ROOT / "scripts/edge", clone / "scripts")
    (clone / "scripts/environment").symlink_to(program("true"))
    (clone / ".venv").symlink_to(sys.prefix)
    (clone / "examples").symlink_to(ROOT / "examples")
    for name in ("agent", "sdk", "host_tools"):
        (clone / f"{name}.py").write_text("raise SystemExit('imported a file of the user')")
    return clone


def typed(commands, folder):
    shell = [program("bash"), "-ec", commands]
    result = subprocess.run(shell, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def span(start):
    [found] = (each for each in pages.spans(README) if each.startswith(start))
    return found


def wording(output):
    """The lines that every computer prints, without the figures and names that a race decides."""
    lines = re.findall(r"^(?:variant |Accuracy: |local: |.* selected).*", output, re.MULTILINE)
    varying = r"\S*\d\S*|[0-9a-f]{8}|[kM]B|onnx\S*|openvino|with|the speed of plain"
    return [re.findall(r"\w+", re.sub(varying, "", line)) for line in lines]


def test_the_first_deployment_and_the_call_from_python(clone, edge_home, tmp_path):
    deployed = typed(pages.blocks(README, "sh")[0], clone)
    [shown] = pages.blocks(README, "text")
    assert len(wording(shown)) == 4
    assert wording(deployed.stdout) == wording(shown)
    for expected in ("onnx-fp32", "onnx-int8", "add --tflite", 'sdk.infer("fashion", image)'):
        assert expected in deployed.stdout
    assert "Not built: onnx-int8-dynamic (" in deployed.stdout
    assert "local: " in deployed.stderr
    assert processes_of(edge_home) == []
    assert stat.S_IMODE((edge_home / "keys/deploy.key").stat().st_mode) == 0o600

    [app] = pages.blocks(README, "python")
    (tmp_path / "app.py").write_text(app)
    called = typed(f"{span('source ')}; python {shlex.quote(str(tmp_path / 'app.py'))}", clone)
    assert called.stdout.splitlines() == re.findall(r"^print.*# (.*)", app, re.MULTILINE)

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
    lines = [line for block in pages.blocks(README, "sh")[1:] for line in block.splitlines()]
    assert lines
    for line in lines:
        parse(shlex.split(line))
    assert os.access(ROOT / span("scripts/test"), os.X_OK)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = re.fullmatch(r'pip install "\.\[(.*)\]"', span("pip install"))[1].split(",")
    assert set(extras) <= project["optional-dependencies"].keys()
