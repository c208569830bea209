"""What the user can say about a build."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from host_tools.base.paths import PathLike
from host_tools.builder.variants import find_recipe
from sdk.base.formats import check_name
from sdk.base.text import suggest
from sdk.errors import InputError
from sdk.hardware.targets import find_target
from sdk.limits import MAX_TRIALS

_TFLITE = ("tflite-fp32", "tflite-int8")
_CHOICES = {
    "task": ("classify", "detect"),
    "golden": ("generated", "samples"),
    "preprocess": ("imagenet", "yolo"),
    "fit": ("stretch", "crop", "letterbox"),
    "channels": ("rgb", "bgr"),
    "sample_channels": ("rgb", "bgr"),
}


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """Each field is the option of `edge build` with that name: see docs/building.md."""

    target: str = "local"
    name: str | None = None
    # A file or folder, or arrays by input name with one row for each sample.
    samples: PathLike | Mapping[str, Any] | None = None
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    variants: Sequence[str] = ()
    variant_files: Mapping[str, PathLike] = field(default_factory=dict)
    tflite: bool = False
    trials: int | None = None
    cache: bool = True
    golden: str | None = None
    max_drop: float = 1.0
    min_snr: float | None = None
    task: str | None = None
    metric: str | Callable[..., float] | None = None
    preprocess: str | None = None
    fit: str | None = None
    scale: float | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    channels: str | None = None
    sample_channels: str | None = None
    meta: Mapping[str, str] = field(default_factory=dict)
    # A text file with one name on each line, or the names.
    class_names: PathLike | Sequence[str] | None = None
    # For a PyTorch model, which is exported to ONNX first.
    example_inputs: object = None
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None

    def __post_init__(self) -> None:
        find_target(self.target)
        if self.name is not None:
            check_name(self.name, "model")
        for option, choices in _CHOICES.items():
            value = getattr(self, option)
            if value is not None and value not in choices:
                flag = f"--{option.replace('_', '-')}"
                raise InputError(f"There is no {flag} {value!r}. {suggest(str(value), choices)}")
        for key, value in self.meta.items():
            if not (key and isinstance(key, str) and isinstance(value, str)):
                raise InputError(f"--meta takes KEY=VALUE as text, not {key!r} and {value!r}.")
            if re.search("[\ud800-\udfff]", key + value):
                raise InputError(f"--meta {key!r} is not UTF-8 text. Check the terminal's locale.")
        self._check_variants()
        self._check_trials()
        self._check_accuracy()
        self._check_preparation()

    @property
    def prepares_images(self) -> bool:
        given = (self.preprocess, self.fit, self.scale, self.mean, self.std, self.channels)
        return any(value is not None for value in given)

    @property
    def inputs(self) -> tuple[object, ...]:
        """The options that may name a file to read."""
        metric = self.metric.rpartition(":")[0] if isinstance(self.metric, str) else None
        return (self.samples, self.class_names, metric, *self.variant_files.values())

    @property
    def wanted_variants(self) -> tuple[str, ...]:
        added = (*(_TFLITE if self.tflite else ()), *self.variant_files)
        names = self.variants or (*find_target(self.target).variants, *added)
        return tuple(dict.fromkeys(names))

    def _check_variants(self) -> None:
        if isinstance(self.variants, str):
            raise InputError(f"Give the variants as a list, such as [{self.variants!r}].")
        for name in self.variants:
            find_recipe(name)
        if self.tflite and self.variants:
            raise InputError(
                "--tflite adds to the usual variants, which --variant replaces. Give one."
            )
        for name in self.variant_files:
            if find_recipe(name).adopter is None:
                raise InputError(f"--variant-file cannot supply {name}, only edgetpu-int8.")
            if name not in self.wanted_variants:
                raise InputError(f"The file for {name} would go unused. Add --variant {name}.")

    def _check_trials(self) -> None:
        if self.trials is None:
            return
        if type(self.trials) is not int or not 1 <= self.trials <= MAX_TRIALS:
            raise InputError(f"--trials is {self.trials!r}. Give a count from 1 to {MAX_TRIALS}.")
        if not any(find_recipe(name).rescues for name in self.wanted_variants):
            raise InputError(
                "--trials bounds the search for onnx-mixed, which this build does not make. "
                "Leave it out, or add --variant onnx-mixed."
            )

    def _check_accuracy(self) -> None:
        if not (_is_number(self.max_drop) and 0 <= self.max_drop <= 100):
            raise InputError(f"--max-drop is {self.max_drop!r}. Give points, from 0 to 100.")
        if self.min_snr is not None and not (_is_number(self.min_snr) and 0 < self.min_snr <= 150):
            raise InputError(
                f"--min-snr is {self.min_snr!r}. Give decibels, above 0 and up to 150."
            )
        if isinstance(self.metric, str) and not all(self.metric.rpartition(":")):
            raise InputError(f"--metric is {self.metric!r}. Give it as module:function.")
        if self.metric and self.task:
            raise InputError("--metric replaces the measure that --task picks. Give only one.")
        given = {
            "--metric": self.metric is not None,
            "--task": self.task is not None,
            "--trials": self.trials is not None,
            "--sample-channels": self.sample_channels is not None,
            "--golden samples": self.golden == "samples",
            "--max-drop": self.max_drop != BuildOptions.max_drop,
        }
        for option in given:
            if given[option] and self.samples is None:
                raise InputError(f"{option} has no effect without real inputs. Add --samples.")

    def _check_preparation(self) -> None:
        for option in ("scale", "mean", "std"):
            value = getattr(self, option)
            if value is None:
                continue
            values = per_channel(value)
            counts = (1,) if option == "scale" else (1, 3)
            if len(values) not in counts or not all(map(_is_number, values)):
                wanted = (
                    "one number" if option == "scale" else "one number, or one for each channel"
                )
                raise InputError(f"--{option} is {value!r}. Give {wanted}.")
            if option != "mean" and min(values) <= 0:
                raise InputError(f"--{option} is {value!r}. It must be above 0.")
        if self.prepares_images and not self.preprocess and None in (self.fit, self.scale):
            raise InputError(
                "The preparation of images is never guessed. Give --preprocess imagenet or yolo, "
                "or both --fit and --scale (1 keeps pixels at 0 to 255)."
            )


def per_channel(value: Any) -> tuple[Any, ...]:
    """One number or several, as a tuple."""
    return tuple(value) if hasattr(value, "__len__") else (value,)


def _is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except TypeError:
        return False
