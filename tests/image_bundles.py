"""A deployed model that takes images, made without any host package."""

import struct

from sdk.interface import Interface, Preparation, TensorSpec
from tests.bundles import _fields, install

LETTERBOX = Preparation("x", 16, 24, "nchw", "rgb", "letterbox", 1 / 255, (0.1, 0.2, 0.3), (0.5,))


def install_image_scaler(root, factor, preparation=LETTERBOX, gain_is_input=False, scores=None):
    """Deploy `y = x * gain` as "scaler". The gain is `factor`, unless it is a second input."""
    kind = _fields((1, _fields((1, 1))))
    gain = (5, _fields((2, 1), (8, "gain"), (9, struct.pack("<f", factor))))
    graph = _fields(
        (1, _fields((1, "x"), (1, "gain"), (2, "y"), (4, "Mul"))),
        (2, "scaler"),
        (11, _fields((1, "x"), (2, kind))),
        (11, _fields((1, "gain"), (2, kind))) if gain_is_input else gain,
        (12, _fields((1, "y"), (2, kind))),
    )
    x, y = (TensorSpec(name, "float32", (1, 3, 16, 24)) for name in "xy")
    inputs = (x, TensorSpec("gain", "float32", (1,))) if gain_is_input else (x,)
    variants = {"onnx-fp32": _fields((1, 8), (7, graph), (8, _fields((2, 13))))}
    interface = Interface(inputs, (y,), preparation, scores=scores)
    return install(root, factor, variants=variants, interface=interface)
