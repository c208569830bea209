"""Prints when someone speaks in a WAV file of 16-bit mono sound at 16 kHz.

python segments.py talk.wav
"""

import sys
import wave
from typing import Iterable, Iterator, Tuple

import numpy as np

import sdk

RATE = 16000
# Each call takes 512 new values, after the last 64 of the call before.
CHUNK, CONTEXT = 512, 64
# Speech starts at the first probability, and ends after a pause under the second.
STARTS, ENDS, PAUSE_SECONDS = 0.5, 0.35, 0.2


def chunks(path: str) -> Iterator[np.ndarray]:
    with wave.open(path) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            raise wave.Error("it is not 16-bit mono sound at 16 kHz")
        window = np.zeros(CONTEXT, np.float32)
        while data := file.readframes(CHUNK):
            sound = np.frombuffer(data, "<i2", len(data) // 2).astype(np.float32) / 32768
            window = np.concatenate([window[-CONTEXT:], np.pad(sound, (0, CHUNK - len(sound)))])
            yield window[None]


def segments(probabilities: Iterable[float]) -> Iterator[Tuple[float, float]]:
    """Yield the start and the end of each stretch of speech, in seconds."""
    start = end = None
    for step, probability in enumerate(probabilities):
        now = step * CHUNK / RATE
        if probability >= (STARTS if start is None else ENDS):
            start, end = now if start is None else start, now + CHUNK / RATE
        elif start is not None and now - end >= PAUSE_SECONDS:
            yield start, end
            start = None
    if start is not None:
        yield start, end


def main(path: str) -> None:
    with sdk.load("vad").stream() as stream:
        for start, end in segments(stream.infer(chunk).item() for chunk in chunks(path)):
            print(f"{start:.2f} to {end:.2f} s")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        main(sys.argv[1])
    except (wave.Error, EOFError) as error:
        fix = "ffmpeg -i FILE -ar 16000 -ac 1 talk.wav"
        sys.exit(f"Cannot read {sys.argv[1]}: {str(error) or 'it is cut short'}. Convert it: {fix}")
    except (sdk.EdgeError, OSError) as error:
        sys.exit(str(error))
