"""`device add`: enrols a device, or upgrades one, over ssh or by way of a file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from host_tools.connection.routes import connect
from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from host_tools.connection.ssh.client import Ssh, check_destination
from host_tools.enrolment.by_file import enrol_by_file
from host_tools.enrolment.initial_deployment import DueModels
from host_tools.enrolment.offers import (
    check_device_target,
    check_tags,
    offer_for,
    with_certificate,
)
from host_tools.enrolment.register import summary
from host_tools.enrolment.remote import AskPassword, run_installer
from host_tools.enrolment.request import Enrolment, EnrolmentRequest
from host_tools.fleet.devices import Device, SshAccess, all_devices, read_device, register
from host_tools.fleet.home import Fleet
from host_tools.fleet.logins import GIVE_A_LOGIN, Credentials, LoginChoice
from host_tools.hub.broker.authority import revoke_certificate
from sdk.base.formats import check_name
from sdk.base.paths import LOCAL_DEVICE, SERVICE
from sdk.base.progress import Progress, ignore_progress
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError, LinkError
from sdk.protocol.broker import TUNNEL_PORT, Broker
from sdk.setup.device_config import DeviceConfig, render_config
from sdk.setup.diagnosis import Diagnosis, DoctorRequest
from sdk.setup.installation import Installation
from sdk.setup.wheel import WHEEL_NAME, check_package, own_wheel

_HELLO_SECONDS = 30
_PROBE_SECONDS = 300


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
    request = EnrolmentRequest(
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
        return enrol_by_file(request, Path(output), progress)
    client = Ssh(check_destination(ssh or ""))
    offer = offer_for(fleet, name, request.login, known, over_ssh=True)
    progress(f"logging in to {ssh}")
    with client.logged_in() as login:
        return _over_ssh(request, login, offer, ask_password, progress)


def _over_ssh(
    request: EnrolmentRequest,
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
    offer = with_certificate(request.fleet, offer, expected)
    done = install(offer)
    if offer.device_certificate and done.key != expected:  # Only now is its key known.
        install(with_certificate(request.fleet, offer, done.key))

    # The device's own config decides which broker its agent connects to.
    link, fleet_broker = Broker(done.broker) if done.broker else None, request.fleet.settings.broker
    port = None
    if (
        link
        and link.is_loopback
        and (link.port == TUNNEL_PORT or not fleet_broker or fleet_broker.is_loopback)
    ):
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
    notes += request.share(device)
    if port is not None and fleet_broker is not None:
        notes.append(f"This device is reached through ssh, and not through {fleet_broker.url}.")
    if fleet_broker is not None and done.broker != fleet_broker.url and request.lacks_login(offer):
        notes.append(f"It has yet to move to {fleet_broker.url}. {GIVE_A_LOGIN}")
    if (
        fleet_broker
        and done.username
        and done.username == fleet_broker.username
        and not request.login.is_given
    ):
        notes.append(f"It holds your own login at the broker. {GIVE_A_LOGIN}")
    doctor, unreachable = done.doctor, None
    due = DueModels(request.fleet, device, request.known)
    given = due.missed()
    try:
        with connect(request.fleet, [device], progress, {device.name: ssh}) as session:
            peer = session.peers[device.name]
            session.greet(_HELLO_SECONDS)
            if peer.online or (port is None and not peer.unreachable):
                given = due.give(session, progress, stay=peer.online)
            doctor = _diagnose_agent(session, peer) or doctor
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


def _diagnose_agent(session: Session, peer: Peer) -> Diagnosis | None:
    """Run `doctor` in the agent. That tests the link, and what the agent's sandbox can reach."""
    if not peer.online:
        hint = f"The agent does not answer. On the device, see: journalctl -u {SERVICE}"
        raise LinkError(peer.unreachable or hint)
    if not session.wait(lambda: bool(peer.report and peer.report.capabilities), _PROBE_SECONDS):
        return None
    return session.ask(peer, DoctorRequest())


def _check_name(fleet: Fleet, name: str) -> Device | None:
    if check_name(name, "device").lower() == LOCAL_DEVICE:
        raise InputError("The name 'local' stands for this computer. Choose another.")
    # On macOS and Windows, names that differ only in case would share a file.
    for other in all_devices(fleet):
        if other.name != name and other.name.lower() == name.lower():
            raise InputError(f"'{other.name}' is enrolled already. Use that name, or another.")
    return read_device(fleet, name)
