"""Makes a model file or a bundle ready to be timed on this computer, with no agent."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from host_tools.benchmark.runs import label_of
from host_tools.graph.checking.synthetic import synthetic_inputs
from host_tools.graph.checking.synthetic_shapes import example_shapes
from host_tools.models.state import Recurrence, find_state
from host_tools.samples.loading import load_samples
from host_tools.samples.options import SampleOptions, has_samples
from host_tools.samples.sequences import with_any_state
from sdk.accuracy.replay.golden import write_tensors
from sdk.app.model_files import config_for_file, load_file, version_of_file
from sdk.base.input_shapes import shapes_by_input
from sdk.base.process import call_in_child
from sdk.base.progress import Progress
from sdk.bench import feeds
from sdk.bench.probing import probe_backends
from sdk.bench.results import BenchSweep, Timing
from sdk.bench.series import BenchCandidate, candidates_of, check_shapes, split_backends
from sdk.bundle.archive import is_bundle_path, open_bundle
from sdk.bundle.release import ONLY
from sdk.errors import ChildError, InputError
from sdk.hardware.capability import Capability
from sdk.interface import Interface, Tensors, TensorSpec
from sdk.runtimes.backends import Backend, backends_for, find_backend
from sdk.runtimes.model_formats import ONNX
from sdk.store.reader import Store


@dataclass(frozen=True)
class Prepared:
    version: str
    specs: tuple[TensorSpec, ...]
    # A tensor file, and where its inputs come from.
    inputs: Path
    origin: str
    subjects: Sequence[BenchCandidate]
    absent: Sequence[Timing]


def members_in(path: Path) -> Mapping[str, object]:
    if not is_bundle_path(path):
        return {ONLY: path}
    with open_bundle(path) as bundle:
        return bundle.release.members


def prepare_bundle(
    path: Path,
    member: str,
    sweep: BenchSweep,
    options: SampleOptions,
    folder: Path,
    progress: Progress,
) -> Prepared:
    store = Store(folder)
    store.blobs.folder.mkdir()
    with open_bundle(path) as bundle:
        manifest = bundle.release.member(member).manifest
        check_shapes(manifest.interface.inputs, sweep)
        backends = [each for variant in manifest.variants for each in backends_for(variant.name)]
        subjects, absent = candidates_of(manifest, store, _probe(backends, progress))
        needed = [blob for each in subjects for blob in manifest.variant(each.variant).blobs]
        for blob in {manifest.golden.replayed_inputs, *needed}:
            bundle.extract(blob, store.blobs.folder)
    inputs, origin = store.blobs.path(manifest.golden.replayed_inputs), "golden"
    if has_samples(options):
        inputs, origin = _write_inputs(manifest.interface, manifest.metadata, options, folder)
    return Prepared(bundle.version, manifest.interface.inputs, inputs, origin, subjects, absent)


def prepare_file(
    path: Path, sweep: BenchSweep, options: SampleOptions, folder: Path, progress: Progress
) -> Prepared:
    config = config_for_file(path)
    backends = [find_backend(config.runtime, config.provider)]
    progress(f"reading {label_of(path)}")
    try:
        interface, metadata = call_in_child(_interface_of, path, timeout=backends[0].load_limit)
    except ChildError as cause:
        raise InputError(f"Cannot load {path}: {cause}. Check it with `edge inspect`.") from cause
    check_shapes(interface.inputs, sweep)
    if has_samples(options):
        read = partial(call_in_child, _recurrence_in, path, timeout=backends[0].load_limit)
        is_onnx = config.runtime == ONNX.runtime
        state, _ = find_state(interface, options.get("state"), read if is_onnx else None)
        interface = replace(interface, state=state)
    inputs, origin = _write_inputs(interface, metadata, options, folder)
    working, absent = backends, list[Timing]()
    if config.runtime == ONNX.runtime:
        backends = backends_for("onnx-fp32")
        wide = call_in_child(_wide_integers_in, path, timeout=backends[0].load_limit)
        found = _probe(backends, progress)
        working, absent = split_backends(label_of(path), backends, found, wide_integers=wide)
    config = replace(config, inputs=interface.inputs, cache=str(folder / "cache"))
    subjects = [
        BenchCandidate(
            label_of(path), replace(config, runtime=each.runtime, provider=each.provider)
        )
        for each in working
    ]
    return Prepared(version_of_file(path), interface.inputs, inputs, origin, subjects, absent)


def _interface_of(path: Path) -> tuple[Interface, dict[str, str]]:
    loaded = load_file(path)
    return loaded.interface, dict(loaded.metadata)


def _wide_integers_in(path: Path) -> str | None:
    # Imported in the child alone, as onnx is slow to load.
    from host_tools.graph.analysis.integers import wide_integers
    from host_tools.graph.files.loading import load_model

    try:
        return wide_integers(load_model(path))
    except InputError:  # ONNX Runtime takes some files that ONNX's own tools refuse.
        return None


def _recurrence_in(path: Path) -> Recurrence:
    from host_tools.graph.analysis.recurrent import read_recurrence

    try:
        return read_recurrence(path)
    except InputError:  # As above. The names may still show a state.
        return [], {}


def _probe(backends: Sequence[Backend], progress: Progress) -> tuple[Capability, ...]:
    progress("trying the runtimes")
    return probe_backends(backends)


def _write_inputs(
    interface: Interface, metadata: Mapping[str, str], options: SampleOptions, folder: Path
) -> tuple[Path, str]:
    shapes = shapes_by_input(options.get("shapes", {}), [spec.name for spec in interface.inputs])
    specs = tuple(
        replace(spec, shape=shapes.get(spec.name, spec.shape)) for spec in interface.inputs
    )
    path = folder / "inputs"
    if not (has_samples(options) or options.get("set")):
        write_tensors(path, _synthetic_inputs(specs, metadata))
        return path, "synthetic"
    interface = replace(interface, inputs=specs)
    given = load_samples(options, interface, folder).feeds
    chosen = given[:: max(1, len(given) // feeds.MOST_FEEDS)][: feeds.MOST_FEEDS]
    write_tensors(path, with_any_state(chosen, interface))
    return path, "samples" if has_samples(options) else "synthetic"


def _synthetic_inputs(specs: Sequence[TensorSpec], metadata: Mapping[str, str]) -> list[Tensors]:
    shapes = example_shapes(specs, metadata)
    size = sum(math.prod(shapes[spec.name]) * np.dtype(spec.dtype).itemsize for spec in specs)
    try:
        count = feeds.count_for(size)
    except InputError as cause:
        raise InputError(f"Nothing can be timed: {cause}. Give a smaller --shape.") from cause
    return synthetic_inputs(specs, count, shapes=shapes)
