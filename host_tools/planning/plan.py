"""`plan`: says what it would take for the fleet to match a fleet file."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from host_tools.base.paths import PathLike
from host_tools.builder.release.toml_file import flags_as_keys
from host_tools.connection.routes import connect
from host_tools.connection.session.session import Session
from host_tools.deployment.options import check_detaching
from host_tools.deployment.preview.changes import (
    Action,
    FleetPlan,
    Standing,
    change_on,
    order_change,
)
from host_tools.deployment.preview.draft import Draft, Step
from host_tools.deployment.preview.orders import Orders, Reach
from host_tools.deployment.upload import hub_for
from host_tools.fleet.home import Fleet
from host_tools.fleet.order_store import SavedOrder, read_orders
from host_tools.planning import pruning
from host_tools.planning.fleet_file import KEYS, read_fleet_file
from host_tools.planning.tables import Wanted, read_tables
from host_tools.retention.needs import tidy_host
from sdk.base.progress import Progress, ignore_progress
from sdk.protocol.messages import Entry

SPARED = "It is kept until the device has installed what the file gives it."


@dataclass(frozen=True)
class Prepared:
    """A plan, with all that it takes to carry it out."""

    session: Session
    draft: Draft
    plan: FleetPlan
    steps: Sequence[tuple[Wanted, Step]]
    own_orders: set[Reach]
    # By device and name: what the file leaves out.
    removals: Mapping[str, Mapping[str, Standing]]
    dropped_orders: Sequence[SavedOrder]
    # The devices that would be left without any model.
    emptied: Sequence[str]


def plan(
    file: PathLike,
    *,
    prune: bool = False,
    retry: bool = False,
    progress: Progress = ignore_progress,
) -> FleetPlan:
    """Say what `apply` would change, with the same arguments, and how many bytes it would send.

    Nothing changes on the broker, the hub, the blob store or any device, and a key that can only
    watch will do. Whatever `apply` would refuse raises here too.

        found = host_tools.plan("fleet.toml")
        print(found.would_change, found.bytes_to_send)
    """
    with prepare(file, progress, prune=prune, retry=retry, dry_run=True) as prepared:
        return prepared.plan


@contextmanager
def prepare(
    file: PathLike, progress: Progress, *, prune: bool, retry: bool, dry_run: bool
) -> Iterator[Prepared]:
    """Check the whole file against the fleet, in one session. Nothing is sent."""
    tables = read_fleet_file(file)
    fleet = replace(Fleet.open(), dry_run=dry_run)
    wanted, roster = read_tables(fleet, tables, progress)
    devices = {it.name: it for each in wanted for it in each.plan.chosen}
    if prune:
        devices |= roster.devices
    chosen, detaching = list(devices.values()), [it for it in wanted if it.plan.pacing.detach]
    own, orders = pruning.reaches(wanted), read_orders(fleet)
    dropped = pruning.left_out_orders(orders, own) if prune else []
    # Only a key that signs can ask the hub anything.
    watches = dry_run and not fleet.can_sign
    with (
        hub_for(fleet, [] if watches else chosen, strict=bool(detaching)) as hub,
        connect(fleet, chosen, progress) as session,
    ):
        for each in detaching:
            with each.table.naming():
                served = watches or hub is not None or fleet.settings.blobs is not None
                check_detaching(each.plan.chosen, served=served)
        leaving = {each.given.signed for each in dropped}
        staying = Orders((each for each in orders if each.given.signed not in leaving), own)
        draft, steps = Draft(session, hub, staying, retry=retry), []
        for each in wanted:
            with each.table.naming():
                steps.append((each, draft.add(each.plan, each.name, each.version)))

        kept, notes = pruning.names_to_keep(wanted), list(_notes_on_targets(wanted))
        removals = _removals(session, steps, kept) if prune else {}
        if dropped and any(step.survey.held for _, step in steps):
            notes.append("No standing order is removed while a table is held back.")
            dropped = []
        found = draft.finish(
            (
                change_on(session.peers[device], Entry(name, 0, None), standing)
                for device, names in removals.items()
                for name, standing in names.items()
            ),
            (order_change(Entry(it.model, 0, None), it.target, it.tags) for it in dropped),
            notes,
        )
        emptied = pruning.emptied(removals, kept)
        progress("")
        yield Prepared(session, draft, _reworded(found), steps, own, removals, dropped, emptied)
        tidy_host(session)


def _removals(
    session: Session, steps: Sequence[tuple[Wanted, Step]], kept: Mapping[str, set[str]]
) -> dict[str, dict[str, Standing]]:
    """A model that the file has renamed must stay until the device has installed the new one."""
    behind = set()
    for _, step in steps:
        behind.update(step.survey.names(Action.FAILED, Action.HELD_BACK, Action.WAITING))
        changing, detaches = step.survey.names(*Action.CHANGING), step.plan.pacing.detach
        behind.update(it for it in changing if detaches or not session.peers[it].online)
    spared, removals = Standing(Action.HELD_BACK, SPARED), {}
    for device, peer in session.peers.items():
        removals[device] = {
            name: spared if device in behind and each.action == Action.REMOVE else each
            for name, each in pruning.left_out_on(peer, kept.get(device, ())).items()
        }
    return removals


def _notes_on_targets(wanted: Sequence[Wanted]) -> Iterator[str]:
    covered: dict[str, set[str]] = defaultdict(set)
    for each in wanted:
        covered[each.entry_name].update(device.name for device in each.plan.chosen)
    for each in wanted:
        if missed := [it for it in each.other_targets if it.name not in covered[each.entry_name]]:
            more = f" and {len(missed) - 1:,} more" * (len(missed) > 1)
            yield (
                f"The tags of {each.table} also match {missed[0].name}{more}, but its bundle is "
                f"for {each.plan.target}, so '{each.name}' stays as it is there. Add a table for "
                f'{missed[0].target}, or add target = "{each.plan.target}" if that is meant.'
            )


def _reworded(found: FleetPlan) -> FleetPlan:
    """Call the flags that the plan advises by their keys in the file."""

    def keyed(text: str | None) -> str | None:
        return text and flags_as_keys(text, KEYS)

    return replace(
        found,
        changes=tuple(replace(it, reason=keyed(it.reason)) for it in found.changes),
        unsettled=tuple(replace(it, reason=keyed(it.reason)) for it in found.unsettled),
        comparisons=tuple(
            replace(it, not_compared=keyed(it.not_compared)) for it in found.comparisons
        ),
    )
