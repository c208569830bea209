"""Prepares a model for static or dynamic int8, and chooses the range of its weights."""

import contextlib
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common
from onnxruntime.quantization.quant_utils import get_qmin_qmax_for_qType

from host_tools.converters.base import Converted, ConverterInput, NotApplicableError
from host_tools.converters.opsets import lower_opset, lowest_precision, raise_opset
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import save_model
from host_tools.graph.shapes import infer_shapes
from host_tools.graph.walking import bodies
from sdk.hardware.targets import Target

SEVEN_BIT_NOTE = "weights use 7 bits, because this processor's 8-bit products saturate"

_PER_CHANNEL_OPSET = 13
# ONNX Runtime reads a new opset some releases before it has that opset's QuantizeLinear.
_NEWEST_OPSET_WITH_KERNELS = 27
_SATURATION_PROBE = """
<ir_version: 7, opset_import: ["" : 13]>
probe (uint8[4,64] x, int8[64,16] w) => (int32[4,16] y) { y = MatMulInteger(x, w) }
"""


def needs_seven_bit_weights(target: Target) -> bool:
    """Whether uint8 by int8 products saturate on the target, as on x86 without VNNI.

    The other targets are Arm, where they never do.
    """
    if not target.is_host:
        return False
    probe = onnx.parser.parse_model(_SATURATION_PROBE).SerializeToString()
    session = onnxruntime.InferenceSession(probe, providers=["CPUExecutionProvider"])
    feeds = {"x": np.full((4, 64), 255, np.uint8), "w": np.full((64, 16), 127, np.int8)}
    return bool((session.run(None, feeds)[0] != 64 * 255 * 127).any())


def require_samples(source: ConverterInput) -> None:
    if not source.calibration:
        raise NotApplicableError("it is calibrated on real inputs; add --samples")


def top_step(seven_bits: bool) -> int:
    """Return the integer that the quantizer gives to each channel's largest weight."""
    limits = get_qmin_qmax_for_qType(onnx.TensorProto.INT8, seven_bits, symmetric=True)
    return int(limits[1])


def load_float_model(path: Path) -> ir.Model:
    """Load a model with named nodes, typed tensors, plain weights and an opset that has int8."""
    model = load_model(path)
    if lowest_precision(model) == "int8":
        raise NotApplicableError("the model is quantized already")
    model = raise_opset(model, _PER_CHANNEL_OPSET)
    with contextlib.suppress(NotApplicableError):
        lower_opset(model, _NEWEST_OPSET_WITH_KERNELS)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.NameFixPass()(model)
    infer_shapes(model)
    return model


def has_weights(node: ir.Node) -> bool:
    """Whether the node's second input is a float32 constant that int8 kernels can take."""
    weights = node.inputs[1].const_value if len(node.inputs) > 1 and node.inputs[1] else None
    if weights is None or weights.dtype != ir.DataType.FLOAT:
        return False
    # The int8 product refuses a scale for each column of a stack of matrices.
    return len(weights.shape) == 2 if node.op_type == "MatMul" else len(weights.shape) > 1


def nothing_to_quantize(model: ir.Model, layers: str) -> NotApplicableError:
    for kind, name in ((ir.DataType.FLOAT16, "fp16"), (ir.DataType.DOUBLE, "float64")):
        if any(each.dtype == kind for each in model.graph.initializers.values()):
            return NotApplicableError(
                f"the model's weights are {name}, and int8 is made from float32 {layers} layers; "
                "give the float32 model"
            )
    has_bodies = any(list(bodies(node)) for node in model.graph)
    place = " outside If, Loop and Scan bodies, which stay in float" if has_bodies else ""
    return NotApplicableError(f"the model has no float32 {layers} that int8 can take{place}")


def save_tidily(model: ir.Model, path: Path) -> Converted:
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
    common.NameFixPass()(model)
    return Converted(path, save_model(model, path))
