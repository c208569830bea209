"""The keywords that `build`, `deploy`, `compare`, `quantize` and `convert` share."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypedDict

from host_tools.base.paths import PathLike
from host_tools.builder.options import BuildOptions
from sdk.base.text import suggest
from sdk.errors import InputError


class SampleKeywords(TypedDict, total=False):
    """What a model is run on: see docs/building.md."""

    samples: PathLike | Mapping[str, Any] | None
    shapes: Mapping[str, Sequence[int]]
    preprocess: str | None
    fit: str | None
    scale: float | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    channels: str | None
    sample_channels: str | None


class CheckKeywords(SampleKeywords, total=False):
    """With those, how its answers are judged."""

    max_drop: float
    min_snr: float | None
    task: str | None
    metric: Any
    # For PyTorch: the arguments of `forward`, and by input name, the axes whose size may vary.
    example_inputs: object
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None


def check_options(
    keywords: SampleKeywords,
    target: str = "local",
    known: Collection[str] = tuple(CheckKeywords.__annotations__),
) -> BuildOptions:
    refuse_unknown(keywords, known)
    return BuildOptions(target=target, **keywords)


def refuse_unknown(keywords: Mapping[str, object], known: Collection[str]) -> None:
    for name in sorted(keywords.keys() - known):
        raise InputError(f"There is no option {name!r} here. {suggest(name, known)}")


def given_options(options: BuildOptions) -> list[str]:
    """The names of those that the user has set."""
    plain = BuildOptions()

    def is_set(value: object, default: object) -> bool:
        if default is None:  # The value may be an array, which `!=` cannot answer for.
            return value is not None
        return value != default

    names = (field.name for field in fields(options))
    return [name for name in names if is_set(getattr(options, name), getattr(plain, name))]
