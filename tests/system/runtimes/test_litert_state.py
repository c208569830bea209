"""TFLite files that remember a call answer each one as if it were the first."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

import sdk
from sdk.runtimes.litert.state import State, find_state
from tests.host_tools.converters.tflite_models import tensor


def floats(name, shape=(1, 2), values=None):
    return tensor(name, shape, "float32", values=values)


def write(path, *subgraphs, inputs=(0,), outputs=(1,)):
    """A subgraph is its tensors and its operators. The first's are `x`, `y`, and then any."""
    model = schema.ModelT()
    model.version, model.buffers = 3, [schema.BufferT()]
    model.operatorCodes, model.subgraphs = [], []
    for tensors, operators in subgraphs:
        graph = schema.SubGraphT()
        graph.tensors, graph.operators = [made for made, _ in tensors], []
        graph.inputs, graph.outputs = ([], []) if model.subgraphs else ([*inputs], [*outputs])
        for made, values in tensors:
            if values is not None:
                made.buffer = len(model.buffers)
                model.buffers.append(schema.BufferT())
                model.buffers[-1].data = np.frombuffer(values.tobytes(), np.uint8)
        for kind, reads, writes, options, fields in operators:
            operator, code = schema.OperatorT(), schema.OperatorCodeT()
            code.builtinCode = getattr(schema.BuiltinOperator, kind)
            code.deprecatedBuiltinCode = min(code.builtinCode, 127)
            operator.opcodeIndex = len(model.operatorCodes)
            operator.inputs, operator.outputs = reads, writes
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, f"{options}T")()
            vars(operator.builtinOptions).update(fields)
            model.operatorCodes.append(code)
            graph.operators.append(operator)
        model.subgraphs.append(graph)
    path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def recurrent():
    """y = x + 5 + the last y, which is in a variable tensor."""
    state, weights = floats("state"), floats("weights", (2, 2), np.eye(2))
    state[0].isVariable = True
    tensors = [floats("x"), floats("y"), weights, floats("bias", (2,), 5), state]
    return [(tensors, [("RNN", [0, 2, 2, 3, 4], [1], "RNNOptions", {})])]


def with_resource(is_updated):
    """y = x + a resource variable, which starts as 5."""

    def handle(index):
        return "VAR_HANDLE", [], [index], "VarHandleOptions", {"container": "", "sharedName": "v"}

    def assign(*inputs):
        return "ASSIGN_VARIABLE", list(inputs), [], "AssignVariableOptions", {}

    main = [
        ("CALL_ONCE", [], [], "CallOnceOptions", {"initSubgraphIndex": 1}),
        handle(2),
        ("READ_VARIABLE", [2], [3], "ReadVariableOptions", {}),
        ("ADD", [0, 3], [1], "AddOptions", {}),
        *[assign(2, 1)] * is_updated,
    ]
    return [
        ([floats("x"), floats("y"), tensor("v", (), "resource"), floats("read")], main),
        ([tensor("v", (), "resource"), floats("five", values=5)], [handle(0), assign(0, 1)]),
    ]


@pytest.mark.parametrize(
    ("subgraphs", "state"),
    [
        (recurrent(), State.RESETTABLE),
        (with_resource(True), State.LASTING),
        (with_resource(False), State.NONE),
    ],
)
def test_no_call_changes_a_later_answer(tmp_path, subgraphs, state):
    write(path := tmp_path / "model.tflite", *subgraphs)
    x, plain = np.float32([[1, 2]]), Interpreter(model_path=str(path))
    plain.allocate_tensors()
    for _ in range(2):
        plain.set_tensor(0, x)
        plain.invoke()
    assert (plain.get_tensor(1).tolist() == [[6, 7]]) == (state is State.NONE)
    assert find_state(str(path)) is state
    model = sdk.load(path)
    assert [model.infer(x).tolist() for _ in range(3)] == [[[6, 7]]] * 3
