"""Commands in a fleet from which 10,000 names have been removed, against one with 10.

Each fleet has a stock Mosquitto and a simulated device. The names get the entries and the standing
orders that `edge remove` signs, many to a session.
"""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from unittest import mock

from benchmarks.report import Row, at_most, print_report, time_interleaved
from benchmarks.scratch import scratch_home
from host_tools import deploy, remove, status
from host_tools.connection.routes import connect
from host_tools.fleet.devices import all_devices
from host_tools.fleet.standing_orders import sign_order
from sdk.base.progress import ignore_progress
from sdk.protocol.messages import Entry
from tests.system.rig import Rig

FEW, MANY = 10, 10_000
_BATCH = 50


def remove_names(rig: Rig, count: int) -> None:
    with connect(rig.fleet, all_devices(rig.fleet), ignore_progress) as session:
        [peer] = session.peers.values()
        for first in range(0, count, _BATCH):
            entries = [Entry(f"exp-{n}", 0, None) for n in range(first, min(first + _BATCH, count))]
            # One document for the batch, or the device would take the host for a flood.
            with mock.patch.object(session, "publish", return_value=False):
                for entry in entries:
                    session.assign(peer, entry)
                    sign_order(rig.fleet, entry, None, {})
            if not session.wait(lambda: not peer.entries_to_save(), 120):
                raise TimeoutError("The device has not finished its removals.")


def commands(stack: ExitStack, count: int) -> dict[str, Callable[[], object]]:
    rig = stack.enter_context(Rig(stack.enter_context(scratch_home())))
    rig.simulate(1, target="rpi")
    remove_names(rig, count)
    bundle, names = rig.bundle(2, target="rpi"), (f"new-{n}" for n in itertools.count())

    def at_home(command: Callable[[], object]) -> Callable[[], object]:
        return mock.patch.dict(os.environ, EDGE_HOME=str(rig.fleet.folder))(command)

    def deploy_and_remove() -> None:
        name = next(names)
        if not (deploy(bundle, name=name).succeeded and remove(name).succeeded):
            raise RuntimeError(f"'{name}' was not deployed and removed.")

    deploy(bundle)
    return {"edge status": at_home(status), "edge deploy, then remove": at_home(deploy_and_remove)}


def rows() -> Iterator[Row]:
    with ExitStack() as stack:
        few, many = commands(stack, FEW), commands(stack, MANY)
        for name in few:
            before, after = time_interleaved({"few": few[name], "many": many[name]}).values()
            what = (
                f"{name}: its time after {MANY:,} removed names against {FEW} "
                f"({after.seconds * 1000:.0f} and {before.seconds * 1000:.0f} ms)"
            )
            yield at_most(what, 1 / after.speedup, 1.2)


if __name__ == "__main__":
    sys.exit(0 if print_report("Removed names", rows()) else 1)
