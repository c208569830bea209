"""Options that several commands share."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from host_tools.cli.values import parse_amount, parse_floats, parse_pairs, parse_scale, parse_shapes
from sdk.hardware.targets import TARGETS

if TYPE_CHECKING:
    from host_tools.builder.options import BuildOptions
    from host_tools.evaluation.options import AccuracyOptions
    from host_tools.fleet.selection import Confirm
    from host_tools.samples.options import SampleOptions

Command = Callable[..., None]


def repeated(flag: str, metavar: str, summary: str) -> Any:
    return Option(flag, metavar=metavar, help=f"{summary} May be repeated.")


def keyword(flag: str, metavar: str, summary: str) -> Any:
    """An option that takes one of a few words, in any letter case."""
    return Option(flag, metavar=metavar, help=summary, callback=lambda text: text and text.lower())


def output_option(summary: str, metavar: str = "FILE") -> Any:
    return Option("-o", "--output", metavar=metavar, help=summary)


def one_of(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}"


Target = Annotated[
    str | None, keyword("--target", "KIND", f"The kind of device: {one_of(TARGETS)}.")
]
Shapes = Annotated[
    list[str] | None,
    repeated("--shape", "[INPUT=]1x3x224x224", "Fix the only input's shape, or the named one's."),
]
Devices = Annotated[list[str] | None, repeated("--device", "NAME", "The device of this name.")]
Tags = Annotated[list[str] | None, repeated("--tag", "KEY=VALUE", "The devices with this tag.")]
Yes = Annotated[bool, Option("--yes", help="Go ahead on several devices without asking.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="How long to wait for the devices.")]
AllowInterfaceChange = Annotated[
    bool, Option("--allow-interface-change", help="Switch even if that would break apps.")
]


def confirmation(yes: bool) -> "Confirm | bool":
    if yes or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return yes
    return lambda question: typer.confirm(question, err=True)


def with_groups(*groups: Callable[..., Any]) -> Callable[[Command], Command]:
    """Give a command the parameters of each group, and pass their merged results as `options`."""

    def decorate(command: Command) -> Command:
        signatures = [inspect.signature(group).parameters for group in groups]

        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            options: dict[str, Any] = {}
            for group, names in zip(groups, signatures, strict=True):
                options |= group(**{name: given.pop(name) for name in names})
            command(**given, options=options)

        own = list(inspect.signature(command).parameters.values())
        added = [parameter for names in signatures for parameter in names.values()]
        place = [parameter.name for parameter in own].index("options")
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in (*own[:place], *added, *own[place + 1 :])
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def sample_options(
    samples: Annotated[
        Path | None,
        Option(
            metavar="PATH", help="Real inputs: an .npz, an .npy, or a folder of images or arrays."
        ),
    ] = None,
    shape: Shapes = None,
    preprocess: Annotated[
        str | None, keyword("--preprocess", "NAME", "Prepare images as imagenet or yolo does.")
    ] = None,
    fit: Annotated[
        str | None, keyword("--fit", "HOW", "Size images by stretch, crop or letterbox.")
    ] = None,
    scale: Annotated[
        str | None, Option(metavar="NUMBER", help="Multiply pixels by this, such as 1/255.")
    ] = None,
    mean: Annotated[str | None, Option(metavar="R,G,B", help="Then subtract this.")] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="Then divide by this.")] = None,
    channels: Annotated[
        str | None, keyword("--channels", "ORDER", "The model takes rgb or bgr.")
    ] = None,
    sample_channels: Annotated[
        str | None,
        keyword("--sample-channels", "ORDER", "uint8 arrays of samples are rgb, or bgr (OpenCV)."),
    ] = None,
) -> "SampleOptions":
    return {
        "samples": samples,
        "shapes": parse_shapes(shape),
        "preprocess": preprocess,
        "fit": fit,
        "scale": None if scale is None else parse_scale(scale),
        "mean": None if mean is None else parse_floats(mean, "--mean"),
        "std": None if std is None else parse_floats(std, "--std"),
        "channels": channels,
        "sample_channels": sample_channels,
    }


def accuracy_options(
    max_drop: Annotated[
        str, Option(metavar="POINTS", help="The accuracy that a variant may lose.")
    ] = "1",
    min_snr: Annotated[
        str | None,
        Option(metavar="DB", help="The least signal to noise, where that is the measure."),
    ] = None,
    task: Annotated[
        str | None, keyword("--task", "TASK", "What the model does: classify or detect.")
    ] = None,
    metric: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION", help="Judge by your own measure.")
    ] = None,
) -> "AccuracyOptions":
    return {
        "max_drop": parse_amount(max_drop, "--max-drop", "%"),
        "min_snr": None if min_snr is None else parse_amount(min_snr, "--min-snr", "dB"),
        "task": task,
        "metric": metric,
    }


def bundle_options(
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="What apps call it. [default: the file's stem]"),
    ] = None,
    variant: Annotated[
        list[str] | None, repeated("--variant", "NAME", "Build only this variant.")
    ] = None,
    variant_file: Annotated[
        list[str] | None,
        repeated("--variant-file", "edgetpu-int8=FILE", "A variant that was compiled elsewhere."),
    ] = None,
    tflite: Annotated[bool, Option("--tflite", help="Add the TFLite variants.")] = False,
    trials: Annotated[
        int | None, Option(metavar="N", help="How many forms onnx-mixed may try.")
    ] = None,
    no_cache: Annotated[
        bool, Option("--no-cache", help="Reuse no step of an earlier build, and keep none.")
    ] = False,
    golden: Annotated[
        str | None,
        keyword(
            "--golden",
            "KIND",
            "What a device checks itself on: generated inputs, or some of your samples, which "
            "then travel in the bundle. [default: generated]",
        ),
    ] = None,
    meta: Annotated[list[str] | None, repeated("--meta", "KEY=VALUE", "Your own metadata.")] = None,
    class_names: Annotated[
        Path | None, Option(metavar="FILE", help="The class names: lines, a table, JSON or YAML.")
    ] = None,
) -> "BuildOptions":
    options: BuildOptions = {
        "name": name,
        "variants": [each.lower() for each in variant or ()],
        "variant_files": parse_pairs(variant_file, "--variant-file"),
        "trials": trials,
        "golden": golden,
        "meta": parse_pairs(meta, "--meta"),
        "class_names": class_names,
    }
    if tflite:
        options["tflite"] = True
    if no_cache:
        options["cache"] = False
    return options
