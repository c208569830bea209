"""The service's user, and what it may open."""

from __future__ import annotations

import grp
import os
import pwd
from pathlib import Path

from agent.service.layout import STATE, UDEV_RULES
from agent.service.system import run, succeeds
from sdk.base.files import write_atomically
from sdk.base.paths import SERVICE_USER
from sdk.errors import InputError
from sdk.store.reader import Store

_GPU_GROUPS = ("video", "render")
_EDGE_TPU_GROUPS = ("plugdev", "apex")
_EDGE_TPU_RULES = """\
# From edgeship: lets its agent open a Coral Edge TPU. The USB id changes once the firmware loads.
SUBSYSTEM=="usb", ATTRS{idVendor}=="1a6e", ATTRS{idProduct}=="089a", MODE="0664", GROUP="plugdev"
SUBSYSTEM=="usb", ATTRS{idVendor}=="18d1", ATTRS{idProduct}=="9302", MODE="0664", GROUP="plugdev"
SUBSYSTEM=="apex", MODE="0660", GROUP="apex"
"""


def create(store: Path, edge_tpu: bool) -> None:
    for group in (SERVICE_USER, *(_EDGE_TPU_GROUPS if edge_tpu else ())):
        run("groupadd", "--system", "--force", group)
    if not exists():
        no_login = ("--no-create-home", "--shell", "/usr/sbin/nologin")
        run("useradd", "--system", "--gid", SERVICE_USER, "--home", STATE, *no_login, SERVICE_USER)
    if groups := [name for name in (*_GPU_GROUPS, *_EDGE_TPU_GROUPS) if _members(name) is not None]:
        run("usermod", "--append", "--groups", ",".join(groups), SERVICE_USER)
    for folder in (STATE, store):
        _claim(folder)
    if edge_tpu:
        UDEV_RULES.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(UDEV_RULES, _EDGE_TPU_RULES.encode())
        if succeeds("udevadm", "control", "--reload"):
            succeeds("udevadm", "trigger", "--subsystem-match=usb", "--subsystem-match=apex")


def admit_installer() -> list[str]:
    """Let the apps of the person who ran sudo use models that the agent serves. Gives notes."""
    user = os.environ.get("SUDO_USER", "root")
    if user == "root" or user in (_members(SERVICE_USER) or ()):
        return []
    if not succeeds("usermod", "--append", "--groups", SERVICE_USER, user):
        return [f"Add {user} to the group {SERVICE_USER}, for models that the agent serves."]
    return [f"{user} has joined the group {SERVICE_USER}, from the next login."]


def exists() -> bool:
    try:
        pwd.getpwnam(SERVICE_USER)
    except KeyError:
        return False
    return True


def become() -> None:
    user = pwd.getpwnam(SERVICE_USER)
    os.initgroups(SERVICE_USER, user.pw_gid)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)


def _claim(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if folder.stat().st_uid == pwd.getpwnam(SERVICE_USER).pw_uid:
        return
    if folder != STATE and any(folder.iterdir()) and not Store(folder).agent.is_dir():
        raise InputError(f"{folder} holds other files. Give `store` a folder of its own.")
    run("chown", "-R", "--no-dereference", f"{SERVICE_USER}:{SERVICE_USER}", folder)


def _members(group: str) -> list[str] | None:
    try:
        return grp.getgrnam(group).gr_mem
    except KeyError:
        return None
