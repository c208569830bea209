import io

import numpy as np
import pytest

from host_tools.converters.tflite.graph import Graph
from host_tools.deployment.bundles import build
from host_tools.toolbox.comparing.comparison import compare
from sdk.bundle.manifest import Binding
from sdk.errors import InputError
from tests.host_tools.graph.models import model, noise
from tests.host_tools.toolbox.models import CUBE_SAMPLES, CUBES, EXAMPLE, FASHION, cubes, saved
from tests.tools import edge

PAIR = "g (float[1,6] b, float[1,6] a) => (float[1,6] z, float[1,6] m) { z = Sub(b, a) m = %s }"
CHANNELS_LAST = (0, 2, 3, 1)


def test_names_are_paired_by_values_and_not_by_position():
    renamed = model(
        "g (float[1,6] p, float[1,6] q) => (float[1,6] r, float[1,6] s)"
        "{ r = Div(p, q) s = Sub(q, p) }"
    )
    result = compare(model(PAIR % "Div(a, b)"), io.BytesIO(renamed.SerializeToString()))
    assert result.accuracy.verdict == "passed"
    assert result.inputs == (Binding("b", "q"), Binding("a", "p"))
    assert result.outputs == (Binding("z", "s"), Binding("m", "r"))


def test_outputs_that_swapped_their_names_differ():
    swapped = (PAIR % "Sub(b, a)").replace("z = Sub", "z = Add")
    assert compare(model(PAIR % "Add(b, a)"), model(swapped)).differs


def test_a_missing_output_differs():
    fewer = model("g (float[1,6] b, float[1,6] a) => (float[1,6] z) { z = Sub(b, a) }")
    result = compare(model(PAIR % "Add(b, a)"), fewer)
    assert result.differs and "no output 'm'" in result.accuracy.reason


def test_other_inputs_are_refused_with_both_lists():
    with pytest.raises(InputError, match=r"first takes x: float32 \(N, 8, 8, 8\).*second b:"):
        compare(cubes(), model(PAIR % "Add(b, a)"))


def test_open_sizes_come_from_the_other_model():
    text = "g (float[%s] x) => (float[%s] y) { y = Relu(x) }"
    free, fixed = (model(text % (shape, shape)) for shape in ("N,3,H,W", "2,3,5,7"))
    assert compare(free, fixed).accuracy.verdict == "passed"


def test_the_command_exits_1_and_names_the_layer_at_fault(tmp_path):
    broken = cubes(w2=noise(8, 8, 3, 3, seed=9) / 8)
    paths = saved(cubes(), tmp_path / "a.onnx"), saved(broken, tmp_path / "b.onnx")
    said = edge("compare", *paths, "--layers", status=1).stdout
    assert "The error first appears at second (Conv)" in said and "Accuracy: inaccurate" in said


def test_a_small_error_is_found_among_renamed_tensors():
    renamed = CUBES
    for name in "abcd":
        renamed = renamed.replace(f" {name} =", f" t{name} =").replace(f"({name}", f"(t{name}")
    nudged = noise(8, 8, 3, 3, seed=2) / 8 + noise(8, 8, 3, 3) / 2000
    result = compare(cubes(), cubes(renamed, w2=nudged), layers=True)
    assert not result.differs
    assert (result.layers.first_error.node, result.layers.first_error.counterpart) == (
        "second",
        "tc",
    )


def test_a_layer_that_does_nothing_is_not_taken_for_the_one_before():
    result = compare(cubes(), cubes(CUBES.replace("Relu(c)", "Identity(c)")), layers=True)
    assert result.layers.first_error.node == "second_relu"


