"""`python -m benchmarks.year [SIZE]`: a year of 1,000 simulated devices and 1,000 deployments.

The devices share this computer with the command that they answer, so a command that asks them all
also has a row for its own processor time.
"""

import os
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from statistics import median
from typing import NamedTuple
from unittest import mock

import host_tools
import sdk
from benchmarks.report import Row, at_least, at_most, print_report
from benchmarks.scratch import scratch_home
from benchmarks.year import busy_history
from benchmarks.year.clock import Clock
from benchmarks.year.operations import ABANDONED, BLOBS, HOST, HUB, MODELS, Year, disk_use
from sdk.base.text import format_size
from sdk.errors import EdgeError
from tests.bundles import X
from tests.system.planning.fleet_files import write
from tests.system.rig import Rig
from tests.tools import edge

ANSWER_SECONDS = 2
_RUNS = 3
_OWN_COPY = "this computer's copy"


class Past(NamedTuple):
    moment: str
    # By device and model: the version in its store at that moment.
    running: dict[tuple[str, str], str]


@contextmanager
def new_year(size: int) -> Iterator[Year]:
    """A fleet whose first deployment has gone to every device."""
    with (
        scratch_home() as folder,
        (clock := Clock(folder / "clock")).in_force(),
        Rig(folder) as rig,
    ):
        year = Year(rig, size, clock)
        year.go_on(1)
        yield year


def plan_seconds(year: Year) -> float:
    """The processor time of planning a new version for every device, without the start-up."""
    bundle, times = year.bundle(MODELS[0], 0), []
    path = write(year.rig, (bundle, {"target": "rpi"}))
    for _ in range(_RUNS + 1):
        began = time.process_time()
        changes = host_tools.plan(path).changes
        times.append(time.process_time() - began)
        if len(changes) != year.size:
            raise RuntimeError(f"The plan has {len(changes)} changes for {year.size} devices.")
    return median(times[1:])


def plan_growth(seconds: dict[int, float]) -> Row:
    """What each device adds to the cost of the first. Linear is 1x, and quadratic 10x."""
    (_, first), (few, some), (many, all_) = seconds.items()
    ratio = ((all_ - first) / (many - 1)) / (max(some - first, 1e-6) / (few - 1))
    what = (
        f"`plan`: processor time for each further device, at {many:,} against {few} "
        f"({first:.2f}, {some:.2f} and {all_:.2f} s for 1, {few} and {many:,})"
    )
    return at_most(what, ratio, 1.5)


def prune(year: Year) -> dict[str, int]:
    """Return the bytes of the versions that are left in each place."""
    if not (pruning := host_tools.prune(confirm=True)).succeeded:
        raise RuntimeError(f"`prune` failed: {pruning}")
    left = {place: disk_use([folder / "versions"]) for place, folder in year.folders.items()}
    return {**left, BLOBS: sum(map(len, year.blobs.files.values()))}


def disk_rows(year: Year, half: dict[str, int], whole: dict[str, int]) -> Iterator[Row]:
    """With nothing freed, the second half of the year would double each figure."""
    for place, size in whole.items():
        now, then, ever = map(format_size, (size, half[place], year.ever_stored[place]))
        what = (
            f"{place}: versions after `prune`, at a year against half a year ({now} and {then}, "
            f"of {ever} ever stored)"
        )
        yield at_most(what, size / half[place], 1.25)
    for place, folder in year.folders.items():
        rest = format_size(disk_use([folder]) - whole[place])
        yield Row(f"{place}: everything else, which is mostly the history", "", rest)


def remember(year: Year) -> Past:
    pairs = ((name, model) for name in year.devices.names for model in (*MODELS, ABANDONED))
    running = {pair: version for pair in pairs if (version := year.runs(*pair))}
    return Past(datetime.fromtimestamp(time.time(), UTC).isoformat(timespec="seconds"), running)


def recalled(past: Past) -> Row:
    found = host_tools.history(at=past.moment).running
    told = {(it.device, it.model): it.version for it in found if it.version and not it.shadow}
    wrong = {pair for pair, _ in told.items() ^ past.running.items()}
    what = f"`history --at` at half a year: errors among {len(past.running):,} running models"
    return at_most(what, len(wrong), 0, "{}")


