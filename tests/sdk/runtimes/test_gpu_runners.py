"""The native TensorRT runner and ONNX Runtime's GPU providers, against the doubles."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sdk.base.process import Child
from sdk.checks.runner_checks import MODELS, ROWS, feeds
from sdk.errors import BusyError, InferenceError, InputError, UnavailableError
from sdk.interface import TensorSpec
from sdk.runtimes.backends import open_runner, probe
from sdk.runtimes.runner import RunnerConfig
from tests.doubles.jetson import environment
from tests.released import run_released
from tests.tools import ROOT

PAIR = tuple(TensorSpec(name, "float32", ("N", 8)) for name in "ba")
either_runtime = pytest.mark.parametrize("runtime", ["tensorrt", "onnxruntime"])
either_binding = pytest.mark.parametrize("cuda", ["cuda-python", "pycuda"])
held = {}


def load_here(config):
    held.clear()
    held["runner"] = open_runner(config)


def evaluate_here(code, given):
    return eval(code, {"runner": held.get("runner"), "gpu": sys.modules["double_gpu"]}, given)


class Jetson:
    def __init__(self, cache, *arguments, **options):
        self.cache, self.said = cache, []
        self.child = Child(
            environment(*arguments, ort_providers=True, favour_fp16=False, **options)
        )

    def load(self, model="pair.onnx", runtime="tensorrt", provider="tensorrt", **options):
        """Returns whether it had to build."""
        options = {"cache": str(self.cache), "inputs": PAIR * (model == "pair.onnx"), **options}
        path = str(MODELS / model)
        config = RunnerConfig(path=path, runtime=runtime, provider=provider, threads=1, **options)
        self.said = []
        self.child.call(load_here, config, timeout=120, progress=self.said.append)
        return bool(self.said)

    def evaluate(self, code, **given):
        return self.child.call(evaluate_here, code, given, timeout=120)

    def run(self, given):
        return self.evaluate("runner.run(given)", given=given)

    def probe(self, runtime="tensorrt", provider="tensorrt"):
        return self.child.call(probe, runtime, provider, timeout=120)

    def engine(self):
        (path,) = self.cache.rglob("*.engine")
        return path

    def how_built(self):
        return json.loads(self.engine().read_bytes()[4:].partition(b"\n")[0])


@pytest.fixture
def jetson(tmp_path):
    boards = []

    def start(*arguments, cache="model", **options):
        boards.append(Jetson(tmp_path / "cache" / cache, *arguments, **options))
        return boards[-1]

    yield start
    for board in boards:
        board.child.close()


@either_runtime
def test_a_damaged_engine_is_rebuilt_but_never_by_an_app(jetson, runtime):
    board = jetson()
    with pytest.raises(UnavailableError, match="deploy it again"):
        board.load(runtime=runtime, may_compile=False)
    assert board.load(runtime=runtime) and not board.load(runtime=runtime)
    whole = board.engine().read_bytes()
    for damaged in (whole[:-5], whole[:-5] + bytes([whole[-5] ^ 1]) + whole[-4:], b""):
        board.engine().write_bytes(damaged)
        with pytest.raises(UnavailableError, match="damaged"):
            board.load(runtime=runtime, may_compile=False)
        assert board.load(runtime=runtime)
    np.testing.assert_allclose(board.run(feeds(0, 1))["z"], ROWS["z"][:1], atol=1e-5)


@pytest.mark.parametrize(
    ("runtime", "change"),
    [
        ("tensorrt", {"version": "11"}),
        ("tensorrt", {"gpu": "Thor"}),
        ("onnxruntime", {"version": "11"}),
    ],
)
def test_another_tensorrt_or_gpu_builds_its_own_engine(jetson, runtime, change):
    jetson().load(runtime=runtime)
    board = jetson(**change)
    with pytest.raises(UnavailableError, match="No engine"):
        board.load(runtime=runtime, may_compile=False)
    assert board.load(runtime=runtime) and board.engine()


@either_runtime
def test_an_engine_that_the_last_release_built_still_serves_apps(jetson, runtime):
    board = jetson()
    build = """
