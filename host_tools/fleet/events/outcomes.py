"""Makes events of a device's signed reports, and dates them by this computer's clock.

A device has no clock to trust, so it notes its uptime at each change. A message that was made just
now tells which time one uptime stands for. Without one, a change is only known to lie between the
last moment at which it had not happened and the moment at which it was read.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from host_tools.fleet.devices import Device
from host_tools.fleet.events.log import EventLog, Record
from host_tools.fleet.events.requests import stored_sequence
from host_tools.fleet.events.types import Action
from sdk.base.formats import AGENT, is_digest, is_name, is_upgrade, model_of
from sdk.base.text import one_line
from sdk.limits import MAX_LISTED_REMOVALS, MAX_MODELS_PER_DEVICE, MAX_REPORTED_CHANGES
from sdk.protocol.changes import ChangeKind, ModelState, changes_since, model_states
from sdk.protocol.messages import Change, Report

# A device holds a report back for up to this long.
_LAG_MS = 2000
# By how much a cheap oscillator may run fast or slow.
_DRIFT = 1e-4
_LONGEST_UPTIME = 10**10
_MOST_NAMES = 2 * MAX_MODELS_PER_DEVICE + MAX_LISTED_REMOVALS


class Clock(Struct, frozen=True, array_like=True):
    """In this start of the agent, the device's `uptime` in seconds stood for `time`."""

    start: int
    uptime: float
    time: int

    def at(self, uptime: float) -> int:
        return self.time + round(1000 * _sane(uptime - self.uptime))


class Sighting(NamedTuple):
    """A report, as a host had it at `time`."""

    report: Report
    time: int
    # True if the device had just made it, or has just said that it is its last.
    is_current: bool = False
    clock: Clock | None = None


class _Memory(Struct, frozen=True):
    """What the device's last report said."""

    key: str = ""
    counter: tuple[int, int] = (0, 0)
    states: dict[str, ModelState] = {}
    series: str | None = None
    count: int = 0
    clock: Clock | None = None
    # The last time at which that report was known to be current, or 0.
    current_at: int = 0
    installation: str | None = None


def take_report(log: EventLog, device: Device, sighting: Sighting) -> None:
    """Record what the report adds. Another command may have recorded it, or a later one."""
    report, last = sighting.report, _recall(log, device)
    if last.key != device.key:  # It has been enrolled again, and may still have its models.
        last = replace(last, counter=(0, 0), clock=None)
    series = _series_of(report)
    # Only a device that has lost its store counts from zero again. Within one start of the agent,
    # a lower count means that this command has fallen behind another.
    is_same_start = (report.counter[0], series) == (last.counter[0], last.series)
    is_new = sighting.is_current and sighting.time > last.current_at + _LAG_MS
    if report.counter < last.counter and (is_same_start or not is_new):
        return
    if report.counter == last.counter and not (sighting.is_current or sighting.clock):
        return
    if series != last.series:
        last = replace(last, count=0, clock=None)
    models = dict(list(report.models.items())[:_MOST_NAMES])
    report = replace(report, models={name: it for name, it in models.items() if _is_known(name)})
    _Reading(log, device.name, last, sighting._replace(report=report)).record()
    memory = _Memory(
        device.key,
        report.counter,
        model_states(report.models),
        series,
        report.changes.count if report.changes else 0,
        sighting.clock or last.clock,
        sighting.time if sighting.is_current else last.current_at,
        _installation(report),
    )
    stored = msgspec.json.encode(memory)
    log.keep_memory(device.name, stored, memory.current_at, keeps_record=series is not None)


