"""Runs pnnx. Its wheel requires PyTorch, which the program inside it does not need."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from host_tools.converters.base import Converted, ConverterInput
from host_tools.converters.tools import Tool, run_program
from sdk.bundle.manifest import Binding
from sdk.errors import ConversionError
from sdk.interface import Tensors, TensorSpec

# A newer one may write what the oldest ncnn on a device cannot read.
_PIN = "pnnx==20260526"
_SECONDS = 600
# Only the script that pnnx writes says which axis of each input and output is its batch.
_BATCH_AXIS = re.compile(r"\b((?:in|out)\d+)\)*\.(?:un)?squeeze\((\d+)\)")


def _steps(folder: Path) -> dict[str, list[str]]:
    install = ["pip", "install", "--python", sys.executable, "--target", str(folder)]
    return {"installing pnnx, 90 MB": [*install, "--only-binary", ":all:", "--no-deps", _PIN]}


PNNX = Tool("ncnn", _PIN, "pnnx/pnnx.exe" if os.name == "nt" else "pnnx/pnnx", _steps)


def run_pnnx(source: ConverterInput, model: Path, examples: Sequence[Tensors]) -> Converted:
    """Convert `model` where it lies. From a second example, pnnx learns which sizes vary."""
    program = PNNX.find_program(source.progress)
    source.progress("Converting to ncnn")
    shapes = [
        f"{option}={','.join(_spelled(feeds[spec.name].shape) for spec in source.inputs)}"
        for option, feeds in zip(("inputshape", "inputshape2"), examples, strict=False)
    ]
    # Without fp16=0 it rounds the weights. It garbles a path that has a hyphen, so it gets none.
    command = [str(program.absolute()), model.name, *shapes, "fp16=0"]
    problem = run_program(command, folder=model.parent, last_lines=1, seconds=_SECONDS)
    param, weights = model.with_suffix(".ncnn.param"), model.with_suffix(".ncnn.bin")
    script = model.with_name(f"{model.stem}_ncnn.py")
    if problem or not all(path.exists() for path in (param, weights, script)):
        raise ConversionError(f"pnnx could not convert the model: {problem or 'it wrote no file'}")
    found = _BATCH_AXIS.findall(script.read_text(errors="replace"))
    axes = {blob: int(axis) for blob, axis in found}
    inputs, outputs = _bindings("in", source.inputs, axes), _bindings("out", source.outputs, axes)
    return Converted(param, weights, inputs, outputs)


def _spelled(shape: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, shape))}]f32"


def _bindings(
    prefix: str, specs: Sequence[TensorSpec], batch_axes: Mapping[str, int]
) -> tuple[Binding, ...]:
    """pnnx numbers the tensors in the order of the ONNX graph."""
    blobs = {spec.name: f"{prefix}{place}" for place, spec in enumerate(specs)}
    return tuple(
        Binding(name, blob, batch_axis=batch_axes.get(blob)) for name, blob in blobs.items()
    )
