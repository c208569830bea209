"""The variants that an Arm core computes in fp16, as a host without such a core builds them."""

from dataclasses import replace as changed

import numpy as np
import pytest
from msgspec.structs import replace

from host_tools.builder.options import BuildOptions
from host_tools.builder.pipeline import build_files
from host_tools.builder.variants import RECIPES
from sdk.bundle.manifest import encode_manifest
from sdk.runtimes.backends import ARM_FP16_VARIANTS
from sdk.store.reader import Store
from tests.host_tools.builder import models
from tests.host_tools.builder.models import normal

FP16 = "openvino-fp16"


@pytest.fixture
def build(tmp_path, shared_worker, monkeypatch):
    monkeypatch.setenv("EDGE_SKIP_RUNTIMES", "openvino")

    def build(model, samples):
        options = BuildOptions(cache=False, variants=["onnx-fp32", FP16], samples={"x": samples})
        return build_files(model, options, tmp_path / "out", target="rpi")

    return build


def test_the_host_and_the_device_agree_on_which_variants_these_are():
    assert {name for name, each in RECIPES.items() if each.fp16_of} == set(ARM_FP16_VARIANTS)


def test_it_ships_the_float_file_and_is_judged_with_rounding(build, tmp_path):
    manifest = build(models.dense(tmp_path / "m.onnx"), normal(200, 64))
    exact, half = manifest.variants
    assert (half.name, half.precision, half.file) == (FP16, "fp16", exact.file)
    assert 40 < half.accuracy.snr_db < 65 and 40 < min(half.replay_snr_db) < 65
    assert max(half.guard.ranges[0].high) < 20
    assert [each.variant for each in half.guard.fallbacks] == ["onnx-fp32"]
    assert b'"openvino-fp16+guard"' in encode_manifest(manifest)

    def precision(manifest, name):
        return Store(tmp_path).runner_config(manifest, name, "openvino", "cpu", 1, {}).precision

    assert (precision(manifest, FP16), precision(manifest, "onnx-fp32")) == ("fp16", "fp32")
    of_fp16_model = replace(manifest, variants=(replace(exact, precision="fp16"),))
    assert precision(of_fp16_model, "onnx-fp32") == "fp32"


def test_a_model_that_overflows_is_left_out(build, tmp_path):
    [left] = build(models.overflowing(tmp_path / "m.onnx"), normal(40, 3, 8, 8)).left_out
    assert (left.name, left.verdict) == (FP16, "inaccurate")
    assert "NaN" in left.reason


def test_it_has_a_guard_even_where_no_input_can_be_bounded(build, tmp_path):
    text = "g (int64[1,4] x) => (float[1,4,8] y) { y = Gather(table, x) }"
    model = models.save(tmp_path / "m.onnx", text, table=normal(50, 8))
    ids = np.random.default_rng(0).integers(0, 50, (40, 4))
    assert build(model, ids).variant(FP16).guard is not None


def test_a_final_selection_is_not_left_to_fp16(build, tmp_path):
    text = "g (float[N,8] x) => (int64[N,1] y) { a = MatMul(x, w)  y = ArgMax <axis = 1> (a) }"
    [left] = build(models.save(tmp_path / "m.onnx", text, w=normal(8, 4)), normal(40, 8)).left_out
    assert (left.verdict, "final ArgMax" in left.reason) == ("unavailable", True)


def test_ncnn_ships_one_pair_of_files_for_both_precisions(tmp_path, shared_worker):
    names, samples = ["ncnn-fp32", "ncnn-fp16"], {"x": normal(200, 64)}
    options = BuildOptions(cache=False, variants=names, samples=samples)
    model = models.dense(tmp_path / "m.onnx")
    manifest = build_files(model, options, tmp_path / "out", target="rpi")
    exact, half = manifest.variants
    assert len(half.blobs) == 2 and half.blobs == exact.blobs
    assert half.input_bindings == exact.input_bindings != ()
    assert half.accuracy.snr_db < 65 < exact.accuracy.snr_db
    assert half.guard.fallbacks[0].variant == "ncnn-fp32"
    assert {"ncnn", "pnnx"} <= set(manifest.tools)


def test_a_converter_that_is_missing_takes_only_its_own_variants_along(
    tmp_path, shared_worker, monkeypatch
):
    monkeypatch.setitem(RECIPES, "ncnn-fp32", changed(RECIPES["ncnn-fp32"], converter="absent:run"))
    variants = ["ncnn-fp32", "ncnn-fp16", FP16]
    options = BuildOptions(cache=False, variants=variants, samples={"x": normal(40, 64)})
    manifest = build_files(models.dense(tmp_path / "m.onnx"), options, tmp_path, target="rpi")
    assert [each.name for each in manifest.variants] == [FP16]
    [(verdict, reason)] = {(each.verdict, each.reason) for each in manifest.left_out}
    assert verdict == "unavailable" and "converter cannot be loaded" in reason
