import pytest

from agent.service.runtimes import app_requirements, displaced_by, needs
from sdk.hardware.board import Board, system_release
from sdk.hardware.packages import Present
from sdk.hardware.targets import TARGETS, choose_target

ORT = "onnxruntime>=1.16,!=1.21.0"


def present(*names, numpy=2, python=(3, 11), libedgetpu=None, jetpack=None):
    system = system_release(Board(jetpack=jetpack))
    return Present(frozenset(names), numpy, python, libedgetpu, system)


def asked(target, has):
    return {name for need in needs(TARGETS[target], has) for name in need.requirements}


@pytest.mark.parametrize(
    ("jetpack", "bindings"),
    [("5.1", "cuda-python==11.8.*"), ("6.2", "cuda-python==12.6.*"), ("7", "cuda-bindings==13.*")],
)
def test_a_jetson_gets_bindings_for_its_cuda_and_keeps_its_numpy(jetpack, bindings):
    assert asked("jetson", present(numpy=1, jetpack=jetpack)) == {ORT, bindings, "numpy<2"}
    assert app_requirements(TARGETS["jetson"], present(jetpack=jetpack)) == (bindings,)


def test_nothing_is_installed_over_a_runtime_that_is_there():
    assert not asked("jetson", present("onnxruntime", "cuda-python", jetpack="6.2"))
    assert not asked("coral", present("onnxruntime", "tflite_runtime", libedgetpu="16.0"))


@pytest.mark.parametrize(
    ("target", "has", "litert"),
    [
        ("rpi", present(), {"ai-edge-litert"}),
        ("rpi", present(python=(3, 8)), {"tflite-runtime", "numpy<2"}),
        ("coral", present(libedgetpu="16.0tf2.19.1-1"), {"ai-edge-litert==2.0.2"}),
        ("coral", present(libedgetpu="16.0TF2.13.1-1"), {"tflite-runtime==2.13.*", "numpy<2"}),
    ],
)
def test_litert_fits_the_python_and_libedgetpu(target, has, litert):
    assert asked(target, has) == {ORT, *litert}


def test_an_app_keeps_the_litert_that_came_with_a_coral():
    corals_own = present("tflite_runtime", numpy=1, libedgetpu="16.0")
    assert app_requirements(TARGETS["coral"], corals_own) == (ORT, "numpy<2")
    assert app_requirements(TARGETS["rpi"], corals_own) == (ORT, "ai-edge-litert")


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
