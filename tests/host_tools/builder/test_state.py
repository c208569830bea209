"""A model with a state: how it is found, and how it is judged in closed loop."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import host_tools
import sdk
from host_tools.graph.analysis.recurrent import final_and_initial_states
from host_tools.graph.files.loading import load_model
from host_tools.models.state import find_state
from host_tools.samples.loading import load_samples
from sdk.bundle.archive import open_bundle
from sdk.errors import InputError
from sdk.interface import Interface, StateTensor, TensorSpec
from sdk.limits import MAX_GROWING_STEPS, MAX_SAMPLES
from tests.released import run_released

WIDTH = 32


def found(inputs, outputs, given=None, dtype="float32"):
    """The state of a model that has these tensors, beside a plain input and output."""
    inputs = {"audio": ("?", 8), **inputs}
    outputs = {"scores": ("?", 3), **outputs}
    ins, outs = (tuple(TensorSpec(n, dtype, s) for n, s in x.items()) for x in (inputs, outputs))
    return find_state(Interface(ins, outs), given)[0]


@pytest.mark.parametrize(
    "pair",
    [
        *("stateN=state", "hn=h", "cn=c0", "h_n=h_0", "state_out=state_in", "present=past"),
        *("new_cache_2=cache_2", "context_out=context", "outputState=inputState"),
    ],
)
def test_a_state_is_found_by_its_usual_names(pair):
    output, fed = pair.split("=")
    assert found({fed: (2, "?", 16), "other": (2, 1, 16)}, {output: (2, "?", 16)})[0].input == fed


@pytest.mark.parametrize(
    ("fed", "output", "shape"),
    [
        ("input", "output", (1, 3, 64, 64)),
        ("image_in", "image_out", (1, 3, 64, 64)),
        ("context", "context_out", (1, 64, 64, 3)),
        ("x", "x_out", (1, 16)),
        ("input_1", "output_1", (1, 16)),
        ("hidden_states", "last_hidden_states", (1, 9, 16)),
        ("h", "cn", (1, 1, 16)),
    ],
)
def test_tensors_that_only_look_alike_are_no_state(fed, output, shape):
    assert found({fed: shape}, {output: shape}) == ()
    assert found({fed: shape}, {output: shape}, {output: fed})[0].input == fed


def test_a_state_starts_at_the_size_of_the_batch_and_a_cache_empty():
    assert found({"state": (2, "?", 16)}, {"stateN": (2, "?", 16)}) == (
        StateTensor("stateN", "state", (2, 1, 16), ((1, "audio", 0),)),
    )
    past, present = ("batch", 4, "past_length", 8), ("batch", 4, "total_length", 8)
    inputs = {"audio": ("batch", 8), "past_key_values.0.key": past}
    [cache] = found(inputs, {"present.0.key": present})
    assert (cache.shape, cache.follows) == ((1, 4, 0, 8), ((0, "audio", 0),))
    assert found(inputs, {"present.0.key": present}, "none") == ()


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"a": "b"}, "has the input first. Give --state b=a"),
        ("a=b", "has the input first"),
        (["b=a"], "Give the input of each output"),
        ({"bb": "a"}, "there is no output 'bb'"),
        ({"scores": "a"}, "does not fit"),
        ({"b": "a", "c": "a"}, "from two outputs"),
    ],
)
def test_a_wrong_pair_is_refused(given, said):
    with pytest.raises(InputError, match=said):
        found({"a": (1, 4)}, {"b": (1, 4), "c": (1, 4)}, given)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_a_layers_state_is_found_in_the_graph_whatever_its_names(direction):
    model = parser.parse_model(f"""<ir_version: 8, opset_import: ["": 13]>
        g (float[1,1,1] x, float[1,1,1] a, float[1,1,1] b)
            => (float[1,1,1,1] y, float[1,1,1] p, float[1,1,1] q) <float[1,4,1] w = {{1,1,1,1}}> {{
            first = Identity(a)
            y, h, p = LSTM<hidden_size=1, direction="{direction}">(x, w, w, "", "", first, b)
            q = Identity(h)
        }}""")
    pairs = final_and_initial_states(load_model(model))
    assert pairs == ([("p", "b"), ("q", "a")] if direction == "forward" else [])


def test_files_give_sequences_in_the_order_of_their_steps(tmp_path):
    x, state = (TensorSpec(name, "float32", (1, 2)) for name in ("x", "state"))
    interface = Interface((x, state), (), state=(StateTensor("stateN", "state", (1, 2)),))
    (folder := tmp_path / "steps").mkdir()
    np.save(folder / "long.npy", np.float32([[1, 1], [2, 2], [3, 3]]))
    for number in (9, 10):
        np.save(folder / f"step{number}.npy", np.float32([[number, number]]))
    samples = load_samples({"samples": folder}, interface, tmp_path)
    steps = [[samples.feeds[at]["x"][0, 0] for at in each] for each in samples.sequences]
    assert steps == [[1, 2, 3], [9, 10]]


@pytest.mark.parametrize(("start", "most"), [(1, MAX_SAMPLES), (0, MAX_GROWING_STEPS)])
def test_a_sequence_that_is_too_long_is_cut_short_and_never_thinned(tmp_path, start, most):
    x, past = TensorSpec("x", "float32", (1,)), TensorSpec("past", "float32", ("length",))
    interface = Interface((x, past), (), state=(StateTensor("present", "past", (start,)),))
    steps = np.arange(2 * MAX_SAMPLES, dtype="float32")[:, None]
    samples = load_samples({"samples": {"x": steps}}, interface, tmp_path)
    assert samples.sequences == (range(most),)
    assert samples.feeds[-1]["x"] == most - 1


def leaky_sum(path, kept):
    """`y = state_out = kept * state + x @ w`. The closer `kept` is to 1, the longer errors last."""
    tensor = f"float[1,{WIDTH}]"
    model = parser.parse_model(f"""<ir_version: 8, opset_import: ["": 13]>
        g ({tensor} x, {tensor} state) => ({tensor} y, {tensor} state_out) {{
            old = MatMul(state, kept)
            new = MatMul(x, w)
            state_out = Add(old, new)
            y = Identity(state_out)
        }}""")
    random = np.random.RandomState(0)
    turn = np.linalg.qr(random.normal(size=(WIDTH, WIDTH)))[0]
    for name, values in (("kept", kept * turn), ("w", random.normal(size=turn.shape) / 6)):
        model.graph.initializer.append(numpy_helper.from_array(np.float32(values), name))
    onnx.save(model, path)
    return path


def built(model, path, **options):
    host_tools.build(model, path, variants=["onnx-fp32", "onnx-int8"], **options)
    with open_bundle(path) as bundle:
        return bundle.manifest


STEPS = np.random.RandomState(1).normal(size=(600, WIDTH)).astype("float32")


def test_a_variant_whose_error_adds_up_is_refused(tmp_path):
    manifest = built(
        leaky_sum(tmp_path / "m.onnx", 0.998), tmp_path / "m.edge", samples={"x": STEPS}
    )
    assert [(each.name, each.verdict) for each in manifest.left_out] == [
        ("onnx-int8", "inaccurate")
    ]
    assert manifest.left_out[0].accuracy.snr_db < 20
    assert "'state_out' feeds 'state'" in manifest.notes[0]
    assert "judged in closed loop, on 1 sequence of 600 steps" in manifest.notes


@pytest.mark.full
def test_a_cell_whose_state_is_its_answer_is_judged_on_all_its_steps(tmp_path):
    cell = parser.parse_model("""<ir_version: 8, opset_import: ["": 13]>
        g (float[1,4] x, float[1,4] h) => (float[1,4] hn) { hn = Add(h, x) }""")
    host_tools.build(cell, tmp_path / "m.edge", state={"hn": "h"}, variants=["onnx-fp32"], name="m")
    with open_bundle(tmp_path / "m.edge") as bundle:
        assert bundle.manifest.variants[0].accuracy.samples == 256
    with sdk.load(tmp_path / "m.edge").stream() as stream:
        stream.infer([[1.0] * 4])[:] = 99
        assert stream.infer([[1.0] * 4]).tolist() == [[2] * 4]


@pytest.mark.full
def test_the_same_variant_looks_right_one_step_at_a_time(tmp_path):
    model, states = leaky_sum(tmp_path / "m.onnx", 0.998), [np.zeros((1, WIDTH), "float32")]
    exact = sdk.load(model)
    for x in STEPS[:-1, None]:
        states.append(exact.infer({"x": x, "state": states[-1]})["state_out"])
    steps = {"x": STEPS, "state": np.concatenate(states)}
    alone = built(model, tmp_path / "alone.edge", samples=steps, state="none")
    assert alone.variant("onnx-int8").accuracy.snr_db > 30


@pytest.mark.full
def test_a_variant_whose_error_fades_ships_with_a_range_for_its_state(tmp_path):
    model = leaky_sum(tmp_path / "m.onnx", 0.5)
    deployment = host_tools.deploy(model, samples={"x": STEPS}, variants=["onnx-int8"])
    assert deployment.succeeded, deployment.devices
    loaded, exact = sdk.load("m"), sdk.load(model)
    state = np.zeros((1, WIDTH), "float32")
    with loaded.stream() as stream:
        for x in STEPS[:100, None]:
            state = exact.infer({"x": x, "state": state})["state_out"]
            np.testing.assert_allclose(stream.infer(x), state, atol=0.25)
        assert (loaded.variant, loaded.unchecked_calls) == ("onnx-int8", 0)
        # The loud call leaves a state that int8 would clip, so the next call falls back too.
        for x in (STEPS[:1] * 50, STEPS[:1]):
            state = exact.infer({"x": x, "state": state})["state_out"]
            np.testing.assert_allclose(stream.infer(x), state, atol=0.25)
    assert loaded.unchecked_calls == 2
    # To the first release's sdk the state is an ordinary input, and it runs the float variant.
    app = "import sdk; m = sdk.load('m'); x = [[0.0] * 32]; print(*m.infer({'x': x, 'state': x}))"
    assert run_released(app).split() == ["y", "state_out"]
