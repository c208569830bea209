"""`inspect`: describes a model or a bundle."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from host_tools.base.memory import collecting_rarely
from host_tools.base.pinned_values import Values
from host_tools.builder.release.release_file import is_release_path
from host_tools.builder.summary import Build, summarise
from host_tools.graph.files.loading import ModelSource, load_model
from host_tools.graph.pinning import pin_inputs
from host_tools.graph.shapes import Shapes, fix_input_shapes
from host_tools.graph.simplify.optimizers import run_onnxscript
from host_tools.graph.simplify.passes import LibrarySteps
from host_tools.inspection.obstacles import check_bundle, check_onnx, check_tflite
from host_tools.inspection.onnx_models import describe_onnx
from host_tools.inspection.report import BundleReport, ModelReport
from host_tools.inspection.tflite_models import describe_tflite
from host_tools.models.identify import IdentifiedModel, identify
from host_tools.retention.names import deployed_bundle, deployed_name
from sdk.base.progress import Progress, ignore_progress
from sdk.bundle.archive import Bundle, open_bundle
from sdk.bundle.manifest import Manifest, short
from sdk.bundle.release import ONLY, choose_member
from sdk.errors import InputError
from sdk.hardware.targets import Target, find_target
from sdk.runtimes.model_formats import BUNDLE, ONNX, TFLITE

_DESCRIBED = (ONNX, TFLITE)


@collecting_rarely()
def inspect(
    model: ModelSource,
    *,
    nodes: bool = False,
    target: str | None = None,
    shapes: Shapes | None = None,
    set: Values | None = None,
    variant: str | None = None,
    member: str | None = None,
    progress: Progress = ignore_progress,
) -> ModelReport | BundleReport:
    """Describe an ONNX model, a TFLite model, a bundle, or a deployed "NAME" or "NAME@VERSION".

    Pass `nodes` to list every node, and `target` to learn what would not run on that kind of
    device. The model is not run, except that an ONNX model is test-converted if `target` uses
    TFLite. A bundle of several models is outlined, unless `member` chooses one to look into.
    With `set`, the model is described with those inputs pinned and its constants folded.
    """
    name = deployed_name(model)
    # As for `bench`, "ocr" means the deployed release, and "./ocr" its folder.
    if name is None and is_release_path(model):
        raise InputError(
            f"'{model!s}' describes a release that is not built yet. Inspect one of its models, or "
            "the bundle that `edge build` makes of it."
        )
    device = None if target is None else find_target(target)
    with tempfile.TemporaryDirectory(prefix="edgeship-") as scratch, ExitStack() as stack:
        if name is not None:
            model = stack.enter_context(deployed_bundle(name, progress)).path
            member, variant = member or name.member, variant or name.variant
        found = identify(model, Path(scratch))
        if set and found.format in (BUNDLE, TFLITE):
            raise InputError(f"--set cannot change {found.format.noun}. Leave it out.")
        if found.format == BUNDLE:
            chosen = (member or ONLY).rpartition("/")[2]
            return _bundle(found.model, Path(scratch), nodes, device, shapes, variant, chosen)
        if member is not None:
            raise InputError("Only a release's bundle has members. Leave out --member.")
        if variant is not None:
            raise InputError("Only a bundle has variants. Leave out --variant.")
        return _model(found, nodes, device, shapes, set, progress)


def _model(
    found: IdentifiedModel,
    nodes: bool,
    target: Target | None,
    shapes: Shapes | None,
    values: Values | None = None,
    progress: Progress = ignore_progress,
) -> ModelReport:
    if found.format == TFLITE:
        if shapes:
            raise InputError("The shapes in a TFLite model are set. Leave out --shape.")
        report = describe_tflite(found.model, nodes)
        return replace(report, on_target=check_tflite(found.model, target) if target else None)
    model = load_model(found.model)  # It refuses other formats by name.
    fix_input_shapes(model, shapes or {})
    if pin_inputs(model, values or {}):
        run_onnxscript(model, LibrarySteps(onnxscript="constant_folding no_op_cast_rule"))
    report = describe_onnx(model, nodes)
    return replace(report, on_target=check_onnx(model, target, progress) if target else None)


def _bundle(
    path: Path,
    scratch: Path,
    nodes: bool,
    target: Target | None,
    shapes: Shapes | None,
    variant: str | None,
    member: str,
) -> BundleReport:
    with open_bundle(path) as bundle:
        release = bundle.release
        outline = _outline(bundle, path.stat().st_size, target)
        if len(release.members) > 1 and member == ONLY:
            if nodes or shapes or variant:
                raise InputError(
                    f"'{path}' holds several models: {', '.join(release.members)}. "
                    "Choose the one to look into with --member."
                )
            return outline
        manifest = release.member(member).manifest
        if not manifest.variants:
            raise InputError(f"'{path}' holds no variant. Make it again with `edge build`.")
        chosen = manifest.variants[0] if variant is None else manifest.variant(variant)
        files = [bundle.extract(blob, scratch) for blob in chosen.blobs]
    found = identify(files[0], scratch)
    reports = dict(zip(release.members, outline.members or (outline,), strict=True))
    return replace(
        choose_member(reports, release.name, member),
        files=outline.files,
        variant=chosen.name,
        contents=_model(found, nodes, None, shapes) if found.format in _DESCRIBED else None,
    )


def _outline(bundle: Bundle, size: int, target: Target | None) -> BundleReport:
    """Describe a bundle and each of its members from their manifests alone."""

    def report(build: Build, manifest: Manifest | None) -> BundleReport:
        return BundleReport(
            **{**vars(build), "version": short(bundle.version)},
            format="bundle",
            size=size,
            signer=bundle.signer,
            metadata=manifest.metadata if manifest else {},
            tools=manifest.tools if manifest else {},
            variant="",
            contents=None,
            on_target=check_bundle(manifest, target) if manifest and target else None,
        )

    whole = summarise(bundle.release, bundle.release.name)
    manifests = [each.manifest for each in bundle.release.members.values()]
    if not whole.members:
        return report(whole, manifests[0])
    return replace(report(whole, None), members=tuple(map(report, whole.members, manifests)))
