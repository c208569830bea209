"""Gives each sample the shapes and types of the model's inputs."""

import numpy as np

from host_tools.samples.images.preparing import SampleImages
from host_tools.samples.row import SampleRow
from sdk.errors import InputError
from sdk.interface import Array, Interface, Preparation, TensorSpec, format_shape, shape_fits


class Fitter:
    """Fits samples to the model. Pass each to `fit`, then call `check`. Both raise `InputError`."""

    def __init__(self, interface: Interface, channels: str | None) -> None:
        """`channels` is the order of the colours in uint8 arrays, if the user has stated it."""
        self._inputs, self._preparation = interface.inputs, interface.preparation
        self._images = SampleImages(self._preparation, channels) if self._preparation else None

    def fit(self, row: SampleRow) -> SampleRow:
        return row._replace(arrays={spec.name: self._fit_input(row, spec) for spec in self._inputs})

    def check(self) -> None:
        """Refuse the faults that only show in all the images together."""
        if self._images:
            self._images.check()

    def _fit_input(self, row: SampleRow, spec: TensorSpec) -> Array:
        array, images, preparation = row.arrays[spec.name], self._images, self._preparation
        if images and is_pixels(array, spec, preparation):
            return _fit(images.prepare(row, spec.dtype), spec, row.origin)
        fitted = _fit(array, spec, row.origin)
        if images and preparation and spec.name == preparation.input:
            images.accept(row, fitted)
        return fitted


def is_pixels(array: Array, spec: TensorSpec, preparation: Preparation | None) -> bool:
    """Whether `array` holds raw pixels that still need preprocessing."""
    return preparation is not None and spec.name == preparation.input and array.dtype == np.uint8


def fit_shape(row: Array, spec: TensorSpec) -> Array | None:
    """Reshape one sample for the input, or return None. A fixed batch above 1 is left at 1."""
    wanted = spec.shape
    if wanted is None:
        return row[None]
    if shape_fits(row.shape, wanted):
        return row
    if not wanted:
        return row.reshape(()) if row.size == 1 else None
    one = (1, *wanted[1:])
    layouts = [row[None], row]
    if len(wanted) == 4:
        image = row[0] if row.ndim == 4 and len(row) == 1 else row
        if image.ndim == 2:
            layouts += [image[None, None], image[None, ..., None]]
        elif image.ndim == 3:
            # Only a fixed count of channels shows which way round an image is.
            layouts += [np.moveaxis(image, 2, 0)[None]] if wanted[1] in (1, 3, 4) else []
            layouts += [np.moveaxis(image, 0, 2)[None]] if wanted[3] in (1, 3, 4) else []
    elif row.ndim == 0:
        layouts.append(row.reshape(1, 1))
    return next((each for each in layouts if shape_fits(each.shape, one)), None)


def _fit(array: Array, spec: TensorSpec, origin: str) -> Array:
    shaped = fit_shape(array, spec)
    if shaped is None:
        raise InputError(
            f"A sample in {origin} has shape {format_shape(array.shape)} for the input "
            f"{spec.name!r}, which takes {format_shape(spec.shape)}. Give samples of that shape, "
            "one in each row."
        )
    return _fit_type(shaped, spec, origin)


def _fit_type(array: Array, spec: TensorSpec, origin: str) -> Array:
    """Cast to the input's type. Integers for a float input are refused: they may be raw pixels."""
    found = array.dtype.kind
    if spec.dtype == "str" and found in "US":
        return array.astype(str).astype(object)
    wanted = "U" if spec.dtype == "str" else np.dtype(spec.dtype).kind
    if found != wanted and not (found in "biu" and wanted in "biu"):
        fix = f"Convert them to {spec.dtype} as the model expects them."
        if array.dtype == np.uint8 and array.ndim == 4:
            fix = "If they are pixels, say how to prepare them: --preprocess, or --fit and --scale."
        elif found in "iu" and wanted == "f" and array.ndim == 4:
            fix = f"Give pixels as uint8 from 0 to 255, or as {spec.dtype} that is prepared."
        raise InputError(f"{origin} has {array.dtype} values for the input {spec}. {fix}")
    with np.errstate(over="ignore"):
        fitted = np.asarray(array, spec.dtype, order="C")
    if wanted == "f" and (np.isnan(array).any() or (np.isinf(fitted) != np.isinf(array)).any()):
        raise InputError(
            f"{origin} has NaN, or values beyond {spec.dtype}, for the input {spec.name!r}. "
            "Remove those samples."
        )
    if wanted in "biu" and (fitted != array).any():
        raise InputError(
            f"{origin} has values that do not fit the input {spec}. Check the samples."
        )
    return fitted
