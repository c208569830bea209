"""How the time of `compare` and `quantize` grows with the graph.

python -m benchmarks.graph_growth [--nodes 200] [COMMAND]...
"""

import argparse
import gc
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.report import Row, at_most, print_report
from host_tools.base.worker import BuildWorker
from host_tools.toolbox import speed
from host_tools.toolbox.comparing.comparison import compare
from host_tools.toolbox.quantization import quantize

_SHAPE = (1, 8, 8, 8)
_SAMPLES = {"t0": np.random.default_rng(0).normal(size=(16, *_SHAPE[1:])).astype(np.float32)}


def _quantizing(mode: str, target: str = "local") -> Callable[[Path], object]:
    # A result that is accurate enough gets further checks, so every size must count as one.
    return lambda path: quantize(
        path, path.with_name("out.onnx"), mode=mode, target=target, samples=_SAMPLES, min_snr=1
    )


COMMANDS: dict[str, Callable[[Path], object]] = {
    "compare": lambda path: compare(path, path, samples=_SAMPLES),
    "layers": lambda path: compare(path, path, samples=_SAMPLES, layers=True),
    **{mode: _quantizing(mode) for mode in ("dynamic", "static", "fp16")},
    "static-jetson": _quantizing("static", "jetson"),
}


class _Seconds(NamedTuple):
    whole: float
    # Without ONNX Runtime's loading of models, which grows faster than the graph.
    own: float


def chain(path: Path, nodes: int) -> Path:
    """Blocks of Conv, MatMul and Add, whose values neither die out nor blow up."""
    random, steps, weights = np.random.default_rng(0), [], []
    blocks = max(1, nodes // 3)
    for n in range(blocks):
        for name, shape in ((f"k{n}", (8, 8, 1, 1)), (f"w{n}", (8, 8))):
            values = random.normal(0, 0.05, shape).astype(np.float32)
            weights.append(numpy_helper.from_array(values, name))
        steps += [
            helper.make_node("Conv", [f"t{n}", f"k{n}"], [f"c{n}"]),
            helper.make_node("MatMul", [f"c{n}", f"w{n}"], [f"m{n}"]),
            helper.make_node("Add", [f"t{n}", f"m{n}"], [f"t{n + 1}"]),
        ]
    ends = ([helper.make_tensor_value_info(f"t{n}", 1, _SHAPE)] for n in (0, blocks))
    graph = helper.make_graph(steps, "chain", *ends, weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), path)
    return path


def scaling(folder: Path, nodes: int, names: Sequence[str]) -> Iterator[Row]:
    """The processor seconds that a step to ten times the nodes adds, over those of the step before.

    In step with the graph, that is 10, whatever a command costs at any size. Our own share is held
    to it, and the whole is shown beside that.
    """
    sizes = (nodes // 10, nodes, 10 * nodes)
    paths = [chain(folder / f"{size}.onnx", size) for size in sizes]
    for name in names:
        with without_fixed_costs():
            COMMANDS[name](paths[0])  # It imports what it needs.
            # The difference of the first two is the divisor, so they are repeated.
            medians = [
                np.median([_processor_seconds(COMMANDS[name], path) for _ in range(rounds)], axis=0)
                for path, rounds in zip(paths, (3, 3, 1), strict=True)
            ]
        whole, own = np.transpose(medians).tolist()
        what, growth = _growth(f"our own share of {name}", sizes, own)
        yield at_most(what, growth, 12, "{:.1f}x")
        what, growth = _growth(f"{name} with ONNX Runtime's loading", sizes, whole)
        yield Row(what, "", f"{growth:.1f}x")


def _growth(name: str, sizes: Sequence[int], seconds: Sequence[float]) -> tuple[str, float]:
    least, small, large = seconds
    what = "Growth of {}: {:,}, {:,} and {:,} nodes".format(name, *sizes)
    what += f" in {least:.2f}, {small:.2f} and {large:.1f} s"
    return what, (large - small) / (small - least) if small > least else math.inf


@contextmanager
def without_fixed_costs() -> Iterator[None]:
    """Starting a worker and timing for a set while take seconds, whose noise drowns a small graph.

    So the worker's calls run in this process, and each turn of `quantize`'s timing is one call.
    """

    def call_here(_: BuildWorker, function: Any, *arguments: Any, timeout: float = 0) -> Any:
        return (resolve_name(function) if isinstance(function, str) else function)(*arguments)

    with patch.object(BuildWorker, "call", call_here), patch.object(speed, "_TURN_SECONDS", 0):
        yield


def _processor_seconds(command: Callable[[Path], object], path: Path) -> _Seconds:
    load, loading = onnxruntime.InferenceSession.__init__, []

    def timed_load(*arguments: Any, **keywords: Any) -> None:
        start = time.process_time()
        try:
            load(*arguments, **keywords)
        finally:
            loading.append(time.process_time() - start)

    gc.collect()  # Or it would pay for the graphs of the run before.
    with patch.object(onnxruntime.InferenceSession, "__init__", timed_load):
        before = time.process_time()
        command(path)
        whole = time.process_time() - before
    return _Seconds(whole, whole - sum(loading))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", help=", ".join(COMMANDS))
    parser.add_argument("--nodes", type=int, default=200)
    arguments = parser.parse_args()
    if unknown := set(arguments.commands) - set(COMMANDS):
        parser.error(f"There is no command {min(unknown)!r}. Choose from {', '.join(COMMANDS)}.")
    with tempfile.TemporaryDirectory() as folder:
        rows = list(scaling(Path(folder), arguments.nodes, arguments.commands or list(COMMANDS)))
    sys.exit(0 if print_report("Compare and quantize", rows) else 1)


if __name__ == "__main__":
    main()
