import dataclasses
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import psutil
import pytest

from host_tools.builder import onnx_steps
from host_tools.builder.onnx_steps import store_onnx
from host_tools.builder.options import BuildOptions, check_build_options, wanted_variants
from host_tools.builder.pipeline import build_files
from host_tools.builder.steps import BuildSteps
from host_tools.builder.variants import RECIPES
from host_tools.converters.base import Converted
from host_tools.graph.analysis.selections import judged_values
from host_tools.graph.simplify.optimizers import OPTIMIZERS
from host_tools.models.identify import default_name
from sdk.accuracy.replay.golden import judge_golden, read_tensors
from sdk.base.formats import is_name
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.manifest import encode_manifest
from sdk.errors import ConversionError, InputError
from sdk.hardware.targets import TARGETS
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import RunnerConfig
from tests.doubles import coral
from tests.host_tools.builder import models
from tests.host_tools.builder.models import normal
from tests.tools import ROOT

X = {"x": normal(200, 64)}


@pytest.fixture
def build(tmp_path, shared_worker):
    def build(model, into="out", target="local", **options):
        options = BuildOptions(cache=False, **options)
        check_build_options(options, target)
        return build_files(model, options, tmp_path / into, target=target)

    return build


def run(folder, variant, feeds, outputs=(), runtime="onnxruntime"):
    path = str(folder / variant.file.sha256)
    config = RunnerConfig(path=path, runtime=runtime, provider="cpu", threads=1, outputs=outputs)
    return list(map(open_runner(config).run, feeds))


def verdicts(manifest):
    shipped = {variant.name: variant.accuracy.verdict for variant in manifest.variants}
    return shipped | {item.name: item.verdict for item in manifest.left_out}


def test_the_example_builds_alike_twice_and_passes_its_own_golden_check(tmp_path):
    options = BuildOptions(samples=ROOT / "examples/fashion.npz", cache=False)
    children = psutil.Process().children()
    first, second = (
        build_files(ROOT / "examples/fashion.onnx", options, tmp_path / name) for name in "ab"
    )
    assert encode_manifest(first) == encode_manifest(second)
    assert psutil.Process().children() == children
    assert verdicts(first) == {
        "onnx-fp32": "passed",
        "onnx-int8": "passed",
        "onnx-int8-dynamic": "unavailable",
        "onnx-mixed": "unavailable",
    }
    assert first.left_out[-1].reason == "not needed: onnx-int8 is within the limit"
    int8 = first.variant("onnx-int8")
    assert (int8.accuracy.measure, int8.accuracy.samples) == ("accuracy_drop", 2000 - 128)
    assert int8.size < first.variant("onnx-fp32").size / 3
    folder = tmp_path / "a"
    assert {path.name: Blob.of_file(path) for path in folder.iterdir()} == {
        blob.sha256: blob for blob in first.blobs
    }
    feeds, expected = (
        read_tensors(folder / blob.sha256) for blob in (first.golden.inputs, first.golden.outputs)
    )
    assert judge_golden(expected, run(folder, int8, feeds), int8) == (int8.golden_snr_db, None)


def test_without_samples_only_floats_ship_and_the_notes_say_why(build, tmp_path):
    manifest = build(models.dense(tmp_path / "My modèle (1).onnx"))
    assert manifest.name == "My-modele-1"
    assert verdicts(manifest) == {
        "onnx-fp32": "passed",
        "onnx-int8": "unavailable",
        "onnx-int8-dynamic": "unproven",
        "onnx-mixed": "unavailable",
    }
    assert manifest.variants[0].accuracy.synthetic and "--samples" in manifest.notes[0]


def test_naming_a_variant_admits_it_unproven_but_never_inaccurate(build, tmp_path):
    model, named = models.dense(tmp_path / "m.onnx"), ["onnx-int8-dynamic"]
    (variant,) = build(model, variants=named).variants
    assert (variant.name, variant.accuracy.verdict) == (*named, "unproven")
    with pytest.raises(ConversionError, match=r"onnx-int8-dynamic \(inaccurate\).*limit of 90"):
        build(model, "none", variants=named, samples=X, min_snr=90)
    assert not list((tmp_path / "none").iterdir())


def test_a_quantized_model_has_no_bf16_form(build, tmp_path):
    text = """g (float[N,4] x) => (float[N,4] y) <float step = {0.1}> {
        whole = QuantizeLinear(x, step)  y = DequantizeLinear(whole, step)
    }"""
    with pytest.raises(ConversionError, match=r"onnx-bf16 \(unavailable\): .*quantized already"):
        build(models.save(tmp_path / "m.onnx", text), variants=["onnx-bf16"])


