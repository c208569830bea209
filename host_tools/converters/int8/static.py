"""Static int8: weights and activations, with ranges taken from the calibration samples."""

import contextlib
import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import onnx_ir as ir

from host_tools.base.memory import collecting_rarely
from host_tools.converters.base import Converted, ConverterInput, NotApplicableError
from host_tools.converters.editor import Editor, data_of, is_gate, weights_of
from host_tools.converters.int8.balance import balance_channels
from host_tools.converters.int8.calibration.activations import spread, watch
from host_tools.converters.int8.calibration.ranges import Range, Ranges, clipped_ranges
from host_tools.converters.int8.fallback import write_in_float
from host_tools.converters.int8.fusions import fuse_for_static
from host_tools.converters.int8.preparing import (
    SEVEN_BIT_NOTE,
    has_weights,
    load_float_model,
    needs_seven_bit_weights,
    nothing_to_quantize,
    require_samples,
    save_tidily,
    top_step,
)
from host_tools.converters.int8.qdq import (
    MOVERS,
    WEIGHTED,
    activations_of,
    breaks_in_int8,
    results_of,
    write_qdq,
)
from host_tools.converters.int8.rounding import Rounding
from host_tools.converters.opsets import lower_opset, opset_of
from host_tools.graph.analysis.selections import selecting_nodes
from host_tools.graph.walking import ancestry, downstream
from sdk.interface import Tensors

# Operators with int8 kernels, worth keeping in int8 on the way from one convolution to the next.
BETWEEN_CONVOLUTIONS = MOVERS | {
    "Add", "Mul", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Concat", "AveragePool",
    "GlobalAveragePool",
}  # fmt: skip
_FEW_WEIGHTS = 16
_SAMPLES_FOR_A_HISTOGRAM = 100


@collecting_rarely()
def to_static_int8(source: ConverterInput) -> Converted:
    require_samples(source)
    seven_bits = needs_seven_bit_weights(source.target)
    plan = StaticInt8(load_float_model(source.path), source.calibration, seven_bits, source.folder)
    converted = plan.clipped().finish(source.folder)
    return replace(converted, notes=(SEVEN_BIT_NOTE,) if seven_bits else ())


def weighted_layers(model: ir.Model) -> list[ir.Node]:
    """Return the layers to quantize, leaving out those that only decode the results."""
    layers = [node for node in model.graph if node.op_type in WEIGHTED and has_weights(node)]
    decoding = set(selecting_nodes(model.graph)) | _last_steps(model.graph)
    layers = [node for node in layers if node not in decoding]
    if not layers:
        raise nothing_to_quantize(model, "Conv, Gemm or MatMul")
    return layers


