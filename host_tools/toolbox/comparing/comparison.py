"""`compare`: tells whether two models give the same answers, by the build's accuracy check."""

import dataclasses
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from host_tools.base.closed_loop import ClosedLoop
from host_tools.base.memory import collecting_rarely
from host_tools.base.worker import BuildWorker, Runnable
from host_tools.builder.layout import check_layout
from host_tools.builder.variant_builder import NOISE_PROVES_NOTHING
from host_tools.converters.tflite.layouts import layouts
from host_tools.evaluation.evaluator import Evaluator
from host_tools.evaluation.options import AccuracyOptions, EvaluationOptions
from host_tools.evaluation.sequences import SequenceEvaluator
from host_tools.graph.shapes import Shapes, fix_input_shapes, to_shape
from host_tools.graph.specs import dimensions
from host_tools.models.identify import Model
from host_tools.models.opening import OpenedModel, identify_with_variant, open_model
from host_tools.models.original import Structure
from host_tools.models.state import find_state, state_of
from host_tools.samples.class_names import ClassNames, find_class_names
from host_tools.samples.images.sizes import Trial
from host_tools.samples.loading import Samples, load_samples
from host_tools.samples.options import SampleOptions
from host_tools.toolbox.comparing.alignment import AlignedRunner, Alignment, align
from host_tools.toolbox.comparing.deployed import as_files
from host_tools.toolbox.comparing.layers import LayerReport, compare_layers
from host_tools.toolbox.comparing.pinning import with_same_inputs
from host_tools.toolbox.comparing.taps import require_inner_tensors
from host_tools.toolbox.options import check_tool_options
from host_tools.toolbox.sources import export_keywords, refuse_pytorch_options
from sdk.accuracy.check import ROUNDING_SNR, judge
from sdk.base.progress import Progress, ignore_progress
from sdk.bundle.manifest import Accuracy, Binding, Verdict
from sdk.hardware.targets import find_target
from sdk.interface import Dimension, Interface, TensorSpec
from sdk.runtimes.model_formats import BUNDLE, PYTORCH

_OUT_OF_RANGE_NOTE = (
    "synthetic inputs may lie outside the ranges that int8 was calibrated on; add --samples"
)


@dataclass(frozen=True)
class Comparison:
    # The paths of both models are as they were given, or None for a model in memory.
    reference: str | None
    candidate: str | None
    accuracy: Accuracy
    # Where each of the reference's inputs was found in the candidate. `outputs` is alike.
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    layers: LayerReport | None
    notes: tuple[str, ...]

    @property
    def differs(self) -> bool:
        """Whether the two models differ by more than the limit."""
        return self.accuracy.verdict == Verdict.INACCURATE


@collecting_rarely()
def compare(
    reference: Model,
    candidate: Model,
    *,
    layers: bool = False,
    target: str = "local",
    progress: Progress = ignore_progress,
    **options: Unpack[EvaluationOptions],
) -> Comparison:
    """Check whether `candidate` gives the same answers as `reference`.

    Each model is ONNX, TFLite, ncnn, a TensorRT engine, PyTorch, or a bundle's variant as
    "FILE.edge:VARIANT". It may also be a deployed model, as "NAME", "NAME@VERSION" or
    "NAME@VERSION:VARIANT". The samples must have the input names and layout of `reference`. A
    difference raises no error, so check the result's `differs`. With `layers`, the inner tensors of
    ONNX and TFLite models are compared too.
    """
    check_tool_options(options, target)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="edgeship-")))
        models, named = as_files((reference, candidate), stack, progress)
        worker = stack.enter_context(BuildWorker(progress))
        progress("Reading the models")
        first, second = _open_both(models, layers, options, target, folder, worker)
        interface, found = _shared_interface(first, second, options, worker)
        metadata = first.original.metadata if first.original else None
        trial = Trial(worker, first.runner_config)
        samples = load_samples(options, interface, folder, metadata=metadata, trial=trial)
        evaluator, alignment, accuracy, notes = _evaluate(
            first, second, interface, samples, options, folder, worker
        )
        report = None
        if layers:
            progress("Comparing the layers")
            report = worker.call(
                compare_layers,
                first,
                second,
                alignment,
                evaluator.samples.feeds,
                options.get("min_snr"),
                folder,
            )
    if samples.synthetic and second.precision == "int8":
        if accuracy.verdict == Verdict.INACCURATE:
            notes.append(_OUT_OF_RANGE_NOTE)
        elif accuracy.snr_db < ROUNDING_SNR:
            accuracy = replace(
                accuracy, verdict=Verdict.UNPROVEN, samples_needed=None, reason=NOISE_PROVES_NOTHING
            )
    paired = {binding.tensor for binding in alignment.outputs}
    if extra := [spec.name for spec in second.runner_config.outputs if spec.name not in paired]:
        notes.append(f"only the second model has the outputs {', '.join(extra)}")
    own = {spec.name for spec in first.runner_config.outputs}
    return Comparison(
        _label(reference),
        _label(candidate),
        accuracy,
        alignment.inputs,
        tuple(binding for binding in alignment.outputs if binding.name in own),
        report,
        (*named, *first.notes, *second.notes, *found, *samples.notes, *evaluator.notes, *notes),
    )


