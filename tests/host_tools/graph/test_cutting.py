import json

import numpy as np
import onnx
import pytest

from host_tools.graph.files import saving
from host_tools.graph.surgery import extraction
from host_tools.graph.surgery.extraction import extract
from host_tools.graph.surgery.splitting import split
from sdk.errors import ConversionError, InputError
from tests.host_tools.graph import models
from tests.host_tools.graph.models import (
    assert_same,
    chain,
    files_in,
    model,
    noise,
    operators,
    run,
    run_parts,
)

X = {"x": noise(2, 64)}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_head_and_tail_give_the_whole(tmp_path):
    head = extract(chain(), tmp_path / "head", outputs=["d"])
    tail = extract(chain(), tmp_path / "tail", inputs=["d"])
    assert str(tail.inputs[0]) == "d: float32 (N, 64)"
    assert [weight.name for weight in onnx.load(tail.path).graph.initializer] == ["w3"]
    assert_same(run(tail.path, run(head.path, X)), run(chain(), X))


def test_nodes_stand_for_their_inputs_and_outputs(out):
    result = extract(chain(), out, inputs=["second"], outputs=["skip"])
    assert [spec.name for spec in (*result.inputs, *result.outputs)] == ["b", "d"]
    assert operators(out) == ["MatMul", "Add"]


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ({"inputs": ["c"]}, "also needs 'b', or else 'x'"),
        ({"inputs": ["d"], "outputs": ["b"]}, "does not use 'd'"),
        ({"outputs": ["secnd"]}, "Did you mean 'second'"),
        ({}, "Name where to cut"),
    ],
)
def test_bad_cut_is_explained(out, ends, message):
    with pytest.raises(InputError, match=message):
        extract(chain(), out, **ends)


def test_cut_inside_a_branch_is_explained(out):
    with pytest.raises(InputError, match="'m' is inside a branch of the If node 'choice'"):
        extract(models.branching(), out, outputs=["m"])
    with pytest.raises(InputError, match="inside the local function 'Block'"):
        extract(models.with_function(), out, outputs=["m"])


def test_whole_if_keeps_what_its_branches_borrow(out):
    extract(models.branching(), out, outputs=["choice"])
    assert operators(out) == ["Relu", "If"]
    assert [weight.name for weight in onnx.load(out).graph.initializer] == ["w"]
    assert run(out, {"x": noise(2, 32), "flag": np.array(True)})["b"].shape == (2, 32)


def test_given_output_of_a_node_that_stays_is_really_used(out):
    proto = model("g (float[4] x) => (float[2] y) { a, b = Split(x)  y = Sub(a, b) }")
    extract(proto, out, inputs=["x", "a"])
    found = run(out, {"x": np.float32([0, 0, 1, 2]), "a": np.float32([10, 20])})
    assert found["y"].tolist() == [9, 18]


def test_cut_after_a_private_operator_finds_the_type(out):
    proto = model("g (float[2] x) => (float[2] y) { a = com.microsoft.Gelu(x)  y = Neg(a) }")
    assert extract(proto, out, inputs=["a"]).inputs[0].dtype == "float32"


def test_stale_recorded_shape_does_not_become_an_inputs(out):
    proto = chain()
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("d", 1, [1, 64]))
    assert extract(proto, out, inputs=["d"]).inputs[0].shape == ("N", 64)


def test_part_that_does_not_load_is_written_only_on_request(out):
    proto = model("g (float[2] x) => (float[2] y) { a = Neg(x)  y = local.Plugin(a) }")
    with pytest.raises(ConversionError, match="does not load in ONNX Runtime"):
        extract(proto, out, inputs=["a"])
    assert not out.exists()
    assert extract(proto, out, inputs=["a"], check=False).operators_after == 1
    assert extract(proto, out, outputs=["a"]).check.method == "identical"


@pytest.mark.parametrize("fault", ["weight", "operator", "edge", "branch"])
def test_check_catches_a_faulty_cut(out, monkeypatch, fault):
    real_cut = extraction.cut

    def faulty_cut(*arguments):
        part = real_cut(*arguments)
        graph = part.graph
        if fault == "weight":
            graph.initializers["w"].const_value = graph.initializers["v"].const_value.__class__(
                onnx.numpy_helper.from_array(noise(32, 32), "w")
            )
        elif fault == "operator":
            graph[0].op_type = "Tanh"
        elif fault == "edge":
            graph[-1].replace_input_with(0, graph.inputs[0])
        else:
            graph[1].attributes["else_branch"].value[0].op_type = "Abs"
        return part

    monkeypatch.setattr(extraction, "cut", faulty_cut)
    with pytest.raises(ConversionError, match="no longer computed as in the original"):
        extract(models.branching(), out, outputs=["y"])
    assert files_in(out.parent) == []


@pytest.mark.parametrize(
    ("proto", "feeds", "max_size", "count"),
    [
        (chain(), X, 20_000, 3),
        (chain(), X, 40_000, 2),
        (chain(), X, 10**9, 1),
        (models.branching(), {"x": noise(2, 32), "flag": np.array(True)}, 7000, 2),
        (models.with_function(), {"x": noise(2, 32)}, 7000, 2),
        (models.looping(), {"x": noise(3, 32)}, 7000, 2),
    ],
    ids=["three", "two", "one", "if", "function", "loop"],
)
def test_parts_fit_and_give_the_whole_models_outputs(out, proto, feeds, max_size, count):
    result = split(proto, out, max_size=max_size)
    assert len(result.parts) == count
    assert all((out / part.file).stat().st_size == part.size <= max_size for part in result.parts)
    assert_same(run_parts(out, feeds), run(proto, feeds))


def test_weights_go_with_their_readers_wherever_they_are_listed(out):
    proto = model(
        """g (float[1,64] x) => (float[1,64] y, float[1,64] x) {
            t = Transpose(w)  u = Transpose(v)  a = MatMul(x, t)  b = MatMul(a, u)  y = MatMul(b, t)
        }""",
        w=(64, 64),
        v=(64, 64),
    )
    parts = split(proto, out, max_size=20_000).parts
    assert [operators(out / part.file) for part in parts] == [["Transpose", "MatMul"]] * 3
    assert_same(run_parts(out, {"x": noise(1, 64)}), run(proto, {"x": noise(1, 64)}))


def test_external_weights_count_towards_a_parts_size(tmp_path, out, monkeypatch):
    monkeypatch.setattr(saving, "MAX_READ_BACK_BYTES", 0)
    out.mkdir()
    split(models.save_external(chain(), tmp_path / "in.onnx"), out, max_size=20_000)
    for part in json.loads((out / "parts.json").read_text())["parts"]:
        assert sum((out / part[key]).stat().st_size for key in ("file", "weights")) <= 20_000
    assert len(files_in(out)) == 7
    assert_same(run_parts(out, X), run(chain(), X))


def test_node_larger_than_a_part_is_named_and_nothing_is_left(out):
    with pytest.raises(InputError, match=r"'first' takes 16\.4 kB"):
        split(chain(), out, max_size=10_000)
    assert files_in(out.parent) == []


def test_folder_in_use_is_refused(out):
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="new or empty folder"):
        split(chain(), out, max_size=20_000)
