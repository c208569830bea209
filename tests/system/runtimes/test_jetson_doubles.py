"""The doubles are strict, and offer only what the vendors' real packages have."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from sdk.base.process import Child
from sdk.checks import runner_checks
from sdk.errors import UnavailableError
from sdk.runtimes.backends import find_backend, open_runner, probe
from tests.doubles.jetson import environment
from tests.hardware import binding_proof
from tests.tools import CACHE, ROOT, missing, program

TENSORRT = {
    "8.6": "tensorrt-bindings==8.6.1",
    "10.3": "tensorrt-cu12-bindings==10.3.0",
    "11": "tensorrt-cu12-bindings==11.4.0.106",
}
# The double's choice of binding, the module in it, and the real packages that have that module.
CUDA = [
    ("cuda-python-11", "cuda.cuda", ("cuda-python==11.8.3",)),
    ("cuda-python", "cuda.bindings.driver", ("cuda-python==12.6.2.post1",)),
    ("cuda-python", "cuda.bindings.driver", ("cuda-bindings==13.5.1", "cuda-pathfinder==1.10.2")),
]

# Written straight on the doubles, and right as it stands.
PROGRAM = """
import ctypes, threading, numpy as np, tensorrt as trt
from cuda.bindings import driver as cu
cu.cuInit(0)
cu.cuCtxPushCurrent(cu.cuDevicePrimaryCtxRetain(cu.cuDeviceGet(0)[1])[1])
class Logger(trt.ILogger):
    def log(self, severity, msg): raise SystemExit(msg)
