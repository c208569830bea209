"""Measures how much of a graph an ONNX Runtime provider runs itself, and not on the CPU."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import msgspec

from sdk.interface import Tensors
from sdk.runtimes.ort.session import PROVIDERS, Chain, open_session, session_options
from sdk.runtimes.runner import RunnerConfig

# Each part that these compile shows as one node, however many it stands for.
_COMPILING = ("tensorrt", "openvino")


def measure_share(ort: Any, config: RunnerConfig, chain: Chain, feeds: Tensors) -> float | None:
    try:
        placed = _placement(ort, config, chain, feeds)
        total = len(placed)
        elsewhere = total - placed.count(PROVIDERS[config.provider])
        if config.provider in _COMPILING and 0 < elsewhere < total:
            total = max(total, len(_placement(ort, config, [("cpu", {})], feeds)))
    except Exception:  # No room for a second session, most likely.
        return None
    return 1 - elsewhere / total if total else None


def _placement(ort: Any, config: RunnerConfig, chain: Chain, feeds: Tensors) -> list[str]:
    """The provider of each node that runs, from the runtime's profiler."""
    options = session_options(ort, config.threads, config.settings, chain[0][0])
    if chain[0][0] == "cpu":  # The graph as it is when providers take their shares.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory(prefix="edgeship-") as folder:
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder) / "profile")
        session = open_session(ort, config.path, options, chain)
        session.run(None, feeds)
        events = msgspec.json.decode(Path(session.end_profiling()).read_bytes())
    nodes = {
        event["name"]: event["args"]["provider"]
        for event in events
        if "provider" in event.get("args", ())
        and not event["args"].get("op_name", "").startswith("Memcpy")
        and not event["name"].startswith("InsertedPrecisionFreeCast")
    }
    return list(nodes.values())
