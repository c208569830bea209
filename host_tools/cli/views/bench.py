"""Prints what `edge bench` measured."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby

from rich.table import Table

from host_tools.benchmark.results import BenchRun
from host_tools.benchmark.runs import Benchmark
from host_tools.cli.output import PlainConsole, table
from host_tools.cli.views.parts.units import latency_column
from sdk.bench.results import Timing, TimingState

_Columns = dict[str, Callable[[Timing], str]]
_TIMES = ("p50", "p95", "p99", "mean", "min", "max")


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
            _render_timings(console, run.measured)
        for line in _remarks(run):
            console.say(line, style="yellow")
        if run.error:
            console.say(f"The benchmark stopped: {run.error}", style="red")


def _render_timings(console: PlainConsole, rows: Sequence[Timing]) -> None:
    time = latency_column((row.min_ms for row in rows), unit="")
    naming: _Columns = {
        "variant": lambda row: row.variant + " *" * row.deployed + " ~" * row.under_load,
        "runs on": lambda row: row.runs_on,
        "threads>": lambda row: _fixed(row.threads if row.provider == "cpu" else None),
        "batch>": lambda row: _fixed(row.batch),
    }
    latency: _Columns = {
        f"{name} ms>": partial(lambda field, row: time(getattr(row, field)), f"{name}_ms")
        for name in _TIMES
    }
    rate_decimals = 2 * any((row.samples_per_second or 0) < 100 for row in rows)
    others: _Columns = {
        "samples/s>": lambda row: _fixed(row.samples_per_second, rate_decimals),
        "load ms>": lambda row: _fixed(row.load_ms),
        "peak MB>": lambda row: _fixed(row.peak_memory_bytes and row.peak_memory_bytes / 1e6),
        "°C>": lambda row: _fixed(row.temperature_c),
        "W>": lambda row: _fixed(row.power_w, 1),
    }
    tables = [_table(rows, naming | latency | others)]
    # Two tables read better than one whose numbers are folded.
    unbounded = console.options.update_width(2 * console.width)
    if console.measure(tables[0], options=unbounded).maximum > console.width:
        tables = [_table(rows, naming | latency), _table(rows, naming | others)]
    for each in tables:
        console.print("", each)
    console.line()
    for line in _legend(rows):
        console.say(line, style="dim")


def _table(rows: Sequence[Timing], columns: _Columns) -> Table:
    """A column that no row fills is left out."""
    filled = {header: cell for header, cell in columns.items() if any(map(cell, rows))}
    result = table(*filled)
    for row in rows:
        result.add_row(*(cell(row) for cell in filled.values()))
    return result


def _fixed(value: float | None, decimals: int = 0) -> str:
    return "" if value is None else f"{value:.{decimals}f}"


def _legend(rows: Sequence[Timing]) -> Iterator[str]:
    sizes = "; ".join(dict.fromkeys(row.timed_on for row in rows if row.timed_on))
    yield f"The times from p50 to max are of one call{f', for {sizes}' if sizes else ''}."
    if any(row.deployed for row in rows):
        yield "* This is the deployed candidate."
    if any(row.under_load for row in rows):
        yield "~ Other work kept the processor busy, so these times are rough."
    for mode in dict.fromkeys(row.power_mode for row in rows if row.power_mode):
        yield f"The power mode was {mode}."


def _remarks(run: BenchRun) -> list[str]:
    remarks = []
    for timing in run.measured:
        if timing.throttled:
            remarks.append(f"{_name(timing)}: heat or a weak supply held the clocks down.")
        if timing.graph_share is not None and timing.graph_share < 1:
            remarks.append(
                f"{_name(timing)}: the accelerator runs {timing.graph_share:.0%} of the operators."
            )
    others = (timing for timing in run.timings if timing.state != TimingState.MEASURED)
    for (name, state, reason), alike in groupby(others, lambda t: (_name(t), t.state, t.reason)):
        rows = list(alike)
        batches = ", ".join(dict.fromkeys(str(row.batch) for row in rows if row.batch))
        remarks.append(f"{name}{f' at batch {batches}' * bool(batches)}: {state}: {reason}")
    return list(dict.fromkeys(remarks))


def _name(timing: Timing) -> str:
    return f"{timing.variant} on {timing.runs_on}" if timing.runs_on else timing.variant
