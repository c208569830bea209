"""Creates the service's user, and gives it access to the store and the accelerators."""

from __future__ import annotations

import grp
import os
import pwd
import re
from pathlib import Path
from typing import Collection

from agent.service.layout import STATE, UDEV_RULES
from agent.service.system import run, succeeds
from sdk.base.files import write_atomically
from sdk.base.paths import SERVICE_USER
from sdk.captures.folder import CaptureFolder
from sdk.errors import InputError
from sdk.hardware.accelerators import Accelerator
from sdk.hardware.targets import ALL_ACCELERATORS
from sdk.store.reader import Store


def create(store: Path, accelerators: Collection[Accelerator]) -> None:
    """Make the user, and give it the store and the use of these accelerators."""
    with_rules = [each for each in UDEV_RULES if each in accelerators]
    for group in (SERVICE_USER, *(group for each in with_rules for group in each.groups)):
        run("groupadd", "--system", "--force", group)
    if not exists():
        no_login = ("--no-create-home", "--shell", "/usr/sbin/nologin")
        run("useradd", "--system", "--gid", SERVICE_USER, "--home", STATE, *no_login, SERVICE_USER)
    known = (group for each in ALL_ACCELERATORS for group in each.groups)
    if groups := [name for name in known if _members(name) is not None]:
        run("usermod", "--append", "--groups", ",".join(groups), SERVICE_USER)
    for folder in (STATE, store):
        _claim(folder)
    if STATE not in store.parents:  # There, the sandbox would not let the agent make it.
        _claim_captures(CaptureFolder(store))
    for accelerator in with_rules:
        _install_rules(UDEV_RULES[accelerator], accelerator.udev_rules)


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


def _install_rules(path: Path, rules: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, rules.encode())
    if succeeds("udevadm", "control", "--reload"):
        subsystems = dict.fromkeys(re.findall(r'SUBSYSTEM=="(\w+)"', rules))
        succeeds("udevadm", "trigger", *(f"--subsystem-match={name}" for name in subsystems))


def _claim(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if folder.stat().st_uid == pwd.getpwnam(SERVICE_USER).pw_uid:
        return
    if folder != STATE and any(folder.iterdir()) and not Store(folder).agent.is_dir():
        raise InputError(f"{folder} holds other files. Give `store` a folder of its own.")
    run("chown", "-R", "--no-dereference", f"{SERVICE_USER}:{SERVICE_USER}", folder)


def _claim_captures(folder: CaptureFolder) -> None:
    if folder.holds_other_files():
        raise InputError(
            f"{folder.path} holds other files, and the agent needs it for kept inputs. Rename it, "
            "or give `store` another name."
        )
    folder.path.mkdir(mode=0o700, exist_ok=True)
    run("chown", "-R", "--no-dereference", f"{SERVICE_USER}:{SERVICE_USER}", folder.path)


def _members(group: str) -> list[str] | None:
    try:
        return grp.getgrnam(group).gr_mem
    except KeyError:
        return None
