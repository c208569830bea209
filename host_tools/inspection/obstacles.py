"""Finds what would keep a model from running on a target."""

from pathlib import Path

import onnx_ir as ir

from host_tools.builder.variants import RECIPES
from host_tools.converters.base import NotApplicableError
from host_tools.converters.edgetpu.check import unmapped_operators
from host_tools.converters.opsets import lower_ir_version, lower_opset
from host_tools.converters.tensorrt.check import unsupported
from host_tools.converters.tflite.graph import Graph
from host_tools.graph.checking.running import load_without_weights
from host_tools.graph.defaults import frozen_notes
from host_tools.graph.files.loading import load_model
from host_tools.graph.specs import input_specs, output_specs
from host_tools.inspection.report import Obstacle, TargetCheck
from host_tools.inspection.tflite_attempt import try_tflite
from host_tools.inspection.tflite_models import subgraphs
from sdk.base.progress import Progress
from sdk.bundle.manifest import Manifest
from sdk.errors import InferenceError, InputError
from sdk.hardware.targets import Target
from sdk.runtimes.litert.edgetpu import CUSTOM_OPERATOR
from sdk.runtimes.model_formats import TFLITE


def check_onnx(model: ir.Model, target: Target, progress: Progress) -> TargetCheck:
    obstacles = [Obstacle("onnxruntime", reason) for reason in _runtime_problems(model)]
    notes = [_sentence(note) for note in frozen_notes(model)]
    if newer := _too_new(model.opset_imports.get(""), model.ir_version, target):
        problems = _lowering_problems(model, target)
        obstacles += (Obstacle("onnxruntime", reason) for reason in problems or newer)
        if not problems:
            notes.append("The model needs nothing of those newer versions, only their numbers.")
    try:
        input_specs(model), output_specs(model)
    except InputError as error:
        return TargetCheck(target.name, (*obstacles, Obstacle("onnxruntime", str(error))))
    if "tensorrt" in target.accelerators:
        obstacles += (Obstacle("tensorrt", reason) for reason in unsupported(model))
    if _runs_tflite(target):
        problems, untried = try_tflite(model, progress)
        obstacles += (Obstacle("tflite", reason) for reason in problems)
        notes += untried
    if "edgetpu" in target.accelerators:
        notes.append(
            "What the Edge TPU maps shows only in the int8 TFLite model. Make that with "
            "`edge convert --to tflite --samples`, and inspect it."
        )
    return TargetCheck(target.name, tuple(obstacles), tuple(notes))


def check_tflite(path: Path, target: Target) -> TargetCheck:
    custom = {
        graph.kind(operator): None
        for graph in subgraphs(Graph(path))
        for operator in graph.operators
        if graph.code(operator).customCode
    }
    has_tpu = "edgetpu" in target.accelerators
    obstacles = [
        Obstacle("tflite", f"{kind} is a custom operator, which LiteRT does not have.")
        for kind in custom
        if kind not in (CUSTOM_OPERATOR, "TFLite_Detection_PostProcess")
    ]
    if CUSTOM_OPERATOR in custom and not has_tpu:
        obstacles.append(Obstacle("tflite", "It is compiled for an Edge TPU. Use the plain file."))
    if "tensorrt" in target.accelerators:
        obstacles.append(Obstacle("tensorrt", "TFLite runs only on the CPU. Use the ONNX model."))
    if has_tpu:
        obstacles += (
            Obstacle(
                "edgetpu", f"{found.count} {found.operator} would run on the CPU: {found.reason}"
            )
            for found in unmapped_operators(path)
        )
    return TargetCheck(target.name, tuple(obstacles))


def check_bundle(manifest: Manifest, target: Target) -> TargetCheck:
    obstacles = []
    for variant in manifest.variants:
        for reason in _too_new(variant.opset, variant.ir_version, target):
            obstacles.append(Obstacle("onnxruntime", f"{variant.name}: {reason}"))
        if variant.name.startswith("edgetpu") and "edgetpu" not in target.accelerators:
            obstacles.append(Obstacle("edgetpu", f"{variant.name}: the target has no Edge TPU."))
    held = {variant.name.partition("-")[0] for variant in manifest.variants}
    for runtime, kind in (("edgetpu", "edgetpu"), ("tensorrt", "onnx")):
        if runtime in target.accelerators and kind not in held:
            obstacles.append(Obstacle(runtime, "No variant in the bundle can use it."))
    notes = []
    if manifest.target != target.name:
        notes.append(f"It was built for {manifest.target}; build it with --target {target.name}.")
    return TargetCheck(target.name, tuple(obstacles), tuple(notes))


def _runs_tflite(target: Target) -> bool:
    return any(RECIPES[name].format == TFLITE for name in target.variants)


def _runtime_problems(model: ir.Model) -> list[str]:
    try:
        load_without_weights(load_model(model))
    except InferenceError as cause:
        return [f"It does not load, even on this computer: {cause}"]
    return []


def _too_new(opset: int | None, ir_version: int | None, target: Target) -> list[str]:
    limits = (("opset", opset, target.max_opset), ("IR version", ir_version, target.max_ir_version))
    return [
        f"It has {what} {found}, and the oldest runtime of {target.name} reads up to {limit}."
        for what, found, limit in limits
        if found and limit and found > limit
    ]


def _lowering_problems(model: ir.Model, target: Target) -> list[str]:
    lowered = load_model(model)
    try:
        lower_opset(lowered, target.max_opset)
        lower_ir_version(lowered, target.max_ir_version)
    except NotApplicableError as error:
        return [f"{_sentence(str(error))}."]
    return []


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
