"""Runs Mosquitto as a child process, and reads from its log who is connected."""

import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from sdk.base.locks import is_locked, try_lock
from sdk.base.text import one_line
from sdk.errors import EdgeError, InputError, UnavailableError

log = logging.getLogger("edgeship")

_PATIENCE_SECONDS = 20
_MOST_CLIENTS = 200_000
_MACOS_OPEN_MAX = 10_240
_OTHER_PLACES = ("/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin")
# A client chooses its id, so the login is taken from the line's very end.
_ARRIVED = re.compile(r"New client connected from \S+ as (.*) \(p\d+, c\d, k\d+, u'([\w-]+)'\)\.")
# From 2.1.1 on, the client's address follows its id, and every such line says "disconnected".
_LEFT = re.compile(
    r"Client (.*?)(?: \[\S+\])? (?:(?:been )?disconnected|closed its conn|has exceeded timeout).*"
    r"|Bad socket read/write on client (.*): .*"
)
_RUNNING = re.compile(r"mosquitto version (\d+)\.\S+ running")


class ClientConnection(NamedTuple):
    login: str
    # On the monotonic clock.
    since: float


def find_mosquitto(program: str) -> str:
    if sys.platform == "win32":
        raise InputError(
            "Mosquitto cannot reload its rules on Windows. Run this hub on Linux or macOS."
        )
    found = shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), *_OTHER_PLACES]))
    if found is None:
        raise UnavailableError(
            f"{program!r} is not found. Install Mosquitto 2 (`apt install mosquitto` or `brew "
            "install mosquitto`), or give its path as `program` under [mosquitto]."
        )
    return found


class Mosquitto:
    """One Mosquitto process, on `folder/mosquitto.conf`. The constructor waits until it listens."""

    def __init__(self, program: str, folder: Path) -> None:
        # Times are taken as the log is read, so they are in the order of Mosquitto's own events.
        self.reloaded_at = 0.0
        self._folder = folder
        self._connections: dict[str, ClientConnection] = {}
        self._last_lines: deque[str] = deque(maxlen=4)
        self._version: int | None = None
        self._ended = False
        self._changed = threading.Condition()
        self._end_orphan()
        _allow_many_connections()
        with (folder / "pid").open("wb") as pid_file:
            # The child inherits the lock, so the pid is valid for as long as the lock is held.
            try_lock(pid_file)
            self._process = subprocess.Popen(
                [program, "-c", "mosquitto.conf"],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[pid_file.fileno()],
                start_new_session=True,  # On Ctrl-C, the hub still needs its broker.
            )
            pid_file.write(str(self._process.pid).encode())
        self._reader = threading.Thread(
            target=self._read_log, args=[self._process.stderr], name="mosquitto", daemon=True
        )
        self._reader.start()
        with self._changed:
            self._changed.wait_for(lambda: self._version or self._ended, _PATIENCE_SECONDS)
        if (self._version or 0) < 2:
            self.stop()
            raise EdgeError(
                f"Mosquitto did not start: {self.last_output} The hub needs version 2, with TLS, "
                "and its port free; a system's own Mosquitto may hold that."
            )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def last_output(self) -> str:
        with self._changed:
            return one_line(" ".join(self._last_lines))

    def reload(self) -> bool:
        """Reload the rules and the revocation list. Return False if Mosquitto does not respond."""
        with self._changed:
            before = self.reloaded_at
            # It loses a signal that comes while it is still busy with the last reload.
            for _ in range(_PATIENCE_SECONDS):
                if sys.platform != "win32":
                    self._process.send_signal(signal.SIGHUP)
                if self._changed.wait_for(lambda: self.reloaded_at > before or self._ended, 1):
                    break
            return self.reloaded_at > before

    def connections(self) -> dict[str, ClientConnection]:
        """Return the open connections by client id."""
        with self._changed:
            return dict(self._connections)

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._reader.join(5)

    def _end_orphan(self) -> None:
        """End a Mosquitto that a killed hub left. It holds the port and misses revocations."""
        path, deadline = self._folder / "pid", time.monotonic() + _PATIENCE_SECONDS
        if is_locked(path):
            with suppress(ValueError, ProcessLookupError):
                os.kill(int(path.read_text()), signal.SIGTERM)
        while is_locked(path):
            if time.monotonic() > deadline:
                raise EdgeError(f"An earlier Mosquitto still holds {path}. End that process.")
            time.sleep(0.05)

    def _read_log(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                with self._changed:
                    self._note(line.decode(errors="replace").rstrip("\n"))
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _note(self, line: str) -> None:
        self._last_lines.append(line)
        log.debug("Mosquitto: %s", one_line(line))
        if found := _ARRIVED.fullmatch(line):
            self._connections[found[1]] = ClientConnection(found[2], time.monotonic())
            if len(self._connections) > _MOST_CLIENTS:
                del self._connections[next(iter(self._connections))]
        elif found := _LEFT.fullmatch(line):
            self._connections.pop(found[1] or found[2], None)
        elif found := _RUNNING.fullmatch(line):
            self._version = int(found[1])
            self._changed.notify_all()
        elif line == "Reloading config.":
            self.reloaded_at = time.monotonic()
            self._changed.notify_all()


def _allow_many_connections() -> None:
    """Raise the limit on open files: each device takes one, and the default is 256 or 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MOST_CLIENTS if hard == resource.RLIM_INFINITY else min(hard, _MOST_CLIENTS)
        for most in (min(wanted, _MACOS_OPEN_MAX), wanted):  # macOS may refuse the second.
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
