"""What the README and the tutorial tell a new user to type is taken from them, and run.

| They say | Here |
|---|---|
| the commands and Python for this computer | Run once: the README's are also the tutorial's |
| the commands for a board | test_enrolment_over_ssh.py runs the tutorial's with `--full` |
| `pip install ...` | Its extras must exist. test_installing.py installs the package |
| `scripts/test` | Is what runs this |
"""

import os
import re
import stat
import tomllib

import numpy as np
import pytest

import sdk
from tests import pages
from tests.processes import eventually
from tests.reader import Reader
from tests.system.deployment.test_local_deployment import processes_of
from tests.tools import ROOT, edge_json

README = (ROOT / "README.md").read_text("utf-8")
TUTORIAL = (ROOT / "docs/tutorial.md").read_text("utf-8")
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
    lines = re.findall(
        r"^(?:variant |Accuracy lost |local: |  A call |.* selected).*", output, re.MULTILINE
    )
    varying = r"\S*\d\S*|[0-9a-f]{8}|[kM]B|onnx\S*|openvino|with|which is|the speed of plain"
    return [re.findall(r"\w+", re.sub(varying, "", line)) for line in lines]


def deploy_among_decoys(reader, block):
    """A user's own file must not be imported in place of a package with a common name."""
    decoys = [reader.clone / f"{name}.py" for name in ("agent", "sdk", "host_tools")]
    for decoy in decoys:
        decoy.write_text("raise SystemExit('imported a file of the user')")
    deployed = reader.run(block)
    for decoy in decoys:
        decoy.unlink()
    return deployed


def test_the_tutorial_and_the_readme_do_what_they_say(reader, edge_home, tmp_path):
    deploy, status, call, loop, update, rollback = (x for x in pages.blocks(TUTORIAL) if x.runs)
    assert [block for block in pages.blocks(README) if block.runs] == [deploy, call]
    [table], [line, printed] = pages.blocks(README, "text"), pages.blocks(TUTORIAL, "text")

    deployed = deploy_among_decoys(reader, deploy)
    assert len(wording(table.code)) == 5
    assert wording(deployed.stdout) == wording(table.code)
    assert wording(line.code) == wording(table.code)[-2:]
    for expected in ("onnx-fp32", "onnx-int8", "add --tflite", 'sdk.infer("fashion", image)'):
        assert expected in deployed.stdout
    assert "onnx-int8 is guarded" in deployed.stdout
    assert "Not built: onnx-int8-dynamic (" in deployed.stdout
    assert "local: " in deployed.stderr
    assert processes_of(edge_home) == []
    assert stat.S_IMODE((edge_home / "keys/deploy.key").stat().st_mode) == 0o600

    first = sdk.load("fashion", follow=False).version
    assert span("source ") in status.code
    assert first in reader.run(status).stdout
    assert reader.run(call).stdout.splitlines() == re.findall(r"print.*# (.*)", call.code)

    app = reader.run(loop)
    _, found = printed.code.split(" ", 1)
    eventually(lambda: app.stdout.endswith(f"{first} {found}"))
    updated = reader.run(update)
    second = sdk.load("fashion", follow=False).version
    assert second != first
    assert "reused from an earlier build" in updated.stderr
    eventually(lambda: app.stdout.endswith(f"{second} {found}"))
    reader.run(rollback)
    eventually(lambda: app.stdout.endswith(f"{first} {found}"))
    assert app.stderr == ""

    samples, model = np.load(SAMPLES), sdk.load("fashion")
    answers = (each.infer(samples["image"]).argmax(1) for each in (model, sdk.load(MODEL)))
    right, right_at_first = (np.mean(each == samples["labels"]) for each in answers)
    assert right >= right_at_first - 0.01 > 0.85
    assert len(model.class_names) == 10
    assert model.version == first
    built = edge_json("build", MODEL, "--samples", SAMPLES, "-o", tmp_path / "f.edge")
    assert built["version"] == model.version
    assert edge_json("inspect", tmp_path / "f.edge")["version"].startswith(model.version)


def test_the_readme_names_a_real_script_and_real_extras():
    assert os.access(ROOT / span("scripts/test"), os.X_OK)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = re.fullmatch(r'pip install "\.\[(.*)\]"', span("pip install"))[1].split(",")
    assert set(extras) <= project["optional-dependencies"].keys()
