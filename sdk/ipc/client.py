"""The app's end of shared serving: a runner whose model lives in one of the agent's workers."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import weakref
from typing import Any, Callable, TypeVar

import msgspec

from sdk.bundle.guard import Fallback
from sdk.bundle.manifest import short
from sdk.errors import BusyError, InferenceError, NoAgentError, StateLostError, UnavailableError
from sdk.guard.runner import Unchecked
from sdk.interface import Tensors
from sdk.ipc.channel import connect, receive, send
from sdk.ipc.memory import Exchange
from sdk.ipc.messages import Ask, Call, Open, Opened, Refusal, Subject, ToApp
from sdk.metrics import Figures
from sdk.runtimes.backends import find_backend
from sdk.runtimes.litert.state import has_own_state
from sdk.runtimes.runner import Runner, RunnerConfig
from sdk.store.reader import Store

T = TypeVar("T")

_DECODER = msgspec.json.Decoder(ToApp)
_ASK_SECONDS = 5
# Beyond a worker's limit for loading: the wait for the worker, and its start.
_START_SECONDS = 90
_ATTEMPTS = 4
_SPARE_CONNECTIONS = 8


class WorkerLostError(InferenceError):
    """The worker ended in the middle of a call."""

    worker: str | None = None


class SharedRunner(Runner):
    """Runs a model in the agent. Each concurrent call has its own connection."""

    def __init__(
        self,
        store: Store,
        subject: Subject,
        variant: str,
        config: RunnerConfig,
        fallback: Fallback | None = None,
    ) -> None:
        self.inputs, self.outputs = config.inputs, config.outputs
        self._store, self._config = store, config
        self._open = Open(
            subject,
            variant,
            config.runtime,
            config.provider,
            config.threads,
            config.example_shapes,
            fallback,
        )
        self._title = f"'{subject.name}' {short(subject.version)}"
        self._spare: list[_WorkerConnection] = []
        self._connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._connecting = threading.Lock()
        self._aborted = False

    def warm_up(self) -> None:
        """Have the agent load the model now, or raise why it cannot."""
        self._with_retries(lambda: self._spare.append(self._new_connection()))

    def run(self, feeds: Tensors) -> Tensors:
        return self._with_retries(lambda: self._run_on(self._take_connection(), feeds))

    def remembering(self) -> Runner | None:
        return _SharedStream(self) if has_own_state(self._config) else None

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._spare.pop().connection.close()

    def abort(self) -> None:
        """End the calls under way, and all later ones, with a `BusyError`."""
        with self._connecting:
            self._aborted = True
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def _refuse_if_aborted(self) -> None:
        if self._aborted:
            raise BusyError(f"{self._title} was withdrawn before it answered. Try again.")

    def _with_retries(self, attempt: Callable[[], T]) -> T:
        for _ in range(_ATTEMPTS):
            try:
                return attempt()
            except ConnectionError:  # The other end had gone before it read the message.
                self.close()
            except WorkerLostError:
                self._refuse_if_aborted()
                raise
        raise BusyError(f"The worker of {self._title} keeps ending. See `edge logs`.")

    def _take_connection(self) -> _WorkerConnection:
        try:
            return self._spare.pop()
        except IndexError:
            return self._new_connection()

    def _new_connection(self) -> _WorkerConnection:
        limit = find_backend(self._open.runtime, self._open.provider).load_limit + _START_SECONDS
        with contextlib.ExitStack() as cleanup:
            connection = cleanup.enter_context(connect(self._store))
            with self._connecting:
                self._refuse_if_aborted()
                self._connections.add(connection)
            try:
                opened = _greet(connection, self._open, limit)
            except (EOFError, socket.timeout) as cause:
                raise self._lost(None) from cause
            cleanup.pop_all()
        return _WorkerConnection(connection, opened)

    def _run_on(self, link: _WorkerConnection, feeds: Tensors) -> Tensors:
        # An interrupted connection would give this call's answer to the next caller.
        reusable = False
        try:
            link.exchange.send(Call, feeds)
            reply, descriptor = receive(link.connection, _DECODER)
            if isinstance(reply, Refusal):
                link.exchange.start_afresh()
                reusable = True
                raise reply.error()
            views = link.exchange.read(reply.tensors, descriptor)
            outputs = {name: view.copy() for name, view in views.items()}
            reusable = True
            if reply.unchecked is None:
                return outputs
            return Unchecked(outputs, reply.unchecked, reply.unguarded)
        except (EOFError, socket.timeout) as cause:
            raise self._lost(link.worker) from cause
        finally:
            if reusable and len(self._spare) < _SPARE_CONNECTIONS:
                self._spare.append(link)
            else:
                link.connection.close()

    def _lost(self, worker: str | None) -> WorkerLostError:
        lost = WorkerLostError(
            f"The agent's worker for {self._title} crashed, hung or was stopped before it "
            "answered. The next call starts a new one; `edge logs` has the cause."
        )
        lost.worker = worker
        return lost


class _SharedStream(SharedRunner):
    """One connection, for whose lifetime the worker keeps a TFLite file's variables."""

    def __init__(self, origin: SharedRunner) -> None:
        wanted = origin._open
        super().__init__(origin._store, wanted.subject, wanted.variant, origin._config)
        self._open = msgspec.structs.replace(wanted, remembers=True)
        self._has_begun = False

    def run(self, feeds: Tensors) -> Tensors:
        if not self._has_begun:
            self.warm_up()
            if not self._spare[0].remembers:
                self.close()
                raise UnavailableError(
                    f"The agent is too old to keep the variables of {self._title} for a stream. "
                    "Upgrade it, or load the model with shared=False."
                )
            self._has_begun = True
        if self._spare:
            with contextlib.suppress(ConnectionError, WorkerLostError):
                return self._run_on(self._spare.pop(), feeds)
        raise StateLostError(
            f"The state of {self._title} was in the agent's worker, which has ended or was "
            "interrupted. Call `reset` to start a new sequence."
        )


class _WorkerConnection:
    def __init__(self, connection: socket.socket, opened: Opened) -> None:
        connection.settimeout(opened.patience)
        self.connection = connection
        self.worker, self.remembers = opened.worker, opened.remembers
        self.exchange = Exchange(connection)


def read_metrics(store: Store) -> dict[str, Figures]:
    """Return the running agent's live metrics, by model."""
    with connect(store) as connection:
        try:
            return dict(_greet(connection, Ask(), _ASK_SECONDS).figures)
        except (OSError, EOFError) as cause:
            raise NoAgentError(f"The agent of {store.root} does not answer. Try again.") from cause


def _greet(connection: socket.socket, greeting: object, timeout: float) -> Any:
    connection.settimeout(timeout)
    send(connection, greeting)
    reply, descriptor = receive(connection, _DECODER)
    if descriptor is not None:
        os.close(descriptor)
    if isinstance(reply, Refusal):
        raise reply.error()
    return reply