def test_a_fine_tune_keeps_the_golden_inputs_and_the_architecture(build, tmp_path):
    old, new = (build(models.dense(tmp_path / "m.onnx", seed), samples=X) for seed in (1, 2))
    assert (old.golden.inputs, old.architecture) == (new.golden.inputs, new.architecture)
    assert old.golden.outputs != new.golden.outputs
    assert build(models.convolutions(tmp_path / "m.onnx")).architecture != old.architecture


def test_dynamic_sizes_stay_and_the_golden_inputs_span_them(build, tmp_path):
    images = [normal(3, side, side, seed=side) for side in (12, 6, 30, *range(8, 28))]
    model = models.convolutions(tmp_path / "m.onnx", opset=11)
    manifest = build(model, samples={"x": images})
    assert manifest.interface.inputs[0].shape == ("N", 3, "H", "W")
    golden = read_tensors(tmp_path / "out" / manifest.golden.inputs.sha256)
    assert {6, 30} <= {feed["x"].shape[-1] for feed in golden}
    (answer,) = run(tmp_path / "out", manifest.variant("onnx-int8"), [{"x": normal(2, 3, 5, 40)}])
    assert answer["y"].shape == (2, 8, 5, 40)
    assert build(model, shapes={"x": (1, 3, 8, 8)}).interface.outputs[0].shape == (1, 8, 8, 8)


def test_a_detector_keeps_its_scores(build, tmp_path):
    model, x = models.two_branch_detector(tmp_path / "m.onnx"), normal(200, 32)
    manifest = build(model, samples={"x": x})
    exact, *others = (run(tmp_path / "out", v, [{"x": x}])[0]["y"] for v in manifest.variants)
    assert len(others) == 2
    for answers in others:
        assert np.abs(answers - exact)[:, 4:].max() < 0.1


def quantize_everything(source):
    from onnxruntime.quantization import QuantType, quantize_static

    class Reader:
        feeds = iter(source.calibration)

        def get_next(self):
            return next(self.feeds, None)

    path = source.folder / "all.onnx"
    quantize_static(
        source.path, path, Reader(), activation_type=QuantType.QUInt8, reduce_range=True
    )
    return Converted(path)


def crash(source):
    print(f"no luck with {source.path}", flush=True)
    os.abort()


def use_converter(monkeypatch, function, name="onnx-int8"):
    converter = f"{function.__module__}:{function.__name__}"
    monkeypatch.setitem(RECIPES, name, dataclasses.replace(RECIPES[name], converter=converter))


def test_the_check_catches_scores_that_collapse(build, tmp_path, monkeypatch):
    use_converter(monkeypatch, quantize_everything)
    manifest = build(models.two_branch_detector(tmp_path / "m.onnx"), samples={"x": normal(99, 32)})
    collapsed = manifest.left_out[0]
    assert collapsed.verdict == "inaccurate" and "channels 4 to 11" in collapsed.reason


def test_a_crash_stops_no_other_variant_and_leaves_no_path(build, tmp_path, monkeypatch):
    use_converter(monkeypatch, crash)
    manifest = build(models.dense(tmp_path / "m.onnx"), samples=X)
    assert list(verdicts(manifest).values()) == ["passed", "passed", "failed", "unavailable"]
    assert "no luck with <file>" in manifest.left_out[0].reason


def show_rehearsal(source):
    """Ships the float graph, and tells in its notes what a search was given."""
    search_plan = source.search_plan
    metric = search_plan.criteria.metric and search_plan.criteria.metric([], [])
    counts = (len(source.calibration), len(search_plan.expected), search_plan.trials, metric)
    return Converted(source.path, notes=(repr(counts),))


def half(outputs, truth):
    return 0.5


def test_a_search_waits_for_int8_to_miss_the_limit_or_to_be_named(build, tmp_path, monkeypatch):
    use_converter(monkeypatch, show_rehearsal, "onnx-mixed")
    model, named = models.dense(tmp_path / "m.onnx"), {"variants": ["onnx-mixed"], "samples": X}
    assert "not needed: onnx-int8-dynamic" in build(model, samples=X).left_out[-1].reason
    rescued = build(model, samples=X, min_snr=90, trials=3).variant("onnx-mixed")
    assert rescued.notes == ("(150, 50, 3, None)",) and rescued.accuracy.samples == 150
    steered = build(model, metric="tests.host_tools.builder.test_pipeline:half", **named)
    assert steered.variants[0].notes[0].endswith("0.5)")
    unsteered = build(model, metric=lambda *_: 1, **named)
    assert "went by signal to noise" in unsteered.variants[0].notes[1]


