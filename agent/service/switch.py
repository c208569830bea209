"""Puts a checked environment into service, and puts everything back if it does not come up."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from agent.service import unit
from agent.service.layout import COMMAND, PREVIOUS_CONFIG, UNIT
from agent.service.system import point, run, say, succeeds
from sdk.base.files import replacing, sync_folder, write_atomically
from sdk.base.paths import SERVICE, SERVICE_USER, SYSTEM_CONFIG, SYSTEM_ENVIRONMENT
from sdk.errors import EdgeError


class Setup(NamedTuple):
    """The parts that differ between two installations. None means that a part is absent."""

    environment: Path | None
    config: bytes | None
    unit: bytes | None

    @classmethod
    def in_service(cls) -> Setup:
        environment = SYSTEM_ENVIRONMENT.resolve() if SYSTEM_ENVIRONMENT.exists() else None
        config, text = (
            path.read_bytes() if path.exists() else None for path in (SYSTEM_CONFIG, UNIT)
        )
        return cls(environment, config, text)


def switch(old: Setup, new: Setup) -> None:
    os.sync()  # After a power cut, the link must not lead to files that were never written.
    try:
        # A later agent runs with an earlier one's unit and config, but not the other way round.
        _set_environment(new)
        _set_files(new)
        unit.restart()
        run("systemctl", "enable", SERVICE)
    except BaseException as cause:
        outcome = _switch_back(old)
        if not isinstance(cause, (EdgeError, OSError)):
            raise
        raise EdgeError(f"{cause}\n{outcome}") from cause
    if old.config not in (None, new.config):
        _write_secret(PREVIOUS_CONFIG, old.config or b"")
    COMMAND.parent.mkdir(parents=True, exist_ok=True)
    point(COMMAND, SYSTEM_ENVIRONMENT / "bin/edge-agent")


def _switch_back(old: Setup) -> str:
    say("switching back")
    succeeds("systemctl", "stop", SERVICE)
    _set_files(old)
    _set_environment(old)
    if None in old:
        succeeds("systemctl", "daemon-reload")
        return "No service is installed."
    try:
        unit.restart()
    except EdgeError:
        return "The earlier agent is back in place, and does not come up either."
    return "The earlier agent is running again."


def _set_files(setup: Setup) -> None:
    if setup.config is None:
        SYSTEM_CONFIG.unlink(missing_ok=True)
    else:
        _write_secret(SYSTEM_CONFIG, setup.config)
    if setup.unit is None:
        UNIT.unlink(missing_ok=True)
    else:
        write_atomically(UNIT, setup.unit)


def _set_environment(setup: Setup) -> None:
    if setup.environment is None:
        SYSTEM_ENVIRONMENT.unlink(missing_ok=True)
    else:
        point(SYSTEM_ENVIRONMENT, setup.environment)
    sync_folder(SYSTEM_ENVIRONMENT.parent)


def _write_secret(path: Path, data: bytes) -> None:
    """Write a file that only the service's user can read, and not its group, which apps join."""
    path.parent.mkdir(exist_ok=True)
    with replacing(path, 0o600) as file:
        file.write(data)
        shutil.chown(file.name, SERVICE_USER, "root")
