"""The options of a build: which variants it makes, and what else goes into the bundle."""

import re
from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack, cast

from host_tools.base.options import check_choice, refuse_unknown
from host_tools.base.paths import PathLike
from host_tools.builder.variants import find_recipe
from host_tools.evaluation.options import EvaluationOptions, check_evaluation_options
from host_tools.samples.options import SampleOptions, require_samples
from sdk.accuracy.check import DEFAULT_MAX_DROP
from sdk.base.formats import check_name
from sdk.errors import InputError
from sdk.hardware.targets import find_target
from sdk.limits import MAX_TRIALS

_TFLITE = ("tflite-fp32", "tflite-int8")
# Every other option is None or empty by default.
_DEFAULTS = {"max_drop": DEFAULT_MAX_DROP, "tflite": False, "cache": True}


class VariantOptions(TypedDict, total=False):
    variants: Sequence[str]
    variant_files: Mapping[str, PathLike]
    tflite: bool
    trials: int | None


class BuildOptions(EvaluationOptions, VariantOptions, total=False):
    """The keywords of `build` and `deploy`. Each is the flag of `edge build` with that name."""

    name: str | None
    cache: bool
    golden: str | None
    meta: Mapping[str, str]
    # A file of names, or the names themselves.
    class_names: PathLike | Sequence[str] | None


def check_build_options(options: BuildOptions, target: str) -> None:
    refuse_unknown(options, BuildOptions)
    find_target(target)
    if (name := options.get("name")) is not None:
        check_name(name, "model")
    _check_meta(options.get("meta", {}))
    _check_variants(options, target)
    if (trials := options.get("trials")) is not None:
        _check_trials(trials, wanted_variants(options, target))
        require_samples(options, "--trials")
    check_choice(options, "golden", ("generated", "samples"))
    if options.get("golden") == "samples":
        require_samples(options, "--golden samples")
    check_evaluation_options(options)


def for_build(options: SampleOptions, **changes: Unpack[BuildOptions]) -> BuildOptions:
    """Return another command's options as those of the build that it starts."""
    return cast(BuildOptions, {**options, **changes})


def wanted_variants(options: VariantOptions, target: str) -> tuple[str, ...]:
    added = (*(_TFLITE if options.get("tflite") else ()), *options.get("variant_files", {}))
    names = options.get("variants") or (*find_target(target).variants, *added)
    return tuple(dict.fromkeys(names))


def input_files(options: BuildOptions) -> tuple[object, ...]:
    """Return the option values that may name a file which the build reads."""
    metric = options.get("metric")
    module = metric.rpartition(":")[0] if isinstance(metric, str) else None
    files = options.get("variant_files", {}).values()
    return (options.get("samples"), options.get("class_names"), module, *files)


def given_options(options: Mapping[str, object]) -> list[str]:
    """Return the names of the options that differ from their defaults."""

    def is_default(name: str, value: object) -> bool:
        if isinstance(value, int | float):
            return value == _DEFAULTS.get(name)
        # The command line passes an empty collection for a repeatable flag that was left out.
        is_empty = isinstance(value, list | tuple | dict) and not value
        return value is None or (is_empty and name != "samples")

    return [name for name, value in options.items() if not is_default(name, value)]


def _check_meta(meta: Mapping[str, str]) -> None:
    for key, value in meta.items():
        if not (key and isinstance(key, str) and isinstance(value, str)):
            raise InputError(f"--meta takes KEY=VALUE as text, not {key!r} and {value!r}.")
        if re.search("[\ud800-\udfff]", key + value):
            raise InputError(f"--meta {key!r} is not UTF-8 text. Check the terminal's locale.")


def _check_variants(options: VariantOptions, target: str) -> None:
    named = options.get("variants", ())
    if isinstance(named, str):
        raise InputError(f"Give the variants as a list, such as [{named!r}].")
    for name in named:
        find_recipe(name)
    if options.get("tflite") and named:
        raise InputError("--tflite adds to the usual variants, which --variant replaces. Give one.")
    for name in options.get("variant_files", {}):
        if find_recipe(name).adopter is None:
            raise InputError(f"--variant-file cannot supply {name}, only edgetpu-int8.")
        if name not in wanted_variants(options, target):
            raise InputError(f"The file for {name} would go unused. Add --variant {name}.")


def _check_trials(trials: int, variants: Sequence[str]) -> None:
    if type(trials) is not int or not 1 <= trials <= MAX_TRIALS:
        raise InputError(f"--trials is {trials!r}. Give a count from 1 to {MAX_TRIALS}.")
    if not any(find_recipe(name).searches_after for name in variants):
        raise InputError(
            "--trials bounds the search for onnx-mixed, which this build does not make. "
            "Leave it out, or add --variant onnx-mixed."
        )
