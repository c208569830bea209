"""Has devices time a model, or each model of a release in turn."""

from collections.abc import Iterator, Mapping, Sequence

from host_tools.benchmark.members import Wanted
from host_tools.benchmark.results import BenchRun
from host_tools.connection.orders import collect
from host_tools.connection.routes import connect
from host_tools.connection.session.session import Session
from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet
from sdk.base.progress import Progress, labelled
from sdk.bench.results import BenchRequest, BenchSweep
from sdk.bundle.manifest import short
from sdk.bundle.release import ONLY
from sdk.errors import InputError
from sdk.limits import MAX_BENCH_TIMINGS, MAX_MEMBERS


def run_on_devices(
    fleet: Fleet,
    wanted: Wanted,
    devices: Sequence[Device],
    sweep: BenchSweep,
    versions: Mapping[str, str],
    progress: Progress,
) -> list[BenchRun]:
    """Time the version that `versions` offers each device, or else the one that it runs."""
    with connect(fleet, devices, progress) as session:
        rounds: dict[str, dict[str, BenchRequest]] = {}
        for device, order in _orders(session, wanted, sweep, versions, progress):
            rounds.setdefault(order.member, {})[device] = order
        found = [
            (member, each)
            for member, orders in rounds.items()
            for each in collect(
                session, orders, labelled(progress, member), MAX_BENCH_TIMINGS
            ).values()
        ]
    if all(each.last.refused for _, each in found):
        _, first = found[0]
        raise InputError(f"{first.peer.device.name}: {first.last.error}")
    return [
        BenchRun(
            model=wanted.name_of(member),
            version=each.last.version and short(each.last.version),
            device=each.peer.device.name,
            inputs="golden",
            shapes=sweep.shapes,
            timings=tuple(each.rows),
            error=each.last.error,
        )
        for member, each in found
    ]


def _orders(
    session: Session,
    wanted: Wanted,
    sweep: BenchSweep,
    versions: Mapping[str, str],
    progress: Progress,
) -> Iterator[tuple[str, BenchRequest]]:
    store = session.version_store
    catalogs = {each: store.catalog(each, None, progress) for each in {*versions.values()}}
    for name, peer in session.peers.items():
        if (version := versions.get(name)) is not None:
            peer.offered.add(version)
            for member in wanted.among(store.release(version).members):
                catalog = catalogs[version]
                yield (
                    name,
                    BenchRequest(sweep=sweep, version=version, catalog=catalog, member=member),
                )
            continue
        active = report.active if (report := peer.model(wanted.label)) else None
        if active is None or (active.members and wanted.member != ONLY):
            members = [wanted.member]  # If the device lacks it, the device says so.
        else:
            members = wanted.among(active.each_member())[:MAX_MEMBERS]
        for member in members:
            yield name, BenchRequest(sweep=sweep, model=wanted.label, member=member)
