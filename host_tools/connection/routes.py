"""Connects to each device: through the fleet's broker, or the embedded one with or without ssh."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from host_tools.connection.embedded_broker import (
    BrokerClient,
    Endpoint,
    embedded_broker,
    loopback_login,
    new_password,
)
from host_tools.connection.interruption import explaining_interrupt
from host_tools.connection.local_agent import LocalAgent, running_agent_link
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import GREETING_SECONDS, Session
from host_tools.connection.ssh.client import Ssh
from host_tools.connection.ssh.tunnels import Tunnels
from host_tools.fleet.devices import Device
from host_tools.fleet.history import open_history
from host_tools.fleet.home import Fleet
from sdk.base.locks import locked
from sdk.base.paths import local_folder
from sdk.base.progress import Progress
from sdk.errors import LinkError

_LOCAL_LOCK_SECONDS = 3600
_LOCAL_START_SECONDS = 120
# Time for an agent that has just started to try its runtimes.
_REPORT_SECONDS = 30
# Time to type a password.
_TUNNEL_SECONDS = 180


@contextmanager
def connect(
    fleet: Fleet,
    devices: Sequence[Device],
    progress: Progress,
    logins: Mapping[str, Ssh] | None = None,
    *,
    greet: bool = True,
    may_watch: bool = False,
) -> Iterator[Session]:
    """Open a session in which the online devices have said hello. It leaves nothing running.

    `logins` holds ssh connections that are open already, by device. With `may_watch`, a key that
    cannot sign will do: it reads what the broker retains. So does a dry run, with any key.
    """
    with open_history(fleet) as history, ExitStack() as stack:
        watches = fleet.dry_run or (may_watch and not (fleet.is_owner or fleet.can_sign))
        session = Session(fleet, history, [Peer(device) for device in devices], read_only=watches)
        stack.enter_context(explaining_interrupt(session))  # Once `local` has sent its last report.
        stack.callback(session.close)
        local = [peer for peer in session.peers.values() if peer.device.is_local]
        tunnelled = [peer for peer in session.peers.values() if peer.device.tunnel_port]
        remote = [
            peer
            for peer in session.peers.values()
            if not (peer.device.is_local or peer.device.tunnel_port)
        ]
        progress("connecting")
        if remote and fleet.settings.broker is not None:
            session.add_route(fleet.settings.broker, remote)
        else:
            for peer in remote:
                peer.unreachable = "No broker is set. Run `edge init --broker URL`."
        if local:
            _reach_local(session, local[0], stack, progress)
        if tunnelled:
            tunnels = stack.enter_context(Tunnels(fleet, tunnelled, progress, logins or {}))
            stack.callback(session.close)
            session.watchdogs.append(tunnels.tend)
            session.add_route(tunnels.broker, tunnelled)
        session.start()
        if tunnelled:
            session.wait(tunnels.settled, _TUNNEL_SECONDS)
        if local and not session.wait(lambda: local[0].online, _LOCAL_START_SECONDS):
            raise LinkError("The local agent does not answer. Run `edge doctor`.")
        if fleet.dry_run:
            _await_reports(session, [*local, *tunnelled])
        if greet:
            session.greet()
        yield session


def _await_reports(session: Session, peers: Sequence[Peer]) -> None:
    """Wait for the devices of the embedded broker, which has retained nothing of them."""

    def has_reported(peer: Peer) -> bool:
        return bool(peer.retained_report and peer.report and peer.report.capabilities)

    session.wait_while_it_shrinks(
        lambda: sum(not (peer.online or peer.unreachable) for peer in peers), GREETING_SECONDS
    )
    session.wait(lambda: all(has_reported(peer) for peer in peers if peer.online), _REPORT_SECONDS)


def _reach_local(session: Session, peer: Peer, stack: ExitStack, progress: Progress) -> None:
    lock = local_folder() / "lock"
    stack.enter_context(locked(lock, _LOCAL_LOCK_SECONDS, "Another `edge` command", progress))
    running = running_agent_link()
    port, password = (running.port, running.password) if running else (0, new_password())
    clients = {peer.device.name: BrokerClient(peer.device.key, password)}
    broker = stack.enter_context(embedded_broker(Endpoint(session.fleet.id, clients.get), port))
    # These run in reverse: the agent stops, its last report is read, and then the broker stops.
    stack.callback(session.close)
    stack.callback(session.drain)
    agent = stack.enter_context(LocalAgent(loopback_login(broker.port, peer.device.name, password)))
    session.watchdogs.append(agent.ensure_running)
    session.add_route(broker, [peer])
