"""The table of targets: how to recognise each kind of device, set it up, and build for it.

The installer reads it from the bare wheel, so it imports only the standard library.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from sdk.errors import InputError
from sdk.hardware.accelerators import Accelerator
from sdk.hardware.packages import CUDA_BINDINGS, EDGE_TPU_LITERT, LIBEDGETPU, ONNXRUNTIME, Package


@dataclass(frozen=True)
class Target:
    name: str
    # Built by default, in this order.
    variants: tuple[str, ...]
    # The newest that the target's oldest supported runtimes load; None is this computer's own.
    max_opset: int | None = None
    max_ir_version: int | None = None
    # A regular expression that is found in the lower-case device tree of its boards.
    board: str | None = None
    accelerator: Accelerator | None = None
    # Any computer counts as this target once the accelerator is plugged in.
    is_add_on: bool = False
    # Installed beside the `packages` of its variants' backends, or in place of one of that name.
    packages: tuple[Package, ...] = ()
    # Its runtimes come with the operating system, so an app's environment must see those.
    uses_system_packages: bool = False
    # It is the computer that builds, so a variant is checked on the kernels that will run it.
    is_host: bool = False
    # Those of its variants that a device fetches and races only if its accelerator cannot serve.
    reserve: tuple[str, ...] = ()

    @property
    def accelerators(self) -> tuple[str, ...]:
        """The providers that a deployment is expected to end up on; any one of them will do."""
        return self.accelerator.providers if self.accelerator else ()


_ONNX_CPU = ("onnx-fp32", "onnx-int8", "onnx-int8-dynamic", "onnx-mixed")
_ARM_CPU = ("openvino-fp16", "ncnn-fp32", "ncnn-fp16")
_EDGE_TPU_RULES = """\
# From edgeship: lets its agent open a Coral Edge TPU. The USB id changes once the firmware loads.
SUBSYSTEM=="usb", ATTRS{idVendor}=="1a6e", ATTRS{idProduct}=="089a", MODE="0664", GROUP="plugdev"
SUBSYSTEM=="usb", ATTRS{idVendor}=="18d1", ATTRS{idProduct}=="9302", MODE="0664", GROUP="plugdev"
SUBSYSTEM=="apex", MODE="0660", GROUP="apex"
"""

_ROWS = (
    Target("local", _ONNX_CPU, is_host=True),
    Target(
        "rpi",
        (*_ONNX_CPU, "tflite-fp32", "tflite-fp16", "tflite-int8", *_ARM_CPU),
        # ONNX Runtime 1.19, the last for Raspberry Pi OS Bullseye.
        max_opset=21,
        max_ir_version=10,
        board="raspberry",
    ),
    Target(
        "jetson",
        ("onnx-fp32", "onnx-fp16", "onnx-int8-symmetric", *_ARM_CPU),
        reserve=_ARM_CPU,
        # TensorRT 8.5 and ONNX Runtime 1.16, on JetPack 5.
        max_opset=17,
        max_ir_version=8,
        # Some Orin kits have no "Jetson" in their name.
        board="nvidia,tegra",
        accelerator=Accelerator(
            "NVIDIA GPU",
            providers=("tensorrt", "cuda"),
            groups=("video", "render"),
            pci_vendor="0x10de",
            command="nvidia-smi",
        ),
        # Never TensorRT, which comes with JetPack.
        packages=(replace(ONNXRUNTIME, agent_only=True), CUDA_BINDINGS),
        uses_system_packages=True,
    ),
    Target(
        "coral",
        ("onnx-fp32", "tflite-int8", "edgetpu-int8"),
        max_opset=21,
        max_ir_version=10,
        # Phanbell is the Coral Dev Board's own name.
        board="phanbell|coral",
        accelerator=Accelerator(
            "Edge TPU",
            providers=("edgetpu",),
            groups=("plugdev", "apex"),
            udev_rules=_EDGE_TPU_RULES,
            driver=LIBEDGETPU,
            pci_vendor="0x1ac1",
            usb_ids=(("1a6e", "089a"), ("18d1", "9302")),
        ),
        is_add_on=True,
        packages=(EDGE_TPU_LITERT,),
        uses_system_packages=True,
    ),
)
TARGETS = {target.name: target for target in _ROWS}
DEVICE_TARGETS = tuple(target.name for target in _ROWS if not target.is_host)
ALL_ACCELERATORS = tuple(target.accelerator for target in _ROWS if target.accelerator)
# What a device counts as when nothing more is known of it.
PLAIN_TARGET = TARGETS["rpi"]
JETSON = TARGETS["jetson"]


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"There is no target {name!r}. Choose one of: {', '.join(TARGETS)}.")
    return TARGETS[name]


def plugged_in(root: Path = Path("/")) -> list[Accelerator]:
    return [each for each in ALL_ACCELERATORS if each.is_plugged_in(root)]


def expected_providers(board_kind: str) -> tuple[str, ...]:
    """The providers of the accelerator that this kind of board is bought for."""
    return TARGETS.get(board_kind, PLAIN_TARGET).accelerators


def choose_target(board_kind: str, root: Path = Path("/")) -> Target:
    """The board's own target. An add-on accelerator decides for a board that has none built in."""
    own, found = TARGETS.get(board_kind, PLAIN_TARGET), plugged_in(root)
    if own.accelerator is not None:
        return own
    return next((each for each in _ROWS if each.is_add_on and each.accelerator in found), own)
