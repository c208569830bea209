"""Real speech models deploy without samples, and answer as their originals do."""

import numpy as np
import onnxruntime
import pytest

import host_tools
import sdk
from benchmarks.models.cache import from_hub, from_wheel

pytestmark = pytest.mark.full
RATE = 16000


def voice_like(seconds):
    """A buzz whose pitch and loudness move, in a little noise."""
    time = np.arange(int(seconds * RATE)) / RATE
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(5 * time)) / RATE
    buzz = sum(np.sin(n * phase) / n for n in range(1, 20)) * np.sin(6 * time) ** 2
    return (0.2 * buzz + np.random.default_rng(0).normal(0, 0.003, time.shape)).astype("f")[None]


def deployed(path, **options):
    deployment = host_tools.deploy(path, **options)
    assert deployment.succeeded, deployment.devices
    return sdk.load(deployment.model)


def original(path, feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)[0]


def test_a_piper_voice_speaks_as_the_original_and_never_twice_alike():
    path = from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    model = deployed(path)
    # "Hello world", with a pad after each phoneme.
    phonemes = [1, 20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17]
    ids = np.array([[*(each for phoneme in phonemes for each in (phoneme, 0)), 2]])
    text = {"input": ids, "input_lengths": np.array([ids.shape[1]])}
    calm = {**text, "scales": np.float32([0, 1, 0])}
    np.testing.assert_allclose(model.infer(calm)["output"], original(path, calm), atol=1e-3)

    lively = {**text, "scales": np.float32([0.667, 1, 0])}
    session = onnxruntime.InferenceSession(path)
    ours = np.std(model.infer(lively)["output"] - model.infer(lively)["output"])
    theirs = np.std(session.run(None, lively)[0] - session.run(None, lively)[0])
    assert theirs / 2 < ours < theirs * 2


def test_silero_follows_a_stream_as_its_torchscript_does(tmp_path):
    torch = pytest.importorskip("torch")
    path = tmp_path / "silero_vad.jit"
    path.write_bytes(from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.jit"))
    model, script = deployed(path, shapes={"x": (1, 512)}), torch.jit.load(path)
    state = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in model.inputs[1:]}
    assert sorted(state) == ["context", "state"]
    for window in np.split(voice_like(1.6), 50, axis=1):
        outputs = model.infer({"x": window, **state})
        state = {name: outputs[f"{name}_out"] for name in state}
        wanted = script(torch.tensor(window), RATE).detach()
        np.testing.assert_allclose(outputs["output"], wanted, atol=1e-4)


def test_the_three_models_of_openwakeword_answer_as_a_chain(tmp_path):
    def windows(mel):
        frames = mel.reshape(-1, 32, 1) / 10 + 2
        return np.stack([frames[start : start + 76] for start in range(0, 16 * 8, 8)])

    steps = {
        "melspectrogram": windows,
        "embedding_model": lambda vectors: vectors.reshape(1, 16, 96),
        "alexa_v0.1": lambda score: score,
    }
    ours = theirs = voice_like(2.1) * 32767
    for name, for_the_next in steps.items():
        path = tmp_path / f"{name}.onnx"
        member = f"openwakeword/resources/models/{path.name}"
        path.write_bytes(from_wheel("openwakeword==0.4.0", member))
        model = deployed(path)
        ours = for_the_next(model.infer(ours))
        theirs = for_the_next(original(path, {model.inputs[0].name: theirs}))
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3 * np.abs(theirs).max())
