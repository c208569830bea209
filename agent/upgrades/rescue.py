"""Keeps a device reachable when it falls back to an agent that is too old for its store."""

from __future__ import annotations

import shutil
from pathlib import Path

from msgspec.structs import replace

from agent.state.ledger_file import read_ledger
from agent.upgrades.record import Launch, UpgradeFolder
from sdk.base.formats import is_too_new
from sdk.errors import BundleError
from sdk.setup.device_config import DeviceConfig
from sdk.store.reader import Store

_CAUSE = "The upgraded agent does not run."
_RESCUE = "This agent cannot open the store, so it serves no model and takes only an upgrade."


def rescue_if_needed(config: DeviceConfig, launch: Launch) -> tuple[DeviceConfig, Launch]:
    """Return both as they are, or else with an empty store of the agent's own, and the reason.

    A new installation over ssh is never rescued: it must fail, so that the last one comes back.
    """
    folder = UpgradeFolder(Path(launch.folder)).rescue
    if launch.on_trial or not (launch.problem or folder.exists()):
        return config, launch
    if not _is_too_new(Store(Path(config.store))):
        shutil.rmtree(folder, ignore_errors=True)
        return config, launch
    problem = f"{_RESCUE} {launch.problem or _CAUSE}"
    return replace(config, store=str(folder), http=None), replace(launch, problem=problem)


def _is_too_new(store: Store) -> bool:
    try:
        store.refuse_if_newer()
        read_ledger(store)
    except BundleError as error:
        return is_too_new(error)
    return False
