import platform

import numpy as np
import onnxruntime
import pytest

from sdk.base.process import Child
from sdk.checks.runner_checks import MODELS
from sdk.errors import InferenceError, UnavailableError
from sdk.hardware.board import Board
from sdk.interface import TensorSpec
from sdk.runtimes.backends import open_runner, probe
from sdk.runtimes.ort import session
from sdk.runtimes.ort.probe import tiny_model
from sdk.runtimes.runner import RunnerConfig


def load(name, provider="cpu", **options):
    path = str(MODELS / name)
    return open_runner(
        RunnerConfig(path=path, runtime="onnxruntime", provider=provider, threads=1, **options)
    )


def test_the_probe_finds_the_newest_model_that_loads():
    found = probe("onnxruntime", "cpu")
    assert (found.available, found.version) == (True, onnxruntime.__version__)
    onnxruntime.InferenceSession(tiny_model(found.max_opset, found.max_ir_version))
    for newer in ({"opset": found.max_opset + 1}, {"ir_version": found.max_ir_version + 1}):
        with pytest.raises(Exception, match=r"(?i)opset|IR version"):
            onnxruntime.InferenceSession(tiny_model(**newer))


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_a_cpu_build_never_stands_in_for_a_gpu(provider):
    found = probe("onnxruntime", provider)
    assert (found.available, found.version) == (False, None) and "onnxruntime-gpu" in found.fix
    with pytest.raises(UnavailableError, match=f"no {provider} provider"):
        load("pair.onnx", provider)


def test_an_input_that_is_also_an_output_is_copied():
    runner, x = load("echo.onnx"), np.ones((2, 4), np.float32)
    outputs = runner.run({"x": x, "gain": np.array(3, np.float32)})
    assert not np.shares_memory(outputs["x"], x) and (outputs["y"] == 3).all()
    assert runner.inputs == (
        TensorSpec("x", "float32", ("N", 4)),
        TensorSpec("gain", "float32", None),
    )


def test_settings_metadata_and_names_reach_the_caller():
    runner = load("pair.onnx", settings={"session.intra_op.allow_spinning": "0"})
    options = runner._session.get_session_options()
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert runner.metadata == {"purpose": "runner checks"}
    with pytest.raises(InferenceError, match="no output 'zz'"):
        load("pair.onnx", outputs=(TensorSpec("zz", "float32", None),))


@pytest.mark.parametrize(
    ("version", "numpy", "features", "fix"),
    [
        ("1.16.3", "2.0.2", (), "numpy<2"),
        ("1.16.3", "1.26.4", (), None),
        ("1.21.0", "2.0.2", ("asimd",), "onnxruntime>=1.16,!=1.21.0"),
        ("1.21.0", "2.0.2", ("asimd", "asimdhp"), None),
        ("1.21.1", "2.0.2", ("asimd",), None),
    ],
)
def test_pairs_that_crash_are_known(monkeypatch, version, numpy, features, fix):
    monkeypatch.setattr(session, "installed_version", lambda: version)
    monkeypatch.setattr(session, "read_board", lambda: Board(features=features))
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(np, "__version__", numpy)
    monkeypatch.delitem(session.sys.modules, "onnxruntime")
    found = probe("onnxruntime", "cpu")
    assert found.available == (fix is None) and (fix is None or fix in found.fix)


def test_a_version_that_would_crash_is_not_imported(tmp_path):
    (tmp_path / "onnxruntime.py").write_text('__version__ = "1.16.3"\nimport os; os.abort()\n')
    (tmp_path / "sitecustomize.py").write_text('import numpy; numpy.__version__ = "2.0.2"\n')
    with Child({"PYTHONPATH": str(tmp_path)}) as child:
        found = child.call(probe, "onnxruntime", "cpu", timeout=120)
    assert (found.available, found.version) == (False, "1.16.3") and "numpy<2" in found.fix


def test_a_setting_of_the_caller_overrides_ours():
    key, options = "session.intra_op.spin_duration_us", session.session_options
    assert options(onnxruntime, 2, {}).get_session_config_entry(key) == "2000"
    assert options(onnxruntime, 2, {key: "0"}).get_session_config_entry(key) == "0"
