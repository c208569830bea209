"""Reads the task, preprocessing and class names from what a model's file says of itself.

Ultralytics writes `task`, `imgsz`, `names` and `kpt_shape` as Python text. The keys that begin with
"tflite." come from sdk/runtimes/litert/metadata.py.
"""

from __future__ import annotations

import ast
import contextlib
import re
from typing import Any, Literal, Mapping, Sequence

from msgspec import ValidationError, convert
from msgspec.structs import replace

from sdk.interface import Interface, Preparation, TensorSpec
from sdk.limits import MAX_INPUT_SIDE, MAX_NAMES_DOCUMENT_BYTES
from sdk.processing.layouts.statement import Statement

_DETECTING = ("detect", "segment", "pose")


def own_task(metadata: Mapping[str, str]) -> str | None:
    """Return the task of an Ultralytics export. Anyone else may mean anything by `task`."""
    is_theirs = "ultralytics" in metadata.get("author", "").lower() or "imgsz" in metadata
    return metadata.get("task") if is_theirs else None


def own_statements(metadata: Mapping[str, str]) -> list[Statement]:
    """Return the layouts that such an export can have. The shapes and answers leave one."""
    task = own_task(metadata)
    if task not in _DETECTING:
        return []
    shape = _value(metadata, "kpt_shape", list)
    is_shape = task == "pose" and shape and len(shape) == 2 and shape[1] in (2, 3)
    keypoints = (shape[0], shape[1]) if is_shape and type(shape[0]) is int else None
    listed = Statement("end-to-end", keypoints=keypoints)
    if _is_rt_detr(metadata):
        listed = listed._replace(box="cxcywh")
    grid = Statement("yolov8", keypoints=keypoints)
    arguments = _value(metadata, "args", dict) or {}
    if arguments.get("nms") is True and "opset" in arguments:
        # This list may be empty on every sample. Only ONNX has an opset, and it keeps to pixels.
        return [listed._replace(normalised=False), grid]
    return [listed, grid]


def lists_boxes(metadata: Mapping[str, str]) -> bool:
    """Whether such an export says that it chooses its own boxes."""
    arguments = _value(metadata, "args", dict) or {}
    return arguments.get("nms") is True or metadata.get("end2end") == "True"


def own_class_names(metadata: Mapping[str, str]) -> tuple[str, ...]:
    """For a plain model file. A build reads many more forms, on the host."""
    names = _value(metadata, "names", (list, dict)) or ()
    if isinstance(names, dict):
        by_number = {str(number): name for number, name in names.items()}
        names = [by_number.get(str(number)) for number in range(len(names))]
    return tuple(names) if all(isinstance(name, str) for name in names) else ()


def own_preparation(interface: Interface, metadata: Mapping[str, str]) -> Preparation | None:
    """Return the preprocessing that the model was made for, or None unless it is certain."""
    plain = _plain(interface.inputs, metadata)
    if plain is None:
        return None
    task, is_float = own_task(metadata), interface.inputs[0].dtype.startswith("float")
    if task == "classify" and is_float:
        return replace(plain, fit="crop", scale=1 / 255)
    if task in (*_DETECTING, "obb") and is_float:
        fit = "stretch" if _is_rt_detr(metadata) else "letterbox"
        return replace(plain, fit=fit, scale=1 / 255, antialias=False)
    mean, std = (_numbers(metadata, f"tflite.{key}") for key in ("mean", "std"))
    counts = (1,) if plain.channels == "grey" else (1, 3)
    if len(mean) in counts and len(std) in counts and min(std) > 0:
        return replace(plain, mean=mean, std=std, antialias=False)
    return None


def _plain(inputs: Sequence[TensorSpec], metadata: Mapping[str, str]) -> Preparation | None:
    """Return the preprocessing that only stretches a frame to the model's one input."""
    shape = inputs[0].shape if len(inputs) == 1 else None
    if shape is None or len(shape) != 4 or (shape[1] in (1, 3)) == (shape[3] in (1, 3)):
        return None
    layout: Literal["nchw", "nhwc"] = "nchw" if shape[1] in (1, 3) else "nhwc"
    depth, *sides = shape[1:] if layout == "nchw" else (shape[3], *shape[1:3])
    stated = (_numbers(metadata, "imgsz") or (0,)) * 2
    height, width = (own if isinstance(own, int) else size for own, size in zip(sides, stated))
    if not (1 <= height <= MAX_INPUT_SIDE and 1 <= width <= MAX_INPUT_SIDE):
        return None
    channels: Literal["rgb", "grey"] = "rgb" if depth == 3 else "grey"
    size = int(height), int(width)
    return Preparation(inputs[0].name, *size, layout, channels, "stretch", 1.0, (0.0,), (1.0,))


def _is_rt_detr(metadata: Mapping[str, str]) -> bool:
    said = f"{metadata.get('head')} {metadata.get('description')}"
    return bool(re.search("rt-?detr", said.lower()))


def _numbers(metadata: Mapping[str, str], key: str) -> tuple[float, ...]:
    value = _value(metadata, key, (list, tuple, int, float))
    with contextlib.suppress(ValidationError):
        values = value if isinstance(value, (list, tuple)) else [value]
        return tuple(convert(each, float) for each in values)
    return ()


def _value(metadata: Mapping[str, str], key: str, kinds: Any) -> Any:
    text = metadata.get(key, "")[:MAX_NAMES_DOCUMENT_BYTES]
    with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        if isinstance(value := ast.literal_eval(text), kinds):
            return value
    return None
