"""Loads the user's samples in four steps: read, fit, batch and write.

`sources` reads one row at a time, `fitting` gives it the model's shapes and types, and `batching`
joins rows where the model's batch is fixed. The feeds go to a file, so memory does not grow.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from host_tools.base.options import flag
from host_tools.cache.steps import Cache
from host_tools.graph.checking.synthetic import synthetic_inputs
from host_tools.graph.checking.synthetic_shapes import Shapes, shape_guesses
from host_tools.samples.batching import Batcher
from host_tools.samples.fitting import Fitter
from host_tools.samples.images.preparing import UNUSED_ORDER
from host_tools.samples.images.preprocessing import find_preparation
from host_tools.samples.images.sizes import Trial, sized_inputs
from host_tools.samples.options import AUDIO_OPTIONS, SampleOptions, has_samples
from host_tools.samples.pinned import apart_from_pinned
from host_tools.samples.row import SampleRow
from host_tools.samples.sequences import find_sequences
from host_tools.samples.sources import find_rows
from sdk.base.progress import Progress, ignore_progress
from sdk.bundle.tensor_file import TensorFile
from sdk.errors import InputError
from sdk.interface import Array, Interface, Preparation, Tensors, TensorSpec
from sdk.limits import MAX_SAMPLES

SYNTHETIC_SAMPLES = 8
_SYNTHETIC_FRAME = (240, 320)
# Ranges settle within about this many samples, so the rest are better spent on the accuracy check.
MAX_CALIBRATION_SAMPLES = 128
_CALIBRATION_SHARE = 0.25


@dataclass(frozen=True)
class Samples:
    # Each feed has the shapes and types of the model's inputs.
    feeds: TensorFile
    # One entry for each feed.
    labels: Sequence[Array] | None = None
    synthetic: bool = False
    notes: tuple[str, ...] = ()
    # How many sub-folders there are, where only their order gave the labels.
    guessed_classes: int = 0
    # How images become the model's input, if the options or the model say so.
    preparation: Preparation | None = None
    # Each function makes synthetic feeds of other sizes, in case the model refuses `feeds`.
    other_sizes: Sequence[Callable[[], TensorFile]] = ()
    # For sound or a model with a state, the indices of each sequence's feeds.
    sequences: tuple[range, ...] = ()

    def split(self, calibrate: bool) -> tuple[list[int], list[int]]:
        """Return the indices of the calibration samples, and of those for the accuracy check."""
        count = len(self.feeds)
        if self.synthetic or not calibrate or count < 2:
            return [], list(range(count))
        # Samples often come sorted by class. RandomState's sequence is the same in every numpy.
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
    trial: Trial | None = None,
    progress: Progress = ignore_progress,
) -> Samples:
    """Write the samples to a file in `folder`. If `options` names none, they are seeded noise.

    Preprocessing in `options` overrides that of `interface`. The model's `metadata` may give the
    size of images and of the noise. With a `trial`, the sizes that the model takes are tried out.
    """
    stated = find_preparation(options, interface.inputs, metadata, trial)
    preparation = stated or interface.preparation
    if preparation is not None:
        progress(f"Preparing images: {preparation}")
    interface = replace(interface, preparation=preparation)
    interface, constants = apart_from_pinned(interface, options.get("set", {}))
    if not has_samples(options):
        return _synthetic_samples(interface, constants, metadata, folder)
    if interface.state:
        rows, interface = find_sequences(options, interface, metadata or {}, folder)
    else:
        rows = find_rows(options, interface, metadata or {}, folder)
    for name in () if rows.is_sound else AUDIO_OPTIONS:
        if options.get(name) is not None:
            raise InputError(f"{flag(name)} has no effect: it is for WAV files. Leave it out.")
    channels = options.get("sample_channels")
    if channels and (preparation is None or rows.pictures):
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
        lambda: _write_feeds(
            map(rows.read, chosen), interface, constants, channels, folder / "samples"
        ),
        tuple[TensorFile, list[Any], list[str]],
        given=pictures and ("prepare", pictures, interface.inputs, preparation, constants),
        into=folder,
        title=f"Reading {len(chosen)} images" if pictures else "",
    )
    # A fixed batch joins several rows into one feed, across the ends of sequences.
    is_joined = interface.state and len(feeds) != rows.length
    return Samples(
        feeds,
        _all_or_none(labels),
        False,
        (*notes, *remarks),
        rows.guessed_classes,
        preparation,
        sequences=(range(len(feeds)),) if is_joined else rows.sequences,
    )


def _synthetic_samples(
    interface: Interface, constants: Tensors, metadata: Mapping[str, str] | None, folder: Path
) -> Samples:
    inputs = interface.inputs
    if interface.preparation is not None:
        sized = interface.preparation.for_frame(*_SYNTHETIC_FRAME)
        inputs = sized_inputs(inputs, sized, sized.height, sized.width)
    likeliest, *others = (
        partial(_write_noise, inputs, constants, shapes, folder / f"synthetic-{number}")
        for number, shapes in enumerate(shape_guesses(inputs, metadata))
    )
    return Samples(
        likeliest(), synthetic=True, preparation=interface.preparation, other_sizes=others
    )


def _write_noise(
    inputs: Sequence[TensorSpec], constants: Tensors, shapes: Shapes, path: Path
) -> TensorFile:
    noise = synthetic_inputs(inputs, SYNTHETIC_SAMPLES, shapes=shapes)
    return TensorFile.write(path, (feed | constants for feed in noise))


def _write_feeds(
    rows: Iterable[SampleRow],
    interface: Interface,
    constants: Tensors,
    channels: str | None,
    path: Path,
) -> tuple[TensorFile, list[Any], list[str]]:
    """Write the feeds to `path`. Return them, the label of each, and any notes."""
    fitter, batcher = Fitter(interface, channels), Batcher(interface.inputs)
    batches = batcher.batches(map(fitter.fit, rows))
    feeds = TensorFile.write(path, (feed | constants for feed in batches))
    fitter.check()
    return feeds, batcher.labels, batcher.notes


def _all_or_none(labels: list[Any]) -> list[Array] | None:
    arrays = [np.array(label) for label in labels]
    lacking = [array.dtype == object and None in array.ravel().tolist() for array in arrays]
    if any(lacking) and not all(lacking):
        raise InputError(f"{sum(lacking)} samples have no label. Label all of them, or none.")
    return None if any(lacking) else arrays
