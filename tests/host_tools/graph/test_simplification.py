from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks.models.graphs import inpainting_graph
from host_tools.graph.checking.equivalence import check_close
from host_tools.graph.simplify import optimizers
from host_tools.graph.simplify.passes import PASSES, steps_without
from host_tools.graph.simplify.simplification import simplify
from host_tools.graph.surgery.extraction import extract
from sdk.errors import ConversionError, InputError
from tests.host_tools.graph import models
from tests.host_tools.graph.models import assert_same, chain, files_in, model, noise, operators, run

IMAGE = "g (float[1,2,6,6] x) => (float[?,?,?,?] y) "
# For each pass: a graph, and the operators that are left of it.
CASES = {
    "fold-constants": (IMAGE + "{ c = Sin(k)  y = Div(c, x) }", ["Div"]),
    "remove-no-ops": (IMAGE + "{ a = Identity(x)  b = Dropout(a)  y = Tanh(b) }", ["Tanh"]),
    "merge-duplicates": (IMAGE + "{ a = Tanh(x)  b = Tanh(x)  y = Add(a, b) }", ["Tanh", "Add"]),
    "fuse-batchnorm": (
        IMAGE + "{ a = Conv(x, w)  y = BatchNormalization(a, s, s, s, s) }",
        ["Conv"],
    ),
    "fuse-bias": (IMAGE + "{ a = Conv(x, w)  y = Add(a, k) }", ["Conv"]),
    "fuse-pad": (
        IMAGE + "<int64[8] p = {0,0,1,1,0,0,1,1}> { a = Pad(x, p)  y = Conv(a, w) }",
        ["Conv"],
    ),
    "fuse-matmul": (
        "g (float[3,2] x) => (float[3,2] y) { a = MatMul(x, m)  y = Add(a, s) }",
        ["Gemm"],
    ),
    "fuse-activations": (IMAGE + "{ a = Softmax<axis=3>(x)  y = Log(a) }", ["LogSoftmax"]),
    "merge-transposes": (
        IMAGE + "{ a = Transpose<perm=[0,2,3,1]>(x)  y = Transpose<perm=[0,2,1,3]>(a) }",
        ["Transpose"],
    ),
    "merge-reshapes": (
        "g (float[1,1,3] x) => (float[3] y) <int64[1] z = {0}>"
        "{ a = Squeeze(x, z)  y = Squeeze(a, z) }",
        ["Squeeze"],
    ),
    "merge-concats": (IMAGE + "{ a = Concat<axis=1>(x, x)  y = Concat<axis=1>(a, x) }", ["Concat"]),
    "merge-slices": (
        IMAGE + "<int64[1] b = {1}, int64[1] e = {4}, int64[1] h = {2},"
        "int64[1] v = {3}, int64[1] o = {1}>"
        "{ a = Slice(x, b, e, h, o)  y = Slice(a, b, e, v, o) }",
        ["Slice"],
    ),
    "merge-arithmetic": (IMAGE + "{ a = Mul(x, k)  y = Mul(a, k) }", ["Mul"]),
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


@pytest.mark.parametrize("name", CASES)
def test_pass_works_and_can_be_skipped(out, name):
    text, expected = CASES[name]
    proto = model(text, w=(2, 2, 3, 3), s=(2,), k=(1, 2, 1, 1), m=(2, 2))
    feeds = {"x": noise(*(d.dim_value for d in proto.graph.input[0].type.tensor_type.shape.dim))}
    simplify(proto, out)
    assert operators(out) == expected
    assert_same(run(out, feeds), run(proto, feeds))
    simplify(proto, out, skip=[name])
    assert operators(out) == [node.op_type for node in proto.graph.node]


def test_every_pass_is_tested_and_every_step_exists():
    from onnxscript.rewriter.rules import common
    from onnxsim import onnxsim_cpp2py_export as core
    from onnxslim.core import OptimizationSettings
    from onnxslim.core.pattern.registry import get_fusion_patterns

    assert {entry.name for entry in PASSES} == {*CASES, "inline-functions"}
    steps = steps_without(())
    for wanted, offered in (
        (steps.onnxsim, core._list_other_optimizers() + core._list_optimizers()),
        (steps.onnxslim, [*OptimizationSettings.keys(), *get_fusion_patterns()]),
        (steps.onnxscript, dir(common)),
    ):
        assert set(wanted.split()) - set(offered) == {"constant_folding"} - set(offered)


def test_functions_are_inlined_unless_skipped(out):
    feeds = {"x": noise(2, 32)}
    simplify(models.with_function(), out)
    assert operators(out) == ["MatMul", "Tanh"] * 2
    assert not onnx.load(out).functions
    assert simplify(models.with_function(), out, skip=["inline-functions"]).notes == ()
    assert operators(out) == ["Block"] * 2
    assert_same(run(out, feeds), run(models.with_function(), feeds))


def test_loop_and_scan_bodies_are_simplified(out):
    result = simplify(models.looping(), out)
    assert result.operators_after < result.operators_before and result.notes == ()
    assert_same(run(out, {"x": noise(3, 32)}), run(models.looping(), {"x": noise(3, 32)}))


def test_both_branches_of_an_if_keep_their_answers(out):
    simplify(models.branching(), out)
    for flag in (True, False):
        feeds = {"x": noise(2, 32), "flag": np.array(flag)}
        assert_same(run(out, feeds), run(models.branching(), feeds))


def test_matrices_computed_from_shapes_fold_once_the_shape_is_fixed(tmp_path, out):
    inpainting_graph(tmp_path / "in.onnx", 100)
    result = simplify(tmp_path / "in.onnx", out, shapes={"image": (1, 3, 8, 12)})
    assert not {"Shape", "Range", "Sin", "Cos", "Constant"} & set(operators(out))
    assert [spec.shape for spec in (*result.inputs, *result.outputs)] == [
        (1, 3, 8, 12),
        (1, 1, 8, 12),
        (1, 3, 8, 12),
    ]
    assert {row.operator: row.after for row in result.by_operator if row.after} == Counter(
        operators(out)
    )


def test_free_sizes_stay_free_despite_stale_records(out):
    proto = model(
        """g (float[?,?] x, float[1] unused) => (float[1,1] y) <float[1,1] a> {
            a = Tanh(x)  t = Transpose(a)  s = Shape(t)  r = Reshape(a, s)  y = Relu(r)
        }"""
    )
    result = simplify(proto, out)
    assert [spec.shape for spec in result.inputs] == [("?", "?"), (1,)]
    feeds = {"x": noise(5, 3), "unused": noise(1)}
    assert run(out, feeds)["y"].shape == (3, 5)


@pytest.mark.parametrize("second", ["{1}, {3}, {1}", "{0}, {9}, {3}", "{-1}, {-9}, {-2}"])
def test_chained_slices_with_steps_keep_their_answers(out, second):
    start, end, step = second.split(", ")
    proto = model(
        f"""g (float[20] x) => (float[?] y) <
            int64[1] b = {{1}}, int64[1] e = {{18}}, int64[1] z = {{0}}, int64[1] s = {{2}},
            int64[1] b2 = {start}, int64[1] e2 = {end}, int64[1] s2 = {step}
        > {{ a = Slice(x, b, e, z, s)  y = Slice(a, b2, e2, z, s2) }}"""
    )
    simplify(proto, out)
    assert_same(run(out, {"x": noise(20)}), run(proto, {"x": noise(20)}))


def test_tiny_epsilon_is_no_no_op(out):
    proto = model(
        "g (float[4] x) => (float[4] y) <float e = {1e-12}> { a = Add(x, e)  y = Div(x, a) }"
    )
    simplify(proto, out, samples=[{"x": np.ones(4, np.float32)}])
    assert np.isfinite(run(out, {"x": np.zeros(4, np.float32)})["y"]).all()


def test_quantized_weights_stay_quantized(out):
    text = """g (float[1,4] x) => (float[1,4] y) <float s = {0.1}> {
        w = DequantizeLinear(q, s)  y = MatMul(x, w)
    }"""
    simplify(model(text, q=np.ones((4, 4), np.int8)), out)
    assert operators(out) == ["DequantizeLinear", "MatMul"]


def test_nothing_is_written_when_an_optimizer_changes_answers(out, monkeypatch):
    def faulty(graph, steps):
        graph.graph[-1].op_type = "Relu"
        return graph

    monkeypatch.setitem(optimizers.OPTIMIZERS, "onnxslim", faulty)
    out.write_text("older")
    with pytest.raises(ConversionError, match="Nothing was written: 'y' would change"):
        simplify(chain(), out)
    assert (out.read_text(), files_in(out.parent)) == ("older", ["out.onnx"])


def test_a_saturated_sigmoid_does_not_hide_a_change(out, monkeypatch):
    def faulty(graph, steps):
        graph.graph[0].op_type = "Cos"
        return graph

    monkeypatch.setitem(optimizers.OPTIMIZERS, "onnxslim", faulty)
    text = """g (float[4] x) => (float[4] y) <float far = {50}> {
        a = Sin(x)  b = Sub(a, far)  y = Sigmoid(b)
    }"""
    with pytest.raises(ConversionError, match="'y, before its Sigmoid' would change"):
        simplify(model(text), out)


def test_an_optimizer_that_fails_is_reported(out, monkeypatch):
    monkeypatch.setitem(optimizers.OPTIMIZERS, "onnxsim", lambda graph, steps: 1 / 0)
    assert simplify(chain(), out).notes == ("onnxsim failed and was left out: division by zero",)


@pytest.mark.parametrize("found", [[640, 0.0], [640, np.nan], [640, np.inf], [640], [642, 0.2]])
def test_comparison_sees_small_values_beside_large_ones(found):
    with pytest.raises(ConversionError):
        check_close([{"y": np.float32([640, 0.2])}], [{"y": np.float32(found)}], "")


def test_model_that_cannot_be_compared_needs_no_check(out):
    proto = model("g (bfloat16[2] x) => (float[2] y) { y = Cast <to = 1> (x) }")
    with pytest.raises(InputError, match="--no-check"):
        simplify(proto, out)
    assert simplify(proto, out, check=False).check.method == "skipped"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"xx": (1, 64)}}, "Did you mean 'x'"),
        ({"shapes": {"x": (1, 65)}}, r"takes \(N, 64\)"),
        ({"shapes": {"x": (0, 64)}}, "1 or more"),
        ({"skip": ["fuse-batchnrm"]}, "Did you mean 'fuse-batchnorm'"),
    ],
)
def test_bad_options_are_explained(out, options, message):
    with pytest.raises(InputError, match=message):
        simplify(chain(), out, **options)


