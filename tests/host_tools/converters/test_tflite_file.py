import pytest

from host_tools.converters.tflite.interface import describe
from sdk.errors import InputError
from sdk.interface import TensorSpec
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import RunnerConfig
from tests.host_tools.converters.tflite_models import tensor, write_tflite


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "fp32"), ("uint8", "int8")])
@pytest.mark.parametrize("signature", [None, ["image", "scores"]])
def test_a_file_is_described_as_the_runner_shows_it(tmp_path, dtype, precision, signature):
    x, y = (tensor(name, (-1, 4), dtype) for name in ("x:0", "y:0"))
    path = write_tflite(tmp_path / "model", "RELU", [x], y, signature=signature)
    found = describe(path)
    assert found.inputs == (TensorSpec("image" if signature else "x:0", "float32", ("?", 4)),)
    assert (found.precision, found.compiled_for_edgetpu) == (precision, False)
    runner = open_runner(RunnerConfig(path=str(path), runtime="litert", provider="cpu", threads=1))
    assert (found.inputs, found.outputs) == (runner.inputs, runner.outputs)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"just some text", "not a TFLite model"),
        (b"\xff\xff\xff\x7fTFL3" + b"\xff" * 64, "damaged"),
    ],
)
def test_a_bad_file_is_an_input_error(tmp_path, content, cause):
    (tmp_path / "model.tflite").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        describe(tmp_path / "model.tflite")


def test_a_file_that_is_cut_short_anywhere_is_an_input_error(tmp_path):
    inputs = [tensor("x", (1, 4)), tensor("c", (1, 4), values=1)]
    path = write_tflite(tmp_path / "model", "ADD", inputs, tensor("y", (1, 4)))
    whole = path.read_bytes()
    for length in range(1, len(whole) - 8, 7):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError):
            describe(path)