from sdk import TensorSpec
from sdk.runtimes import open_runner
from sdk.runtimes.base import Launch
given = dict(zip(("path", "runtime", "cache"), sys.argv[1:]))
inputs = tuple(TensorSpec(name, "float32", ("N", 8)) for name in "ba")
shapes = dict.fromkeys("ab", ((1, 8),))
open_runner(Launch(**given, provider="tensorrt", threads=1, inputs=inputs, example_shapes=shapes))
"""
    env = environment(ort_providers=True, favour_fp16=False)
    run_released(build, MODELS / "pair.onnx", runtime, board.cache, env=env)
    shapes = dict.fromkeys("ab", ((1, 8),))
    assert not board.load(runtime=runtime, example_shapes=shapes, may_compile=False)
    np.testing.assert_allclose(board.run(feeds(0, 1))["z"], ROWS["z"][:1], atol=1e-5)
    if runtime == "tensorrt":  # The agent keeps it too. The provider's may have used TF32.
        assert not board.load(example_shapes=shapes)


def test_a_receipt_from_a_newer_edgeship_is_passed_over(jetson):
    board = jetson()
    board.load(runtime="onnxruntime")
    (receipt,) = board.cache.rglob("built.json")
    receipt.write_text(receipt.read_text().replace('"format":1', '"format":2'))
    with pytest.raises(UnavailableError, match="No engine"):
        board.load(runtime="onnxruntime", may_compile=False)
    assert board.load(runtime="onnxruntime")


def test_the_provider_is_not_given_a_name_that_it_would_misread(jetson):
    with pytest.raises(UnavailableError, match=r"'a:0'.*--rename"):
        jetson().load(runtime="onnxruntime", inputs=(TensorSpec("a:0", "float32", ("N", 8)),))


def test_the_cache_tells_models_and_profiles_apart(jetson):
    board = jetson()
    large = {"a": ((20, 8),), "b": ((20, 8),)}
    assert board.load(example_shapes=large)
    assert not board.load(may_compile=False)
    assert len(board.run(feeds(0, 20))["z"]) == 20
    assert board.load() and board.load("determinant.onnx", "onnxruntime")
    assert board.load("one_row.onnx")


@either_runtime
def test_other_users_can_read_the_cache(jetson, runtime):
    before = os.umask(0o077)
    try:
        board = jetson()
    finally:
        os.umask(before)
    board.load(runtime=runtime)
    for path in (board.cache.parent, *board.cache.parent.rglob("*")):
        assert path.stat().st_mode & 0o777 == (0o755 if path.is_dir() else 0o644)


def test_a_cache_that_cannot_be_written_fails_before_the_build(jetson):
    board = jetson()
    board.cache.parent.touch()
    with pytest.raises(InferenceError, match="no place for the engine"):
        board.load()
    assert board.said == []


def test_the_next_version_reuses_the_timings(jetson):
    first, second = jetson(cache="first"), jetson(cache="second")
    first.load()
    second.load()
    assert [board.how_built()["reused_timings"] for board in (first, second)] == [False, True]


@pytest.mark.parametrize(
    ("version", "flags", "pinned"),
    [
        (
            "8.6",
            ["FP16", "PREFER_PRECISION_CONSTRAINTS"],
            ["Mul", "ReduceMean", "Sqrt", "Div"],
        ),
        ("10.3", [], []),
    ],
)
def test_the_files_own_types_decide_the_precision(jetson, version, flags, pinned):
    board = jetson(version)
    with pytest.raises(InferenceError, match="would be fp32"):
        board.load(precision="fp16")
    board.load("norm.onnx", precision="fp16")
    assert (board.how_built()["flags"], board.how_built()["kept_fp32"]) == (flags, pinned)
    board.engine().unlink()
    board.load()
    assert board.how_built()["flags"] == []


@either_runtime
def test_a_shape_outside_the_profile_is_an_input_error(jetson, runtime):
    board = jetson()
    board.load(runtime=runtime)
    with pytest.raises(InputError, match=r"\(9, 8\).*built for \(1 to 8, 8\)"):
        board.run(feeds(0, 9))
    with pytest.raises(InferenceError):
        board.run({"a": ROWS["a"][:2], "b": ROWS["b"][:3]})
    assert board.run(feeds(0, 8))["z"].shape == (8, 8)


def test_a_model_that_refuses_room_gets_the_shapes_it_was_shown(jetson):
    board = jetson()
    board.load("one_row.onnx")
    assert [line.split(" for ")[1] for line in board.said] == ["x (1 to 8, 4)", "x (1, 4)"]
    assert board.run({"x": np.ones((1, 4), np.float32)})["y"].shape == (2, 2)


def test_what_tensorrt_cannot_do_is_named(jetson):
    board = jetson("8.6")
    with pytest.raises(InferenceError, match="op: Det"):
        board.load("determinant.onnx")
    with pytest.raises(InferenceError, match="activation types"):
        board.load("pair.int8.onnx", precision="int8")
    with pytest.raises(InferenceError, match="no output 'q'"):
        board.load(outputs=(TensorSpec("q", "float32", None),))
    with pytest.raises(InputError, match=r"'ids' \(\?, \?\).*--shape"):
        board.load("tokens.onnx")
    board.load("tokens.onnx", example_shapes={"ids": ((1, 4),)})
    with pytest.raises(InputError, match="beyond 32 bits"):
        board.run({"ids": np.array([[2**40]])})


def test_an_engine_file_is_told_by_its_content(jetson, tmp_path):
    board, path = jetson(), tmp_path / "file"
    board.load()
    engine = board.engine().read_bytes()[:-4]
    for prefix in (b"", b'\x08\0\0\0{"a": 1}'):
        path.write_bytes(prefix + engine)
        assert not board.load(path, may_compile=False, cache=None)
        assert board.evaluate("runner.inputs[0]") == TensorSpec("b", "float32", ("?", 8))
        np.testing.assert_allclose(board.run(feeds(0, 2))["m"], ROWS["m"][:2], atol=1e-6)
    with pytest.raises(InferenceError, match=r"only with the version.*10\.3\.0 on Orin"):
        jetson("11").load(path)


@either_binding
def test_buffers_are_made_once_and_all_is_released(jetson, cuda):
    board = jetson(cuda=cuda)
    board.load()
    board.run(feeds(0, 8))
    made = board.evaluate("gpu.allocations")
    for rows in (1, 8, 3):
        board.run(feeds(0, rows))
    assert board.evaluate("gpu.allocations") == made
    board.load()  # The first runner is only dropped.
    board.evaluate("runner.close()")
    assert board.evaluate("gpu.memory, gpu.pinned, gpu.streams, gpu.depth()") == ({}, {}, {}, 0)
    with pytest.raises(InferenceError, match="closed"):
        board.run(feeds(0, 1))


@either_binding
def test_a_full_gpu_is_busy_and_keeps_its_engine(jetson, cuda):
    full = jetson(cuda=cuda, gpu_bytes=2)
    assert full.probe().busy
    board = jetson(cuda=cuda, gpu_bytes=Path(MODELS / "pair.onnx").stat().st_size + 200)
    board.load()
    with pytest.raises(BusyError, match="out of memory"):
        full.load()
    assert full.said == []
    with pytest.raises(BusyError, match="out of memory"):
        board.run(feeds(0, 3))
    board.load()
    assert board.run(feeds(0, 1))["z"].shape == (1, 8)


FORKING = """
import os, sys
from sdk.errors import UnavailableError
from sdk.runtimes.backends import open_runner
from sdk.runtimes.runner import RunnerConfig
from sdk.checks.runner_checks import MODELS, feeds

