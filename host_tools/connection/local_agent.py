"""The local device: this computer, with a real agent that lives as long as one command."""

import subprocess
import tempfile
from contextlib import suppress

from msgspec.structs import replace

from host_tools.fleet.local_device import read_local_config, write_local_config
from sdk.base.locks import is_locked
from sdk.base.paths import local_config, local_store
from sdk.base.process import python_command
from sdk.base.text import one_line
from sdk.errors import LinkError
from sdk.protocol.broker import Broker
from sdk.store.reader import Store


def running_agent_link() -> Broker | None:
    """Return the broker login of the agent that runs on the local store, or None if none runs."""
    return read_local_config().broker if is_locked(Store(local_store()).lock) else None


class LocalAgent:
    """Keeps an agent on the local store while the context lasts, starting one if none runs."""

    def __init__(self, broker: Broker) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - closed on exit
        write_local_config(replace(read_local_config(), broker=broker))

    def __enter__(self) -> "LocalAgent":
        self.ensure_running()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stderr:
            if self._process is not None:
                assert self._process.stdin is not None
                self._process.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(timeout=20)
                self._process.kill()
                self._process.wait()

    def ensure_running(self) -> None:
        if self._process is None and not is_locked(Store(local_store()).lock):
            self._process = subprocess.Popen(
                python_command("agent.cli", "run", "--attached", "--config", str(local_config())),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                start_new_session=True,
            )
        elif self._process is not None and self._process.poll() is not None:
            self._stderr.seek(0)
            last_line = self._stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise LinkError(
                f"The local agent ended with status {self._process.returncode}. "
                f"{one_line(last_line)} Run `edge doctor`."
            )
