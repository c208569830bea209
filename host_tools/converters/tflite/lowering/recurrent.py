"""Rewrites LSTM, GRU and RNN layers in ways that the converter gets right.

TFLite's fused layers keep their state to themselves, and have few of ONNX's options. So a layer
that needs more is written out step by step, in operators that every opset has.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from host_tools.converters.editor import Editor, constant_of, data_of, operand
from host_tools.graph.analysis.recurrent import LENGTHS, STATES
from host_tools.graph.shapes import is_fixed
from sdk.interface import Array

# A longer layer is left to the converter, whose time grows quickly with the number of operators.
_MAX_STEPS = 256
_PEEPHOLES = 7
_USUAL_ACTIVATIONS = {
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "RNN": ["Tanh"],
}
# The activations that are operators too, with the parameters that each takes.
_PARAMETERS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    **dict.fromkeys(["Elu", "LeakyRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}
_Activation = Callable[[ir.Value], ir.Value]
# From one step's input and the state to the next state.
_Step = Callable[..., list[ir.Value]]


def lower_recurrent(node: ir.Node, edit: Editor, may_fuse: bool) -> None:
    stored = (operand(node, slot) for slot in (1, 2, 3, _PEEPHOLES))
    if any(value and value.const_value is None for value in stored):
        return
    shape = data_of(node).shape
    if shape is not None and is_fixed(shape) and not node.attributes.get_int("layout", 0):
        _Layer(node, edit, shape.numpy()).lower(may_fuse)


class _Layer:
    def __init__(self, node: ir.Node, edit: Editor, sizes: tuple[int, ...]) -> None:
        self._node, self._edit = node, edit
        self._steps, self._batch, self._width = sizes
        self._directions, _, self._hidden = self._weights(2).shape
        self._direction = node.attributes.get_string("direction", "forward")
        self._usual = _USUAL_ACTIVATIONS[node.op_type] * self._directions
        self._activations = list(node.attributes.get_strings("activations", self._usual))

    def lower(self, may_fuse: bool) -> None:
        node = self._node
        self._drop_idle_inputs()
        if may_fuse and self._can_stay_fused():
            if self._is_used(1):
                self._take_last_state_from_sequence()
            node.resize_outputs(1)
        elif self._steps <= _MAX_STEPS and _PARAMETERS.keys() >= set(self._activations):
            self._unroll()

    def _drop_idle_inputs(self) -> None:
        """Drop a state of zeros and full-length lengths, which exporters spell out needlessly."""
        idle = {LENGTHS: self._steps, **dict.fromkeys((*STATES, _PEEPHOLES), 0)}
        for slot, number in idle.items():
            values = constant_of(operand(self._node, slot))
            if values is not None and (values == number).all():
                self._node.replace_input_with(slot, None)

    def _can_stay_fused(self) -> bool:
        node = self._node
        return (
            node.op_type == "LSTM"
            and not any(node.inputs[LENGTHS:])
            and not self._is_used(2)
            and self._activations == self._usual
            and "clip" not in node.attributes
            and not node.attributes.get_int("input_forget", 0)
        )

    def _take_last_state_from_sequence(self) -> None:
        sequence, last = self._node.outputs[:2]
        sequence.name = sequence.name or self._edit.tensor_name(f"{self._node.name}_steps")
        rows = self._reshape(sequence, self._steps * self._directions, self._batch, self._hidden)
        ends = [
            (0 if self._is_backward(side) else self._steps - 1) * self._directions + side
            for side in range(self._directions)
        ]
        self._edit.take_over(last, self._op("Gather", rows, np.array(ends, np.int64), axis=0))
        self._edit.graph.sort()  # The new nodes were put before the layer that they read.

    def _unroll(self) -> None:
        node, steps, batch = self._node, self._steps, self._batch
        by_row = self._op("Transpose", data_of(node), perm=[1, 0, 2])
        x = self._split(self._reshape(by_row, batch, steps * self._width), steps)
        activations = self._activation_functions()
        count = len(_USUAL_ACTIVATIONS[node.op_type])
        runs = [
            self._run(x, side, [next(activations) for _ in range(count)])
            for side in range(self._directions)
        ]
        if self._is_used(0):
            joined = self._join([answers[t] for t in range(steps) for answers, _ in runs], axis=1)
            shaped = self._reshape(joined, batch, steps, self._directions, self._hidden)
            self._edit.take_over(node.outputs[0], self._op("Transpose", shaped, perm=[1, 2, 0, 3]))
        for index in filter(self._is_used, (1, 2)):
            joined = self._join([state[index - 1] for _, state in runs], axis=0)
            self._edit.take_over(
                node.outputs[index], self._reshape(joined, -1, batch, self._hidden)
            )
        self._edit.graph.remove(node, safe=True)

    def _run(
        self, x: list[ir.Value], side: int, activations: list[_Activation]
    ) -> tuple[dict[int, ir.Value], list[ir.Value]]:
        """Return one direction's answer at each step, and its last state."""
        node, weights = self._node, self._weights(1)[side]
        biases = self._weights(3)[side] if operand(node, 3) else np.zeros(2 * len(weights))
        own, recurrent = np.split(biases.astype(weights.dtype), 2)
        # A step at a time, since the Edge TPU multiplies only single rows.
        inputs = list(map(self._shared_dense(weights, own), x))
        cells: dict[str, Callable[..., _Step]] = {
            "LSTM": self._lstm,
            "GRU": self._gru,
            "RNN": self._rnn,
        }
        step = cells[node.op_type](side, recurrent, *activations)
        state = [self._first_state(slot, side) for slot in STATES[: 1 + (node.op_type == "LSTM")]]
        answers = {}
        for t in sorted(range(self._steps), reverse=self._is_backward(side)):
            following = step(inputs[t], *state)
            answers[t] = following[0]
            if (lengths := operand(node, LENGTHS)) is not None:
                # Past its own end, a row answers zeros and keeps its state.
                counts = self._op("Cast", self._reshape(lengths, -1, 1), to=ir.DataType.FLOAT)
                live = self._op("Cast", self._op("Greater", counts, t), to=ir.DataType.FLOAT)
                answers[t] = self._op("Mul", answers[t], live)
                following = list(map(partial(self._blend, live), following, state))
            state = following
        return answers, state

    def _lstm(
        self, side: int, bias: Array, f: _Activation, g: _Activation, h: _Activation
    ) -> _Step:
        remember = self._shared_dense(self._weights(2)[side], bias)
        has_peepholes = operand(self._node, _PEEPHOLES) is not None
        peepholes = np.split(self._weights(_PEEPHOLES)[side], 3) if has_peepholes else []

        def step(x: ir.Value, hidden: ir.Value, cell: ir.Value) -> list[ir.Value]:
            sums = self._split(self._op("Add", x, remember(hidden)), 4)

            def gate(index: int, seen: ir.Value) -> ir.Value:
                total = sums[index]
                if peepholes:
                    total = self._op("Add", total, self._op("Mul", seen, peepholes[index]))
                return f(self._clip(total))

            admit, new = gate(0, cell), g(self._clip(sums[3]))
            if self._node.attributes.get_int("input_forget", 0):
                cell = self._blend(admit, new, cell)
            else:
                kept = self._gated(gate(2, cell), cell)
                cell = self._op("Add", kept, self._op("Mul", admit, new))
            return [self._op("Mul", gate(1, cell), h(cell)), cell]

        return step

    def _gru(self, side: int, bias: Array, f: _Activation, g: _Activation) -> _Step:
        parts = np.split(self._weights(2)[side], 3), np.split(bias, 3)
        *gates, remember = map(self._shared_dense, *parts)

        def step(x: ir.Value, hidden: ir.Value) -> list[ir.Value]:
            *for_gates, for_new = self._split(x, 3)
            keep, reset = (
                f(self._clip(self._op("Add", part, dense(hidden))))
                for part, dense in zip(for_gates, gates, strict=True)
            )
            if self._node.attributes.get_int("linear_before_reset", 0):
                past = self._op("Mul", reset, remember(hidden))
            else:
                past = remember(self._gated(reset, hidden))
            return [self._blend(keep, hidden, g(self._clip(self._op("Add", for_new, past))))]

        return step

    def _rnn(self, side: int, bias: Array, f: _Activation) -> _Step:
        remember = self._shared_dense(self._weights(2)[side], bias)
        return lambda x, hidden: [f(self._clip(self._op("Add", x, remember(hidden))))]

    def _activation_functions(self) -> Iterator[_Activation]:
        given = {
            name: list(self._node.attributes.get_floats(f"activation_{name}", ()))
            for name in ("alpha", "beta")
        }
        for kind in self._activations:
            chosen = {name: given[name].pop(0) for name in _PARAMETERS[kind] if given[name]}
            yield partial(self._op, kind, **chosen)

    def _first_state(self, slot: int, side: int) -> ir.Value:
        given = operand(self._node, slot)
        if given is None:
            return self._constant(np.zeros((self._batch, self._hidden), self._weights(1).dtype))
        if given.const_value is not None:
            return self._constant(self._weights(slot)[side])
        sides = self._split(self._reshape(given, 1, -1), self._directions)
        return self._reshape(sides[side], self._batch, self._hidden)

    def _is_backward(self, side: int) -> bool:
        return side == 1 or self._direction == "reverse"

    def _is_used(self, index: int) -> bool:
        return any(v.uses() or v.is_graph_output() for v in self._node.outputs[index : index + 1])

    def _weights(self, slot: int) -> Array:
        weights = constant_of(self._node.inputs[slot])
        assert weights is not None
        return weights

    def _constant(self, values: Any) -> ir.Value:
        if not isinstance(values, np.ndarray):
            values = np.array([values], self._weights(1).dtype)
        return self._edit.constant(f"{self._node.name}_constant", values)

    def _op(self, kind: str, *operands: Any, **attributes: Any) -> ir.Value:
        inputs = [each if isinstance(each, ir.Value) else self._constant(each) for each in operands]
        return self._edit.before(self._node, kind, inputs, f"{self._node.name}_step", **attributes)

    def _shared_dense(self, weights: Array, bias: Array) -> _Activation:
        """Return a dense layer that every step can apply, with one copy of the weights."""
        stored = self._constant(weights), self._constant(bias)

        def dense(x: ir.Value) -> ir.Value:
            if (first_state := constant_of(x)) is not None:
                return self._constant(first_state @ weights.T + bias)
            return self._op("Gemm", x, *stored, transB=1)

        return dense

    def _gated(self, gate: ir.Value, state: ir.Value) -> ir.Value:
        """Multiply by a gate, unless the state is zero: a zero tensor has no range to quantize."""
        values = constant_of(state)
        return state if values is not None and not values.any() else self._op("Mul", gate, state)

    def _blend(self, share: ir.Value, first: ir.Value, second: ir.Value) -> ir.Value:
        return self._op("Add", second, self._op("Mul", share, self._op("Sub", first, second)))

    def _clip(self, x: ir.Value) -> ir.Value:
        limit = self._node.attributes.get_float("clip")
        return x if limit is None else self._op("Max", self._op("Min", x, limit), -limit)

    def _reshape(self, x: ir.Value, *sizes: int) -> ir.Value:
        return self._op("Reshape", x, np.array(sizes, np.int64))

    def _join(self, parts: list[ir.Value], axis: int) -> ir.Value:
        return parts[0] if len(parts) == 1 else self._op("Concat", *parts, axis=axis)

    def _split(self, x: ir.Value, count: int) -> list[ir.Value]:
        if count == 1:
            return [x]
        counted = {"num_outputs": count} if self._edit.graph.opset_imports[""] >= 18 else {}
        node = self._edit.node("Split", [x], f"{self._node.name}_part", count, axis=1, **counted)
        self._edit.graph.insert_before(self._node, node)
        return list(node.outputs)
