"""Rounds weights so that their errors cancel on inputs like the calibration samples.

A layer's inputs are correlated, so the error of one weight can be made up for by those not yet
rounded (the method of GPTQ). The weights stay floats, but lie exactly on the grid that the
quantizer will choose. On 7 bits, this wins back more than the lost bit.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from host_tools.converters.editor import data_of, weights_of
from host_tools.converters.int8.calibration.activations import watch
from host_tools.converters.int8.qdq import output_axis, weight_steps, whole_steps
from sdk.interface import Array, Tensors

# Errors cancel within blocks of this many inputs. Time and memory grow in step with it.
_BLOCK = 576
# Input vectors to gather for each layer, and to multiply in one go.
_ROWS = 8192
_ROWS_AT_ONCE = 512
_INPUTS_AT_ONCE = 32


def owns_weights(node: ir.Node) -> bool:
    """Whether this Conv, Gemm or MatMul has weights that no other node reads."""
    if node.op_type not in ("Conv", "Gemm", "MatMul"):
        return False
    activations, weights = node.inputs[:2]
    if activations is None or activations.const_value is not None or weights is None:
        return False
    if weights.const_value is None or len(weights.uses()) > 1 or weights.is_graph_output():
        return False
    is_matrix = len(weights.const_value.shape) == 2 and not node.attributes.get_int("transA")
    return node.op_type == "Conv" or is_matrix


class Rounded(dict[str, Array]):
    """Rounded weights, by the name of their layer."""

    def apply(self, layers: Iterable[ir.Node]) -> None:
        for node in layers:
            if node.name and node.name in self and (value := node.inputs[1]) is not None:
                value.const_value = ir.tensor(self[node.name], name=value.name)

    def weights_for(self, layer: ir.Node, top: int) -> Array:
        """Return the layer's weights as int8 has them. An unlisted layer is rounded to nearest."""
        weights = self.get(layer.name or "", weights_of(layer))
        axis = output_axis(layer)
        steps = weight_steps(weights, axis, top)
        return np.asarray(whole_steps(weights, steps) * steps, np.float32)


class Rounding:
    """Gathers the inputs of `nodes` over a number of `samples`, and then rounds their weights."""

    def __init__(self, nodes: Sequence[ir.Node], samples: int) -> None:
        self._layers = [_Layer(node) for node in nodes if owns_weights(node)]
        self._random = np.random.default_rng(0)
        self._rows = math.ceil(_ROWS / max(samples, 1))

    def observe(self, tensors: Mapping[ir.Value, Array]) -> None:
        for layer in self._layers:
            layer.observe(tensors[data_of(layer.node)], self._rows, self._random)

    def weights(self, top: int) -> Rounded:
        """Round each channel to whole steps from `-top` to `top`."""
        return Rounded({layer.node.name or "": layer.round(top) for layer in self._layers})


def round_weights(
    model: ir.Model, nodes: Sequence[ir.Node], samples: Sequence[Tensors], top: int, folder: Path
) -> Rounded:
    owners = [node for node in nodes if owns_weights(node)]
    if not (owners and samples):
        return Rounded()
    rounding = Rounding(owners, len(samples))
    for tensors in watch(model, map(data_of, owners), samples, folder):
        rounding.observe(tensors)
    return rounding.weights(top)


