"""Applies `--set` to two models, of which one may have been built with it."""

from collections.abc import Sequence
from pathlib import Path

from host_tools.base.pinned_values import Values, as_array, read_pinned
from host_tools.base.worker import BuildWorker
from host_tools.models.opening import OpenedModel, open_onnx
from sdk.errors import InputError
from sdk.hardware.targets import Target


def with_same_inputs(
    models: Sequence[OpenedModel], given: Values, target: Target, folder: Path, worker: BuildWorker
) -> list[OpenedModel]:
    """Pin each input that only one model still has. One that both have is fed as a constant."""
    recorded = {each.name: each for model in models for each in model.pinned}
    values = {**{name: as_array(each) for name, each in recorded.items()}, **given}
    inputs = [{spec.name: spec for spec in model.runner_config.inputs} for model in models]
    gone = {each.name: each.spec for each in recorded.values()}
    read_pinned(values, list((gone | inputs[1] | inputs[0]).values()))
    result = []
    for number, (model, own) in enumerate(zip(models, inputs, strict=True)):
        alone = {x: values[x] for x in values if x in own and x not in inputs[1 - number]}
        if alone and model.original is None:
            raise InputError(
                f"Only one model has the input {next(iter(alone))!r}, and --set cannot change "
                f"{model.format.noun}. Give the ONNX model in its place."
            )
        if alone and model.original:
            (place := folder / f"pinned-{number}").mkdir()
            result.append(open_onnx(model.source, target, place, worker, alone))
        else:
            result.append(model)
    return result
