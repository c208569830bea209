"""The package as users get it: outside the checkout, and on a device's old Python."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tools import CACHE, ROOT, missing, program

PINS = ROOT / "constraints.txt"


def run(*command, **options):
    env = {name: text for name, text in os.environ.items() if not name.startswith("PYTEST")}
    result = subprocess.run(command, capture_output=True, text=True, env=env, **options)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def environment(folder, python, *requirements):
    run(sys.executable, "-m", "uv", "venv", "--python", python, folder)
    run(sys.executable, "-m", "uv", "pip", "install", "--python", folder, *requirements)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "uv", "build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_it_installs_outside_the_checkout_and_runs_the_example(tmp_path, wheel, source):
    url = wheel.as_uri() if source == "wheel" else program("git") and f"git+{ROOT.as_uri()}"
    programs = environment(tmp_path / "venv", sys.executable, f"edgeship[host] @ {url}", "-c", PINS)
    work = shutil.copytree(ROOT / "examples", tmp_path / "work")
    options = ("--samples", "fashion.npz", "--json")
    result = json.loads(run(programs / "edge", "deploy", "fashion.onnx", *options, cwd=work))
    assert result["devices"][0]["state"] == "active"
    app = (
        "import numpy, sdk; samples = numpy.load('fashion.npz');"
        "print(sdk.__file__, (sdk.infer('fashion', samples['image']).argmax(1)"
        " == samples['labels']).mean())"
    )
    location, accuracy = run(programs / "python", "-c", app, cwd=work).split()
    assert tmp_path in Path(location).parents
    assert Path(location).with_name("py.typed").exists()
    assert float(accuracy) > 0.85


# These mostly wait for brokers and workers, so only --full repeats them on Python 3.8.
_WAITING = ("tests/agent/serving", "tests/agent/transfer", "tests/sdk/mqtt")


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(
            ("tests/sdk", "tests/agent", *(f"--ignore={each}" for each in _WAITING)), id="quick"
        ),
        pytest.param(_WAITING, id="waiting", marks=pytest.mark.full),
    ],
)
def test_the_device_side_passes_its_tests_on_python_38_with_no_host_package(
    tmp_path, wheel, selection
):
    python = CACHE / "python3.8"
    if not python.exists():
        missing("Python 3.8")
    needs = (f"edgeship[onnxruntime] @ {wheel.as_uri()}", "pytest", "pytest-timeout", "psutil")
    programs = environment(tmp_path / "venv", python.resolve(), *needs)
    listed = run(sys.executable, "-m", "uv", "pip", "freeze", "--python", programs / "python")
    assert not {"onnx", "typer", "rich", "pillow", "amqtt"} & {
        line.partition("==")[0] for line in listed.splitlines()
    }
    options = ("-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "runs")
    assert " passed" in run(programs / "pytest", *options, *selection, cwd=ROOT)
    refusal = subprocess.run([programs / "edge"], capture_output=True, text=True)
    assert (refusal.returncode, "edge-agent" in refusal.stderr) == (2, True)
