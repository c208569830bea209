"""Builds the part of the device's report that describes each model."""

from __future__ import annotations

from contextlib import suppress
from typing import Iterator, Mapping

from msgspec.structs import replace

from agent.state.ledger import Ledger
from agent.state.ledger_file import read_ledger
from sdk.app.metering.spool import with_spooled
from sdk.base.formats import is_shadow
from sdk.base.states import EntryState
from sdk.bundle.release import ONLY, full_name
from sdk.errors import BundleError, EdgeError
from sdk.protocol.messages import Installed, ReportedModel
from sdk.store.damage import find_damage
from sdk.store.policy import RacePolicy
from sdk.store.race_results import Race
from sdk.store.reader import InstalledVersion, Store


def model_reports(
    store: Store, ledger: Ledger, problems: Mapping[str, str]
) -> dict[str, ReportedModel]:
    return {
        model: _model_report(store, model, ledger, problems.get(model))
        for model in sorted({*ledger.assignments, *store.pointer_names()})
    }


def reports_from_outside(store: Store) -> dict[str, ReportedModel]:
    """Build the reports for a command on the device, whether or not an agent runs."""
    from sdk.ipc.client import read_metrics  # It loads numpy, which the service does without.

    problems = {name: it for name in store.pointer_names() if (it := find_damage(store, name))}
    reports, live = model_reports(store, read_ledger(store), problems), {}
    with suppress(EdgeError):
        live = read_metrics(store)
    for model, report in reports.items():
        if report.active is not None and not is_shadow(model):
            known = live.get(model, report.figures)
            figures = with_spooled(store, model, report.active.version, known)
            reports[model] = replace(report, figures=figures)
    return reports


def abridgements(models: Mapping[str, ReportedModel]) -> Iterator[dict[str, ReportedModel]]:
    """Shorten an oversized report: keep every race only of the newest entry, and then of none."""
    newest = max(models, key=lambda model: models[model].sequence)
    shortest = {
        model: replace(each, active=each.active and _winners_only(each.active), race=None)
        for model, each in models.items()
        if model == newest or each.state != EntryState.REMOVED
    }
    yield {**shortest, newest: models[newest]}
    yield {**shortest, newest: replace(shortest[newest], race=models[newest].race)}


def _model_report(store: Store, model: str, ledger: Ledger, problem: str | None) -> ReportedModel:
    assignment, probation = ledger.assignments.get(model), ledger.trials.get(model)
    state = EntryState.SHADOW if is_shadow(model) else EntryState.ACTIVE
    report = ReportedModel(state=state, problem=problem)
    if assignment is not None:
        report = replace(
            report,
            entry=assignment.signed,
            sequence=assignment.entry.sequence,
            loaded_by_hand=assignment.ticket is not None,
            state=assignment.state,
            reason=assignment.reason,
            bytes_received=assignment.bytes_received,
            detour=assignment.detour,
            race=assignment.race,
            member=assignment.member,
        )
    try:
        pointer = store.pointer(model)
    except BundleError as error:
        return replace(report, problem=problem or str(error))
    if pointer is None:
        return report
    active, previous = pointer.active, pointer.previous
    if probation is not None and probation.version == active.version:
        failing = (
            probation.reason
            and f"{probation.reason} It still serves, with no version to go back to."
        )
        problem = problem or failing or probation.restored
        report = replace(report, figures=probation.metrics())
    return replace(
        report,
        problem=" ".join(filter(None, (problem, _demotions(model, active)))) or None,
        active=replace(_installed(active, races=True), catalog=active.catalog),
        previous=previous and _installed(previous, races=False),
    )


def _demotions(model: str, active: InstalledVersion) -> str | None:
    """Say which variants the audit has demoted. The races have every reason, and this the first."""
    for name, member in active.each_member().items():
        for variant, reason in member.race.demoted.items():
            whose = "" if name == ONLY else f" of {full_name(model, name)}"
            return (
                f"{variant}{whose} was demoted, and {member.race.passing[0].variant} serves in "
                f"its place: {reason}. Add live inputs to --samples, and deploy again."
            )
    return None


def _installed(stored: InstalledVersion, *, races: bool) -> Installed:
    """Describe a version. A single model has its race at the top, with or without side files."""
    members = {
        name: Installed(each.version, race=each.race if races else None)
        for name, each in stored.each_member().items()
    }
    only = members.pop(ONLY, None)
    installed = Installed(stored.version, race=only.race if only else None, members=members)
    return RacePolicy.of(stored).applied_to(installed)


def _winners_only(installed: Installed) -> Installed:
    race = installed.race and Race(installed.race.passing[:1], installed.race.under_load)
    members = {name: _winners_only(each) for name, each in installed.members.items()}
    return replace(installed, race=race, members=members)
