"""Spools an app's metrics in the local device's store, whose agent runs only during commands.

Each member has one file, which holds one `Tally`. It is not flushed: a power cut may cost counts.
"""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from pathlib import Path
from typing import IO, Any, Callable, Iterator

import msgspec
from msgspec.structs import replace

from sdk.base.locks import try_lock
from sdk.base.states import Health
from sdk.ipc.messages import Subject, Tally
from sdk.limits import MAX_SOCKET_MESSAGE_BYTES
from sdk.metrics import Figures, percentile_ms
from sdk.store.reader import Store

_COUNTS = ("refused", "errors", "checked", "nans", "unchecked_calls", "unguarded_calls")
_LOCK_SECONDS = 0.2


def add_to_spool(store: Store, subject: Subject, take: Callable[[], Tally | None]) -> None:
    """Add the result of `take` to the spool. If the file cannot be locked, nothing is taken."""
    path = store.socket.with_name(f"{subject.name.replace('/', '+')}.tally")
    with contextlib.suppress(OSError), _locked(path) as file:
        if (new := take()) is not None:
            old = _read(file)
            file.truncate(0)
            file.write(msgspec.json.encode(_sum(old, new) if old else new))


def with_spooled(store: Store, model: str, version: str, known: Figures | None) -> Figures | None:
    """Return `known`, the agent's last metrics for a version, plus the calls spooled since."""
    for tally in spooled_tallies(store, take=False):
        subject = tally.subject
        if subject.model == model and (tally.release or subject.version).startswith(version):
            known = _plus(known or Figures(version=version, health=Health.PROBATION), tally)
            if subject.member:
                empty = Figures(version=subject.version, health=known.health)
                own = _plus(known.members.get(subject.member, empty), tally)
                known = replace(known, members={**known.members, subject.member: own})
    return known


def _plus(known: Figures, tally: Tally) -> Figures:
    changes: dict[str, Any] = {
        name: getattr(known, name) + getattr(tally, name) for name in _COUNTS
    }
    if tally.latencies:
        changes.update({f"p{n}_ms": percentile_ms(tally.latencies, n / 100) for n in (50, 95, 99)})
    if tally.unchecked_calls > known.unchecked_calls:
        changes.update(unchecked_reason=tally.unchecked_reason)
    return replace(known, calls=known.calls + tally.calls, **changes)


def spooled_tallies(store: Store, *, take: bool) -> list[Tally]:
    tallies = []
    for path in _filled(store):
        with contextlib.suppress(OSError), _locked(path) as file:
            tallies.append(_read(file))
            if take:
                file.truncate(0)
    return [tally for tally in tallies if tally is not None]


def _filled(store: Store) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        yield from (path for path in store.socket.parent.glob("*.tally") if path.stat().st_size)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[IO[bytes]]:
    import fcntl

    with path.open("a+b", buffering=0) as file:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not try_lock(file):
            if time.monotonic() >= deadline:
                raise BlockingIOError(f"{path} is in use")
            time.sleep(0.005)
        try:
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A child that was forked meanwhile would keep it.


def _read(file: IO[bytes]) -> Tally | None:
    file.seek(0)
    try:
        return msgspec.json.decode(file.read(MAX_SOCKET_MESSAGE_BYTES), type=Tally)
    except (msgspec.DecodeError, ValueError):
        return None


def _sum(old: Tally, new: Tally) -> Tally:
    if (old.subject, old.release) != (new.subject, new.release):
        return new
    return replace(
        max(new, old, key=lambda tally: tally.unchecked_calls),
        latencies=dict(Counter(old.latencies) + Counter(new.latencies)),
        **{name: getattr(old, name) + getattr(new, name) for name in _COUNTS},
    )
