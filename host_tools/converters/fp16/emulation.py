"""An fp32 graph that answers as an Arm core does when it computes the whole model in fp16.

OpenVINO, LiteRT and ncnn round the weights too, keep no chosen node in fp32, and add up in fp16.
With this graph the host checks all three, and needs neither those runtimes nor such a core.
"""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from host_tools.base.memory import collecting_rarely
from host_tools.converters.base import Converted, ConverterInput, NotApplicableError
from host_tools.converters.fp16.ranges import SQUARING, is_single
from host_tools.converters.fp16.rounding import splitting_factor, terms_in_a_sum
from host_tools.converters.opsets import lowest_precision
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import save_model
from host_tools.graph.inlining import inline_functions
from host_tools.graph.naming import fresh_tensor_names, name_nodes
from host_tools.graph.shapes import infer_shapes
from host_tools.graph.walking import bodies, reads

# A part of a sum may be larger than the whole, so a sum overflows this many times sooner.
_PARTIAL_SUMS = 4
# Terms cancel, so it also errs more than its own size suggests: on an emulated Cortex-A76, whole
# models erred up to 3.4 dB more. One bit less covers that.
_AS_IF_MORE_TERMS = 4
# A square overflows where this multiple of its root does.
_SQUARES = 256
_REDUCING = {"GlobalAveragePool", "ReduceMean", "ReduceSum"}
# Of these, only the first input is data. The others say how, and a converter makes them options.
_WITH_OPTIONS = {"Resize", "Upsample"}


@collecting_rarely()
def to_emulated_fp16(source: ConverterInput) -> Converted:
    model = load_model(source.path)
    if (precision := lowest_precision(model)) != "fp32":
        raise NotApplicableError(f"the model is {precision} already")
    inline_functions(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    infer_shapes(model)
    emulation = _Emulation(model)
    emulation.round_graph(model.graph, set(model.graph.inputs))
    if not emulation.rounded:
        raise NotApplicableError("the model computes nothing in float32")
    name_nodes(model)
    path = source.folder / "emulated.onnx"
    return Converted(path, save_model(model, path))


class _Emulation:
    def __init__(self, model: ir.Model) -> None:
        self._fresh = fresh_tensor_names(model)
        # The tensors that hold only what fp16 can.
        self.rounded: set[ir.Value] = set()
        # The nodes that the rounding in progress has made.
        self._steps: list[ir.Node] = []

    def round_graph(self, graph: ir.Graph, data: set[ir.Value]) -> None:
        """Round all that follows from `data`. Arithmetic on sizes is done before the model runs."""
        for node in list(graph):
            if node.op_type in ("Shape", "Size") or data.isdisjoint(reads(node)):
                continue
            for body in bodies(node):
                self.round_graph(body, {*data, *body.inputs})
            terms = _terms(node)
            self._round_inputs(node, graph)
            data.update(node.outputs)
            for value in filter(is_single, node.outputs):
                data.add(self._round_output(value, node, graph, terms))

    def _round_inputs(self, node: ir.Node, graph: ir.Graph) -> None:
        taken = node.inputs[:1] if node.op_type in _WITH_OPTIONS else node.inputs
        for index, value in enumerate(taken):
            if value is None or not is_single(value):
                continue
            self._steps = []
            if value not in self.rounded:
                value = self._to_fp16(value)
            if index == 0 and node.op_type in SQUARING:
                value = self._overflowing_sooner(value, _SQUARES)
            node.replace_input_with(index, value)
            graph.insert_before(node, self._steps)

    def _round_output(
        self, value: ir.Value, node: ir.Node, graph: ir.Graph, terms: int
    ) -> ir.Value:
        uses, self._steps, result = tuple(value.uses()), [], value
        if terms > 1:
            # Veltkamp's splitting keeps as few bits as the sum has left.
            factor = self._constant(splitting_factor(terms * _AS_IF_MORE_TERMS))
            large = self._add("Mul", value, factor)
            coarse = self._add("Sub", large, self._add("Sub", large, value))
            result = self._overflowing_sooner(coarse, _PARTIAL_SUMS)
        result = self._to_fp16(result)
        graph.insert_after(node, self._steps)
        result.shape = value.shape
        for reader, index in uses:
            reader.replace_input_with(index, result)
        for index, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[index] = result
        value.name, result.name = result.name, value.name
        return result

    def _overflowing_sooner(self, value: ir.Value, times: int) -> ir.Value:
        larger = self._to_fp16(self._add("Mul", value, self._constant(times)))
        return self._add("Mul", larger, self._constant(1 / times))

    def _to_fp16(self, value: ir.Value) -> ir.Value:
        half = self._add("Cast", value, to=int(ir.DataType.FLOAT16))
        half.dtype = ir.DataType.FLOAT16
        single = self._add("Cast", half, to=int(ir.DataType.FLOAT))
        self.rounded.add(single)
        return single

    def _constant(self, number: float) -> ir.Value:
        return self._add("Constant", value=ir.tensor(np.array(number, np.float32)))

    def _add(
        self, operator: str, *inputs: ir.Value, **attributes: int | ir.TensorProtocol
    ) -> ir.Value:
        result = ir.Value(name=self._fresh.like("rounding"), type=ir.TensorType(ir.DataType.FLOAT))
        self._steps.append(ir.node(operator, inputs, attributes, outputs=[result]))
        return result


def _terms(node: ir.Node) -> int:
    """Return how many terms each of the node's results adds up. A free size counts as one."""

    def size(value: ir.Value | None) -> int:
        sizes = value.shape if value is not None and value.shape is not None else ()
        return math.prod(each for each in sizes if isinstance(each, int))

    if node.op_type in _REDUCING:
        return size(node.inputs[0]) // max(size(node.outputs[0]), 1)
    return terms_in_a_sum(node)
