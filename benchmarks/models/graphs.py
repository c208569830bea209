"""Generated graphs for the toolbox benchmark: one with many nodes, and one with huge weights."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_OPSET = helper.make_opsetid("", 17)
_CHANNELS = 16


class _Tracer:
    """Writes nodes as a tracing exporter does: every number is a Constant node of its own."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.operators = 0
        self._random = np.random.default_rng(0)

    def __call__(self, operator: str, *inputs: object, **attributes: object) -> str:
        names = [item if isinstance(item, str) else self._constant(item) for item in inputs]
        output = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], f"n{output}", **attributes))
        self.operators += operator != "Constant"
        return output

    def _constant(self, value: object) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else np.int64)
        return self("Constant", value=numpy_helper.from_array(array))

    def weight(self, *shape: int, low: float, high: float) -> str:
        name = f"w{len(self.weights)}"
        values = self._random.uniform(low, high, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(values, name))
        return name

    def conv(self, x: str, channels: int, filters: int, kernel: int) -> str:
        if kernel > 1:
            x = self("Pad", x, [0, 0, 1, 1] * 2, mode="reflect")
        bound = 1 / math.sqrt(channels * kernel**2)
        return self(
            "Conv", x, self.weight(filters, channels, kernel, kernel, low=-bound, high=bound)
        )

    def activate(self, x: str, channels: int) -> str:
        ranges = ((0.5, 1.0), (-0.1, 0.1), (-0.1, 0.1), (0.8, 1.2))
        statistics = [self.weight(channels, low=low, high=high) for low, high in ranges]
        return self("Relu", self("BatchNormalization", x, *statistics))

    def size(self, x: str, axis: int) -> str:
        return self("Gather", self("Shape", x), axis)

    def dft(self, real: str, imaginary: str | None, sign: float) -> tuple[str, str]:
        """A transform of the last axis, whose matrices are computed from that axis's length."""
        length = self("Cast", self.size(real, 3), to=TensorProto.FLOAT)
        steps = [self("Range", 0.0, length, 1.0) for _ in range(2)]
        grid = self("Mul", self("Unsqueeze", steps[0], [1]), self("Unsqueeze", steps[1], [0]))
        angle = self("Div", self("Mul", grid, sign * 2 * math.pi), length)
        cos, sin = (self("Div", self(f, angle), self("Sqrt", length)) for f in ("Cos", "Sin"))
        if imaginary is None:
            return self("MatMul", real, cos), self("MatMul", real, sin)
        return (
            self("Sub", self("MatMul", real, cos), self("MatMul", imaginary, sin)),
            self("Add", self("MatMul", real, sin), self("MatMul", imaginary, cos)),
        )

    def dft2(self, real: str, imaginary: str | None, sign: float) -> tuple[str, str]:
        for _ in range(2):
            parts = self.dft(real, imaginary, sign)
            real, imaginary = (self("Transpose", part, perm=[0, 1, 3, 2]) for part in parts)
        return real, imaginary

    def fourier_block(self, x: str) -> str:
        both = 2 * _CHANNELS
        stacked = self(
            "Concat", *(self("Unsqueeze", p, [2]) for p in self.dft2(x, None, -1.0)), axis=2
        )
        batch, height, width = (self("Unsqueeze", self.size(x, axis), [0]) for axis in (0, 2, 3))
        spectrum = self("Reshape", stacked, self("Concat", batch, [both], height, width, axis=0))
        mixed = self.activate(self.conv(spectrum, both, both, 1), both)
        pairs = self("Reshape", mixed, self("Concat", batch, [_CHANNELS, 2], height, width, axis=0))
        wide, _ = self.dft2(*(self("Gather", pairs, index, axis=2) for index in (0, 1)), 1.0)
        local = self.conv(x, _CHANNELS, _CHANNELS, 3)
        update = self.activate(self("Add", wide, local), _CHANNELS)
        return self("Add", self("Mul", x, 0.7), self("Mul", update, 0.5))


def inpainting_graph(path: Path, operators: int) -> None:
    """Fourier blocks in the manner of LaMa, until there are `operators` nodes besides Constant."""
    trace = _Tracer()
    x = trace.conv(trace("Concat", "image", "mask", axis=1), 4, _CHANNELS, 3)
    while trace.operators < operators:
        x = trace.fourier_block(x)
    trace.nodes.append(helper.make_node("Sigmoid", [trace.conv(x, _CHANNELS, 3, 3)], ["painted"]))
    image, mask, painted = (
        helper.make_tensor_value_info(
            name, TensorProto.FLOAT, ["batch", channels, "height", "width"]
        )
        for name, channels in (("image", 3), ("mask", 1), ("painted", 3))
    )
    graph = helper.make_graph(trace.nodes, "inpainting", [image, mask], [painted], trace.weights)
    onnx.save(helper.make_model(graph, opset_imports=[_OPSET], ir_version=8), path)


def heavy_graph(path: Path, layers: int = 36, width: int = 4096) -> None:
    """A chain of MatMuls with external weights, 2.4 GB by default. Layer 1's output is `h1`."""
    random = np.random.default_rng(0)
    nodes, weights, x = [], [], "x"
    data = path.with_suffix(".bin")
    with data.open("wb") as file:
        for layer in range(layers):
            weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=(width, width))
            weight.data_location = TensorProto.EXTERNAL
            weight.external_data.add(key="location", value=data.name)
            weight.external_data.add(key="offset", value=str(file.tell()))
            weights.append(weight)
            values = random.random((width, width), np.float32) - np.float32(0.5)
            file.write(values * np.float32(math.sqrt(12 / width)))
            nodes += [
                helper.make_node("MatMul", [x, weight.name], [f"m{layer}"]),
                helper.make_node("Identity", [f"m{layer}"], [f"h{layer}"]),
            ]
            x = f"h{layer}"
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, width]) for name in ("x", x)]
    graph = helper.make_graph(nodes, "heavy", ends[:1], ends[1:], weights)
    model = helper.make_model(graph, opset_imports=[_OPSET], ir_version=8)
    path.write_bytes(model.SerializeToString())
