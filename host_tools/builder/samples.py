"""The inputs that a build runs: read, fitted to the model, and split by their use."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from host_tools.builder.arrays import fit_row, fit_type, wrong_shape
from host_tools.builder.cache import Cache
from host_tools.builder.options import PathLike
from host_tools.builder.preparation import implied_range
from host_tools.builder.sample_sources import Row, find_rows, is_pixels
from host_tools.graph.synthetic import synthetic_inputs
from sdk.accuracy.tensor_file import TensorFile
from sdk.errors import InputError
from sdk.images import prepare_image
from sdk.interface import Array, Interface, Preparation, Tensors, TensorSpec
from sdk.limits import MAX_SAMPLES

SYNTHETIC_SAMPLES = 8
# Ranges settle within about this many; every further sample is worth more as a judge.
MAX_CALIBRATION_SAMPLES = 128
_CALIBRATION_SHARE = 0.25
# What full white becomes when a 16-bit file holds 14-bit data.
_DARK = 64


@dataclass(frozen=True)
class Samples:
    # Each is ready to feed.
    feeds: TensorFile
    # One entry for each feed.
    labels: Sequence[Array] | None = None
    synthetic: bool = False
    notes: tuple[str, ...] = ()
    # How many sub-folders there are, where only their order gave the labels.
    guessed_classes: int = 0

    def split(self, calibrate: bool) -> tuple[list[int], list[int]]:
        """Indices of the samples that calibrate, and of the others, which judge."""
        count = len(self.feeds)
        if self.synthetic or not calibrate or count < 2:
            return [], list(range(count))
        # Samples often come sorted by class. This generator's sequence is frozen for good.
        order = np.random.RandomState(0).permutation(count).tolist()
        cut = min(MAX_CALIBRATION_SAMPLES, max(1, int(count * _CALIBRATION_SHARE)))
        return sorted(order[:cut]), sorted(order[cut:])


def load_samples(
    source: PathLike | Mapping[str, Any] | None,
    interface: Interface,
    folder: Path,
    cache: Cache | None = None,
) -> Samples:
    """Write the samples to a file in `folder`. Without a `source`, they are seeded noise."""
    path = folder / "samples"
    if source is None:
        noise = synthetic_inputs(interface.inputs, SYNTHETIC_SAMPLES)
        return Samples(TensorFile.write(path, noise), synthetic=True)
    rows = find_rows(source, interface, folder)
    if not rows.length:
        raise InputError("There are no samples: the arrays have no rows. Check --samples.")
    chosen = np.linspace(0, rows.length - 1, min(rows.length, MAX_SAMPLES)).round().astype(int)
    notes = rows.notes
    if rows.length > MAX_SAMPLES:
        notes += (f"{MAX_SAMPLES} of the {rows.length} samples are used, spread evenly",)
    # Arrays are as quick to read as a cached copy of them; images are not.
    pictures = [rows.pictures[index] for index in chosen] if rows.pictures else None
    feeds, labels, remarks = (cache or Cache()).step(
        lambda: _write_feeds(map(rows.read, chosen), interface, path),
        tuple[TensorFile, list[Any], list[str]],
        given=pictures and ("prepare", pictures, interface.inputs, interface.preparation),
        into=folder,
        title=f"Reading {len(chosen)} images" if pictures else "",
    )
    return Samples(feeds, _all_or_none(labels), False, (*notes, *remarks), rows.guessed_classes)


def _write_feeds(
    rows: Iterable[Row], interface: Interface, path: Path
) -> tuple[TensorFile, list[Any], list[str]]:
    """The feeds, the label of each, and notes."""
    labels: list[Any] = []
    notes: list[str] = []
    peaks: list[int] = []

    def batches() -> Iterator[Tensors]:
        waiting: list[tuple[Tensors, Any]] = []
        for row in rows:
            waiting.append((_fit(row, interface), row.label))
            peaks.extend(
                int(row.arrays[spec.name].max())
                for spec in interface.inputs
                if is_pixels(row.arrays[spec.name], spec, interface.preparation)
            )
            size = _rows_in_a_batch(waiting[0][0], interface.inputs)
            if len(waiting) == size:
                labels.append(row.label if size == 1 else [label for _, label in waiting])
                yield _join([feed for feed, _ in waiting], interface.inputs, row.origin)
                waiting = []
        if waiting and not labels:
            raise InputError(f"The model takes batches of {size}. Give at least that many samples.")
        if waiting:
            notes.append(f"the last {len(waiting)} samples do not fill a batch, and are not used")

    file = TensorFile.write(path, batches())
    if peaks and max(peaks) <= _DARK:
        notes.append(
            f"no pixel of the images is above {max(peaks)} of 255; if they hold 10 to 14 bits in "
            "16-bit files, scale them as the app scales its frames"
        )
    elif interface.preparation is not None:
        notes += _range_warning(file, interface.preparation)
    return file, labels, notes


def _fit(row: Row, interface: Interface) -> Tensors:
    feed = {}
    for spec in interface.inputs:
        array = row.arrays[spec.name]
        if interface.preparation and is_pixels(array, spec, interface.preparation):
            array = prepare_image(_channels_last(array), interface.preparation, spec.dtype)
        fitted = fit_row(array, spec)
        if fitted is None:
            raise wrong_shape(
                f"A sample in {row.origin.replace('The ', 'the ', 1)}", array.shape, spec
            )
        feed[spec.name] = fit_type(fitted, spec, row.origin)
    return feed


def _channels_last(pixels: Array) -> Array:
    image = pixels[0] if pixels.ndim == 4 and len(pixels) == 1 else pixels
    is_planar = image.ndim == 3 and len(image) in (1, 3) and image.shape[2] not in (1, 3, 4)
    return np.moveaxis(image, 0, 2) if is_planar else image


def _rows_in_a_batch(feed: Tensors, inputs: Sequence[TensorSpec]) -> int:
    """More than 1 where the model's batch is fixed and a sample is only one row of it."""
    fixed = {spec.name: spec.shape[0] for spec in inputs if spec.shape}
    short = [n for name, n in fixed.items() if isinstance(n, int) and n != len(feed[name])]
    return max(short, default=1)


def _join(feeds: list[Tensors], inputs: Sequence[TensorSpec], origin: str) -> Tensors:
    if len(feeds) == 1:
        return feeds[0]
    joined = dict(feeds[0])
    for spec in inputs:
        parts = [feed[spec.name] for feed in feeds]
        if spec.shape and spec.shape[0] != len(parts[0]):
            if len({part.shape for part in parts}) > 1:
                raise InputError(f"{origin} has samples of several sizes for one batch of {spec}.")
            joined[spec.name] = np.concatenate(parts)
    return joined


def _all_or_none(labels: list[Any]) -> list[Array] | None:
    arrays = [np.array(label) for label in labels]
    lacking = [array.dtype == object and None in array.ravel().tolist() for array in arrays]
    if any(lacking) and not all(lacking):
        raise InputError(f"{sum(lacking)} samples have no label. Label all of them, or none.")
    return None if any(lacking) else arrays


def _range_warning(feeds: TensorFile, preparation: Preparation) -> list[str]:
    images = (feed[preparation.input] for feed in feeds)
    ends = np.array([(image.min(), image.max()) for image in images], float)
    low, high = ends.min(), ends.max()
    least, most = implied_range(preparation)
    span = most - least
    if least - span / 4 <= low and high <= most + span / 4 and high - low >= span / 50:
        return []
    return [
        f"the samples run from {low:.3g} to {high:.3g}, and the preparation gives {least:.3g} to "
        f"{most:.3g}; float samples must be prepared already"
    ]
