"""The local device: this computer, with a real agent that lives as long as one command."""

import subprocess
import tempfile
from contextlib import suppress

from msgspec.structs import replace

from host_tools.fleet.devices import Device, new_config, read_device, register
from host_tools.fleet.home import PRIVATE, Fleet
from sdk.bundle.signing import SigningKey
from sdk.children import python_command
from sdk.device_config import DeviceConfig, parse_config, render_config
from sdk.errors import LinkError
from sdk.files import write_atomically
from sdk.locks import is_locked, locked
from sdk.places import LOCAL_DEVICE, local_config, local_folder, local_store
from sdk.protocol.broker import Broker
from sdk.store import Store
from sdk.text import one_line, read_text_file


def local_device(fleet: Fleet) -> Device:
    """Enrolled on first use, like any other device."""
    with locked(fleet.folder / "lock", timeout=30):
        if not local_config().exists():
            local_folder().mkdir(exist_ok=True)
            # Relative, so that EDGE_HOME can be moved.
            _write(replace(new_config(fleet, LOCAL_DEVICE, None), store=local_store().name))
        device = Device(LOCAL_DEVICE, SigningKey(_read().device_key).public, LOCAL_DEVICE, {})
        if read_device(fleet, LOCAL_DEVICE) != device:
            register(fleet, device)
    return device


def running_agent_link() -> Broker | None:
    """Where and how an agent that is already running on the local store logs in."""
    return _read().broker if is_locked(Store(local_store()).lock) else None


class LocalAgent:
    """Keeps an agent on the local store while the context lasts, starting one if none runs."""

    def __init__(self, broker: Broker) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - closed on exit
        _write(replace(_read(), broker=broker))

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


def _read() -> DeviceConfig:
    return parse_config(read_text_file(local_config()), str(local_config()))


def _write(config: DeviceConfig) -> None:
    write_atomically(local_config(), render_config(config).encode(), PRIVATE)
