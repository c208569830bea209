"""The one evaluator. It runs tasks on sampled calls in child processes, on spare processor time.

A process starts with its first task, and ends when it has been idle. Tasks that load a model name a
process of their own, so that a crash or a hang there costs only that task.
"""

from __future__ import annotations

import contextlib
import logging
import pickle
import queue
import threading
import time
from typing import Any, Callable, NamedTuple

from sdk.base.process import Child, ReplaceableChild
from sdk.errors import ChildError, EdgeError
from sdk.hardware.load import SpareTime, available_memory
from sdk.limits import MAX_WAITING_TASKS, MIB
from sdk.mqtt.mailbox import Mailbox

log = logging.getLogger("edgeship")
# numpy's and the runtimes' pools would start a thread for each core.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_POLL_SECONDS = 0.5
# Loading takes about this much memory for each byte of a model, and for the process itself.
_MEMORY_FACTOR, _PROCESS_BYTES = 3, 128 * MIB


class Outcome(NamedTuple):
    # What the task's function returned, unless there is an `error`.
    value: Any = None
    # "failed" if it raised, and "crashed" or "hung" if that ended its process. There is no text,
    # because a runtime's errors quote inputs.
    error: str | None = None
    # The processor time that it took, with its process's start if it was the first task there.
    cpu_seconds: float = 0.0


class Process(NamedTuple):
    """Names one of the evaluator's processes, and says how that one behaves."""

    name: str
    # It ends after this long without a task, and its functions' module state goes with it.
    idle_seconds: float = 30.0
    # False for work that must not wait until the apps leave a core idle.
    yields: bool = True


# For tasks that load no model.
LIGHT = Process("light")


class Task(NamedTuple):
    # "module:function", which keeps its imports out of the supervisor. It returns no numpy value.
    function: str
    # Anything that pickles. Each `Sample` in it arrives as a `LiveCall`.
    arguments: tuple[Any, ...]
    # Called once, on the supervisor's thread.
    done: Callable[[Outcome], None]
    process: Process = LIGHT
    # Seconds after which it counts as hung. None is the device's `call_timeout`.
    timeout: float | None = None


class Evaluated(NamedTuple):
    done: Callable[[Outcome], None]
    outcome: Outcome


def fits_in_memory(size: int) -> bool:
    """Whether a new process could load a model of this many bytes now."""
    return available_memory() >= _PROCESS_BYTES + _MEMORY_FACTOR * size


class Evaluator:
    """Call it on the supervisor's thread. It posts each task's `Evaluated` to the mailbox."""

    def __init__(self, mailbox: Mailbox, call_limit: float) -> None:
        self._mailbox = mailbox
        self._call_limit = call_limit
        self._lanes: dict[Process, _Lane] = {}

    def submit(self, task: Task) -> bool:
        """Queue the task behind those of its process. Return False if too many wait there."""
        if task.process not in self._lanes:
            self._lanes[task.process] = _Lane(task.process, self._mailbox)
        return self._lanes[task.process].add(
            task._replace(timeout=task.timeout or self._call_limit)
        )

    def is_running(self, process: Process) -> bool:
        """Return whether a task would find the process as the last one left it."""
        return process in self._lanes and self._lanes[process].child is not None

    def end(self, process: Process) -> None:
        """End a process now. Its unfinished tasks are dropped, and their `done` is not called."""
        if (lane := self._lanes.pop(process, None)) is not None:
            lane.stop()

    def tick(self) -> None:
        for process, lane in list(self._lanes.items()):
            if lane.idle_seconds > process.idle_seconds:
                self.end(process)

    def stop(self) -> None:
        for process in list(self._lanes):
            self.end(process)


class _Lane:
    """One child process, and the thread that gives it one task after another."""

    def __init__(self, process: Process, mailbox: Mailbox) -> None:
        self.child: Child | None = None
        self._process = process
        self._mailbox = mailbox
        self._tasks: queue.Queue[Task] = queue.Queue(MAX_WAITING_TASKS)
        self._stopped = threading.Event()
        self._spare_time = SpareTime()
        self._used_at = time.monotonic()
        self._cpu_seconds = 0.0
        threading.Thread(target=self._run, name="evaluator", daemon=True).start()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._tasks.unfinished_tasks else time.monotonic() - self._used_at

    def add(self, task: Task) -> bool:
        try:
            self._tasks.put_nowait(task)
        except queue.Full:
            return False
        return True

    def stop(self) -> None:
        self._stopped.set()
        if (child := self.child) is not None:
            child.kill()

    def _run(self) -> None:
        with contextlib.closing(ReplaceableChild(self._spawn)) as children:
            while not self._stopped.is_set():
                with contextlib.suppress(queue.Empty):
                    self._carry_out(self._tasks.get(timeout=_POLL_SECONDS), children)

    def _spawn(self) -> Child:
        self.child, self._cpu_seconds = Child(_ONE_THREAD), 0.0
        return self.child

    def _carry_out(self, task: Task, children: ReplaceableChild) -> None:
        assert task.timeout is not None
        # On a device whose apps leave no time, a task that yields would never end.
        yields = self._process.yields and self._spare_time.is_left()
        work, began = pickle.dumps((task.function, task.arguments)), time.monotonic()
        try:
            value, fault, cpu_seconds = children.get().call(
                "agent.live.worker:carry_out", work, yields, timeout=task.timeout
            )
            outcome = Outcome(value, fault and "failed", cpu_seconds - self._cpu_seconds)
            self._cpu_seconds = cpu_seconds
            if fault is not None:
                log.debug("The task %s failed with %s.", task.function, fault)
        except (EdgeError, OSError) as error:
            self.child, took = None, time.monotonic() - began
            children.close()
            ending = "hung" if took >= task.timeout else "crashed"
            outcome = Outcome(None, ending if isinstance(error, ChildError) else "failed", took)
        if not self._stopped.is_set():
            self._mailbox.put(Evaluated(task.done, outcome))
        self._used_at = time.monotonic()
        self._tasks.task_done()
