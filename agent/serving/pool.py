"""Starts workers when they are called for, hands them connections, and ends those that hang.

Each loaded model has a worker to itself, except that all models on an Edge TPU share one, since
the device belongs to one process. Every method runs on the listener's thread.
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

from agent.serving.heartbeat import HEARTBEAT_SECONDS, Heartbeat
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
_HEARTBEATS = msgspec.json.Decoder(Heartbeat)
_EXCLUSIVE = "exclusive"
_START_SECONDS = 60
_WAIT_SECONDS = 20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 10


class Crashed(NamedTuple):
    subject: Subject
    # True if the crash counts against this version without a replay, because it happened during
    # loading, or because there is no input to replay on the previous version.
    to_blame: bool


class _PendingConnection(NamedTuple):
    connection: socket.socket
    wanted: Open
    # Identifies the worker that will serve the connection.
    worker_key: object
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
        self.heartbeat = Heartbeat(_START_SECONDS)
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
        # The number of jobs that need the Edge TPU. No worker may hold it meanwhile.
        self.borrowers = 0
        self._store = store
        self._selector = selector
        self._limits = (call_limit, idle_limit)
        self._on_crash = on_crash
        self._workers: dict[object, _Worker] = {}
        self._pending: list[_PendingConnection] = []
        # The restart delay of each worker that has crashed lately.
        self._backoffs: dict[object, Backoff] = {}

    @property
    def holds_accelerator(self) -> bool:
        return _EXCLUSIVE in self._workers

    @property
    def is_idle(self) -> bool:
        return not self._workers and not self._pending

    def admit(self, connection: socket.socket, wanted: Open) -> None:
        """Queue the connection for a worker, or raise if it cannot be served."""
        exclusive = find_backend(wanted.runtime, wanted.provider).exclusive
        self._store.manifest(wanted.subject.version).variant(wanted.variant)
        if len(self._pending) >= MAX_CONNECTIONS:
            raise BusyError(f"{MAX_CONNECTIONS} callers wait for a worker already. Try again.")
        wanted = replace(wanted, threads=min(wanted.threads, allowed_cpus()))
        worker_key = _EXCLUSIVE if exclusive else wanted.key
        self._pending.append(
            _PendingConnection(connection, wanted, worker_key, time.monotonic() + _WAIT_SECONDS)
        )

    def tick(self) -> None:
        now = time.monotonic()
        for worker_key, worker in list(self._workers.items()):
            if worker.process.poll() is not None:
                self._reap(worker_key)
            elif now > worker.deadline and not self._read_heartbeats(worker):
                worker.hung = True
                worker.process.kill()
            elif self.borrowers and worker_key == _EXCLUSIVE:
                worker.retire()
        self._pending = [pending for pending in self._pending if not self._hand_over(pending, now)]
        for worker_key, backoff in list(self._backoffs.items()):
            if backoff.is_over(now - _START_SECONDS):
                del self._backoffs[worker_key]

    def close(self) -> None:
        for pending in self._pending:
            refuse(pending.connection, NoAgentError("The agent is stopping. Try again."))
        for worker in self._workers.values():
            worker.retire()
        deadline = time.monotonic() + 5
        for worker in self._workers.values():
            with worker.control, contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(0, deadline - time.monotonic()))
            worker.process.kill()
            worker.process.wait()

    def _hand_over(self, pending: _PendingConnection, now: float) -> bool:
        """Hand the connection to its worker. Return False if it must go on waiting."""
        try:
            worker = self._worker_for(pending.worker_key, now)
            # This fails while the worker is exiting, and the next worker gets the connection.
            send(worker.control, pending.wanted, pending.connection.fileno())
        except (EdgeError, OSError) as error:
            if now < pending.deadline:
                return False
            model = pending.wanted.subject.name
            why = f"No worker took '{model}' within {_WAIT_SECONDS} s: {error}. Try again."
            refuse(pending.connection, BusyError(why))
            return True
        worker.subjects[pending.wanted.subject.name] = pending.wanted.subject
        pending.connection.close()
        return True

    def _worker_for(self, worker_key: object, now: float) -> _Worker:
        if self.borrowers and worker_key == _EXCLUSIVE:
            raise BusyError("the agent is trying a model on the Edge TPU")
        if worker_key not in self._workers:
            if worker_key in self._backoffs and not self._backoffs[worker_key].is_over(now):
                raise BusyError("its worker keeps crashing")
            if len(self._workers) >= MAX_WORKERS:
                raise BusyError(f"the agent runs {len(self._workers)} workers already")
            worker = self._workers[worker_key] = _Worker(self._store, *self._limits)
            self._selector.register(
                worker.control, selectors.EVENT_READ, lambda: self._read_heartbeats(worker)
            )
        return self._workers[worker_key]

    def _read_heartbeats(self, worker: _Worker) -> bool:
        """Read the worker's heartbeats, and return whether it is within its deadline."""
        try:
            while True:
                worker.heartbeat, _ = receive(worker.control, _HEARTBEATS)
                worker.deadline = time.monotonic() + worker.heartbeat.within + 2 * HEARTBEAT_SECONDS
        except BlockingIOError:
            pass
        except (EOFError, OSError):
            with contextlib.suppress(KeyError):
                self._selector.unregister(worker.control)
            with contextlib.suppress(subprocess.TimeoutExpired):
                # Waiting here lets the next worker start without waiting for a tick.
                worker.process.wait(0.05)
        return time.monotonic() <= worker.deadline

    def _reap(self, worker_key: object) -> None:
        worker = self._workers.pop(worker_key)
        self._read_heartbeats(worker)
        with worker.control, contextlib.suppress(KeyError):
            self._selector.unregister(worker.control)
        if (status := worker.process.returncode) == 0:
            return
        how = f"exited with status {status}"
        with contextlib.suppress(ValueError):
            how = "hung" if worker.hung else f"ended with {signal.Signals(-status).name}"
        for subject in worker.subjects.values():
            log.warning("The worker of '%s' %s %s.", subject.name, short(subject.version), how)
            self._on_crash(Crashed(subject, subject == worker.heartbeat.loading))
        self._backoffs.setdefault(worker_key, Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS))
        self._backoffs[worker_key].begin(time.monotonic(), reset=worker.heartbeat.proven)