def _open_both(
    models: Sequence[Model],
    layers: bool,
    options: EvaluationOptions,
    target: str,
    folder: Path,
    worker: BuildWorker,
) -> tuple[OpenedModel, OpenedModel]:
    folders = (folder / "reference", folder / "candidate")
    first, second = map(identify_with_variant, models, folders)
    formats = (first[0].format, second[0].format)
    for each in formats:
        if layers and each != BUNDLE:
            require_inner_tensors(each)
    if PYTORCH not in formats:
        refuse_pytorch_options(options)
    device, export = find_target(target), export_keywords(options)
    opened = (
        open_model(*first, device, export, folders[0], worker),
        # --shape names the reference's inputs.
        open_model(*second, device, export | {"shapes": {}}, folders[1], worker),
    )
    ours, theirs = with_same_inputs(opened, options.get("set", {}), device, folder, worker)
    return _with_class_names(ours), _with_class_names(theirs)


def _with_class_names(opened: OpenedModel) -> OpenedModel:
    if opened.original is None:
        return opened
    return dataclasses.replace(opened, class_names=find_class_names(None, opened.original).names)


def _shared_interface(
    first: OpenedModel, second: OpenedModel, options: SampleOptions, worker: BuildWorker
) -> tuple[Interface, tuple[str, ...]]:
    """Return what the samples must fill for both models, and any note on the state."""
    sized = _with_shapes(first.runner_config.inputs, options.get("shapes", {}))
    inputs = tuple(_narrowed(spec, first, second) for spec in sized)
    shared = (
        second.preparation if first.runner_config.inputs == second.runner_config.inputs else None
    )
    pinned = tuple({each.name: each for each in (*second.pinned, *first.pinned)}.values())
    interface = Interface(
        inputs,
        first.runner_config.outputs,
        first.preparation or shared,
        first.class_names,
        pinned=pinned,
    )
    if first.state is not None and not options.get("state"):
        return replace(interface, state=first.state), ()
    if first.original:
        sized_original = dataclasses.replace(first.original, inputs=inputs)
        state, notes = state_of(sized_original, options.get("state"), worker)
    else:
        state, notes = find_state(interface, options.get("state"))
    return replace(interface, state=state), notes


def _with_shapes(specs: Sequence[TensorSpec], shapes: Shapes) -> list[TensorSpec]:
    values = [
        ir.val(spec.name, shape=None if spec.shape is None else to_shape(spec.shape))
        for spec in specs
    ]
    fix_input_shapes(ir.Model(ir.Graph(values, [], nodes=[]), ir_version=8), shapes)
    return [replace(s, shape=dimensions(v.shape)) for s, v in zip(specs, values, strict=True)]


