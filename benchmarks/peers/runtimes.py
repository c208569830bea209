"""What an expert would do by hand: each peer is a way to make a file, and a way to run it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from benchmarks.models import Workload
from host_tools.converters.ncnn.pnnx import PNNX
from host_tools.converters.tflite.environment import run_worker
from host_tools.converters.tflite.graph import Graph
from host_tools.converters.tflite.rewrites import tidy
from host_tools.converters.tools import run_program
from sdk.base.progress import ignore_progress
from sdk.errors import ConversionError
from sdk.interface import Array, Tensors

Infer = Callable[[Tensors], Tensors]


@dataclass(frozen=True)
class Job:
    workload: Workload
    calibration: Sequence[Tensors]
    # What the original answers to `workload.feeds`.
    answers: Tensors
    folder: Path


@dataclass(frozen=True)
class Peer:
    title: str
    make: Callable[[Job], Path]
    # Takes the file and a number of threads.
    open: Callable[[Job, Path, int], Infer]


def _original(job: Job) -> Path:
    return job.workload.path


def _fixed(job: Job) -> onnx.ModelProto:
    """Simplified for the timed shapes, in an opset that has per-channel quantization."""
    import onnxslim

    model = onnx.load(job.workload.path)
    if next(each.version for each in model.opset_import if not each.domain) < 13:
        model = onnx.version_converter.convert_version(model, 13)
    for value in model.graph.input:
        dimensions = value.type.tensor_type.shape.dim
        for dimension, size in zip(dimensions, job.workload.shapes[value.name], strict=True):
            dimension.dim_value = size
    return onnxslim.slim(model)


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, job: Job) -> None:
        self._samples = iter(job.calibration)

    def get_next(self) -> Tensors | None:
        return next(self._samples, None)


def _preprocessed(job: Job) -> Path:
    path = job.folder / "preprocessed.onnx"
    try:
        quantization.quant_pre_process(job.workload.path, path)
    except Exception:  # Its symbolic shape inference gives up on many models; so would a user.
        quantization.quant_pre_process(job.workload.path, path, skip_symbolic_shape=True)
    return path


def _documented_dynamic(job: Job) -> Path:
    quantization.quantize_dynamic(_preprocessed(job), job.folder / "model.onnx")
    return job.folder / "model.onnx"


def _documented_static(job: Job) -> Path:
    quantization.quantize_static(_preprocessed(job), job.folder / "model.onnx", _Reader(job))
    return job.folder / "model.onnx"


def _tuned_static(job: Job, reduce_range: bool) -> Path:
    onnx.save(_fixed(job), job.folder / "fixed.onnx")
    quantization.quantize_static(
        job.folder / "fixed.onnx",
        job.folder / "model.onnx",
        _Reader(job),
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
        reduce_range=reduce_range,
    )
    return job.folder / "model.onnx"


def _tuned_dynamic(job: Job) -> Path:
    quantization.quantize_dynamic(
        _fixed(job),
        job.folder / "model.onnx",
        op_types_to_quantize=["MatMul", "Gemm"],
        per_channel=True,
        reduce_range=True,
    )
    return job.folder / "model.onnx"


def open_onnxruntime(job: Job, path: Path, threads: int) -> Infer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def _openvino_int8(job: Job) -> Path:
    import nncf
    import openvino

    model = openvino.Core().read_model(job.workload.path)
    model.reshape({name: list(shape) for name, shape in job.workload.shapes.items()})
    has_attention = sum(node.get_type_name() == "Softmax" for node in model.get_ops()) > 1
    kind = nncf.ModelType.TRANSFORMER if has_attention else None
    quantized = nncf.quantize(model, nncf.Dataset(list(job.calibration)), model_type=kind)
    openvino.save_model(quantized, job.folder / "model.xml", compress_to_fp16=False)
    return job.folder / "model.xml"


def _open_openvino(job: Job, path: Path, threads: int) -> Infer:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(shape) for name, shape in job.workload.shapes.items()})
    request = core.compile_model(
        model, "CPU", {"INFERENCE_NUM_THREADS": threads}
    ).create_infer_request()

    def infer(feeds: Tensors) -> Tensors:
        results = request.infer(feeds, share_inputs=True)
        return {name: results[name] for name in job.answers}

    return infer


def _litert_fp32(job: Job) -> Path:
    """onnx2tf, which lives in the environment that edgeship keeps for it."""
    model = _fixed(job)
    # The converter rewrites names, so these say where each input and output belongs.
    for prefix, values in (("in", model.graph.input), ("out", model.graph.output)):
        for index, value in enumerate(values):
            old, value.name = value.name, f"{prefix}{index}"
            for node in model.graph.node:
                for names in (node.input, node.output):
                    names[:] = [value.name if name == old else name for name in names]
    onnx.save(model, job.folder / "fixed.onnx")
    run_worker("convert", job.folder / "fixed.onnx", job.folder / "fp32.tflite", ignore_progress)
    return job.folder / "fp32.tflite"


def _litert_int8(job: Job) -> Path:
    from ai_edge_litert.interpreter import Interpreter
    from ai_edge_quantizer import quantizer, recipe

    # Without edgeship's exact rewrites the quantizer fails on ResNets, so the peer gets them too.
    floats = _litert_fp32(job)
    graph = Graph(floats)
    tidy(graph)
    graph.write(floats)
    interpreter = Interpreter(str(floats))
    [signature] = interpreter.get_signature_list()
    inputs = interpreter.get_signature_runner().get_input_details()
    samples = [_to_litert(job, feeds, inputs) for feeds in job.calibration]
    tool = quantizer.Quantizer(str(floats))
    tool.load_quantization_recipe(recipe.static_wi8_ai8())
    ranges = tool.calibrate({signature: samples}, num_threads=1)
    tool.quantize(ranges, enable_progress_report=False).export_model(str(job.folder / "8.tflite"))
    return job.folder / "8.tflite"


def _to_litert(job: Job, feeds: Tensors, inputs: dict[str, Any]) -> Tensors:
    def fit(array: Array, detail: dict[str, Any]) -> Array:
        if array.shape != tuple(detail["shape"]):
            array = np.moveaxis(array, 1, -1)
        scale, zero = detail["quantization"]
        if scale:
            array = np.clip(np.rint(array / scale + zero), -128, 127)
        return np.ascontiguousarray(array, detail["dtype"])

    return {
        f"in{index}": fit(feeds[name], inputs[f"in{index}"])
        for index, name in enumerate(job.workload.shapes)
    }


def _open_litert(job: Job, path: Path, threads: int) -> Infer:
    """It takes and gives the original's layout and types, as every other peer does."""
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(path), num_threads=threads).get_signature_runner()
    inputs, outputs = runner.get_input_details(), runner.get_output_details()

    def infer(feeds: Tensors) -> Tensors:
        results, answers = runner(**_to_litert(job, feeds, inputs)), {}
        for index, (name, like) in enumerate(job.answers.items()):
            array, (scale, zero) = results[f"out{index}"], outputs[f"out{index}"]["quantization"]
            if scale:
                array = (array.astype(np.float32) - zero) * np.float32(scale)
            answers[name] = array if array.shape == like.shape else np.moveaxis(array, -1, 1)
        return answers

    return infer


