"""`device add`: enrols a device, or upgrades one, over ssh or by way of a file."""

import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from host_tools.base.configs import config_kind, outdated_link, settings_in, write_config
from host_tools.connection.peer import Peer
from host_tools.connection.routes import connect
from host_tools.connection.session import Session
from host_tools.connection.ssh.client import Ssh, check_destination
from host_tools.enrolment.grants import share_revocation
from host_tools.enrolment.initial_deployment import Due, GivenModel
from host_tools.enrolment.offers import (
    certified,
    check_device_target,
    check_secret_file,
    check_tags,
    offer_for,
    wheel_beside,
)
from host_tools.enrolment.register import EnrolledDevice, summary
from host_tools.enrolment.remote import AskPassword, run_installer
from host_tools.fleet.devices import Device, SshAccess, all_devices, read_device, register
from host_tools.fleet.home import Fleet
from host_tools.fleet.logins import GIVE_A_LOGIN, Credentials, LoginChoice, user_in
from host_tools.hub.broker.authority import manages_broker, revoke_certificate
from sdk.base.files import write_atomically
from sdk.base.formats import check_name
from sdk.base.paths import LOCAL_DEVICE, SERVICE
from sdk.base.progress import Progress, ignore_progress
from sdk.base.text import read_text_file
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError, LinkError
from sdk.hardware.targets import PLAIN_TARGET
from sdk.protocol.broker import TUNNEL_PORT, Broker
from sdk.setup.device_config import CONFIG_FORMAT, DeviceConfig, parse_config, render_config
from sdk.setup.diagnosis import Diagnosis, DoctorRequest
from sdk.setup.installation import Installation
from sdk.setup.wheel import WHEEL_INSTALLER, WHEEL_NAME, check_package, own_wheel

# Any board whose models run on its processor.
_HELLO_SECONDS = 30
_PROBE_SECONDS = 300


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
class _Request:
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


def add_device(
    name: str,
    *,
    ssh: str | None = None,
    output: str | os.PathLike[str] | None = None,
    target: str | None = None,
    tags: Mapping[str, str] | None = None,
    python: str | None = None,
    packages: Sequence[str | os.PathLike[str]] = (),
    credentials: Credentials | None = None,
    share_login: bool = False,
    ask_password: AskPassword | None = None,
    progress: Progress = ignore_progress,
) -> Enrolment:
    """Enrol a device, and either install its agent through `ssh` or write its config to `output`.

    The device gets the models that were deployed to its target and tags. Calling this for an
    enrolled device upgrades its agent. The device keeps its key, and keeps its target, tags and ssh
    address unless you give new ones. A tag with an empty value is removed.

    At a broker of your own, the device logs in with `credentials`, or with your login if you pass
    `share_login`. If sudo on the device needs a password, `ask_password` is called with the prompt
    and must return the password.
    """
    fleet = Fleet.open()
    fleet.require_owner("Enrolling a device")
    known = _check_name(fleet, name)
    if ssh is None and output is None and known is not None and known.ssh is not None:
        ssh = known.ssh.destination
    if (ssh is None) == (output is None):
        raise InputError(
            "Give either --ssh USER@HOST, or -o FILE to install on the device by hand."
        )
    if target is not None:
        check_device_target(target)
    merged = {**(known.tags if known else {}), **check_tags(tags or {})}
    request = _Request(
        fleet=fleet,
        name=name,
        known=known,
        target=target or (known.target if known else None),
        tags=check_tags({key: value for key, value in merged.items() if value}),
        python=python,
        packages=tuple(check_package(Path(each)) for each in packages),
        login=LoginChoice(credentials, share_login),
    )
    if output is not None:
        return _by_file(request, Path(output), progress)
    with_login = Ssh(check_destination(ssh or ""))
    offer = offer_for(fleet, name, request.login, known, over_ssh=True)
    progress(f"logging in to {ssh}")
    with with_login.logged_in() as login:
        return _over_ssh(request, login, offer, ask_password, progress)


