"""Dynamic int8: the weights of matrix products, with activations scaled anew on every call."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir
from onnxruntime import quantization

from host_tools.base.memory import collecting_rarely
from host_tools.converters.base import Converted, ConverterInput, NotApplicableError
from host_tools.converters.editor import Editor, data_of, weights_of
from host_tools.converters.int8.fallback import write_in_float
from host_tools.converters.int8.fusions import fuse_for_dynamic
from host_tools.converters.int8.ort_quantizer import LAYERS_AT_ONCE, quantize_in_parts, quantized
from host_tools.converters.int8.outliers import bypass_outliers
from host_tools.converters.int8.preparing import (
    SEVEN_BIT_NOTE,
    has_weights,
    load_float_model,
    needs_seven_bit_weights,
    nothing_to_quantize,
    save_tidily,
    top_step,
)
from host_tools.converters.int8.rounding import round_weights
from host_tools.graph.analysis.selections import selecting_nodes
from sdk.interface import Tensors

PRODUCTS = ("MatMul", "Gemm", "LSTM")


def to_dynamic_int8(source: ConverterInput) -> Converted:
    model = load_float_model(source.path)
    if _weights(model, PRODUCTS) and not suits_dynamic(model):
        raise NotApplicableError("the work is in convolutions, which only static int8 speeds up")
    return _quantize(model, source)


def quantize_dynamic(source: ConverterInput) -> Converted:
    """Quantize the matrix products, however little of the work they are."""
    return _quantize(load_float_model(source.path), source)


def suits_dynamic(model: ir.Model) -> bool:
    # A convolution uses each weight at many positions, so it does most of the work long before it
    # holds most of the weights. Quantized dynamically, it gets several times slower.
    return _weights(model, PRODUCTS) >= max(1, 4 * _weights(model, ("Conv", "ConvTranspose")))


@collecting_rarely()
def _quantize(model: ir.Model, source: ConverterInput) -> Converted:
    seven_bits = needs_seven_bit_weights(source.target)
    plan = DynamicInt8(model, source.calibration, seven_bits, source.folder)
    converted = plan.finish(source.folder)
    return replace(converted, notes=(SEVEN_BIT_NOTE,) * seven_bits + converted.notes)


class DynamicInt8:
    """A model that has been prepared once, and can be written with any layers in float."""

    def __init__(
        self, model: ir.Model, samples: Sequence[Tensors], seven_bits: bool, folder: Path
    ) -> None:
        if not _weights(model, PRODUCTS):
            raise nothing_to_quantize(model, "MatMul, Gemm or LSTM")
        self.model, self._seven_bits = model, seven_bits
        fuse_for_dynamic(model)
        self._bypasses = {node.name for node in bypass_outliers(model, samples, folder)}
        products = _layers(model, ("MatMul", "Gemm"))
        self._selecting = {node.name or "" for node in selecting_nodes(model.graph) if node}
        floats = self._bypasses | self._selecting
        self.layers = [node for node in products if node.name not in floats]
        self._rounded = round_weights(model, self.layers, samples, top_step(seven_bits), folder)

    def finish(self, folder: Path, in_float: Collection[str] = ()) -> Converted:
        """Write the variant's file and its fallback."""
        model, names = self.model.clone(), {node.name for node in self.layers} - {*in_float}
        layers = [node for node in model.graph if node.name in names]
        self._rounded.apply(layers)
        edit = Editor(model)
        for gemm in (node for node in layers if node.attributes.get_int("transB")):
            edit.set_constant(gemm, 1, weights_of(gemm).T)  # As the quantizer stores them.
            del gemm.attributes["transB"]
        fallback = write_in_float(model, layers, top_step(self._seven_bits), folder / "float.onnx")
        converted = self.write(folder / "model.onnx", in_float)
        return replace(converted, shares_scales=True, in_float=fallback)

    def write(self, path: Path, in_float: Collection[str] = ()) -> Converted:
        model, in_float = self.model.clone(), {*in_float, *self._selecting}
        self._rounded.apply(node for node in model.graph if node.name not in in_float)
        floats = {*self._bypasses, *in_float}
        # The quantizer turns a Gemm into a MatMul of this name first.
        aliases = {f"{name}_MatMul" for name in in_float}
        unfit = {n.name for n in model.graph if n.op_type == "MatMul" and not has_weights(n)}
        quantizer = partial(
            quantization.quantize_dynamic,
            nodes_to_exclude=[*floats, *aliases, *unfit],
            op_types_to_quantize=[*PRODUCTS],
            per_channel=True,
            reduce_range=self._seven_bits,
        )
        layers = [node for node in _layers(model, PRODUCTS) if node.name not in floats]
        if len(layers) > LAYERS_AT_ONCE:
            quantize_in_parts(quantizer, model, layers, path.parent)
            converted = save_tidily(model, path)
        else:
            with quantized(quantizer, model, path.parent) as result:
                converted = save_tidily(result, path)
        note = f"outsized input channels of {len(self._bypasses)} layers stay in float"
        return replace(converted, notes=(note,) if self._bypasses else ())

    def imitate(self, layer: ir.Node, edit: Editor) -> list[ir.Node]:
        """Return float nodes that compute what the layer, in a copy of the model, does in int8."""
        whole = edit.node("DynamicQuantizeLinear", [data_of(layer)], "whole", results=3)
        restored = edit.node("DequantizeLinear", whole.outputs, "restored")
        weights = self._rounded.weights_for(layer, top_step(self._seven_bits))
        product = edit.copy(layer, restored.outputs[0], edit.constant("rounded", weights))
        return [whole, restored, product]


def _layers(model: ir.Model, op_types: tuple[str, ...]) -> list[ir.Node]:
    layers = (node for node in model.graph if node.op_type in op_types and has_weights(node))
    return [node for node in layers if node.op_type != "Gemm" or _is_plain_product(node)]


def _is_plain_product(gemm: ir.Node) -> bool:
    """Whether the quantizer takes this Gemm. Rounding the weights of others would only harm."""
    factors = {gemm.attributes.get_float(name, 1.0) for name in ("alpha", "beta")}
    return factors == {1} and not gemm.attributes.get_int("transA")


def _weights(model: ir.Model, op_types: tuple[str, ...]) -> int:
    return sum(node.inputs[1].const_value.size for node in _layers(model, op_types))  # type: ignore[union-attr, misc]
