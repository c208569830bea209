import numpy as np
import onnx
import pytest

from host_tools.graph.files.loading import load_model
from host_tools.graph.specs import input_specs
from host_tools.graph.surgery.editing import edit
from host_tools.graph.surgery.removal import Removal
from sdk.errors import ConversionError, InputError
from tests.host_tools.graph import models
from tests.host_tools.graph.models import assert_same, chain, model, noise, operators, run

X = {"x": noise(2, 64)}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def test_node_that_keeps_type_and_shape_is_bypassed(out):
    result = edit(chain(), out, remove_nodes=["relu", "second"])
    assert result.removed == (Removal("relu", "a"), Removal("second", "a"))
    assert (result.dropped_nodes, result.check.method) == ((), "loaded")
    w1, _, w3 = map(onnx.numpy_helper.to_array, chain().graph.initializer)
    raw = 2 * (X["x"] @ w1) @ w3
    assert_same(run(out, X), {"y": raw / (1 + np.abs(raw))})
    assert len(onnx.load(out).graph.initializer) == 2


def test_output_keeps_its_name_when_the_last_node_goes(out):
    edit(chain(), out, remove_nodes=["squash"])
    assert operators(out)[-1] == "MatMul" and list(run(out, X)) == ["y"]
    edit(chain(), out, remove_nodes=["squash"], add_outputs=["e"])
    found = run(out, X)
    assert np.array_equal(found["y"], found["e"])
    edit(model("g (float[2] x) => (float[2] y) { y = Neg(x) }"), out, remove_nodes=["y"])
    assert operators(out) == ["Identity"]


def test_what_depends_on_a_node_that_cannot_be_bypassed_is_dropped_and_named(out):
    proto = model(
        """g (float[2] x, float[2] z) => (float[2] kept, float[2] lost) {
            kept = Tanh(x)  [feeder] n = Neg(z)  [join] s = Add(x, n)  [after] lost = Relu(s)
        }"""
    )
    result = edit(proto, out, remove_nodes=["join"])
    assert result.removed == (Removal("join", None, "it has 2 inputs besides its weights"),)
    assert result.dropped_nodes == ("feeder", "after")
    assert (result.dropped_inputs, result.dropped_outputs) == (("z",), ("lost",))
    assert (operators(out), result.check.method) == (["Tanh"], "identical")


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("Cast<to=7>(x)", "change the type"),
        ("Flatten<axis=0>(x)", "shape"),
        ("Transpose(x)", "size"),
    ],
)
def test_node_that_may_change_type_or_shape_is_not_bypassed(out, node, reason):
    proto = model(f"g (float[?,?] x) => (float[?,?] y) {{ a = {node}  y = Cast<to=1>(a) }}")
    with pytest.raises(InputError, match=f"Every output depends on .*{reason}"):
        edit(proto, out, remove_nodes=["a"])


def test_nodes_in_bodies_and_functions_can_be_bypassed(out):
    feeds = {"x": noise(2, 32), "flag": np.array(True)}
    edit(models.branching(), out, remove_nodes=["inner_neg"])
    assert_same(run(out, feeds), {"y": -run(models.branching(), feeds)["y"]})
    edit(models.with_function(), out, remove_nodes=["idle"])
    assert [node.op_type for node in onnx.load(out).functions[0].node] == ["MatMul", "Tanh"]


def test_outputs_are_added_with_their_types_and_removed_with_their_nodes(out):
    result = edit(chain(), out, add_outputs=["b"], remove_outputs=["y"])
    assert [str(spec) for spec in result.outputs] == ["b: float32 (N, 64)"]
    assert result.dropped_nodes == ("second", "skip", "third", "squash")


def test_rename_reaches_into_bodies_and_can_swap(out):
    edit(models.branching(), out, rename={"x": "a", "a": "x", "w": "v", "v": "w", "choice": "if"})
    feeds = {"x": noise(2, 32), "a": noise(2, 32), "flag": np.array(True)}
    assert_same(run(out, feeds), run(models.branching(), feeds))
    graph = onnx.load(out).graph
    assert (graph.input[0].name, graph.node[1].name) == ("a", "if")


def fixed_batch(rows):
    """As an exporter writes it: the batch size is in every Reshape and Resize."""
    return model(
        f"""g (float[{rows},2,4,4] x) => (float[{rows},128] y) <
            int64[4] sizes = {{{rows},2,8,8}}, int64[2] heads = {{{2 * rows},64}},
            int64[2] flat = {{{rows},-1}}
        > {{
            big = Resize(x, , , sizes)  h = Reshape(big, heads)
            s = Softmax(h)  y = Reshape(s, flat)
        }}"""
    )


