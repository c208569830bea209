import zlib

import pytest

from sdk.base.process import Child
from sdk.checks import compiled, series
from sdk.checks.redaction import Redactor
from sdk.checks.results import CheckResult
from sdk.errors import EdgeError, UnavailableError
from sdk.hardware.capability import Capability
from sdk.protocol.broker import Broker
from sdk.runtimes.backends import find_backend

# Spoils ONNX Runtime's runner, in the children of a series.
FAULT = """
import os, time
from sdk.runtimes import backends
real = backends.open_runner
def open_runner(config):
    runner = real(config)
    run = runner.run
    {}
    return runner
backends.open_runner = open_runner
"""


def results_with(fault, folder, monkeypatch, **changes):
    (folder / "sitecustomize.py").write_text(FAULT.format(fault))
    backend = find_backend("onnxruntime", "cpu")._replace(variants=("onnx-int8",), **changes)
    monkeypatch.setattr(series, "find_backend", lambda *names: backend)
    monkeypatch.setenv("PYTHONPATH", f"{folder}:{compiled.SOURCE.parents[3]}")
    checks = series.CheckSeries(folder, {}, spawn=Child)
    return {row.check: row for row in checks.run([Capability("onnxruntime", "cpu", True)])}


def test_a_crash_fails_one_check_and_asserts_hold_in_an_optimising_python(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")
    fault = "config.may_compile or os.kill(os.getpid(), 9); runner.graph_share = lambda feeds: 0.5"
    rows = results_with(fault, tmp_path, monkeypatch)
    assert {name: row.reason for name, row in rows.items() if row.state != "passed"} == {
        "an_app_loads_what_the_race_left": "it crashed with SIGKILL",
        "the_provider_takes_the_graph": "AssertionError: it took 0.5",
    }
    assert len(rows) == 7


@pytest.mark.full
def test_a_backend_that_hangs_has_its_time_limit(tmp_path, monkeypatch):
    first, *others = results_with("time.sleep(600)", tmp_path, monkeypatch, load_limit=10).values()
    assert (first.state, len(others)) == ("failed", 6)
    assert "no answer within" in first.reason
    assert {row.reason for row in others} == {"The checks of this backend took over 10 s."}


def test_a_compiled_model_is_bounded_and_must_come_from_this_releases_source(tmp_path):
    [(digest, data)] = compiled.pack(compiled.SOURCE).items()
    file = compiled.unpack({digest: data}, tmp_path / "model")
    assert file.read_bytes() == compiled.SOURCE.read_bytes()
    with pytest.raises(UnavailableError, match="this release"):
        compiled.unpack({"0" * 64: data}, file)
    with pytest.raises(EdgeError, match="over 4 MiB"):
        compiled.unpack({digest: zlib.compress(bytes(5 << 20))}, file)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("GET https://s3/b?X-Amz-Date=1&sig=ab failed", "GET https://s3/b?[redacted] failed"),
        ("proxy http://me:p@ss@proxy:3128/", "proxy http://[redacted]@proxy:3128/"),
        ("Authorization: Bearer abc.def!", "Authorization: Bearer [redacted]"),
        ("docker run -e API_TOKEN=x1 image", "docker run -e API_[redacted] image"),
        ("-----BEGIN PRIVATE KEY----- MC4CAQ AwBQ", "[redacted]"),
        (f"key {'5e' * 32}.", "key [redacted]."),
        ("login with cpu failed", "login with [redacted] failed"),
        ("it is cut to correct hor...", "it is cut to [redacted]..."),
        ("from-the-environment", "[redacted]"),
        (__file__,) * 2,
        ("libcudnn.so.9 is missing. Is it installed?",) * 2,
    ],
)
def test_secrets_are_masked_and_the_rest_is_kept(text, expected, monkeypatch):
    monkeypatch.setenv("SITE_PASSWORD", "from-the-environment")
    monkeypatch.setenv("EDGE_KEY_FILE", __file__)
    redactor = Redactor(Broker("mqtts://hub", password="cpu"), None, "correct\nhorse battery")
    row = redactor.clean(CheckResult("litert", "cpu", "tflite-fp32", "all", "failed", text))
    assert (row.provider, row.reason) == ("cpu", expected)
