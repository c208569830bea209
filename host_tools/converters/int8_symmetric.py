"""int8 in the one form that TensorRT builds: signed, around zero, on the inputs of each layer."""

from dataclasses import replace

import onnx_ir as ir

from host_tools.converters.base import Converted, Source
from host_tools.converters.int8 import quantize_static
from host_tools.converters.tensorrt_check import quantization_faults
from host_tools.graph.loading import load_model
from host_tools.graph.naming import fresh_tensor_names, name_nodes
from host_tools.graph.saving import save_model
from sdk.errors import ConversionError

_FOR_TENSORRT = {
    # It refuses an int32 bias.
    "QuantizeBias": False,
    # Version 8 refuses int8 weights, so they stay float in the file, each behind its own pair.
    "AddQDQPairToWeight": True,
    "DedicatedQDQPair": True,
    # It fuses a layer with its activation only if nothing stands between them.
    "OpTypesToExcludeOutputQuantization": ["Conv", "Gemm", "MatMul"],
}


def to_symmetric_int8(source: Source) -> Converted:
    quantized = quantize_static(source, symmetric=True, between=(), extra_options=_FOR_TENSORRT)
    model = load_model(quantized.path)
    _quantize_shortcuts(model)
    if faults := quantization_faults(model):
        raise ConversionError(f"TensorRT would refuse the result: {faults[0]}")
    path = source.folder / "symmetric.onnx"
    return replace(quantized, path=path, weights=save_model(model, path))


def _quantize_shortcuts(model: ir.Model) -> None:
    """With its shortcut in int8 too, TensorRT runs a residual block's end as one int8 kernel."""
    graph, fresh = model.graph, fresh_tensor_names(model)
    for node in [node for node in graph if node.op_type == "Add"]:
        for branch, shortcut in (node.inputs, node.inputs[::-1]):
            assert branch is not None and shortcut is not None
            writer = branch.producer()
            known = [
                reader for reader in shortcut.consumers() if reader.op_type == "QuantizeLinear"
            ]
            if writer and writer.op_type == "Conv" and known and not shortcut.is_initializer():
                value, scaling = shortcut, known[0].inputs[1:]
                for operator in ("QuantizeLinear", "DequantizeLinear"):
                    result = ir.Value(name=fresh.like(f"{shortcut.name}_shortcut"))
                    graph.insert_before(
                        node, ir.node(operator, [value, *scaling], outputs=[result])
                    )
                    value = result
                node.replace_input_with(node.inputs.index(shortcut), value)
                break
    name_nodes(model)
