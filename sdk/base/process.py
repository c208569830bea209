"""Calls functions in a child process with a time limit, because runtimes segfault and hang.

Only this process and its own child exchange pickles; nothing from a bundle or the network is one.
"""

from __future__ import annotations

import contextlib
import errno
import importlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import IO, Any, Callable, Mapping, TypeVar, overload

from sdk.base.progress import Progress, ignore_progress
from sdk.errors import ChildError, EdgeError

T = TypeVar("T")

# `python -c` and `-m` put the working folder first on the path, where a user's own `agent.py` or
# `sdk.py` would be found before ours. `-I` would also drop PYTHONPATH, which boards rely on.
_BOOTSTRAP = (
    "import sys; sys.path[:] = [entry for entry in sys.path if entry]; "
    "root = sys.argv.pop(1); root in sys.path or sys.path.insert(0, root); "
    "import importlib; sys.exit(importlib.import_module(sys.argv.pop(1)).main())"
)


class DiskFullError(ChildError):
    """A call failed because the child could not write to a full disk."""


class KilledError(ChildError):
    """The child got SIGKILL, which comes from outside: from a person, or for lack of memory."""


def again_if_killed(attempt: Callable[[], T]) -> T:
    """Repeat once an `attempt` that replaces its own dead child.

    One kill says nothing about the work, since any program may have used the memory up.
    """
    try:
        return attempt()
    except KilledError:
        return attempt()


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno == errno.ENOSPC


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that runs `main()` of one of our modules, from this very installation."""
    root = str(Path(__file__).resolve().parents[2])
    return [sys.executable, "-c", _BOOTSTRAP, root, module, *arguments]


class Child:
    """A Python process that runs one call at a time and keeps its state between calls.

    It ends when it is closed, when a call outlasts its limit, and when this process dies. The
    processes that it started end with it.
    """

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        self._process = subprocess.Popen(
            python_command("sdk.base.process"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={"ORT_DISABLE_TELEMETRY": "1", **os.environ, **(env or {})},
            # Its own group: Ctrl-C reaches only the parent, which then ends the whole group.
            start_new_session=True,
        )
        self._replies: queue.Queue[tuple[str, Any]] = queue.Queue()
        self._stderr_tail: deque[bytes] = deque(maxlen=3)
        self._readers = [
            threading.Thread(target=target, args=(pipe,), daemon=True)
            for target, pipe in (
                (self._read_replies, self._process.stdout),
                (self._read_stderr, self._process.stderr),
            )
        ]
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        for thread in (*self._readers, self._reaper):
            thread.start()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @overload
    def call(
        self, function: Callable[..., T], *arguments: Any, timeout: float, progress: Progress = ...
    ) -> T: ...

    @overload
    def call(
        self, function: str, *arguments: Any, timeout: float, progress: Progress = ...
    ) -> Any: ...

    def call(
        self, function: Any, *arguments: Any, timeout: float, progress: Progress = ignore_progress
    ) -> Any:
        """Run a module-level function, or "module:function" to keep its imports out of here.

        An `EdgeError` is raised again as it is; any other failure becomes a `ChildError`.
        """
        deadline = time.monotonic() + timeout
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # A dead child is reported below.
            _send(self._process.stdin, pickle.dumps((function, arguments)))
        while True:
            try:
                kind, value = self._replies.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                self.close()
                raise ChildError(f"it gave no answer within {timeout:g} s") from None
            if kind == "progress":
                progress(value)
            elif kind == "result":
                return value
            elif kind == "error":
                raise value
            else:
                self._replies.put((kind, value))
                raise self._ending()

    def kill(self) -> None:
        """End the process without waiting for it. Its owner still closes it."""
        if self._process.returncode is None:
            _kill_group(self._process.pid)

    def close(self) -> None:
        self.kill()
        self._reaper.join()
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def _reap(self) -> None:
        self._process.wait()
        # The group is killed at once: its other processes may hold our pipes open, and the id of an
        # empty group is reused.
        _kill_group(self._process.pid)

    def _read_replies(self, pipe: IO[bytes]) -> None:
        try:
            with pipe:
                while (frame := _receive(pipe)) is not None:
                    self._replies.put(pickle.loads(frame))
        finally:
            self._replies.put(("ended", None))

    def _read_stderr(self, pipe: IO[bytes]) -> None:
        with pipe:
            while line := pipe.readline(400):
                if line.strip():
                    self._stderr_tail.append(line.strip())

    def _ending(self) -> ChildError:
        self._reaper.join(timeout=5)
        self.close()
        self._readers[1].join(timeout=1)
        status = self._process.returncode
        how = f"it exited with status {status}"
        with contextlib.suppress(ValueError):
            how = f"it crashed with {signal.Signals(-status).name}"
        stderr_tail = b" ".join(self._stderr_tail).decode(errors="replace")
        kind = KilledError if sys.platform != "win32" and status == -signal.SIGKILL else ChildError
        return kind(f"{how}: {stderr_tail}" if stderr_tail else how)


class ReplaceableChild:
    """Holds one child process, which starts at first use and is replaced once it has ended."""

    def __init__(self, spawn: Callable[[], Child] = Child) -> None:
        self._spawn = spawn
        self._child: Child | None = None

    def get(self) -> Child:
        if self._child is None or not self._child.alive:
            self.close()
            self._child = self._spawn()
        return self._child

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.close()


def call_in_child(
    function: Callable[..., T],
    *arguments: Any,
    timeout: float,
    progress: Progress = ignore_progress,
) -> T:
    """Run one call in a process of its own."""
    with Child() as child:
        return child.call(function, *arguments, timeout=timeout, progress=progress)


def report_progress(text: str) -> None:
    """From inside a child, pass `text` to the parent's `progress`. Elsewhere it does nothing."""
    _reply("progress", text)


def dump_no_memory() -> None:
    """Keep this process's memory out of core dumps, because it holds live inputs."""
    # Unlike RLIMIT_CORE, the filter also holds where the kernel pipes dumps to a program.
    with contextlib.suppress(OSError):
        Path("/proc/self/coredump_filter").write_text("0", "ascii")


def _send(pipe: IO[bytes], frame: bytes) -> None:
    pipe.write(len(frame).to_bytes(8, "little"))
    pipe.write(frame)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes | None:
    header = pipe.read(8)
    size = int.from_bytes(header, "little")
    frame = pipe.read(size)
    return frame if len(header) == 8 and len(frame) == size else None


def _kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


_to_parent: IO[bytes] | None = None
_to_parent_lock = threading.Lock()


def _reply(kind: str, value: Any) -> None:
    if _to_parent is not None:
        with _to_parent_lock:
            _send(_to_parent, pickle.dumps((kind, value)))


def main() -> None:
    """The child's side: answer calls until the parent's pipe closes."""
    global _to_parent
    from_parent, _to_parent = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Libraries print, and may read: keep them off the pipes that carry the calls.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    calls: queue.Queue[bytes] = queue.Queue()

    def listen() -> None:
        while (frame := _receive(from_parent)) is not None:
            calls.put(frame)
        _kill_group(os.getpid())

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            function, arguments = pickle.loads(calls.get())
            if isinstance(function, str):
                module, _, name = function.partition(":")
                function = getattr(importlib.import_module(module), name)
            _reply("result", function(*arguments))
        except EdgeError as error:
            _reply("error", error)
        except Exception as error:  # Unpickling a runtime's own error would load it in the parent.
            kind = DiskFullError if is_disk_full(error) else ChildError
            _reply("error", kind(f"{type(error).__name__}: {error}"))
