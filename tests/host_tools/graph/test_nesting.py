import numpy as np
import onnx
import onnx_ir as ir
import pytest

import host_tools
from host_tools.graph.files.loading import load_model
from sdk.errors import InputError
from sdk.limits import MAX_BODY_DEPTH, MAX_FUNCTION_DEPTH
from tests.host_tools.graph.models import assert_same, model, noise, operators, run

MAIN = "g (float[2] x, bool c) => (float[2] y)"


def inside_ifs(depth, call, result="y"):
    """Text in which `result` is `call`, made that many Ifs deep."""
    if not depth:
        return f"{result} = {call}"
    inner, other = f"t{depth}", f"e{depth}"
    return f"""{result} = If(c) <
        then_branch = yes () => (float[2] {inner}) {{ {inside_ifs(depth - 1, call, inner)} }},
        else_branch = no () => (float[2] {other}) {{ {other} = Neg(x) }}>"""


def nested_ifs(depth):
    return model(f"{MAIN} {{ {inside_ifs(depth, 'Tanh(x)')} }}")


def calling(*bodies, main="y = local.F0(x, c)"):
    """A model with the functions F0, F1 and so on."""
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    functions = (f"{header} F{i} (x, c) => (y) {{ {body} }}" for i, body in enumerate(bodies))
    return model(f"{MAIN} {{ {main} }} {' '.join(functions)}")


def nested_calls(depth, last="y = Tanh(x)"):
    return calling(*(f"y = local.F{i}(x, c)" for i in range(1, depth)), last)


def doubling(times, last="y = Tanh(x)"):
    calls = (f"h = local.F{i}(x, c)  y = local.F{i}(h, c)" for i in range(1, times + 1))
    return calling(*calls, last)


def doubling_uncalled():
    proto = doubling(30)
    proto.graph.CopyFrom(calling(main="y = Tanh(x)").graph)
    return proto


def doubling_a_constant():
    proto = doubling(12, "k = Constant<value = float[1] {1}>()  y = Add(x, k)")
    megabyte = onnx.numpy_helper.from_array(np.zeros(2**18, np.float32))
    proto.functions[-1].node[0].attribute[0].t.CopyFrom(megabyte)
    return proto


def deep_only_at_the_second_call():
    half = MAX_BODY_DEPTH // 2 + 1
    main = f"a = local.F0(x, c)  {inside_ifs(half, 'local.F0(a, c)')}"
    return calling(inside_ifs(half, "Tanh(x)"), main=main)


def passing_a_graph():
    branch = "b () => (float[2] t) { t = Neg(x) }"
    return calling("y = Tanh(x)", main=f"y = local.F0 <g = {branch}> (x, c)")


def beyond_protobuf():
    proto = onnx.ModelProto(ir_version=8)
    graph = proto.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    return proto


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nested_ifs(MAX_BODY_DEPTH + 1), "If, Loop or Scan more than 24"),
        (deep_only_at_the_second_call, "If, Loop or Scan more than 24"),
        (beyond_protobuf, "If, Loop or Scan more than 24"),
        (lambda: nested_calls(MAX_FUNCTION_DEPTH + 1), "functions more than 64"),
        (lambda: nested_calls(2000), "functions more than 64"),
        (lambda: calling("y = local.F0(x, c)"), "'local.F0', that calls itself"),
        (lambda: calling("y = local.F1(x, c)", inside_ifs(1, "local.F0(x, c)")), "calls itself"),
        (lambda: calling("y = local.F0(x, c)", main="y = Tanh(x)"), "calls itself"),
        (lambda: doubling(60), "expand to [0-9,]+ nodes"),
        (doubling_uncalled, "expand to [0-9,]+ nodes"),
        (passing_a_graph, "passes a graph to the local function 'local.F0'"),
        (doubling_a_constant, "constants expand to over"),
    ],
)
def test_model_beyond_a_bound_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        load_model(make().SerializeToString())


def test_function_may_name_an_opset_in_which_its_operators_are_the_same(tmp_path):
    proto = calling("y = Tanh(x)")
    proto.functions[0].opset_import[0].version = 18
    onnx.checker.check_model(proto)
    assert host_tools.inspect(proto).totals.operators == 1
    assert operators(host_tools.simplify(proto, tmp_path / "out.onnx").path) == ["Tanh"]
    proto.functions[0].opset_import[0].version = 11
    with pytest.raises(InputError, match=r"cannot be inlined.*version 11"):
        host_tools.inspect(proto)


def test_graph_in_memory_is_checked_before_it_is_copied():
    graph = ir.Graph([], [], nodes=[])
    for _ in range(2000):
        graph = ir.Graph([], [], nodes=[ir.node("If", [], {"then_branch": graph})])
    with pytest.raises(InputError, match="fewer levels"):
        load_model(ir.Model(graph, ir_version=8))


def test_model_at_both_bounds_works(tmp_path):
    proto = nested_calls(MAX_FUNCTION_DEPTH, inside_ifs(MAX_BODY_DEPTH, "Tanh(x)"))
    feeds = {"x": noise(2), "c": np.array(True)}
    assert host_tools.inspect(proto, nodes=True).totals.operators == 2 * MAX_BODY_DEPTH + 1
    for result in (
        host_tools.simplify(proto, tmp_path / "simple.onnx"),
        host_tools.extract(proto, tmp_path / "part.onnx", outputs=["y"]),
    ):
        assert_same(run(result.path, feeds), {"y": np.tanh(feeds["x"])})
    assert len(host_tools.split(proto, tmp_path / "parts", max_size=10**6).parts) == 1
