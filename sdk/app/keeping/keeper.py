"""Holds kept inputs in memory until they are on the device's disk, and logs any that are lost."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
from collections import deque
from contextlib import suppress

import msgspec
import numpy as np

from sdk.app.keeping.kept import Kept
from sdk.base.text import one_line
from sdk.captures.folder import CaptureFolder
from sdk.captures.record import KEPT
from sdk.errors import BusyError, InputError, NoAgentError, UnavailableError
from sdk.ipc.channel import SUPPORTED, connect, receive
from sdk.ipc.memory import send_sample
from sdk.ipc.messages import Refusal, Sampled, Subject, ToApp
from sdk.limits import KEEP_EXIT_SECONDS, MAX_WAITING_KEEP_BYTES, MAX_WAITING_KEEPS
from sdk.store.reader import Store

log = logging.getLogger("edgeship")
_REPLIES = msgspec.json.Decoder(ToApp)
_THREAD = "edgeship-keep"
_RETRY_SECONDS = 0.5
_REPLY_SECONDS = 20
# An agent restarts within this time. An app that is ending waits no longer for one.
_AGENT_SECONDS = 5
# After a loss is logged, those that follow are added up for this long.
_LOG_SECONDS = 10


class _Keeper:
    """Its thread runs only while inputs wait. It is no daemon, so an ending app waits for it."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # A signal handler may keep an input too.
        self._waiting: deque[Kept] = deque()
        self._size = 0
        self._is_running = False
        self._ended_at: float | None = None
        self._lost, self._last_loss, self._log_at = 0, ("", ""), 0.0

    def add(self, kept: Kept) -> bool:
        with self._lock:
            is_full = self._size + kept.size > MAX_WAITING_KEEP_BYTES
            if is_full or len(self._waiting) >= MAX_WAITING_KEEPS:
                self._lose(kept, f"{len(self._waiting):,} are still waiting to be written.")
                return False
            self._waiting.append(kept)
            self._size += kept.size
            was_running, self._is_running = self._is_running, True
        if not was_running:
            self._start()
        return True

    def _start(self) -> None:
        """Nothing waits for the thread of an `atexit` handler, so that does the work itself."""
        if threading.current_thread() is not threading.main_thread() or _app_runs():
            with suppress(RuntimeError):
                return threading.Thread(target=self._run, name=_THREAD, daemon=False).start()
        return self._run()

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._log_losses()
                    self._is_running, self._ended_at = False, None
                    return
                kept = self._waiting[0]
            try:
                self._deliver(kept)
            except Exception as error:  # One input must not cost the others.
                with self._lock:
                    self._lose(kept, one_line(error))
            with self._lock:
                self._size -= self._waiting.popleft().size

    def _deliver(self, kept: Kept) -> None:
        assert kept.loaded.deployed_as is not None
        if self._seconds_since_the_end() > KEEP_EXIT_SECONDS:
            raise UnavailableError("The app ended before there was time to write them.")
        store, subject = kept.loaded.deployed_as
        data = kept.encode(with_answer=self._seconds_since_the_end() < KEEP_EXIT_SECONDS / 2)
        has_warned = False
        while True:
            try:
                return _write(store, subject, data)
            except NoAgentError as error:
                if self._seconds_since_the_end() > _AGENT_SECONDS:
                    raise
                if not has_warned:
                    log.warning("Kept inputs wait in this app's memory. %s", error)
                has_warned = True
            time.sleep(_RETRY_SECONDS)

    def _seconds_since_the_end(self) -> float:
        if _app_runs():
            return 0.0
        self._ended_at = self._ended_at or time.monotonic()
        return time.monotonic() - self._ended_at

    def _lose(self, kept: Kept, why: str) -> None:
        self._lost, self._last_loss = self._lost + 1, (kept.about.model, why)
        if time.monotonic() >= self._log_at:
            self._log_losses()

    def _log_losses(self) -> None:
        if self._lost:
            inputs = "An input was" if self._lost == 1 else f"{self._lost:,} inputs were"
            log.error("%s not kept for '%s'. %s", inputs, *self._last_loss)
            self._lost, self._log_at = 0, time.monotonic() + _LOG_SECONDS


def _app_runs() -> bool:
    """An app's threads may outlive its main one."""
    others = (each for each in threading.enumerate() if not each.daemon and each.name != _THREAD)
    return any(each.is_alive() for each in others)


def _write(store: Store, subject: Subject, data: bytes) -> None:
    """Return once the capture is on disk. After `NoAgentError`, it is safe to try again."""
    try:
        if not SUPPORTED:
            raise NoAgentError("Only on Linux can the agent take them.")
        _hand_to_agent(store, subject, data)
    except NoAgentError:
        if not _is_own(store):
            raise
        CaptureFolder(store.root).add(subject.name, KEPT, data)


def _hand_to_agent(store: Store, subject: Subject, data: bytes) -> None:
    content = {KEPT: np.frombuffer(data, np.uint8)}
    try:
        with connect(store) as connection:
            send_sample(connection, Sampled(subject, KEPT), content, {})
            connection.settimeout(_REPLY_SECONDS)
            reply, _ = receive(connection, _REPLIES)
    except (BusyError, EOFError, ConnectionError, socket.timeout) as cause:
        raise NoAgentError(f"The agent of {store.root} does not take them yet.") from cause
    if isinstance(reply, Refusal):
        if isinstance(error := reply.error(), InputError):
            raise UnavailableError("The agent is too old. Upgrade it with `edge device add`.")
        raise error


def _is_own(store: Store) -> bool:
    """Whether the agent, when it next runs, will find and read what this process writes.

    Beside a mounted store lies a container's own disk, and a link may not be the agent's path.
    """
    is_same_user = not hasattr(os, "geteuid") or store.root.stat().st_uid == os.geteuid()
    return is_same_user and not (os.path.ismount(store.root) or store.root.is_symlink())


keeper = _Keeper()
