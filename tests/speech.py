"""Spoken sentences from espeak-ng, with pauses between them whose times are known."""

import io
import subprocess

import numpy as np
import soundfile
import soxr

from tests.tools import program

RATE = 16000
_SENTENCES = (
    "The parcel is waiting at the second gate",
    "Please turn off the conveyor before you open it",
    "How many boxes are left on the shelf",
    "A blue truck arrived early this morning",
    "Nobody has checked the water level since Monday",
)
_VOICES = ("en-us", "en-gb+f3", "en-us+m3", "en-gb+f2")


def write_talk(path, seed, sentences=3):
    """Write a WAV file of speech in a little noise. Gives each sentence's start and end."""
    random, parts, spans = np.random.RandomState(seed), [], []
    for _ in range(sentences):
        voice, text = random.choice(_VOICES), random.choice(_SENTENCES)
        command = [program("espeak-ng"), "--stdout", "-v", voice, text]
        spoken = subprocess.run(command, capture_output=True, check=True).stdout
        sound, rate = soundfile.read(io.BytesIO(spoken))
        sound = soxr.resample(np.trim_zeros(sound), rate, RATE) * random.uniform(0.2, 0.9)
        parts += [np.zeros(int(random.uniform(1, 2) * RATE)), sound]
        end = sum(map(len, parts))
        spans.append(((end - len(sound)) / RATE, end / RATE))
    whole = np.concatenate([*parts, np.zeros(RATE)])
    soundfile.write(path, whole + random.normal(0, random.uniform(0.001, 0.01), len(whole)), RATE)
    return spans
