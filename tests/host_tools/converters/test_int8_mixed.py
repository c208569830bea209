import numpy as np
import pytest

from host_tools.builder.options import BuildOptions
from host_tools.builder.pipeline import build_files
from host_tools.converters.base import Converted, ConverterInput, SearchPlan
from host_tools.converters.int8.balance import balance_channels
from host_tools.converters.int8.dynamic import to_dynamic_int8
from host_tools.converters.int8.mixed.score import Scorer
from host_tools.converters.int8.mixed.search import to_mixed
from host_tools.converters.int8.preparing import load_float_model
from host_tools.converters.int8.static import StaticInt8, to_static_int8
from host_tools.samples.loading import Samples
from sdk.accuracy.check import Criteria, judge
from sdk.hardware.targets import TARGETS
from sdk.interface import Head, Table
from sdk.runtimes.runner import RunnerConfig
from tests.host_tools.builder import models
from tests.host_tools.builder.models import normal
from tests.host_tools.converters.int8_models import IMAGES, ROWS, answers, kernels, snr


def chain(path, layer, shape, weights):
    """Five layers. The third finds its signal on top of a huge value, which it cancels."""
    text = f"""g (float{list(shape)} x) => (float{list(shape)} y) {{
        a = {layer} (x, w1)
        b = {layer} (a, w2)
        c = Sin(b)
        d = Add(c, offset)
        e = {layer} (d, w3)
        f = Sub(e, shift)
        g = Sin(f)
        h = {layer} (g, w4)
        y = {layer} (h, w5)
    }}"""
    w = {f"w{n}": normal(*weights, seed=n) / np.float32(weights[0]) ** 0.5 for n in range(1, 6)}
    sums = w["w3"].sum(axis=1)[None] if layer == "Conv" else w["w3"].sum(axis=0)
    offset = np.float32(300)
    return models.save(path, text, offset=np.array(offset), shift=offset * sums, **w)


def convolutions(path):
    return chain(path, "Conv", (1, 8, 6, 6), (8, 8, 1, 1))


def products(path):
    return chain(path, "MatMul", (4, 32), (32, 32))


def source(path, feeds, trials=24, said=None, **criteria):
    (folder := path.parent / "work").mkdir(exist_ok=True)
    config = RunnerConfig(path="", runtime="onnxruntime", provider="cpu", threads=1)
    search_plan = SearchPlan(config, answers(path, feeds), Criteria(**criteria), trials)
    progress = ([] if said is None else said).append
    return ConverterInput(
        path, (), (), feeds, feeds, TARGETS["local"], folder, {}, progress, search_plan
    )


@pytest.mark.parametrize(
    ("make", "feeds", "full", "kernel"),
    [
        (convolutions, IMAGES, to_static_int8, "QLinearConv"),
        (products, ROWS, to_dynamic_int8, "DynamicQuantizeMatMul"),
    ],
)
def test_the_one_layer_at_fault_stays_in_float(tmp_path, make, feeds, full, kernel):
    path = make(tmp_path / "m.onnx")
    assert snr(path, full(source(path, feeds[:32])).path, feeds[32:]) < 15
    mixed = to_mixed(source(path, feeds[:32]))
    assert snr(path, mixed.path, feeds[32:]) > 20
    assert kernels(mixed.path).count(kernel) == 4
    assert any(note.startswith("1 of 5 layers") for note in mixed.notes)
    first = mixed.path.read_bytes()
    assert to_mixed(source(path, feeds[:32])).path.read_bytes() == first


@pytest.mark.parametrize("trials", [1, 2, 4])
def test_the_search_ends_with_its_trials_and_says_so(tmp_path, trials):
    said = []
    mixed = to_mixed(source(convolutions(tmp_path / "m.onnx"), IMAGES, trials, said, min_snr=90))
    assert sum("trial" in line for line in said) == trials
    assert any(f"none of {trials} trials" in n and "--trials" in n for n in mixed.notes)


def test_the_search_follows_the_users_measure(tmp_path):
    path = convolutions(tmp_path / "m.onnx")

    def closeness(outputs, truth):
        errors = [
            np.abs(got["y"] - wanted["y"]).mean()
            for got, wanted in zip(outputs, truth, strict=True)
        ]
        return 1 - min(1, np.mean(errors))

    def in_int8(max_drop):
        criteria = {"metric": closeness, "max_drop": max_drop, "min_snr": -20}
        mixed = to_mixed(source(path, IMAGES[:32], **criteria)).path
        unseen = (answers(file, IMAGES[32:]) for file in (path, mixed))
        assert judge(*unseen, Criteria(**criteria)).verdict == "passed"
        return kernels(mixed).count("QLinearConv")

    assert in_int8(95) == 5 and in_int8(5) == 4 and 0 < in_int8(1) < 4


