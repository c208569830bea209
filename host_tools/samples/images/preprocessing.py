"""Derives the image preprocessing from the user's options and the model's input."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from host_tools.samples.images.sizes import Trial, chosen_sides, with_free_sides
from host_tools.samples.options import SampleOptions, per_channel, prepares_images
from sdk.errors import InputError
from sdk.interface import Preparation, TensorSpec

_PLAIN = {"mean": 0.0, "std": 1.0, "channels": "rgb"}
_PRESETS: dict[str | None, dict[str, Any]] = {
    None: _PLAIN,
    "imagenet": {
        "fit": "crop",
        "scale": 1 / 255,
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
        "channels": "rgb",
    },
    "yolo": {**_PLAIN, "fit": "letterbox", "scale": 1 / 255},
}
# 224 pixels out of 256.
_IMAGENET_CROP_SHARE = 0.875


def find_preparation(
    options: SampleOptions,
    inputs: tuple[TensorSpec, ...],
    metadata: Mapping[str, str] | None = None,
    trial: Trial | None = None,
) -> Preparation | None:
    """A side that the input leaves free follows the frame, unless it is stated."""
    if not prepares_images(options):
        return None
    spec = _image_input(inputs)
    layout, channels, own_sides = _geometry(spec)
    height, width = sides = chosen_sides(spec, own_sides, options, metadata or {})
    given = {name: value for name, value in options.items() if value is not None}
    chosen: dict[str, Any] = _PRESETS[options.get("preprocess")] | given
    mean, std = (tuple(map(float, per_channel(chosen[option]))) for option in ("mean", "std"))
    if channels == 1 and ("channels" in given or len(mean) > 1 or len(std) > 1):
        raise InputError(
            f"Input {spec} is grey, and the preprocessing is for colour. "
            "Give --fit, --scale and one number each for --mean and --std, without --channels."
        )
    if chosen["channels"] == "bgr":  # A preset's numbers belong to colours, not to positions.
        mean = mean if "mean" in given else mean[::-1]
        std = std if "std" in given else std[::-1]
    if options.get("resize") == "opencv" and chosen["fit"] == "crop":
        raise InputError("--resize opencv is for --fit stretch or letterbox. Leave it out to crop.")
    is_imagenet_crop = options.get("preprocess") == "imagenet" and chosen["fit"] == "crop"
    preparation = Preparation(
        input=spec.name,
        height=height or 0,
        width=width or 0,
        layout=layout,
        channels="grey" if channels == 1 else chosen["channels"],
        fit=chosen["fit"],
        scale=float(chosen["scale"]),
        mean=mean,
        std=std,
        crop_share=_IMAGENET_CROP_SHARE if is_imagenet_crop else 1.0,
        antialias=options.get("resize") != "opencv",
    )
    _check_integers(preparation, spec)
    if height and width:
        return preparation
    return with_free_sides(preparation, sides, options.get("max_side"), inputs, trial)


def implied_range(preparation: Preparation) -> tuple[float, float]:
    """Return the lowest and highest value that a preprocessed image can have."""
    ends = (np.array([[0], [255]]) * preparation.scale - preparation.mean) / preparation.std
    return float(ends.min()), float(ends.max())


def _image_input(inputs: tuple[TensorSpec, ...]) -> TensorSpec:
    images = [spec for spec in inputs if spec.shape is not None and len(spec.shape) == 4]
    if len(images) != 1:
        raise InputError(
            "Preparing images takes a model with exactly one input of four axes, and this one "
            f"takes {'; '.join(map(str, inputs))}. Leave the image options out, and give arrays."
        )
    return images[0]


def _geometry(spec: TensorSpec) -> tuple[Any, int, tuple[int | None, int | None]]:
    assert spec.shape is not None
    _, first, middle, last = spec.shape
    if (first in (1, 3)) == (last in (1, 3)) and all(isinstance(s, int) for s in spec.shape[1:]):
        raise InputError(
            f"Input {spec} has no one axis of 1 or 3 channels, so images cannot be prepared for "
            "it. Leave the image options out, and give arrays."
        )
    layout, sizes = (
        ("nchw", (first, middle, last)) if first in (1, 3) else ("nhwc", (last, first, middle))
    )
    channels, height, width = sizes
    if channels not in (1, 3):
        raise InputError(
            f"Input {spec} has no axis that is fixed at 1 or 3 channels, so its layout is unknown. "
            f"Give its shape, such as --shape {spec.name}=1x3x224x224"
        )
    down, across = (size if isinstance(size, int) else None for size in (height, width))
    return layout, int(channels), (down, across)


def _check_integers(preparation: Preparation, spec: TensorSpec) -> None:
    if spec.dtype.startswith("float"):
        return
    low, high = implied_range(preparation)
    limits = np.iinfo(spec.dtype) if "int" in spec.dtype else None
    if limits is None or low < limits.min - 1 or high > limits.max + 1 or high - low < 127:
        raise InputError(
            f"The preprocessing gives values from {low:.3g} to {high:.3g}, which input {spec} "
            "cannot hold. A model that takes plain pixels needs --scale 1."
        )