def _over_ssh(
    request: _Request,
    ssh: Ssh,
    offer: DeviceConfig,
    ask_password: AskPassword | None,
    progress: Progress,
) -> Enrolment:
    files = {WHEEL_NAME: own_wheel(), **{path.name: path.read_bytes() for path in request.packages}}
    arguments = [*request.installer_arguments("agent.toml"), "--keep-key"]

    def install(config: DeviceConfig) -> Installation:
        sent = {**files, "agent.toml": render_config(config).encode()}
        return run_installer(ssh, sent, arguments, request.python, ask_password, progress)

    expected = request.known.key if request.known else SigningKey(offer.device_key).public
    offer = certified(request.fleet, offer, expected)
    done = install(offer)
    if offer.device_certificate and done.key != expected:  # Only now is its key known.
        install(certified(request.fleet, offer, done.key))

    # The device's own config has the last word on where its agent listens.
    link, stock = Broker(done.broker) if done.broker else None, request.fleet.settings.broker
    port = None
    if link and link.is_loopback and (link.port == TUNNEL_PORT or not stock or stock.is_loopback):
        port = link.port
    access = SshAccess(ssh.destination, port)
    if port is not None and done.username == request.name:
        access = replace(access, password=_tunnel_password(offer, request.known))
    device = Device(request.name, done.key, done.target, request.tags, access)
    register(request.fleet, device)
    notes = list(done.notes)
    if request.known is not None and request.known.key != done.key:
        notes.append(f"'{device.name}' has a new key. The one that it had is no longer accepted.")
        revoke_certificate(request.fleet, "device", request.known.key)
    notes += _share(request.fleet, device, request.known)
    if port is not None and stock is not None:
        notes.append(f"This device is reached through ssh, and not through {stock.url}.")
    if stock is not None and done.broker != stock.url and _lacks_login(request, offer):
        notes.append(f"It has yet to move to {stock.url}. {GIVE_A_LOGIN}")
    if stock and done.username and done.username == stock.username and not request.login.is_made:
        notes.append(f"It holds your own login at the broker. {GIVE_A_LOGIN}")
    doctor, unreachable = done.doctor, None
    due = Due(request.fleet, device, request.known)
    given = due.missed()
    try:
        with connect(request.fleet, [device], progress, {device.name: ssh}) as session:
            peer = session.peers[device.name]
            session.greet(_HELLO_SECONDS)
            if peer.online or (port is None and not peer.unreachable):
                given = due.give(session, progress, stay=peer.online)
            doctor = _ask_the_service(session, peer) or doctor
    except LinkError as error:
        unreachable = str(error)
    return Enrolment(
        device=summary(request.fleet, device),
        notes=(*notes, *given.notes),
        models=given.models,
        upgraded=done.upgraded,
        unreachable=unreachable,
        doctor=doctor,
        app_command=done.app_command,
    )


def _tunnel_password(offer: DeviceConfig, known: Device | None) -> str | None:
    if offer.broker is not None and offer.broker.is_tunnel:
        return offer.broker.password
    return known.ssh.password if known and known.ssh else None


def _lacks_login(request: _Request, offer: DeviceConfig) -> bool:
    """Whether only that keeps the offer from naming the fleet's broker."""
    stock = request.fleet.settings.broker
    if stock is None:
        return False
    return offer.broker is None or (offer.broker.is_tunnel and not stock.is_loopback)


def _ask_the_service(session: Session, peer: Peer) -> Diagnosis | None:
    """Proves the link, and shows what the agent can reach from inside its sandbox."""
    if not peer.online:
        look = f"The agent does not answer. On the device, see: journalctl -u {SERVICE}"
        raise LinkError(peer.unreachable or look)
    if not session.wait(lambda: bool(peer.report and peer.report.capabilities), _PROBE_SECONDS):
        return None
    return session.ask(peer, DoctorRequest())


