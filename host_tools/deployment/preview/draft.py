"""Gathers deployments into one plan, having checked and packed each as `deploy` would."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

from host_tools.artifacts.blob_store import uses_fleet_broker
from host_tools.connection.hub.client import HubClient
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.deployment import steps
from host_tools.deployment.delivery import state_of
from host_tools.deployment.preview.changes import (
    Action,
    DeviceChange,
    FleetPlan,
    OrderChange,
    active_on,
    change_on,
    order_change,
)
from host_tools.deployment.preview.downloads import Downloads
from host_tools.deployment.preview.orders import Orders
from host_tools.deployment.preview.survey import Survey, has_order, survey
from host_tools.deployment.upload import Shipment, Uploader
from sdk.base.formats import is_shadow, shadow_of
from sdk.base.text import one_line
from sdk.bundle.blob import Blob
from sdk.bundle.compatibility import breaking_release_changes
from sdk.errors import EdgeError, LinkError
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry, Installed


@dataclass(frozen=True)
class Step:
    """One deployment of a plan."""

    # It has only the devices that are sent anything, or that a rollout counts.
    plan: steps.Plan
    entry: Entry
    survey: Survey
    # None if there is nothing to do.
    packed: tuple[Uploader, Shipment] | None


class Draft:
    """Sends nothing. Add a model's deployments before its shadows, which they would end."""

    def __init__(
        self, session: Session, hub: HubClient | None, orders: Orders, *, retry: bool
    ) -> None:
        for peer in session.peers.values():
            if peer.unreachable and uses_fleet_broker(peer.device):  # It would be a guess.
                raise LinkError(peer.unreachable)
            if peer.too_new:
                raise EdgeError(
                    f"A newer edgeship has deployed to '{peer.device.name}'. Upgrade edgeship."
                )
        self._session, self._hub, self._orders, self._retry = session, hub, orders, retry
        self._downloads = Downloads(session, hub)
        self._steps: list[Step] = []
        self._changes: list[DeviceChange] = []
        self._order_changes: list[OrderChange] = []
        # By entry name: the devices that earlier deployments cover, and those that get an entry.
        self._covered: dict[str, set[str]] = defaultdict(set)
        self._signed: dict[str, set[str]] = defaultdict(set)
        # The models that change anywhere, and those whose standing orders do.
        self._busy: set[str] = set()
        self._ordered: set[str] = set()
        self._held: dict[tuple[str, str], str] = {}
        self._hub_has = cache(self._ask_hub)
        self._breaks = cache(self._breaking_changes)

    def add(self, plan: steps.Plan, name: str, version: str, *, check: bool = False) -> Step:
        """Raise if the deployment would be refused. With `check`, even if it changes nothing."""
        entry = plan.policy.applied_to(Entry(plan.entry_name(name), 0, version))
        covered, model = self._covered[entry.model], name if plan.shadow else None
        peers = {key: it for key, it in plan.peers(self._session).items() if key not in covered}
        covered.update(peers)
        found = survey(
            plan,
            peers,
            entry,
            self._orders,
            self._is_served,
            retry=self._retry,
            held=self._held.get((entry.model, version)),
            ended=self._signed[model] if model else (),
        )
        if found.held:
            self._held[entry.model, version] = found.held
        elif model in self._ordered and has_order(plan):
            found = replace(found, needs_order=True)
        live = [
            it.device for key, it in peers.items() if found.devices[key].action != Action.FAILED
        ]
        needed = max(plan.needed - (len(plan.chosen) - len(peers)), 0)
        # Even with no device to serve, the standing order's files must be packed.
        plan = replace(plan, chosen=live or plan.chosen[:1], needed=needed)
        packed = None
        if check or found.has_work or (model in self._busy and not found.held):
            packed = steps.check(plan, self._session, self._hub, name, version)
            self._busy.add(entry.model)
        self._signed[entry.model].update(found.names(*Action.SIGNING))
        if found.needs_order:
            self._ordered.add(entry.model)
            self._order_changes.append(order_change(entry, plan.target, plan.tags))
        self._steps.append(step := Step(plan, entry, found, packed))
        self._changes += (self._change(step, peer) for peer in peers.values())
        return step

    def survey_again(self, step: Step, orders: Orders) -> Survey:
        """Survey a shadow's devices once its model has been deployed, or has failed to be."""
        peers = {name: self._session.peers[name] for name in step.survey.devices}
        return survey(step.plan, peers, step.entry, orders, self._is_served, retry=self._retry)

    def finish(
        self,
        removals: Iterable[DeviceChange] = (),
        dropped: Iterable[OrderChange] = (),
        notes: Iterable[str] = (),
    ) -> FleetPlan:
        found = [*self._changes, *removals]
        changes = tuple(each for each in found if each.action in Action.CHANGING)
        idle = (*Action.CHANGING, Action.UNCHANGED)
        packed = [step.packed for step in self._steps if step.packed]
        notes = (*notes, *(note for uploader, _ in packed for note in uploader.notes))
        notes += tuple(
            f"For '{name}', this goes by what this computer last heard. {peer.unreachable}"
            for name, peer in self._session.peers.items()
            if peer.unreachable
        )
        return FleetPlan(
            changes=changes,
            orders=(*self._order_changes, *dropped),
            bytes_to_send=sum(each.bytes_to_send for each in changes),
            unsettled=tuple(each for each in found if each.action not in idle),
            unchanged=sum(each.action == Action.UNCHANGED for each in found),
            comparisons=tuple(it for _, shipment in packed for it in shipment.comparisons),
            notes=tuple(dict.fromkeys(notes)),
        )

    def _change(self, step: Step, peer: Peer) -> DeviceChange:
        name, entry = peer.device.name, step.entry
        change = change_on(peer, entry, step.survey.devices[name])
        if step.packed is None or change.action not in Action.CHANGING:
            return change
        download = self._downloads.of(peer, entry, step.packed[0].catalog_for(name))
        reasons = [self._warning(peer, entry) or change.reason]
        shadow = None if is_shadow(entry.model) else active_on(peer, shadow_of(entry.model))
        if shadow and shadow.version != entry.version and change.action in Action.SIGNING:
            reasons.append("This ends its shadow.")
        return replace(
            change,
            in_waves=step.survey.in_waves,
            bytes_to_send=download.size,
            at_most=download.at_most,
            reason=" ".join(filter(None, reasons)) or None,
        )

    def _warning(self, peer: Peer, entry: Entry) -> str | None:
        if is_shadow(entry.model):
            return None
        active = active_on(peer, entry.model)
        if active and not entry.allow_interface_change and self._downloads.release(active):
            return self._breaks(active.version, entry.version)
        return None

    def _breaking_changes(self, old: str, new: str) -> str | None:
        before, after = (self._downloads.release(Installed(each)) for each in (old, new))
        if not (before and after and (changes := breaking_release_changes(before, after))):
            return None
        return (
            f"The device will reject it, because it would break apps: {one_line(changes[0])}. If "
            "they are ready, add --allow-interface-change."
        )

    def _is_served(self, peer: Peer, known: VerifiedEntry) -> bool:
        """Whether this command could do nothing more for a device that has a pending entry."""
        store, hub, entry = self._session.fleet.settings.blobs, self._hub, known.entry
        if uses_fleet_broker(peer.device):
            if store is not None:
                if entry.source is None or entry.source.url != store.read_url:
                    return False
                # A device that says why it is stuck may be unable to read the store.
                if not (peer.online and state_of(peer, known)[1]):
                    return True
            if hub and hub.answer and hub.answer.gives_pieces:
                return bool(entry.catalog and self._hub_has(entry.version, entry.catalog))
        return not peer.online

    def _ask_hub(self, version: str, catalog: Blob) -> bool:
        assert self._hub is not None
        with self._session.version_store.staging() as folder:
            try:
                self._hub.download(version, catalog, folder / "catalog")
            except EdgeError:
                return False
        return True
