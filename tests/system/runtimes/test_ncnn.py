"""What ncnn needs beyond the suite that every runner passes."""

import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from msgspec.structs import replace
from uv import find_uv_bin

import host_tools
import sdk
from sdk.checks import runner_checks
from sdk.errors import InputError, UnavailableError
from sdk.hardware.board import read_board
from sdk.runtimes.backends import find_backend
from sdk.runtimes.ncnn import backend
from sdk.runtimes.ncnn.library import import_runtime
from sdk.runtimes.ncnn.weights import load_weights
from tests.system.runtimes.test_openvino import NO_NETWORK, run_python
from tests.tools import CACHE, ROOT, edge, edge_json, missing

EXAMPLE = ROOT / "examples/fashion.onnx"
IMAGES = np.load(ROOT / "examples/fashion.npz")["image"][:3]


@pytest.fixture
def pair(tmp_path):
    return runner_checks.pair_config(find_backend("ncnn", "cpu"), "ncnn-fp32", tmp_path)


def write_chain(folder, layers):
    """A file of someone else's, with no record of its tensors, that takes tanh many times."""
    lines = [f"TanH t{i} 1 1 b{i} b{i + 1}" for i in range(layers)]
    path = folder / "chain.param"
    path.write_text("\n".join(["7767517", f"{layers + 1} {layers + 1}", "Input i 0 1 b0", *lines]))
    path.with_suffix(".bin").touch()
    return path


def test_a_plain_file_shows_its_own_names(tmp_path):
    model, given = sdk.load(write_chain(tmp_path, 2)), np.float32([[0, 1, 2]])
    assert [spec.name for spec in (*model.inputs, *model.outputs)] == ["b0", "b2"]
    np.testing.assert_allclose(model.infer(given), np.tanh(np.tanh(given)), atol=1e-5)
    assert given.tolist() == [[0, 1, 2]]
    with pytest.raises(InputError, match="1 to 4 dimensions"):
        model.infer(np.zeros((1,) * 5, np.float32))


def ticks_during(job):
    """How often another thread gets to run, when Python itself never interrupts this one."""
    ticks, done, usual = [], threading.Event(), sys.getswitchinterval()

    def tick():
        while not done.wait(0.0001):
            ticks.append(None)

    ticker = threading.Thread(target=tick)
    sys.setswitchinterval(600)
    try:
        ticker.start()
        before = len(ticks)
        job()
        return len(ticks) - before
    finally:
        done.set()
        sys.setswitchinterval(usual)
        ticker.join()


def test_other_threads_run_during_a_call(tmp_path):
    """numpy lets them run too, but only once for each of its few copies."""
    model, given = sdk.load(write_chain(tmp_path, 800)), np.zeros((512, 1024), np.float32)
    model.infer(given[:1])
    assert ticks_during(lambda: model.infer(given)) > 10


