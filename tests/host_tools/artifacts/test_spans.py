import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from host_tools.artifacts.spans import matching_spans
from sdk.transfer.codec import decode, encode
from tests.tools import ROOT, missing

FASHION = ROOT / "examples" / "fashion.onnx"


def weights(seed, dtypes=("float32", "int8", "float16", "int64", "float32")):
    rng = np.random.default_rng(seed)
    return [rng.normal(0, 30, (8, 8)).astype(dtype) for dtype in dtypes]


def graph(tensors=(), nodes=()):
    return helper.make_graph(nodes, "g", [], [], tensors)


def named(arrays, prefix="w"):
    return [numpy_helper.from_array(each, f"{prefix}{at}") for at, each in enumerate(arrays)]


def save(path, graph, functions=(), **options):
    onnx.save(helper.make_model(graph, functions=functions), path, format="protobuf", **options)
    return path


def paired(new, base, *graphs):
    """What each span covers: the new bytes, the base's bytes, and the width."""
    data, old = new.read_bytes(), base.read_bytes()
    return {
        (data[span.offset :][: span.length], old[span.base_offset :][: span.length], span.width)
        for span in matching_spans(new, base, *graphs)
    }


def expected(new, base):
    return {(a.tobytes(), b.tobytes(), a.itemsize) for a, b in zip(new, base, strict=True)}


def test_tensors_pair_by_name_whatever_their_order(tmp_path):
    new = save(tmp_path / "new", graph(named(weights(1))[::-1]))
    base = save(tmp_path / "base", graph(named(weights(0))))
    assert paired(new, base) == expected(weights(1), weights(0))


def test_renamed_tensors_pair_by_order(tmp_path):
    new = save(tmp_path / "new", graph(named(weights(1), "onnx::Conv_")))
    base = save(tmp_path / "base", graph(named(weights(0))))
    assert paired(new, base) == expected(weights(1), weights(0))


def test_a_tensor_of_a_new_shape_or_type_has_no_span(tmp_path):
    changed = [np.ones((4, 16), "float32"), np.ones((8, 8), "uint8"), *weights(1)[2:]]
    new = save(tmp_path / "new", graph(named(changed)))
    base = save(tmp_path / "base", graph(named(weights(0))))
    assert paired(new, base) == expected(weights(1)[2:], weights(0)[2:])


def test_constants_branches_functions_and_float_lists_are_found(tmp_path):
    def model(name, arrays):
        a, b, c = (
            helper.make_node("Constant", [], [f"c{at}"], value=numpy_helper.from_array(array))
            for at, array in enumerate(arrays[:3])
        )
        branches = {"then_branch": graph(nodes=[b]), "else_branch": graph(named(arrays[3:4]))}
        listed = helper.make_tensor("f", onnx.TensorProto.FLOAT, (8, 8), arrays[4].ravel())
        nodes = [a, helper.make_node("If", ["x"], ["y"], **branches)]
        function = helper.make_function("local", "F", [], ["c2"], [c], [])
        return save(tmp_path / name, graph([listed], nodes), [function])

    found = paired(model("new", weights(1)), model("base", weights(0)))
    assert found == expected(weights(1), weights(0))


def test_external_weights_are_found_through_their_graphs(tmp_path):
    graphs = [
        save(
            tmp_path / f"{name}-graph",
            graph(tensors),
            save_as_external_data=True,
            location=name,
            size_threshold=0,
        )
        for name, tensors in [("new", named(weights(1))[::-1]), ("base", named(weights(0)))]
    ]
    assert paired(tmp_path / "new", tmp_path / "base", *graphs) == expected(weights(1), weights(0))
    assert matching_spans(*graphs) == []


def tflite_file(path, arrays, scales, outside):
    try:
        from ai_edge_litert import schema_py_generated as schema
    except ImportError:
        missing("ai-edge-litert")
    import flatbuffers

    model, subgraph, tail = schema.ModelT(), schema.SubGraphT(), b""
    model.subgraphs, model.buffers, subgraph.tensors = [subgraph], [schema.BufferT()], []
    for index, array in enumerate(arrays):
        tensor, buffer = schema.TensorT(), schema.BufferT()
        tensor.name, tensor.shape, tensor.buffer = f"w{index}", list(array.shape), index + 1
        tensor.type = getattr(schema.TensorType, array.dtype.name.upper())
        if outside:
            buffer.offset, buffer.size = 4096 + len(tail), array.nbytes
            tail += array.tobytes()
        else:
            buffer.data = np.frombuffer(array.tobytes(), np.uint8)
        subgraph.tensors.append(tensor)
        model.buffers.append(buffer)
    subgraph.tensors[1].quantization = schema.QuantizationParametersT()
    subgraph.tensors[1].quantization.scale = scales
    # A second tensor on one buffer must not give a second span.
    subgraph.tensors.append(subgraph.tensors[0])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output().ljust(4096, b"\0") + tail)
    return path


@pytest.mark.parametrize("outside", [False, True])
def test_tflite_weights_and_scales_are_found(tmp_path, outside):
    scales = np.random.default_rng(0).random((2, 8), "float32")
    new = tflite_file(tmp_path / "new", weights(1), scales[1], outside)
    base = tflite_file(tmp_path / "base", weights(0), scales[0], outside=False)
    assert paired(new, base) == expected([*weights(1), scales[1]], [*weights(0), scales[0]])
    assert len(matching_spans(new, base)) == 6


@pytest.mark.parametrize(
    "data",
    [b"", b"{}", b"PK\3\4" + bytes(99), b"\xff" * 99, b"\x10\0\0\0TFL3", b"\x3a\x7f"],
    ids=repr,
)
def test_other_files_have_no_spans(tmp_path, data):
    (tmp_path / "other").write_bytes(data)
    assert matching_spans(tmp_path / "other", FASHION) == []
    assert matching_spans(FASHION, tmp_path / "other") == []


@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_spans_of_a_damaged_file_still_suit_the_codec(tmp_path, kind):
    base, new, rng = tmp_path / "base", tmp_path / "new", random.Random(0)
    if kind == "onnx":
        save(base, graph(named(weights(0))))
    else:
        tflite_file(base, weights(0), np.ones(8, "float32"), outside=False)
    for _ in range(60):
        data = bytearray(base.read_bytes())
        for _ in range(10):
            data[rng.randrange(len(data))] = rng.randrange(256)
        new.write_bytes(data)
        encode(new, tmp_path / "delta", base, matching_spans(new, base))
        decode(tmp_path / "delta", tmp_path / "out", len(data), base)
        assert (tmp_path / "out").read_bytes() == data
