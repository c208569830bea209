"""Runs a built version on the samples, in a child process."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from host_tools.base.worker import BuildWorker
from host_tools.builder.options import BuildOptions
from host_tools.builder.variants import RECIPES
from host_tools.cache.steps import Cache
from host_tools.evaluation.evaluator import cached_answers
from host_tools.models.original import host_settings, host_threads
from host_tools.samples.arrays import LABELS, open_arrays
from host_tools.samples.loading import Samples, load_samples
from host_tools.samples.options import READING_OPTIONS, SampleOptions
from host_tools.samples.sources import find_rows
from sdk.base.progress import ignore_progress
from sdk.base.text import one_line
from sdk.bundle.manifest import Manifest, Variant
from sdk.bundle.tensor_file import TensorFile
from sdk.errors import EdgeError, InputError
from sdk.hardware.targets import find_target
from sdk.interface import Interface, Tensors, shape_fits
from sdk.runtimes.backends import backends_for
from sdk.runtimes.runner import RunnerConfig
from sdk.runtimes.state import first_state


class Answered(NamedTuple):
    manifest: Manifest
    samples: Samples
    answers: TensorFile


class SampleRunner:
    """Gives each version of one model the same samples, as that version would prepare them."""

    def __init__(self, options: BuildOptions, worker: BuildWorker, scratch: Path) -> None:
        reading = {name: value for name, value in options.items() if name in READING_OPTIONS}
        self._options = cast(SampleOptions, reading)
        self._worker, self._scratch = worker, scratch
        self._cache = Cache.of_user(ignore_progress) if options.get("cache", True) else Cache()

    def read(self, manifest: Manifest) -> Samples:
        """Raises `InputError` if the samples do not suit the version."""
        options = self._without_fixed_numbers(manifest.interface)
        given = (options, manifest.interface, self._folder(), self._cache)
        return load_samples(*given, metadata=manifest.metadata)

    def read_like(self, old: Manifest, new: Answered) -> Samples:
        """Return the new version's samples in the form that the `old` version takes."""
        ours, theirs = old.interface, new.manifest.interface
        if ours.preparation and theirs.preparation and ours.preparation != theirs.preparation:
            return self._prepared_anew(old, new)
        if ours.inputs == theirs.inputs:
            return new.samples
        feeds = (_for_inputs(ours, theirs, each) for each in new.samples.feeds)
        return replace(new.samples, feeds=self._write(feeds))

    def answer(
        self, manifest: Manifest, file: Callable[[str], Path], samples: Samples, called: str
    ) -> Answered:
        """Run the variant that is nearest to the original, of those that this computer can run."""
        interface, feeds, failures = manifest.interface, samples.feeds, []
        loop = interface if interface.state else None
        if loop:
            feeds = self._write(_as_steps(interface, samples))
        for variant, runtime in _runnable_variants(manifest):
            path, *_ = (file(blob.sha256) for blob in variant.blobs)
            config = _runner_config(manifest, variant, runtime, path)
            try:
                given = (self._cache, self._worker, self._scratch, config, feeds)
                return Answered(manifest, samples, cached_answers(*given, loop=loop))
            except EdgeError as error:
                message = one_line(str(error).replace(config.path, "the file")).rstrip(".")
                failures.append(f"{variant.name}: {message}")
        held = ", ".join(variant.name for variant in manifest.variants)
        why = failures[0] if failures else f"it has only {held}"
        raise EdgeError(f"this computer cannot run {called} on the samples ({why}).")

    def _without_fixed_numbers(self, interface: Interface) -> SampleOptions:
        """An export from PyTorch may have made a constant of a number that the samples hold."""
        arrays = self._options.get("samples")
        if isinstance(arrays, str | os.PathLike) and Path(arrays).suffix.lower() == ".npz":
            arrays = open_arrays(Path(arrays), None, self._folder())
        if not isinstance(arrays, Mapping):
            return self._options
        known = {LABELS, *(x.name for x in interface.inputs), *(x.name for x in interface.pinned)}
        rest = {name: it for name, it in arrays.items() if name in known or not _is_one_number(it)}
        return {**self._options, "samples": rest} if 0 < len(rest) < len(arrays) else self._options

    def _prepared_anew(self, old: Manifest, new: Answered) -> Samples:
        interface = new.manifest.interface
        assert interface.preparation is not None
        rows = find_rows(self._options, interface, new.manifest.metadata, self._folder())
        if rows.read(0).arrays[interface.preparation.input].dtype != np.uint8:
            raise EdgeError(
                "that version prepares images differently, and the samples are prepared already. "
                "Give them as pictures."
            )
        try:
            samples = self.read(old)
        except InputError as cause:
            raise EdgeError(f"that version does not take the samples. {cause}") from cause
        if len(samples.feeds) != len(new.samples.feeds):
            raise EdgeError("that version takes batches of another size.")
        return samples

    def _write(self, feeds: Iterator[Tensors]) -> TensorFile:
        return TensorFile.write(self._folder() / "feeds", feeds)

    def _folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))


