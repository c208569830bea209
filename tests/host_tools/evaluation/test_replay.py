"""A built bundle's replay passes right runtimes, refuses wrong ones, and holds no sample."""

from functools import partial

import numpy as np
import pytest

from host_tools.builder.options import BuildOptions
from host_tools.builder.pipeline import build_files
from host_tools.converters.fp16.rounding import with_fp16_rounding
from sdk.accuracy.replay.golden import judge_golden, read_inputs, read_tensors
from sdk.accuracy.replay.verdict import Answers
from sdk.bundle.manifest import encode_manifest
from sdk.errors import InputError
from sdk.runtimes.backends import is_offered, open_runner
from sdk.runtimes.runner import RunnerConfig
from tests.host_tools.builder import models
from tests.host_tools.builder.models import normal
from tests.tools import ROOT

PICTURES = normal(120, 3, 16, 16, seed=9)


class Built:
    def __init__(self, folder, model, **options):
        self.folder = folder / "out"
        self.manifest = build_files(model, BuildOptions(cache=False, **options), self.folder)
        self.golden = self.manifest.golden
        inputs, answers = map(self.path, self.golden.replayed_blobs)
        self.inputs, self.answers = read_inputs(inputs), Answers.read(answers)

    def path(self, blob):
        return self.folder / blob.sha256

    def runtime(self, name, runtime="onnxruntime", **settings):
        variant, path = self.manifest.variant(name), self.path(self.manifest.variant(name).file)
        config = RunnerConfig(
            path=str(path),
            runtime=runtime,
            provider="cpu",
            threads=1,
            inputs=self.manifest.interface.inputs,
            outputs=self.golden.judged,
            input_bindings=variant.input_bindings,
            output_bindings=variant.output_bindings,
            settings=settings,
        )
        return open_runner(config).run

    def fault(self, name, run, count=None):
        actual = map(run, self.inputs[:count])
        return self.answers.judge(actual, self.manifest.variant(name)).reason

    def fault_by_whole_tensors(self, name, run):
        """The first release's check."""
        inputs, outputs = (read_tensors(self.path(blob)) for blob in self.golden.blobs[:2])
        return judge_golden(outputs, list(map(run, inputs)), self.manifest.variant(name)).reason

    def holds(self, data):
        files = [path.read_bytes() for path in self.folder.iterdir()]
        return any(data in each for each in (*files, encode_manifest(self.manifest)))


@pytest.fixture
def build(tmp_path, shared_worker):
    return lambda model, **options: Built(tmp_path, model, **options)


@pytest.fixture(scope="module")
def convolutions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    variants = ["onnx-fp32", "onnx-fp16", "onnx-int8"]
    model = models.convolutions(folder / "m.onnx")
    return Built(folder, model, samples={"x": PICTURES}, variants=variants)


def rounded(values, bits):
    """With that many bits after the first. fp16 and TF32 have 10."""
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 2 ** (bits + 1)) / 2 ** (bits + 1), exponent)


def faulty(run, before=lambda x: x, after=lambda y: y):
    return lambda feeds: {"y": after(run({"x": before(feeds["x"])})["y"])}


def with_bad_corner(y):
    y[0, 3, 5, 7] = np.nan
    return y


@pytest.mark.parametrize("variant", ["onnx-fp32", "onnx-fp16", "onnx-int8"])
def test_right_runtimes_pass_however_few_inputs_they_have_time_for(convolutions, variant):
    runs = [convolutions.runtime(variant, **{"session.disable_quant_qdq": x}) for x in "01"]
    runs += [convolutions.runtime(variant, "openvino")] if is_offered("openvino") else []
    for run in runs:
        assert [convolutions.fault(variant, run, count) for count in (2, 9, None)] == [None] * 3
        assert convolutions.fault_by_whole_tensors(variant, run) is None


@pytest.mark.parametrize("variant", ["onnx-fp32", "onnx-fp16", "onnx-int8"])
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"after": lambda y: y * 1.25}, "signal to noise"),
        ({"after": np.zeros_like}, "signal to noise"),
        ({"after": lambda y: y.swapaxes(2, 3)}, "signal to noise"),
        ({"after": lambda y: np.where(np.arange(16) == 15, 0, y)}, "signal to noise"),
        ({"before": lambda x: x[:, ::-1].copy()}, "signal to noise"),
        ({"before": lambda x: PICTURES[:1]}, "signal to noise"),
        ({"after": with_bad_corner}, "NaN"),
        ({"after": lambda y: y[..., 1:]}, "has shape"),
        ({"after": lambda y: y.astype(np.float64)}, "is float64"),
    ],
)
def test_broken_runtimes_lose(convolutions, variant, fault, said):
    assert said in convolutions.fault(variant, faulty(convolutions.runtime(variant), **fault))