def _by_file(request: _Request, path: Path, progress: Progress) -> Enrolment:
    fleet, known = request.fleet, request.known
    own = {"fleet": fleet.id, "name": request.name, "join_token": None}
    check_secret_file(path, config_kind(f"config of '{request.name}'", CONFIG_FORMAT, **own))
    wheel = wheel_beside(path, request.packages)
    login, held = request.login, settings_in(path, CONFIG_FORMAT)
    stock, notes = fleet.settings.broker, []
    if not (manages_broker(fleet) or (known and known.tunnel_port)):
        login = login.or_kept(held, stock)
        is_left_open = known is None or user_in(held) == (None, None)
        if stock and stock.has_login and not login.is_made and is_left_open:
            # The file can still be completed by hand, unlike an enrolment over ssh.
            login = LoginChoice(Credentials())
            notes.append(f"{path} holds no login yet, so the device cannot connect. {GIVE_A_LOGIN}")
    offer = offer_for(fleet, request.name, login, known, over_ssh=False)
    written = _key_in(path) if held else ""
    if known is not None and (not written or SigningKey(written).public != known.key):
        offer = replace(offer, device_key="")
        notes.append("The device keeps its key, so this file only upgrades it.")
    elif known is not None:
        if _lacks_login(request, offer):  # The file may be the one that first installs it.
            raise InputError(f"{path} is to hold a login at the broker. {GIVE_A_LOGIN}")
        offer = replace(offer, device_key=written)
    if _lacks_login(request, offer):
        notes.append(f"It keeps its link and its login too. To change them: {GIVE_A_LOGIN}")
    elif offer.broker is None:
        notes.append(
            "No broker is set, so this device takes only bundles from `edge-agent load`. To deploy "
            "to it, run `edge init --broker URL` and repeat this command."
        )
    if request.target is None:
        notes.append(f"It counts as '{PLAIN_TARGET.name}'. For a Jetson or a Coral, give --target.")

    key = known.key if known else SigningKey(offer.device_key).public
    offer = certified(fleet, offer, key)
    write_atomically(wheel, own_wheel())
    notes += write_config(path, render_config(offer), _outdated(held, request, offer))
    access = known.ssh if known else None
    if access is not None and not (offer.broker and offer.broker.is_loopback):
        access = SshAccess(access.destination)
    device = Device(request.name, key, request.target or PLAIN_TARGET.name, request.tags, access)
    register(fleet, device)
    faults, due = _share(fleet, device, known), Due(fleet, device, known)
    notes += faults
    given = due.missed()
    if due.entries and fleet.settings.broker and not (faults or device.tunnel_port):
        with suppress(LinkError), connect(fleet, [device], progress, greet=False) as session:
            given = due.give(session, progress, stay=False)
    python = request.python or "python3"
    command = ["sudo", python, WHEEL_INSTALLER, *request.installer_arguments(path.name)]
    return Enrolment(
        device=summary(fleet, device),
        notes=(*notes, *given.notes),
        models=given.models,
        files=(path, wheel, *request.packages),
        install_command=shlex.join(command),
    )


def _share(fleet: Fleet, device: Device, known: Device | None) -> list[str]:
    """Only a device that is or was on the broker concerns other hosts."""
    private = device.tunnel_port and (known is None or known.tunnel_port)
    return [] if private or (fault := share_revocation(fleet)) is None else [fault]


def _key_in(path: Path) -> str:
    """The key in an earlier config of this device."""
    return parse_config(read_text_file(path), str(path), None, {"device_key": "0" * 64}).device_key


def _outdated(held: Mapping[str, Any], request: _Request, offer: DeviceConfig) -> list[str]:
    """The settings of an earlier config that are the host's to write."""
    settings, is_given = request.fleet.settings, request.login.is_made
    is_tunnel = offer.broker is not None and offer.broker.is_tunnel
    moved = is_tunnel or settings.broker_revision > held.get("broker_revision", 0)
    is_issued = is_tunnel or offer.device_certificate is not None or "device_certificate" in held
    link = outdated_link(held, settings.broker, moved=moved, new_login=is_given or is_issued)
    renewed = ["format", "root_key", "device_key", "device_certificate", *link]
    if moved or is_given:
        renewed.append("broker_revision")
    if offer.broker is None and (moved or "broker.password" in link):
        renewed.append("broker")
    return renewed


def _check_name(fleet: Fleet, name: str) -> Device | None:
    if check_name(name, "device").lower() == LOCAL_DEVICE:
        raise InputError("The name 'local' stands for this computer. Choose another.")
    # On macOS and Windows the two would share a file.
    for other in all_devices(fleet):
        if other.name != name and other.name.lower() == name.lower():
            raise InputError(f"'{other.name}' is enrolled already. Use that name, or another.")
    return read_device(fleet, name)
