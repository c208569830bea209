"""Built with default options, a lossy variant is right on inputs that its samples lacked."""

import numpy as np
import pytest

from host_tools.builder.options import BuildOptions
from host_tools.builder.pipeline import build_files
from sdk.bundle.manifest import encode_manifest
from sdk.guard.checked_range import RangeCheck
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import RunnerConfig
from tests.host_tools.builder import models
from tests.host_tools.builder.models import normal
from tests.tools import ROOT

MLP = "g (float[N,{}] x) => (float[N,{}] y) {{ a = Gemm(x, v, b) h = Relu(a) y = Gemm(h, w, c) }}"


class Built:
    def __init__(self, manifest, folder):
        self.manifest, self._folder = manifest, folder
        self.lossy = [each for each in manifest.variants if each.precision != "fp32"]
        self.left_out = {each.name: each for each in manifest.left_out}

    def run(self, name, **feeds):
        path = self._folder / self.manifest.variant(name).file.sha256
        config = RunnerConfig(path=str(path), runtime="onnxruntime", provider="cpu", threads=1)
        return next(iter(open_runner(config).run(feeds).values()))

    def outside(self, name, **feeds):
        return RangeCheck(self.manifest.variant(name).guard.ranges).outside(feeds)

    def guarded(self, name, **feeds):
        fallback = self.manifest.variant(name).guard.fallbacks[0].variant
        return self.run(fallback if self.outside(name, **feeds) else name, **feeds)


@pytest.fixture
def build(tmp_path, shared_worker):
    def build(model, target="local", **options):
        options = BuildOptions(cache=False, **options)
        folder = tmp_path / "out"
        return Built(build_files(model, options, folder, target=target), folder)

    return build


def mlp(path, v, w, b=0, c=0):
    v, w = np.float32(v), np.float32(w)
    b, c = (np.broadcast_to(np.float32(x), len(y.T)).copy() for x, y in ((b, v), (c, w)))
    return models.save(path, MLP.format(len(v), len(w.T)), v=v, w=w, b=b, c=c)


def readings(heat):
    return np.float32(np.reshape(heat, (-1, 1)) / 100 + 0.01 * normal(np.size(heat), 16))


def test_a_regression_is_right_beyond_its_samples(build, tmp_path):
    model = mlp(tmp_path / "m.onnx", np.full((16, 8), 1 / 16), np.full((8, 1), 100 / 8))
    built = build(model, samples={"x": readings(np.linspace(20, 60, 600))})
    assert {each.name for each in built.lossy} == {"onnx-int8", "onnx-int8-dynamic"}
    assert built.run("onnx-int8", x=readings(110)).item() < 80
    for variant in built.lossy:
        assert not built.outside(variant.name, x=readings(62))
        for heat in (1, 17, 40, 62, 70, 110, 5000):
            answer = built.guarded(variant.name, x=readings(heat)).item()
            assert answer == pytest.approx(heat, abs=1)


def test_each_column_of_a_table_has_its_own_range(build, tmp_path):
    spread = np.float32([1, 1, 0.3, 0.3])
    model = mlp(tmp_path / "m.onnx", normal(4, 32) / spread[:, None], normal(32, 2, seed=1))
    built = build(model, samples={"x": normal(800, 4) * spread}, variants=["onnx-int8"])
    assert not built.outside("onnx-int8", x=np.float32([[3, 0, 0, 0]]))
    assert "beyond" in built.outside("onnx-int8", x=np.float32([[0, 0, 3, 0]]))
    ordinary = normal(2000, 1, 4, seed=9) * spread
    assert np.mean([bool(built.outside("onnx-int8", x=row)) for row in ordinary]) < 0.01
    assert [each.name for each in built.manifest.fallbacks] == ["onnx-fp32"]


def test_a_rare_class_is_calibrated_and_kept(build, tmp_path):
    x = np.float32(np.c_[np.sign(normal(2000)), 0.1 * normal(2000, 7, seed=1)])
    knocks = np.random.RandomState(0).permutation(2000)[-12:]  # No random choice takes these.
    x[knocks, 1] = 6
    v = np.zeros((8, 4))
    v[0, :2], v[1, 2] = (1, -1), 1
    model = mlp(tmp_path / "m.onnx", v, np.eye(4, 3) * [8, 8, 4], c=[0, 0, -4])
    built = build(model, samples={"x": x}, task="classify", variants=["onnx-int8"])
    assert built.run("onnx-int8", x=x[knocks]).argmax(axis=1).tolist() == [2] * 12
    assert built.manifest.variant("onnx-int8").accuracy.samples < 2000 - 128


