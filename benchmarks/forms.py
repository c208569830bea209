"""How the time of `compare` and `quantize` grows with the graph.

python -m benchmarks.forms [--nodes 200] [COMMAND]...
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.report import Row, at_most, print_report
from host_tools.toolbox.comparison import compare
from host_tools.toolbox.quantization import quantize

_SHAPE = (1, 8, 8, 8)
_SAMPLES = {"t0": np.random.default_rng(0).normal(size=(16, *_SHAPE[1:])).astype(np.float32)}


def _quantizing(mode: str) -> Callable[[Path], object]:
    return lambda path: quantize(
        path, path.with_name("out.onnx"), mode=mode, samples=_SAMPLES, keep_inaccurate=True
    )


COMMANDS: dict[str, Callable[[Path], object]] = {
    "compare": lambda path: compare(path, path, samples=_SAMPLES),
    "layers": lambda path: compare(path, path, samples=_SAMPLES, layers=True),
    **{mode: _quantizing(mode) for mode in ("dynamic", "static", "fp16")},
}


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
    """Processor seconds, the worker's included."""
    paths = [chain(folder / f"{size}.onnx", size) for size in (3, nodes, 10 * nodes)]
    for name in names:
        COMMANDS[name](paths[0])
        fixed, small, large = (_processor_seconds(COMMANDS[name], path) for path in paths)
        what = f"Time of {name} for {10 * nodes:,} nodes over that for {nodes:,}"
        yield at_most(what, large / small, 12, "{:.1f}x")
        growth = (large - fixed) / max(small - fixed, 0.01)
        yield Row(f"The same, less the {fixed:.1f} s of starting", "", f"{growth:.1f}x")


def _processor_seconds(command: Callable[[Path], object], path: Path) -> float:
    before = sum(os.times()[:4])
    command(path)
    return sum(os.times()[:4]) - before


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