def timed(what: str, arguments: list[str], says: str, *, asks_all: bool = False) -> Iterator[Row]:
    """Time `edge` as a process. What it `says` shows that it took the way that is meant."""
    walls, cpus = [], []
    for _ in range(_RUNS):
        began, before = time.monotonic(), sum(os.times()[2:4])
        output = edge(*arguments).stdout
        walls.append(time.monotonic() - began)
        cpus.append(sum(os.times()[2:4]) - before)
        if says not in output or (_OWN_COPY in output) != (says == _OWN_COPY):
            print(output, file=sys.stderr)
            yield Row(what, f"to print {says!r}", "another answer", met=False)
            return
    yield at_most(what, median(walls), ANSWER_SECONDS, "{:.2f} s")
    if asks_all:
        yield at_most(f"{what}: its own processor time", median(cpus), ANSWER_SECONDS, "{:.2f} s")


def history_rows(year: Year, past: Past, model: str, where: str, own: bool) -> Iterator[Row]:
    """Without a hub, the command first asks the devices for their news."""
    device = year.devices.names[1]
    for shown, arguments, says in (
        ("", [], "activated"),
        (" --at TIME", ["--at", past.moment], model),
        (" NAME --device NAME", [model, "--device", device], device),
    ):
        what, asks_all = f"`edge history{shown}`, {where}", own and device not in arguments
        yield from timed(
            what, ["history", *arguments], _OWN_COPY if own else says, asks_all=asks_all
        )


def rollbacks(year: Year) -> Row:
    """Take one device to each version that is offered, and call the model in its store.

    Every second rollback is made from a new home, which has to fetch the version.
    """
    key = year.rig.folder / "ci.key"
    host_tools.add_key("ci", key)
    new_home = {"EDGE_HOME": str(year.rig.folder / "ci"), "EDGE_KEY_FILE": str(key)}
    listed = (host_tools.versions(model) for model in (*MODELS, ABANDONED))
    offered = [(each.model, it) for each in listed for it in each.versions if it.kept]
    device, working = year.devices.names[-2], 0
    for number, (model, version) in enumerate(offered):
        is_remote = number % 2 and {"hub", "blobs"} & set(version.kept)
        try:
            with mock.patch.dict(os.environ, new_home if is_remote else {}):
                back = host_tools.rollback(model, to=version.version, devices=[device])
            with mock.patch.dict(os.environ, EDGE_STORE=str(year.store(device).root)):
                answer = sdk.load(model, follow=False).infer(X)
        except EdgeError as error:
            print(f"{model}@{version.version}: {error}", file=sys.stderr)
            continue
        is_right = (answer == X * year.factors[version.digest]).all()
        working += bool(back.succeeded and is_right and year.runs(device, model) == version.digest)
    what = "Rollbacks to each version that `versions` offers: the device gives its answers"
    return at_least(what, working, max(len(offered), 1), "{:,}")


def rows(size: int) -> Iterator[Row]:
    # Mosquitto inherits it, and needs a descriptor for each device.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4 * size, hard)), hard))
    plans = {}
    for count in (1, size // 10):
        with new_year(count) as year:
            plans[count] = plan_seconds(year)
    with new_year(size) as year:
        yield plan_growth({**plans, size: plan_seconds(year)})
        year.go_on(size // 2)
        past, half = remember(year), prune(year)
        year.go_on(size)
        done = ", ".join(f"{count:,} {command}" for command, count in year.commands.items())
        events = busy_history.count_events(year.folders[HUB])
        yield Row(f"A year of {size:,} devices ({done})", "", f"{events:,} events")
        yield from disk_rows(year, half, prune(year))
        yield recalled(past)
        yield from timed("`edge status`", ["status"], f"{size - 1:,} online", asks_all=True)
        yield from history_rows(year, past, MODELS[0], "through the hub", own=False)
        yield rollbacks(year)
        year.hub.stop()
        yield from history_rows(year, past, MODELS[0], f"from {HOST}'s copy", own=True)
        busy_history.fill(year.folders[HUB], year.devices.names, size)
        year.hub.start()
        where = f"through a hub with {busy_history.count_events(year.folders[HUB]):,} events"
        yield from history_rows(year, past, busy_history.MODEL, where, own=False)


def main(size: int = 1000) -> int:
    if size < 30:
        sys.exit("The size must be at least 30.")
    began, found = time.monotonic(), []
    for row in rows(size):
        print(f"{time.monotonic() - began:4.0f} s  {row.what}: {row.measured}", file=sys.stderr)
        found.append(row)
    return 0 if print_report("Year", found) else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
