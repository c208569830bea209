"""One `ssh -R` from a device's loopback to the embedded broker, opened again when it drops."""

import logging
import re
import secrets
import time
from pathlib import Path

from host_tools.connection.ssh.client import (
    LOGIN_SECONDS,
    MARK,
    WAIT_FOR_US,
    Ssh,
    SshCommand,
    can_prompt,
)
from sdk.base.progress import Progress
from sdk.errors import LinkError

log = logging.getLogger("edgeship")

_HOLD = f'echo; echo "{MARK}$$ $PPID $1"; {WAIT_FOR_US}'
# When a link dies silently, sshd keeps its listener for hours. This script ends that one sshd, and
# only if our own script, identified by its token, still runs under it.
_EVICT = (
    'grep -qa "$3" "/proc/$1/cmdline" && grep -Eq "^(sshd|dropbear)" "/proc/$2/comm" && kill "$2"'
)
_HOLDER = re.compile(r"\d+ \d+ [0-9a-f]+")
_NEEDS_A_PERSON = re.compile(r"Permission denied|Host key verification failed")
# The last command's tunnel may take a moment to go.
_ATTEMPTS_ON_A_TAKEN_PORT = 3
_LONGEST_PAUSE_SECONDS = 10


class Tunnel:
    """Call `tend` regularly to open and reopen it. It blocks only during a password prompt."""

    def __init__(
        self, ssh: Ssh, device_port: int, broker_port: int, record: Path, progress: Progress
    ) -> None:
        # Why the tunnel could not be opened. A tunnel that was once open is retried for ever
        # instead.
        self.fault: str | None = None
        self.is_open = False
        self._ssh, self._record, self._progress = ssh, record, progress
        self._device_port = device_port
        self._forward = ("-R", f"127.0.0.1:{device_port}:127.0.0.1:{broker_port}")
        self._refusal = f"forwarding failed for listen port {device_port}"
        self._call: SshCommand | None = None
        self._evicting = self._was_open = self._prompts = False
        self._failures = self._refusals = 0
        self._due = 0.0

    def tend(self) -> None:
        call = self._call
        if self.fault is not None:
            return
        if call is None:
            if time.monotonic() >= self._due:
                self._start(_HOLD, secrets.token_hex(8), options=self._forward)
        elif self._evicting:
            if call.status is not None or time.monotonic() > self._due:
                self.close()
        elif call.status is not None:
            self._failed(call)
        elif self.is_open:
            return
        elif any(line.endswith(self._refusal) for line in list(call.said)):
            self._refused()
        elif call.marked:
            self._record.write_text(call.marked[-1][:100], "utf-8")
            self.is_open = self._was_open = True
            self._failures = self._refusals = 0
        elif time.monotonic() > self._due:
            self._failed(call)

    def close(self) -> None:
        if self._call is not None:
            self._call.close()
        self._call, self._due = None, 0.0
        self.is_open = self._evicting = False

    def _start(self, script: str, *arguments: str, options: tuple[str, ...] = ()) -> None:
        if self._prompts:
            self._progress("")  # A spinner would wipe the prompt.
        try:
            self._call = self._ssh.start(script, *arguments, options=options, prompts=self._prompts)
        except LinkError as error:
            self.fault = str(error)
            return
        if self._prompts:
            self._call.wait(LOGIN_SECONDS, for_mark=True)
        self._due = time.monotonic() + 60

    def _failed(self, call: SshCommand) -> None:
        needs_a_person = not self.is_open and _NEEDS_A_PERSON.search(" ".join(list(call.said)))
        if self.is_open:
            log.warning("The tunnel to %s dropped, and is being reopened.", self._ssh.destination)
        self.close()
        if needs_a_person and can_prompt() and not self._prompts:
            self._prompts = True
        elif needs_a_person or not self._was_open:
            self.fault = str(self._ssh.failure(call))
        else:
            self._due = time.monotonic() + min(self._failures, _LONGEST_PAUSE_SECONDS)
            self._failures += 1

    def _refused(self) -> None:
        self.close()
        self._refusals += 1
        holder = self._record.read_text("utf-8") if self._record.exists() else ""
        if self._refusals >= _ATTEMPTS_ON_A_TAKEN_PORT:
            self.fault = (
                f"sshd on {self._ssh.destination} will not open port {self._device_port} for the "
                "tunnel. Either `edge` on another computer has it, or had it when its link died "
                "(end that ssh session on the device), or sshd's AllowTcpForwarding forbids it."
            )
        elif _HOLDER.fullmatch(holder):
            self._start(_EVICT, *holder.split())
            self._evicting = True
