"""Finds what a device has done between two of its reports. No I/O.

The agent does this whenever its state changes, and so misses nothing. A host does it for an old
agent, and sees only the difference between the reports that it reads.
"""

from __future__ import annotations

from typing import Final, Iterator, Mapping, Optional, Tuple

from msgspec import Struct

from sdk.base.formats import is_upgrade
from sdk.base.states import EntryState
from sdk.bundle.release import ONLY
from sdk.protocol.entries import claimed_entries
from sdk.protocol.messages import Change, ReportedModel


class ChangeKind:
    """These are plain strings, so that a reader can pass over one that a later release adds."""

    ACTIVATED: Final = "activated"
    # By `edge-agent load`.
    LOADED: Final = "loaded"
    ROLLED_BACK: Final = "rolled_back"
    REMOVED: Final = "removed"
    REJECTED: Final = "rejected"
    DEMOTED: Final = "demoted"
    UPGRADED: Final = "upgraded"

    ALL: Final = (ACTIVATED, LOADED, ROLLED_BACK, REMOVED, REJECTED, DEMOTED, UPGRADED)


_OF_UPGRADES = {
    EntryState.ACTIVE: ChangeKind.UPGRADED,
    EntryState.REJECTED: ChangeKind.REJECTED,
    EntryState.ROLLED_BACK: ChangeKind.ROLLED_BACK,
}


class ModelState(Struct, frozen=True, array_like=True):
    """As much of a model's report as it takes to tell what has changed since."""

    # The entry's sequence, whether a bundle was loaded in its place, and its `EntryState`.
    outcome: Tuple[int, bool, str] = (0, False, "")
    running: Optional[str] = None
    previous: Optional[str] = None
    demoted: Tuple[str, ...] = ()


def model_states(models: Mapping[str, ReportedModel]) -> dict[str, ModelState]:
    return {
        name: ModelState(
            (each.sequence, each.loaded_by_hand, each.state),
            each.active.version if each.active else None,
            each.previous.version if each.previous else None,
            tuple(_demotions(each)),
        )
        for name, each in models.items()
    }


def changes_since(
    before: Mapping[str, ModelState], models: Mapping[str, ReportedModel]
) -> Iterator[Change]:
    for name, new in model_states(models).items():
        old, report = before.get(name, ModelState()), models[name]
        if new == old:
            continue
        entries = claimed_entries(filter(None, [report.entry]))
        asked = None if report.loaded_by_hand else next((it.entry.version for it in entries), None)
        has_ended = new.outcome != old.outcome
        if is_upgrade(name):
            if has_ended and report.state in _OF_UPGRADES:
                yield Change(
                    name, report.sequence, _OF_UPGRADES[report.state], asked, report.reason
                )
            continue
        yield from _switches(name, old, new, report, asked)
        if has_ended and report.state == EntryState.REJECTED:
            yield Change(name, report.sequence, ChangeKind.REJECTED, asked, report.reason)
        for variant, reason in _demotions(report).items():
            if variant not in old.demoted or new.running != old.running:
                why = f"{variant}: {reason}"
                yield Change(name, 0, ChangeKind.DEMOTED, new.running, why, variant)
    for name, old in before.items():
        if old.running and name not in models and not is_upgrade(name):
            yield Change(name, old.outcome[0], ChangeKind.REMOVED, None)


def _switches(
    name: str, old: ModelState, new: ModelState, report: ReportedModel, asked: str | None
) -> Iterator[Change]:
    state, sequence, running = report.state, report.sequence, new.running
    has_moved, has_ended = running != old.running, new.outcome != old.outcome
    is_asked_for = running == asked or (report.loaded_by_hand and state != EntryState.REJECTED)
    if running is None:
        # A device lists an old removal again whenever a host names the model.
        if has_moved or (has_ended and state == EntryState.REMOVED and old != ModelState()):
            yield Change(name, sequence, ChangeKind.REMOVED, None, report.problem)
    elif state == EntryState.ROLLED_BACK and running != asked:
        if has_ended and asked not in (None, old.running):  # It came and went unseen.
            yield Change(name, sequence, ChangeKind.ACTIVATED, asked)
        if has_moved or (has_ended and asked):
            yield Change(name, sequence, ChangeKind.ROLLED_BACK, running, report.reason)
    elif is_asked_for and (has_moved or (has_ended and state in EntryState.INSTALLED)):
        kind = ChangeKind.LOADED if report.loaded_by_hand else ChangeKind.ACTIVATED
        yield Change(name, sequence, kind, running)
    elif has_moved and running == old.previous:
        yield Change(name, sequence, ChangeKind.ROLLED_BACK, running, report.problem)
    elif has_moved:  # A later entry has taken the place of the one that brought it.
        yield Change(name, 0, ChangeKind.ACTIVATED, running)


def _demotions(report: ReportedModel) -> dict[str, str | None]:
    """Return the reason for each demoted variant, which in a release is named `member/variant`."""
    members = report.active.each_member() if report.active else {}
    return {
        variant if name == ONLY else f"{name}/{variant}": reason
        for name, member in members.items()
        for variant, reason in (member.race.demoted if member.race else {}).items()
    }