def _narrowed(spec: TensorSpec, first: OpenedModel, second: OpenedModel) -> TensorSpec:
    """Fill the sizes that the reference leaves open from the candidate, or else from a trace."""
    others = [other for other in second.runner_config.inputs if other.name == spec.name]
    if not others and len(second.runner_config.inputs) == 1:
        others = list(second.runner_config.inputs)
    shape = spec.shape
    for theirs in (other.shape for other in others if other.shape is not None):
        orders = (np.argsort(axes or range(len(theirs))) for axes in layouts(len(theirs)))
        merged = (_merged(spec.shape, tuple(theirs[i] for i in order)) for order in orders)
        shape = next((each for each in merged if each is not None), shape)
    for traced in first.runner_config.example_shapes.get(spec.name, ()):
        sizes = zip(shape or (), traced, strict=False)
        shape = tuple(old if size == "?" else size for size, old in sizes)
    return replace(spec, shape=shape)


def _merged(
    ours: tuple[Dimension, ...] | None, theirs: tuple[Dimension, ...]
) -> tuple[Dimension, ...] | None:
    if ours is None:
        return theirs
    if len(ours) != len(theirs):
        return None
    pairs = list(zip(ours, theirs, strict=True))
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        return None
    return tuple(b if isinstance(b, int) else a for a, b in pairs)


def _evaluate(
    first: OpenedModel,
    second: OpenedModel,
    interface: Interface,
    samples: Samples,
    options: AccuracyOptions,
    folder: Path,
    worker: BuildWorker,
) -> tuple[Evaluator, Alignment, Accuracy, list[str]]:
    # The inputs of a final selection are checked in its place, if the candidate has them too.
    selects = first.judged != first.runner_config.outputs
    shows_more = len(second.tensors) >= len(first.tensors)
    judged, tensors = (
        (first.judged, first.tensors) if shows_more else (first.runner_config.outputs,) * 2
    )
    reference = replace(first.runner_config, outputs=tensors)
    candidate = (
        replace(second.runner_config, outputs=second.tensors) if selects else second.runner_config
    )

    names = first.class_names or second.class_names
    judged_config = replace(reference, outputs=judged)
    evaluator = (partial(SequenceEvaluator, interface) if interface.state else Evaluator)(
        judged_config,
        samples,
        options,
        worker,
        folder,
        structure=first.structure if shows_more else Structure(lookups=first.structure.lookups),
        class_names=ClassNames(names),
    )
    check_layout(evaluator, first.runner_config.outputs, options)
    calls = evaluator.samples.feeds
    (like,) = evaluator.answers(reference, calls[:1])
    worker.progress("Running the second model")
    alignment: Alignment = worker.call(align, reference, candidate, calls)
    aligned: Runnable = partial(AlignedRunner, reference, candidate, alignment, like)
    paired = {binding.name for binding in alignment.outputs}
    if lacking := {x.output: like[x.output] for x in interface.state if x.output not in paired}:
        return evaluator, alignment, judge([lacking], [{}], evaluator.criteria), []
    aligned = ClosedLoop(aligned, interface) if interface.state else aligned
    accuracy = evaluator.verdict(worker.run(aligned, evaluator.steps, folder / "aligned"), aligned)
    if accuracy.verdict != Verdict.INACCURATE:
        accuracy = evaluator.batches(aligned, accuracy).failure or accuracy
    if not selects:
        return evaluator, alignment, accuracy, []
    if not shows_more:
        note = (
            "the first model ends in ArgMax, TopK or NMS, and the second does not show what feeds "
            "that step, so a mere near tie counts as an error"
        )
        return evaluator, alignment, accuracy, [note]
    results = ", ".join(spec.name for spec in first.runner_config.outputs if spec not in judged)
    note = f"judged on {', '.join(spec.name for spec in judged)}, before the final selection"
    note += f", and on its result ({results})" if first.structure.tail else ""
    return evaluator, alignment, accuracy, [note]


def _label(model: object) -> str | None:
    return str(model) if isinstance(model, str | os.PathLike) else None
