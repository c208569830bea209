"""The table of targets: what each kind of device can use."""

from __future__ import annotations

from dataclasses import dataclass

from sdk.errors import InputError


@dataclass(frozen=True)
class Target:
    name: str
    # Built by default, in this order.
    variants: tuple[str, ...]
    # Providers that a deployment is expected to end up on; any one of them will do.
    accelerators: tuple[str, ...] = ()
    # The newest that the target's oldest supported runtimes load; None is this computer's own.
    max_opset: int | None = None
    max_ir_version: int | None = None


_ONNX_CPU = ("onnx-fp32", "onnx-int8", "onnx-int8-dynamic", "onnx-mixed")

TARGETS = {
    target.name: target
    for target in (
        Target("local", _ONNX_CPU),
        # ONNX Runtime 1.19, the last for Raspberry Pi OS Bullseye.
        Target("rpi", (*_ONNX_CPU, "tflite-fp32", "tflite-int8"), (), 21, 10),
        # TensorRT 8.5 and ONNX Runtime 1.16, on JetPack 5.
        Target(
            "jetson", ("onnx-fp32", "onnx-fp16", "onnx-int8-symmetric"), ("tensorrt", "cuda"), 17, 8
        ),
        Target("coral", ("onnx-fp32", "tflite-int8", "edgetpu-int8"), ("edgetpu",), 21, 10),
    )
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"There is no target {name!r}. Choose one of: {', '.join(TARGETS)}.")
    return TARGETS[name]