logger = Logger()
builder = trt.Builder(logger)
network = builder.create_network(2)
parser = trt.OnnxParser(network, logger)
parser.parse_from_file("sdk/checks/models/one_row.onnx")
config, profile = builder.create_builder_config(), builder.create_optimization_profile()
profile.set_shape("x", (1, 4), (1, 4), (1, 4))
config.add_optimization_profile(profile)
runtime = trt.Runtime(logger)
engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
context, stream = engine.create_execution_context(), cu.cuStreamCreate(1)[1]
x, y, pinned = cu.cuMemAlloc(16)[1], cu.cuMemAlloc(16)[1], cu.cuMemHostAlloc(16, 0)[1]
host = np.frombuffer((ctypes.c_float * 4).from_address(pinned), np.float32)
host[:] = 1, 2, 3, 4
context.set_input_shape("x", (1, 4))
context.set_tensor_address("x", int(x))
context.set_tensor_address("y", int(y))
cu.cuMemcpyHtoDAsync(x, pinned, 16, stream)
cu.cuStreamSynchronize(stream)
host[:] = 0
context.execute_async_v3(int(stream))
cu.cuMemcpyDtoHAsync(pinned, y, 16, stream)
cu.cuStreamSynchronize(stream); assert host.tolist() == [1, 2, 3, 4], "stale"
del context, engine
"""
EXECUTE = "context.execute_async_v3(int(stream))"
MISTAKES = {
    "none": ("", "", ""),
    "no shape": ('context.set_input_shape("x", (1, 4))', "", "Not all shapes"),
    "no wait": ("cu.cuStreamSynchronize(stream); ", "", "stale"),
    "parser dropped": ("runtime = ", "del parser; runtime = ", "owns the weights"),
    "engine dropped": ("del context, engine", "del engine, context", "before its context"),
    "small buffer": (
        "cu.cuMemAlloc(16)[1], cu.cuMemH",
        "cu.cuMemAlloc(8)[1], cu.cuMemH",
        "past the end",
    ),
    "pointer object": ("int(y)", "y", "an int is required"),
    "weak flag": ("runtime = ", "config.set_flag(trt.BuilderFlag.FP16); runtime = ", "strongly"),
    "other thread": (
        EXECUTE,
        f"thread = threading.Thread(target=lambda: {EXECUTE}); thread.start(); thread.join()",
        "no context is current on this thread",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_doubles_fail_on_a_mistake(mistake):
    old, new, complaint = MISTAKES[mistake]
    env = {**os.environ, **environment(favour_fp16=False)}
    command = [sys.executable, "-c", PROGRAM.replace(old, new)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
    assert bool(done.returncode) == bool(complaint) and complaint in done.stderr, done.stderr


def installed(*requirements, prepare=None):
    """A folder with just these packages, for this Python."""
    folder = CACHE / f"{requirements[0].replace('==', '-')}-{sys.implementation.cache_tag}"
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.{os.getpid()}")
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--only-binary=:all:"]
        if subprocess.run([*command, "--target", partial, *requirements], timeout=550).returncode:
            missing(requirements[0])
        if prepare:
            prepare(partial)
        try:
            partial.rename(folder)
        except OSError:  # Another test process was first.
            shutil.rmtree(partial)
    return folder


def add_empty_libraries(folder):
    """The bindings import once the multi-gigabyte libraries that they link to exist in name."""
    (module,) = folder.glob("tensorrt_bindings/tensorrt*.so")
    needs = subprocess.check_output([program("readelf"), "-Wd", "--dyn-syms", module], text=True)
    symbols = re.findall(
        r"UND (\w*(?:INTERNAL|PluginRegistry|NvOnnx|NvInfer|nvuff|nvcaffe)\w*)", needs
    )
    source = "".join(f"void *{symbol}(void) {{ return 0; }}\n" for symbol in set(symbols))
    for library in set(re.findall(r"libnv\w+\.so\.\d+", needs)):
        command = [program("cc"), "-shared", "-fPIC", "-xc", "-", "-o", folder / library]
        subprocess.run(command, input=source, text=True, check=True)
    (folder / "tensorrt.py").write_text(
        "from tensorrt_bindings import *\nfrom tensorrt_bindings import __version__\n"
    )


def in_child(variables, function, *arguments):
    with Child(variables) as child:
        return child.call(function, *arguments, timeout=300)


@pytest.mark.full
@pytest.mark.parametrize("version", TENSORRT)
def test_the_tensorrt_double_matches_the_real_bindings(version):
    folder = str(installed(TENSORRT[version], prepare=add_empty_libraries))
    real = {"PYTHONPATH": folder, "LD_LIBRARY_PATH": folder}
    offers = {v: in_child(environment(v), binding_proof.offered, "tensorrt") for v in TENSORRT}
    assert len(offers[version]) > 90
    assert in_child(real, binding_proof.mismatches, "tensorrt", offers[version]) == []

    # The runner branches on what is absent, so that must be right too.
    absent = {
        name: None for other in offers.values() for name in other if name not in offers[version]
    }
    faults = in_child(real, binding_proof.mismatches, "tensorrt", absent)
    assert faults == [f"{name} is absent" for name in absent]
    wrong = {"Builder.create_network": ["flag"], "DataType.HALF": 0}
    assert len(in_child(real, binding_proof.mismatches, "tensorrt", wrong)) == 2

    # The real classes take our logger, and their failure to start is reported, not raised.
    board = environment()
    board.update(real, PYTHONPATH=os.pathsep.join([folder, board["PYTHONPATH"]]))
    found = in_child(board, probe, "tensorrt", "tensorrt")
    assert found.version.startswith(version) and "does not start" in found.reason


@pytest.mark.full
@pytest.mark.parametrize(("cuda", "module", "requirements"), CUDA, ids=[c[2][0] for c in CUDA])
def test_the_cuda_double_matches_the_real_bindings(cuda, module, requirements):
    folder = str(installed(*requirements))
    offer = in_child(environment(cuda=cuda), binding_proof.offered, module)
    assert len(offer) > 25
    assert in_child({"PYTHONPATH": folder}, binding_proof.mismatches, module, offer) == []

    no_driver = environment(cuda="real")
    no_driver.update(DOUBLE_REAL_CUDA="", CUDA_VISIBLE_DEVICES="")
    no_driver["PYTHONPATH"] += os.pathsep + folder
    found = in_child(no_driver, probe, "tensorrt", "tensorrt")
    assert not found.available and "CUDA does not start" in found.reason and found.fix


@pytest.mark.full
@pytest.mark.parametrize("version", ["1.23.2", "1.32.0"])
@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_the_real_gpu_wheel_without_a_gpu_is_unavailable(tmp_path, version, provider):
    folder = installed(f"onnxruntime-gpu=={version}")
    config = runner_checks.pair_config(find_backend("onnxruntime", provider), "onnx-fp32", tmp_path)
    with Child({"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}) as child:
        assert child.call(probe, "onnxruntime", "cpu", timeout=120).version == version
        offered = child.call("onnxruntime:get_available_providers", timeout=120)
        assert "CUDAExecutionProvider" in offered
        found = child.call(probe, "onnxruntime", provider, timeout=120)
        assert not (found.available or found.busy) and found.reason and found.fix
        with pytest.raises(UnavailableError):
            child.call(open_runner, config, timeout=120)