path = str(MODELS / "pair.onnx")
config = RunnerConfig(path=path, runtime=sys.argv[1], provider="tensorrt", threads=1)
runner = open_runner(config)
if os.fork() == 0:
    for attempt in (lambda: runner.run(feeds(0, 1)), lambda: open_runner(config)):
        try:
            attempt()
        except UnavailableError as error:
            print(error)
    runner.close()
    sys.exit()
assert os.wait()[1] == 0
runner.run(feeds(0, 1))
"""


@pytest.mark.parametrize(
    ("runtime", "cuda"),
    [("tensorrt", "cuda-python"), ("tensorrt", "pycuda"), ("onnxruntime", "cuda-python")],
)
def test_a_forked_child_fails_clearly_and_both_exit_cleanly(runtime, cuda):
    env = {**os.environ, **environment(cuda=cuda, ort_providers=True, favour_fp16=False)}
    command = [sys.executable, "-W", "ignore", "-c", FORKING, runtime]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr, done.stdout.count("'spawn'")) == (0, "", 2)


@either_binding
def test_the_probe_names_the_gpu_or_the_fix(jetson, cuda):
    found = jetson("8.5", cuda).probe()
    assert (found.available, found.version, found.hardware) == (True, "8.5.2.2", "Orin")
    found = jetson(cuda=cuda, gpu=None).probe()
    assert (found.available, found.busy, found.version) == (False, False, "10.3.0")
    assert "CUDA does not start" in found.reason and found.fix


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_a_provider_that_opens_on_the_cpu_is_unavailable(jetson, provider):
    board = jetson(gpu=None)
    found = board.probe("onnxruntime", provider)
    assert not found.available and found.version and "CPUExecutionProvider" in found.reason
    with pytest.raises(UnavailableError, match="CPUExecutionProvider"):
        board.load(runtime="onnxruntime", provider=provider)


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_operators_left_to_the_cpu_are_counted(jetson, provider):
    board = jetson()
    board.load("determinant.onnx", "onnxruntime", provider)
    assert board.evaluate("runner.graph_share(x)", x={"x": np.ones((1, 2, 2), np.float32)}) == 0.75


@pytest.mark.parametrize(
    ("provider", "version", "for_the_process"),
    [("cuda", "1.18.0", False), ("cuda", "1.16.3", True), ("tensorrt", "1.18.0", True)],
)
def test_no_provider_multiplies_in_tf32(jetson, provider, version, for_the_process):
    board = jetson()
    board.probe("onnxruntime", "cpu")
    board.child.call(exec, f"import onnxruntime; onnxruntime.__version__ = {version!r}", timeout=60)
    board.load(runtime="onnxruntime", provider=provider)
    assert board.evaluate("runner._session.uses_tf32") is False
    override = board.child.call(os.getenv, "NVIDIA_TF32_OVERRIDE", timeout=60)
    assert override == ("0" if for_the_process else None)


def test_an_engine_still_loads_beside_a_provider_without_tf32(jetson):
    jetson().load()
    app = jetson()
    app.load(runtime="onnxruntime")
    assert not app.load(may_compile=False)
    assert app.child.call(os.getenv, "NVIDIA_TF32_OVERRIDE", timeout=60) == "0"


def test_the_providers_engine_is_built_again_if_it_may_use_tf32(jetson):
    board = jetson()
    board.load(runtime="onnxruntime")
    [receipt] = board.cache.glob("*/built.json")
    older = {key: value for key, value in json.loads(receipt.read_text()).items() if key != "tf32"}
    receipt.write_text(json.dumps(older))
    assert not board.load(runtime="onnxruntime", may_compile=False)
    assert [board.load(runtime="onnxruntime") for _ in range(2)] == [True, False]


def test_the_tensorrt_provider_refuses_integers_that_it_would_cut(jetson):
    board, ids = jetson(), (TensorSpec("ids", "int64", ("N", "T")),)
    board.load("tokens.onnx", "onnxruntime", inputs=ids, example_shapes={"ids": ((1, 4),)})
    with pytest.raises(InputError, match="beyond 32 bits"):
        board.run({"ids": np.array([[2**40]])})