def test_a_quiet_row_is_right_beside_a_loud_one(build, tmp_path):
    model, loudness = models.dense(tmp_path / "m.onnx"), np.geomspace(1e-3, 1, 400, dtype="f")
    x = normal(400, 64) * loudness[:, None]
    built = build(model, samples={"x": x}, variants=["onnx-int8-dynamic"])
    exact, pair = built.run("onnx-fp32", x=x[:1])[0], x[[0, -1]]

    def error(answers):
        return np.linalg.norm(answers[0] - exact) / np.linalg.norm(exact)

    assert error(built.run("onnx-int8-dynamic", x=pair)) > 0.5
    assert error(built.guarded("onnx-int8-dynamic", x=pair)) < 0.05


def test_a_faint_signal_goes_to_the_fallback(build, tmp_path):
    built = build(models.dense(tmp_path / "m.onnx"), samples={"x": normal(400, 64)})
    for level in (1, 0.5, 0.2, 0.1, 0.05, 0.01):
        x = level * normal(1, 64, seed=5)
        exact = built.run("onnx-fp32", x=x)
        error = np.linalg.norm(built.guarded("onnx-int8", x=x) - exact) / np.linalg.norm(exact)
        assert error < 0.2
        assert bool(built.outside("onnx-int8", x=x)) == (level < 0.1) or 0.1 <= level <= 0.2


def test_other_sizes_are_probed_and_bounded(build, tmp_path):
    built = build(models.convolutions(tmp_path / "m.onnx"), samples={"x": normal(80, 3, 8, 8)})
    (checked,) = built.manifest.variant("onnx-int8").guard.ranges
    assert checked.sizes == ((1, None), (3, 3), (8, 16), (8, 16))


def test_token_ids_have_no_range_of_values_and_counts_do(build, tmp_path):
    text = """g (int64[1,T] ids, int64[1,1,1] count) => (float[1,T,16] y) {
        e = Gather(table, ids) n = Cast <to = 1> (count) s = Add(e, n) y = MatMul(s, w) }"""
    model = models.save(tmp_path / "m.onnx", text, table=normal(100, 32), w=normal(32, 16))
    random = np.random.default_rng(0)
    samples = {
        "ids": random.integers(50, size=(200, 12)),
        "count": random.integers(3, size=(200, 1, 1)),
    }
    built = build(model, samples=samples, variants=["onnx-int8"])
    count = np.full((1, 1, 1), 2)
    assert not built.outside("onnx-int8", ids=np.full((1, 40), 99), count=count)
    assert "'count'" in built.outside("onnx-int8", ids=np.full((1, 12), 1), count=count * 9)
    assert "shape" in built.outside("onnx-int8", ids=np.full((1, 49), 1), count=count)


def test_fp16_is_guarded_against_overflow_even_without_samples(build, tmp_path):
    built = build(models.dense(tmp_path / "m.onnx"), target="jetson")
    assert not built.outside("onnx-fp16", x=255 * normal(7, 64))
    assert "beyond" in built.outside("onnx-fp16", x=1e5 * normal(1, 64))
    assert built.manifest.variant("onnx-fp16").guard.fallbacks[0].variant == "onnx-fp32"
    assert built.manifest.variant("onnx-fp32").guard is None


def test_samples_from_dusk_calibrate_for_daylight(build):
    with np.load(ROOT / "examples/fashion.npz") as file:
        day, labels = file["image"], file["labels"]
    dusk = np.uint8(day[:600, 0, :, :, None] * 127)
    options = {"fit": "stretch", "scale": 1 / 255, "variants": ["onnx-int8"]}
    built = build(ROOT / "examples/fashion.onnx", samples={"image": dusk}, **options)
    assert sum(bool(built.outside("onnx-int8", image=x[None])) for x in day[600:]) < 14
    for name in ("onnx-int8", "onnx-int8-fallback"):
        assert (built.run(name, image=day).argmax(axis=1) == labels).mean() > 0.905
    # The fallback clips nothing, and its file is no float copy.
    assert (
        built.run("onnx-int8-fallback", image=30 * day[:9]).max()
        > 5 * built.run("onnx-int8", image=30 * day[:9]).max()
    )
    assert built.manifest.fallbacks[0].size < 1.1 * built.manifest.variants[0].size
    assert b"onnx-int8+guard" in encode_manifest(built.manifest)


