"""Accepts connections to the store's socket, on one thread that never blocks on a caller."""

from __future__ import annotations

import contextlib
import logging
import os
import selectors
import socket
import threading
import time
from dataclasses import dataclass, field
from typing import Callable, Dict, Iterator, Mapping

import msgspec

from agent.errors import PostponedError
from agent.live.samples import Sample, hold
from agent.serving.access import listen
from agent.serving.pool import Crashed, Pool
from sdk.app.metering.crash_note import culprit
from sdk.errors import BusyError, EdgeError, InputError, UnavailableError
from sdk.ipc.channel import SUPPORTED, receive, refuse, seals_of, send
from sdk.ipc.messages import (
    SOCKET_FORMAT,
    Ask,
    Attach,
    Fault,
    FromApp,
    Greeting,
    Open,
    Running,
    Sampled,
    Snapshot,
    Subject,
    Tally,
    Wanted,
)
from sdk.limits import KIB, MAX_CONNECTIONS, MAX_WORKERS
from sdk.metrics import Figures
from sdk.mqtt.mailbox import Mailbox
from sdk.store.reader import Store

log = logging.getLogger("edgeship")
_DECODER = msgspec.json.Decoder(FromApp)
_FIRST_REQUEST_SECONDS = 2
_TICK_SECONDS = 0.05
# A worker unloads a model that no one has called for this long.
_IDLE_SECONDS = 600


@dataclass
class _Caller:
    connection: socket.socket
    # The deadline for the caller's first request. None once it has attached to send metrics.
    deadline: float | None
    crash_note: int | None = None
    samples: bool = False
    running: tuple[Running, ...] | None = None
    # For an app that does not say what it runs: each model's last call, and its time.
    called: dict[str, tuple[Subject, float]] = field(default_factory=dict)