def _ncnn(job: Job) -> Path:
    """pnnx with its defaults, which store the weights in fp16."""
    onnx.save(_fixed(job), job.folder / "model.onnx")
    command = [PNNX.find_program(ignore_progress), "model.onnx", "ncnnpy=model.ncnn.py"]
    if problem := run_program(command, folder=job.folder, last_lines=1):
        raise ConversionError(f"pnnx failed: {problem}")
    return job.folder / "model.ncnn.param"


def _open_ncnn(job: Job, path: Path, threads: int) -> Infer:
    """It makes the calls of the example script that pnnx writes."""
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        raise ConversionError("ncnn cannot load what pnnx wrote.")
    dropped = dict(re.findall(r"\bin(\d+)\.squeeze\((\d+)\)", path.with_suffix(".py").read_text()))

    def infer(feeds: Tensors) -> Tensors:
        with net.create_extractor() as extractor:
            for index, name in enumerate(job.workload.shapes):
                array, axis = feeds[name], dropped.get(str(index))
                array = array.astype(np.int32) if array.dtype == np.int64 else array
                row = array if axis is None else array.squeeze(int(axis))
                extractor.input(f"in{index}", ncnn.Mat(row).clone())
            return {
                name: np.array(extractor.extract(f"out{index}")[1]).reshape(like.shape)
                for index, (name, like) in enumerate(job.answers.items())
            }

    return infer


BASELINE = "default"
PEERS = {
    BASELINE: Peer("ONNX Runtime, default", _original, open_onnxruntime),
    "dynamic": Peer("`quantize_dynamic`", _documented_dynamic, open_onnxruntime),
    "static": Peer("`quantize_static`", _documented_static, open_onnxruntime),
    "tuned": Peer("Tuned static", partial(_tuned_static, reduce_range=False), open_onnxruntime),
    "tuned-7-bit": Peer(
        "Tuned static, 7-bit", partial(_tuned_static, reduce_range=True), open_onnxruntime
    ),
    "tuned-dynamic": Peer("Tuned dynamic", _tuned_dynamic, open_onnxruntime),
    "litert": Peer("LiteRT fp32", _litert_fp32, _open_litert),
    "litert-int8": Peer("LiteRT int8", _litert_int8, _open_litert),
    "ncnn": Peer("ncnn", _ncnn, _open_ncnn),
    "openvino": Peer("OpenVINO", _original, _open_openvino),
    "nncf": Peer("OpenVINO, NNCF", _openvino_int8, _open_openvino),
}
