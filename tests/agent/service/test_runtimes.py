import shlex
import shutil
from pathlib import Path

import pytest

from agent.service import runtimes
from agent.service.runtimes import displaced_by
from sdk.hardware.board import Board
from sdk.hardware.packages import SYSTEMS, Present
from sdk.hardware.targets import TARGETS, choose_target

ORT = "onnxruntime>=1.16,!=1.21.0"
OLD_ORT = "onnxruntime>=1.16,<1.19"
ALONE = ["--no-deps", "--only-binary=:all:"]


def present(system, *modules, libedgetpu=None, **versions):
    row = SYSTEMS[system]
    versions = {name.replace("_", "-"): version for name, version in versions.items()}
    modules = frozenset(modules)
    return Present(row.python, system, {"numpy": row.numpy, **versions}, modules, libedgetpu)


def asked(target, has):
    lacking = (each for each in runtimes.packages_for(TARGETS[target]) if not each.is_in(has))
    return {word for each in lacking if not each.is_optional for word in each.pip_arguments(has)}


def for_app(target, has):
    """The arguments of each `pip install`, without edgeship's own wheel."""
    steps = runtimes.app_command(Path("e.whl"), TARGETS[target], has).split(" && ")
    return [[word for word in shlex.split(step)[4:] if word != "e.whl"] for step in steps]


@pytest.mark.parametrize(
    ("system", "onnxruntime", "bindings", "numpy"),
    [
        ("JetPack 5", OLD_ORT, "cuda-python==11.8.*", "numpy<1.24"),
        ("JetPack 6", OLD_ORT, "cuda-python==12.6.*", "numpy<2"),
        ("JetPack 7", "onnxruntime>=1.28", "cuda-bindings==13.*", "numpy<2"),
    ],
)
def test_a_jetson_gets_what_fits_its_jetpack(system, onnxruntime, bindings, numpy):
    assert asked("jetson", present(system)) == {onnxruntime, bindings, numpy}
    assert for_app("jetson", present(system)) == [[bindings, numpy]]


def test_nothing_is_installed_over_a_runtime_that_is_there():
    for builds in ({}, {"onnxruntime": "1.18.1"}, {"onnxruntime_gpu": "1.23.0"}):
        assert not asked("jetson", present("JetPack 6", "onnxruntime", pycuda="2022.2", **builds))
    coral = present("Pi OS Bookworm", "onnxruntime", "tflite_runtime", onnxruntime="1.23.2")
    assert not asked("coral", coral)


def test_an_upgrade_replaces_an_onnx_runtime_that_aborts_with_cores_offline():
    has = present("JetPack 6", "onnxruntime", onnxruntime="1.23.2", cuda_python="12.6.2")
    assert asked("jetson", has) == {OLD_ORT, "numpy<2"}


@pytest.mark.parametrize(
    ("target", "system", "libedgetpu", "litert"),
    [
        ("rpi", "Pi OS Trixie", None, "ai-edge-litert"),
        ("rpi", "JetPack 5", None, "tflite-runtime"),
        ("coral", "Pi OS Trixie", "16.0tf2.19.1-1", "ai-edge-litert>=2.0.2,<2.4"),
        ("coral", "Pi OS Trixie", None, "ai-edge-litert>=2.0.2,<2.4"),
        ("coral", "Pi OS Bookworm", "16.0TF2.13.1-1", "tflite-runtime>=2.13,<2.15"),
        ("coral", "JetPack 5", "16.0", "tflite-runtime<2.12"),
    ],
)
def test_litert_fits_the_python_and_libedgetpu(target, system, libedgetpu, litert):
    words = asked(target, present(system, libedgetpu=libedgetpu))
    assert {word for word in words if "lite" in word} == {litert}


@pytest.mark.parametrize("target", ["rpi", "coral"])
def test_the_command_for_apps_keeps_the_numpy_of_the_camera(target):
    assert for_app(target, present("Pi OS Bookworm"))[0][-1] == "numpy<2"
    assert not [word for word in for_app(target, present("Pi OS Trixie"))[0] if "numpy" in word]


def test_an_app_keeps_the_litert_that_came_with_a_coral():
    corals_own = present("Pi OS Bookworm", "tflite_runtime", libedgetpu="16.0tf2.17.1-1")
    assert for_app("coral", corals_own) == [[ORT, "numpy<2"]]
    assert for_app("rpi", corals_own) == [[ORT, "ai-edge-litert", "numpy<2"]]


def test_an_app_gets_the_optional_runtimes_that_the_agent_has():
    assert for_app("rpi", present("Pi OS Trixie", "openvino"))[1:] == [[*ALONE, "openvino>=2024.4"]]


def test_an_optional_runtime_is_left_out_of_a_full_disk(tmp_path, monkeypatch):
    has = present("Pi OS Trixie", "onnxruntime", "ai_edge_litert")
    monkeypatch.setattr(runtimes, "find_installed", lambda *_: has)
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=900 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    notes = runtimes.install(tmp_path, TARGETS["rpi"], Board(), ())
    assert len(notes) == len(runtimes.OPTIONAL)
    assert any(note.startswith("OpenVINO is left out of the race: the disk has") for note in notes)


def test_a_libedgetpu_that_no_litert_fits_is_not_taken_from_apt(tmp_path, monkeypatch):
    optional = (name for each in runtimes.OPTIONAL for name in each.modules)
    has = present("Pi OS Bookworm", "onnxruntime", "ai_edge_litert", *optional)
    monkeypatch.setattr(runtimes, "find_installed", lambda *_: has)
    (tmp_path / "apt-cache").write_text("#!/bin/sh\necho 'Version: 16.0'\n")
    (tmp_path / "apt-cache").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    [note] = runtimes.install(tmp_path, TARGETS["coral"], Board(), ())
    assert "apt has version 16.0, which no LiteRT for this Python fits" in note


def test_a_given_package_displaces_its_rivals():
    assert "onnxruntime" in displaced_by(["/tmp/onnxruntime_gpu-1.19.0-cp310.whl"])
    assert "ai-edge-litert" in displaced_by(["/tmp/libedgetpu1-std_16.0_arm64.deb"])
    assert not displaced_by(["/tmp/onnxruntime/pycuda-2024.1.whl"])


@pytest.mark.parametrize(
    ("bus", "ids", "target"),
    [
        ("usb", {"idVendor": "1a6e", "idProduct": "089a"}, "coral"),
        ("usb", {"idVendor": "18d1", "idProduct": "9302"}, "coral"),
        ("pci", {"vendor": "0x1ac1", "device": "0x089a"}, "coral"),
        ("usb", {"idVendor": "18d1", "idProduct": "4ee7"}, "rpi"),
    ],
)
def test_an_edge_tpu_makes_a_pi_a_coral(tmp_path, bus, ids, target):
    device = tmp_path / "sys/bus" / bus / "devices/2-1"
    device.mkdir(parents=True)
    for name, value in ids.items():
        (device / name).write_text(f"{value}\n")
    assert choose_target("rpi", tmp_path).name == target
    assert choose_target("jetson", tmp_path).name == "jetson"
