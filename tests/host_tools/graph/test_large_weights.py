"""The ways in which large weights are spared copies, on models that stand in for large ones."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from host_tools.builder.onnx_steps import simplify_file
from host_tools.graph.checking.running import answers
from host_tools.graph.files import saving
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import save_model, serialize
from host_tools.graph.simplify import portions
from host_tools.graph.simplify.simplification import simplify_with_notes
from host_tools.graph.walking import count_operators
from host_tools.graph.weights import weight_bytes
from sdk.errors import InputError

WIDTH = 200
WEIGHT_BYTES = WIDTH * WIDTH * 4
X = {"x": np.ones((1, WIDTH), np.float32)}


def weight(name, seed):
    values = np.random.default_rng(seed).standard_normal((WIDTH, WIDTH), np.float32) / 14
    return onnx.numpy_helper.from_array(values, name)


def parsed(body, weights):
    head = f'<ir_version: 8, opset_import: ["": 17]> g (float[1,{WIDTH}] x) => (float[1,{WIDTH}] y)'
    proto = onnx.parser.parse_model(f"{head} {{ {body} }}")
    proto.graph.initializer.extend(weights)
    return proto


def layers(seeds):
    """Each layer's Neg can be folded only by an optimizer that sees its weight."""
    body = " ".join(
        f"n{i} = Neg(w{i})  m{i} = MatMul(h{i}, n{i})  h{i + 1} = Tanh(m{i})"
        for i in range(len(seeds))
    )
    weights = [weight(f"w{i}", seed) for i, seed in enumerate(seeds)]
    return parsed(f"h0 = Sin(x) {body} y = Sin(h{len(seeds)})", weights)


def test_streamed_weights_give_the_bytes_that_protobuf_gives():
    proto = parsed(
        f"""yes = Constant<value = bool {{1}}>()  c = Constant<value = float {{1}}>()
        a = MatMul(x, w)  b = LeakyRelu<alpha = 0.5>(a)
        y = If(yes) <then_branch = t () => (float[1,{WIDTH}] p) {{ p = MatMul(b, inner) }},
                     else_branch = e () => (float[1,{WIDTH}] q) {{ q = MatMul(b, c) }}>""",
        [weight("w", 0)],
    )
    proto.graph.node[1].attribute[0].t.CopyFrom(weight("c", 1))
    proto.graph.node[-1].attribute[0].g.initializer.append(weight("inner", 2))
    model = load_model(proto)
    assert serialize(model) == ir.to_proto(model).SerializeToString(deterministic=True)


def test_external_weights_are_streamed_into_the_message_too(tmp_path):
    model = load_model(layers([0, 1]))
    save_model(model, tmp_path / "two-files.onnx", weights_name="weights")
    save_model(load_model(tmp_path / "two-files.onnx"), tmp_path / "one-file.onnx")
    assert (tmp_path / "one-file.onnx").read_bytes() == serialize(model)


def test_a_weight_that_is_cut_short_is_named():
    proto = layers([0])
    proto.graph.initializer[0].raw_data = bytes(8)
    with pytest.raises(InputError, match="'w0' has 8 bytes"):
        serialize(load_model(proto))


def test_a_model_is_simplified_as_far_in_portions_as_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(portions, "PORTION_BYTES", 2 * WEIGHT_BYTES)
    monkeypatch.setattr(saving, "COLLECT_ABOVE_BYTES", 0)
    monkeypatch.setattr(saving, "MAX_READ_BACK_BYTES", 0)
    shown = []
    monkeypatch.setattr(
        portions, "serialize", lambda model: shown.append(weight_bytes(model)) or serialize(model)
    )
    onnx.save(layers([0, 1, 2, 3, 0]), tmp_path / "in.onnx")
    assert simplify_file(tmp_path / "in.onnx", tmp_path / "out.onnx") == ()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.onnx", "out.onnx"]
    before, after = load_model(tmp_path / "in.onnx"), load_model(tmp_path / "out.onnx")
    assert count_operators(after) == {"MatMul": 5, "Tanh": 5, "Sin": 2}
    assert (weight_bytes(after), max(shown)) == (4 * WEIGHT_BYTES, 2 * WEIGHT_BYTES)
    np.testing.assert_array_equal(answers(after, [X])[0]["y"], answers(before, [X])[0]["y"])


def test_a_weight_too_large_to_fold_is_noted(monkeypatch):
    monkeypatch.setattr(portions, "PORTION_BYTES", 1000)
    _, notes = simplify_with_notes(load_model(layers([0])))
    assert notes == ("The 1 largest weights were kept out of constant folding.",)
    plain = parsed("y = MatMul(x, w)", [weight("w", 0)])
    assert simplify_with_notes(load_model(plain))[1] == ()
