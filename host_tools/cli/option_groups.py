"""Defines the options that several commands share."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from host_tools.base.values import (
    parse_amount,
    parse_floats,
    parse_pairs,
    parse_pinned,
    parse_scale,
    parse_shapes,
)
from host_tools.cli.interruption import Command
from sdk.hardware.targets import TARGETS

if TYPE_CHECKING:
    from host_tools.builder.options import BuildOptions
    from host_tools.evaluation.options import AccuracyOptions
    from host_tools.fleet.selection import Confirm
    from host_tools.samples.options import SampleOptions


def repeated(flag: str, metavar: str, summary: str) -> Any:
    return Option(flag, metavar=metavar, help=f"{summary} You can repeat this option.")


def keyword(flag: str, metavar: str, summary: str) -> Any:
    """Make an option that takes one of a few words, in any letter case."""
    return Option(flag, metavar=metavar, help=summary, callback=lambda text: text and text.lower())


def output_option(summary: str, metavar: str = "FILE") -> Any:
    return Option("-o", "--output", metavar=metavar, help=summary)


def one_of(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}"


Target = Annotated[
    str | None, keyword("--target", "KIND", f"Choose the kind of device: {one_of(TARGETS)}.")
]
Shapes = Annotated[
    list[str] | None,
    repeated(
        "--shape",
        "[INPUT=]1x3x224x224",
        "Set an input's shape. Name the input if the model has several.",
    ),
]
Pinned = Annotated[
    list[str] | None,
    repeated("--set", "INPUT=VALUE", "Pin an input to this value, so that it becomes a constant."),
]
Devices = Annotated[
    list[str] | None, repeated("--device", "NAME", "Choose the device with this name.")
]
Tags = Annotated[
    list[str] | None, repeated("--tag", "KEY=VALUE", "Choose the devices with this tag.")
]
Yes = Annotated[bool, Option("--yes", help="Do not ask before acting on several devices.")]
Timeout = Annotated[
    float, Option(metavar="SECONDS", help="Wait at most this long for the devices.")
]
AllowInterfaceChange = Annotated[
    bool,
    Option(
        "--allow-interface-change",
        help="Switch even if a changed input, output, preprocessing or class name would break "
        "apps.",
    ),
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
            metavar="PATH",
            help="Read real inputs from an .npz, .npy or WAV file, or from a folder of images, WAV "
            "files or arrays.",
        ),
    ] = None,
    shape: Shapes = None,
    pinned: Pinned = None,
    state: Annotated[
        list[str] | None,
        repeated(
            "--state",
            "OUTPUT=INPUT",
            "Name an output that feeds an input of the next call. The usual ones are found "
            "without it, unless you give --state none.",
        ),
    ] = None,
    preprocess: Annotated[
        str | None,
        keyword("--preprocess", "NAME", "Preprocess images with a preset: imagenet or yolo."),
    ] = None,
    fit: Annotated[
        str | None,
        keyword("--fit", "HOW", "Resize images by this method: stretch, crop or letterbox."),
    ] = None,
    resize: Annotated[
        str | None,
        keyword(
            "--resize",
            "LIKE",
            "Resize images as this library does: pillow, which antialiases, or opencv, which is "
            "faster. [default: pillow]",
        ),
    ] = None,
    scale: Annotated[
        str | None, Option(metavar="NUMBER", help="Multiply pixels by this number, such as 1/255.")
    ] = None,
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="Subtract this mean from the scaled pixels.")
    ] = None,
    std: Annotated[
        str | None,
        Option(metavar="R,G,B", help="Divide the pixels by this after subtracting the mean."),
    ] = None,
    channels: Annotated[
        str | None,
        keyword(
            "--channels", "ORDER", "Give images to the model in this channel order: rgb or bgr."
        ),
    ] = None,
    sample_channels: Annotated[
        str | None,
        keyword(
            "--sample-channels",
            "ORDER",
            "Read uint8 sample arrays in this channel order: rgb, or bgr as OpenCV gives.",
        ),
    ] = None,
    image_height: Annotated[
        int | None,
        Option(metavar="PIXELS", help="Resize images to this height, if the model leaves it free."),
    ] = None,
    image_width: Annotated[
        int | None,
        Option(metavar="PIXELS", help="Resize images to this width, if the model leaves it free."),
    ] = None,
    max_side: Annotated[
        int | None,
        Option(
            metavar="PIXELS",
            help="Shrink images so that no free side is longer than this. [default: 960, or up to "
            "3200 if only one side is free]",
        ),
    ] = None,
    audio_rate: Annotated[
        int | None,
        Option(
            metavar="HZ",
            help="Resample WAV files to this rate. [default: that of --set or the model's "
            "metadata, or else the files' own]",
        ),
    ] = None,
    audio_scale: Annotated[
        float | None,
        Option(
            metavar="NUMBER",
            help="Give sound to the model with this value as full scale. [default: 1, or 32768 "
            "for an int16 input]",
        ),
    ] = None,
    audio_chunk: Annotated[
        int | None, Option(metavar="N", help="Cut WAV files into chunks of this many new values.")
    ] = None,
    audio_context: Annotated[
        int | None,
        Option(metavar="N", help="Start each chunk with this many of the values before it."),
    ] = None,
) -> "SampleOptions":
    return {
        "samples": samples,
        "shapes": parse_shapes(shape),
        "set": parse_pinned(pinned),
        "state": state[0] if state and len(state) == 1 else parse_pairs(state, "--state"),
        "preprocess": preprocess,
        "fit": fit,
        "resize": resize,
        "scale": None if scale is None else parse_scale(scale),
        "mean": None if mean is None else parse_floats(mean, "--mean"),
        "std": None if std is None else parse_floats(std, "--std"),
        "channels": channels,
        "sample_channels": sample_channels,
        "image_height": image_height,
        "image_width": image_width,
        "max_side": max_side,
        "audio_rate": audio_rate,
        "audio_scale": audio_scale,
        "audio_chunk": audio_chunk,
        "audio_context": audio_context,
    }


def accuracy_options(
    max_drop: Annotated[
        str | None,
        Option(
            metavar="POINTS",
            help="Allow at most this much accuracy lost against the original model, in "
            "percentage points. [default: 1]",
        ),
    ] = None,
    min_snr: Annotated[
        str | None,
        Option(
            metavar="DB",
            help="Require at least this signal to noise of every output. [default: 20, or 10 for "
            "plain class scores, for detectors and with --metric]",
        ),
    ] = None,
    task: Annotated[
        str | None,
        keyword(
            "--task",
            "TASK",
            "Judge the model as this kind of task: classify or detect. By default its outputs "
            "decide.",
        ),
    ] = None,
    layout: Annotated[
        str | None,
        Option(
            "--layout",
            metavar="LAYOUT",
            help="State how the outputs are read, if the model does not show it: yolov8, yolov5, "
            "end-to-end, split, detr, rt-detr, ssd, logits, probabilities or multi-label.",
        ),
    ] = None,
    metric: Annotated[
        str | None,
        Option(metavar="MODULE:FUNCTION", help="Measure accuracy with your own function."),
    ] = None,
) -> "AccuracyOptions":
    options: AccuracyOptions = {
        "min_snr": None if min_snr is None else parse_amount(min_snr, "--min-snr", "dB"),
        "task": task,
        "layout": layout,
        "metric": metric,
    }
    if max_drop is not None:
        options["max_drop"] = parse_amount(max_drop, "--max-drop", "%")
    return options


def bundle_options(
    name: Annotated[
        str | None,
        Option(
            "--name",
            metavar="NAME",
            help="Give the model this name, which apps call it by. [default: the file's name "
            "without its suffix]",
        ),
    ] = None,
    variant: Annotated[
        list[str] | None,
        repeated("--variant", "NAME", "Build this variant in place of the target's usual ones."),
    ] = None,
    variant_file: Annotated[
        list[str] | None,
        repeated(
            "--variant-file", "edgetpu-int8=FILE", "Use a variant that was compiled elsewhere."
        ),
    ] = None,
    tflite: Annotated[bool, Option("--tflite", help="Also build the TFLite variants.")] = False,
    trials: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Try at most this many combinations of int8 and float layers when building "
            "onnx-mixed.",
        ),
    ] = None,
    no_cache: Annotated[
        bool, Option("--no-cache", help="Do not read or write the cache of build steps.")
    ] = False,
    golden: Annotated[
        str | None,
        keyword(
            "--golden",
            "KIND",
            "Choose the golden inputs that devices check the variants on: generated, or samples, "
            "which puts some of your samples into the bundle. [default: generated]",
        ),
    ] = None,
    meta: Annotated[
        list[str] | None,
        repeated("--meta", "KEY=VALUE", "Add this to the model's metadata, which apps can read."),
    ] = None,
    class_names: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Read the class names from a file of lines, a table, JSON or YAML."
        ),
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
