"""Reads sound files as floats from -1 to 1."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile
import soxr

from sdk.base.text import file_trouble, format_limit
from sdk.errors import InputError
from sdk.interface import Array
from sdk.limits import MAX_AUDIO_RATE, MAX_SAMPLE_BYTES

SUFFIXES = frozenset({".wav", ".wave", ".flac"})
# A mix of floats may overshoot full scale a little. Beyond this, its scale is another one.
_MAX_PEAK = 8
_HEADER_BYTES = 4096


class Recording(NamedTuple):
    path: Path
    rate: int
    frames: int
    channels: int

    def frames_at(self, rate: int) -> int:
        return max(1, self.frames * rate // self.rate)


def open_recording(path: Path) -> Recording:
    """Read a file's header. A file that is cut short has the frames that it still holds."""
    with _opened(path) as file:
        found = Recording(path, file.samplerate, file.frames, file.channels)
    if not found.frames:
        raise InputError(f"'{path}' holds no sound. Remove or replace it.")
    if found.rate > MAX_AUDIO_RATE:
        raise InputError(f"'{path}' claims a rate of {found.rate} Hz. Remove or replace it.")
    return found


def read_sound(recording: Recording, rate: int, frames: int) -> Array:
    """Return up to `frames` frames at `rate`, as float32 of shape (frames, channels)."""
    path = recording.path
    # A second more, so that the resampler's filter has what follows the last frame.
    wanted = min(recording.frames, (frames // rate + 2) * recording.rate)
    if 4 * max(wanted, frames) * recording.channels > MAX_SAMPLE_BYTES:
        raise InputError(
            f"The sound in '{path}' is over the limit of {format_limit(MAX_SAMPLE_BYTES)}. "
            "Cut it into shorter files."
        )
    with _opened(path) as file:
        sound: Array = file.read(wanted, "float32", always_2d=True)
    if not (peak := np.abs(sound).max(initial=0)) <= _MAX_PEAK:
        raise InputError(
            f"'{path}' holds floats up to {peak:g}, and full scale in such a file is 1. Save it "
            "from -1 to 1. If the model takes larger values, add --audio-scale."
        )
    if rate != recording.rate:
        sound = soxr.resample(sound, recording.rate, rate)
    return sound[:frames]


def _with_length(raw: BinaryIO) -> int | mmap.mmap:
    """Return the file, or a view that reads to the end if its recorder left the length at 0."""
    head, end = raw.read(_HEADER_BYTES), raw.seek(0, os.SEEK_END)
    raw.seek(0)
    place = head.find(b"data\0\0\0\0")
    # If the file's own length is right, the header was finished, and what follows is no sound.
    if place < 0 or not head.startswith(b"RIFF") or head[4:8] == _length(end - 8):
        return raw.fileno()
    view = mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_COPY)
    view[4:8], view[place + 4 : place + 8] = _length(end - 8), _length(end - place - 8)
    return view


def _length(size: int) -> bytes:
    return min(size, 0xFFFFFFFF).to_bytes(4, "little")


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with (
            path.open("rb", buffering=0) as raw,
            soundfile.SoundFile(_with_length(raw), closefd=False) as file,
        ):
            yield file
    except OSError as cause:
        raise InputError(file_trouble(cause, "read", path)) from cause
    except soundfile.LibsndfileError as cause:
        why = cause.error_string.rstrip(".")
        raise InputError(f"Cannot read the sound '{path}': {why}. Remove or replace it.") from cause