class _Layer:
    """A layer as matrices of (blocks, outputs, inputs), with the moments of those inputs."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self._shape = weights_of(node).shape
        self._groups = node.attributes.get_int("group", 1) or 1
        self._inputs_first = node.op_type != "Conv" and not node.attributes.get_int("transB")
        self._width = self._shape[0] if self._inputs_first else math.prod(self._shape[1:])
        self._blocks = math.ceil(self._width / _BLOCK)
        self._size = math.ceil(self._width / self._blocks)
        self._moments = np.zeros((self._groups * self._blocks, self._size, self._size), np.float32)
        self._waiting: list[Array] = []
        self._seen = 0

    def observe(self, values: Array, most: int, random: np.random.Generator) -> None:
        if not values.size:
            return
        is_convolution = self.node.op_type == "Conv"
        windows = self._windows(values) if is_convolution else values.reshape(-1, self._width)
        places = windows.shape[: len(self._shape) - 1]
        picked = random.choice(math.prod(places), min(most, math.prod(places)), replace=False)
        rows = windows[np.unravel_index(picked, places)]
        self._waiting.append(rows.reshape(len(picked), self._groups, self._width))
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
            self._absorb()

    def round(self, top: int) -> Array:
        self._absorb()
        weights = weights_of(self.node)
        if not (self._seen and np.isfinite(self._moments).all() and np.isfinite(weights).all()):
            return weights
        matrix = (weights.T if self._inputs_first else weights).reshape(
            self._groups, -1, self._width
        )
        step = np.maximum(np.abs(matrix).max(axis=2, keepdims=True) / np.float32(top), 1e-30)
        exact = self._in_blocks((matrix / step).swapaxes(0, 1)).swapaxes(1, 2)
        whole = _round_in_turn(np.ascontiguousarray(exact), self._feedback(), top)
        whole = whole.reshape(self._groups, -1, matrix.shape[1])[:, : self._width]
        rounded = (whole.swapaxes(1, 2) * step).reshape(-1, self._width)
        rounded = (rounded.T if self._inputs_first else rounded).reshape(self._shape)
        return np.ascontiguousarray(rounded)

    def _windows(self, values: Array) -> Array:
        """Return the kernel's window at each position, as (batch, *position, channel, *kernel)."""
        kernel = self._shape[2:]
        dilations = self.node.attributes.get_ints("dilations") or [1] * len(kernel)
        reach = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
        padded = np.pad(values, [(0, 0), (0, 0), *((size // 2, size // 2) for size in reach)])
        windows = sliding_window_view(padded, reach, axis=tuple(range(2, values.ndim)))
        steps = [1] * values.ndim + list(dilations)
        taps = windows[tuple(slice(None, None, step) for step in steps)]
        return np.moveaxis(taps, 1, values.ndim - 1)

    def _in_blocks(self, rows: Array) -> Array:
        """Reshape (rows, groups, width) to (all blocks, rows, size)."""
        padded = np.pad(rows, [(0, 0), (0, 0), (0, self._blocks * self._size - self._width)])
        return np.ascontiguousarray(padded.reshape(len(rows), -1, self._size).swapaxes(0, 1))

    def _absorb(self) -> None:
        if self._waiting:
            blocks = self._in_blocks(np.concatenate(self._waiting))
            with np.errstate(over="ignore", invalid="ignore"):
                self._moments += blocks.swapaxes(1, 2) @ blocks
            self._seen += blocks.shape[1]
            self._waiting = []

    def _feedback(self) -> Array:
        """Return the share of an error that a later weight takes up, at [block, later, earlier]."""
        moments = self._moments.astype(np.float64)
        diagonal = np.einsum("bii->bi", moments)
        # The fewer rows were seen, the less their correlations are believed.
        doubt = max(0.01, 0.1 * self._size / self._seen)
        diagonal += doubt * (diagonal + 0.1 * diagonal.mean(axis=1, keepdims=True)) + 1e-30
        upper = np.linalg.cholesky(moments[:, ::-1, ::-1])[:, ::-1, ::-1]
        shares = upper / np.einsum("bii->bi", upper)[:, None, :]
        return np.ascontiguousarray(shares.swapaxes(1, 2), np.float32)


def _round_in_turn(exact: Array, feedback: Array, top: int) -> Array:
    """Round (blocks, inputs, outputs) one input at a time."""
    whole, errors = np.empty_like(exact), np.empty_like(exact)
    # Each channel's largest weight sets its grid, so that one stays where it is.
    is_free = np.abs(exact) <= top - 1e-3
    for start in range(0, exact.shape[1], _INPUTS_AT_ONCE):
        end = min(start + _INPUTS_AT_ONCE, exact.shape[1])
        earlier = feedback[:, start:end, :start] @ errors[:, :start]
        for index in range(start, end):
            recent = feedback[:, index : index + 1, start:index] @ errors[:, start:index]
            owed = (earlier[:, index - start] + recent[:, 0]) * is_free[:, index]
            whole[:, index] = np.rint(exact[:, index] + owed).clip(-top, top)
            errors[:, index] = exact[:, index] - whole[:, index]
    return whole
