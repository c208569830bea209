import shlex
import shutil
import sys

import numpy as np
import pytest

from host_tools.converters.base import Converted, NotApplicableError
from host_tools.converters.edgetpu.compiler import COMPILER_VARIABLE, adopt_compiled, to_edgetpu
from host_tools.converters.tflite.interface import describe
from sdk.base.process import Child
from sdk.errors import ConversionError, InputError
from tests.doubles import coral
from tests.host_tools.converters.tflite_models import (
    answers,
    both_variants,
    following,
    runner_config_of,
    source_of,
    tensor,
    write_tflite,
)

CLASSIFIER = """g (float[N,3,8,8] x) => (float[N,4] y) {
    a = Conv(x, w)  b = Relu(a)  c = GlobalAveragePool(b)  d = Flatten(c)  y = Gemm(d, v) }"""


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    source = source_of(tmp_path_factory.mktemp("int8"), CLASSIFIER, w=(8, 3, 3, 3), v=(8, 4))
    return following(source, tflite_int8=both_variants(source)[1])


@pytest.fixture
def compile_with(quantized, tmp_path, monkeypatch):
    def compile_with(maps="all", source=quantized):
        command = coral.environment(tmp_path, maps=maps)[COMPILER_VARIABLE]
        monkeypatch.setenv(COMPILER_VARIABLE, command)
        return to_edgetpu(following(source))

    return compile_with


def on_edge_tpu(folder, source, converted, feeds):
    with Child(coral.environment(folder)) as child:
        config = runner_config_of(source, converted, "edgetpu")
        return child.call("tests.doubles.coral.app:infer", config, feeds, timeout=120)


def ready_made(folder, kind, dtype="int8", **options):
    """A source that is a TFLite file already, with tensors that its signature renames."""
    source = source_of(folder, "g (float[1,8] x) => (float[1,8] y) { y = Relu(x) }")
    ends = (tensor(name, (1, 8), dtype, **options) for name in ("in:0", "out:0"))
    path = write_tflite(folder / "m.tflite", kind, [next(ends)], next(ends), signature="xy")
    return following(source, tflite_int8=Converted(path))


def test_a_compiled_model_answers_as_its_stand_in(quantized, compile_with, tmp_path):
    converted = compile_with()
    assert converted.mapped_operators == (4, 4)
    assert describe(converted.path).compiled_for_edgetpu
    assert converted.stand_in == quantized.built["tflite-int8"]
    feeds = {"x": np.concatenate([row["x"] for row in quantized.examples])}
    _, expected = answers(quantized, converted.stand_in, feeds)
    found = on_edge_tpu(tmp_path, quantized, converted, feeds)
    np.testing.assert_array_equal(found["y"], expected["y"], strict=True)


def test_a_partial_mapping_gives_the_counts_and_the_cause_first(compile_with):
    converted = compile_with("MEAN")
    assert converted.mapped_operators == (1, 4)
    assert "3 of 4 operators stay on the CPU: 1 MEAN (Operation not supp" in converted.notes[-1]


def test_none_mapped_is_a_failure_though_the_compiler_succeeds(compile_with):
    with pytest.raises(ConversionError, match="mapped none of the 4 operators") as raised:
        compile_with("none")
    assert not isinstance(raised.value, NotApplicableError)


def test_a_float_model_maps_nothing_and_says_why(compile_with, tmp_path):
    with pytest.raises(ConversionError, match=r"mapped none.*RELU \(it works on float32"):
        compile_with(source=ready_made(tmp_path, "RELU", "float32"))


def test_a_failing_compiler_is_quoted(compile_with):
    with pytest.raises(ConversionError, match="Internal compiler error"):
        compile_with("crash")


def test_the_end_of_a_long_failure_is_quoted_whatever_the_status(quantized, monkeypatch):
    code = "print('Try to compile segment. ' * 200, 'Out of ideas. Compilation failed!')"
    monkeypatch.setenv(COMPILER_VARIABLE, shlex.join([sys.executable, "-c", code]))
    with pytest.raises(ConversionError, match=r"compiler failed: .*Out of ideas"):
        to_edgetpu(following(quantized))


def test_a_ready_made_file_keeps_the_names_of_its_signature(compile_with, tmp_path):
    source = ready_made(tmp_path, "RELU")
    feeds = {"x": np.float32([[-1, 2] * 4])}
    found = on_edge_tpu(tmp_path, source, compile_with(source=source), feeds)
    np.testing.assert_allclose(found["y"], [[0, 2] * 4])


def test_no_compiler_says_how_to_get_it_and_what_would_not_map(tmp_path, monkeypatch):
    monkeypatch.delenv(COMPILER_VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NotApplicableError, match=r"--variant-file.*1 GELU \(the Edge TPU has no"):
        to_edgetpu(ready_made(tmp_path, "GELU"))


@pytest.mark.parametrize(("command", "cause"), [("no-such", "not a program"), ("'a", "not a comm")])
def test_a_bad_command_is_named(quantized, monkeypatch, command, cause):
    monkeypatch.setenv(COMPILER_VARIABLE, command)
    with pytest.raises(InputError, match=cause):
        to_edgetpu(following(quantized))


def test_a_container_is_told_which_folder_to_mount(quantized, monkeypatch):
    record = "import sys; open('mounted', 'w').write(sys.argv[1])"
    monkeypatch.setenv(COMPILER_VARIABLE, shlex.join([sys.executable, "-c", record, "{folder}:/w"]))
    source = following(quantized)
    with pytest.raises(ConversionError, match="left no result"):
        to_edgetpu(source)
    assert (source.folder / "mounted").read_text() == f"{source.folder}:/w"


def test_a_file_compiled_elsewhere_from_this_build_is_adopted(quantized, compile_with, tmp_path):
    compiled = compile_with("MEAN")
    file = shutil.copy(compiled.path, tmp_path / "mine.bin")
    adopted = adopt_compiled(following(quantized), file)
    assert adopted.stand_in == quantized.built["tflite-int8"]
    assert adopted.input_bindings == compiled.input_bindings
    assert "1 MEAN" in adopted.notes[-1]


def test_a_foreign_file_is_bound_by_the_values_of_its_sibling(quantized, compile_with, tmp_path):
    foreign = ready_made(tmp_path, "RELU", scale=0.03)
    file = shutil.copy(compile_with(source=foreign).path, tmp_path / "m_edgetpu.tflite")
    ours = source_of(tmp_path, "g (float[1,8] a) => (float[1,8] b) { b = Relu(a) }")
    adopted = adopt_compiled(following(ours), file)
    found = on_edge_tpu(tmp_path, ours, adopted, {"a": np.float32([[-1, 3] * 4])})
    np.testing.assert_allclose(found["b"], [[0, 3] * 4], atol=0.03)

    other = source_of(tmp_path, "g (float[1,8] a) => (float[1,8] b) { b = Neg(a) }")
    with pytest.raises(ConversionError, match=r"another model.*give the model's output 'b'"):
        adopt_compiled(following(other), file)
    (tmp_path / "m.tflite").unlink()
    with pytest.raises(InputError, match="cannot be checked"):
        adopt_compiled(following(quantized), file)


def test_an_uncompiled_file_is_not_adopted(quantized):
    with pytest.raises(InputError, match="no operator mapped"):
        adopt_compiled(following(quantized), quantized.built["tflite-int8"].path)
