"""The inputs that a build runs: read, fitted to the model, and split by their use."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from host_tools.cache.steps import Cache
from host_tools.graph.checking.synthetic import synthetic_inputs
from host_tools.graph.checking.synthetic_shapes import Shapes, shape_guesses
from host_tools.samples.arrays import fit_row, fit_type, wrong_shape
from host_tools.samples.images import UNUSED_ORDER, SampleImages
from host_tools.samples.options import SampleOptions
from host_tools.samples.preprocessing import find_preparation
from host_tools.samples.sources import SampleRow, find_rows, is_pixels
from sdk.base.progress import Progress, ignore_progress
from sdk.bundle.tensor_file import TensorFile
from sdk.errors import InputError
from sdk.interface import Array, Interface, Preparation, Tensors, TensorSpec
from sdk.limits import MAX_SAMPLES

SYNTHETIC_SAMPLES = 8
# Ranges settle within about this many; every further sample is worth more as a judge.
MAX_CALIBRATION_SAMPLES = 128
_CALIBRATION_SHARE = 0.25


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
    # How images become the model's input, if the options or the model say so.
    preparation: Preparation | None = None
    # Each makes synthetic feeds of other sizes, for a model that does not take these.
    other_sizes: Sequence[Callable[[], TensorFile]] = ()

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
    options: SampleOptions,
    interface: Interface,
    folder: Path,
    cache: Cache | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
    progress: Progress = ignore_progress,
) -> Samples:
    """Write the samples to a file in `folder`. If `options` names none, they are seeded noise.

    Preprocessing in `options` overrides that of `interface`. The model's `metadata` may give the
    size of the noise.
    """
    preparation = find_preparation(options, interface.inputs) or interface.preparation
    if preparation is not None:
        progress(f"Preparing images: {preparation}")
    interface = replace(interface, preparation=preparation)
    source, channels = options.get("samples"), options.get("sample_channels")
    path = folder / "samples"
    if source is None:
        likeliest, *others = (
            partial(_write_noise, interface.inputs, shapes, folder / f"synthetic-{number}")
            for number, shapes in enumerate(shape_guesses(interface.inputs, metadata))
        )
        return Samples(likeliest(), synthetic=True, preparation=preparation, other_sizes=others)
    rows = find_rows(source, interface, folder)
    if channels and (interface.preparation is None or rows.pictures):
        raise InputError(UNUSED_ORDER)
    if not rows.length:
        raise InputError("There are no samples: the arrays have no rows. Check --samples.")
    chosen = np.linspace(0, rows.length - 1, min(rows.length, MAX_SAMPLES)).round().astype(int)
    notes = rows.notes
    if rows.length > MAX_SAMPLES:
        notes += (f"{MAX_SAMPLES} of the {rows.length} samples are used, spread evenly",)
    # Arrays are as quick to read as a cached copy of them; images are not.
    pictures = [rows.pictures[index] for index in chosen] if rows.pictures else None
    feeds, labels, remarks = (cache or Cache()).step(
        lambda: _write_feeds(map(rows.read, chosen), interface, channels, path),
        tuple[TensorFile, list[Any], list[str]],
        given=pictures and ("prepare", pictures, interface.inputs, interface.preparation),
        into=folder,
        title=f"Reading {len(chosen)} images" if pictures else "",
    )
    return Samples(
        feeds, _all_or_none(labels), False, (*notes, *remarks), rows.guessed_classes, preparation
    )


def _write_noise(inputs: Sequence[TensorSpec], shapes: Shapes, path: Path) -> TensorFile:
    return TensorFile.write(path, synthetic_inputs(inputs, SYNTHETIC_SAMPLES, shapes=shapes))


def _write_feeds(
    rows: Iterable[SampleRow], interface: Interface, channels: str | None, path: Path
) -> tuple[TensorFile, list[Any], list[str]]:
    """The feeds, the label of each, and notes."""
    labels: list[Any] = []
    notes: list[str] = []
    images = SampleImages(interface.preparation, channels) if interface.preparation else None

    def batches() -> Iterator[Tensors]:
        waiting: list[tuple[Tensors, Any]] = []
        for row in rows:
            waiting.append((_fit(row, interface, images), row.label))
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
    if images:
        images.check()
    return file, labels, notes


def _fit(row: SampleRow, interface: Interface, images: SampleImages | None) -> Tensors:
    feed, preparation = {}, interface.preparation
    for spec in interface.inputs:
        array = row.arrays[spec.name]
        is_raw = is_pixels(array, spec, preparation)
        if images and is_raw:
            array = images.prepare(row, spec.dtype)
        fitted = fit_row(array, spec)
        if fitted is None:
            raise wrong_shape(
                f"A sample in {row.origin.replace('The ', 'the ', 1)}", array.shape, spec
            )
        feed[spec.name] = fit_type(fitted, spec, row.origin)
        if images and preparation and spec.name == preparation.input and not is_raw:
            images.accept(row, feed[spec.name])
    return feed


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
