"""The options and the result of `device add`, whether over ssh or by file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from host_tools.enrolment.grants import share_revocation
from host_tools.enrolment.initial_deployment import GivenModel
from host_tools.enrolment.register import EnrolledDevice
from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet
from host_tools.fleet.logins import LoginChoice
from sdk.setup.device_config import DeviceConfig
from sdk.setup.diagnosis import Diagnosis


@dataclass(frozen=True)
class Enrolment:
    device: EnrolledDevice
    notes: tuple[str, ...]
    # The models that the device gets because they were deployed to its target and tags.
    models: tuple[GivenModel, ...] = ()
    # True if an enrolled device's agent was upgraded over ssh.
    upgraded: bool = False
    # Why the agent, although it runs, could not be reached after an installation over ssh.
    unreachable: str | None = None
    doctor: Diagnosis | None = None
    app_command: str | None = None
    # Without ssh, the files to copy to the device before you run `install_command` there.
    files: tuple[Path, ...] = ()
    install_command: str | None = None


@dataclass(frozen=True)
class EnrolmentRequest:
    """The checked options of one `device add`."""

    fleet: Fleet
    name: str
    known: Device | None
    target: str | None
    tags: Mapping[str, str]
    python: str | None
    packages: tuple[Path, ...]
    login: LoginChoice

    def installer_arguments(self, config: str) -> list[str]:
        options = [("config", config), ("target", self.target), ("python", self.python)]
        options += [("package", path.name) for path in self.packages]
        return [f"--{option}={value}" for option, value in options if value]

    def lacks_login(self, offer: DeviceConfig) -> bool:
        """Whether only a missing login keeps the offer from naming the fleet's broker."""
        fleet_broker = self.fleet.settings.broker
        if fleet_broker is None:
            return False
        return offer.broker is None or (offer.broker.is_tunnel and not fleet_broker.is_loopback)

    def share(self, device: Device) -> list[str]:
        """Tell other hosts of a device that is or was on the broker. Return what went wrong."""
        private = device.tunnel_port and (self.known is None or self.known.tunnel_port)
        return [] if private or (fault := share_revocation(self.fleet)) is None else [fault]
