"""What OpenVINO needs beyond the suite that every runner passes."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

from agent.state.store_writer import StoreWriter
from host_tools.toolbox.comparing.comparison import compare
from sdk.base.process import Child, call_in_child
from sdk.bundle.archive import open_bundle
from sdk.errors import InputError, UnavailableError
from sdk.hardware.board import read_board
from sdk.interface import TensorSpec
from sdk.runtimes.backends import open_runner, probe
from sdk.runtimes.openvino.library import is_installed
from sdk.runtimes.runner import RunnerConfig
from sdk.store.race_results import Race
from tests.bundles import install
from tests.system.rig import deploy, factor_served
from tests.tools import ROOT, edge, edge_json, missing

# Any attempt at the network is recorded, and goes no further.
NO_NETWORK = """
import sys
attempts = []
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request"):
        attempts.append(event)
        raise OSError("no network")
sys.addaudithook(refuse)
"""


@pytest.fixture(autouse=True)
def with_openvino(monkeypatch):
    if not is_installed():
        missing("openvino")
    monkeypatch.setenv("EDGE_SKIP_RUNTIMES", "")


def run_python(code, environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def let_openvino_win(root):
    store = StoreWriter(root)
    active = store.pointer("scaler").active
    usual = replace(next(c for c in active.race.passing if c.runtime == "onnxruntime"), threads=1)
    winner = replace(usual, runtime="openvino", verdict="selected")
    race = Race((winner, replace(usual, verdict="slower")))
    store.switch("scaler", replace(active, race=race))


def test_it_sends_nothing_and_writes_nothing_at_home(tmp_path):
    """Not even where the variable is ignored, as older telemetry packages do."""
    environment = {"HOME": str(tmp_path), "OPENVINO_TELEMETRY_OPTOUT": "0"}
    code = """
from sdk.runtimes.backends import probe
print(probe("openvino", "cpu").available, attempts, [m for m in sys.modules if "o_telemetry" in m])
"""
    assert run_python(NO_NETWORK + code, environment) == "True [] []"
    assert list(tmp_path.iterdir()) == []


def test_a_device_can_leave_it_out(monkeypatch):
    monkeypatch.setenv("EDGE_SKIP_RUNTIMES", "torch, openvino")
    found = probe("openvino", "cpu")
    assert not found.available and "EDGE_SKIP_RUNTIMES" in found.reason


def test_a_forked_child_says_so_and_takes_the_next_candidate(tmp_path):
    install(tmp_path, 2)
    let_openvino_win(tmp_path)
    code = """
import os, sys, sdk
from tests.bundles import X
model = sdk.load("scaler")
model.infer(X)
for calls in (False, True):
    if os.fork() == 0:
        if calls:
            assert model.infer(X)[0, 0] == 2 and "forked" in model.fallback
        del model
        sys.exit(0)
    print(os.wait()[1], end=" ", flush=True)
