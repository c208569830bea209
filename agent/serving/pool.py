"""Starts workers when they are called for, hands them connections, and ends those that hang.

Each loaded model has a worker to itself, except that all models on an Edge TPU share one, since
the device belongs to one process. Every method runs on the desk's thread.
"""

from __future__ import annotations

import contextlib
import logging
import secrets
import selectors
import signal
import socket
import subprocess
import time
from typing import Callable, NamedTuple

import msgspec
from msgspec.structs import replace

from agent.serving.heartbeat import PULSE_SECONDS, Heartbeat
from sdk.base.backoff import Backoff
from sdk.base.process import python_command
from sdk.bundle.manifest import short
from sdk.errors import BusyError, EdgeError, NoAgentError
from sdk.hardware.cpus import allowed_cpus
from sdk.ipc.channel import receive, refuse, send
from sdk.ipc.messages import Open, Subject
from sdk.limits import MAX_CONNECTIONS, MAX_WORKERS
from sdk.runtimes.backends import find_backend
from sdk.store.reader import Store

log = logging.getLogger("edgeship")
_PULSES = msgspec.json.Decoder(Heartbeat)
_EXCLUSIVE = "exclusive"
_START_SECONDS = 60
_WAIT_SECONDS = 20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 10


class Crashed(NamedTuple):
    subject: Subject
    # No input can be at fault, or none can be had to try on the previous version.
    to_blame: bool


class _PendingConnection(NamedTuple):
    connection: socket.socket
    wanted: Open
    # The key of the worker that it is for.
    room: object
    deadline: float


class _Worker:
    def __init__(self, store: Store, call_limit: float, idle_limit: float) -> None:
        self.control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        arguments = (theirs.fileno(), secrets.token_hex(8), store.root, call_limit, idle_limit)
        with theirs, contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self.control)
            self.process = subprocess.Popen(
                python_command("agent.serving.worker", *map(str, arguments)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            cleanup.pop_all()
        self.control.setblocking(False)
        # The version of each model that it was last asked for.
        self.subjects: dict[str, Subject] = {}
        self.pulse = Heartbeat(_START_SECONDS)
        self.deadline = time.monotonic() + _START_SECONDS
        self.hung = False

    def retire(self) -> None:
        with contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_WR)


class Pool:
    def __init__(
        self,
        store: Store,
        selector: selectors.BaseSelector,
        call_limit: float,
        idle_limit: float,
        on_crash: Callable[[Crashed], None],
    ) -> None:
        # While there are any, no worker may have the Edge TPU.
        self.borrowers = 0
        self._store = store
        self._selector = selector
        self._limits = (call_limit, idle_limit)
        self._on_crash = on_crash
        self._workers: dict[object, _Worker] = {}
        self._guests: list[_PendingConnection] = []
        # For each worker that has crashed lately.
        self._backoffs: dict[object, Backoff] = {}

    @property
    def holds_accelerator(self) -> bool:
        return _EXCLUSIVE in self._workers

    @property
    def is_idle(self) -> bool:
        return not self._workers and not self._guests

    def admit(self, connection: socket.socket, wanted: Open) -> None:
        """Take the connection, or raise why not."""
        exclusive = find_backend(wanted.runtime, wanted.provider).exclusive
        self._store.manifest(wanted.subject.version).variant(wanted.variant)
        if len(self._guests) >= MAX_CONNECTIONS:
            raise BusyError(f"{MAX_CONNECTIONS} callers wait for a worker already. Try again.")
        wanted = replace(wanted, threads=min(wanted.threads, allowed_cpus()))
        room = _EXCLUSIVE if exclusive else wanted.key
        self._guests.append(
            _PendingConnection(connection, wanted, room, time.monotonic() + _WAIT_SECONDS)
        )

    def tick(self) -> None:
        now = time.monotonic()
        for room, worker in list(self._workers.items()):
            if worker.process.poll() is not None:
                self._bury(room)
            elif now > worker.deadline and not self._hear(worker):
                worker.hung = True
                worker.process.kill()
            elif self.borrowers and room == _EXCLUSIVE:
                worker.retire()
        self._guests = [guest for guest in self._guests if not self._seat(guest, now)]
        for room, backoff in list(self._backoffs.items()):
            if backoff.is_over(now - _START_SECONDS):
                del self._backoffs[room]

    def close(self) -> None:
        for guest in self._guests:
            refuse(guest.connection, NoAgentError("The agent is stopping. Try again."))
        for worker in self._workers.values():
            worker.retire()
        deadline = time.monotonic() + 5
        for worker in self._workers.values():
            with worker.control, contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(0, deadline - time.monotonic()))
            worker.process.kill()
            worker.process.wait()

    def _seat(self, guest: _PendingConnection, now: float) -> bool:
        """Whether the guest is dealt with."""
        try:
            worker = self._worker_for(guest.room, now)
            # Fails while the worker is leaving; its successor gets the guest.
            send(worker.control, guest.wanted, guest.connection.fileno())
        except (EdgeError, OSError) as obstacle:
            if now < guest.deadline:
                return False
            model = guest.wanted.subject.model
            why = f"No worker took '{model}' within {_WAIT_SECONDS} s: {obstacle}. Try again."
            refuse(guest.connection, BusyError(why))
            return True
        worker.subjects[guest.wanted.subject.model] = guest.wanted.subject
        guest.connection.close()
        return True

    def _worker_for(self, room: object, now: float) -> _Worker:
        if self.borrowers and room == _EXCLUSIVE:
            raise BusyError("the agent is trying a model on the Edge TPU")
        if room not in self._workers:
            if room in self._backoffs and not self._backoffs[room].is_over(now):
                raise BusyError("its worker keeps crashing")
            if len(self._workers) >= MAX_WORKERS:
                raise BusyError(f"the agent runs {len(self._workers)} workers already")
            worker = self._workers[room] = _Worker(self._store, *self._limits)
            self._selector.register(
                worker.control, selectors.EVENT_READ, lambda: self._hear(worker)
            )
        return self._workers[room]

    def _hear(self, worker: _Worker) -> bool:
        """Take its pulses. Whether it is then within its time."""
        try:
            while True:
                worker.pulse, _ = receive(worker.control, _PULSES)
                worker.deadline = time.monotonic() + worker.pulse.within + 2 * PULSE_SECONDS
        except BlockingIOError:
            pass
        except (EOFError, OSError):
            with contextlib.suppress(KeyError):
                self._selector.unregister(worker.control)
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(0.05)  # So that its successor need not wait for the next tick.
        return time.monotonic() <= worker.deadline

    def _bury(self, room: object) -> None:
        worker = self._workers.pop(room)
        self._hear(worker)
        with worker.control, contextlib.suppress(KeyError):
            self._selector.unregister(worker.control)
        if (status := worker.process.returncode) == 0:
            return
        how = f"exited with status {status}"
        with contextlib.suppress(ValueError):
            how = "hung" if worker.hung else f"ended with {signal.Signals(-status).name}"
        for subject in worker.subjects.values():
            log.warning("The worker of '%s' %s %s.", subject.model, short(subject.version), how)
            self._on_crash(Crashed(subject, subject == worker.pulse.loading))
        self._backoffs.setdefault(room, Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS))
        self._backoffs[room].begin(time.monotonic(), reset=worker.pulse.proven)
