import io
import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from host_tools.graph.checking import running
from host_tools.graph.checking.synthetic import synthetic_inputs
from host_tools.graph.files import saving
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import save_model
from host_tools.graph.simplify import portions
from host_tools.graph.simplify.simplification import simplify
from host_tools.graph.specs import input_specs, output_specs
from host_tools.graph.surgery.editing import edit
from host_tools.graph.surgery.extraction import extract
from sdk.errors import InputError
from sdk.interface import TensorSpec
from tests.host_tools.graph.models import (
    assert_same,
    chain,
    files_in,
    model,
    noise,
    run,
    save_external,
)

X = {"x": noise(2, 64)}
COMMANDS = {
    "simplify": simplify,
    "extract": lambda source, out: extract(source, out, outputs=["y"]),
    "edit": lambda source, out: edit(source, out, rename={"w1": "first_weight"}, batch=2),
}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "git lfs pull"),
        (chain().SerializeToString()[:5000], "truncated"),
        (b"<html>Not found</html>", "is a web page"),
        (b"\x08\x08", "not a whole ONNX model"),
        (b"\x1c\0\0\0TFL3", "is a TFLite model"),
        (b"PK\x03\x04", "edge convert"),
        (model("g () => (float[2] y) <float[2] w = {1, 2, 3}> { y = Relu(w) }"), "not a valid"),
        (
            model("g (float[1] x) => (float[1] y) { y = Relu(z) }"),
            "nothing computes the tensor 'z'",
        ),
        (model("g (float[1] x) => (float[1] y) { a = Relu(y)  y = Relu(a) }"), "cycle"),
        (model("g (float[1] x) => (seq(map(int64, float)) y) { y = Relu(x) }"), "a map, 'y'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_is_explained(tmp_path, content, message):
    path = tmp_path / "m.onnx"
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    with pytest.raises(InputError, match=message):
        load_model(path)


def test_what_is_no_file_is_explained(tmp_path):
    for source, message in (
        (tmp_path / "absent.onnx", "does not exist"),
        (tmp_path, "is a folder"),
        (io.StringIO("text"), "'rb'"),
        (42, "not a model"),
    ):
        with pytest.raises(InputError, match=message):
            load_model(source)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_kind_of_source_gives_the_same_bytes_and_is_left_alone(tmp_path, command):
    proto, path = chain(), tmp_path / "in.onnx"
    data = proto.SerializeToString()
    path.write_bytes(data)
    graph = ir.from_proto(chain())
    graph_before = ir.to_proto(graph)
    results = set()
    with path.open("rb") as file:
        for source in (path, str(path), data, file, io.BytesIO(data), proto, graph):
            results.add(COMMANDS[command](source, tmp_path / "out.onnx").path.read_bytes())
    assert len(results) == 1
    assert path.read_bytes() == proto.SerializeToString() == data
    assert ir.to_proto(graph) == graph_before
    assert files_in(tmp_path) == ["in.onnx", "out.onnx"]


@pytest.mark.parametrize("command", COMMANDS)
def test_metadata_opset_and_ir_version_are_kept(tmp_path, command):
    proto = chain()
    proto.ir_version, proto.opset_import[0].version = 6, 11
    proto.producer_name, proto.doc_string, proto.model_version = "mine", "About it", 7
    proto.graph.output[0].doc_string = "The scores"
    result = onnx.load(COMMANDS[command](proto, tmp_path / "out.onnx").path)
    for field in ("ir_version", "opset_import", "metadata_props", "producer_name", "doc_string"):
        assert getattr(result, field) == getattr(proto, field)
    assert (result.model_version, result.graph.output[0].doc_string) == (7, "The scores")
    assert [node.name for node in result.graph.node] == [node.name for node in proto.graph.node]


@pytest.mark.parametrize("command", COMMANDS)
def test_output_may_not_be_the_input_or_its_weights(tmp_path, command):
    path = save_external(chain(), tmp_path / "in.onnx", "out.onnx.data")
    (tmp_path / "link.onnx").symlink_to(path)
    for name in ("in.onnx", "link.onnx", "out.onnx.data", "out.onnx"):
        with pytest.raises(InputError, match="would change the input"):
            COMMANDS[command](path, tmp_path / name)


@pytest.mark.parametrize("command", COMMANDS)
def test_onnx_is_not_written_under_another_format_s_name(tmp_path, command):
    with pytest.raises(InputError, match="The result is ONNX"):
        COMMANDS[command](chain(), tmp_path / "out.tflite")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", COMMANDS)
def test_model_beyond_the_size_thresholds_keeps_external_weights(tmp_path, monkeypatch, command):
    monkeypatch.setattr(saving, "MAX_READ_BACK_BYTES", 20_000)
    monkeypatch.setattr(portions, "MAX_VISIBLE_BYTES", 10_000)
    monkeypatch.setattr(running, "MAX_WHOLE_BYTES", 20_000)
    monkeypatch.setattr(running, "REGION_BYTES", 20_000)
    source = save_external(chain(), tmp_path / "in.onnx")
    result = COMMANDS[command](source, tmp_path / "out.onnx")
    (tmp_path / "w.bin").unlink()
    assert result.weights == tmp_path / "out.onnx.data"
    assert result.path.stat().st_size < 2000
    assert_same(run(result.path, X), run(chain(), X))


def test_external_weights_are_found_by_their_recorded_place_and_left_unread(tmp_path):
    (tmp_path / "deep").mkdir()
    loaded = load_model(save_external(chain(), tmp_path / "m.onnx", "deep/any name"))
    assert all(v.const_value.raw is None for v in loaded.graph.initializers.values())
    (tmp_path / "other").mkdir()
    assert save_model(loaded, tmp_path / "other" / "m.onnx") is None
    assert_same(run(tmp_path / "other" / "m.onnx", X), run(chain(), X))


def test_missing_or_short_weights_are_named(tmp_path):
    path, weights = save_external(chain(), tmp_path / "m.onnx"), tmp_path / "w.bin"
    with pytest.raises(InputError, match="Give the path"):
        load_model(path.read_bytes())
    os.truncate(weights, 20_000)
    with pytest.raises(InputError, match=r"w\.bin' is too short"):
        load_model(path)
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        load_model(path)
    weights.unlink()
    with pytest.raises(InputError, match=r"'w\.bin', which is missing"):
        load_model(path)


@pytest.mark.parametrize("location", ["../w.bin", "{folder}/w.bin", "link.bin", "up/w.bin"])
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    proto = onnx.load(save_external(chain(), tmp_path / "m.onnx"), load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    inner = tmp_path / "inner"
    inner.mkdir()
    (inner / "link.bin").symlink_to(tmp_path / "w.bin")
    (inner / "up").symlink_to(tmp_path)
    (inner / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside its own folder"):
        load_model(inner / "m.onnx")


def test_outside_file_is_not_reached_through_an_attribute(tmp_path):
    proto = model(
        """g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 17]>
        F <v: tensor = float[2] {1, 2}> (x) => (y) { y = Constant<value: tensor = @v>() }"""
    )
    default = proto.functions[0].attribute_proto[0].t
    default.data_location = default.EXTERNAL
    default.external_data.add(key="location", value=__file__)
    listing = chain()
    listing.graph.node[0].attribute.append(onnx.helper.make_attribute("v", [default]))
    for each in (proto, listing):
        (tmp_path / "m.onnx").write_bytes(each.SerializeToString())
        with pytest.raises(InputError, match="attribute 'v' in another file"):
            load_model(tmp_path / "m.onnx")


def test_linked_model_finds_the_weights_beside_its_file(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "m.onnx").symlink_to(save_external(chain(), tmp_path / "real" / "m.onnx"))
    result = extract(tmp_path / "m.onnx", tmp_path / "out.onnx", outputs=["y"])
    assert_same(run(result.path, X), run(chain(), X))


def test_model_and_weights_linked_into_a_download_cache_are_read(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    save_external(chain(), blobs / "m.onnx")
    for name, blob in (("m.onnx", "1"), ("w.bin", "2")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    result = extract(snapshot / "m.onnx", tmp_path / "out.onnx", outputs=["y"])
    assert_same(run(result.path, X), run(chain(), X))


def test_saving_with_named_weights_repeats_and_leaves_the_model_alone(tmp_path):
    loaded = load_model(chain())
    before, saved = ir.to_proto(loaded), []
    for _ in range(2):
        weights = save_model(loaded, tmp_path / "m.onnx", weights_name="w")
        saved.append((weights.read_bytes(), (tmp_path / "m.onnx").read_bytes()))
    assert saved[0] == saved[1] and len(saved[0][0]) == 3 * 64 * 64 * 4
    assert ir.to_proto(loaded) == before
    assert_same(run(tmp_path / "m.onnx", X), run(chain(), X))


def test_failed_write_keeps_the_older_file(tmp_path):
    loaded = load_model(save_external(chain(), tmp_path / "in.onnx"))
    os.truncate(tmp_path / "w.bin", 20_000)
    (tmp_path / "out.onnx").write_text("older")
    with pytest.raises(OSError, match="shorter"):
        save_model(loaded, tmp_path / "out.onnx", weights_name="out.bin")
    assert (tmp_path / "out.onnx").read_text() == "older"
    assert files_in(tmp_path) == ["in.onnx", "out.onnx", "w.bin"]


def test_weights_listed_as_inputs_are_not_inputs(tmp_path):
    text = "g (float[1,4] x, float[4,4] w) => (float[1,4] y) { t = Transpose(w)  y = MatMul(x, t) }"
    proto = model(text, opset=8, ir_version=3, w=(4, 4))
    assert [spec.name for spec in input_specs(load_model(proto))] == ["x"]
    result = simplify(proto, tmp_path / "out.onnx")
    assert (result.operators_after, onnx.load(result.path).ir_version) == (1, 4)
    onnx.checker.check_model(result.path)


@pytest.mark.parametrize("command", COMMANDS)
def test_nodes_with_one_name_or_none_get_their_own(tmp_path, command):
    proto = chain()
    for node, name in zip(proto.graph.node, ["same", "same", "same_1", "", "", ""], strict=True):
        node.name = name
    path = COMMANDS[command](proto, tmp_path / "out.onnx").path
    assert len({node.name for node in onnx.load(path).graph.node} - {""}) == 6
    assert_same(run(path, X), run(chain(), X))


def test_minus_one_is_a_free_size_and_a_sequence_is_refused():
    proto = model("g (float[1,N] x) => (seq(float) y) { y = SequenceConstruct(x) }")
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    assert input_specs(load_model(proto)) == (TensorSpec("x", "float32", ("?", "N")),)
    with pytest.raises(InputError, match="'y' is not a plain tensor"):
        output_specs(load_model(proto))


def test_synthetic_inputs_repeat_and_suit_their_names():
    specs = [
        TensorSpec("input_ids", "int64", ("batch", "length")),
        TensorSpec("attention_mask", "int64", ("batch", "length")),
        TensorSpec("token_type_ids", "int64", ("batch", "length")),
        TensorSpec("image", "uint8", ("?", "?", "?", 3)),
        TensorSpec("sr", "int64", ()),
    ]
    first, second = synthetic_inputs(specs, 2)
    assert_same(synthetic_inputs(specs, 1)[0], first)
    assert not np.array_equal(first["input_ids"], second["input_ids"])
    assert first["attention_mask"].all() and not first["token_type_ids"].any()
    assert (first["image"].shape, first["sr"].shape, first["sr"]) == ((1, 64, 64, 3), (), 16000)
