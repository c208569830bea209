"""The TFLite runner on files written by hand, and on the Edge TPU double."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest

from sdk.base.process import Child
from sdk.bundle.manifest import Binding
from sdk.errors import BusyError, InferenceError, InputError, UnavailableError
from sdk.interface import TensorSpec
from sdk.runtimes.backends import open_runner, probe
from sdk.runtimes.litert import edgetpu
from sdk.runtimes.runner import RunnerConfig
from tests.doubles import coral
from tests.doubles.coral import app, compiler
from tests.host_tools.converters.tflite_models import tensor, write_tflite
from tests.tools import program

# The C interface of libedgetpu, with one device that never opens.
LIBRARY = """
#include <stdlib.h>
static struct { int type; const char *path; } device;
void *edgetpu_list_devices(size_t *count) {
    device.path = getenv("DEVICE_PATH");
    device.type = getenv("ON_USB") != NULL;
    *count = device.path != NULL;
    return *count ? &device : NULL;
}
void edgetpu_free_devices(void *devices) {}
void *tflite_plugin_create_delegate(char **keys, char **values, size_t n, void *f) { return NULL; }
void tflite_plugin_destroy_delegate(void *delegate) {}
"""


def runner_config(path, provider="cpu", **options):
    return RunnerConfig(path=str(path), runtime="litert", provider=provider, threads=1, **options)


def adder(folder, shape=(1, 3), dtype="float32", **options):
    """y = a + b"""
    a, b, y = (tensor(name, shape, dtype, **options) for name in "aby")
    return write_tflite(folder / "adder", "ADD", [a, b], y, options="AddOptions")


def batched(path, dtype="float32"):
    a, b, y = (TensorSpec(name, dtype, ("N", 3)) for name in "aby")
    return open_runner(runner_config(path, inputs=(a, b), outputs=(y,)))


@pytest.fixture
def compiled(tmp_path):
    path = tmp_path / "compiled"
    path.write_bytes(compiler.compiled(adder(tmp_path, dtype="int8").read_bytes(), mapped=1))
    return path


def edge_tpu_in(child):
    return child.call(probe, "litert", "edgetpu", timeout=120)


@pytest.mark.parametrize(("dtype", "zero"), [("int8", -128), ("uint8", 0)])
def test_floats_are_scaled_rounded_and_clipped(tmp_path, dtype, zero):
    x, y = (tensor(name, (6,), dtype, 1 / 255, zero) for name in "xy")
    runner = open_runner(runner_config(write_tflite(tmp_path / "model", "RELU", [x], y)))
    found = runner.run({"x": np.float32([0, 0.501, 1.2, -7, 0.9 / 255, np.inf])})["y"]
    np.testing.assert_allclose(found, np.float32([0, 128, 255, 0, 1, 255]) / 255, 1e-6, strict=True)
    with pytest.raises(InputError, match="'x' holds NaN"):
        runner.run({"x": np.full(6, np.nan, np.float32)})


def test_bindings_restore_names_and_layout(tmp_path):
    x, y = (tensor(name, (1, 3, 4, 2), "float32") for name in "xy")
    options = {
        "inputs": (TensorSpec("image", "float32", (1, 2, 3, 4)),),
        "outputs": (TensorSpec("map", "float32", (1, 2, 3, 4)),),
        "input_bindings": (Binding("image", "x", (0, 2, 3, 1)),),
    }
    path = write_tflite(tmp_path / "model", "NEG", [x], y)
    bindings = (Binding("map", "y", (0, 2, 3, 1)),)
    image = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
    found = open_runner(runner_config(path, output_bindings=bindings, **options)).run(
        {"image": image}
    )
    np.testing.assert_array_equal(found["map"], -image, strict=True)
    assert found["map"].flags.c_contiguous
    with pytest.raises(InferenceError, match="no tensor 'map'"):
        open_runner(runner_config(path, **options))


@pytest.mark.parametrize("first_size", [1, -1], ids=["row by row", "resized"])
def test_threads_with_batches_of_any_size_get_their_own_answers(tmp_path, first_size):
    runner = batched(adder(tmp_path, (first_size, 3)))
    arrays = [np.full((1 + number % 4, 3), number, np.float32) for number in range(400)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda array: runner.run({"a": array, "b": array}), arrays))
    for array, result in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(result["y"], 2 * array, strict=True)


def test_an_empty_batch_gives_an_empty_answer(tmp_path):
    empty = np.zeros((0, 3), np.float32)
    assert batched(adder(tmp_path)).run({"a": empty, "b": empty})["y"].shape == (0, 3)


def test_so_does_an_empty_batch_of_text(tmp_path):
    first = tensor("first", (1,), "int32", values=0)
    a, y = (tensor(name, (1,), "string") for name in "ay")
    path = write_tflite(tmp_path / "text", "GATHER", [a, first], y, options="GatherOptions")
    a, y = (TensorSpec(name, "str", ("N",)) for name in "ay")
    runner = open_runner(runner_config(path, inputs=(a,), outputs=(y,)))
    for words in ([], ["é", "b"]):
        assert runner.run({"a": np.array(words, object)})["y"].tolist() == words


def test_shapes_that_the_file_cannot_take_are_refused(tmp_path):
    runner = batched(adder(tmp_path))
    two, three, wide = (np.ones(shape, np.float32) for shape in [(2, 3), (3, 3), (1, 4)])
    with pytest.raises(InputError, match="'a' has 2, 'b' has 3"):
        runner.run({"a": two, "b": three})
    with pytest.raises(InputError, match="--shape"):
        runner.run({"a": wide, "b": wide})


def test_int64_is_never_cut_to_the_files_int32(tmp_path):
    runner = batched(adder(tmp_path, dtype="int32"), "int64")
    small = np.int64([[1, 2, 3]])
    np.testing.assert_array_equal(runner.run({"a": small, "b": small})["y"], 2 * small, strict=True)
    with pytest.raises(InputError, match="beyond int32"):
        runner.run({"a": small << 40, "b": small})


def test_a_converted_file_may_cut_int64_inside_and_a_ready_made_one_does_not(tmp_path):
    path, large = adder(tmp_path, dtype="int64"), np.int64([[1, 2, 3]]) << 40
    assert open_runner(runner_config(path)).run({"a": large, "b": large})["y"][0, 0] == 2**41
    converted = open_runner(runner_config(path, input_bindings=(Binding("a", "a"),)))
    with pytest.raises(InputError, match="'a' has values beyond 32 bits"):
        converted.run({"a": large, "b": large})


def test_finding_nothing_is_an_empty_answer(tmp_path):
    found = tensor("y", (-1, 1), "int64")
    path = write_tflite(tmp_path / "where", "WHERE", [tensor("a", (-1,), "bool")], found)
    runner = open_runner(runner_config(path))
    for mask in ([False, False], [False, True], [], [True]):
        answer = runner.run({"a": np.array(mask, bool)})["y"]
        np.testing.assert_array_equal(answer, np.argwhere(mask), strict=True)


@pytest.mark.parametrize("content", [b"", b"not a model at all"])
@pytest.mark.parametrize("provider", ["cpu", "edgetpu"])
def test_a_damaged_file_is_an_inference_error(tmp_path, content, provider):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(InferenceError):
        open_runner(runner_config(tmp_path / "model", provider))


def test_nothing_is_printed_on_stdout(tmp_path, capfd):
    assert probe("litert", "cpu").available
    ones = np.ones((1, 3), np.float32)
    open_runner(runner_config(adder(tmp_path))).run({"a": ones, "b": ones})
    assert capfd.readouterr().out == ""


def test_neither_provider_takes_the_others_file(tmp_path, compiled):
    with pytest.raises(InferenceError, match="compiled for the Edge TPU"):
        open_runner(runner_config(compiled))
    with pytest.raises(InferenceError, match="would run on the CPU"):
        open_runner(runner_config(adder(tmp_path, dtype="int8"), "edgetpu"))


def test_a_held_edge_tpu_is_busy_until_its_runner_closes(tmp_path, compiled):
    feeds = {"a": np.float32([[1, 2, 3]]), "b": np.float32([[1, 1, 1]])}
    coral_board, on_tpu = coral.environment(tmp_path), runner_config(compiled, "edgetpu")
    with Child(coral_board) as holder, Child(coral_board) as other:
        free = edge_tpu_in(other)
        assert (free.available, free.hardware) == (True, "Coral Edge TPU (PCIe)")
        holder.call(app.hold, on_tpu, timeout=120)
        held = edge_tpu_in(other)
        assert (held.available, held.busy) == (False, True)
        with pytest.raises(BusyError):
            other.call(app.infer, on_tpu, feeds, timeout=120)
        holder.call(app.release, timeout=120)
        found = other.call(app.infer, on_tpu, feeds, timeout=120)
        np.testing.assert_allclose(found["y"], [[2, 3, 4]])

        misbound = msgspec.structs.replace(on_tpu, inputs=(TensorSpec("c", "float32", (1,)),))
        with pytest.raises(InferenceError):
            holder.call(app.hold, misbound, timeout=120)
        assert edge_tpu_in(other).available


def test_a_forked_child_does_not_wait_on_its_parents_edge_tpu(tmp_path, compiled):
    with Child(coral.environment(tmp_path)) as child:
        child.call(app.hold, runner_config(compiled, "edgetpu"), timeout=120)
        assert child.call(
            app.is_refused_after_fork, runner_config(compiled, "edgetpu"), timeout=120
        )


def test_an_absent_edge_tpu_is_not_busy(tmp_path, compiled):
    with Child(coral.environment(tmp_path, connected=False)) as child:
        found = edge_tpu_in(child)
        assert (found.available, found.busy, found.hardware) == (False, False, None)
        with pytest.raises(UnavailableError, match="No Edge TPU is connected"):
            child.call(app.hold, runner_config(compiled, "edgetpu"), timeout=120)


def test_without_pycoral_the_library_tells_why_it_does_not_open(tmp_path):
    build = [program("cc"), "-shared", "-fPIC", "-o", "libedgetpu.so.1", "-x", "c", "-"]
    subprocess.run(build, input=LIBRARY, text=True, cwd=tmp_path, check=True)
    node, owner = tmp_path / "dev/apex_0", tmp_path / "sys/class/apex/apex_0/device_owner"
    driver = tmp_path / "2-1/2-1:1.0/driver"
    for path in (node, owner, driver):
        path.parent.mkdir(parents=True)

    with Child({"LD_LIBRARY_PATH": str(tmp_path)}) as child:

        def answer(**variables):
            for name, value in variables.items():
                child.call("os:putenv", name, str(value), timeout=120)
            found = edge_tpu_in(child)
            assert not found.available
            return "busy" if found.busy else found.fix

        assert "modprobe" in answer()
        assert "usermod" in answer(DEVICE_PATH=node)
        node.touch()
        for holder in (0, child.call("os:getpid", timeout=120)):
            owner.write_text(f"{holder}\n")
            assert "gasket" in answer()
        owner.write_text(f"{os.getpid()}\n")
        assert answer() == "busy"

        assert "grep -i usb" in answer(DEVICE_PATH=tmp_path / "2-1", ON_USB=1)
        (tmp_path / "usbfs").mkdir()
        driver.symlink_to("../../usbfs")
        assert answer() == "busy"


def test_a_pi_with_large_pages_is_told_which_kernel_an_m2_card_needs(tmp_path, monkeypatch):
    (node := tmp_path / "apex_0").touch()
    monkeypatch.setattr(edgetpu, "list_devices", lambda: [edgetpu.EdgeTpu("pci", str(node))])
    monkeypatch.setattr(edgetpu, "_try_to_open", lambda runtime: None)
    monkeypatch.setattr(edgetpu, "_PI_KERNEL_WITH_SMALL_PAGES", tmp_path / "kernel8.img")
    monkeypatch.setattr("mmap.PAGESIZE", 16384)
    with pytest.raises(UnavailableError, match=r"are 16 KiB\. Run: sudo dmesg"):
        edgetpu.load_delegate(None)
    (tmp_path / "kernel8.img").touch()
    with pytest.raises(UnavailableError, match=r"are 16 KiB.*kernel=kernel8\.img"):
        edgetpu.load_delegate(None)


def test_a_missing_runtime_gives_its_install_command(tmp_path):
    for package in ("ai_edge_litert", "tflite_runtime"):
        Path(tmp_path, f"{package}.py").touch()
    with Child({"PYTHONPATH": str(tmp_path)}) as child:
        found = child.call(probe, "litert", "cpu", timeout=120)
    assert (found.available, found.version) == (False, None)
    assert found.fix.endswith(" -m pip install ai-edge-litert")
