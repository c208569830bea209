"""Decides how sound becomes a model's input: its rate, its scale, and the chunks it is cut into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from host_tools.graph.checking.synthetic_shapes import SAMPLE_RATE_NAME
from host_tools.samples.audio.files import Recording
from host_tools.samples.options import SampleOptions
from sdk.errors import InputError
from sdk.interface import Array, Interface, TensorSpec
from sdk.limits import MAX_AUDIO_RATE

# Speech models are trained on at most this many seconds at a time.
_LONGEST_SECONDS = 30
_INT16_SCALE = 32768
# Silero VAD's files leave its chunk and context open. They are known by their inputs.
_SILERO_INPUTS = {"input", "state", "sr"}
_SILERO_CHUNKS = {8000: (256, 32), 16000: (512, 64)}


@dataclass(frozen=True)
class Chunking:
    input: TensorSpec
    # The input's axis for time, and the size of its axis for channels.
    axis: int
    channels: int
    rate: int
    # The inputs that are told the rate.
    rate_inputs: tuple[TensorSpec, ...]
    # The value of full scale.
    scale: float
    # The new values in each call, and how many of those before them come first.
    chunk: int
    context: int
    # If not, a file or the end of one may be shorter than `chunk`.
    is_fixed: bool

    def count(self, frames: int) -> int:
        """Return how many chunks a file gives. What is left over at its end is not used."""
        return max(1, frames // self.chunk)

    def cut(self, sound: Array, index: int) -> Array:
        """Return one chunk of (frames, channels) as the input. Silence surrounds the sound."""
        start, end = index * self.chunk - self.context, (index + 1) * self.chunk
        values = sound[max(start, 0) : end]
        if values.shape[1] != self.channels:
            values = values.mean(axis=1, keepdims=True).repeat(self.channels, axis=1)
        after = max(end - len(sound), 0) if self.is_fixed else 0
        values = np.pad(values, ((max(-start, 0), after), (0, 0))) * np.float32(self.scale)
        if np.dtype(self.input.dtype).kind == "i":
            limits = np.iinfo(self.input.dtype)
            values = np.rint(values, dtype=np.float64).clip(limits.min, limits.max)
        rank = len(self.input.shape or ())
        batch: Array = (values if self.axis == 1 else values.T).astype(self.input.dtype)[None]
        return batch if rank == 3 else batch.reshape((1, -1) if rank == 2 else -1)

    def __str__(self) -> str:
        cut = f"chunks of {self.chunk} values" if self.is_fixed else "one sample for each file"
        cut += f" after {self.context} of context" if self.context else ""
        cut += "" if self.is_fixed else f" or {_LONGEST_SECONDS} s"
        channels = "mono" if self.channels == 1 else "stereo"
        return f"{self.rate} Hz, {channels}, from -{self.scale:g} to {self.scale:g}, {cut}"


def find_chunking(
    options: SampleOptions,
    interface: Interface,
    metadata: Mapping[str, str],
    recordings: Sequence[Recording],
) -> Chunking:
    rate_inputs = tuple(spec for spec in interface.plain_inputs if _is_rate(spec.name))
    spec = _sound_input([spec for spec in interface.plain_inputs if spec not in rate_inputs])
    axis, channels = _axes(spec)
    rate = stated_rate(options, interface, metadata) or _common_rate(recordings)
    length = (spec.shape or ())[axis]
    fixed = length if isinstance(length, int) else None
    chunk, context = options.get("audio_chunk"), options.get("audio_context")
    if chunk is None and context is None and _is_silero(interface):
        chunk, context = _silero_chunk(rate, fixed)
    if fixed is not None:
        chunk = fixed - (context or 0) if chunk is None else chunk
        context = fixed - chunk if context is None else context
        if chunk < 1 or context < 0 or chunk + context != fixed:
            raise InputError(
                f"The input is {spec}, so --audio-chunk and --audio-context must add up to {fixed}."
            )
    elif chunk is None and (context or interface.state):
        raise InputError(
            f"Input {spec} has a free length. Say how many new values each call gets, as in "
            "--audio-chunk 512"
        )
    scale = options.get("audio_scale") or (_INT16_SCALE if spec.dtype == "int16" else 1)
    if np.dtype(spec.dtype).kind == "i" and scale < 127:
        raise InputError(
            f"Input {spec} takes integers. Give the value of full scale, as in --audio-scale 32768"
        )
    length = chunk or _LONGEST_SECONDS * rate
    return Chunking(
        spec, axis, channels, rate, rate_inputs, scale, length, context or 0, chunk is not None
    )


def stated_rate(
    options: SampleOptions, interface: Interface, metadata: Mapping[str, str]
) -> int | None:
    """Return the rate that a pinned input, the options or the model's metadata give."""
    given = options.get("audio_rate")
    for pinned in (each for each in interface.pinned if _is_rate(each.name)):
        rate = pinned.values[0]
        if isinstance(rate, str) or not 1 <= rate <= MAX_AUDIO_RATE:
            raise InputError(f"{pinned} is not a sample rate in Hz. Correct --set.")
        if given not in (None, rate):
            raise InputError(f"--audio-rate is {given}, but {pinned} is set. Leave the first out.")
        return int(rate)
    recorded = (text for key, text in metadata.items() if _is_rate(key) and text.isdecimal())
    return given or next((int(x) for x in recorded if 0 < int(x[:9]) <= MAX_AUDIO_RATE), None)


