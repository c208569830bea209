"""The options that say which inputs a model is run on, and how files become those inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from host_tools.base.options import check_choice, flag, is_number
from host_tools.base.paths import PathLike
from host_tools.base.values import StateOption, parse_state
from sdk.errors import InputError
from sdk.limits import MAX_AUDIO_CHUNK, MAX_AUDIO_RATE, MAX_INPUT_SIDE

AUDIO_OPTIONS = ("audio_rate", "audio_scale", "audio_chunk", "audio_context")
# The options that say only how to read the samples. The rest change the model that is built.
READING_OPTIONS = ("samples", "sample_channels", *AUDIO_OPTIONS)
# A lower rate was meant in kHz.
_LEAST_RATE = 200
_SIZES = ("image_height", "image_width", "max_side")
_PREPROCESSING = ("preprocess", "fit", "resize", "scale", "mean", "std", "channels", *_SIZES)


class SampleOptions(TypedDict, total=False):
    # A file or folder, or arrays by input name with one row for each sample.
    samples: PathLike | Mapping[str, Any] | None
    shapes: Mapping[str, Sequence[int]]
    # The values of the inputs to pin, by name.
    set: Mapping[str, Any]
    state: StateOption
    preprocess: str | None
    fit: str | None
    resize: str | None
    scale: float | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    channels: str | None
    sample_channels: str | None
    image_height: int | None
    image_width: int | None
    max_side: int | None
    audio_rate: int | None
    audio_scale: float | None
    audio_chunk: int | None
    audio_context: int | None


def check_sample_options(options: SampleOptions) -> None:
    if not isinstance(options.get("set", {}), Mapping):
        raise InputError('`set` takes values by input name, such as {"sr": 16000}.')
    parse_state(options.get("state"))
    check_choice(options, "preprocess", ("imagenet", "yolo"))
    check_choice(options, "fit", ("stretch", "crop", "letterbox"))
    check_choice(options, "resize", ("pillow", "opencv"))
    check_choice(options, "channels", ("rgb", "bgr"))
    check_choice(options, "sample_channels", ("rgb", "bgr"))
    if options.get("sample_channels") is not None:
        require_samples(options, "--sample-channels")
    for name in ("scale", "mean", "std"):
        if (value := options.get(name)) is not None:
            _check_numbers(name, value)
    for name in _SIZES:
        _check_count(options, name, 1, MAX_INPUT_SIDE)
    _check_audio(options)
    is_complete = options.get("preprocess") or None not in map(options.get, ("fit", "scale"))
    if prepares_images(options) and not is_complete:
        raise InputError(
            "The image preprocessing options are incomplete, and are never guessed. Pass "
            "--preprocess imagenet or yolo, or both --fit and --scale (1 keeps pixels at 0 to 255)."
        )


def has_samples(options: SampleOptions) -> bool:
    return options.get("samples") is not None


def require_samples(options: SampleOptions, given: str) -> None:
    """Refuse the `given` flag if there are no samples for it to act on."""
    if not has_samples(options):
        raise InputError(f"{given} has no effect without real inputs. Add --samples.")


def prepares_images(options: SampleOptions) -> bool:
    return any(options.get(name) is not None for name in _PREPROCESSING)


def per_channel(value: Any) -> tuple[Any, ...]:
    """Return one number or several as a tuple."""
    return tuple(value) if hasattr(value, "__len__") else (value,)


def _check_audio(options: SampleOptions) -> None:
    _check_count(options, "audio_rate", _LEAST_RATE, MAX_AUDIO_RATE)
    _check_count(options, "audio_chunk", 1, MAX_AUDIO_CHUNK)
    _check_count(options, "audio_context", 0, MAX_AUDIO_CHUNK)
    scale = options.get("audio_scale")
    if scale is not None and not (is_number(scale) and scale >= 1):
        raise InputError(
            f"--audio-scale is {scale!r}. Give the value of full scale: 1, or 32768 as for int16."
        )
    for name in AUDIO_OPTIONS:
        if options.get(name) is not None:
            require_samples(options, flag(name))


def _check_count(options: Mapping[str, object], name: str, least: int, most: int) -> None:
    value = options.get(name)
    if value is not None and not (type(value) is int and least <= value <= most):
        raise InputError(f"{flag(name)} is {value!r}. Give a whole number from {least} to {most}.")


def _check_numbers(name: str, value: object) -> None:
    values = per_channel(value)
    counts = (1,) if name == "scale" else (1, 3)
    if len(values) not in counts or not all(map(is_number, values)):
        wanted = "one number" if name == "scale" else "one number, or one for each channel"
        raise InputError(f"{flag(name)} is {value!r}. Give {wanted}.")
    if name != "mean" and min(values) <= 0:
        raise InputError(f"{flag(name)} is {value!r}. It must be above 0.")
    if name == "scale" and values[0] in (127.5, 255):  # Other tools divide by their scale.
        raise InputError(
            f"--scale multiplies the pixels by {values[0]:g}. To divide them, "
            f"pass --scale 1/{values[0]:g}."
        )
