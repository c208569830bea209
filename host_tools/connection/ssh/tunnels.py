"""The embedded broker and the tunnels to it, shared by the commands that run at one time.

A device has one port, so `edge status` during a deployment cannot have a tunnel of its own. The
broker and each tunnel have a lock: whichever command holds it runs that part, the others use it,
and one of them takes over when the holder ends. Links and transfers resume by themselves.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from host_tools.connection.embedded_broker import (
    HOST,
    BrokerClient,
    Endpoint,
    embedded_broker,
    loopback_login,
)
from host_tools.connection.session.peer import Peer
from host_tools.connection.ssh.client import Ssh
from host_tools.connection.ssh.tunnel import Tunnel
from host_tools.fleet.devices import read_device
from host_tools.fleet.home import Fleet, key_at, log
from sdk.base.locks import locked
from sdk.base.progress import Progress
from sdk.errors import BusyError, LinkError
from sdk.protocol.broker import Broker


class Tunnels:
    broker: Broker
    _endpoint: Endpoint

    def __init__(
        self, fleet: Fleet, peers: Sequence[Peer], progress: Progress, logins: Mapping[str, Ssh]
    ) -> None:
        self._fleet = fleet
        self._folder = fleet.folder / "tunnels"
        self._peers, self._progress, self._logins = peers, progress, logins
        self._tunnels: dict[str, Tunnel] = {}
        self._runs_broker = False
        self._stack = ExitStack()

    def __enter__(self) -> "Tunnels":
        record = self._folder / "port"
        with self._stack, locked(self._folder / "starting", 90, "Another `edge` command"):
            password = key_at(self._folder / "login.key").reveal()
            self._endpoint = Endpoint(
                self._fleet.id, partial(_tunnel_client, self._fleet.folder), password
            )
            port = 0
            with suppress(FileNotFoundError, ValueError):
                port = int(record.read_text())
            if self._try_lock("broker"):
                # Reuse the last port if it is free, since other commands may be waiting there.
                try:
                    port = self._run_broker(port)
                except LinkError:
                    port = self._run_broker(0)
                record.write_text(str(port))
            self.broker = loopback_login(port, HOST, password)
            self._stack = self._stack.pop_all()
        devices = (peer.device for peer in self._peers)
        if names := [each.name for each in devices if each.ssh and not each.ssh.password]:
            log.warning(
                "Devices with no password for their tunnel: %d. Give each one, as with `edge "
                "device add %s`.",
                *(len(names), names[0]),
            )
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def tend(self) -> None:
        if not self._runs_broker and self._try_lock("broker"):
            try:
                self._run_broker(self.broker.port)
            except LinkError:  # A killed command's broker lets go of the port a moment later.
                self._run_broker(self.broker.port)
        for peer in self._peers:
            name, access = peer.device.name, peer.device.ssh
            assert access is not None
            assert access.tunnel_port is not None
            if name not in self._tunnels and self._try_lock(f"{name}.lock"):
                ssh = self._logins.get(name) or Ssh(access.destination)
                ports, record = (access.tunnel_port, self.broker.port), f"{name}.holder"
                self._tunnels[name] = Tunnel(ssh, *ports, self._folder / record, self._progress)
                self._stack.callback(self._tunnels[name].close)
            if tunnel := self._tunnels.get(name):
                tunnel.tend()
                peer.unreachable = tunnel.fault

    def settled(self) -> bool:
        """Whether each tunnel that this command runs is open, or has failed."""
        return all(tunnel.is_open or tunnel.fault for tunnel in self._tunnels.values())

    def _try_lock(self, lock: str) -> bool:
        with suppress(BusyError):
            self._stack.enter_context(locked(self._folder / lock, timeout=0))
            return True
        return False

    def _run_broker(self, port: int) -> int:
        broker = self._stack.enter_context(embedded_broker(self._endpoint, port))
        self._runs_broker = True
        return broker.port


def _tunnel_client(home: Path, name: str) -> BrokerClient | None:
    """Look up a tunnelled device at each login, since other commands enrol and remove devices."""
    device = read_device(Fleet.at(home), name)
    if device is None or device.ssh is None or device.ssh.tunnel_port is None:
        return None
    return BrokerClient(device.key, device.ssh.password)
