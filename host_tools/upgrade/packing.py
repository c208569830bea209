"""Chooses the agent to send, and signs an upgrade with the wheels that each device lacks."""

from collections.abc import Sequence
from pathlib import Path

from host_tools.artifacts.version_store import VersionStore
from host_tools.base.paths import PathLike
from host_tools.fleet.home import Fleet
from host_tools.upgrade.resolution import NeedsEnrolmentError, lacking_wheels
from host_tools.upgrade.wheels import Platform, Wheel, WheelSource, read_wheel
from sdk.base.text import format_limit
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.seal import Seal
from sdk.errors import InputError
from sdk.limits import MAX_UPGRADE_BYTES, MAX_UPGRADE_WHEELS
from sdk.protocol import wire
from sdk.protocol.messages import Report
from sdk.protocol.upgrades import Upgrade
from sdk.setup.wheel import WHEEL_NAME, own_wheel

# Enrolment installs these only for a device that serves HTTP.
_HTTP_SERVER = {"starlette", "uvicorn"}


class Packer:
    """`wheels` are the user's files and folders. `scratch` holds what is made or fetched."""

    def __init__(self, fleet: Fleet, wheels: Sequence[PathLike], scratch: Path) -> None:
        given = _checked(wheels)
        self._fleet, self._source = fleet, WheelSource(scratch, given)
        self._versions: dict[tuple[Path, ...], str] = {}
        self._agent = _given_agent(given) or _own_agent(scratch)
        self.agent = str(self._agent.version)
        self.build = Blob.of_file(self._agent.path).sha256

    def pack(self, report: Report) -> str:
        """Put the upgrade for the device of `report` into the version store. Return its version."""
        board, base = report.board, report.platform
        if not (base and base.glibc and board.python and board.machine):
            raise NeedsEnrolmentError("Its system has no glibc, which the wheels need.")
        runtimes = {each.runtime: each.version for each in report.capabilities if each.version}
        lacking = lacking_wheels(
            self._agent,
            Platform(board.python, board.machine, base.glibc),
            runtimes | base.packages,
            self._source.fetch,
            extras=("http",) * (base.packages.keys() >= _HTTP_SERVER),
        )
        paths = tuple(each.path for each in (self._agent, *lacking))
        if paths not in self._versions:
            self._versions[paths] = self._store(paths)
        return self._versions[paths]

    def _store(self, paths: Sequence[Path]) -> str:
        size = sum(path.stat().st_size for path in paths)
        if len(paths) > MAX_UPGRADE_WHEELS or size > MAX_UPGRADE_BYTES:
            raise NeedsEnrolmentError(
                f"It lacks more than the {MAX_UPGRADE_WHEELS} wheels or "
                f"{format_limit(MAX_UPGRADE_BYTES)} that an upgrade can hold."
            )
        version_store = VersionStore(self._fleet)
        with version_store.staging() as folder:
            staged = BlobDirectory(folder)
            upgrade = Upgrade({path.name: staged.write(path.read_bytes()) for path in paths})
            seal = Seal.of(upgrade.version, self._fleet.id, self._fleet.deploy_key())
            return version_store.put(wire.encode(upgrade), seal, folder)


def _checked(wheels: Sequence[PathLike]) -> list[Path]:
    if isinstance(wheels, str | Path):
        raise InputError(f"Give the wheels as a list, such as [{str(wheels)!r}].")
    paths = [Path(each).absolute() for each in wheels]
    for path in paths:
        if not (path.is_dir() or (path.is_file() and path.suffix == ".whl")):
            raise InputError(f"--wheels takes a folder or a .whl file, and {path} is neither.")
    return paths


def _given_agent(given: Sequence[Path]) -> Wheel | None:
    """Only a wheel that the user names is an agent. A folder may hold a stale one."""
    wheels = [read_wheel(path) for path in dict.fromkeys(given) if path.is_file()]
    agents = [each for each in wheels if each.name == "edgeship"]
    if len(agents) > 1:
        raise InputError(f"--wheels names {len(agents)} wheels of edgeship. Give only one.")
    return agents[0] if agents else None


def _own_agent(folder: Path) -> Wheel:
    (folder / WHEEL_NAME).write_bytes(own_wheel())
    return read_wheel(folder / WHEEL_NAME)