def test_layers_are_followed_into_tflite_with_layouts_aligned(int8_tflite, tmp_path):
    bare = tmp_path / "bare.tflite"
    Graph(int8_tflite.path).write(bare)  # As any other converter's file: it records no layout.
    sound = compare(cubes(), bare, samples=CUBE_SAMPLES, layers=True)
    assert sound.accuracy.verdict == "passed"
    assert sound.inputs == (Binding("x", "x", CHANNELS_LAST),)
    assert [layer.node for layer in sound.layers.matched] == ["first_relu", "second_relu", "third"]
    assert all(layer.snr_db > 25 for layer in sound.layers.matched)
    assert sound.layers.matched[0].axes == CHANNELS_LAST

    other = noise(8, 8, 3, 3, seed=2) / 8 + noise(8, 8, 3, 3) / 32
    broken = compare(bare, cubes(w2=other), layers=True)
    assert broken.differs and broken.layers.first_error.counterpart == "d"


@pytest.mark.full
def test_noise_does_not_prove_int8(int8_tflite):
    assert compare(cubes(), int8_tflite.path.read_bytes()).accuracy.verdict == "unproven"


@pytest.mark.full
def test_int8_that_fails_on_noise_asks_for_samples(int8_tflite):
    result = compare(cubes(w2=noise(8, 8, 3, 3, seed=9)), int8_tflite.path)
    assert result.differs and "add --samples" in result.notes[-1]


def test_a_final_argmax_is_judged_on_its_scores_and_must_agree_too():
    text = "g (float[1,9] x) => (int64[1,1] y) { s = Sigmoid(x) y = %s<axis=1>(s) }"
    same = compare(model(text % "ArgMax"), model(text % "ArgMax"))
    assert not same.differs and "judged on s" in same.notes[0]
    other = compare(model(text % "ArgMax"), model(text % "ArgMin")).accuracy
    assert (other.verdict, other.measure, other.value) == ("inaccurate", "selection_drop", 100)


def test_a_result_that_is_narrowed_after_its_selection_differs():
    text = """g (float[1,9] x) => (float[1,2] y) {
        s = Sigmoid(x) best, index = TopK(s, k) kind = Cast <to = 1> (index)
        row = Concat <axis = 1> (best, kind) y = %s(row) }"""
    exact, rounded = (model(text % last, k=np.array([1])) for last in ("Identity", "Round"))
    assert compare(exact, rounded).accuracy.measure == "selection_drop"


def test_a_tie_may_be_broken_either_way():
    text = "g (float[1,9] x) => (int64[1,1] y) { s = Round(x) y = ArgMax <axis = 1%s> (s) }"
    assert not compare(model(text % ""), model(text % ", select_last_index = 1")).differs


def test_a_difference_that_only_batches_show_is_found():
    text = "g (float[N,9] x) => (float[N,9] y) { m = ReduceMax <axes = [%s]> (x) y = Sub(x, m) }"
    result = compare(model(text % "1"), model(text % "0, 1"))
    assert result.differs and "in batches of 8" in result.accuracy.reason


@pytest.mark.full
def test_a_bundles_variant_is_named_after_a_colon(tmp_path):
    (tmp_path / "C:").mkdir()
    bundle = tmp_path / "C:/f.edge"
    build(EXAMPLE, bundle, samples=FASHION, variants=["onnx-fp32", "onnx-int8"], max_drop=3)
    result = compare(EXAMPLE, f"{bundle}:onnx-int8", samples=FASHION, max_drop=3)
    assert (result.accuracy.verdict, result.accuracy.measure) == ("passed", "accuracy_drop")
    assert 20 < result.accuracy.snr_db < 60
    with pytest.raises(InputError, match=r"Name one, such as .*f\.edge:onnx-int8"):
        compare(bundle, EXAMPLE)
    with pytest.raises(InputError, match="Choose one of: onnx-fp32, onnx-int8"):
        compare(f"{bundle}:onnx-int4", EXAMPLE)


def test_layers_of_an_engine_are_refused():
    with pytest.raises(InputError, match="engine does not show its inner tensors"):
        compare(cubes(), b"ftrt" + bytes(64), layers=True)
