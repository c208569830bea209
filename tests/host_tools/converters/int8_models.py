"""What the tests of int8 share: inputs, a source, and ways to look at a result."""

import onnxruntime

from host_tools.converters.base import ConverterInput
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import serialize
from sdk.accuracy.replay.golden import worst_snr
from sdk.hardware.targets import TARGETS
from tests.host_tools.builder.models import normal

IMAGES = [{"x": x} for x in normal(48, 1, 8, 6, 6, seed=9)]
ROWS = [{"x": x} for x in normal(48, 4, 32, seed=9)]


def answers(model, feeds):
    session = onnxruntime.InferenceSession(serialize(load_model(model)))
    return [{"y": session.run(None, feed)[0]} for feed in feeds]


def snr(original, other, feeds):
    return worst_snr(answers(original, feeds), answers(other, feeds))[0]


def source(path, feeds):
    (folder := path.parent / "work").mkdir(exist_ok=True)
    return ConverterInput(path, (), (), feeds, feeds, TARGETS["local"], folder)


def kernels(path):
    """The operators that the runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("fused.onnx"))
    onnxruntime.InferenceSession(path, options)
    return [node.op_type for node in load_model(path.with_name("fused.onnx")).graph]
