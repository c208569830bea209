"""Enrols or upgrades a device by writing a config that the user installs there by hand."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from host_tools.base.configs import config_kind, outdated_link, settings_in, write_config
from host_tools.connection.routes import connect
from host_tools.enrolment.initial_deployment import DueModels
from host_tools.enrolment.offers import (
    check_secret_file,
    offer_for,
    wheel_beside,
    with_certificate,
)
from host_tools.enrolment.register import summary
from host_tools.enrolment.request import Enrolment, EnrolmentRequest
from host_tools.fleet.devices import Device, SshAccess, register
from host_tools.fleet.logins import GIVE_A_LOGIN, Credentials, LoginChoice, user_in
from host_tools.hub.broker.authority import manages_broker
from sdk.base.files import write_atomically
from sdk.base.progress import Progress
from sdk.base.text import read_text_file
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError, LinkError
from sdk.hardware.targets import PLAIN_TARGET
from sdk.setup.device_config import CONFIG_FORMAT, DeviceConfig, parse_config, render_config
from sdk.setup.wheel import WHEEL_INSTALLER, own_wheel


def enrol_by_file(request: EnrolmentRequest, path: Path, progress: Progress) -> Enrolment:
    fleet, known = request.fleet, request.known
    own = {"fleet": fleet.id, "name": request.name, "join_token": None}
    check_secret_file(path, config_kind(f"config of '{request.name}'", CONFIG_FORMAT, **own))
    wheel = wheel_beside(path, request.packages)
    login, existing = request.login, settings_in(path, CONFIG_FORMAT)
    fleet_broker, notes = fleet.settings.broker, []
    if not (manages_broker(fleet) or (known and known.tunnel_port)):
        login = login.or_existing(existing, fleet_broker)
        is_left_open = known is None or user_in(existing) == (None, None)
        if fleet_broker and fleet_broker.has_login and not login.is_given and is_left_open:
            # The file can still be completed by hand, unlike an enrolment over ssh.
            login = LoginChoice(Credentials())
            notes.append(f"{path} holds no login yet, so the device cannot connect. {GIVE_A_LOGIN}")
    offer = offer_for(fleet, request.name, login, known, over_ssh=False)
    written = _key_in(path) if existing else ""
    if known is not None and (not written or SigningKey(written).public != known.key):
        offer = replace(offer, device_key="")
        notes.append("The device keeps its key, so this file only upgrades it.")
    elif known is not None:
        if request.lacks_login(offer):  # The file may be the one that first installs it.
            raise InputError(f"{path} needs a login at the broker. {GIVE_A_LOGIN}")
        offer = replace(offer, device_key=written)
    if request.lacks_login(offer):
        notes.append(f"It keeps its link and its login too. To change them: {GIVE_A_LOGIN}")
    elif offer.broker is None:
        notes.append(
            "No broker is set, so this device takes only bundles from `edge-agent load`. To deploy "
            "to it, run `edge init --broker URL` and repeat this command."
        )
    if request.target is None:
        notes.append(f"It counts as '{PLAIN_TARGET.name}'. For a Jetson or a Coral, give --target.")

    key = known.key if known else SigningKey(offer.device_key).public
    offer = with_certificate(fleet, offer, key)
    write_atomically(wheel, own_wheel())
    notes += write_config(path, render_config(offer), _outdated(existing, request, offer))
    access = known.ssh if known else None
    if access is not None and not (offer.broker and offer.broker.is_loopback):
        access = SshAccess(access.destination)
    device = Device(request.name, key, request.target or PLAIN_TARGET.name, request.tags, access)
    register(fleet, device)
    faults, due = request.share(device), DueModels(fleet, device, known)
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


def _key_in(path: Path) -> str:
    """Return the key in an earlier config of this device."""
    return parse_config(read_text_file(path), str(path), None, {"device_key": "0" * 64}).device_key


def _outdated(
    existing: Mapping[str, Any], request: EnrolmentRequest, offer: DeviceConfig
) -> list[str]:
    """Return the settings of an earlier config that the host must overwrite."""
    settings, is_given = request.fleet.settings, request.login.is_given
    is_tunnel = offer.broker is not None and offer.broker.is_tunnel
    moved = is_tunnel or settings.broker_revision > existing.get("broker_revision", 0)
    is_issued = (
        is_tunnel or offer.device_certificate is not None or "device_certificate" in existing
    )
    link = outdated_link(existing, settings.broker, moved=moved, new_login=is_given or is_issued)
    renewed = ["format", "root_key", "device_key", "device_certificate", *link]
    if moved or is_given:
        renewed.append("broker_revision")
    if offer.broker is None and (moved or "broker.password" in link):
        renewed.append("broker")
    return renewed
