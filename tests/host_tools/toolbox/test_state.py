"""The tools that write or compare one file, on a model with a state."""

import numpy as np
import onnx
import pytest
import soundfile
from onnx import parser

import host_tools
from sdk.errors import ConversionError
from tests.host_tools.builder.test_state import STEPS, leaky_sum

SAMPLES = {"x": STEPS}


def counting(path, kept, name="state_out"):
    """`y = state_out = kept * state + x`, which takes 8 values of sound."""
    onnx.save(
        parser.parse_model(f"""<ir_version: 8, opset_import: ["": 13]>
        g (float[1,8] x, float[1,8] state) => (float[1,8] y{f", float[1,8] {name}" * bool(name)})
            <float kept = {{{kept}}}> {{
            old = Mul(state, kept)
            y = Add(old, x)
            state_out = Identity(y)
        }}"""),
        path,
    )
    return path


def test_quantize_writes_no_file_that_drifts(tmp_path):
    model, result = leaky_sum(tmp_path / "m.onnx", 0.998), tmp_path / "q.onnx"
    with pytest.raises(ConversionError, match="inaccurate"):
        host_tools.quantize(model, result, mode="static", samples=SAMPLES)
    assert not result.exists()


def test_compare_sees_an_error_that_adds_up(tmp_path):
    first, second = counting(tmp_path / "a.onnx", 1.0), counting(tmp_path / "b.onnx", 0.99)
    steps = STEPS[:200, :8]
    samples = {"x": steps, "state": np.cumsum(steps, axis=0) - steps}
    assert host_tools.compare(first, second, samples=samples).accuracy.snr_db < 10
    assert not host_tools.compare(first, second, samples=samples, state="none").differs


def test_without_samples_every_step_of_the_noise_is_judged(tmp_path):
    first, second = counting(tmp_path / "a.onnx", 1.0), counting(tmp_path / "b.onnx", 0.99)
    result = host_tools.compare(first, second)
    assert (result.differs, result.accuracy.samples) == (True, 256)


@pytest.mark.full
def test_compare_names_a_state_that_the_second_model_lacks(tmp_path):
    first, second = counting(tmp_path / "a.onnx", 1.0), counting(tmp_path / "b.onnx", 1.0, "")
    assert "no output 'state_out'" in host_tools.compare(first, second).accuracy.reason


@pytest.mark.full
def test_convert_simplify_and_bench_take_sound(tmp_path):
    model, sound = counting(tmp_path / "m.onnx", 0.5), tmp_path / "a.wav"
    soundfile.write(sound, STEPS[:, 0] / 8, 16000)
    made = host_tools.convert(
        model, tmp_path / "m.tflite", to="tflite", precision="fp32", samples=sound
    )
    assert "judged in closed loop, on 1 sequence of 75 steps" in made.notes
    assert host_tools.compare(made.path, model, samples=sound).accuracy.samples == 75
    host_tools.convert(model, tmp_path / "q.tflite", to="tflite", samples=sound)
    assert host_tools.simplify(model, tmp_path / "s.onnx", samples=sound).path.exists()
    bundle = host_tools.build(model, tmp_path / "m.edge", variants=["onnx-fp32"]).path
    for each in (model, bundle):
        [run] = host_tools.bench(each, samples=sound, seconds=0.1).runs
        assert (run.inputs, run.timings[0].p50_ms > 0) == ("samples", True)