@pytest.mark.parametrize(
    ("variant", "fault"),
    [
        pytest.param("onnx-fp32", {"before": lambda x: rounded(x, 10)}, id="TF32"),
        pytest.param("onnx-fp16", {"after": lambda y: y * 1.01}, id="a scale is 1% off"),
        pytest.param("onnx-int8", {"after": lambda y: y * 1.07}, id="a scale is 7% off"),
    ],
)
def test_subtly_wrong_runtimes_lose_that_the_first_release_passed(convolutions, variant, fault):
    run = faulty(convolutions.runtime(variant), **fault)
    assert convolutions.fault_by_whole_tensors(variant, run) is None
    assert "signal to noise" in convolutions.fault(variant, run)


def test_fp16_may_round_every_tensor_and_keep_its_sums_in_fp16(build, tmp_path):
    w = normal(1024, 16) / 30
    text = "g (float[N,1024] x) => (float[N,16] y) { y = MatMul(x, w) }"
    built = build(models.save(tmp_path / "m.onnx", text, w=w), variants=["onnx-fp16"])

    def fp16_kernels(feeds):
        products = rounded(feeds["x"], 10).T * rounded(w, 10)
        total = np.zeros((1, 16), np.float16)
        for step in products:
            total = (total + step).astype(np.float16)
        return {"y": total.astype(np.float32)}

    assert built.fault("onnx-fp16", fp16_kernels) is None
    assert built.manifest.variants[0].replay_snr_db[0] > 42


def test_the_host_rounds_between_fp16_nodes(tmp_path):
    text = """g (float[N] x) => (float[N] y) {
        a = Cast <to = 10> (x)  b = Exp(a)  c = Log(b)  y = Cast <to = 1> (c)
    }"""
    path = with_fp16_rounding(models.save(tmp_path / "m.onnx", text), tmp_path / "r.onnx")
    runner = open_runner(
        RunnerConfig(path=str(path), runtime="onnxruntime", provider="cpu", threads=1)
    )
    answer = runner.run({"x": np.array([1e-4, 2, -np.inf], np.float32)})["y"]
    assert answer.tolist() == [0, 2, -np.inf]


def test_quiet_channels_and_offsets_hide_nothing(build, tmp_path):
    text = "g (float[N,8] x) => (float[N,2] y) { a = MatMul(x, w)  y = Add(a, b) }"
    w, b = normal(8, 2) * np.float32([10, 0.01]), np.float32([100, 100])
    built = build(models.save(tmp_path / "m.onnx", text, w=w, b=b), variants=["onnx-fp32"])
    run = faulty(built.runtime("onnx-fp32"), after=lambda y: y + np.float32([0, 5e-4]))
    assert "channel 1 of 'y'" in built.fault("onnx-fp32", run)
    exact = lambda feeds: {"y": (feeds["x"].astype(float) @ w + b).astype(np.float32)}  # noqa: E731
    assert built.fault("onnx-fp32", exact) is None


def test_a_model_that_magnifies_rounding_is_allowed_it(build, tmp_path):
    text = "g (float[N,64] x) => (float[N,64] y) { a = Mul(x, k)  y = Sin(a) }"
    built = build(models.save(tmp_path / "m.onnx", text, k=np.array(30001, np.float32)))
    exact = lambda feeds: {"y": np.sin(feeds["x"].astype(float) * 30001).astype(np.float32)}  # noqa: E731
    assert built.fault("onnx-fp32", exact) is None
    assert built.fault("onnx-fp32", faulty(exact, before=lambda x: rounded(x, 16)))


def test_a_bundle_holds_samples_only_if_asked(convolutions, build, tmp_path):
    assert len(convolutions.inputs) == 64
    assert not any(convolutions.holds(each[0, 0, :2].tobytes()) for each in PICTURES)
    model = models.convolutions(tmp_path / "m.onnx")
    asked = build(model, samples={"x": PICTURES}, variants=["onnx-fp32"], golden="samples")
    assert asked.holds(PICTURES[0].tobytes())
    assert all((feeds["x"] == PICTURES).all(axis=(1, 2, 3)).any() for feeds in asked.inputs)
    assert asked.fault("onnx-fp32", asked.runtime("onnx-fp32")) is None


