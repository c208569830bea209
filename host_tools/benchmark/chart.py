"""Draws latency against batch size into a file, without opening a window."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from host_tools.base.outputs import CHART, check_output
from host_tools.benchmark.results import BenchRun
from sdk.base.files import replacing
from sdk.base.text import printable
from sdk.bench.results import Timing
from sdk.errors import InputError
from sdk.limits import MAX_BENCH_PANELS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKERS = "osD^vP"
# Draw names as plain text, whatever the user's matplotlib settings say.
_PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


def check_chart_path(path: Path, inputs: Iterable[object] = ()) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot cannot write {path}. End it in .png or .svg or .pdf.")
    check_output(path, CHART, inputs, "--plot")


def draw_chart(runs: Sequence[BenchRun], path: Path) -> None:
    """Draw a panel for each run, with a line for each variant, runtime and thread count."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    check_chart_path(path)
    panels = [(run, lines) for run in runs if (lines := _lines(run))]
    if not panels:
        raise InputError(f"Nothing was measured, so {path} is not drawn.")
    if len(panels) > MAX_BENCH_PANELS:
        raise InputError(
            f"{len(panels)} runs are too many for one picture. Plot up to {MAX_BENCH_PANELS} with "
            "`edge bench --history --device NAME --last COUNT --plot FILE`."
        )
    # A line looks the same in every panel.
    labels = list(dict.fromkeys(label for _, lines in panels for label in lines))
    height = max(4.5, 0.22 * max(len(lines) for _, lines in panels) + 1)
    with rc_context(_PLAIN_TEXT), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(11, height * len(panels)), layout="constrained")
        for number, (run, lines) in enumerate(panels, 1):
            _draw_panel(figure.add_subplot(len(panels), 1, number), run, lines, labels)
        with replacing(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)


def _lines(run: BenchRun) -> dict[str, list[Timing]]:
    lines = defaultdict(list)
    for timing in sorted(run.measured, key=lambda timing: timing.batch or 0):
        parts = (_clipped(timing.variant), timing.runs_on, _counted_threads(timing))
        lines[", ".join(filter(None, parts))].append(timing)
    return lines


def _draw_panel(
    axes: "Axes", run: BenchRun, lines: dict[str, list[Timing]], labels: list[str]
) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

    # The legend is in the order of the lines' right ends.
    names = sorted(lines, key=lambda name: -(lines[name][-1].p50_ms or 0))
    handles, shown = [], []
    for name in names:
        index, timings = labels.index(name), lines[name]
        batches = [timing.batch or 1 for timing in timings]
        p50 = [timing.p50_ms or math.nan for timing in timings]
        p95 = [timing.p95_ms or math.nan for timing in timings]
        colour, marker = f"C{index % 10}", _MARKERS[index // 10 % len(_MARKERS)]
        handles += axes.plot(batches, p50, color=colour, marker=marker, markersize=5)
        axes.vlines(batches, p50, p95, color=colour, alpha=0.3, linewidth=3)
        shown += p50 + p95
    ticks = sorted({timing.batch or 1 for timings in lines.values() for timing in timings})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    if max(shown) > 5 * min(shown):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.set(xlabel="Batch size", ylabel="Latency in ms: p50, with a bar up to p95")
    caveats = ["under load"] * any(timing.under_load for timing in run.timings)
    caveats += ["throttled"] * any(timing.throttled for timing in run.timings)
    title = f"{_clipped(run.model)} {run.version} on {run.device}, {run.time:%Y-%m-%d %H:%M} UTC"
    axes.set_title(title + (f" ({', '.join(caveats)})" if caveats else ""), loc="left")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)


def _counted_threads(timing: Timing) -> str:
    """Return a label such as "2 threads", or "" where the count does not apply."""
    if timing.threads is None or timing.provider != "cpu":
        return ""
    return f"{timing.threads} thread{'s' * (timing.threads > 1)}"


def _clipped(name: str) -> str:
    name = " ".join(printable(name).split())
    return name if len(name) <= 40 else f"{name[:37]}..."