def _last_steps(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes after the last layers that have more than a few weights."""
    sizes = {n: weights_of(n).size for n in graph if n.op_type in WEIGHTED and has_weights(n)}
    large = [node for node, size in sizes.items() if size > _FEW_WEIGHTS]
    earlier = ancestry(value for node in large for value in node.outputs)[0]
    return set(graph) - set(earlier) if large else set()


class StaticInt8:
    """A model that has been calibrated once, and can be written with any layers in float."""

    def __init__(
        self,
        model: ir.Model,
        samples: Sequence[Tensors],
        seven_bits: bool,
        folder: Path,
        balance: float = 0,
    ) -> None:
        self.model, self.layers, self.balance = model, weighted_layers(model), balance
        self._samples, self._top, self._folder = samples, top_step(seven_bits), folder
        self._named = {node.name: node for node in self.layers}
        floors = fuse_for_static(model)
        if balance:
            balance_channels(model, samples, balance, folder)
        nodes = [*self.layers, *_on_the_way(model.graph, self.layers)]
        touched = (value for node in nodes for value in (*activations_of(node), *results_of(node)))
        self._values = [value for value in dict.fromkeys(touched) if value.const_value is None]
        rounding, ranges = Rounding(self.layers, len(samples)), dict.fromkeys(self._values, Range())
        for tensors in watch(model, self._values, samples, folder):
            rounding.observe(tensors)
            for value, array in tensors.items():
                ranges[value] = ranges[value].including(array)
        for value in floors.keys() & ranges.keys():
            ranges[value] = ranges[value]._replace(low=max(ranges[value].low, floors[value]))
        self.rounded = rounding.weights(self._top)
        self.ranges: Ranges = {value.name or "": covered for value, covered in ranges.items()}

    def clipped(self) -> Self:
        """Return the plan with least-squares ranges between convolutions.

        There a rare extreme is one pixel, but at either end of the model it may be the answer.
        """
        convolutions = [node for node in self.layers if node.op_type == "Conv"]
        after = downstream(self.model.graph, (node.outputs[0] for node in convolutions))
        before = ancestry(map(data_of, convolutions))[0]
        inner = {value.name for node in before for value in node.outputs if value in after}
        if inner.isdisjoint(self.ranges):
            return self
        plan = self.other_calibrations()["least-squares"]
        plan.ranges = {x: (plan if x in inner else self).ranges[x] for x in self.ranges}
        return plan

    def other_calibrations(self) -> dict[str, Self]:
        """Return the same plan with the ranges of each other calibrator, by its name."""
        some = spread(self._samples, _SAMPLES_FOR_A_HISTOGRAM)
        seen = watch(self.model, self._values, some, self._folder)
        named = ({value.name or "": array for value, array in each.items()} for each in seen)
        plans = {}
        for calibrator, ranges in clipped_ranges(self.ranges, named).items():
            plans[calibrator] = copy.copy(self)
            plans[calibrator].ranges = ranges
        return plans

    def finish(self, folder: Path, in_float: Collection[str] = ()) -> Converted:
        """Write the variant's file and its fallback."""
        fallback = write_in_float(*self._rounded_copy(in_float), self._top, folder / "float.onnx")
        return replace(self.write(folder / "model.onnx", in_float), in_float=fallback)

    def _rounded_copy(self, in_float: Collection[str]) -> tuple[ir.Model, list[ir.Node]]:
        model = self.model.clone()
        layers = [node for node in weighted_layers(model) if node.name not in in_float]
        self.rounded.apply(layers)
        return model, layers

    def write(self, path: Path, in_float: Collection[str] = ()) -> Converted:
        model, layers = self._rounded_copy(in_float)
        write_qdq(model, {*layers, *_joints(model.graph, layers)}, self.ranges, self._top)
        if opset_of(model) == 21 and any(node.op_type == "MatMul" for node in layers):
            # ONNX Runtime 1.19 reads this opset, but lacks the QLinearMatMul that it fuses into.
            with contextlib.suppress(NotApplicableError):
                lower_opset(model, 20)
        return save_tidily(model, path)

    def imitate(self, layer: ir.Node, edit: Editor) -> list[ir.Node]:
        """Return float nodes that compute what the layer, in a copy of the model, does in int8."""
        own = self._named[layer.name]

        def round_trip(value: ir.Value, like: ir.Value) -> list[ir.Node]:
            covered = self.ranges.get(like.name or "")
            if covered is None:
                return [edit.node("Identity", [value], "constant")]
            grid = [edit.constant("grid", part) for part in covered.grid()]
            whole = edit.node("QuantizeLinear", [value, *grid], "whole")
            return [whole, edit.node("DequantizeLinear", [*whole.outputs, *grid], "restored")]

        steps = round_trip(data_of(layer), data_of(own))
        weights = edit.constant("rounded", self.rounded.weights_for(layer, self._top))
        steps.append(edit.copy(layer, steps[-1].outputs[0], weights))
        for result in results_of(own):
            steps += round_trip(steps[-1].outputs[0], result)
        return steps


def _on_the_way(graph: ir.Graph, layers: Collection[ir.Node]) -> list[ir.Node]:
    """Return the nodes with int8 kernels that lead to a convolution among `layers`.

    What follows the last layers stays in float. It costs little, and it is where a detector joins
    coordinates in the hundreds to scores below one, which no single int8 range can hold.
    """
    leading = {node for node in layers if node.op_type == "Conv"}
    for node in reversed(graph):
        is_wall = node.op_type in (*WEIGHTED, "Softmax", "LayerNormalization", "Shape")
        if not is_wall and any(reader in leading for reader in node.successors()):
            leading.add(node)
    return [node for node in graph if node in leading and _has_kernel(node)]


def _has_kernel(node: ir.Node) -> bool:
    is_float = all(value.dtype == ir.DataType.FLOAT for value in node.outputs)
    is_listed = node.op_type in BETWEEN_CONVOLUTIONS - {"Relu", "Clip"} and not node.domain
    return is_listed and is_float and not breaks_in_int8(node)


def _joints(graph: ir.Graph, layers: Collection[ir.Node]) -> set[ir.Node]:
    """Return the nodes between `layers` to quantize too, where that avoids a trip through float."""
    chosen = set(_on_the_way(graph, layers))
    while True:
        whole = {value for node in (*layers, *chosen) for value in results_of(node)}
        whole.update(map(data_of, layers))
        read = {value for node in (*layers, *chosen) for value in activations_of(node)}
        kept = {node for node in chosen if _spares_a_trip(node, whole, read)}
        if kept == chosen:
            return chosen
        chosen = kept


def _spares_a_trip(node: ir.Node, whole: set[ir.Value], read: set[ir.Value]) -> bool:
    varying = [value for value in activations_of(node) if value.const_value is None]
    if not read.issuperset(results_of(node)):
        return False
    if node.op_type == "MaxPool":  # The same answers, from a much quicker kernel.
        return True
    missing = [value for value in varying if value not in whole]
    if node.op_type == "Mul" and missing and not is_gate(missing[0]):
        return False
    # A gate, or one of several parts, is cheaper to quantize than all the rest is to restore.
    return len(missing) < len(varying)