def test_tflite_joins_the_usual_variants():
    wanted = wanted_variants({"tflite": True}, "local")
    assert wanted == (*TARGETS["local"].variants, "tflite-fp32", "tflite-int8")


def test_a_simplifier_that_changes_answers_is_overruled(build, tmp_path, monkeypatch):
    step = BuildSteps._step

    def faulty(self, name, *arguments):
        if name != "simplify_file":
            return step(self, name, *arguments)
        models.dense(arguments[1], seed=9)
        return ()

    monkeypatch.setattr(BuildSteps, "_step", faulty)
    variant = build(models.dense(tmp_path / "m.onnx")).variants[0]
    assert variant.accuracy.snr_db == 150 and "not simplified" in variant.notes[0]


def test_a_final_selection_is_judged_on_what_feeds_it(build, tmp_path):
    text = """g (float[1,64] x) => (float[1,3] best, int64[1,3] which, float[1,3] boxes) {
        scores = MatMul(x, v)
        all = MatMul(x, w)
        best, which = TopK(scores, k)
        boxes = GatherElements <axis = 1> (all, which)
    }"""
    weights = {"v": normal(64, 99) / 20, "w": normal(64, 99, seed=3) / 20, "k": np.array([3])}
    manifest = build(models.save(tmp_path / "m.onnx", text, **weights), samples=X)
    assert [spec.name for spec in manifest.golden.judged] == ["scores", "all"]
    assert [spec.name for spec in manifest.interface.outputs] == ["best", "which", "boxes"]
    wanted = (*manifest.interface.outputs, *manifest.golden.judged)
    (answer,) = run(tmp_path / "out", manifest.variant("onnx-int8"), [{"x": X["x"][:1]}], wanted)
    assert answer["which"][0, 0] == answer["scores"].argmax()


@pytest.mark.parametrize(
    ("after", "judged"),
    [
        ("y = If(c) <then_branch = a () => (p) { p = MatMul(x, w) }, ELSE>", ["y"]),
        (
            "t = MatMul(x, w)  y = If(c) <then_branch = a () => (p) { p = Abs(t) }, ELSE>",
            ["s", "t"],
        ),
        ('t = Where(c, x, x)  y = Einsum <equation = "ij,jk->ik"> (t, w)', ["y"]),
        ("t = Where(c, x, x)  y = com.microsoft.FusedMatMul(t, w)", ["y"]),
    ],
)
def test_layers_that_a_selection_routes_to_are_judged(after, judged):
    after = after.replace("ELSE", "else_branch = b () => (q) { q = Neg(x) }")
    text = f"""<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
    g (float[1,64] x, float[64,64] w) => (float[1,64] y) <float[1,64] s, float[1,64] t> {{
        s = MatMul(x, w)  best = ArgMax <axis = 1> (s)  c = Cast <to = 9> (best)  {after}
    }}"""
    graph = ir.from_onnx_text(text).graph
    assert [value.name for value in judged_values(graph)] == judged


def test_a_failed_optimizer_shows_in_the_notes(build, tmp_path, monkeypatch):
    def broken(model, steps):
        raise RuntimeError("no luck")

    monkeypatch.setitem(OPTIMIZERS, "onnxslim", broken)
    monkeypatch.setattr(BuildSteps, "_step", lambda _, s, *a: getattr(onnx_steps, s)(*a))
    (variant,) = build(models.dense(tmp_path / "m.onnx")).variants
    assert variant.notes == ("onnxslim failed and was left out: no luck",)


def test_fp16_alone_takes_its_ranges_from_the_samples(build, tmp_path):
    text = "g (float[1,64] x) => (float[1,16] y) { big = MatMul(x, w)  y = Softsign(big) }"
    rows = normal(200, 64)
    rows[20:] *= 30_000
    model = models.save(tmp_path / "m.onnx", text, w=normal(64, 16))
    manifest = build(model, samples={"x": rows}, variants=["onnx-fp32", "onnx-fp16"])
    assert "overflow" in manifest.left_out[0].reason


