"""Sends an app's metrics to the agent from a background thread, so that no call waits for it."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import socket
import threading
import time
from pathlib import Path

from sdk.app.metering.meter import Meter
from sdk.app.metering.replay import works_on
from sdk.app.metering.spool import add_to_spool
from sdk.base.background.thread import BackgroundThread
from sdk.base.paths import local_store
from sdk.base.states import Health
from sdk.errors import EdgeError
from sdk.ipc.channel import SUPPORTED, connect, send
from sdk.ipc.memory import anonymous_file
from sdk.ipc.messages import Attach, Fault, Subject
from sdk.store.reader import Pointer, Store

_ROUND_SECONDS = 0.5
# Replays get at most a fifth of the time.
_REST_FACTOR, _LONGEST_REST_SECONDS = 4, 30


class _Route:
    """The meters of one store, and the connection to its agent while there is one."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.is_local = store.root == local_store()
        self.meters: list[Meter] = []
        self._connection: socket.socket | None = None
        self._note_sent: int | None = None
        self._lock = threading.Lock()

    def attach(self, note: int | None) -> bool:
        """Connect to the agent if necessary, and return whether one is listening."""
        with self._lock:
            try:
                if self._connection is not None and _is_closed(self._connection):
                    self.disconnect()
                if self._connection is None or note != self._note_sent:
                    self._connection = self._connection or connect(self.store)
                    send(self._connection, Attach(), note)
                    self._note_sent = note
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
            self._connection = None

    def pointer_to(self, subject: Subject) -> Pointer | None:
        try:
            pointer = self.store.pointer(subject.model)
        except (EdgeError, OSError):
            return None
        return pointer if pointer and pointer.active.version == subject.version else None

    def pointer_on_probation(self, subject: Subject) -> Pointer | None:
        pointer = self.pointer_to(subject)
        return pointer if pointer and pointer.health == Health.PROBATION else None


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
            meter.on_probation = route.pointer_on_probation(meter.subject) is not None
            # Attached now, since the very first call may be the one that crashes.
            if route.attach(self._note) and in_process and meter.on_probation:
                self._enable_crash_note()
                route.attach(self._note)
        self._ensure_started()

    def _reset(self) -> None:
        """A forked child shares neither the parent's connections nor its crash note."""
        super()._reset()
        for route in self._routes.values():
            route.disconnect()
        self._routes = {}
        self._rest_until = 0.0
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
        for route in routes:
            finished = [meter for meter in route.meters if meter.closed]
            # With no agent, the counts stay in the meters, whose size is fixed.
            if route.attach(self._note):
                for meter in list(route.meters):
                    if (tally := meter.take()) is not None:
                        route.send(tally)
                    if tally is not None or meter.suspects:
                        self._replay_suspects(route, meter, hurry=last or meter.closed)
            # The local agent may not run again soon, and `edge status` must show the unchecked
            # calls.
            elif route.is_local:
                for meter in list(route.meters):
                    if meter.guarded and meter.has_counts and route.pointer_to(meter.subject):
                        add_to_spool(route.store, meter.subject.model, meter.take)
            with self._lock:
                route.meters = [meter for meter in route.meters if meter not in finished]
                if not route.meters:
                    self._routes.pop(route.store.root).disconnect()

    def _replay_suspects(self, route: _Route, meter: Meter, hurry: bool) -> None:
        """Report as faults the failed calls that the previous version can answer."""
        pointer = route.pointer_on_probation(meter.subject)
        meter.on_probation = pointer is not None
        began = time.monotonic()
        if pointer is None:
            meter.suspects.clear()
        elif meter.suspects and (hurry or began >= self._rest_until):
            previous = route.store.rollback_target(pointer)
            suspects, meter.suspects = meter.suspects, []
            for suspect in suspects:
                # With no version to compare with, an error may be the input's fault.
                if previous is None:
                    counts = suspect.kind != "error"
                else:
                    counts = works_on(route.store, meter.subject.model, previous, suspect)
                if counts:
                    route.send(Fault(meter.subject, suspect.kind, suspect.worker))
            now = time.monotonic()
            self._rest_until = now + min(_REST_FACTOR * (now - began), _LONGEST_REST_SECONDS)


def _is_closed(connection: socket.socket) -> bool:
    """Return whether the agent has closed or refused the connection. It writes only to refuse."""
    try:
        connection.recv(1)
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True


_exporter = _Exporter()


def start_meter(store: Store, subject: Subject, in_process: bool, guarded: bool) -> Meter | None:
    """Return a meter that reports to the store's agent until it is closed. It needs Linux."""
    if not SUPPORTED:
        return None
    meter = Meter(subject, guarded)
    _exporter.add(store, meter, in_process)
    return meter
