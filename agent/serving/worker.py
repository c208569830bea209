"""A serving worker process. It answers each connection from the supervisor on a thread.

It ends by draining: a call that has been sent is answered, and a later one cannot be sent, so its
caller knows to connect again.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from agent.serving.heartbeat import HEARTBEAT_SECONDS, Heartbeat
from agent.serving.loaded_models import LoadedModel, LoadedModels
from sdk.base.process import dump_no_memory
from sdk.base.text import one_line
from sdk.errors import BusyError, EdgeError, InferenceError
from sdk.guard.runner import Unchecked
from sdk.ipc.channel import receive, refuse, send
from sdk.ipc.memory import Exchange
from sdk.ipc.messages import Answer, Call, Open, Opened, Refusal
from sdk.limits import MAX_CONNECTIONS
from sdk.runtimes.runner import Runner
from sdk.store.reader import Store

_OPENS, _CALLS = msgspec.json.Decoder(Open), msgspec.json.Decoder(Call)
_MARGIN_SECONDS = 5


class ServingWorker:
    def __init__(
        self, control: socket.socket, name: str, store: Store, call_limit: float, idle_limit: float
    ) -> None:
        self._control = control
        self._call_limit = call_limit
        self._idle_limit = idle_limit
        self._opened = Opened(name, 2 * call_limit + _MARGIN_SECONDS)
        self._models = LoadedModels(store, call_limit, self._tell)
        self._connections: set[socket.socket] = set()
        # Prevents a shutdown from hitting a descriptor that was just closed and reused.
        self._lock = threading.Lock()

    def run(self) -> None:
        self._take_connections()
        with self._lock:
            for connection in self._connections:
                _stop_reading(connection)
        deadline = time.monotonic() + self._call_limit
        while self._connections and time.monotonic() < deadline:
            time.sleep(0.01)

    def _take_connections(self) -> None:
        heartbeat_at = time.monotonic() + HEARTBEAT_SECONDS
        while True:
            if select.select([self._control], [], [], max(0, heartbeat_at - time.monotonic()))[0]:
                try:
                    wanted, descriptor = receive(self._control, _OPENS)
                except (EOFError, OSError):
                    return
                assert descriptor is not None
                self._admit(socket.socket(fileno=descriptor), wanted)
            if time.monotonic() >= heartbeat_at:
                heartbeat_at = time.monotonic() + HEARTBEAT_SECONDS
                self._models.send_heartbeat()
                if not self._models.unload_unwanted(self._idle_limit) and not self._connections:
                    _stop_reading(self._control)

    def _admit(self, connection: socket.socket, wanted: Open) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            why = f"'{wanted.subject.model}' has {MAX_CONNECTIONS} callers. Try again."
            refuse(connection, BusyError(why))
            return
        # Python's own timeout would also make a send wait for a caller that does not read.
        connection.setblocking(True)
        idle = struct.pack("ll", math.ceil(self._idle_limit), 0)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, idle)
        self._connections.add(connection)
        threading.Thread(target=self._serve, args=(connection, wanted), daemon=True).start()

    def _serve(self, connection: socket.socket, wanted: Open) -> None:
        try:
            with self._models.using(wanted) as loaded, contextlib.ExitStack() as cleanup:
                own = loaded.runner.remembering() if wanted.remembers else None
                if own is not None:
                    cleanup.callback(own.close)
                send(connection, replace(self._opened, remembers=own is not None))
                self._answer_calls(connection, loaded, own)
        except (EOFError, OSError):
            self._disconnect(connection, None)
        except EdgeError as error:
            self._disconnect(connection, error)
        except Exception as error:  # The other callers keep their worker.
            self._disconnect(connection, InferenceError(one_line(repr(error))))

    def _disconnect(self, connection: socket.socket, fault: EdgeError | None) -> None:
        with self._lock, connection:
            if fault is not None:
                refuse(connection, fault)
            self._connections.remove(connection)

    def _answer_calls(
        self, connection: socket.socket, loaded: LoadedModel, own: Runner | None
    ) -> None:
        """`own` is the runner that holds a stream's state, for as long as the connection lasts."""
        exchange = Exchange(connection)
        while True:
            try:
                call, descriptor = receive(connection, _CALLS)
            except BlockingIOError:
                if own is None:
                    _stop_reading(connection)
                continue
            try:
                # The outputs may be views of the inputs, which stay put until the answer is sent.
                feeds = exchange.read(call.tensors, descriptor)
                outputs = self._models.run(loaded, feeds, own)
                if isinstance(outputs, Unchecked):
                    answer = partial(Answer, unchecked=outputs.reason, unguarded=outputs.unguarded)
                    exchange.send(answer, outputs)
                else:
                    exchange.send(Answer, outputs)
            except EdgeError as error:
                send(connection, Refusal.of(error))

    def _tell(self, heartbeat: Heartbeat) -> None:
        with contextlib.suppress(OSError):
            send(self._control, heartbeat)


def _stop_reading(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RD)


def main() -> None:
    dump_no_memory()
    descriptor, name, root, call_limit, idle_limit = sys.argv[1:]
    control = socket.socket(fileno=int(descriptor))
    signal.signal(signal.SIGTERM, lambda number, frame: _stop_reading(control))
    ServingWorker(control, name, Store(Path(root)), float(call_limit), float(idle_limit)).run()
    os._exit(0)  # Runtimes can hang or abort while the interpreter shuts down.
