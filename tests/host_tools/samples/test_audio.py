"""WAV files as samples."""

import struct
import wave

import numpy as np
import pytest
import soundfile

from host_tools.samples import row
from host_tools.samples.loading import load_samples
from host_tools.samples.options import check_sample_options
from sdk.errors import InputError
from sdk.interface import Interface, PinnedInput, TensorSpec

RATE = 16000
SR = TensorSpec("sr", "int64", ())


def tone(frames, rate=RATE, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(frames) / rate)


def write(path, sound, rate=RATE, **how):
    path.parent.mkdir(exist_ok=True, parents=True)
    soundfile.write(path, sound, rate, **{"format": "WAV", "subtype": "FLOAT", **how})
    return path


def pinned(rate):
    return (PinnedInput("sr", "int64", (), (rate,)),)


@pytest.fixture
def load(tmp_path_factory):
    def load(samples, shape=(1, 400), dtype="float32", others=(), pins=(), **options):
        options["samples"] = samples
        check_sample_options(options)
        interface = Interface((TensorSpec("x", dtype, shape), *others), (), pinned=pins)
        return load_samples(options, interface, tmp_path_factory.mktemp("scratch"))

    return load


def joined(samples):
    return np.concatenate([feed["x"].ravel() for feed in samples.feeds])


@pytest.mark.parametrize("kind", ["WAV", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_every_encoding_gives_the_same_sound(load, tmp_path, kind, subtype):
    stereo = np.stack([tone(1300) * 1.5, tone(1300) * 0.5], axis=1)
    path = write(tmp_path / "A.WAV", stereo, format=kind, subtype=subtype)
    step = 1 / 128 if subtype == "PCM_U8" else 1e-4
    np.testing.assert_allclose(joined(load(path)), tone(1200), atol=step)


@pytest.mark.parametrize(
    ("riff", "data"), [(0xFFFFFFFF, 0xFFFFFFFF), (0x7FFFF024, 0x7FFFF000), (8, 0), (0, 0), (36, 0)]
)
def test_a_streamed_header_needs_no_length(load, tmp_path, riff, data):
    path, values = tmp_path / "a.wav", (tone(800) * 32768).astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(values.tobytes())
    whole = path.read_bytes()
    header = b"RIFF" + struct.pack("<I", riff) + whole[8:40] + struct.pack("<I", data)
    path.write_bytes(header + whole[44:])
    np.testing.assert_array_equal(joined(load(path, dtype="int16")), values)


def test_a_cut_file_gives_what_it_holds_and_an_empty_one_is_named(load, tmp_path):
    path = write(tmp_path / "a.wav", tone(1600), subtype="PCM_16")
    whole = path.read_bytes()
    path.write_bytes(whole[:1745])
    np.testing.assert_allclose(joined(load(path)), tone(800), atol=1e-4)
    for damaged in (b"", whole[:20], whole[:44], whole[:40] + bytes(4) + whole[44:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"a\.wav.*Remove"):
            load(tmp_path)


def test_chunks_keep_their_file_order_context_and_label(load, tmp_path):
    ramp = np.arange(1, 12) / 16
    write(tmp_path / "0" / "a.wav", ramp)
    write(tmp_path / "1" / "b.wav", ramp[:2])
    (tmp_path / "cover.jpg").touch()
    samples = load(tmp_path, ("batch", "length"), audio_chunk=4, audio_context=2, audio_scale=16)
    assert [feed["x"].tolist() for feed in samples.feeds] == [
        [[0, 0, 1, 2, 3, 4]],
        [[3, 4, 5, 6, 7, 8]],
        [[0, 0, 1, 2, 0, 0]],
    ]
    assert samples.sequences == (range(2), range(2, 3))
    assert [int(label) for label in samples.labels] == [0, 0, 1]


@pytest.mark.parametrize(
    ("shape", "found"),
    [(("n",), (900,)), (("b", 1, "n"), (1, 1, 900)), ((1, 300, 2), (1, 300, 2))],
)
def test_the_input_decides_the_layout(load, tmp_path, shape, found):
    assert load(write(tmp_path / "a.wav", tone(900)), shape).feeds[0]["x"].shape == found


def test_resampling_keeps_the_pitch_and_does_not_alias(load, tmp_path):
    path = write(tmp_path / "a.wav", tone(44100, 44100) + tone(44100, 44100, 12000), 44100)
    for how in ({"audio_rate": RATE}, {"pins": pinned(RATE)}):
        sound = joined(load(path, **how))
        np.testing.assert_allclose(sound[400:-400], tone(RATE)[400:-400], atol=1e-3)


def test_a_rate_that_only_the_files_give_is_said_or_fed(load, tmp_path):
    path = write(tmp_path / "a.wav", tone(800), 8000)
    assert "8000 Hz" in load(path).notes[0] and "--audio-rate" in load(path).notes[0]
    assert load(path, others=[SR]).feeds[0]["sr"] == 8000


def test_too_much_sound_keeps_whole_sequences(load, tmp_path, monkeypatch):
    monkeypatch.setattr(row, "MAX_SAMPLES", 6)
    monkeypatch.setattr(row, "_LEAST_KEPT", 3)
    for name in "abcd":
        write(tmp_path / f"{name}.wav", tone(2000))
    samples = load(tmp_path)
    assert samples.sequences == (range(3), range(3, 6))
    np.testing.assert_allclose(joined(samples), np.tile(tone(1200), 2), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "a.wav' has 16000 Hz and .*b.wav' has 8000 Hz"),
        ({"audio_rate": 16}, "whole number from 200"),
        ({"audio_rate": 8000, "pins": pinned(RATE)}, "sr=16000 is set"),
        ({"audio_rate": RATE, "audio_chunk": 300, "audio_context": 64}, "add up to 400"),
        ({"audio_rate": RATE, "dtype": "int32"}, "--audio-scale"),
        ({"shape": (1, "frames", 80)}, "does not take raw sound"),
        ({"others": [TensorSpec("gain", "float32", ())]}, "--set"),
    ],
)
def test_what_is_unclear_is_refused(load, tmp_path, options, message):
    write(tmp_path / "a.wav", tone(800))
    write(tmp_path / "b.wav", tone(800), 8000)
    with pytest.raises(InputError, match=message):
        load(tmp_path, **options)


def test_floats_on_another_scale_and_unused_options_are_refused(load, tmp_path):
    with pytest.raises(InputError, match="full scale in such a file is 1"):
        load(write(tmp_path / "a.wav", tone(800) * 32768))
    with pytest.raises(InputError, match="--audio-rate has no effect"):
        load({"x": np.zeros((2, 400))}, audio_rate=RATE)
