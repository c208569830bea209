"""`bench`: decides what is timed where, and keeps the results."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Unpack

from msgspec.structs import replace

from host_tools.base.paths import PathLike
from host_tools.benchmark.callables import Callables, time_callables
from host_tools.benchmark.files import members_in, prepare_bundle, prepare_file
from host_tools.benchmark.members import Wanted, kept_version
from host_tools.benchmark.on_devices import run_on_devices
from host_tools.benchmark.results import BenchRun
from host_tools.benchmark.runs import Benchmark, keep_runs, label_of, names_file
from host_tools.builder.options import for_build
from host_tools.builder.release.release_file import is_release_path, read_release_file
from host_tools.builder.release.source import read_source
from host_tools.deployment.bundles import build, store_bundle, store_source
from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet
from host_tools.fleet.selection import Confirm, confirm_many, select_devices
from host_tools.samples.options import (
    SampleOptions,
    check_sample_options,
    has_samples,
    prepares_images,
)
from sdk.app.model_files import config_for_file
from sdk.base.formats import check_name
from sdk.base.paths import LOCAL_DEVICE, local_store
from sdk.base.progress import Progress, ignore_progress, labelled
from sdk.bench.results import BenchSweep
from sdk.bench.series import Series
from sdk.bundle.archive import is_bundle_path
from sdk.bundle.manifest import short
from sdk.bundle.release import ONLY, split_name
from sdk.errors import InputError
from sdk.runtimes.model_formats import ONNX, TFLITE
from sdk.store.reader import Store

_CALL_LIMIT = 120


def bench(
    model: PathLike,
    *,
    member: str | None = None,
    target: str | None = None,
    devices: Sequence[str] = (),
    tags: Mapping[str, str] | None = None,
    batches: Sequence[int] = (),
    threads: Sequence[int] = (),
    seconds: float = 1.0,
    beside: Callables | None = None,
    confirm: Confirm | bool = False,
    progress: Progress = ignore_progress,
    **options: Unpack[SampleOptions],
) -> Benchmark:
    """Time each variant of a model on each backend, on devices or by default on this computer.

    `model` is the name of a deployed model, a kept version as "NAME@VERSION", a model file or a
    bundle. A candidate that cannot be timed raises no error. Look at each timing's `state` and
    `reason`, and at each run's `error`.
    `beside` is a dict of your own functions or PyTorch modules by name, which are timed on the same
    inputs on this computer. Each model of a release gets its own run, unless `member` or a name
    such as "ocr/rec" chooses one.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError("Give a model's name or file. A module or function goes in `beside`.")
    if unknown := sorted(options.keys() - SampleOptions.__annotations__.keys()):
        raise InputError(f"bench has no option {unknown[0]!r}. See docs/how-to/benchmark.md.")
    check_sample_options(options)
    if prepares_images(options) and not has_samples(options):
        raise InputError("There are no images to prepare. Add --samples.")
    sweep = _sweep(batches, threads, options.get("shapes", {}), seconds)
    fleet = Fleet.open()
    with kept_version(model, progress) as (source, shown):
        wanted = _wanted(source, shown, member, options, beside)
        is_here = not (devices or tags) and target in (None, LOCAL_DEVICE)
        chosen = select_devices(fleet, devices, LOCAL_DEVICE if is_here else target, tags or {})
        is_here = all(device.is_local for device in chosen)
        _check_callables(beside, is_here)
        confirm_many("Run the benchmark on", chosen, bool(devices) or confirm)
        if not names_file(source):
            runs = _bench_deployed(fleet, wanted, chosen, sweep, options, beside or {}, progress)
        elif is_here and not devices:
            runs = list(
                _bench_file_here(Path(source), wanted, sweep, options, beside or {}, progress)
            )
        elif beside:
            raise InputError("`beside` is timed next to a file as it is. Leave `devices` out.")
        else:
            runs = _bench_file_on_devices(
                fleet, Path(source), wanted, chosen, sweep, options, target, progress
            )
    keep_runs(fleet, runs)
    return Benchmark(tuple(runs))


def _sweep(
    batches: Sequence[int],
    threads: Sequence[int],
    shapes: Mapping[str, Sequence[int]],
    seconds: float,
) -> BenchSweep:
    try:
        given = BenchSweep(
            batches=tuple(dict.fromkeys(batches)),
            threads=tuple(dict.fromkeys(threads)),
            shapes={name: tuple(shape) for name, shape in shapes.items()},
            seconds=seconds,
        )
    except TypeError as cause:
        raise InputError("Give batches, threads and shapes as lists, such as [1, 4].") from cause
    # Convert NumPy's numbers, which JSON cannot encode.
    return BenchSweep(
        batches=tuple(map(int, given.batches)),
        threads=tuple(map(int, given.threads)),
        shapes={name: tuple(map(int, shape)) for name, shape in given.shapes.items()},
        seconds=float(seconds),
    )


def _check_callables(beside: Callables | None, is_here: bool) -> None:
    if beside is None:
        return
    if not isinstance(beside, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in beside.items()
    ):
        raise InputError("`beside` takes names and callables, such as {'PyTorch': module}.")
    if beside and not is_here:
        raise InputError("A callable runs only on this computer. Leave the devices out.")


