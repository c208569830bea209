"""Brings an upgrade onto the disk beside the running agent."""

from __future__ import annotations

import shutil

from agent.job import Job
from agent.state.store_writer import StoreWriter, require_space
from agent.transfer.fetcher import Fetcher
from agent.upgrades import wheels
from agent.upgrades.record import UpgradeFolder
from agent.upgrades.verification import check_number
from sdk.base.files import replacing, write_atomically
from sdk.base.text import format_limit
from sdk.errors import BundleError
from sdk.limits import MAX_MANIFEST_BYTES, MAX_UPGRADE_BYTES, MIB
from sdk.protocol.upgrades import Upgrade

# The least that a file takes on the disk.
_BLOCK_BYTES = 4096


def install(
    folder: UpgradeFolder, version: str, fetcher: Fetcher, store: StoreWriter, job: Job
) -> None:
    upgrade = _fetch_manifest(folder, version, fetcher)
    _fetch_wheels(folder, upgrade, fetcher, store)
    job.end_children()
    _unpack(folder, version, upgrade, job)


def _fetch_manifest(folder: UpgradeFolder, version: str, fetcher: Fetcher) -> Upgrade:
    try:
        upgrade = folder.read_manifest(version)
    except BundleError:
        data = fetcher.loose_file(version, "the manifest", MAX_MANIFEST_BYTES).read_bytes()
        folder.manifest(version).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder.manifest(version), data)
        upgrade = folder.read_manifest(version)
    check_number(upgrade)
    if sum(blob.size for blob in upgrade.wheels.values()) > MAX_UPGRADE_BYTES:
        raise BundleError(f"its wheels are over {format_limit(MAX_UPGRADE_BYTES)}")
    return upgrade


def _fetch_wheels(
    folder: UpgradeFolder, upgrade: Upgrade, fetcher: Fetcher, store: StoreWriter
) -> None:
    named = upgrade.wheels.items()
    lacking = {name: blob for name, blob in named if not blob.is_at(folder.wheels / blob.sha256)}
    sizes = [blob.size for blob in lacking.values()]
    # One wheel at a time passes through the store, as a parcel and then decoded.
    passing = 2 * max(sizes, default=0)
    store.require_space(passing)
    require_space(folder.root, sum(sizes) + passing)
    folder.wheels.mkdir(exist_ok=True)
    for name, blob in lacking.items():
        path = fetcher.loose_file(blob.sha256, name, blob.size)
        # The store may be on another disk, so a rename will not do.
        with path.open("rb") as source, replacing(folder.wheels / blob.sha256) as copy:
            shutil.copyfileobj(source, copy, MIB)
        path.unlink()


def _unpack(folder: UpgradeFolder, version: str, upgrade: Upgrade, job: Job) -> None:
    job.say(f"installing edgeship {upgrade.agent}")
    with wheels.opened(folder, upgrade) as members:
        # Each module gets its bytecode beside it.
        sizes = (
            (1 + name.endswith(".py")) * (it.size + _BLOCK_BYTES) for name, it in members.items()
        )
        require_space(folder.root, sum(sizes))
        wheels.unpack(members, folder.site(version), job.check)
