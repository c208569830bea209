import sys

import numpy as np
import pytest
from msgspec.structs import replace

from host_tools.converters.base import NotApplicableError
from host_tools.converters.ncnn import pnnx, variants
from host_tools.converters.ncnn.variants import to_ncnn_fp32
from host_tools.converters.tflite.variants import to_tflite_fp32
from host_tools.converters.tools import Tool
from sdk.errors import ConversionError, InputError
from sdk.runtimes.backends import open_runner
from sdk.runtimes.model_formats import ONNX
from tests.host_tools.converters.tflite_models import runner_config_of, source_of

CONV = "c = Conv<pads = [1,1,1,1]>(x, w)"
WEIGHTS = (4, 3, 3, 3)


def open_converted(source):
    return open_runner(replace(runner_config_of(source, to_ncnn_fp32(source)), runtime="ncnn"))


def assert_answers_alike(source, runner, shape):
    feeds = {"x": np.random.default_rng(1).normal(size=shape).astype(np.float32)}
    expected, found = open_runner(ONNX.runner_config(source.path, 1)).run(feeds), runner.run(feeds)
    assert list(found) == list(expected)
    for name, array in found.items():
        assert array.shape == expected[name].shape and array.flags.c_contiguous
        # Weights that were rounded to fp16, as pnnx does by default, are off by 1e-3.
        np.testing.assert_allclose(array, expected[name], atol=2e-5)


def test_callers_keep_the_names_the_batch_and_the_free_sizes(tmp_path):
    graph = f"""g (float[N,3,H,W] x) => (float[N,4,H,W] map, float[N,4] mean) {{
        {CONV}  map = Relu(c)  p = GlobalAveragePool(map)  mean = Flatten(p) }}"""
    source = source_of(tmp_path, graph, w=WEIGHTS)
    runner = open_converted(source)
    for shape in ((1, 3, 7, 9), (5, 3, 40, 3), (0, 3, 4, 4)):
        assert_answers_alike(source, runner, shape)
    with pytest.raises(InputError, match="none of them may be 0"):
        runner.run({"x": np.zeros((1, 3, 0, 4), np.float32)})


def test_sizes_of_one_name_must_agree(tmp_path):
    """ncnn would answer from memory past the end of the smaller input, or crash."""
    graph = "g (float[1,3,T] a, float[1,3,T] b) => (float[1,6,T] y) { y = Concat<axis = 1>(a, b) }"
    runner = open_converted(source_of(tmp_path, graph))
    short, long = np.ones((1, 3, 4), np.float32), np.ones((1, 3, 8), np.float32)
    assert runner.run({"a": short, "b": short})["y"].shape == (1, 6, 4)
    with pytest.raises(InputError, match="'T' is 8 on axis 2 of 'a' and 4 on axis 2 of 'b'"):
        runner.run({"a": long, "b": short})


def test_a_model_that_takes_unequal_sizes_of_one_name_is_refused(tmp_path):
    graph = "g (float[1,3,T] a, float[1,3,T] b) => (float[1,3,?] y) { y = Concat<axis = 2>(a, b) }"
    with pytest.raises(ConversionError, match=r"For a 1x3x16, b 1x3x48, .*--shape"):
        to_ncnn_fp32(source_of(tmp_path, graph))


def test_a_fixed_batch_of_several_rows_is_kept(tmp_path):
    graph = f"g (float[2,3,5,5] x) => (float[2,4,5,5] y) {{ {CONV}  y = Relu(c) }}"
    source = source_of(tmp_path, graph, w=WEIGHTS)
    assert_answers_alike(source, open_converted(source), (2, 3, 5, 5))


@pytest.mark.parametrize(
    ("graph", "said"),
    [
        ("(int64[1,4] x) => (float[1,4] y) { y = Cast<to = 1>(x) }", "'x' is int64"),
        ("(float[1,4] x) => (int64[1,1] y) { y = ArgMax<axis = 1>(x) }", "'y' is int64"),
        ("(float[2] x, float s) => (float[2] y) { y = Mul(x, s) }", r"'s' has the shape \(\)"),
        ("(float[N,2] a, float[M,2] b) => (float[?,2] y) { y = Add(a, b) }", "on their own"),
        ("(float[2] u, float[2] x) => (float[2] y) { y = Relu(x) }", "'u' is unused"),
        ("(float[N,4] x) => (float[N,4] y) { y = Softmax<axis = 0>(x) }", "one row at a time"),
        ("(float[1,2,2] x) => (float[1] y) { y = Det(x) }", "no ncnn layer .*: Det"),
    ],
)
def test_what_ncnn_cannot_do_is_unavailable(tmp_path, graph, said):
    with pytest.raises(NotApplicableError, match=said):
        to_ncnn_fp32(source_of(tmp_path, f"g {graph}"))