def _wanted(
    model: PathLike,
    shown: str | None,
    member: str | None,
    options: SampleOptions,
    beside: Callables | None,
) -> Wanted:
    """`shown` is the deployed name of a version that `model` holds as a bundle."""
    given = {"--samples": has_samples(options), "--shape": options.get("shapes"), "beside": beside}
    is_built = not names_file(model) or is_release_path(model) or is_bundle_path(Path(model))
    for name in ("set", "state") if is_built else ():
        if options.get(name):
            raise InputError(
                f"--{name} is for a model's own file, and '{shown or model}' is not one. "
                "Leave it out."
            )
    single_option = next((name for name, value in given.items() if value), None)
    if shown or not names_file(model):
        label, named = split_name(shown or str(model))
        check_name(label, "model")
    elif is_release_path(model):
        label, named = read_release_file(model).name, ONLY
    else:
        label, named = label_of(Path(model)), ONLY
    chosen = (member or named).rpartition("/")[2]
    if named and chosen != named:
        raise InputError(f"{shown or model} and --member {member} name two models. Give one.")
    return Wanted(label, chosen, single_option)


def _bench_file_here(
    path: Path,
    wanted: Wanted,
    sweep: BenchSweep,
    options: SampleOptions,
    beside: Callables,
    progress: Progress,
) -> Iterator[BenchRun]:
    # Windows cannot delete a file that is still mapped, and that must not cost the timings.
    with tempfile.TemporaryDirectory(prefix="edgeship-", ignore_cleanup_errors=True) as scratch:
        if is_release_path(path):
            wanted.among(read_release_file(path).members)  # Refuse before the slow build.
            path = build(path, Path(scratch, "release.edge"), progress=progress).path
        for number, member in enumerate(wanted.among(members_in(path))):
            folder, say = Path(scratch, str(number)), labelled(progress, member)
            folder.mkdir()
            if is_bundle_path(path):
                ready = prepare_bundle(path, member, sweep, options, folder, say)
            else:
                ready = prepare_file(path, sweep, options, folder, say)
            timings = (
                *Series(sweep, ready.inputs, say, _CALL_LIMIT).run(ready.subjects),
                *time_callables(beside, ready.specs, ready.inputs, sweep, say),
                *ready.absent,
            )
            yield BenchRun(
                model=wanted.name_of(member),
                version=short(ready.version),
                device=LOCAL_DEVICE,
                inputs=ready.origin,
                shapes=sweep.shapes,
                timings=timings,
            )


def _bench_deployed(
    fleet: Fleet,
    wanted: Wanted,
    devices: Sequence[Device],
    sweep: BenchSweep,
    options: SampleOptions,
    beside: Callables,
    progress: Progress,
) -> list[BenchRun]:
    if has_samples(options):
        raise InputError(
            "A deployed model is timed on its golden inputs, so --samples would be ignored. "
            "Give the model's file in place of its name."
        )
    runs = run_on_devices(fleet, wanted, devices, sweep, {}, progress)
    store = Store(local_store())
    if beside and (pointer := store.pointer(wanted.label)):
        manifest = store.release(pointer.active.version).member(wanted.member).manifest
        specs = manifest.interface.inputs
        golden = store.blobs.path(manifest.golden.as_held(store.blobs.holds).replayed_inputs)
        more = time_callables(beside, specs, golden, sweep, progress)
        runs = [replace(runs[0], timings=(*runs[0].timings, *more))]
    return runs


def _bench_file_on_devices(
    fleet: Fleet,
    path: Path,
    wanted: Wanted,
    devices: Sequence[Device],
    sweep: BenchSweep,
    options: SampleOptions,
    target: str | None,
    progress: Progress,
) -> list[BenchRun]:
    """Devices take only signed bundles, so a model is built first, as for a deployment."""
    if is_bundle_path(path):
        if has_samples(options):
            raise InputError(
                "On devices a bundle is timed on its golden inputs, so --samples would be "
                "ignored. Give it to `edge build`."
            )
        versions = dict.fromkeys((device.name for device in devices), store_bundle(fleet, path))
        return run_on_devices(fleet, wanted, devices, sweep, versions, progress)
    is_release = is_release_path(path)
    wanted.among(read_release_file(path).members if is_release else members_in(path))
    runtime = None if is_release else config_for_file(path).runtime
    if runtime not in (None, ONNX.runtime, TFLITE.runtime):
        raise InputError(
            f"{path} cannot be sent to a device. Give the ONNX model that it was made from."
        )
    # Building --shape into the model would also fix the batch size, so that is done only if images
    # need it or no batch sizes were asked for.
    builds_shapes = runtime == ONNX.runtime and (prepares_images(options) or not sweep.batches)
    shapes = options.get("shapes", {}) if builds_shapes else {}
    built = {}
    for kind in dict.fromkeys(target or device.target for device in devices):
        source = read_source(path, for_build(options, shapes=shapes), (), kind)
        built[kind] = store_source(fleet, source, kind, progress)
    versions = {device.name: built[target or device.target] for device in devices}
    runs = run_on_devices(fleet, wanted, devices, sweep, versions, progress)
    origin = "samples" if has_samples(options) else "synthetic"
    return runs if is_release else [replace(run, inputs=origin) for run in runs]