def test_too_few_class_names_are_refused_without_samples_too(build, tmp_path):
    with pytest.raises(InputError, match="2 class names for 16 scores"):
        build(models.dense(tmp_path / "m.onnx"), class_names=["cat", "dog"])


def test_a_recognisers_own_dictionary_gets_its_blank_and_space(build, tmp_path):
    text = "g (float[N,9,8] x) => (float[N,9,5] y) { a = MatMul(x, w) y = Add(a, b) }"
    weights = {"w": normal(8, 5), "b": np.float32([9, 0, 0, 0, 0])}
    path = models.save(tmp_path / "m.onnx", text, metadata={"character": "#\n\u3000\n1"}, **weights)
    manifest = build(path, variants=["onnx-fp32"])
    assert manifest.interface.class_names == ("", "#", "\u3000", "1", " ")


def test_a_missing_variant_file_is_refused_before_the_model_is_read(build, tmp_path):
    with pytest.raises(InputError, match=r"lost\.tflite"):
        build("absent.onnx", target="coral", variant_files={"edgetpu-int8": "lost.tflite"})


def test_external_weights_come_along_or_are_named(build, tmp_path):
    path = models.dense(tmp_path / "m.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin")
    (variant,) = build(path, variants=["onnx-fp32"]).variants
    (tmp_path / "w.bin").unlink()
    (answer,) = run(tmp_path / "out", variant, [{"x": np.eye(64, dtype="f")}])
    assert (answer["y"] == normal(64, 16, seed=1) / 20).all()
    with pytest.raises(InputError, match=r"w\.bin"):
        build(path)


def test_large_weights_travel_as_one_file_named_by_its_hash(tmp_path, monkeypatch):
    monkeypatch.setattr("host_tools.graph.files.saving.MAX_EMBEDDED_BYTES", 0)
    blobs = BlobDirectory(tmp_path / "blobs")
    blobs.folder.mkdir()
    stored = store_onnx(Converted(models.dense(tmp_path / "m.onnx")), TARGETS["local"], blobs)
    assert set(map(Blob.of_file, blobs.folder.iterdir())) == {stored.file, stored.weights}
    assert blobs.holds(stored.weights)
    (answer,) = run(blobs.folder, stored, [{"x": np.eye(64, dtype="f")}])
    assert (answer["y"] == normal(64, 16, seed=1) / 20).all()


def test_a_ready_made_tflite_file_is_its_own_variant(build, tmp_path):
    path = ROOT / "sdk/checks/models/pair.int8.tflite"
    manifest = build(path, target="rpi")
    assert verdicts(manifest) == {"tflite-int8": "passed"}
    assert manifest.variants[0].file == Blob.of_file(path)
    assert set(verdicts(build(path, target="coral"))) == {"tflite-int8", "edgetpu-int8"}
    with pytest.raises(InputError, match="cannot become onnx-fp32"):
        build(path, variants=["onnx-fp32"])


@pytest.mark.full
def test_a_variant_is_built_from_one_that_is_not_shipped(tmp_path, monkeypatch):
    for name, value in coral.environment(tmp_path / "coral").items():
        monkeypatch.setenv(name, value)
    model = models.convolutions(tmp_path / "m.onnx")
    shapes, samples = {"x": (1, 3, 8, 8)}, {"x": normal(40, 3, 8, 8)}
    options = BuildOptions(shapes=shapes, samples=samples)
    manifest = build_files(model, options, tmp_path / "out", target="coral")
    assert verdicts(manifest) == dict.fromkeys(TARGETS["coral"].variants, "passed")
    int8, compiled = map(manifest.variant, ("tflite-int8", "edgetpu-int8"))
    assert compiled.accuracy == int8.accuracy and compiled.file != int8.file


def test_a_newer_opset_is_restated_or_refused_with_both_versions(build, tmp_path):
    text = "g (float[N,8] x) => (float[N,1] y) { a = %s(x)  y = ReduceMean(a, axes) }"
    newer = {"opset": 20, "ir_version": 10, "axes": np.array([1])}
    options = {"target": "jetson", "variants": ["onnx-fp32"]}
    (variant,) = build(models.save(tmp_path / "m.onnx", text % "Relu", **newer), **options).variants
    assert (variant.opset, variant.ir_version, variant.accuracy.snr_db) == (17, 8, 150)
    with pytest.raises(ConversionError, match=r"opset 20 .* up to 17.* Mish"):
        build(models.save(tmp_path / "m.onnx", text % "Mish", **newer), **options)


