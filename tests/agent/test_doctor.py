import pytest

from agent import doctor
from sdk.hardware import targets
from sdk.hardware.board import Board
from sdk.hardware.capability import Capability
from sdk.store.reader import Store

NOT_INSTALLED = [
    Capability("onnxruntime", "cpu", True, "1.19"),
    Capability("onnxruntime", "cuda", False, fix="get cuda"),
    Capability("tensorrt", "tensorrt", False, fix="get tensorrt"),
    Capability("litert", "edgetpu", False, fix="get edgetpu"),
]


@pytest.mark.parametrize(
    ("kind", "files", "fixes", "note"),
    [
        ("other", {}, [], "no NVIDIA GPU, no Edge TPU"),
        ("jetson", {}, ["cuda", "tensorrt"], "no Edge TPU"),
        ("other", {"pci/devices/1/vendor": "0x10de\n"}, ["cuda", "tensorrt"], "no Edge TPU"),
        ("rpi", {"pci/devices/1/vendor": "0x1ac1\n"}, ["edgetpu"], "no NVIDIA GPU"),
        (
            "rpi",
            {"usb/devices/2-1/idVendor": "1a6e\n", "usb/devices/2-1/idProduct": "089a\n"},
            ["edgetpu"],
            "no NVIDIA GPU",
        ),
    ],
)
def test_only_hardware_that_is_there_gets_a_fix(tmp_path, monkeypatch, kind, files, fixes, note):
    for name, content in files.items():
        path = tmp_path / "sys/bus" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(doctor, "read_board", lambda: Board(kind=kind))
    monkeypatch.setattr(doctor, "plugged_in", lambda: targets.plugged_in(tmp_path))
    findings = doctor.diagnose(Store(tmp_path), NOT_INSTALLED).findings
    assert [each.fix[4:] for each in findings if " on " in each.subject and each.fix] == fixes
    assert [each.detail for each in findings if each.subject == "accelerators"] == [note]
