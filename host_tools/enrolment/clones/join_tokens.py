"""`device image`: the config for a disk image, whose every clone asks to join the fleet."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from host_tools.base.times import now_ms
from host_tools.enrolment.grants import check_new_name, editing_keys, sign_list
from host_tools.enrolment.keys import KeySummary, summarise_key
from host_tools.enrolment.offers import (
    check_device_target,
    check_secret_file,
    check_tags,
    shared_broker,
    wheel_beside,
)
from host_tools.fleet.home import PRIVATE
from host_tools.fleet.logins import Credentials, LoginChoice
from host_tools.fleet.sync import share
from sdk.base.files import write_atomically
from sdk.base.formats import check_name, is_name
from sdk.bundle.signing import SigningKey
from sdk.errors import InputError
from sdk.protocol.records import JOIN, Grant, joining_name
from sdk.setup.device_config import DeviceConfig, render_config
from sdk.setup.wheel import WHEEL_INSTALLER, own_wheel


@dataclass(frozen=True)
class JoinToken:
    token: KeySummary
    # The files to copy to the device that you will clone, before you run `install_command` there.
    files: tuple[Path, ...]
    install_command: str
    notes: tuple[str, ...]


def create_join_token(
    name: str,
    output: str | os.PathLike[str],
    *,
    target: str,
    tags: Mapping[str, str] | None = None,
    credentials: Credentials | None = None,
    share_login: bool = False,
) -> JoinToken:
    """Write the config for a disk image to `output`, with a join token that is called `name`.

    Each clone of the image is named `name` followed by twelve digits, and gets `target` and `tags`.
    Call `revoke_key(name)` to stop further clones from joining.
    """
    path, token = check_secret_file(Path(output)), SigningKey()
    wheel = wheel_beside(path)
    if not is_name(joining_name(check_name(name, "image"), token.public)):
        raise InputError(f"{name!r} leaves no room for the digits that follow it. Shorten it.")
    check_device_target(target)
    given = {key: value for key, value in check_tags(tags or {}).items() if value}
    with editing_keys("Making a join token") as fleet:
        check_new_name(fleet, name)
        broker = shared_broker(fleet, "token", token, LoginChoice(credentials, share_login))
        config = DeviceConfig(
            name=name,
            fleet=fleet.id,
            root_key=fleet.trust.roots[0],
            device_key="",
            join_token=token.reveal(),
            broker_revision=now_ms(),
            broker=broker,
        )
        write_atomically(wheel, own_wheel())
        grant = Grant(name, JOIN, token.public, target=target, tags=given)
        sign_list(fleet, [*fleet.trust.grants, grant])
        write_atomically(path, render_config(config).encode(), PRIVATE)
        notes = [share(fleet)]
    if broker.is_loopback:
        notes.append(f"The broker is {broker.url}, which no other computer can reach.")
    command = ["sudo", "python3", WHEEL_INSTALLER, f"--config={path.name}", f"--target={target}"]
    return JoinToken(
        summarise_key(grant), (path, wheel), shlex.join(command), tuple(filter(None, notes))
    )