@pytest.mark.parametrize(("old", "new"), [(1, 4), (1, "N"), (2, 1), (2, 5), (2, "N")])
def test_batch_is_changed_inside_the_graph_too(out, old, new):
    result = edit(fixed_batch(old), out, batch=new, rename={"x": "image"})
    assert [spec.shape for spec in (*result.inputs, *result.outputs)] == [
        (new, 2, 4, 4),
        (new, 128),
    ]
    rows = 7 if new == "N" else new
    x = noise(rows, 2, 4, 4)
    assert_same(run(out, {"image": x}), run(fixed_batch(rows), {"x": x}))


def test_batch_is_set_in_a_state_where_it_is_not_first(out):
    proto = model(
        "g (float[B,8] x, float[2,B,8] h, float k) => (float[2,B,8] y)"
        "{ a = Add(x, h)  y = Mul(a, k) }"
    )
    result = edit(proto, out, batch=3)
    assert [s.shape for s in (*result.inputs, *result.outputs)] == [
        (3, 8),
        (2, 3, 8),
        (),
        (2, 3, 8),
    ]


@pytest.mark.parametrize("body", ["y = Softmax<axis=0>(x)", "y = Concat<axis=1>(x, token)"])
def test_batch_that_cannot_change_writes_nothing(out, body):
    proto = model(f"g (float[1,4] x) => (float[1,?] y) {{ {body} }}", token=(1, 1))
    with pytest.raises(ConversionError, match="Nothing was written"):
        edit(proto, out, batch="N")
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name a change"),
        ({"remove_nodes": ["rlu"]}, "Did you mean 'relu'"),
        ({"remove_nodes": ["x"]}, "an input or a weight"),
        ({"remove_outputs": ["yy"]}, "Did you mean 'y'"),
        ({"remove_outputs": ["y"]}, "No output would be left"),
        ({"add_outputs": ["y"]}, "an output already"),
        ({"rename": {"x": "y"}}, "in use"),
        ({"rename": {"a": "z", "b": "z"}}, "in use"),
        ({"rename": {"x": ""}}, "empty"),
        ({"rename": {"w11": "z"}}, "Did you mean 'w1'"),
        ({"batch": 0}, "--batch takes"),
        ({"batch": "-1"}, "--batch takes"),
    ],
)
def test_bad_edit_is_explained(out, options, message):
    with pytest.raises(InputError, match=message):
        edit(chain(), out, **options)


def test_size_of_zero_is_no_batch(tmp_path):
    proto = model("g (float[0,4] x) => (float[0,4] y) { y = Relu(x) }")
    with pytest.raises(InputError, match="no batch"):
        edit(proto, tmp_path / "out.onnx", batch="N")


def recurrent(form, batch):
    """Models as exporters write them for one size of batch."""
    ends, body = {
        "a state as an input": (
            "(float[B,6,8] x, float[1,B,4] h) => (float[1,B,4] y)",
            't = Transpose<perm=[1,0,2]>(x)  "", y = GRU<hidden_size=4>(t, W3, R3, "", "", h)',
        ),
        "time first, and a stored state": (
            "(float[6,B,8] x) => (float[6,1,B,4] y)",
            'y = LSTM<hidden_size=4>(x, W4, R4, "", lengths, stored, stored)',
        ),
        "both states in the first input": (
            "(float[2,B,4] state, float[B,8] x) => (float[2,B,4] y)",
            """h, c = Split(state)  t = Reshape(x, step)
            "", hn, cn = LSTM<hidden_size=4>(t, W4, R4, "", "", h, c)
            y = Concat<axis=0>(hn, cn)""",
        ),
        "one step": (
            "(float[1,B,8] x) => (float[1,B,4] y)",
            "a = GRU<hidden_size=4>(x, W3, R3)  b = Transpose<perm=[0,2,1,3]>(a)"
            "  y = Reshape(b, joined)",
        ),
    }[form]
    weights = {f"{name}{gates}": noise(1, 4 * gates, width) for gates in (3, 4)
               for name, width in (("W", 8), ("R", 4))}  # fmt: skip
    sized = {
        "stored": np.tile(noise(1, 1, 4), (1, batch, 1)),
        "lengths": np.full(batch, 5, np.int32),
        "step": np.int64([1, batch, 8]),
        "joined": np.int64([1, batch, 4]),
    }
    return model(f"g {ends.replace('B', str(batch))} {{ {body} }}", **weights, **sized)


@pytest.mark.parametrize(("old", "new"), [(1, "N"), (2, 5)])
@pytest.mark.parametrize(
    "form",
    [
        "a state as an input",
        "time first, and a stored state",
        "both states in the first input",
        "one step",
    ],
)
def test_batch_of_a_recurrent_layer_is_its_second_axis(out, form, old, new):
    result, wanted = edit(recurrent(form, old), out, batch=new), recurrent(form, 5)
    shapes = {spec.name: spec.shape for spec in input_specs(load_model(wanted))}
    feeds = {name: noise(*shape) for name, shape in shapes.items()}
    assert_same(run(out, feeds), run(wanted, feeds))
    assert result.outputs[0].shape[-2] in (new, "?")
