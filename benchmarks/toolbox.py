"""The model toolbox beside onnxsim, onnxslim and onnxscript's optimizer.

    python -m benchmarks.toolbox [operators] [inpainting] [heavy] [build] [scaling]
                                 [--model NAME]...

`heavy` needs 5 GB of free space in the temporary folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.models import MODELS
from benchmarks.models.graphs import heavy_graph, inpainting_graph
from benchmarks.peers.simplifiers import PEERS, operators_left
from benchmarks.report import Row, at_most, print_report, time_interleaved
from host_tools.graph.files.loading import load_model
from host_tools.graph.files.saving import serialize
from host_tools.graph.shapes import Shapes
from host_tools.graph.simplify.simplification import simplify
from host_tools.graph.surgery.editing import edit
from host_tools.graph.surgery.extraction import extract
from host_tools.graph.surgery.splitting import split
from host_tools.inspection.inspector import inspect
from sdk.base.process import call_in_child, python_command
from sdk.errors import ChildError

INPAINTING_OPERATORS = 17_000
PEER_SECONDS = 300
_SHAPE_OPERATORS = ("Shape", "Range", "Sin", "Cos")
# A process's peak starts at its parent's, so a small process stands between this one and `edge`.
_METER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def operators(folder: Path, names: Sequence[str]) -> Iterator[Row]:
    for name in names:
        workload = MODELS[name]()
        result = simplify(workload.path, folder / "out.onnx", shapes=workload.shapes)
        peers = {peer: _peer(peer, workload.path, workload.shapes)[0] for peer in PEERS}
        counts = [count for count in peers.values() if isinstance(count, int)]
        yield Row(
            f"Operators left of {name}'s {result.operators_before:,}",
            ", ".join(f"{peer} {count}" for peer, count in peers.items()),
            f"{result.operators_after}",
            result.operators_after <= min(counts) if counts else None,
        )


def inpainting(folder: Path, side: int = 64) -> Iterator[Row]:
    """LaMa's Fourier blocks work at 64x64 for an image of 512x512."""
    path = folder / "inpainting.onnx"
    inpainting_graph(path, INPAINTING_OPERATORS)
    shapes = {"image": (1, 3, side, side), "mask": (1, 1, side, side)}
    options = [f"--shape={name}={'x'.join(map(str, shape))}" for name, shape in shapes.items()]
    result, seconds, _ = _edge("simplify", path, "-o", folder / "out.onnx", *options)
    left = sum(row["after"] for row in result["by_operator"] if row["operator"] in _SHAPE_OPERATORS)
    check = result["check"]
    what = f"Inpainting graph of {result['operators_before']:,} operators at {side}x{side}"
    yield at_most(f"{what}: Shape, Range, Sin and Cos left", left, 0, "{}")
    yield Row("Its outputs", "equal", f"off by {check['max_error']:.1g}", check["method"] == "ran")
    yield at_most("Its `edge simplify`, check included", seconds, 60, "{:.0f} s")
    yield Row("Its operators left", "", f"{result['operators_after']}")
    for peer in PEERS:
        count, seconds = _peer(peer, path, shapes)
        yield Row(f"The same by {peer}, unchecked", "", f"{count}, after {seconds:.0f} s")


def heavy(folder: Path) -> Iterator[Row]:
    path = folder / "heavy.onnx"
    heavy_graph(path)
    for command, *options in (
        ["inspect", "--nodes", "--target=rpi"],
        ["extract", "--input=h0"],
        ["split", "--max-size=500MB"],
        ["edit", "--rename=x=features", "--add-output=h3"],
        ["edit", "--batch=N"],
        ["simplify"],
    ):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            output = [] if command == "inspect" else ["-o", Path(scratch) / "out"]
            result, _, peak = _edge(command, path, *options, *output)
        what = f"2.4 GB model, resident: `{' '.join([command, *options])}`"
        if command == "simplify":
            measured = f"{peak / 1e6:.0f} MB; {result['operators_after']} operators left of 72"
            yield Row(what, "works", measured, result["check"]["method"] == "ran")
        else:
            yield at_most(what, peak / 1e6, 400, "{:.0f} MB")


def build(folder: Path) -> Iterator[Row]:
    path = folder / "one-file.onnx"
    heavy_graph(path, layers=30, width=1600)
    path.write_bytes(serialize(load_model(path)))
    options = ("--target=rpi", "--variant=onnx-fp32", "--no-cache", "-o", folder / "out.edge")
    with patch.dict(os.environ, EDGE_HOME=str(folder / "home")):
        _, _, peak = _edge("build", path, *options)
    size = path.stat().st_size
    what = f"{size / 1e6:.0f} MB model, resident over its size: `build --variant onnx-fp32`"
    yield at_most(what, peak / size, 5, "{:.1f}x")


def scaling(folder: Path) -> Iterator[Row]:
    """Times the functions, since the seconds of imports in a command would flatter the ratio."""
    paths = {"small": folder / "small.onnx", "large": folder / "large.onnx"}
    inpainting_graph(paths["small"], INPAINTING_OPERATORS // 10)
    inpainting_graph(paths["large"], INPAINTING_OPERATORS)
    sizes = [inspect(path).totals.operators for path in paths.values()]
    out, shapes = folder / "out.onnx", {"image": (1, 3, 16, 16)}
    commands: dict[str, Callable[[Path], object]] = {
        "inspect": lambda path: inspect(path, nodes=True, shapes=shapes),
        "simplify": lambda path: simplify(path, out, shapes=shapes),
        "extract": lambda path: extract(path, out, outputs=["painted"]),
        "split": lambda path: split(path, tempfile.mkdtemp(dir=folder), max_size=200_000),
        "edit": lambda path: edit(path, out, rename={"image": "photo"}, add_outputs=["t0"]),
    }
    for name, command in commands.items():
        command(paths["small"])
        calls = {size: partial(command, path) for size, path in paths.items()}
        timing = time_interleaved(calls, "large", rounds=3, warm_up=False)
        tenfold = timing["small"].speedup * 10 * sizes[0] / sizes[1]
        yield at_most(f"Time of {name} for ten times the nodes", tenfold, 12, "{:.1f}x")


def _peer(peer: str, path: Path, shapes: Shapes) -> tuple[int | str, float]:
    start = time.perf_counter()
    try:
        counts = call_in_child(operators_left, peer, path, shapes, timeout=PEER_SECONDS)
    except ChildError as error:
        return f"no result ({str(error)[:60]})", time.perf_counter() - start
    return sum(counts.values()), time.perf_counter() - start


def _edge(*arguments: object) -> tuple[dict, float, int]:
    """A command's JSON, its seconds, and the most bytes that it had resident."""
    command = python_command("host_tools.cli.main", *map(str, arguments), "--json")
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _METER, *command], stdout=subprocess.PIPE, check=True
    )
    document, peak = done.stdout.rsplit(maxsplit=1)
    unit = 1 if sys.platform == "darwin" else 1024
    return json.loads(document), time.perf_counter() - start, int(peak) * unit


def main() -> None:
    parts = {
        "operators": operators,
        "inpainting": inpainting,
        "heavy": heavy,
        "build": build,
        "scaling": scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--model", action="append", choices=list(MODELS))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"There is no part {min(unknown)!r}. Choose from {', '.join(parts)}.")
    parts["operators"] = partial(operators, names=arguments.model or list(MODELS))
    rows: list[Row] = []
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            rows += parts[name](Path(folder))
    sys.exit(0 if print_report("Model toolbox", rows) else 1)


if __name__ == "__main__":
    main()
