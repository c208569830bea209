"""Makes a processor round an fp16 model's tensors as fp16 hardware does.

ONNX Runtime's CPU provider computes such a model in fp32, and drops the casts between its nodes.
So the rounding is written as arithmetic, which no optimiser removes.
"""

import math
from pathlib import Path

import numpy as np
import onnx_ir as ir

from host_tools.base.memory import collecting_rarely
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import save_model
from host_tools.graph.naming import fresh_tensor_names, name_nodes
from host_tools.graph.shapes import infer_shapes

# fp32 has this many more bits than fp16.
_DROPPED_BITS = 13


@collecting_rarely()
def with_fp16_rounding(source: Path, destination: Path) -> Path:
    model = load_model(source)
    infer_shapes(model)
    graph, fresh = model.graph, fresh_tensor_names(model)

    def value(dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        return ir.Value(name=fresh.like("rounding"), type=ir.TensorType(dtype))

    for node in list(graph):
        for half in node.outputs:
            if half.dtype != ir.DataType.FLOAT16 or not half.name:
                continue
            factor = value()
            factor.const_value = ir.tensor(
                np.array(splitting_factor(terms_in_a_sum(node)), np.float32)
            )
            graph.register_initializer(factor)
            single, large, rest, rounded, chosen = (value() for _ in range(5))
            is_nan, result = value(ir.DataType.BOOL), value(ir.DataType.FLOAT16)
            half.replace_all_uses_with(result, replace_graph_outputs=True)
            half.name, result.name, result.shape = result.name, half.name, half.shape
            # Veltkamp's splitting. It turns infinity into NaN, which the Where undoes.
            steps = [
                ir.node("Cast", [half], {"to": int(ir.DataType.FLOAT)}, outputs=[single]),
                ir.node("Mul", [single, factor], outputs=[large]),
                ir.node("Sub", [large, single], outputs=[rest]),
                ir.node("Sub", [large, rest], outputs=[rounded]),
                ir.node("IsNaN", [rounded], outputs=[is_nan]),
                ir.node("Where", [is_nan, single, rounded], outputs=[chosen]),
                ir.node("Cast", [chosen], {"to": int(ir.DataType.FLOAT16)}, outputs=[result]),
            ]
            graph.insert_after(node, steps)
    name_nodes(model)
    save_model(model, destination)
    return destination


def splitting_factor(terms: int) -> int:
    """The factor with which Veltkamp's splitting errs as much as an fp16 sum of that many terms.

    Arm's kernels keep a sum in fp16 and round it after each term, and a GPU's may.
    Rounding a growing sum n times errs as much as rounding it once, in steps sqrt(n / 2) as large.
    """
    return (1 << (_DROPPED_BITS + round(math.log2(max(terms / 2, 1)) / 2))) + 1


def terms_in_a_sum(node: ir.Node) -> int:
    weights = node.inputs[1] if node.op_type in ("Conv", "Gemm", "MatMul") else None
    if weights is None or weights.shape is None:
        return 1
    sizes = [size if isinstance(size, int) else 1 for size in weights.shape]
    if node.op_type == "Conv":
        return math.prod(sizes[1:])
    is_transposed = node.attributes.get_int("transB")
    return sizes[-1] if is_transposed or len(sizes) == 1 else sizes[-2]
