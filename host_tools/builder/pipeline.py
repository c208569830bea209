"""Runs a build: loads, simplifies, converts and checks a model, and writes its manifest."""

import contextlib
import shutil
import tempfile
from importlib import metadata
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from host_tools.base.worker import BuildWorker
from host_tools.builder.layout import record_layout
from host_tools.builder.options import BuildOptions, wanted_variants
from host_tools.builder.packaging.packager import Packager
from host_tools.builder.setup import metadata_of, set_up_builder
from host_tools.builder.variant_builder import own_variant
from host_tools.builder.variants import RECIPES
from host_tools.cache.steps import Cache
from host_tools.evaluation.baseline.building import record_baseline
from host_tools.evaluation.criteria import load_metric
from host_tools.evaluation.golden.golden_set import GoldenSet
from host_tools.evaluation.recording import record_readings
from host_tools.models.identify import default_name
from host_tools.models.original import Original, open_original
from host_tools.models.state import state_of
from host_tools.samples.options import has_samples
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import file_trouble
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.manifest import LeftOut, Manifest, Variant
from sdk.errors import ConversionError, EdgeError, InputError
from sdk.hardware.board import read_board
from sdk.hardware.targets import Target, find_target
from sdk.interface import Interface
from sdk.runtimes.backends import BACKENDS, is_offered
from sdk.version import VERSION

if TYPE_CHECKING:
    from host_tools.graph.files.loading import ModelSource

_TFLITE_NOTE = "TFLite is left out, to keep this quick. To race it too, add --tflite"
_SYNTHETIC_NOTE = (
    "checked on synthetic inputs only; with --samples, int8 variants are built too, "
    "and accuracy is measured on your data"
)


def build_files(
    model: "ModelSource",
    options: BuildOptions,
    folder: Path,
    progress: Progress = ignore_progress,
    *,
    target: str = "local",
) -> Manifest:
    """Leave each of the manifest's files in `folder`, under its hash.

    The same model and options give the same manifest. Raises `InputError`, or `ConversionError`
    with every variant's reason when none can ship.
    """
    # Report a mistyped option before the slow steps.
    if (metric := options.get("metric")) is not None:
        load_metric(metric)
    for file in options.get("variant_files", {}).values():
        try:
            Path(file).open("rb").close()
        except OSError as cause:
            raise InputError(file_trouble(cause, "read the --variant-file")) from cause
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (
            # On Windows, an error still holds the mapped samples, which then cannot be deleted.
            tempfile.TemporaryDirectory(
                prefix=".build-", dir=folder.resolve(), ignore_cleanup_errors=True
            ) as scratch,
            BuildWorker(progress) as worker,
        ):
            manifest, blobs = _build(model, options, find_target(target), Path(scratch), worker)
            for blob in manifest.blobs:
                shutil.move(blobs.path(blob), folder / blob.sha256)
    except OSError as cause:
        verb = "use" if cause.filename else "build in"
        raise EdgeError(file_trouble(cause, verb, cause.filename or folder)) from cause
    return manifest


