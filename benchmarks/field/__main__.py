"""`python -m benchmarks.field [PART]...` runs some parts, and `--prepare` only fills the cache.

The parts that mostly wait run side by side, each device in a process of its own. `cost` runs alone.
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from functools import partial

from benchmarks.field import bundles, catches, cost, false_alarms, traffic
from benchmarks.field.cases import CASES, CONDITIONS, RESNET, Case
from benchmarks.report import Row, print_report

_Measurement = partial[Iterator[Row]]
_TITLES = {
    "drift": "Changed pictures that drift flags",
    "audit": "A degraded int8 that the audit demotes",
    "canary": "Broken versions that a canary stops",
    "traffic": "An idle agent's traffic",
    "timing": "At 100 calls a second",
    "ordinary": (
        f"{false_alarms.RUNS} ordinary runs of {catches.MOST_SAMPLED_CALLS} sampled calls for each "
        "model: real answers through the deciding code, with a fast clock and no agent"
    ),
    "cost": "With the audit, drift, a shadow and capture on, at 30 frames a second",
}


def _measurements(part: str, cases: Sequence[Case], pairs: int) -> list[_Measurement]:
    return {
        "drift": [partial(catches.changed_pictures, x, how) for x in cases for how in CONDITIONS],
        "audit": [partial(catches.degraded_int8, x) for x in cases],
        "canary": [partial(catches.broken_version, x, how) for x in cases for how in x.faults],
        "traffic": [partial(traffic.monthly_traffic)],
        "timing": [partial(catches.timings, x) for x in cases],
        "ordinary": [partial(_in_spare_time, false_alarms.ordinary_runs, x) for x in cases],
        "cost": [partial(cost.costs, pairs)],
    }[part]


def _in_spare_time(measure: Callable[[Case], Iterator[Row]], case: Case) -> Iterator[Row]:
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    return measure(case)


def _rows(measurement: _Measurement) -> list[Row]:
    """One that breaks is a miss, and the others go on."""
    rows: list[Row] = []
    try:
        for row in measurement():
            rows.append(row)
    except Exception as error:
        traceback.print_exc()
        names = (getattr(each, "title", None) for each in measurement.args)
        what = " ".join((measurement.func.__name__, *(x for x in names if isinstance(x, str))))
        rows.append(Row(what, "", f"broke with {error!r}", False))
    return rows


def _prepare(case: Case) -> None:
    kinds = ("lossy", "degraded", *case.faults) if case.faults else ()
    for kind in ("default", "next", *kinds):
        bundles.bundle(case, kind)
    case.folder()


def _pool(size: int) -> ProcessPoolExecutor:
    # Forked, so that nothing is imported again. This process therefore loads no model.
    return ProcessPoolExecutor(size, multiprocessing.get_context("fork"))


def _side_by_side(parts: dict[str, list[_Measurement]]) -> bool:
    """Print each part's table as soon as it is whole, and return whether all targets are met."""
    verdicts, began = [], time.monotonic()
    with _pool(max(1, sum(map(len, parts.values())))) as pool:
        running: dict[str, list[Future[list[Row]]]] = {
            part: [pool.submit(_rows, each) for each in own] for part, own in parts.items()
        }
        for _ in as_completed([each for own in running.values() for each in own]):
            for part in [x for x, own in running.items() if all(each.done() for each in own)]:
                rows = (row for each in running.pop(part) for row in each.result())
                title = f"{_TITLES[part]} (`{part}`, done after {time.monotonic() - began:.0f} s)"
                verdicts.append(print_report(title, rows))
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(_TITLES))
    parser.add_argument("--model", choices=[each.name for each in CASES], help="only this one")
    parser.add_argument("--pairs", type=int, default=15, help="pairs of turns for each latency")
    parser.add_argument("--prepare", action="store_true")
    options = parser.parse_args()
    if not set(options.parts) <= set(_TITLES):
        parser.error(f"Choose from: {', '.join(_TITLES)}.")
    chosen = [part for part in _TITLES if part in (options.parts or _TITLES)]
    cases = [each for each in CASES if options.model in (None, each.name)]
    with _pool(1) as pool:
        list(pool.map(_prepare, (*CASES, RESNET) if "cost" in chosen else cases))
    if options.prepare:
        return 0
    parts = {part: _measurements(part, cases, options.pairs) for part in chosen}
    alone = {"cost": parts.pop("cost")} if "cost" in parts else {}
    return 0 if all([_side_by_side(parts), _side_by_side(alone)]) else 1


if __name__ == "__main__":
    sys.exit(main())
