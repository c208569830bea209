"""What is read of a system, and the commands that follow from it."""

import shlex

import pytest

from sdk.hardware import fixes
from sdk.hardware.board import Board, system_release
from sdk.hardware.cpus import has_cores_offline
from sdk.hardware.packages import LIBEDGETPU, LITERT, ONNXRUNTIME, OPENVINO, SYSTEMS

DPKG_STATUS = """\
Package: libedgetpu1-max
Status: deinstall ok config-files
Version: 16.0

Package: libedgetpu1-std
Status: hold ok installed
Architecture: arm64
Version: 16.0tf2.19.1-1
"""


def test_each_supported_system_is_recognised():
    jetsons = [Board("jetson", jetpack=version) for version in ("5.1", "6.2", "7")]
    pis = [Board("rpi", os=f"Debian GNU/Linux {name}") for name in ("12 (bookworm)", "13 (trixie)")]
    assert [system_release(board) for board in (*jetsons, *pis)] == list(SYSTEMS)
    assert system_release(Board("other", os=pis[0].os)) is None


def test_a_removed_edition_of_a_driver_does_not_count(tmp_path):
    assert LIBEDGETPU.installed_version(tmp_path) is None
    (tmp_path / "var/lib/dpkg").mkdir(parents=True)
    (tmp_path / "var/lib/dpkg/status").write_text(DPKG_STATUS)
    assert LIBEDGETPU.installed_version(tmp_path) == "16.0tf2.19.1-1"


@pytest.mark.parametrize(("online", "answer"), [("0-11\n", False), ("0-7\n", True), ("", False)])
def test_offline_cores_are_seen(tmp_path, online, answer):
    folder = tmp_path / "sys/devices/system/cpu"
    folder.mkdir(parents=True)
    (folder / "present").write_text("0-11\n")
    (folder / "online").write_text(online)
    assert has_cores_offline(tmp_path) == answer


def test_no_fix_can_bring_numpy_2_to_a_system_with_numpy_1(tmp_path, monkeypatch):
    (tmp_path / "numpy-1.24.2.egg-info").write_text("Name: numpy\nVersion: 1.24.2\n")
    monkeypatch.syspath_prepend(tmp_path)
    packages = (ONNXRUNTIME, LITERT, OPENVINO)
    commands = [
        *(fix(package) for fix in (fixes.install, fixes.reinstall) for package in packages),
        fixes.install_onnxruntime_gpu(Board("jetson", jetpack="6.2")),
        fixes.install_gpu_libraries("tensorrt"),
        fixes.pip("install", "torch"),
    ]
    steps = [shlex.split(step) for command in commands for step in command.split(" && ")]
    installs = [words for words in steps if "install" in words and "--no-deps" not in words]
    assert len(installs) == 7
    assert all("numpy<2" in words and "--force-reinstall" not in words for words in installs)