@pytest.mark.parametrize("target", ["local", "rpi"])
def test_int8_does_not_saturate_on_this_host_whatever_the_target(build, tmp_path, target):
    text = "g (float[N,64] x) => (float[N,16] y) { y = MatMul(x, w) }"
    model = models.save(tmp_path / "m.onnx", text, w=np.ones((64, 16), "f") * normal(16))
    x = np.random.default_rng(0).uniform(0.9, 1, (60, 64))
    names = ["onnx-int8", "onnx-int8-dynamic"]
    manifest = build(model, target=target, variants=names, samples={"x": x})
    assert [variant.accuracy.snr_db > 40 for variant in manifest.variants] == [True, True]
    assert target == "local" or not any(variant.notes for variant in manifest.variants)


def test_metadata_and_class_names_carry_over(build, tmp_path):
    names = {number: f"class {number}" for number in range(16)}
    path = models.dense(tmp_path / "m.onnx", metadata={"names": str(names), "by": "a", "to": "b"})
    manifest = build(onnx.load(path), meta={"by": "c"}, samples=X, variants=["onnx-fp32"])
    assert manifest.interface.class_names == tuple(names.values())
    assert (manifest.name, manifest.metadata["by"], manifest.metadata["to"]) == ("model", "c", "b")
    assert manifest.variants[0].accuracy.measure == "expected_drop"


def test_a_metric_is_found_in_the_working_folder(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_measures.py").write_text(
        "def close(outputs, original):\n"
        "    return 1 - max(abs(a['y'] - b['y']).max() for a, b in zip(outputs, original))\n"
    )
    manifest = build(models.dense(tmp_path / "m.onnx"), samples=X, metric="my_measures:close")
    judged = (*manifest.variants, *manifest.left_out)
    assert {item.accuracy.measure for item in judged if item.accuracy} == {"metric_drop"}
    assert verdicts(manifest)["onnx-int8"] == "inaccurate"
    with pytest.raises(InputError, match="Did you mean 'close'"):
        build("m.onnx", samples=X, metric="my_measures:clse")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "empty"), (b"version https://git-lfs.github.com/spec/v1\n", "lfs"), (b"hi", "ONNX")],
)
def test_a_bad_model_is_bad_input(build, tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=message):
        build(tmp_path / "m.onnx")
    assert not list((tmp_path / "out").iterdir())


def test_a_model_that_does_not_run_is_bad_input(build, tmp_path):
    text = "g (float[N] x) => (float[7] y) { y = Reshape(x, s) }"
    with pytest.raises(InputError, match=r"fails on synthetic inputs.*--samples"):
        build(models.save(tmp_path / "m.onnx", text, s=np.array([7])))
    with pytest.raises(InputError, match="Add --samples"):
        build(models.dense(tmp_path / "m.onnx"), variants=["onnx-int8"])


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("g (float[3] x) => (float[3] y) { y = RandomNormalLike(x) }", 8, "opset 9 or later"),
        ("g (bfloat16[3] x) => (float[3] y) { y = Cast <to = 1> (x) }", 17, "numpy lacks"),
        ("g (float[3] x) => (float[3] y) { y = Relu(x) }", 99, "opset 99.* up to"),
        ("g (int16[3] x) => (int16[3] y) { y = Relu(x) }", 17, "cannot load.*standard operators"),
    ],
)
def test_a_model_that_cannot_be_checked_is_refused_by_name(build, tmp_path, text, opset, message):
    with pytest.raises(InputError, match=message):
        build(models.save(tmp_path / "m.onnx", text, opset))


def test_twin_node_names_and_weights_among_the_inputs_do_no_harm(build, tmp_path):
    text = """g (float[N,64] x, float[64,16] w) => (float[N,16] y) {
        [twin] a = MatMul(x, w)
        [twin] y = Tanh(a)
    }"""
    manifest = build(models.save(tmp_path / "m.onnx", text, w=normal(64, 16) / 9), samples=X)
    assert [spec.name for spec in manifest.interface.inputs] == ["x"]
    assert list(verdicts(manifest).values()) == ["passed"] * 3 + ["unavailable"]


def test_names_in_other_scripts_stay_apart():
    names = [default_name(f"{stem}.onnx") for stem in ("猫", "犬", "猫-v2", "犬-v2", "x" * 99)]
    assert len(set(names)) == 5
    assert all(map(is_name, names))
