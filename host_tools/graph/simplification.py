"""Makes a graph smaller without changing its answers."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common

from host_tools.graph.loading import load_model
from host_tools.graph.saving import serialize
from host_tools.graph.shapes import Shapes, fix_input_shapes, forget_shapes, infer_shapes


def simplify_model(model: ir.Model, shapes: Shapes = {}, skip: Collection[str] = ()) -> ir.Model:
    """A simplified copy of `model`. Its answers are not checked."""
    import onnx
    import onnxslim

    if skip:
        raise NotImplementedError("skip")
    result = load_model(model)
    fix_input_shapes(result, shapes)
    forget_shapes(result)
    infer_shapes(result)
    result = ir.from_proto(onnxslim.slim(onnx.load_from_string(serialize(result))))
    result.ir_version = model.ir_version
    result.metadata_props.update(model.metadata_props)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(result)
    common.NameFixPass()(result)
    return result
