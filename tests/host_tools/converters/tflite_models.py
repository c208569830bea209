"""Small models for the TFLite tests: ONNX sources, and TFLite files written by hand."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from host_tools.converters.base import ConverterInput
from host_tools.converters.tflite.variants import to_tflite_fp32, to_tflite_int8
from host_tools.graph.checking.synthetic_shapes import example_shapes
from host_tools.graph.files.loading import load_model
from host_tools.graph.specs import input_specs, output_specs
from sdk.hardware.targets import TARGETS
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import RunnerConfig


def source_of(folder, text, samples=16, opset=17, **weights):
    """A converter's source. Weights are given as arrays, or as shapes to fill at random."""
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    for name, given in weights.items():
        if isinstance(given, tuple):
            given = random.normal(0, 1.5 / np.sqrt(np.prod(given[1:])), given).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(given, name))
    path = Path(tempfile.mkdtemp(dir=folder)) / "source.onnx"
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    inputs, outputs = input_specs(load_model(path)), output_specs(load_model(path))
    shapes = example_shapes(inputs)
    feeds = [
        {s.name: np.asarray(random.uniform(-3, 3, shapes[s.name]), s.dtype) for s in inputs}
        for _ in range(samples)
    ]
    return ConverterInput(path, inputs, outputs, feeds, feeds[:3], TARGETS["coral"], path.parent)


def following(source, **built):
    """The source of the next converter: an empty folder, and what was built so far."""
    built = {name.replace("_", "-"): converted for name, converted in built.items()}
    folder = Path(tempfile.mkdtemp(dir=source.folder))
    return replace(source, folder=folder, built={**source.built, **built})


def both_variants(source):
    fp32 = to_tflite_fp32(following(source))
    return fp32, to_tflite_int8(following(source, tflite_fp32=fp32))


def runner_config_of(source, converted, provider="cpu"):
    return RunnerConfig(
        path=str(converted.path),
        runtime="litert",
        provider=provider,
        threads=1,
        inputs=source.inputs,
        outputs=source.outputs,
        input_bindings=converted.input_bindings,
        output_bindings=converted.output_bindings,
    )


def answers(source, converted, feeds):
    """What the source gives, and what the converted file gives."""
    original = RunnerConfig(path=str(source.path), runtime="onnxruntime", provider="cpu", threads=1)
    return open_runner(original).run(feeds), open_runner(runner_config_of(source, converted)).run(
        feeds
    )


def snr_db(expected, found):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return 10 * np.log10(expected.var() / max(np.mean((expected - found) ** 2), 1e-30))


def tensor(name, shape, dtype="int8", scale=0.1, zero=0, values=None):
    """A tensor for `write_tflite`; a size of -1 may vary."""
    made = schema.TensorT()
    made.name, made.type = name, getattr(schema.TensorType, dtype.upper())
    made.shape, made.shapeSignature = [abs(size) for size in shape], list(shape)
    if dtype in ("int8", "uint8"):
        made.quantization = schema.QuantizationParametersT()
        made.quantization.scale = np.atleast_1d(scale).tolist()
        made.quantization.zeroPoint = [zero] * np.size(scale)
    return made, None if values is None else np.broadcast_to(values, shape).astype(dtype)


def write_tflite(path, kind, inputs, output, version=1, options=None, signature=None, **fields):
    """A file of one operator. `signature` gives other names to its inputs, then its output."""
    model, graph, operator = schema.ModelT(), schema.SubGraphT(), schema.OperatorT()
    code = schema.OperatorCodeT()
    code.builtinCode, code.version = getattr(schema.BuiltinOperator, kind), version
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    model.version, model.operatorCodes, model.subgraphs = 3, [code], [graph]
    model.buffers, graph.tensors, graph.operators = [schema.BufferT()], [], [operator]
    for made, values in [*inputs, output]:
        graph.tensors.append(made)
        if values is not None:
            made.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = np.frombuffer(values.tobytes(), np.uint8)
    operator.inputs = list(range(len(inputs)))
    graph.inputs = [index for index, (_, values) in enumerate(inputs) if values is None]
    graph.outputs = operator.outputs = [len(inputs)]
    if options:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        operator.builtinOptions = getattr(schema, f"{options}T")()
        vars(operator.builtinOptions).update(fields)
    if signature:
        entries = [schema.TensorMapT() for _ in signature]
        for entry, name, index in zip(
            entries, signature, graph.inputs + graph.outputs, strict=True
        ):
            entry.name, entry.tensorIndex = name, index
        model.signatureDefs = [schema.SignatureDefT()]
        model.signatureDefs[0].signatureKey = "serving_default"
        model.signatureDefs[0].inputs, model.signatureDefs[0].outputs = entries[:-1], entries[-1:]
    path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))
    return path
