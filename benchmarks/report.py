"""What every benchmark shares: interleaved timing, and the table of results."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sdk.hardware.cpus import allowed_cpus


@dataclass(frozen=True)
class Timing:
    # The median time of one call.
    seconds: float
    # The baseline's time over this one's, as the median over the rounds: 2.0 is twice as fast.
    speedup: float


@dataclass(frozen=True)
class Row:
    what: str
    target: str
    measured: str
    # None for a measurement that has no target, or that could not be measured here.
    met: bool | None = None


def time_interleaved(
    calls: Mapping[str, Callable[[], object]],
    baseline: str | None = None,
    *,
    rounds: int = 15,
    turn_seconds: float = 0.2,
    warm_up: bool = True,
) -> dict[str, Timing]:
    """Time callables in turns, so that a change in the machine's load falls on all alike.

    A turn repeats one callable for `turn_seconds`, and at least once. It must outlast the tens of
    milliseconds for which the last runtime's threads go on spinning. The baseline is the first
    callable unless one is named.
    """
    names = list(calls)
    turns: dict[str, list[float]] = {name: [] for name in names}
    base = turns[baseline or names[0]]
    if warm_up:
        for call in calls.values():
            _turn(call, turn_seconds)
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            turns[name].append(_turn(calls[name], turn_seconds))
    return {
        name: Timing(
            statistics.median(times),
            statistics.median(theirs / ours for theirs, ours in zip(base, times, strict=True)),
        )
        for name, times in turns.items()
    }


def _turn(call: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def at_least(what: str, measured: float, target: float, template: str = "{:.2f}x") -> Row:
    return Row(
        what, f"at least {template.format(target)}", template.format(measured), measured >= target
    )


def at_most(what: str, measured: float, target: float, template: str = "{:.2f}x") -> Row:
    return Row(
        what, f"at most {template.format(target)}", template.format(measured), measured <= target
    )


def print_report(title: str, rows: Iterable[Row]) -> bool:
    """Print the results as Markdown, and return whether no target was missed."""
    results = list(rows)
    verdicts = {True: "met", False: "**missed**", None: ""}
    cells = [(row.what, row.target, row.measured, verdicts[row.met]) for row in results]
    table = markdown_table(("What", "Target", "Measured", "Result"), cells)
    print(f"## {title}\n\n{table}\n\nMeasured on {hardware()}.\n", flush=True)
    return all(row.met is None or row.met for row in results)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(
        "| " + " | ".join(" ".join(str(cell).split()).replace("|", r"\|") for cell in line) + " |"
        for line in (header, ["---"] * len(header), *rows)
    )


def hardware() -> str:
    """The processor, with the extensions that decide how fast int8 runs on it."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = facts.get("model name") or facts.get("Model") or platform.processor()
    flags = (facts.get("flags") or facts.get("Features") or "").split()
    telling = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")
    traits = ", ".join([platform.machine(), *(flag for flag in telling if flag in flags)])
    return (
        f"{allowed_cpus()} cores of {name or 'an unknown processor'} ({traits}), "
        f"{platform.system()}, Python {platform.python_version()}"
    )
