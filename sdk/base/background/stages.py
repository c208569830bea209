"""Reads and prepares one item while the one before it runs, and gives the outcomes in order."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from queue import SimpleQueue
from typing import Any, Callable, Generator, Iterator, NamedTuple

from sdk.errors import InputError
from sdk.limits import MAX_PIPELINE_FRAMES, PIPELINE_CLOSE_SECONDS

log = logging.getLogger("edgeship")
Step = Callable[[Any], Any]


class _End(NamedTuple):
    """Follows the last item through the stages, so that an error comes out in its place."""

    error: BaseException | None = None


def overlapped(
    items: Iterator[Any], prepare: Step, run: Step, finish: Step, read_in_thread: bool
) -> Generator[Any, None, None]:
    """Yield `finish(run(prepare(item)))` for each item. `finish` runs on the caller's thread."""
    stages = _Stages(items, prepare, run, read_in_thread)
    # A runtime that is still running while the interpreter shuts down can abort the process.
    atexit.register(stages.close)
    try:
        stages.start()
        while not isinstance(outcome := stages.take(), _End):
            yield finish(outcome)
            stages.make_room()
        if outcome.error is not None:
            raise outcome.error
    finally:
        stages.close()
        atexit.unregister(stages.close)


class _Stages:
    def __init__(self, items: Iterator[Any], prepare: Step, run: Step, in_thread: bool) -> None:
        self._items, self._prepare, self._run = items, prepare, run
        self._prepared: SimpleQueue[Any] = SimpleQueue()
        self._outcomes: SimpleQueue[Any] = SimpleQueue()
        self._room = threading.Semaphore(MAX_PIPELINE_FRAMES)
        # Only one item waits for its run. More would add to a live frame's age, and gain nothing.
        self._turn = threading.Semaphore(1)
        self._runner = _thread("edgeship-pipeline-run", self._run_all)
        self._reader = _thread("edgeship-pipeline-read", self._read_all) if in_thread else None
        # Of the items that the caller's own thread has read, those that it has not yet taken.
        self._ahead = 0
        self._has_more, self._is_closed = True, False
        self._process = os.getpid()

    def start(self) -> None:
        self._runner.start()
        if self._reader is not None:
            self._reader.start()

    def take(self) -> Any:
        if self._reader is None:
            # An outcome that is ready never waits for a read.
            while self._has_more and self._ahead < 2 and self._outcomes.empty():
                self._read_one(deferred=Exception)  # Ctrl-C does not wait for its place.
                self._ahead += 1
            self._ahead -= 1
        return self._outcomes.get()

    def make_room(self) -> None:
        if self._process != os.getpid():
            raise InputError("This pipeline started before the fork. Start another in the child.")
        self._room.release()

    def close(self) -> None:
        if self._is_closed or self._process != os.getpid():
            return
        self._is_closed = True
        self._prepared.put(_End())
        self._room.release()
        self._turn.release()
        if threading.current_thread() in (self._runner, self._reader):
            return  # The garbage collector may close a pipeline from any thread.
        if self._runner.is_alive():
            self._runner.join()
        if self._reader is not None and self._reader.is_alive():
            self._reader.join(PIPELINE_CLOSE_SECONDS)
            if self._reader.is_alive():
                log.warning(
                    "A closed pipeline is still waiting for its iterator, and will discard the "
                    "next item. Give the iterator's reads a timeout."
                )

    def _read_all(self) -> None:
        while self._has_more and not self._is_closed:
            self._room.acquire()
            self._turn.acquire()
            if not self._is_closed:
                self._read_one(deferred=BaseException)

    def _read_one(self, deferred: type[BaseException]) -> None:
        try:
            item = next(self._items)
            if not self._is_closed:
                self._prepared.put(self._prepare(item))
        except deferred as error:
            self._has_more = False
            self._prepared.put(_End(None if isinstance(error, StopIteration) else error))

    def _run_all(self) -> None:
        try:
            while not isinstance(job := self._prepared.get(), _End) and not self._is_closed:
                self._turn.release()
                self._outcomes.put(self._run(job))
        except BaseException as error:
            job = _End(error)
        self._outcomes.put(job if isinstance(job, _End) else _End())


def _thread(name: str, work: Callable[[], None]) -> threading.Thread:
    # Not an executor's, which takes no work once the app's main thread has returned.
    return threading.Thread(target=work, name=name, daemon=True)
