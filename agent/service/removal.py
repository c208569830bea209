"""Implements `edge-agent uninstall`."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path
from typing import Tuple

from msgspec import Struct

from agent.service import account
from agent.service.layout import COMMAND, PROGRAMS, STATE, UDEV_RULES, UNIT
from agent.service.system import administering, run, succeeds
from sdk.base.paths import SERVICE, SERVICE_USER, SYSTEM_CONFIG, SYSTEM_UPGRADES
from sdk.captures.folder import CaptureFolder
from sdk.errors import InputError
from sdk.setup.device_config import read_config


class Uninstallation(Struct, frozen=True):
    removed: Tuple[str, ...]
    kept: Tuple[str, ...]

    def lines(self) -> list[str]:
        lines = [f"Removed {', '.join(self.removed)}." if self.removed else "Nothing to remove."]
        return [*lines, f"Kept {', '.join(self.kept)}."] if self.kept else lines


def uninstall(*, purge: bool) -> Uninstallation:
    """Remove the service. Without `purge`, the key and models stay, and apps keep working."""
    with administering():
        data = [SYSTEM_CONFIG.parent, STATE]
        elsewhere = []  # A store in a folder of the person's choosing is theirs to delete.
        with contextlib.suppress(InputError):
            store = Path(read_config(SYSTEM_CONFIG).store)
            elsewhere = [] if STATE in store.parents else [store]
            captures = map(CaptureFolder, elsewhere)
            data += (each.path for each in captures if not each.holds_other_files())
        if UNIT.exists():
            run("systemctl", "disable", "--now", SERVICE)
        paths = [UNIT, *UDEV_RULES.values(), PROGRAMS, SYSTEM_UPGRADES]
        if COMMAND.is_symlink():  # Otherwise it is pip's.
            paths.insert(0, COMMAND)
        if purge:
            paths += [*data, UNIT.with_suffix(".service.d")]
        removed = [str(path) for path in paths if _remove(path)]
        run("systemctl", "daemon-reload")
        if purge and account.exists():
            run("userdel", SERVICE_USER)
            succeeds("groupdel", SERVICE_USER)
            removed.append(f"the user {SERVICE_USER}")
        kept = [str(path) for path in (*data, *elsewhere) if path.exists()]
    return Uninstallation(tuple(removed), tuple(kept))


def _remove(path: Path) -> bool:
    if path.is_symlink() or path.is_file():
        path.unlink()
    elif path.is_dir():
        shutil.rmtree(path)
    else:
        return False
    return True
