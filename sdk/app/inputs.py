"""Checks a call's inputs once, so that no runner has to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Sequence

import numpy as np

from sdk.base.text import suggest
from sdk.errors import InputError
from sdk.interface import Array, PinnedInput, Tensors, TensorSpec, format_shape, shape_fits


class InputChecker:
    def __init__(
        self, model: str, specs: Sequence[TensorSpec], pinned: Sequence[PinnedInput] = ()
    ) -> None:
        self._model, self._pinned = model, {each.name: each for each in pinned}
        self._checks = {spec.name: _TensorCheck(model, spec) for spec in specs}
        self._only = next(iter(self._checks.items())) if len(specs) == 1 else None

    def from_array(self, value: Any) -> Tensors:
        if self._only is None:
            raise InputError(
                f"'{self._model}' takes {len(self._checks)} inputs, but got one array. "
                f"Pass a dict with the keys {list(self._checks)}."
            )
        name, check = self._only
        return {name: check.checked(value)}

    def from_mapping(self, values: Mapping[str, Any]) -> Tensors:
        if values.keys() != self._checks.keys():
            values = self._without_pinned(values)
            if values.keys() != self._checks.keys():
                raise self._wrong_names(values)
        return {name: check.checked(values[name]) for name, check in self._checks.items()}

    def _without_pinned(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        for name, pinned in self._pinned.items():
            if name in values and not holds_value(values[name], pinned):
                raise InputError(
                    f"'{self._model}' was built with --set {pinned}, and the call has another "
                    f"value. Leave '{name}' out of the call, or deploy the model without --set."
                )
        return {name: value for name, value in values.items() if name not in self._pinned}

    def _wrong_names(self, values: Mapping[str, Any]) -> InputError:
        for name in values:
            if name not in self._checks:
                hint = suggest(str(name), self._checks)
                return InputError(f"'{self._model}' has no input {name!r}. {hint}")
        absent = [str(check.spec) for name, check in self._checks.items() if name not in values]
        return InputError(f"'{self._model}' got {list(values)}. Add {'; '.join(absent)}.")


def holds_value(value: Any, pinned: PinnedInput) -> bool:
    """Whether `value` is the pinned one, in any type of number and with any axes of size 1."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return False
    if array.size != len(pinned.values):
        return False
    if array.size > 1 and array.squeeze().shape != tuple(n for n in pinned.shape if n != 1):
        return False
    if array.dtype.kind == "f" and pinned.dtype.startswith("float"):
        array = array.astype(pinned.dtype)
    return tuple(array.ravel().tolist()) == pinned.values


class _TensorCheck:
    def __init__(self, model: str, spec: TensorSpec) -> None:
        self.spec = spec
        self._model = model
        try:
            self._dtype = np.dtype(object if spec.dtype == "str" else spec.dtype)
        except TypeError as cause:
            raise InputError(
                f"Input '{spec.name}' of '{model}' is {spec.dtype}, which is not a numpy array. "
                "Export the model with plain tensors as its inputs."
            ) from cause
        # Nearly every call repeats the last one's shape.
        self._known_shape: tuple[int, ...] | None = None

    def checked(self, value: Any) -> Array:
        array: Array = value
        if type(value) is not np.ndarray or value.dtype != self._dtype:
            array = self._as_array(value)
        if array.shape != self._known_shape:
            self._check_shape(array.shape)
            self._known_shape = array.shape
        return array if array.flags.c_contiguous else np.ascontiguousarray(array)

    def _as_array(self, value: Any) -> Array:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as cause:
            raise InputError(f"Input '{self.spec.name}' is not an array: {cause}") from cause
        if array.dtype == self._dtype:
            return array
        if self.spec.dtype == "str" and array.dtype.kind == "U":
            return array.astype(object)
        # Python's own numbers have no width, so they take the model's where they fit it.
        if not hasattr(value, "dtype") and isinstance(value, (list, tuple, int, float)):
            if array.size == 0:
                return array.astype(self._dtype)
            if self._dtype.kind == "f" and array.dtype.kind in "if" and array.dtype.itemsize == 8:
                return array.astype(self._dtype)
            if self._dtype.kind in "iu" and array.dtype.kind == "i":
                narrowed = array.astype(self._dtype)
                if np.array_equal(narrowed, array):
                    return narrowed
        came = type(value).__name__ if array.dtype == object else array.dtype
        advice = f"Convert it with `.astype('{self.spec.dtype}')`"
        if array.dtype == np.uint8 and self._dtype.kind == "f":
            advice += ", and scale the pixels as in training"
        wanted = f"'{self._model}' takes {self.spec.dtype}"
        raise InputError(f"Input '{self.spec.name}' is {came}; {wanted}. {advice}.")

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        wanted = self.spec.shape
        if shape_fits(shape, wanted):
            return
        advice = "Resize or reshape it."
        if shape_fits((1, *shape), wanted):
            advice = "Add a batch axis with `array[None]`."
        elif len(shape) == 4 and shape_fits((shape[0], shape[3], shape[1], shape[2]), wanted):
            advice = "Move the channel axis to position 1."
        elif len(shape) == 3 and shape_fits((1, shape[2], shape[0], shape[1]), wanted):
            advice = "Move the channel axis to the front, and add a batch axis."
        raise InputError(
            f"Input '{self.spec.name}' has shape {format_shape(shape)}; "
            f"'{self._model}' takes {format_shape(wanted)}. {advice}"
        )
