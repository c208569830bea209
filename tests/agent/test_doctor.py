import pytest

from agent import doctor
from sdk.hardware import targets
from sdk.hardware.board import Board
from sdk.hardware.capability import Capability
from sdk.hardware.packages import Present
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


@pytest.mark.parametrize(
    ("libedgetpu", "litert", "python", "fix"),
    [
        ("16.0tf2.19.1-1", "ai-edge-litert 2.1.6", (3, 13), None),
        ("16.0tf2.17.1-1", "tflite-runtime 2.17.1", (3, 11), None),
        ("16.0tf2.13.1-1", "tflite-runtime 2.14.0", (3, 11), None),
        ("16.0", "tflite-runtime 2.5.0.post1", (3, 9), None),
        ("16.0", "tflite-runtime 2.13.0", (3, 9), "install 'tflite-runtime<2.12'"),
        ("16.0", "ai-edge-litert 2.4.1", (3, 11), "install ./libedgetpu1-std_16.0tf2.19.*.deb"),
        ("16.0tf2.17.1-1", "ai-edge-litert 2.4.1", (3, 11), "tflite_runtime-2.17.*-cp311-*.whl"),
        ("16.0tf2.17.1-1", "ai-edge-litert 2.4.1", (3, 13), "libedgetpu1-std_16.0tf2.19.*.deb"),
        ("16.0tf2.19.1-1", "tflite-runtime 2.14.0", (3, 11), "'ai-edge-litert>=2.0.2,<2.4'"),
        ("16.0tf2.19.1-1", "tflite-runtime 2.13.0", (3, 8), "libedgetpu1-std_16.0tf2.13.*.deb"),
    ],
)
def test_libedgetpu_is_compared_with_litert(tmp_path, monkeypatch, libedgetpu, litert, python, fix):
    name, version = litert.split()
    present = Present(python, versions={name: version}, driver=libedgetpu)
    monkeypatch.setattr(doctor, "find_present", lambda *_: present)
    probed = [Capability("litert", provider, True, version) for provider in ("cpu", "edgetpu")]
    findings = doctor.diagnose(Store(tmp_path), probed).findings
    [finding] = [each for each in findings if each.subject == "libedgetpu"]
    assert finding.level == ("problem" if fix else "ok")
    assert litert in finding.detail and (fix or "") in (finding.fix or "")