class Listener:
    """Posts each `Tally`, `Sample`, `Fault` and `Crashed` to the mailbox."""

    def __init__(
        self,
        store: Store,
        mailbox: Mailbox,
        metrics: Callable[[], Dict[str, Figures]],
        call_limit: float,
        idle_limit: float = _IDLE_SECONDS,
        rates: Mapping[Subject, float] | None = None,
    ) -> None:
        # The samples a second that apps are asked for. Another thread keeps it up to date.
        self._rates = {} if rates is None else rates
        self._store = store
        self._mailbox = mailbox
        self._metrics = metrics
        self._call_limit = call_limit
        self._selector = selectors.DefaultSelector()
        self._pool = Pool(store, self._selector, call_limit, idle_limit, self._post)
        self._callers: dict[socket.socket, _Caller] = {}
        self._stopping = False
        # Guards the pool.
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Start listening. If the socket cannot be made, deployments still work."""
        if not SUPPORTED:
            return
        try:
            self._listener = listen(self._store)
        except OSError as error:
            log.error("There is no shared serving, live metrics or health: %s", error)
            return
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._selector.register(
            self._wake_reader, selectors.EVENT_READ, lambda: self._wake_reader.recv(KIB)
        )
        self._thread = threading.Thread(target=self._run, name="listener", daemon=True)
        self._thread.start()

    def listen_again(self) -> None:
        """Replace a socket that was deleted. Existing connections stay open."""
        if self._thread is None:
            return
        with self._changed:
            old, self._listener = self._listener, listen(self._store)
            self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
            self._selector.unregister(old)
            old.close()

    def stop(self) -> None:
        if self._thread is not None:
            self._stopping = True
            self._wake_writer.send(b".")
            self._thread.join()
            self._thread = None
            for each in (self._wake_reader, self._wake_writer):
                each.close()
        self._selector.close()

    def in_use(self) -> list[tuple[Running | Subject, float]]:
        """Return what apps have loaded now, and what older ones last called, each with its time."""
        found: list[tuple[Running | Subject, float]] = []
        now = time.monotonic()
        for caller in list(self._callers.values()):
            found += [(each, now) for each in (caller.running or ())[:MAX_WORKERS]]
            found += list(caller.called.values())
        return found

    @contextlib.contextmanager
    def accelerator_lent(self) -> Iterator[None]:
        """Take the Edge TPU from its worker for a while. Its callers wait meanwhile."""
        try:
            with self._changed:
                self._pool.borrowers += 1
                free = self._changed.wait_for(
                    lambda: self._stopping or not self._pool.holds_accelerator, self._call_limit + 5
                )
            if not free:
                raise PostponedError("The serving worker did not release the Edge TPU in time.")
            yield
        finally:
            with self._changed:
                self._pool.borrowers -= 1

    def _run(self) -> None:
        while not self._stopping:
            waiting = any(caller.deadline for caller in self._callers.values())
            ready = self._selector.select(
                _TICK_SECONDS if waiting or not self._pool.is_idle else None
            )
            with self._changed:
                try:
                    for key, _ in ready:
                        key.data()
                    self._drop_silent_callers()
                    self._pool.tick()
                except Exception:  # One caller must not end serving for all.
                    log.exception("Handling the store's socket failed.")
                    time.sleep(_TICK_SECONDS)
                self._changed.notify_all()
        self._listener.close()
        for caller in list(self._callers.values()):
            self._release(caller).close()
        self._pool.close()
        # The socket goes last, because apps take its absence to mean that the Edge TPU is free.
        with contextlib.suppress(OSError):
            self._store.socket.unlink()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            time.sleep(_TICK_SECONDS)  # Out of descriptors: the caller stays in the backlog.
            return
        connection.setblocking(False)
        caller = _Caller(connection, time.monotonic() + _FIRST_REQUEST_SECONDS)
        self._callers[connection] = caller
        self._selector.register(connection, selectors.EVENT_READ, lambda: self._read_from(caller))

    def _drop_silent_callers(self) -> None:
        silent = [caller for caller in self._callers.values() if caller.deadline is not None]
        for place, caller in enumerate(reversed(silent)):
            if place >= MAX_CONNECTIONS or time.monotonic() > (caller.deadline or 0):
                why = f"No request came within {_FIRST_REQUEST_SECONDS} s. Send it on connecting."
                refuse(self._release(caller), InputError(why))

    def _read_from(self, caller: _Caller) -> None:
        try:
            message, descriptor = receive(caller.connection, _DECODER)
            if isinstance(message, Sampled) and message.kind == "kept" and descriptor is not None:
                return self._take_kept(caller, hold(message, descriptor))
            if isinstance(message, Sampled) and caller.samples and descriptor is not None:
                if (sample := hold(message, descriptor)) is not None:
                    self._post(sample)
                return None
            if descriptor is not None:
                self._set_crash_note(caller, descriptor)
            self._dispatch(caller, message)
        # An app that exits with a reply unread resets the connection. Its messages still follow.
        except (BlockingIOError, ConnectionResetError):
            pass
        except EdgeError as error:
            refuse(self._release(caller), error)
        except (EOFError, OSError):
            self._read_crash_note(caller)
            self._release(caller).close()

    def _take_kept(self, caller: _Caller, sample: Sample | None) -> None:
        """The app tries again if its connection is closed without a reply."""
        if sample is None:
            self._release(caller).close()
        else:
            sample.sender = self._release(caller)
            self._post(sample)

    def _dispatch(self, caller: _Caller, message: object) -> None:
        attached = caller.deadline is None
        if isinstance(message, Greeting) and message.format > SOCKET_FORMAT:
            raise UnavailableError(
                "The app's edgeship is newer than the agent's. Upgrade the agent."
            )
        if isinstance(message, (Tally, Fault)) and attached:
            self._post(message)
            if caller.running is None and len(caller.called) <= MAX_WORKERS:
                caller.called[message.subject.name] = message.subject, time.monotonic()
            if caller.samples and (rate := self._rates.get(message.subject)) is not None:
                _tell(caller, Wanted(message.subject, rate))
        elif isinstance(message, Attach):
            others = sum(each.deadline is None for each in self._callers.values())
            if not attached and others >= MAX_CONNECTIONS:
                raise BusyError(f"{MAX_CONNECTIONS} apps already send metrics, which is the limit.")
            caller.deadline, caller.samples, caller.running = None, message.samples, message.running
            if caller.samples:
                _tell(caller, Wanted())
        elif isinstance(message, Open) and not attached:
            self._pool.admit(caller.connection, message)
            self._release(caller)
        elif isinstance(message, Ask):
            send(caller.connection, Snapshot(self._metrics()))
            self._release(caller).close()
        else:
            raise InputError(f"{type(message).__name__} is out of place. Call through `sdk`.")

    def _release(self, caller: _Caller) -> socket.socket:
        del self._callers[caller.connection]
        self._selector.unregister(caller.connection)
        self._set_crash_note(caller, None)
        return caller.connection

    def _set_crash_note(self, caller: _Caller, descriptor: int | None) -> None:
        if caller.crash_note is not None:
            os.close(caller.crash_note)
        caller.crash_note = descriptor

    def _read_crash_note(self, caller: _Caller) -> None:
        if caller.crash_note is None:
            return
        with contextlib.suppress(OSError):
            # Raises unless the note is in memory, where a read cannot block.
            seals_of(caller.crash_note)
            note = os.pread(caller.crash_note, 256 * KIB, 0).decode(errors="replace")
            if subject := culprit(note):
                log.warning("An app crashed inside a call of '%s'.", subject.name)
                self._post(Crashed(subject, to_blame=True))

    def _post(self, event: object) -> None:
        # Each event counts as 16 KiB, so that the mailbox drops a flood before it fills memory.
        self._mailbox.offer(event, 16 * KIB)


def _tell(caller: _Caller, wanted: Wanted) -> None:
    with contextlib.suppress(OSError):  # It may have exited, with messages still to be read.
        send(caller.connection, wanted)
