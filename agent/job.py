"""Runs one piece of slow work on its own thread, so that the supervisor always answers."""

from __future__ import annotations

import threading
from contextlib import nullcontext
from typing import Any, Callable, ContextManager, Mapping, NamedTuple

from agent.errors import CancelledError
from sdk.base.process import Child
from sdk.bundle.release import ONLY
from sdk.errors import ChildError
from sdk.mqtt.mailbox import Mailbox

Lender = Callable[[], ContextManager[object]]


class Finished(NamedTuple):
    job: Job
    result: Any = None
    error: Exception | None = None


class Job:
    def __init__(self, accelerator_lent: Lender = nullcontext) -> None:
        # Inside this context, shared serving stays off an accelerator that only one process can
        # use.
        self.accelerator_lent = accelerator_lent
        self.activity = ""
        # The member of a release that `activity` is about.
        self.member = ONLY
        self.bytes_received = 0
        # Why data came through the broker instead of from the blob store.
        self.detour: str | None = None
        self._cancelled = threading.Event()
        self._children: list[Child] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self, work: Callable[[Job], Any], mailbox: Mailbox) -> Job:
        """Run `work`, then end its children and post `Finished`."""

        def run() -> None:
            try:
                finished = Finished(self, result=work(self))
            except Exception as error:
                finished = Finished(self, error=CancelledError() if self.cancelled else error)
            self.end_children()
            mailbox.put(finished)

        self._thread = threading.Thread(target=run, name="job", daemon=True)
        self._thread.start()
        return self

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    @property
    def computing(self) -> bool:
        """Whether the job has child processes, which slow the apps down."""
        return bool(self._children)

    def cancel(self) -> None:
        self._cancelled.set()
        self.end_children()

    def join(self, timeout: float) -> None:
        if self._thread is not None:
            self._thread.join(timeout)

    def check(self) -> None:
        if self.cancelled:
            raise CancelledError

    def say(self, activity: str) -> None:
        self.check()
        self.activity = activity

    def spawn(self, env: Mapping[str, str] | None = None) -> Child:
        with self._lock:
            self.check()
            self._children = [child for child in self._children if child.alive]
            self._children.append(Child(env))
            return self._children[-1]

    def call(self, child: Child, function: str, *arguments: Any, timeout: float) -> Any:
        """Call into a child, never mistaking its cancellation for a crash."""
        doing = self.activity
        try:
            return child.call(
                function,
                *arguments,
                timeout=timeout,
                progress=lambda detail: self.say(f"{doing}: {detail}"),
            )
        except ChildError:
            self.check()
            raise

    def end_children(self) -> None:
        with self._lock:
            for child in self._children:
                child.close()
            self._children.clear()
