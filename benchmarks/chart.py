"""The speed benchmark's chart: a bar for ours, and a mark for each peer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure


class Mark(NamedTuple):
    speedup: float
    passed: bool
    is_ours: bool


def draw_chart(models: Mapping[str, Sequence[Mark]], path: Path) -> None:
    figure = Figure(figsize=(8.5, 1.4 + 0.42 * len(models)), layout="constrained")
    axes = figure.add_subplot()
    marks = [(row, mark) for row, each in enumerate(models.values()) for mark in each]
    ours = [(row, mark.speedup) for row, mark in marks if mark.is_ours]
    axes.barh(*zip(*ours, strict=True), height=0.62, color="#9cc3f0", label="edgeship")
    for passed, marker, colour, label in (
        (True, "o", "#1b3a5c", "a peer that passes the accuracy check"),
        (False, "x", "#c8402f", "a peer that does not"),
    ):
        peers = [(row, mark) for row, mark in marks if not mark.is_ours and mark.passed == passed]
        speedups, rows = [mark.speedup for _, mark in peers], [row for row, _ in peers]
        axes.scatter(speedups, rows, s=26, marker=marker, color=colour, label=label, zorder=3)
    axes.axvline(1, color="#555555", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(models)), list(models))
    axes.invert_yaxis()
    axes.set_xlabel("Speed, as a ratio to a default ONNX Runtime session")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None} if path.suffix == ".png" else None)
