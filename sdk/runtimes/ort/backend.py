"""ONNX Runtime, on its CPU provider or another."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from sdk.base.text import one_line
from sdk.errors import InferenceError
from sdk.hardware.capability import Capability
from sdk.runtimes.compile_cache import CompileCache
from sdk.runtimes.ort.runner import OrtRunner
from sdk.runtimes.ort.session import NVIDIA, import_runtime, open_session, session_options
from sdk.runtimes.runner import Runner, RunnerConfig

_WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"


def open_runner(config: RunnerConfig) -> Runner:
    ort = import_runtime()
    if config.provider in NVIDIA:
        from sdk.runtimes.ort.gpu import open_gpu_runner

        return open_gpu_runner(ort, config)
    if config.provider != "cpu":
        from sdk.runtimes.ort.providers import ProviderRunner

        return ProviderRunner(ort, config)
    cache = CompileCache(config, ort.__version__)
    try:
        session = cache.read(partial(_open_cached, ort, config)) or _open_plain(ort, config, cache)
    except Exception as cause:
        raise InferenceError(f"ONNX Runtime cannot load the model: {one_line(cause)}") from cause
    runner = OrtRunner(config, session)
    runner.slow_start = cache.problem
    return runner


def _open_cached(ort: Any, config: RunnerConfig, path: Path) -> Any:
    options = session_options(ort, config.threads, config.settings)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return open_session(ort, str(path), options, [("cpu", {})])


def _open_plain(ort: Any, config: RunnerConfig, cache: CompileCache) -> Any:
    options = session_options(ort, config.threads, config.settings)
    if not cache.is_wanted:
        return open_session(ort, config.path, options, [("cpu", {})])
    with cache.writing() as path:
        options.optimized_model_filepath = str(path)
        # Weights in a file of their own are mapped, not parsed while other threads wait.
        options.add_session_config_entry(_WEIGHTS_FILE, "weights")
        return open_session(ort, config.path, options, [("cpu", {})])


def probe(provider: str) -> Capability:
    from sdk.runtimes.ort.probe import try_provider

    return try_provider(provider)
