"""Decides whether an upgrade may run. The agent asks before it installs, and the launcher again."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple

from agent.systemd import SlowStart
from agent.upgrades import wheels
from agent.upgrades.record import Staged, UpgradeFolder
from sdk.base.formats import is_upgrade
from sdk.base.paths import SYSTEM_STORE
from sdk.base.text import read_text_file
from sdk.bundle.signing import Signed
from sdk.errors import TrustError
from sdk.protocol.entries import verified_entries
from sdk.protocol.messages import Entry
from sdk.protocol.trust import Trust
from sdk.protocol.upgrades import Upgrade, is_lower
from sdk.setup.config_text import parse_settings
from sdk.setup.device_config import CONFIG_FORMAT, SYSTEM_IDENTITY
from sdk.version import VERSION


class Device(NamedTuple):
    name: str
    pinned: Trust
    store: Path
    identity: Path


def read_device(path: Path) -> Device:
    """Read only these settings, since the config may have others that only an upgrade knows."""
    settings = parse_settings(read_text_file(path), CONFIG_FORMAT)
    store, identity = (
        path.absolute().parent / Path(each).expanduser()
        for each in (
            settings.get("store") or os.environ.get("EDGE_STORE") or SYSTEM_STORE,
            settings.get("identity", SYSTEM_IDENTITY),
        )
    )
    # A clone's name is its own, and the config has only the image's.
    named = json.loads(identity.read_bytes()) if "join_token" in settings else settings
    pinned = Trust.pinned(settings["fleet"], settings["root_key"])
    return Device(named["name"], pinned, store, identity)


def verify_upgrade(
    folder: UpgradeFolder,
    staged: Staged,
    device: Device,
    installation: str,
    later_keys: tuple[Signed, ...],
) -> Upgrade:
    """Follow the chain from the pinned root key down to every installed byte."""
    trust = device.pinned.updated(staged.keys, _refuse).updated(later_keys, lambda error: None)
    verified = next(verified_entries([staged.entry], trust, device.name, _refuse), None)
    if verified is None:
        raise TrustError("the key that signed it has been revoked")
    if not is_upgrade(verified.entry.model) or verified.entry.version != staged.version:
        raise TrustError("the signed entry is for something else")
    check_installation(verified.entry, installation)
    upgrade = folder.read_manifest(staged.version)
    check_number(upgrade)
    with wheels.opened(folder, upgrade) as members:
        wheels.verify(members, folder.site(staged.version), SlowStart().extend)
    return upgrade


def check_installation(entry: Entry, installation: str) -> None:
    if entry.installation != installation:
        raise TrustError("it was signed for an earlier installation on this device")


def check_number(upgrade: Upgrade) -> None:
    if is_lower(upgrade.agent, VERSION):
        raise TrustError(f"edgeship {upgrade.agent} is older than the device's {VERSION}")


def _refuse(error: TrustError) -> None:
    raise error
