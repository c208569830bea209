"""Sends an app's metrics and sampled calls to the agent from a thread, so that no call waits."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import socket
import threading
import time
from pathlib import Path

import msgspec

from sdk.app.metering.marks import Marks
from sdk.app.metering.meter import Meter
from sdk.app.metering.replay import fault_of, pointer_on_probation, pointer_to
from sdk.app.metering.sampler import Copied
from sdk.app.metering.spool import add_to_spool
from sdk.base.background.thread import BackgroundThread
from sdk.base.paths import local_store
from sdk.errors import EdgeError
from sdk.ipc.channel import SUPPORTED, connect, receive, send
from sdk.ipc.memory import anonymous_file, send_sample
from sdk.ipc.messages import FAILURES, Attach, Running, Subject, ToApp, Wanted
from sdk.store.reader import Store

_ROUND_SECONDS = 0.5
_REPLIES = msgspec.json.Decoder(ToApp)


class _Route:
    """The meters of one store, and the connection to its agent while there is one."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.is_local = store.root == local_store()
        self.meters: list[Meter] = []
        self._connection: socket.socket | None = None
        self._sent: tuple[int | None, Attach] | None = None
        self.marks = Marks(store)
        self._takes_samples = False
        self._lock = threading.Lock()

    def running(self) -> tuple[Running, ...]:
        """A meter has no release until all of its version has loaded."""
        used = [each for each in self.meters if not (each.closed or each.replaced)]
        return tuple(sorted({Running(it.subject.model, it.release) for it in used if it.release}))

    def attach(self, note: int | None) -> bool:
        """Connect to the agent if necessary, and return whether one is listening."""
        with self._lock:
            try:
                if self._connection is not None:
                    self._read_replies(self._connection)
                attach = Attach(samples=True, running=self.running())
                if self._connection is None or (note, attach) != self._sent:
                    self._connection = self._connection or connect(self.store)
                    send(self._connection, attach, note)
                    self._sent = note, attach
            except (EdgeError, OSError):
                self.disconnect()
            return self._connection is not None

    def send(self, message: object) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._connection is not None:
                send(self._connection, message)

    def disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection, self._takes_samples = None, False

    def hand_over(self, copied: Copied) -> None:
        if self._takes_samples:
            with self._lock, contextlib.suppress(EdgeError, OSError):
                if self._connection is not None:
                    send_sample(self._connection, *copied)
        # An older agent has no evaluator to try a failed call in.
        elif copied.about.kind in FAILURES and (
            fault := fault_of(self.store, copied.about, copied.feeds)
        ):
            self.send(fault)

    def schedule(self, meter: Meter, seconds: float, calls: int) -> None:
        if self._takes_samples:
            meter.sampler.schedule(seconds, calls)

    def _read_replies(self, connection: socket.socket) -> None:
        """Take what the agent wants, and disconnect if it has closed or refused the connection."""
        try:
            while isinstance(reply := receive(connection, _REPLIES)[0], Wanted):
                self._takes_samples = True
                for meter in self.meters:
                    if meter.subject == reply.subject:
                        meter.sampler.pace.rate = reply.per_second
        except BlockingIOError:
            return
        except (EdgeError, EOFError, OSError):
            pass
        self.disconnect()


class _Exporter(BackgroundThread):
    def __init__(self) -> None:
        self._routes: dict[Path, _Route] = {}
        # The file that `faulthandler` writes to.
        self._note: int | None = None
        super().__init__("edgeship-metrics", _ROUND_SECONDS)

    def add(self, store: Store, meter: Meter, in_process: bool) -> None:
        with self._lock:
            route = self._routes.setdefault(store.root, _Route(store))
            route.meters.append(meter)
            meter.on_probation = pointer_on_probation(store, meter.subject) is not None
            # Attached now, since the very first call may be the one that crashes.
            attached = route.attach(self._note)
            meter.sampler.owed = int(attached)
            if attached and in_process and meter.on_probation:
                self._enable_crash_note()
                route.attach(self._note)
        self._ensure_started()

    def _reset(self) -> None:
        """A forked child shares neither the parent's connections nor its crash note."""
        super()._reset()
        for route in self._routes.values():
            route.disconnect()
            route.marks.hold_only(())
        self._routes = {}
        self._worked_at = time.monotonic()
        if self._note is not None:
            own = anonymous_file()
            os.dup2(own, self._note, inheritable=False)
            os.close(own)

    def _enable_crash_note(self) -> None:
        if self._note is None and not faulthandler.is_enabled():  # The app's own use comes first.
            with contextlib.suppress(OSError):
                self._note = anonymous_file()
                faulthandler.enable(self._note)

    def _work(self, last: bool) -> None:
        """Send each meter's counts. The round at exit covers an app that ends on an error."""
        with self._lock:
            routes = list(self._routes.values())
        seconds, self._worked_at = time.monotonic() - self._worked_at, time.monotonic()
        for route in routes:
            finished = [meter for meter in route.meters if meter.closed]
            if route.is_local:
                route.marks.hold_only(route.running())
            # With no agent, the counts stay in the meters, whose size is fixed.
            if route.attach(self._note):
                for meter in list(route.meters):
                    self._export(route, meter, seconds)
            # The local agent may not run again soon, and `edge status` must show the unchecked
            # calls.
            elif route.is_local:
                for meter in list(route.meters):
                    unsent = meter.guarded and meter.has_counts
                    if unsent and pointer_to(route.store, meter.subject):
                        add_to_spool(route.store, meter.subject, meter.take)
            with self._lock:
                route.meters = [meter for meter in route.meters if meter not in finished]
                if not route.meters:
                    self._routes.pop(route.store.root).disconnect()

    def _export(self, route: _Route, meter: Meter, seconds: float) -> None:
        if (tally := meter.take()) is not None:
            route.send(tally)
            meter.on_probation = pointer_on_probation(route.store, meter.subject) is not None
        for copied in meter.sampler.take():
            route.hand_over(copied)
        route.schedule(meter, seconds, tally.calls if tally else 0)


_exporter = _Exporter()


def start_meter(store: Store, subject: Subject, in_process: bool, guarded: bool) -> Meter | None:
    """Return a meter that reports to the store's agent until it is closed. It needs Linux."""
    if not SUPPORTED:
        return None
    meter = Meter(subject, guarded)
    _exporter.add(store, meter, in_process)
    return meter