def test_an_update_brings_a_small_share_of_the_answers(build):
    model = ROOT / "examples/fashion.onnx"
    assert (
        build(model, variants=["onnx-fp32"]).golden.replay.answers.size < model.stat().st_size / 150
    )


def test_large_outputs_are_subsampled(convolutions):
    assert convolutions.golden.replay.answers.size < 6000
    assert convolutions.answers.outline.shapes == {"y": ((1, 8, 16, 16),) * 64}


def test_inputs_that_give_nan_are_left_out(build, tmp_path):
    text = "g (float[N,2] x) => (float[N,1] y) { a = MatMul(x, w)  y = Log(a) }"
    model = models.save(tmp_path / "m.onnx", text, w=np.float32([[-1], [1]]))
    first = normal(100, 1)
    built = build(
        model,
        samples={"x": np.hstack([first, first + np.exp(normal(100, 1, seed=1))])},
        variants=["onnx-fp32"],
    )
    assert 32 <= len(built.inputs) < 64
    assert all(feeds["x"][0, 0] < feeds["x"][0, 1] for feeds in built.inputs)
    assert built.fault("onnx-fp32", built.runtime("onnx-fp32")) is None


def test_indices_that_the_model_refuses_give_way_to_plain_ones(build, tmp_path):
    text = """g (int64[N,2] x) => (float[N,4] y) {
        flat = ReduceSum <keepdims = 0> (x, one)  y = Gather(table, flat)
    }"""
    model = models.save(tmp_path / "m.onnx", text, table=normal(100, 4), one=np.array([1]))
    rows = np.array([[n, 99 - n] for n in range(100)])
    built = build(model, samples={"x": rows}, variants=["onnx-fp32"])
    assert {value for feeds in built.inputs for value in feeds["x"].flat} == {0, 1}


def test_a_model_that_takes_no_generated_input_gets_no_samples_in_silence(build, tmp_path):
    text = """g (float[N,8] x) => (float[N,8] y) {
        whole = Round(x)  rest = Sub(x, whole)  off = Abs(rest)  room = Sub(off, least)
        worst = ReduceMin(room)  root = Sqrt(worst)  y = Mul(x, root)
    }"""
    model = models.save(tmp_path / "m.onnx", text, least=np.array(0.49, np.float32))
    options = {"samples": {"x": np.rint(9 * normal(50, 8)) + 0.5}, "variants": ["onnx-fp32"]}
    with pytest.raises(InputError, match=r"NaN or infinity.*add --golden samples"):
        build(model, **options)
    assert len(build(model, **options, golden="samples").inputs) == 32


@pytest.mark.full
def test_litert_passes_on_any_of_its_kernels(build, monkeypatch):
    from ai_edge_litert import interpreter

    model, samples = ROOT / "examples/fashion.onnx", ROOT / "examples/fashion.npz"
    built = build(model, samples=samples, variants=["tflite-fp32", "tflite-int8"])
    real, kinds = interpreter.Interpreter, interpreter.OpResolverType
    for kernels in (kinds.AUTO, kinds.BUILTIN_REF, kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        chosen = partial(real, experimental_op_resolver_type=kernels)
        monkeypatch.setattr(interpreter, "Interpreter", chosen)
        for name in ("tflite-fp32", "tflite-int8"):
            assert built.fault(name, built.runtime(name, "litert")) is None


def test_a_quantized_original_may_round_other_ways_but_not_be_wrong(build, tmp_path):
    text = """g (float[N,64] x) => (float[N,16] y) <float step = {0.5}> {
        a = MatMul(x, w)  whole = QuantizeLinear(a, step, zero)
        y = DequantizeLinear(whole, step, zero)
    }"""
    w = normal(64, 16) / 8
    built = build(models.save(tmp_path / "m.onnx", text, w=w, zero=np.array(0, np.int8)))

    def other_kernels(feeds):
        return {"y": np.rint(rounded(feeds["x"], 6) @ rounded(w, 6) * 2) / 2}

    assert built.fault("onnx-fp32", other_kernels) is None
    assert built.fault("onnx-fp32", faulty(other_kernels, after=lambda y: y * 1.5))
