"""`logs`: the end of the log of a device's agent."""

from dataclasses import dataclass

from host_tools.connection.routes import connect
from host_tools.fleet.home import Fleet
from host_tools.fleet.selection import select_devices
from sdk.base.progress import Progress, ignore_progress
from sdk.errors import InputError
from sdk.protocol.requests import LogsRequest


@dataclass(frozen=True)
class Logs:
    device: str
    lines: tuple[str, ...]


def logs(device: str, *, lines: int = 100, progress: Progress = ignore_progress) -> Logs:
    """Fetch the last `lines` lines of the log of a device's agent."""
    if lines < 1:
        raise InputError(f"--lines is {lines}. Give 1 or more.")
    fleet = Fleet.open()
    with connect(fleet, select_devices(fleet, [device], None, {}), progress) as session:
        return Logs(device, session.ask(session.peers[device], LogsRequest(lines)))