def _common_rate(recordings: Sequence[Recording]) -> int:
    first = recordings[0]
    for other in recordings:
        if other.rate != first.rate:
            raise InputError(
                f"'{first.path}' has {first.rate} Hz and '{other.path}' has {other.rate} Hz. Give "
                "the rate that the model takes, as in --audio-rate 16000, and they are resampled."
            )
    return first.rate


def _is_rate(name: str) -> bool:
    return SAMPLE_RATE_NAME.search(name.lower()) is not None


def _is_silero(interface: Interface) -> bool:
    names = {spec.name for spec in interface.inputs} | {each.name for each in interface.pinned}
    return names | {each.input for each in interface.state} == _SILERO_INPUTS


def _silero_chunk(rate: int, fixed: int | None) -> tuple[int | None, int | None]:
    if rate not in _SILERO_CHUNKS:
        raise InputError(
            f"The sound has {rate} Hz, and a model with Silero VAD's inputs takes 8000 or 16000. "
            "Add --set sr=16000, and it is resampled. For another model, give --audio-chunk."
        )
    return _SILERO_CHUNKS[rate] if fixed in (None, sum(_SILERO_CHUNKS[rate])) else (None, None)


def _sound_input(inputs: Sequence[TensorSpec]) -> TensorSpec:
    if len(inputs) != 1:
        raise InputError(
            "WAV files fill one input and its sample rate, and this model takes "
            f"{'; '.join(map(str, inputs)) or 'no other'}. Pin each constant input with --set, "
            "name any state with --state if the command has it, or give the samples as .npz."
        )
    return inputs[0]


def _axes(spec: TensorSpec) -> tuple[int, int]:
    """Return the axis for time, and the number of channels."""
    shape = spec.shape or ()
    if spec.dtype.startswith(("float", "int")):
        if len(shape) in (1, 2) and shape[-1] not in (1, 2):
            return len(shape) - 1, 1
        for time, channels in ((2, 1), (1, 2)) if len(shape) == 3 else ():
            if shape[channels] in (1, 2) and shape[time] not in (1, 2):
                return time, int(shape[channels])
    raise InputError(
        f"Input {spec} does not take raw sound, which has a shape such as (batch, length) or "
        "(batch, 1, length). If it takes features, such as a spectrogram, give those as .npz."
    )
