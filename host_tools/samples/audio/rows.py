"""Gives the chunks of sound files as rows, file by file and in order."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from host_tools.samples.audio.chunking import Chunking, find_chunking, stated_rate
from host_tools.samples.audio.files import Recording, open_recording, read_sound
from host_tools.samples.labels import Classes
from host_tools.samples.options import SampleOptions
from host_tools.samples.row import SampleRow, SampleRows, as_ranges, within_limit
from sdk.interface import Array, Interface


def sound_rows(
    files: Sequence[Path],
    classes: Classes,
    options: SampleOptions,
    interface: Interface,
    metadata: Mapping[str, str],
) -> SampleRows:
    recordings = [open_recording(path) for path in files]
    chunking = find_chunking(options, interface, metadata, recordings)
    counts = [chunking.count(each.frames_at(chunking.rate)) for each in recordings]
    kept = within_limit(counts)
    numbers, starts = list(kept), [0, *accumulate(kept.values())]
    constants = {
        spec.name: np.full([1] * len(spec.shape or ()), chunking.rate, spec.dtype)
        for spec in chunking.rate_inputs
    }

    @lru_cache(maxsize=1)
    def sound_of(number: int) -> Array:
        return read_sound(recordings[number], chunking.rate, kept[number] * chunking.chunk)

    def read(index: int) -> SampleRow:
        position = bisect_right(starts, index) - 1
        number, place = numbers[position], int(index) - starts[position]
        arrays = {chunking.input.name: chunking.cut(sound_of(number), place), **constants}
        label = classes.numbers[number] if classes.numbers else None
        return SampleRow(f"'{files[number]}'", arrays, label, place)

    is_rate_stated = stated_rate(options, interface, metadata) or chunking.rate_inputs
    notes = [_how(chunking, options, bool(is_rate_stated)), *_changes(recordings, chunking)]
    if starts[-1] < sum(counts):
        notes.append(
            f"{starts[-1]} of the {sum(counts)} chunks are used, from the start of {len(kept)} of "
            f"the {len(files)} files"
        )
    sequences = as_ranges(kept.values())
    remarks = (*notes, *classes.notes)
    return SampleRows(starts[-1], read, remarks, (), classes.guessed, sequences, is_sound=True)


def _how(chunking: Chunking, options: SampleOptions, is_rate_stated: bool) -> str:
    """Say how the sound is given, and how to correct whatever the model could not confirm."""
    fixes = [] if is_rate_stated else ["another rate, add --audio-rate"]
    if chunking.scale == 1 and options.get("audio_scale") is None:
        fixes.append("floats on the scale of int16, add --audio-scale 32768")
    advice = f". If the model takes {'; if '.join(fixes)}" if fixes else ""
    return f"the sound is given as {chunking}{advice}"


def _changes(recordings: Sequence[Recording], chunking: Chunking) -> list[str]:
    rate, chunk = chunking.rate, chunking.chunk
    changes = {
        f"resampled down to {rate} Hz": sum(each.rate > rate for each in recordings),
        f"resampled up to {rate} Hz, and lack its higher tones": sum(
            each.rate < rate for each in recordings
        ),
        "shorter than a chunk, and padded with silence": sum(
            chunking.is_fixed and each.frames_at(rate) < chunk for each in recordings
        ),
    }
    return [f"{count} of the files are {how}" for how, count in changes.items() if count]
