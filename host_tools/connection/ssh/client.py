"""Runs scripts on a device through the user's own `ssh`, with their keys and settings."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import one_line
from sdk.errors import InputError, LinkError
from sdk.limits import KIB

# Time to type a password.
LOGIN_SECONDS = 150
# Starts each line that is meant for us, among banners and whatever a login script prints.
MARK = "edgeship:"
# This script ends when our end of the pipe closes, however this process dies, and so ends ssh.
WAIT_FOR_US = "while read -r line; do :; done"

_DESTINATION = re.compile(r"(?!-)(?!.*@-)[\w.@:%/\[\]+-]{1,255}", re.ASCII)
_OPTIONS = (
    *("ConnectTimeout=15", "ServerAliveInterval=10", "ServerAliveCountMax=3"),
    # These override settings meant for interactive sessions, which would break ours.
    *("RemoteCommand=none", "ControlPersist=no", "ExitOnForwardFailure=no", "LogLevel=INFO"),
)
_LINE_BYTES = 256 * KIB


def check_destination(text: str) -> str:
    if not _DESTINATION.fullmatch(text):
        raise InputError(
            f"{text!r} is not an ssh destination. Write USER@HOST, ssh://USER@HOST:PORT, or the "
            "name of a Host in your ssh config, where other options go too."
        )
    if "://" not in text and re.fullmatch(r"[^:]+:\d+", text):
        raise InputError(f"ssh takes a port only in a URL. Write ssh://{text}")
    return text


def can_prompt() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


class SshCommand:
    """One running ssh. It keeps the last lines of output, and the lines that start with MARK."""

    def __init__(self, command: list[str], prompts: bool, data: bytes, heard: Progress) -> None:
        self.marked: deque[str] = deque(maxlen=16)
        self.said: deque[str] = deque(maxlen=32)
        self._heard = heard
        self._process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Away from the terminal, a jump host cannot prompt either.
            start_new_session=not prompts,
        )
        self._ended = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._write, args=(data,), daemon=True).start()

    def __enter__(self) -> "SshCommand":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def status(self) -> int | None:
        """The exit status, or None until ssh has ended and its output has been read."""
        if self._process.poll() is not None:
            self._ended.wait(1)  # A proxy command may keep the pipe open.
        return self._process.returncode

    @property
    def last_output(self) -> str:
        return one_line(" ".join(list(self.said)[-3:])) or "it ended with no output"

    def wait(self, timeout: float, for_mark: bool = False) -> None:
        deadline = time.monotonic() + timeout
        while self.status is None and time.monotonic() < deadline:
            if for_mark and self.marked:
                return
            time.sleep(0.02)

    def close_stdin(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.close()

    def close(self) -> None:
        self.close_stdin()
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=2)
        self._process.kill()
        self._process.wait()

    def _write(self, data: bytes) -> None:
        assert self._process.stdin is not None
        rest = memoryview(data)
        with suppress(OSError, ValueError):  # ssh has ended, and will say why.
            while rest:
                rest = rest[self._process.stdin.write(rest[: 64 * KIB]) :]
            if data:
                self.close_stdin()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while line := output.readline(_LINE_BYTES):
                text = line.decode(errors="replace").strip()
                if text.startswith(MARK):
                    self.marked.append(text.removeprefix(MARK))
                elif text:
                    self.said.append(text)
                    self._heard(text)
        self._ended.set()


@dataclass(frozen=True)
class Ssh:
    destination: str
    # The socket of a connection that is logged in already.
    control: str = "none"

    def start(
        self,
        script: str,
        *arguments: str,
        options: Sequence[str] = (),
        prompts: bool = False,
        data: bytes = b"",
        heard: Progress = ignore_progress,
    ) -> SshCommand:
        """Run a line of `sh`, whatever the login shell is. `data` is its standard input."""
        program = shutil.which("ssh")
        if program is None:
            raise LinkError("There is no `ssh` on this computer. Install an OpenSSH client.")
        settings = [*_OPTIONS, *(() if prompts else ("BatchMode=yes",))]
        command = [
            *(program, "-T", "-a", "-x", "-S", self.control, *options),
            *(part for setting in (*settings, "ControlMaster=no") for part in ("-o", setting)),
            *("--", check_destination(self.destination)),
            shlex.join(["exec", "sh", "-c", script, "sh", *arguments]),
        ]
        return SshCommand(command, prompts, data, heard)

    def run(
        self,
        script: str,
        *arguments: str,
        timeout: float = LOGIN_SECONDS,
        data: bytes = b"",
        heard: Progress = ignore_progress,
    ) -> SshCommand:
        """Run a script to its end. Raise only if ssh itself fails or times out."""
        with self.start(script, *arguments, prompts=can_prompt(), data=data, heard=heard) as call:
            if not data:
                call.close_stdin()
            call.wait(timeout)
            if call.status is None:
                raise LinkError(
                    f"{self.destination} did not finish within {timeout:g} s. Try again."
                )
            if call.status == 255:
                raise self.failure(call)
            return call

    def failure(self, call: SshCommand) -> LinkError:
        return LinkError(
            f"ssh to {self.destination} failed: {call.last_output.rstrip('.')}. "
            f"Check that `ssh {self.destination}` works."
        )

    @contextmanager
    def logged_in(self) -> Iterator["Ssh"]:
        """Log in once for many calls, so that a password is asked for once."""
        if os.name == "nt":  # OpenSSH on Windows cannot share a connection.
            yield self
            return
        # Not TMPDIR: a socket's path must be short, and macOS's is not.
        with tempfile.TemporaryDirectory(prefix="edge-", dir="/tmp") as folder:
            shared = replace(self, control=str(Path(folder, "ssh")))
            script, master = f"echo; echo {MARK}; {WAIT_FOR_US}", ("-o", "ControlMaster=yes")
            with shared.start(script, options=master, prompts=can_prompt()) as call:
                call.wait(LOGIN_SECONDS, for_mark=True)
                if not call.marked:
                    raise self.failure(call)
                yield shared