def _is_one_number(column: Any) -> bool:
    """Whether it is a scalar, or the same scalar in every row."""
    rows = column if isinstance(column, list | tuple) else np.atleast_1d(column)
    return all(np.ndim(row) == 0 and row == rows[0] for row in rows)


def _for_inputs(ours: Interface, theirs: Interface, feeds: Tensors) -> Tensors:
    """Return a call to another version as a call to this one. Each starts its own state."""
    wanted, given = ours.plain_inputs, theirs.plain_inputs
    if len(wanted) == len(given) == 1:  # An app gives a lone input without its name.
        feeds = {wanted[0].name: feeds[given[0].name]}
    for spec in wanted:
        values = feeds.get(spec.name)
        fits = values is not None and shape_fits(values.shape, spec.shape)
        if values is None or not fits or spec.dtype not in (values.dtype.name, "str"):
            raise EdgeError(f"the samples do not fit that version's input {spec}.")
    return {spec.name: feeds[spec.name] for spec in wanted}


def _as_steps(interface: Interface, samples: Samples) -> Iterator[Tensors]:
    """Give state only to the first step of each sequence, so that the rest run in closed loop."""
    starts = {each.start for each in samples.sequences} or range(len(samples.feeds))
    for index, feeds in enumerate(samples.feeds):
        plain = {spec.name: feeds[spec.name] for spec in interface.plain_inputs}
        yield first_state(interface, plain) | feeds if index in starts else plain


def _runnable_variants(manifest: Manifest) -> list[tuple[Variant, str]]:
    """Return each variant that runs on a processor, with its runtime, the most exact first."""
    guards = (variant.guard for variant in manifest.variants if variant.guard)
    runtimes = {each.variant: each.runtime for guard in guards for each in guard.fallbacks}
    for variant in manifest.variants:
        if on_cpu := [each for each in backends_for(variant.name) if each.provider == "cpu"]:
            runtimes[variant.name] = on_cpu[0].runtime
    order = {name: place for place, name in enumerate(RECIPES)}

    def rank(variant: Variant) -> tuple[bool, int]:
        # A fallback that has no recipe computes in fp32, but with a lossy variant's weights.
        return variant.precision != "fp32", order.get(variant.name, len(order))

    variants = sorted(map(manifest.variant, runtimes), key=rank)
    return [(variant, runtimes[variant.name]) for variant in variants]


def _runner_config(manifest: Manifest, variant: Variant, runtime: str, path: Path) -> RunnerConfig:
    """It equals the build's own where it can, so that the build's cached answers are reused."""
    outputs = {spec.name: spec for spec in (*manifest.interface.outputs, *manifest.golden.judged)}
    return RunnerConfig(
        path=str(path),
        runtime=runtime,
        provider="cpu",
        threads=host_threads(variant.size),
        inputs=manifest.interface.inputs,
        outputs=tuple(outputs.values()),
        input_bindings=variant.input_bindings,
        output_bindings=variant.output_bindings,
        settings=host_settings(find_target(manifest.target)),
        holds_noise=manifest.draws_noise,
    )