@pytest.mark.full
def test_python_38_has_a_release_that_holds_the_lock_and_still_spares_other_threads(tmp_path):
    """That release also passes the checks that every runner shares."""
    python, site = CACHE / "python3.8", tmp_path / "site"
    if not python.exists():
        missing("Python 3.8")
    install = [find_uv_bin(), "pip", "install", "--python", python, "--only-binary", ":all:"]
    packages = ["ncnn==1.0.20260526", "numpy", "msgspec", "cryptography", "zstandard"]
    subprocess.run([*install, "--quiet", "--target", site, *packages], check=True)
    code = f"""
import pathlib, threading, time, numpy, sdk
from sdk.checks import runner_checks
from sdk.runtimes.backends import find_backend
backend = find_backend("ncnn", "cpu")
config = runner_checks.pair_config(backend, "ncnn-fp32", pathlib.Path({str(tmp_path)!r}))
for check in runner_checks.checks(backend, "ncnn-fp32"):
    check(config)
model = sdk.load({str(write_chain(tmp_path, 2000))!r})
call = threading.Thread(target=model.infer, args=(numpy.zeros((512, 1024), "float32"),))
ticks = 0
call.start()
while call.is_alive():
    time.sleep(0.001)
    ticks += 1
print(ticks)
"""
    environment = {"PYTHONPATH": f"{ROOT}{os.pathsep}{site}"}
    done = subprocess.run([python, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 10


def test_other_threads_run_between_the_layers_of_a_load(tmp_path):
    layers, size = 64, 256 * 256
    lines = [f"InnerProduct l{i} 1 1 b{i} b{i + 1} 0=256 2={size}" for i in range(layers)]
    ncnn = import_runtime()
    net = ncnn.Net()
    net.load_param_mem("\n".join(["7767517", "65 65", "Input i 0 1 b0", *lines]))
    # The weights come through a pipe, so the load ends only if the writing thread gets its turns.
    pipe, written = tmp_path / "m.bin", []
    os.mkfifo(pipe)

    def write():
        with pipe.open("wb") as file:
            for layer in range(layers):
                file.write(bytes(4 * (1 + size)))  # The weights follow a tag, which is 0 for fp32.
                written.append(layer)

    threading.Thread(target=write, daemon=True).start()
    load_weights(ncnn, net, pipe)
    assert len(written) == layers


def test_the_import_is_silent_and_leaves_no_thread_spinning():
    code = """
import os
from sdk.runtimes.backends import probe
found = probe("ncnn", "cpu")
unneeded = {"requests", "tqdm", "portalocker", "cv2", "torch"} & set(sys.modules)
print(found.available, attempts, unneeded, os.environ.get("OMP_WAIT_POLICY"))
"""
    # OpenMP prints its settings as it loads.
    code = "import os; os.dup2(1, 2)\n" + NO_NETWORK + code
    printed = run_python(code, {"OMP_DISPLAY_ENV": "VERBOSE"})
    assert "GOMP_SPINCOUNT = '0'" in printed and printed.endswith("True [] set() None")


def test_a_forked_child_is_refused_where_it_would_hang(tmp_path):
    code = f"""
import os, sys, numpy, sdk
model, given = sdk.load({str(write_chain(tmp_path, 2))!r}), numpy.zeros((8, 8, 8), "float32")
model.infer(given)
if os.fork() == 0:
    try:
        model.infer(given)
    except sdk.UnavailableError as error:
        print("forked" in str(error))
    sys.exit(0)
print(os.wait()[1], model.infer(given).shape)
"""
    assert run_python(code, os.environ).split("\n") == ["True", "0 (8, 8, 8)"]


def test_fp16_is_refused_unless_ncnn_really_computes_in_it(pair, monkeypatch):
    if "asimdhp" in read_board().features:
        pytest.skip("This processor computes in fp16.")
    with pytest.raises(UnavailableError, match="no fp16 instructions"):
        backend.open_runner(replace(pair, precision="fp16"))
    monkeypatch.setattr(import_runtime(), "cpu_support_arm_asimdhp", lambda: 1)
    with pytest.raises(UnavailableError, match="does not compute in fp16"):
        backend.open_runner(replace(pair, precision="fp16"))


def test_an_old_release_gets_the_upgrade_command(monkeypatch):
    monkeypatch.setattr(import_runtime(), "__version__", "1.0.20240410")
    found = backend.probe("cpu")
    assert not found.available and "older than" in found.reason and "ncnn" in found.fix


@pytest.mark.parametrize("size", [99, 999])
def test_weights_of_another_size_are_refused(tmp_path, size):
    path = shutil.copy(runner_checks.MODELS / "pair.fp32.ncnn", tmp_path / "m.param")
    (tmp_path / "m.bin").write_bytes(bytes(size))
    with pytest.raises(InputError, match="cannot load the weights"):
        sdk.load(path)


def test_a_converted_file_loads_as_the_original_with_its_own_weights_only(tmp_path):
    result = host_tools.convert(EXAMPLE, tmp_path / "fashion.param", to="ncnn")
    converted, original = sdk.load(result.path), sdk.load(EXAMPLE)
    assert (converted.inputs, converted.outputs) == (original.inputs, original.outputs)
    assert (result.precision, result.weights) == ("fp32", tmp_path / "fashion.bin")
    np.testing.assert_allclose(converted.infer(IMAGES), original.infer(IMAGES), atol=1e-4)

    # A retrained model's weights have the same size, so only their hash tells them apart.
    result.weights.write_bytes(result.weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InputError, match=r"fashion.bin is damaged, or .* Copy both files again"):
        sdk.load(result.path)


@pytest.mark.full
def test_the_commands_take_a_converted_file_and_a_bundle(tmp_path):
    path = tmp_path / "fashion.param"
    edge("convert", EXAMPLE, "--to", "ncnn", "-o", path)
    assert edge_json("compare", EXAMPLE, path)["accuracy"]["snr_db"] > 90
    assert "ncnn" in edge("bench", path, "--seconds", "0.1", "--json").stdout
    bundle = tmp_path / "fashion.edge"
    edge("build", EXAMPLE, "--variant", "ncnn-fp32", "-o", bundle)
    assert "cannot list the operators" in edge("inspect", bundle).stdout
    assert edge_json("compare", path, f"{bundle}:ncnn-fp32")["accuracy"]["snr_db"] > 90
    np.testing.assert_array_equal(sdk.load(bundle).infer(IMAGES), sdk.load(path).infer(IMAGES))


@pytest.mark.full
def test_a_device_serves_it_in_an_app_and_in_the_agent(rig, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", rig.device("pi", "rpi").config.store)
    [device] = host_tools.deploy(EXAMPLE, target="rpi", variants=["ncnn-fp32"]).devices
    assert (device.selected.variant, device.selected.runtime) == ("ncnn-fp32", "ncnn")
    expected = sdk.load(EXAMPLE).infer(IMAGES)
    for shared in (False, True):
        model = sdk.load("fashion", shared=shared)
        assert model.shared == shared
        np.testing.assert_allclose(model.infer(IMAGES), expected, atol=1e-4)
