import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from host_tools.converters.base import NotApplicableError
from host_tools.converters.tflite import environment
from host_tools.converters.tflite.check import CONVERTIBLE
from host_tools.converters.tflite.environment import converter_python
from sdk.base.progress import ignore_progress


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_CACHE", str(tmp_path))
    return tmp_path / "tflite-converter"


def printed_by(python, code):
    return subprocess.run(
        [python, "-I", "-c", code], check=True, capture_output=True, text=True
    ).stdout


def test_the_static_check_knows_the_converters_operators():
    code = "from onnx2tf.tflite_builder.op_registry import *; print(*get_supported_onnx_ops())"
    assert set(printed_by(converter_python(ignore_progress), code).split()) == CONVERTIBLE


def test_no_network_is_explained_and_leaves_nothing(cache, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    with pytest.raises(NotApplicableError, match="UV_DEFAULT_INDEX"):
        converter_python(ignore_progress)
    assert list(cache.iterdir()) == []


def test_an_interrupted_maker_leaves_no_environment_and_old_remains_go(cache):
    def interrupt(step):
        if "libraries" in step:
            raise KeyboardInterrupt

    for name in ("making-old", "making-now"):
        (cache / name).mkdir(parents=True)
    os.utime(cache / "making-old", (0, 0))
    with pytest.raises(KeyboardInterrupt):
        converter_python(interrupt)
    assert [path.name for path in cache.iterdir()] == ["making-now"]


@pytest.mark.parametrize(
    ("system", "machine", "build", "macos", "cause"),
    [
        ("Darwin", "x86_64", "macosx-10.9-universal2", "15.1", "Intel Macs"),
        ("Darwin", "arm64", "macosx-10.9-universal2", "13.6", "macOS 14, and this is 13.6"),
        ("Windows", "ARM64", "win-arm64", "", "win-arm64"),
        ("Linux", "riscv64", "linux-riscv64", "", "Linux on riscv64"),
    ],
)
def test_a_computer_without_wheels_is_refused_by_name(
    cache, monkeypatch, system, machine, build, macos, cause
):
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr("platform.mac_ver", lambda: (macos, (), machine))
    monkeypatch.setattr("sysconfig.get_platform", lambda: build)
    with pytest.raises(NotApplicableError, match=cause):
        converter_python(pytest.fail)
    assert not cache.exists()


def test_a_cache_that_cannot_be_written_is_explained(cache):
    cache.touch()
    with pytest.raises(NotApplicableError, match="EDGE_CACHE"):
        converter_python(ignore_progress)


@pytest.mark.full
def test_two_makers_replace_a_broken_environment_with_only_the_hosts_python(cache, monkeypatch):
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    (environment.ONNX2TF.folder / "bin").mkdir(parents=True)
    steps = []
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(converter_python, [steps.append] * 2)
    assert first == second
    assert len(steps) == 6
    assert len(list(cache.iterdir())) == 1
    code = "import sys, onnx2tf.onnx2tf; print(sys.version)"
    assert printed_by(first, code).strip() == sys.version
    assert converter_python(pytest.fail) == first
