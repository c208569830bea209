"""TorchScript files that take numbers, keep a state, or draw noise."""

import numpy as np
import pytest

import host_tools
import sdk
from sdk.errors import InputError

torch = pytest.importorskip("torch")
X = np.random.default_rng(0).normal(size=(6, 1, 8)).astype(np.float32)
SHAPE = {"shapes": {"x": (1, 8)}}


class Gain(torch.nn.Module):
    def forward(self, x, sr: int, gain: float, flip: bool):
        return (-x if flip else x) * gain * (sr / 16000)


class Pool(torch.nn.Module):
    def forward(self, x, size: int):
        return torch.nn.functional.avg_pool1d(x[None], [size])[0]


class Smoother(torch.nn.Module):
    def __init__(self, start=0.0):
        super().__init__()
        self._level = torch.full((1, 8), start)

    def forward(self, x, sr: int):
        self._level = 0.5 * self._level + x * (sr / 16000)
        return torch.tanh(self._level)


class Sampler(torch.nn.Module):
    def forward(self, x):
        return x + 2 * torch.randn_like(x)


def exported(module, folder, **options):
    torch.jit.script(module).save(folder / "m.pt")
    return sdk.load(
        host_tools.convert(folder / "m.pt", folder / "m.onnx", to="onnx", **options).path
    )


def test_numbers_stay_inputs(tmp_path):
    model = exported(Gain(), tmp_path, **SHAPE)
    feeds = {"x": X[0], "sr": np.array(8000), "gain": np.array(3.0), "flip": np.array(True)}
    np.testing.assert_allclose(model.infer(feeds)["output"], -1.5 * X[0], rtol=1e-6)


def test_a_number_that_onnx_needs_as_a_constant_comes_from_the_samples(tmp_path):
    with pytest.raises(InputError, match=r"'size'.*--samples"):
        exported(Pool(), tmp_path, **SHAPE)
    model = exported(Pool(), tmp_path, samples={"x": X, "size": 4}, **SHAPE)
    np.testing.assert_allclose(model.infer(X[0]), X[0].reshape(1, 2, 4).mean(2), rtol=1e-5)


@pytest.mark.full
def test_a_state_becomes_inputs_and_outputs(tmp_path):
    torch.jit.script(Smoother()).save(tmp_path / "m.pt")
    options = {"samples": {"x": X, "sr": 8000}, "variants": ["onnx-fp32"], **SHAPE}
    model = sdk.load(host_tools.build(tmp_path / "m.pt", tmp_path / "m.edge", **options).path)
    original, level = Smoother(), np.zeros((1, 8), np.float32)
    for x in X:
        outputs = model.infer({"x": x, "level": level})
        level = outputs["level_out"]
        np.testing.assert_allclose(outputs["output"], original(torch.tensor(x), 8000), atol=1e-6)


def test_a_state_that_does_not_start_as_zeros_is_refused(tmp_path):
    with pytest.raises(InputError, match="from call to call"):
        exported(Smoother(start=1.0), tmp_path, **SHAPE)


def test_noise_is_still_drawn(tmp_path):
    model, zeros = exported(Sampler(), tmp_path, shapes={"x": (4000,)}), np.zeros(4000, np.float32)
    assert np.std(model.infer(zeros) - model.infer(zeros)) == pytest.approx(8**0.5, rel=0.1)