def test_colours_that_the_samples_lack_are_calibrated(build, tmp_path):
    text = """g (float[N,3,8,8] x) => (float[N,1,1,1] y) {
        a = Conv(x, v) h = Relu(a) g = GlobalAveragePool(h) y = Conv(g, w) }"""
    v = np.float32([[1, -1, 0], [0, 0.2, 0], [0.2, 0, 0], [0, 0, 0.2]] * 5)[..., None, None]
    w = np.float32([25, 5, 5, 5] * 5).reshape(1, 20, 1, 1)
    model = models.save(tmp_path / "m.onnx", text, v=v, w=w)
    colours = np.random.default_rng(0).uniform([10, 60, 60], [60, 120, 250], (400, 1, 1, 3))
    blue = np.uint8((colours + 2 * normal(400, 8, 8, 3)).clip(0, 255))
    built = build(model, samples={"x": blue}, fit="stretch", scale=1 / 255)
    red = np.float32(blue[:40, ..., ::-1].transpose(0, 3, 1, 2) / 255).copy()
    exact = built.run("onnx-fp32", x=red)
    assert built.lossy
    for variant in built.lossy:
        assert built.guarded(variant.name, x=red) == pytest.approx(
            exact, abs=0.1 * float(exact.std())
        )


def test_what_follows_a_selection_stays_in_float(build, tmp_path):
    text = """g (float[1,32] x) => (float[1,4] y) {
        scores = MatMul(x, v) best, index = TopK(scores, k) kind = Cast <to = 1> (index)
        pair = Concat <axis = 1> (best, kind) y = MatMul(pair, mix) }"""
    v, mix = normal(32, 8), np.float32([[1, 0, 640, 0], [0, 1, 0, 1e-3]])
    model = models.save(tmp_path / "m.onnx", text, v=v, mix=mix, k=np.array([1]))
    built = build(model, samples={"x": normal(600, 32)})
    assert built.lossy
    for variant in built.lossy:
        best, kind, *scaled = built.run(variant.name, x=v.T[5:6] / 2)[0]
        assert kind == 5 and scaled == pytest.approx([640 * best, 5e-3])


@pytest.mark.parametrize("sizes", [1, np.linspace(0.5, 1, 64)], ids=["flags", "sparse"])
def test_rows_with_more_values_set_than_any_sample_go_to_the_fallback(build, tmp_path, sizes):
    def rows(share, count):
        return np.float32((np.random.default_rng(count).random((count, 64)) < share) * sizes)

    model = mlp(tmp_path / "m.onnx", np.abs(normal(64, 32)), np.abs(normal(32, 1)))
    built = build(model, samples={"x": rows(0.1, 400)}, variants=["onnx-int8"])
    assert sum(bool(built.outside("onnx-int8", x=row[None])) for row in rows(0.1, 300)) <= 3
    dense = rows(0.6, 1)
    assert built.run("onnx-int8", x=dense) < 0.9 * built.run("onnx-fp32", x=dense)
    assert built.guarded("onnx-int8", x=dense) == built.run("onnx-fp32", x=dense)


def test_a_tone_is_calibrated_though_the_samples_are_noise(build, tmp_path):
    waves = np.cos(np.outer(np.arange(128), np.linspace(0, np.pi, 128)))
    model = mlp(tmp_path / "m.onnx", waves, np.eye(128)[:, 30:31])
    built = build(model, samples={"x": normal(400, 128)}, variants=["onnx-int8"], min_snr=12)
    tone = np.float32(normal(1, 128, seed=3) / 2 + 2 * waves[:, 30])
    assert not built.outside("onnx-int8", x=tone)
    assert built.run("onnx-int8", x=tone).item() == pytest.approx(tone[0] @ waves[:, 30], rel=0.03)
