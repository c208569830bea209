"""Gives a build a model that it can start from, by exporting PyTorch to ONNX."""

from pathlib import Path
from typing import Any, NamedTuple

from host_tools.base.values import parse_state
from host_tools.builder.options import BuildOptions
from host_tools.evaluation.options import EvaluationOptions
from host_tools.models.identify import IdentifiedModel
from host_tools.models.original import READERS
from host_tools.models.pytorch.base import ExportOptions
from sdk.base.progress import Progress
from sdk.errors import InputError
from sdk.runtimes.model_formats import PYTORCH


class Buildable(NamedTuple):
    # ONNX or TFLite, with the options that are left to apply to it.
    model: Any
    options: BuildOptions
    notes: tuple[str, ...] = ()


def make_buildable(
    found: IdentifiedModel, options: BuildOptions, folder: Path, progress: Progress
) -> Buildable:
    if found.format != PYTORCH:
        if found.format not in READERS:
            raise InputError(
                f"This is {found.format.noun}, which is built already. Give the model it came from."
            )
        refuse_pytorch_options(options)
        return Buildable(found.model, options)
    from host_tools.models.pytorch.export import export_onnx
    from host_tools.toolbox.export_samples import sample_reader, samples_for

    progress("Exporting from PyTorch")
    export = export_onnx(
        found.model,
        folder / "exported.onnx",
        samples=sample_reader(options, folder),
        **export_keywords(options),
    )
    rest: BuildOptions = {**options, "shapes": {}, "samples": samples_for(export, options, folder)}
    # The export has made constants of these numbers already, with the values of `set`.
    fixed = {spec.name for spec in export.fixed}
    rest["set"] = {
        name: value for name, value in options.get("set", {}).items() if name not in fixed
    }
    if rest["samples"] is not options.get("samples"):  # They are arrays now.
        rest["audio_rate"] = rest["audio_scale"] = rest["audio_chunk"] = rest["audio_context"] = (
            None
        )
    if export.state and (named := parse_state(rest.get("state"))) is not None:
        rest["state"] = {f"{name}_out": name for name in export.state} | dict(named)
    return Buildable(export.path, rest, tuple(f"PyTorch export: {note}" for note in export.notes))


def export_keywords(options: EvaluationOptions) -> dict[str, Any]:
    return {name: options.get(name) for name in (*ExportOptions.__annotations__, "shapes")}


def refuse_pytorch_options(options: ExportOptions) -> None:
    for name in ExportOptions.__annotations__:
        if options.get(name) is not None:
            raise InputError(f"`{name}` is for PyTorch models, and would be ignored. Leave it out.")
