"""Converts arrays between the caller's layout and type, and those inside a TFLite file."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from sdk.bundle.manifest import Binding
from sdk.errors import InputError
from sdk.interface import Array, TensorSpec, format_shape
from sdk.runtimes.runner import check_32_bits


class Port:
    """One input or output of an interpreter. Only a file that we converted has a `binding`."""

    def __init__(
        self, spec: TensorSpec, details: Mapping[str, Any], binding: Binding | None
    ) -> None:
        self.spec = spec
        self.index = int(details["index"])
        self._axes = axes = binding.axes if binding else None
        # The converter may take int64, and cast it to int32 inside the file.
        self._narrows = binding is not None and spec.dtype in ("int64", "uint64")
        self._inverse = None if axes is None else tuple(np.argsort(axes).tolist())
        self._stored = np.dtype(details["dtype"])
        self._scale, self._zero_point = _quantization(details)
        self._sizes = _sizes(details)
        # The converter writes a dynamic batch as one row, having checked that rows are independent.
        self.takes_rows = bool(
            spec.shape
            and isinstance(spec.shape[0], str)
            and self._sizes
            and self._sizes[0] == 1
            and (axes is None or axes[0] == 0)
        )

    def encode(self, array: Array) -> Array:
        if self._narrows:
            check_32_bits(self.spec.name, array, "a converted TFLite file")
        if self._scale:
            array = self._quantize(array)
        elif array.dtype != self._stored and self.spec.dtype != "str":
            array = self._cast(array)
        if self._axes is not None:
            array = _interleaved(array.transpose(self._axes))
        if array.ndim == 0:
            return array.reshape([1] * len(self._sizes))
        if array.shape != self._sizes and not self._allows(array.shape):
            raise InputError(
                f"Input '{self.spec.name}' would reach the TFLite file as {array.shape}, and the "
                f"file takes {format_shape(_shown(self._sizes))}. Send that shape, or convert the "
                "model again with --shape."
            )
        return array

    def decode(self, array: Array) -> Array:
        if self._scale:
            array = (array.astype(np.float32) - self._zero_point) * self._scale
        if self._inverse is not None:
            array = array.transpose(self._inverse)
        if self.spec.shape == ():
            array = array.reshape(())
        if self.spec.dtype == "str":
            return np.char.decode(array.astype(bytes), "utf-8").astype(object)
        return np.asarray(array, self.spec.dtype, order="C")

    def _allows(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self._sizes) and all(
            allowed in (-1, size) for allowed, size in zip(self._sizes, shape)
        )

    def _quantize(self, array: Array) -> Array:
        limits = np.iinfo(self._stored)
        with np.errstate(over="ignore"):
            steps: Array = np.asarray(np.divide(array, self._scale, dtype=np.float32))
        if steps.size and np.isnan(steps.max()):
            raise InputError(f"Input '{self.spec.name}' holds NaN, which has no integer form.")
        np.rint(steps, out=steps)
        steps += self._zero_point
        np.clip(steps, float(limits.min), float(limits.max), out=steps)
        return steps.astype(self._stored)

    def _cast(self, array: Array) -> Array:
        cast = array.astype(self._stored)
        if self._stored.kind in "iu" and not np.array_equal(cast, array):
            raise InputError(
                f"Input '{self.spec.name}' holds values beyond {self._stored}, the type that the "
                "TFLite file takes. Deploy an ONNX variant for such values."
            )
        return cast


def _interleaved(array: Array) -> Array:
    """Make an image contiguous by channel, since numpy is slow when the last axis is short."""
    if array.flags.c_contiguous or array.shape[-1] > 4:
        return array
    packed = np.empty(array.shape, array.dtype)
    for channel in range(array.shape[-1]):
        packed[..., channel] = array[..., channel]
    return packed


def own_spec(name: str, details: Mapping[str, Any]) -> TensorSpec:
    """A file's tensor as callers see it: a quantized one is float32."""
    stored = np.dtype(details["dtype"])
    dtype = "str" if stored.kind in "SUO" else stored.name
    return TensorSpec(
        name, "float32" if _quantization(details)[0] else dtype, _shown(_sizes(details))
    )


def _quantization(details: Mapping[str, Any]) -> tuple[float, int]:
    scale, zero_point = details["quantization"]
    quantized = np.dtype(details["dtype"]).name in ("int8", "uint8", "int16")
    return (float(scale), int(zero_point)) if quantized else (0.0, 0)


def _sizes(details: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(map(int, details["shape_signature"]))


def _shown(sizes: tuple[int, ...]) -> tuple[int | str, ...]:
    return tuple("?" if size < 0 else size for size in sizes)
