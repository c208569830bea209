"""Models that draw random numbers are checked with them held still, and still draw them."""

import numpy as np
import onnx
import pytest

import host_tools
import sdk
from host_tools.builder.options import BuildOptions
from host_tools.builder.pipeline import build_files
from host_tools.graph.checking.noise import add_noise_switch
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import save_model
from host_tools.graph.simplify import optimizers
from host_tools.graph.simplify.simplification import simplify
from sdk.errors import ConversionError
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import RunnerConfig
from tests.host_tools.builder import models
from tests.host_tools.builder.models import normal

pytestmark = pytest.mark.usefixtures("shared_worker")

W = normal(8, 8)
NOISY = """g (float[N,8] x, float[1] amount) => (float[N,8] y) {
    drawn = RandomNormalLike(x)
    scaled = Mul(drawn, amount)
    moved = Add(x, scaled)
    y = MatMul(moved, w)
}"""


def runner(path, holds_noise):
    where = {"runtime": "onnxruntime", "provider": "cpu", "threads": 1}
    return open_runner(RunnerConfig(path=str(path), holds_noise=holds_noise, **where))


def test_it_deploys_and_draws_new_noise_on_every_call(tmp_path):
    deployment = host_tools.deploy(models.save(tmp_path / "m.onnx", NOISY, w=W))
    [device] = deployment.devices
    assert (device.state, device.selected.variant) == ("active", "onnx-fp32")
    assert device.selected.timed_on == "x 1x8, amount 1"
    model, x = sdk.load("m"), normal(500, 8)
    assert [spec.name for spec in model.inputs] == ["x", "amount"]
    quiet, first, second = (
        model.infer({"x": x, "amount": np.float32([amount])})["y"] for amount in (0, 1, 1)
    )
    np.testing.assert_allclose(quiet, x @ W, atol=1e-5)
    noises = [((each - quiet) @ np.linalg.inv(W)).ravel() for each in (first, second)]
    assert np.std(noises) == pytest.approx(1, abs=0.1)
    assert abs(np.corrcoef(noises)[0, 1]) < 0.15


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = RandomNormalLike <mean = 3.0, scale = 2.0> (x)", 3, 2),
        ("y = RandomNormal <shape = [1, 2510]> ()", 0, 1),
        ("y = RandomUniformLike <low = 2.0, high = 8.0> (x)", 5, 3**0.5),
        ("y = Bernoulli(x)", 0.2, 0.4),
        ("i = Multinomial <sample_size = 2510> (x)  y = Cast <to = 1> (i)", 0, 0),
        ("h = Mul(x, x)  d, kept = Dropout(h, half, yes)  y = Cast <to = 1> (kept)", 1, 0),
        (
            """y = If(yes) <then_branch = a () => (float[1,2510] r) { r = RandomNormalLike(x) },
                            else_branch = b () => (float[1,2510] s) { s = Identity(x) }>""",
            0,
            1,
        ),
    ],
)
def test_each_operator_can_be_held(tmp_path, body, mean, deviation):
    text = f"g (float[1,2510] x) => (float[1,2510] y) {{ {body} }}"
    path = models.save(tmp_path / "m.onnx", text, half=np.array(0.5, "f"), yes=np.array(True))
    add_noise_switch(model := load_model(path))
    save_model(model, tmp_path / "switched.onnx")
    feeds = {"x": np.full((1, 2510), 0.2, np.float32)}
    held, free = (runner(tmp_path / "switched.onnx", each) for each in (True, False))
    y = held.run(feeds)["y"]
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.02)
    assert np.array_equal(y, held.run(feeds)["y"])
    assert not np.array_equal(free.run(feeds)["y"], free.run(feeds)["y"])


def test_a_sampled_token_is_judged_by_its_scores(tmp_path):
    text = "g (float[N,8] x) => (int32[N,1] y) { scores = MatMul(x, w)  y = Multinomial(scores) }"
    path = models.save(tmp_path / "m.onnx", text, w=W)
    options = BuildOptions(cache=False, samples={"x": normal(20, 8)})
    manifest = build_files(path, options, tmp_path / "out", target="coral")
    assert [spec.name for spec in manifest.golden.judged] == ["scores"]
    assert [each.name for each in manifest.variants] == ["onnx-fp32"]
    assert all("draws noise" in each.reason for each in manifest.left_out)


def test_simplifying_neither_merges_two_draws_nor_folds_one(tmp_path):
    text = """g (float[64] x) => (float[64] apart, float[64] own) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  apart = Sub(a, b)
        c = RandomUniform <shape = [64]> ()  own = Add(c, x)
    }"""
    result = simplify(models.save(tmp_path / "m.onnx", text), tmp_path / "out.onnx")
    assert result.check.method == "ran"
    assert "If" not in {node.op_type for node in onnx.load(result.path).graph.node}
    run, feeds = runner(result.path, False).run, {"x": np.zeros(64, np.float32)}
    first, second = run(feeds), run(feeds)
    assert first["apart"].std() > 0.5
    assert not np.array_equal(first["own"], second["own"])


def test_the_check_sees_a_fault_behind_the_noise(tmp_path, monkeypatch):
    def louder(model, steps):
        for node in model.graph:
            node.op_type = "Div" if node.op_type == "Mul" else node.op_type
        return model

    monkeypatch.setitem(optimizers.OPTIMIZERS, "onnxsim", louder)
    with pytest.raises(ConversionError, match="'y' would change"):
        simplify(models.save(tmp_path / "m.onnx", NOISY, w=W), tmp_path / "out.onnx")
