"""Decides what one deployment means for each of its devices, and for its standing order."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from host_tools.connection.session.peer import Peer
from host_tools.deployment.preview.changes import Action, Standing, standing_of
from host_tools.deployment.preview.orders import Orders
from host_tools.deployment.rollback_plan import asks_for
from host_tools.deployment.rollout.membership import Membership
from host_tools.deployment.steps import Plan
from sdk.base.paths import LOCAL_DEVICE
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry


@dataclass(frozen=True)
class Survey:
    devices: Mapping[str, Standing]
    # True if a standing order has to be signed.
    needs_order: bool = False
    # True if a rollout has to be run, or resumed.
    in_waves: bool = False
    # Why the version goes to no further device, if it does not.
    held: str | None = None

    @property
    def has_work(self) -> bool:
        return self.needs_order or bool(self.names(*Action.CHANGING))

    def names(self, *actions: str) -> list[str]:
        return [name for name, each in self.devices.items() if each.action in actions]


def has_order(plan: Plan) -> bool:
    """Whether the deployment reaches devices that join later."""
    return not plan.named and plan.target != LOCAL_DEVICE


def survey(
    plan: Plan,
    peers: Mapping[str, Peer],
    wanted: Entry,
    orders: Orders,
    is_served: Callable[[Peer, VerifiedEntry], bool],
    *,
    retry: bool,
    held: str | None = None,
    ended: Container[str] = (),
) -> Survey:
    """`held` is an earlier table's reason to stop. On the `ended` devices, the shadow ends."""
    devices = {}
    for name, peer in peers.items():
        found = Standing(Action.INSTALL) if name in ended else standing_of(peer, wanted)
        if found.action == Action.FAILED and retry:
            found = found._replace(action=Action.RETRY)
        elif found.action == Action.WAITING and (
            retry or not is_served(peer, peer.entries[wanted.model])
        ):
            found = found._replace(action=Action.RESUME)
        devices[name] = found
    needs_order = has_order(plan) and not orders.give(wanted, plan.target, plan.tags)
    actions = {each.action for each in devices.values()}

    membership = Membership(peers, wanted, plan.selection)
    members = membership.members if plan.pacing.staged else {}
    # The standing order is signed only once the canaries have passed.
    has_passed = any(each.entry.wave and each.entry.wave.last for each in members.values()) or (
        has_order(plan) and not needs_order and Action.UNCHANGED in actions
    )
    is_unfinished = bool(members) and not has_passed
    rollout = membership.id if plan.pacing.staged else None
    if not (retry or is_unfinished):
        undone = {
            name: Standing(Action.FAILED, why)
            for name, peer in peers.items()
            if (why := _why_undone(peer, wanted, rollout))
        }
        if undone:
            devices, held = devices | undone, held or f"It was rolled back on {min(undone)}."
    if held:
        spared = (name for name, each in devices.items() if each.action in Action.CHANGING)
        return Survey(devices | dict.fromkeys(spared, Standing(Action.HELD_BACK, held)), held=held)
    if is_unfinished:
        resumed = Standing(Action.RESUME, "It is a canary of a rollout that has not finished.")
        devices |= dict.fromkeys(members, resumed)
    is_new = plan.pacing.staged and not has_passed and not actions.isdisjoint(Action.SIGNING)
    return Survey(devices, needs_order, in_waves=is_unfinished or bool(is_new))


def _why_undone(peer: Peer, wanted: Entry, rollout: str | None) -> str | None:
    """Say who took this version back from the device, if that was its last change."""
    entry = known.entry if (known := peer.entries.get(wanted.model)) else None
    if not (entry and entry.undoes and entry.undoes.version == wanted.version):
        return None
    if asks_for(entry, wanted):  # What was taken back was a change of options.
        return None
    if entry.wave is None or not entry.wave.stopped:
        return "`edge rollback` took it back."
    # With other options or devices it is another rollout, whose own canaries may judge it.
    is_another = rollout not in (None, entry.wave.rollout)
    return None if is_another else f"Its rollout was stopped. {entry.wave.stopped}"
