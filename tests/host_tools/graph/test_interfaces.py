"""Inputs with a default, and the map that ends a scikit-learn classifier."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from host_tools import edit, extract, inspect, simplify
from host_tools.models.onnx_original import read_onnx
from sdk.errors import InputError
from tests.host_tools.graph.models import model, run

X = np.float32([[1, 2]])


def with_default(**header):
    text = "g (float[1,2] x, float[1] least) => (float[1,2] y) { a = Sub(x, least)  y = Relu(a) }"
    return model(text, least=np.float32([0.25]), **header)


def test_edit_and_extract_keep_an_input_with_a_default(tmp_path):
    edited = edit(with_default(), tmp_path / "e.onnx", rename={"least": "floor"}, batch="N")
    part = extract(with_default(), tmp_path / "p.onnx", outputs=["a"])
    for result, name in ((edited, "floor"), (part, "least")):
        session = ort.InferenceSession(result.path)
        assert session.run(None, {"x": X})[0].tolist() == [[0.75, 1.75]]
        assert session.run(None, {"x": X, name: np.float32([1])})[0].tolist() == [[0, 1]]


def test_a_default_that_is_frozen_is_named_with_a_way_to_give_it(tmp_path):
    onnx.save(with_default(), path := tmp_path / "m.onnx")
    [note] = read_onnx(path, {}, tmp_path).notes
    assert "edge extract MODEL --input x --input least" in note
    assert simplify(path, tmp_path / "s.onnx").notes == (note,)
    opened = extract(path, tmp_path / "open.onnx", inputs=["x", "least"]).path
    original = read_onnx(opened, {}, tmp_path)
    assert original.notes == ()
    assert run(original.path, {"x": X, "least": np.float32([1])})["y"].tolist() == [[0, 1]]


def test_weights_that_had_to_be_listed_are_no_defaults(tmp_path):
    onnx.save(with_default(opset=8, ir_version=3), path := tmp_path / "m.onnx")
    assert read_onnx(path, {}, tmp_path).notes == ()


@pytest.mark.parametrize(
    ("key", "labels"),
    [("int64", "classlabels_int64s=[3,4]"), ("string", 'classlabels_strings=["a","b"]')],
)
def test_a_zipmap_is_kept_or_swapped_for_its_scores(tmp_path, key, labels):
    proto = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
        g (float[N,2] x) => (seq(map({key}, float)) y) {{
            scores = Neg(x)  y = ai.onnx.ml.ZipMap<{labels}>(scores) }}"""
    )
    onnx.save(proto, path := tmp_path / "m.onnx")
    assert inspect(path).outputs[0].dtype == "sequence of maps"
    with pytest.raises(InputError, match="edge edit --remove-output y --add-output scores"):
        read_onnx(path, {}, tmp_path)
    plain = edit(path, tmp_path / "plain.onnx", remove_outputs=["y"], add_outputs=["scores"])
    assert run(plain.path, {"x": X})["scores"].tolist() == [[-1, -2]]
    for kept in (
        edit(path, tmp_path / "e.onnx", add_outputs=["scores"], batch=1),
        extract(path, tmp_path / "p.onnx", inputs=["scores"]),
        simplify(path, tmp_path / "s.onnx"),
    ):
        onnx.checker.check_model(kept.path)
        assert run(kept.path, {"x": X, "scores": -X})["y"] == run(proto, {"x": X})["y"]
        assert not getattr(kept, "notes", ())
