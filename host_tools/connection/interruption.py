"""Says what becomes of the entries that an interrupted command has given to devices."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from host_tools.connection.session.session import Session
from sdk.base.formats import is_shadow, is_upgrade, model_of
from sdk.base.states import EntryState
from sdk.bundle.manifest import short
from sdk.protocol.messages import Entry

_NAMED_DEVICES = 3


@contextmanager
def explaining_interrupt(session: Session) -> Iterator[None]:
    """Add notes to a `KeyboardInterrupt`. The command line and a traceback both show them."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        for note in _notes(session):
            interrupt.add_note(note)
        raise


def _notes(session: Session) -> list[str]:
    devices, advice = defaultdict(list), dict[str, None]()
    for (name, model), assigned in session.assigned.items():
        report = session.peers[name].model(model)
        state = report.state if report and report.entry == assigned.signed else EntryState.PENDING
        devices[_title(assigned.entry), state].append(name)
        if (
            state in (EntryState.PENDING, *EntryState.INSTALLED)
            and assigned.entry.version
            and not (assigned.entry.undoes or is_upgrade(model))
        ):
            arguments = model_of(model) + " --shadow" * is_shadow(model)
            advice[f"`edge rollback {arguments}` takes it back."] = None
    notes = [
        _sentence(title, state, _names_or_count(names)) for (title, state), names in devices.items()
    ]
    if any(state == EntryState.PENDING for _, state in devices):
        notes.append("`edge status` shows how it ends, and the same command finishes it.")
    return [*notes, *advice]


def _title(entry: Entry) -> str:
    if is_upgrade(entry.model):
        return f"The upgrade to agent {entry.agent}" if entry.version else "The end of an upgrade"
    if entry.version is None:
        return f"The removal of '{entry.model}'"
    what = "The rollback to" if entry.undoes else "The deployment of"
    return f"{what} '{entry.model}' {short(entry.version)}"


def _sentence(title: str, state: str, where: str) -> str:
    if state == EntryState.PENDING:
        return f"{title} is not cancelled, and may still take effect on {where}."
    if state in EntryState.DONE:
        return f"{title} is done on {where}."
    return f"{title} did not take effect on {where}."


def _names_or_count(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= _NAMED_DEVICES else f"{len(names):,} devices"