def test_rows_that_meet_are_refused(tmp_path):
    graph = "g (float[N,4] x) => (float[N,4] y) { m = ReduceMax<axes = [0]>(x)  y = Add(x, m) }"
    with pytest.raises(ConversionError, match=r"For x 3x4, ncnn does not .*--shape x=1x4"):
        to_ncnn_fp32(source_of(tmp_path, graph))


def test_a_size_that_only_the_original_refuses_keeps_the_variant_out(tmp_path):
    """As in a detector's neck. ncnn would join two maps of different sizes without a word."""
    graph = """g (float[1,3,H,W] x) => (float[1,7,H,W] y) <float[4] twice = {1, 1, 2, 2}> {
        c = Conv<pads = [1,1,1,1], strides = [2,2]>(x, w)
        r = Resize<mode = "nearest", coordinate_transformation_mode = "asymmetric",
                   nearest_mode = "floor">(c, , twice)
        y = Concat<axis = 1>(x, r) }"""
    with pytest.raises(NotApplicableError, match=r"refuses x 1x3x65x64.*--shape x=1x3x64x64"):
        to_ncnn_fp32(source_of(tmp_path, graph, w=WEIGHTS))


def test_the_size_just_below_the_smallest_is_tried(tmp_path):
    """ncnn refuses a side of 1 here, but reads past the edge of a side of 2."""
    graph = "g (float[1,3,H,W] x) => (float[1,4,?,?] y) { y = Conv<strides = [2,2]>(x, w) }"
    with pytest.raises(NotApplicableError, match="refuses x 1x3x2x64"):
        to_ncnn_fp32(source_of(tmp_path, graph, w=WEIGHTS))


def cutting(folder, axis, start, end):
    graph = "g (float[N,T,4] x) => (float[?,?,?] y) { t = Tanh(x)  y = Slice(t, start, end, axis) }"
    bounds = {"start": start, "end": end, "axis": axis}
    return source_of(folder, graph, **{name: np.int64([each]) for name, each in bounds.items()})


@pytest.mark.parametrize(("axis", "start", "end"), [(1, 0, 100), (1, -100, 2**62), (0, 0, 100)])
def test_a_cut_beyond_the_sizes_that_are_tried_is_refused(tmp_path, axis, start, end):
    with pytest.raises(NotApplicableError, match=r"cuts a free size at 100.*--shape x=1x16x4"):
        to_ncnn_fp32(cutting(tmp_path, axis, start, end))


def test_a_cut_of_a_fixed_size_is_kept(tmp_path):
    source = cutting(tmp_path, 2, 1, 4)
    assert_answers_alike(source, open_converted(source), (2, 101, 4))


def test_tflite_refuses_a_cut_batch_too(tmp_path):
    graph = "g (float[N,4] x) => (float[?,4] y) { y = Slice(x, start, end) }"
    with pytest.raises(NotApplicableError, match=r"cuts its batch at 8.*--shape x=1x4"):
        to_tflite_fp32(source_of(tmp_path, graph, start=np.int64([0]), end=np.int64([8])))


def test_a_file_that_answers_otherwise_is_refused(tmp_path, monkeypatch):
    def with_other_weights(*arguments):
        converted = pnnx.run_pnnx(*arguments)
        converted.weights.write_bytes(converted.weights.read_bytes()[:-4] + bytes(4))
        return converted

    monkeypatch.setattr(variants, "run_pnnx", with_other_weights)
    source = source_of(
        tmp_path, f"g (float[1,3,5,5] x) => (float[1,4,5,5] c) {{ {CONV} }}", w=WEIGHTS
    )
    with pytest.raises(ConversionError, match=r"'c'.* differs"):
        to_ncnn_fp32(source)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("import os; os.abort()", "crashed with signal 6"),
        ("import time; time.sleep(60)", "did not finish within 1 s"),
        ("", "it wrote no file"),
    ],
)
def test_a_converter_that_crashes_or_hangs_gives_the_reason(tmp_path, monkeypatch, code, said):
    program = tmp_path / "pnnx"
    program.write_text(f"#!{sys.executable}\n{code}")
    program.chmod(0o755)
    monkeypatch.setattr(Tool, "find_program", lambda *_: program)
    monkeypatch.setattr(pnnx, "_SECONDS", 1 if "sleep" in code else 60)
    with pytest.raises(ConversionError, match=said):
        to_ncnn_fp32(source_of(tmp_path, "g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }"))


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(variants, "is_installed", lambda: False)
    with pytest.raises(NotApplicableError, match=r"pip install '\.\[host,ncnn\]'"):
        to_ncnn_fp32(source_of(tmp_path, "g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }"))
