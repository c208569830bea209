"""One suite for every runner. TensorRT, CUDA and the Edge TPU are doubles; the rest are real."""

from pathlib import Path

import pytest

from host_tools.converters.edgetpu.compiler import COMPILER_VARIABLE, compile_file
from sdk.base.process import Child
from sdk.checks import compiled, runner_checks
from sdk.checks.series import CheckSeries
from sdk.runtimes.backends import BACKENDS, find_backend, probe
from tests.doubles import coral, jetson
from tests.doubles.coral import app
from tests.tools import missing

# Each TensorRT meets another binding, and each binding another TensorRT.
JETSONS = [("8.5", "cuda-python-11"), ("8.6", "pycuda"), ("10.3", "cuda-python"), ("11", "pycuda")]
SETUPS = [
    (backend, board)
    for backend in BACKENDS
    if not backend.rare
    for board in (JETSONS if backend.runtime == "tensorrt" else [()])
]


@pytest.mark.parametrize(
    ("backend", "board"),
    SETUPS,
    ids=["-".join([backend.runtime, backend.provider, *board]) for backend, board in SETUPS],
)
def test_runner(backend, board, tmp_path, monkeypatch):
    environment, packed = {}, {}
    if backend.provider in ("cuda", "tensorrt"):
        environment = jetson.environment(*board, ort_providers=True, favour_fp16=False)
    elif backend.provider == "edgetpu":
        environment = coral.environment(tmp_path)
        monkeypatch.setenv(COMPILER_VARIABLE, environment[COMPILER_VARIABLE])
        packed = compiled.pack(compile_file(compiled.SOURCE, tmp_path))
    with Child({**environment, "EDGE_SKIP_RUNTIMES": ""}) as child:
        found = child.call(probe, backend.runtime, backend.provider, timeout=300)
    if found.version is None and not environment:
        missing(backend.runtime)
    assert found.available, found.reason
    series = CheckSeries(tmp_path, packed, spawn=lambda env: Child({**environment, **env}))
    results = list(series.run([found]))
    assert {row.variant for row in results} == set(backend.variants or ["torchscript"])
    lacking = [row for row in results if (row.reason or "").startswith("This processor has no")]
    assert [row for row in results if row.state != "passed"] == lacking
    assert {row.state for row in lacking} <= {"skipped"}


def test_every_variant_has_a_test_model(tmp_path):
    """Also those of the backends that few computers have, and that are not run above."""
    for backend in BACKENDS:
        for variant in backend.variants:
            assert Path(runner_checks.pair_config(backend, variant, tmp_path).path).is_file()


@pytest.mark.full
def test_torchscript_refuses_a_forked_child_where_it_would_hang(tmp_path):
    config = runner_checks.pair_config(find_backend("torch", "cpu"), "torchscript", tmp_path)
    with Child() as child:
        child.call(app.hold, config, timeout=300)
        assert child.call(app.is_refused_after_fork, config, timeout=300)
