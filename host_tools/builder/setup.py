"""Starts a build: loads the samples, and runs the original model on them."""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from host_tools.base.worker import BuildWorker
from host_tools.builder.options import BuildOptions
from host_tools.builder.variant_builder import VariantBuilder
from host_tools.cache.steps import Cache
from host_tools.converters.base import Converted
from host_tools.evaluation.evaluator import Evaluator
from host_tools.evaluation.sequences import SequenceEvaluator
from host_tools.models.original import Original, host_runner_config
from host_tools.samples.class_names import find_class_names
from host_tools.samples.images.sizes import Trial
from host_tools.samples.loading import load_samples
from sdk.hardware.targets import Target
from sdk.interface import Interface, StateTensor
from sdk.processing.layouts.metadata import own_preparation


def set_up_builder(
    original: Original,
    options: BuildOptions,
    target: Target,
    worker: BuildWorker,
    folder: Path,
    *,
    calibrate: bool,
    hold_noise: bool = False,
    state: tuple[StateTensor, ...] = (),
    cache: Cache | None = None,
) -> VariantBuilder:
    """Return a builder whose evaluator has the samples, and the original's answers to them.

    `calibrate` sets some samples aside, if the model can be converted at all. A model that draws
    random numbers is refused, unless `hold_noise` lets it be checked with fixed ones. One with a
    `state` is judged in closed loop.
    """
    class_names = find_class_names(options.get("class_names"), original)
    interface = Interface(
        original.inputs,
        original.outputs,
        None,
        class_names.names,
        state=state,
        pinned=original.pinned,
    )
    metadata = metadata_of(original, options)
    interface = replace(interface, preparation=own_preparation(interface, metadata))
    path = original.steady if hold_noise and original.steady else original.path
    reference = host_runner_config(original, Converted(path), original.runtime, target)
    trial = Trial(worker, reference)
    samples = load_samples(
        options, interface, folder, cache, metadata=metadata, trial=trial, progress=worker.progress
    )
    evaluator = (partial(SequenceEvaluator, interface) if state else Evaluator)(
        reference,
        samples,
        options,
        worker,
        folder,
        structure=original.structure,
        preparation=samples.preparation,
        class_names=class_names,
        calibrate=calibrate and not original.is_ready_made,
        cache=cache,
    )
    return VariantBuilder(original, options, target, evaluator, worker, folder, cache)


def metadata_of(original: Original, options: BuildOptions) -> dict[str, str]:
    return {**original.metadata, **options.get("meta", {})}