def test_loop_that_never_runs_keeps_the_shape_of_its_empty_result(tmp_path):
    proto = model(
        """g (int64 trips, float[N] x) => (float[?,4] y) <bool go = {1}> {
            y = Loop(trips, go) <body = step (int64 i, bool on) => (bool still, float[4] row) {
                still = Identity(on)  row = Neg(x)
            }>
        }"""
    )
    feeds = {"trips": np.array(0), "x": noise(4)}
    assert run(proto, feeds)["y"].shape == (0, 4)
    for result in (
        simplify(proto, tmp_path / "simple.onnx", samples=[feeds]),
        extract(proto, tmp_path / "part.onnx", outputs=["y"]),
    ):
        assert run(result.path, feeds)["y"].shape == (0, 4)


REGROUPED = """g (float[N,N,4] x) => (float[A,B,4] y)
    <int64[1] first = {0}, int64[1] second = {1}, int64[1] four = {4}> {
    r = Relu(x)  s = Shape(r)  rows = Gather(s, first)  columns = Gather(s, second)
    t = Concat<axis=0>(columns, rows, four)  q = Reshape(r, t)  y = Neg(q) }"""
STRETCHED = """g (float[N,4] x, float[N,4] like) => (float[A,4] y) {
    r = Relu(x)  s = Shape(like)  e = Expand(r, s)  y = Neg(e) }"""


