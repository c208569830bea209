"""The paths of edgeship's files on a host and on a device."""

from __future__ import annotations

import os
from pathlib import Path

SYSTEM_CONFIG = Path("/etc/edgeship/agent.toml")
SYSTEM_STORE = Path("/var/lib/edgeship/store")
# Upgrades of the agent. They lie outside the store, so that emptying it downgrades nothing.
SYSTEM_UPGRADES = SYSTEM_STORE.parent / "upgrades"
# The service's Python environment: a link, which an upgrade moves.
SYSTEM_ENVIRONMENT = Path("/opt/edgeship/current")
SERVICE = "edgeship-agent"
SERVICE_USER = "edgeship"
LOCAL_DEVICE = "local"


def edge_home() -> Path:
    """The host's keys and history, and the local device."""
    return Path(os.environ.get("EDGE_HOME") or "~/.edgeship").expanduser().absolute()


def local_folder() -> Path:
    return edge_home() / LOCAL_DEVICE


def local_config() -> Path:
    return local_folder() / "agent.toml"


def local_store() -> Path:
    return local_folder() / "store"


def store_folders() -> list[Path]:
    """The stores in which an app looks for a model, in order."""
    named = os.environ.get("EDGE_STORE")
    return [Path(named).expanduser().absolute()] if named else [SYSTEM_STORE, local_store()]