def test_a_float_layer_between_int8_ones_is_not_quantized_by_the_runtime(tmp_path):
    text = """g (float[1,8,6,6] x) => (float[1,8,6,6] y) {
        a = Conv(x, u)  b = Conv(a, v)  c = Relu(b)  y = Conv(c, w)
    }"""
    weights = {name: normal(8, 8, 1, 1, seed=ord(name)) for name in "uvw"}
    model = load_float_model(models.save(tmp_path / "m.onnx", text, **weights))
    plan = StaticInt8(model, IMAGES, True, tmp_path)
    written = plan.write(tmp_path / "mixed.onnx", [plan.layers[1].name])
    assert kernels(written.path).count("QLinearConv") == 2


def test_uneven_channels_are_evened_out_with_every_layer_in_int8(tmp_path):
    text = """g (float[1,8,6,6] x) => (float[1,8,6,6] y) {
        a = Conv(x, u, bias)  b = Relu(a)
        c = Conv <group = 8, pads = [1,1,1,1]> (b, v)
        d = Add(b, c)
        y = Conv(d, w)
    }"""
    loudness = np.array([20, 1, 1, 1, 1, 1, 1, 1], "f").reshape(8, 1, 1, 1)
    path = models.save(
        tmp_path / "m.onnx",
        text,
        u=normal(8, 8, 1, 1) * loudness,
        bias=normal(8, seed=3),
        v=normal(8, 1, 3, 3, seed=1) / 3,
        w=normal(8, 8, 1, 1, seed=2) / loudness.swapaxes(0, 1),
    )
    balance_channels(model := load_float_model(path), IMAGES, 0.5, tmp_path)
    assert snr(path, model, IMAGES) > 100
    plain = snr(path, to_static_int8(source(path, IMAGES[:32])).path, IMAGES[32:])
    mixed = to_mixed(source(path, IMAGES[:32], min_snr=plain + 5)).path
    assert kernels(mixed).count("QLinearConv") == 3 and snr(path, mixed, IMAGES[32:]) > plain + 5


def test_a_build_is_rescued_and_the_judging_samples_never_steer(tmp_path):
    path, samples = products(tmp_path / "m.onnx"), np.stack([row["x"] for row in ROWS])

    def build(into, **options):
        options = BuildOptions(samples={"x": samples}, cache=False, **options)
        return build_files(path, options, tmp_path / into)

    first = build("first")
    assert {each.name: each.verdict for each in first.left_out}["onnx-int8-dynamic"] == "inaccurate"
    rescued = first.variant("onnx-mixed")
    assert rescued.accuracy.verdict == "passed"
    _, judging = Samples(ROWS).split(calibrate=True)
    # Only their extremes count, for the range that the stressed copies reach.
    is_extreme = np.abs(samples) >= np.quantile(np.abs(samples), 0.3, axis=0)
    samples[judging] *= np.where(is_extreme, 1, 0.5)[judging]
    second = build("second", variants=["onnx-mixed"]).variant("onnx-mixed")
    assert second.file == rescued.file and second.accuracy != rescued.accuracy


def test_a_list_of_boxes_is_scored_whatever_its_order_and_length(tmp_path):
    """The candidate reverses each list, and drops the last row, which is empty."""
    text = "g (float[1,3,6] x) => (float[1,2,6] y) { y = Gather <axis = 1> (x, rows) }"
    candidate = models.save(tmp_path / "m.onnx", text, rows=np.array([1, 0]))
    boxes = np.array([[[10, 10, 50, 50, 0.9, 2], [90, 90, 160, 150, 0.6, 0], [0] * 6]], "f")
    config = RunnerConfig(path="", runtime="onnxruntime", provider="cpu", threads=1)
    criteria = Criteria(head=Head(Table("y", columns_first=False), corners=True, classes=0))
    scorer = Scorer(SearchPlan(config, [{"y": boxes}] * 4, criteria), [{"x": boxes}] * 4, slice(4))
    assert scorer.score(Converted(candidate)).passes