@pytest.mark.parametrize(
    ("text", "shapes", "expected"),
    [(REGROUPED, {"x": (2, 3, 4)}, (3, 2, 4)), (STRETCHED, {"x": (1, 4), "like": (5, 4)}, (5, 4))],
    ids=["in one input", "in two"],
)
def test_sizes_with_one_name_may_differ(out, text, shapes, expected):
    simplify(model(text), out)
    feeds = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    [found] = onnxruntime.InferenceSession(out).run(None, feeds)
    assert found.shape == expected
    assert onnx.load(out).graph.input == model(text).graph.input


def test_the_check_tries_sizes_with_one_name_apart(out, monkeypatch):
    def assuming(graph, steps):
        [reshape] = [node for node in graph.graph if node.op_type == "Reshape"] or [None]
        if reshape:
            reshape.outputs[0].replace_all_uses_with(reshape.inputs[0])
        return graph

    monkeypatch.setitem(optimizers.OPTIMIZERS, "onnxsim", assuming)
    with pytest.raises(ConversionError, match="Nothing was written"):
        simplify(model(REGROUPED.replace("N,N,4", "batch,batch,4")), out)


@pytest.mark.parametrize(
    "large",
    [
        "big = ConstantOfShape<value = float[1] {2}>(sizes)",
        "sides = Shape(x)  big = Expand(one, sides)",
        "row = Range(one, last, one)  column = Reshape(row, upright)  big = Mul(row, column)",
    ],
)
def test_folding_does_not_swell_a_small_file(tmp_path, large):
    proto = model(
        f"""g (float[500,500] x) => (float[500,500] y)
        <int64[2] sizes = {{500,500}}, int64[2] upright = {{500,1}}, float one = {{1}},
         float last = {{501}}> {{
            {large}  two = Add(one, one)  z = Mul(x, two)  y = Sub(z, big) }}"""
    )
    result = simplify(proto, tmp_path / "out.onnx")
    assert result.size < 10_000
    assert "Add" not in operators(result.path)
