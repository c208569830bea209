"""`apply`: carries out the plan of a fleet file."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from host_tools.base.paths import PathLike
from host_tools.deployment import delivery, steps
from host_tools.deployment.delivery import DeviceOutcome
from host_tools.deployment.old_agents import explain_old_agent
from host_tools.deployment.preview.changes import Action, FleetPlan
from host_tools.deployment.preview.draft import Step
from host_tools.deployment.preview.orders import Orders
from host_tools.deployment.preview.survey import Survey
from host_tools.deployment.rollback import DEFAULT_TIMEOUT
from host_tools.deployment.rollout.controller import Rollout
from host_tools.fleet.order_store import read_orders
from host_tools.fleet.selection import Confirm, confirm_many
from host_tools.fleet.standing_orders import sign_order
from host_tools.fleet.sync import share
from host_tools.planning import pruning
from host_tools.planning.plan import SPARED, Prepared, prepare
from host_tools.planning.tables import Wanted
from sdk.base.formats import is_shadow, model_of
from sdk.base.progress import Progress, ignore_progress
from sdk.base.states import EntryState
from sdk.bundle.manifest import short
from sdk.errors import EdgeError, InputError
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry


@dataclass(frozen=True)
class AppliedTable:
    # Its place in the file, from 1.
    table: int
    model: str
    version: str
    shadow: bool
    # The devices that did not have the version already.
    devices: tuple[DeviceOutcome, ...]
    # How many did.
    unchanged: int
    # How many of both must have it.
    min_active: int
    rollout: Rollout | None
    # Why the table was not carried out, if it was not.
    error: str | None
    detached: bool = False

    @property
    def refused(self) -> bool:
        """Whether a device has rejected the version, or was rolled back from it."""
        return any(it.state in (EntryState.REJECTED, EntryState.ROLLED_BACK) for it in self.devices)

    @property
    def succeeded(self) -> bool:
        """Whether at least `min_active` devices have the version, and any rollout passed.

        A detached table waits for no device, and so fails once any has refused the version.
        """
        active = self.unchanged + sum(it.state in EntryState.INSTALLED for it in self.devices)
        passed = not self.rollout or self.rollout.state == "passed"
        failed = self.error or (self.detached and self.refused)
        return active >= self.min_active and passed and not failed


@dataclass(frozen=True)
class Pruned:
    model: str
    shadow: bool
    devices: tuple[DeviceOutcome, ...]


@dataclass(frozen=True)
class Applied:
    plan: FleetPlan
    tables: tuple[AppliedTable, ...]
    pruned: tuple[Pruned, ...]
    # Why the broker was not given the standing orders, if it was not.
    unpublished: str | None
    notes: tuple[str, ...]

    @property
    def succeeded(self) -> bool:
        """Whether every table succeeded. An offline device removes a model when it returns."""
        refused = (it.state == EntryState.REJECTED for each in self.pruned for it in each.devices)
        return all(each.succeeded for each in self.tables) and not (
            self.unpublished or any(refused)
        )


def apply(
    file: PathLike,
    *,
    prune: bool = False,
    retry: bool = False,
    confirm: Confirm | bool = False,
    announce: Callable[[FleetPlan], None] = lambda plan: None,
    progress: Progress = ignore_progress,
) -> Applied:
    """Make the fleet run what a fleet file says. Calling this again changes nothing more.

    The whole file is checked first, and `announce` is called with the plan. A table that fails
    after that raises no error, so check `succeeded`. A version that was rejected or rolled back is
    sent again only with `retry`.

    With `prune`, the models, shadows and standing orders that the file leaves out are removed. That
    needs `confirm` if it would leave several devices without any model.
    """
    with prepare(file, progress, prune=prune, retry=retry, dry_run=False) as prepared:
        announce(prepared.plan)
        _confirm(prepared, confirm)
        run = _Run(prepared, progress)
        started = [run.start(wanted, step) for wanted, step in prepared.steps]
        run.share_orders()
        tables = [run.finish(each) for each in started]
        pruned = run.prune(tables)
        run.share_orders()
    notes = (it for _, step in prepared.steps if step.packed for it in step.packed[0].notes)
    new_notes = [each for each in dict.fromkeys(notes) if each not in prepared.plan.notes]
    tables.sort(key=lambda each: each.table)
    return Applied(prepared.plan, tuple(tables), pruned, run.unpublished, (*new_notes, *run.notes))


def _confirm(prepared: Prepared, confirm: Confirm | bool) -> None:
    emptied = prepared.emptied
    if confirm is False and len(emptied) > 1:
        raise InputError(
            f"No table has {emptied[0]} or {len(emptied) - 1:,} more devices, so --prune would "
            "remove all their models. Nothing was changed. Check that the file is whole, and add "
            "--yes to go ahead."
        )
    names = dict.fromkeys(each.device for each in prepared.plan.changes)
    devices = [prepared.session.peers[name].device for name in names]
    confirm_many("Change", devices, confirm or True)


@dataclass
class _Started:
    """A table whose entries are out."""

    wanted: Wanted
    step: Step
    survey: Survey
    began: float = field(default_factory=time.monotonic)
    # The entries to follow, or the outcomes of a rollout, which has followed its own.
    sent: dict[str, VerifiedEntry] = field(default_factory=dict)
    outcomes: list[DeviceOutcome] = field(default_factory=list)
    rollout: Rollout | None = None
    error: str | None = None


class _Run:
    """Starts the tables in turn and follows them afterwards, so that their devices work at once."""

    def __init__(self, prepared: Prepared, progress: Progress) -> None:
        self._prepared, self._session, self._progress = prepared, prepared.session, progress
        self._fleet = prepared.session.fleet
        self._has_new_orders = False
        # By entry name and version: why later tables do not get it.
        self._stopped: dict[tuple[str, str], str] = {}
        self.unpublished: str | None = None
        self.notes: list[str] = []

    def start(self, wanted: Wanted, step: Step) -> _Started:
        started, key = _Started(wanted, step, step.survey), (wanted.entry_name, wanted.version)
        if step.packed and step.plan.shadow:
            orders, own = read_orders(self._fleet), self._prepared.own_orders
            again = self._prepared.draft.survey_again(step, Orders(orders, own))
            needs_order = again.needs_order or step.survey.needs_order
            started.survey = dataclasses.replace(again, needs_order=needs_order)
        if not started.survey.has_work:
            started.error = started.survey.held and f"It is held back. {started.survey.held}"
        elif why := self._stopped.get(key):
            started.error = why
        else:
            try:
                self._send(started)
            except EdgeError as error:
                started.error = str(error)
            if started.error or (started.rollout and started.rollout.state != "passed"):
                self._stopped[key] = f"It is held back, because {wanted.table} did not pass."
        return started

    def _send(self, started: _Started) -> None:
        plan, entry, survey = started.step.plan, started.step.entry, started.survey
        assert started.step.packed is not None
        uploader, shipment = started.step.packed
        steps.upload(plan, uploader)
        uploader.kept.update(survey.names(Action.WAITING))
        started.began = time.monotonic()
        if survey.in_waves:
            deadline = started.began + plan.pacing.timeout
            started.rollout, started.outcomes = steps.roll_out(
                plan, self._session, uploader, shipment, entry, deadline
            )
            return
        for name in survey.names(*Action.SIGNING):
            started.sent[name] = uploader.give(name, entry)
        for name in survey.names(Action.RESUME, Action.WAITING):
            if known := self._session.peers[name].entries.get(entry.model):
                started.sent[name] = uploader.renew(name, known)
        if survey.needs_order:
            whole = replace(entry, catalog=uploader.whole_catalog(started.wanted.version))
            sign_order(self._fleet, whole, plan.target, plan.tags)
            self._has_new_orders = True

    def finish(self, started: _Started) -> AppliedTable:
        plan, wanted, survey = started.step.plan, started.wanted, started.survey
        unchanged = set(survey.names(Action.UNCHANGED))
        try:
            outcomes = started.outcomes or self._follow(started, plan.needed - len(unchanged))
        except EdgeError as error:
            outcomes, started.error = [], started.error or str(error)
        if outcomes:
            release, peers = (
                self._session.version_store.release(wanted.version),
                self._session.peers,
            )
            outcomes = [explain_old_agent(each, peers[each.name], release) for each in outcomes]
        # A rollout may have taken back what a device had, but it has not sent it a second time.
        unchanged -= {each.name for each in outcomes if each.state not in EntryState.INSTALLED}
        found = {each.name: each for each in outcomes}
        others = (name for name in survey.devices if name not in unchanged)
        return AppliedTable(
            table=wanted.table.number,
            model=wanted.name,
            version=short(wanted.version),
            shadow=plan.shadow,
            devices=tuple(found.get(name) or self._untouched(started, name) for name in others),
            unchanged=len(unchanged),
            min_active=plan.needed,
            rollout=started.rollout,
            error=started.error,
            detached=plan.pacing.detach,
        )

    def _follow(self, started: _Started, needed: int) -> list[DeviceOutcome]:
        pacing, sent = started.step.plan.pacing, started.sent
        if not sent:  # Wait for the devices that are at work on an earlier command's entry.
            entries = {
                it: self._session.peers[it].entries for it in started.survey.names(Action.WAITING)
            }
            model = started.step.entry.model
            sent, needed = {it: own[model] for it, own in entries.items() if model in own}, 0
        elif not started.survey.names(*Action.CHANGING):
            needed = 0
        if pacing.detach:
            return delivery.wait_until_published(self._session, sent, pacing.timeout)
        deadline, insist = started.began + pacing.timeout, pacing.insists
        return delivery.follow(
            self._session,
            sent,
            needed,
            deadline,
            self._progress,
            insist=insist,
            since=started.began,
        )

    def _untouched(self, started: _Started, name: str) -> DeviceOutcome:
        """Return the outcome of a device that this command has sent nothing."""
        action, reason = started.survey.devices[name]
        if action != Action.FAILED:
            return DeviceOutcome(name, EntryState.HELD_BACK, started.error or reason)
        peer = self._session.peers[name]
        known = peer.entries.get(started.step.entry.model)
        state = delivery.state_of(peer, known)[0] if known else EntryState.SUPERSEDED
        if known and known.entry.undoes and known.entry.undoes.version == started.wanted.version:
            state = EntryState.ROLLED_BACK
        return DeviceOutcome(name, state, reason)

    def prune(self, tables: Iterable[AppliedTable]) -> tuple[Pruned, ...]:
        """Remove what the file leaves out, except where its replacement is not installed."""
        tables, prepared = list(tables), self._prepared
        outcomes = (it for each in tables for it in each.devices)
        behind = {it.name for it in outcomes if it.state not in EntryState.INSTALLED}
        if any(it.error or (it.rollout and it.rollout.state != "passed") for it in tables):
            if prepared.dropped_orders:
                self.notes.append("No standing order was removed, because a table did not pass.")
        elif prepared.dropped_orders:
            pruning.drop_orders(self._fleet, prepared.dropped_orders, prepared.own_orders)
            self._has_new_orders = True
        return self._remove(behind)

    def _remove(self, spared: Container[str]) -> tuple[Pruned, ...]:
        session = self._session
        sent: dict[str, dict[str, VerifiedEntry]] = defaultdict(dict)
        kept: dict[str, list[DeviceOutcome]] = defaultdict(list)
        for device, names in self._prepared.removals.items():
            for name in (it for it, each in names.items() if each.action != Action.WAITING):
                if device in spared or names[name].action == Action.HELD_BACK:
                    kept[name].append(DeviceOutcome(device, EntryState.HELD_BACK, SPARED))
                else:
                    sent[name][device] = session.assign(session.peers[device], Entry(name, 0, None))
        deadline, pruned = time.monotonic() + DEFAULT_TIMEOUT, []
        for name in sorted({*sent, *kept}):
            outcomes = delivery.follow(session, sent[name], 0, deadline, self._progress)
            pruned.append(Pruned(model_of(name), is_shadow(name), (*outcomes, *kept[name])))
        return tuple(pruned)

    def share_orders(self) -> None:
        if self._has_new_orders:
            self.unpublished, self._has_new_orders = share(self._fleet), False