class _Reading:
    def __init__(self, log: EventLog, device: str, last: _Memory, sighting: Sighting) -> None:
        self._log, self._device, self._last, self._sighting = log, device, last, sighting
        self._report = sighting.report
        self._not_before = max(0, min(last.current_at - _LAG_MS, sighting.time))

    def record(self) -> None:
        numbered = self._numbered()
        new = [self._record(change, n) for n, change in numbered if n > self._last.count]
        if self._has_better_clock():
            for number, change in numbered:
                if number <= self._last.count:
                    self._log.narrow(self._record(change, number, is_new=False))
        told = set(map(_subject, new))
        found = filter(_is_sound, changes_since(self._last.states, self._report.models))
        untold = [each for each in map(self._record, found) if _subject(each) not in told]
        # What a device's own record leaves out happened before all that it has.
        ends = {each.name: each.time for each in reversed(new)}
        earlier = [_until(it, ends[it.name]) for it in untold if self._was_dropped(it, ends)]
        later = [it for it in untold if not self._was_dropped(it, ends)]
        records = [*self._gaps(numbered, new), *earlier, *new, *later, *self._installed()]
        self._log.add(records, are_latest=True)
        self._log.add(self._repeats(records))

    def _numbered(self) -> list[tuple[int, Change]]:
        if (changes := self._report.changes) is None:
            return []
        latest = changes.latest[-MAX_REPORTED_CHANGES:]
        numbered = enumerate(latest, changes.count - len(latest) + 1)
        return [(number, change) for number, change in numbered if _is_sound(change)]

    def _was_dropped(self, record: Record, ends: dict[str, int]) -> bool:
        state = self._report.models.get(record.name)
        runs = state.active.version if state and state.active else None
        return record.name in ends and record.action in Action.SWITCHES and record.version != runs

    def _has_better_clock(self) -> bool:
        new, old = self._sighting.clock, self._last.clock
        if new is None or old is None or old.start != new.start:
            return new is not None
        return new.time < old.at(new.uptime) - _LAG_MS  # The last one's message had been delayed.

    def _record(self, change: Change, number: int = 0, *, is_new: bool = True) -> Record:
        """`number` is the change's in the device's own record, if it comes from there."""
        earliest, latest = self._bounds(change, self._not_before if is_new else 0)
        mark, reason = one_line(change.variant), change.reason
        # Bundles that are loaded by hand all have the sequence of the last entry.
        is_refused_bundle = change.kind == ChangeKind.REJECTED and change.version is None
        if number and (change.kind == ChangeKind.LOADED or is_refused_bundle):
            mark = f"{self._series}.{number}"
        state = self._report.models.get(change.model)
        whole = state.reason if state and state.sequence == change.sequence else None
        if reason and whole and whole.startswith(reason.removesuffix("...")):
            reason = whole
        return Record(
            self._device,
            change.model,
            stored_sequence(change.sequence),
            change.kind,
            change.version,
            latest,
            earliest,
            mark,
            reason=reason and one_line(reason),
        )

    @property
    def _series(self) -> str:
        return one_line((_series_of(self._report) or "")[:16])

    def _bounds(self, change: Change, earliest: int) -> tuple[int, int]:
        """Return the earliest and the latest time at which the change can have happened."""
        report, latest = self._report, self._sighting.time
        is_of_this_start = change.start == report.counter[0] and change.seconds is not None
        # A change with no uptime in this start of the agent came before that start.
        seconds = (change.seconds or 0) if is_of_this_start else 0
        if change.start and report.uptime is not None:
            latest -= max(0, round(1000 * _sane(report.uptime - seconds)))
            if (clock := self._sighting.clock) and clock.start == report.counter[0]:
                latest = min(latest, clock.at(seconds))
        if change.seconds is not None:
            for clock in filter(None, (self._sighting.clock, self._last.clock)):
                if clock.start == change.start:
                    latest = min(latest, clock.at(change.seconds))
                    drift = round(_DRIFT * abs(clock.at(change.seconds) - clock.time))
                    if latest < earliest:  # No report can say what the last one lacked.
                        return earliest, self._sighting.time
                    return max(earliest, latest - drift), latest
        latest = max(latest, earliest)
        return (max(earliest, change.sequence) if change.sequence <= latest else earliest), latest

    def _gaps(self, numbered: list[tuple[int, Change]], new: list[Record]) -> Iterator[Record]:
        last = self._last
        if not last.series:
            return
        if last.series != _series_of(self._report):
            reason = "It lost its store or was replaced, so its last changes may not be on record."
        elif new and (missed := numbered[0][0] - last.count - 1) > 0:
            reason = (
                f"{missed} of its changes are not on record. A device remembers its last "
                f"{MAX_REPORTED_CHANGES}, and nothing listened in between."
            )
        else:
            return
        times = new[0].time if new else self._sighting.time, self._not_before
        mark = f"{one_line(last.series[:16])}.{last.count}"
        yield Record(self._device, AGENT, 0, Action.MISSED, None, *times, mark, reason=reason)

    def _installed(self) -> Iterator[Record]:
        """An agent that was installed over ssh has no entry, and shows only in the report."""
        installation = _installation(self._report)
        if self._last.installation not in (None, installation):
            times = self._sighting.time, self._not_before
            reason = one_line(f"Agent {self._report.agent} was installed on the device.")
            yield Record(
                self._device, AGENT, 0, Action.UPGRADED, None, *times, installation, reason=reason
            )

    def _repeats(self, records: list[Record]) -> Iterator[Record]:
        """Yield the switches that passed for known ones, as when a lost store is filled again."""
        last = {each.name: each for each in records if each.action in Action.SWITCHES}
        for name, record in last.items():
            if not is_upgrade(name) and self._log.running(self._device, name) != record.version:
                time = self._sighting.time
                after = min(max(self._not_before, self._log.switched_at(self._device, name)), time)
                yield replace(record, mark=str(time), time=time, earliest=after)


def _recall(log: EventLog, device: Device) -> _Memory:
    with suppress(msgspec.DecodeError):  # A damaged row is as good as none.
        return msgspec.json.decode(log.memory(device.name) or b"{}", type=_Memory)
    return _Memory()


def _series_of(report: Report) -> str | None:
    return report.changes.series if report.changes else None


def _installation(report: Report) -> str:
    return one_line(report.platform.installation if report.platform else report.agent)


def _subject(record: Record) -> tuple[str, str, str | None, str]:
    if record.action in Action.SWITCHES:
        return record.name, "", record.version, ""
    return record.name, record.action, record.version, record.mark


def _until(record: Record, time: int) -> Record:
    return replace(record, time=min(record.time, time), earliest=min(record.earliest, time))


def _is_known(name: str) -> bool:
    return is_name(model_of(name)) or is_upgrade(name)


def _is_sound(change: Change) -> bool:
    """A device may say anything, but never that a key asked for something."""
    has_version = change.version is None or is_digest(change.version)
    return change.kind in ChangeKind.ALL and _is_known(change.model) and has_version


def _sane(seconds: float) -> float:
    return max(-_LONGEST_UPTIME, min(seconds, _LONGEST_UPTIME))