def _build(
    model: "ModelSource", options: BuildOptions, target: Target, scratch: Path, worker: BuildWorker
) -> tuple[Manifest, BlobDirectory]:
    named = options.get("variants", ())
    cache = Cache.of_user(worker.progress) if options.get("cache", True) else Cache(worker.progress)
    worker.progress("Reading the model")
    original = open_original(model, options.get("shapes", {}), scratch, worker, options.get("set"))
    wanted = _possible_variants(original, options, target.name)
    is_convertible = not original.is_ready_made and not original.draws_noise
    calibrate = is_convertible and any(RECIPES[name].calibrates for name in wanted)
    state, found = state_of(original, options.get("state"), worker)
    builder = set_up_builder(
        original,
        options,
        target,
        worker,
        scratch,
        calibrate=calibrate,
        hold_noise=True,
        state=state,
        cache=cache,
    )
    evaluator, samples = builder.evaluator, builder.evaluator.samples
    interface = Interface(
        original.inputs,
        original.outputs,
        samples.preparation,
        evaluator.class_names,
        state=state,
        pinned=original.pinned,
    )
    meta = metadata_of(original, options)
    interface, on_layout = record_layout(interface, original, evaluator, options, meta)
    golden_kind = options.get("golden") or "generated"
    golden = GoldenSet(evaluator, interface, original, golden_kind, scratch, worker)
    packager = Packager(builder, golden, wanted, named)
    results = [packager.ship(RECIPES[name]) for name in wanted]
    variants = tuple(result for result in results if isinstance(result, Variant))
    left_out = tuple(result for result in results if isinstance(result, LeftOut))
    if not variants:
        reasons = "".join(f"\n  {item.name} ({item.verdict}): {item.reason}" for item in left_out)
        raise ConversionError(f"No variant can be shipped.{reasons}")

    gains_by_samples = samples.synthetic and is_convertible
    notes = (*samples.notes, *evaluator.notes, *on_layout)
    notes += (_SYNTHETIC_NOTE,) if gains_by_samples else ()
    has_chosen = named or options.get("tflite") or not is_convertible
    if target.is_host and not has_chosen:
        notes += (_TFLITE_NOTE,)
    readings = record_readings(evaluator, interface, original.structure.picks)
    manifest = Manifest(
        name=options.get("name") or default_name(model),
        target=target.name,
        accelerators=target.accelerators,
        interface=interface,
        architecture=original.architecture,
        variants=variants,
        fallbacks=packager.fallbacks(variants),
        left_out=left_out,
        golden=golden.store(builder.steps.blobs),
        readings=readings,
        baseline=record_baseline(evaluator, interface, readings, original),
        wide_integers=original.wide_integers,
        draws_noise=original.draws_noise,
        metadata=meta,
        meta_keys=tuple(sorted(options.get("meta", {}))),
        tools=_tool_versions(original, variants),
        notes=(*original.notes, *found, *notes),
    )
    return manifest, builder.steps.blobs


def _possible_variants(original: Original, options: BuildOptions, target: str) -> tuple[str, ...]:
    wanted = wanted_variants(options, target)
    named, files = options.get("variants", ()), options.get("variant_files", {})
    if not original.is_ready_made:
        for name in () if has_samples(options) else named:
            if RECIPES[name].needs_samples and name not in files:
                raise InputError(f"{name} {RECIPES[name].use_of_samples}. Add --samples.")
        is_host = find_target(target).is_host
        is_open = is_host and has_samples(options) and not named
        return (*wanted, *(["onnx-bf16"] if is_open and _has_bf16() else []))
    possible = (own_variant(original), *(["edgetpu-int8"] if original.precision == "int8" else []))
    for name in (*named, *files):
        if name not in possible:
            raise InputError(
                f"A ready-made TFLite model cannot become {name}, only {' or '.join(possible)}. "
                "Give the ONNX model instead."
            )
    if named:
        return wanted
    return (possible[0], *(name for name in wanted if name == "edgetpu-int8"))


def _has_bf16() -> bool:
    """Whether this computer can check the variant, and then race it."""
    return is_offered("openvino") and "avx512_bf16" in read_board().features


def _tool_versions(original: Original, variants: tuple[Variant, ...]) -> dict[str, str]:
    versions = {"edgeship": VERSION}
    runtimes = {original.runtime, *(RECIPES[variant.name].runtime for variant in variants)}
    runtimes |= {each.runtime for variant in variants for each in variant.rechecks}
    for variant in () if original.is_ready_made else variants:
        if converter := RECIPES[variant.name].tool:
            tool, _, version = resolve_name(converter).pin.partition("==")
            versions[tool] = version
    for tool in sorted(
        tool for each in BACKENDS if each.runtime in runtimes for tool in each.tools
    ):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[tool] = metadata.version(tool)
    return versions