print(model.infer(X)[0, 0], model.fallback, "onnxruntime" in sys.modules)
"""
    assert run_python(code, {**os.environ, "EDGE_STORE": str(tmp_path)}) == "0 0 2.0 None False"


def runner_config_of(folder, graph, **options):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {graph}')
    onnx.save(model, folder / "model")
    return RunnerConfig(
        path=str(folder / "model"), runtime="openvino", provider="cpu", threads=1, **options
    )


def run_once(config, feeds):
    return open_runner(config).run(feeds)


def test_integers_beyond_its_32_bits_are_refused(tmp_path):
    config = runner_config_of(tmp_path, "(int64[1] x) => (int64[1] y) { y = Abs(x) }")
    with Child() as child:
        assert child.call(run_once, config, {"x": np.int64([-5])}, timeout=300)["y"] == 5
        with pytest.raises(InputError, match="beyond 32 bits"):
            child.call(run_once, config, {"x": np.int64([2**31])}, timeout=300)


@pytest.mark.full
@pytest.mark.parametrize("antialias", [0, 1])
def test_int8_is_judged_in_full_on_its_own_kernels(tmp_path, antialias):
    """2026.5 drops `antialias` in int8, which is no more than the golden check lets pass."""
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 18]>
        g (float[1,3,32,32] x) => (float[1,4,16,16] y) <float[4] half = {{1, 1, 0.5, 0.5}}> {{
        c = Conv<pads = [1,1,1,1]>(x, w)  t = Tanh(c)
        r = Resize<mode = "linear", antialias = {antialias}>(t, , half)  y = Conv(r, v) }}""")
    for name, shape in (("w", (16, 3, 3, 3)), ("v", (4, 16, 1, 1))):
        weights = random.normal(0, 0.2, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    path, samples, bundle = (tmp_path / f"m.{kind}" for kind in ("onnx", "npy", "edge"))
    onnx.save(model, path)
    np.save(samples, np.kron(random.random((40, 3, 8, 8)), np.ones((4, 4))).astype(np.float32))
    options = ("--samples", samples, "--variant", "onnx-int8", "--min-snr", 27)
    edge("build", path, *options, "-o", bundle)

    [device] = edge_json("deploy", bundle, "--max-threads", 1)["devices"]
    [raced] = [each for each in device["candidates"] if each["runtime"] == "openvino"]
    if antialias:
        assert raced["verdict"] == "inaccurate" and "on the host's openvino" in raced["reason"]
    else:
        assert raced["p50_ms"] > 0


def test_scalars_booleans_echoes_and_unread_inputs(tmp_path):
    graph = """(float[N] x, float gain, bool[N] keep, int64[N] unread) => (float[N] x, float[N] y,
        bool[N] other) { z = Mul(x, gain)  y = Where(keep, z, x)  other = Not(keep) }"""
    feeds = {
        "x": np.array([1, 2], np.float32),
        "gain": np.array(3, np.float32),
        "keep": np.array([True, False]),
        "unread": np.array([7, 7]),
    }
    inputs = tuple(TensorSpec(n, a.dtype.name, ("N",) * a.ndim) for n, a in feeds.items())
    outputs = (inputs[0], replace(inputs[0], name="y"), replace(inputs[2], name="other"))
    shapes = {name: (array.shape,) for name, array in feeds.items()}
    config = runner_config_of(
        tmp_path, graph, inputs=inputs, outputs=outputs, example_shapes=shapes
    )
    answers = call_in_child(run_once, config, feeds, timeout=300)
    assert {name: array.tolist() for name, array in answers.items()} == {
        "x": [1, 2],
        "y": [3, 2],
        "other": [False, True],
    }


def test_bf16_is_used_only_when_asked_for_and_never_faked(tmp_path):
    graph = "(float[64,64] x) => (float[64,64] y) { y = MatMul(x, x) }"
    x = np.random.default_rng(0).random((64, 64), np.float32)

    def error(precision):
        config = runner_config_of(tmp_path, graph, precision=precision)
        return abs(call_in_child(run_once, config, {"x": x}, timeout=300)["y"] - x @ x).max()

    assert error("fp32") < 1e-4
    if "avx512_bf16" in read_board().features:
        assert 1e-4 < error("bf16") < 0.5
    else:
        with pytest.raises(UnavailableError, match="no bf16"):
            error("bf16")


def test_it_races_and_new_weights_leave_a_candidate_for_forked_apps(rig, agent, tmp_path):
    first = deploy(rig.bundle(2), max_threads=1)
    assert {each.runtime for each in first.candidates if each.cpu_ms} == {"onnxruntime", "openvino"}
    let_openvino_win(tmp_path / "cam-1-store")
    second = deploy(rig.bundle(3), max_threads=1)
    assert {each.runtime for each in second.candidates if each.p50_ms} == {
        "onnxruntime",
        "openvino",
    }
    assert factor_served() == 3


@pytest.mark.full
def test_bf16_is_checked_in_full_on_the_host_before_it_races(tmp_path, monkeypatch):
    asked, bundle = tmp_path / "asked", tmp_path / "fashion.edge"
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "tests/doubles/bf16"), str(ROOT)]))
    monkeypatch.setenv("BF16_DOUBLE_LOG", str(asked))
    monkeypatch.setenv("EDGE_CACHE", str(tmp_path / "cache"))
    model, samples = (ROOT / f"examples/fashion.{kind}" for kind in ("onnx", "npz"))
    variants = ("--variant", "onnx-fp32", "--variant", "onnx-bf16")
    edge("build", model, "--samples", samples, *variants, "-o", bundle)
    assert set(asked.read_text().split()) == {"bf16"}
    with open_bundle(bundle) as opened:
        plain, lowered = map(opened.manifest.variant, ("onnx-fp32", "onnx-bf16"))
    assert (lowered.file, lowered.precision) == (plain.file, "bf16")
    assert lowered.accuracy.verdict == "passed" and lowered.accuracy.samples > 1000

    asked.unlink()
    edge("compare", model, f"{bundle}:onnx-bf16")
    assert set(asked.read_text().split()) == {"bf16"}
    with pytest.raises(InputError, match="--layers cannot work for bf16"):
        compare(model, f"{bundle}:onnx-bf16", layers=True)

    [device] = edge_json("deploy", bundle, "--max-threads", 1)["devices"]
    [raced] = [each for each in device["candidates"] if each["variant"] == "onnx-bf16"]
    assert raced["runtime"] == "openvino" and raced["p50_ms"] > 0
