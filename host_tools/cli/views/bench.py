"""How `edge bench` shows its runs."""

from collections.abc import Callable, Sequence
from itertools import groupby

from host_tools.benchmark.results import BenchRun
from host_tools.benchmark.runs import Benchmark
from host_tools.cli.output import PlainConsole, table
from sdk.bench.results import Timing, TimingState


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


_COLUMNS: dict[str, Callable[[Timing], str]] = {
    "variant": lambda row: row.variant + " *" * row.deployed + " ~" * row.under_load,
    "runs on": lambda row: row.runs_on,
    "threads>": lambda row: _number(row.threads if row.provider == "cpu" else None),
    "batch>": lambda row: _number(row.batch),
    "p50>": lambda row: _number(row.p50_ms),
    "p95>": lambda row: _number(row.p95_ms),
    "p99>": lambda row: _number(row.p99_ms),
    "mean>": lambda row: _number(row.mean_ms),
    "min>": lambda row: _number(row.min_ms),
    "max>": lambda row: _number(row.max_ms),
    "per s>": lambda row: _number(row.samples_per_second),
    "load>": lambda row: _number(row.load_ms),
    "MB>": lambda row: _number(row.peak_memory_bytes and row.peak_memory_bytes / 1e6),
    "°C>": lambda row: _number(row.temperature_c),
    "W>": lambda row: _number(row.power_w),
}
_NAMING = ("variant", "runs on", "threads>", "batch>")
_LATENCY = ("p50>", "p95>", "p99>", "mean>", "min>", "max>")


def render_benchmark(console: PlainConsole, benchmark: Benchmark) -> None:
    if not benchmark.runs:
        console.line_of(
            "There is no such run in the history. Make one with `edge bench NAME|FILE`."
        )
    for number, run in enumerate(benchmark.runs):
        if number:
            console.print()
        subject = " ".join(filter(None, (run.model, run.version)))
        when = f"{run.time.astimezone():%Y-%m-%d %H:%M}"
        console.line_of(f"{subject} on {run.device}, {when}, inputs: {run.inputs}", style="bold")
        if run.measured:
            _render_figures(console, run.measured)
        for line in _remarks(run):
            console.line_of(line, style="yellow")
        if run.error:
            console.line_of(f"Stopped: {run.error}", style="red")


def _render_figures(console: PlainConsole, rows: Sequence[Timing]) -> None:
    shown = [name for name, cell in _COLUMNS.items() if any(cell(row) != "-" for row in rows)]
    groups = [shown]
    width = sum(
        max(len(name) - 1, *(len(_COLUMNS[name](row)) for row in rows)) + 2 for name in shown
    )
    if width > console.width:  # Two tables read better than numbers that are folded.
        groups = [
            [name for name in shown if name in _NAMING + _LATENCY],
            [name for name in shown if name not in _LATENCY],
        ]
    for names in groups:
        grid = table(*names)
        grid.padding = (0, 1, 0, 0) if len(groups) == 1 else 0
        for row in rows:
            grid.add_row(*(_COLUMNS[name](row) for name in names))
        console.print(grid)
    legend = ["Times in ms; samples per second; peak memory in MB"]
    legend += ["* as deployed"] * any(row.deployed for row in rows)
    legend += ["~ timed under load, so rough"] * any(row.under_load for row in rows)
    legend += {f"power mode {row.power_mode}" for row in rows if row.power_mode}
    console.line_of("; ".join(legend) + ".", style="dim")
    if sizes := dict.fromkeys(row.timed_on for row in rows if row.timed_on):
        console.line_of(f"Timed on {'; '.join(sizes)}.", style="dim")


def _remarks(run: BenchRun) -> list[str]:
    remarks = []
    for timing in run.measured:
        if timing.throttled:
            remarks.append(f"{_name(timing)}: heat or a weak supply held the clocks down.")
        if timing.graph_share is not None and timing.graph_share < 1:
            remarks.append(f"{_name(timing)}: runs {timing.graph_share:.0%} of the operators.")
    others = (timing for timing in run.timings if timing.state != TimingState.MEASURED)
    for (name, state, reason), alike in groupby(others, lambda t: (_name(t), t.state, t.reason)):
        rows = list(alike)
        batches = ", ".join(dict.fromkeys(str(row.batch) for row in rows if row.batch))
        remarks.append(f"{name}{f' at batch {batches}' * bool(batches)}: {state}: {reason}")
    return list(dict.fromkeys(remarks))


def _name(timing: Timing) -> str:
    return f"{timing.variant} on {timing.runs_on}" if timing.runs_on else timing.variant
