"""The device's private, bounded folder of captures. The files are its only state."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Iterable, Sequence

from sdk.base.files import TEMPORARY_SUFFIX, sync_folder, write_atomically
from sdk.base.locks import locked
from sdk.base.text import format_limit
from sdk.captures.record import ID_DIGITS, KEPT, Held, Waiting
from sdk.errors import BusyError
from sdk.limits import (
    CAPTURE_FREE_DISK_BYTES,
    MAX_CAPTURE_FOLDER_BYTES,
    MAX_CAPTURES,
    MAX_MODELS_PER_DEVICE,
)

_LOCK, _LOCK_SECONDS = "lock", 30
_COLLECT = "Run `edge collect`."


class NoRoomError(BusyError):
    """Only collecting, or freeing the disk, makes room."""


def captures_beside(store: Path) -> Path:
    """Not in the store, which everyone may read and containers mount."""
    return store.with_name(f"{store.name}-captures")


def id_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:ID_DIGITS]


class CaptureFolder:
    """It is made with its first capture. Several processes may add to it."""

    def __init__(self, store: Path) -> None:
        self.path = captures_beside(store)

    def held(self) -> list[Held]:
        """Return the captures, oldest first."""
        try:
            names = os.listdir(self.path)  # noqa: PTH208 - thousands of paths would cost more
        except FileNotFoundError:
            return []
        return sorted(filter(None, map(Held.parse, names)))

    def holds_other_files(self) -> bool:
        """Whether the folder is somebody else's, which only happens to have this name."""
        names = (each.name for each in self.path.glob("*") if each.suffix != TEMPORARY_SUFFIX)
        return any(name not in (_LOCK, "lost+found") and not Held.parse(name) for name in names)

    def waiting(self) -> tuple[Waiting, ...]:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        with suppress(OSError):  # Adding and collecting both say what is wrong.
            for each in self.held():
                counts[each.model].update({each.kind: 1, "size": each.size})
        # Removed models count too, and a report must fit a message.
        models = sorted(counts)[: 4 * MAX_MODELS_PER_DEVICE]
        return tuple(Waiting(model, **counts[model]) for model in models)

    def add(self, model: str, kind: str, data: bytes) -> None:
        """Write a capture durably. Automatic ones give way to it, and kept ones never do."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        if self.path.stat().st_mode & 0o077:
            self.path.chmod(0o700)
        with locked(self.path / _LOCK, _LOCK_SECONDS):
            for cut_short in self.path.glob(f".*{TEMPORARY_SUFFIX}"):
                cut_short.unlink()
            held = self.held()
            new = Held(held[-1].number + 1 if held else 0, kind, model, len(data), id_of(data))
            if any(each.id == new.id for each in held):  # An app missed the agent's answer.
                return
            self.delete(evictions(held, new, shutil.disk_usage(self.path).free))
            write_atomically(self.path / new.file_name, data, 0o600)

    def read(self, capture: Held, offset: int, size: int) -> bytes:
        with (self.path / capture.file_name).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def delete(self, captures: Iterable[Held]) -> None:
        paths = [self.path / each.file_name for each in captures]
        for path in paths:
            path.unlink(missing_ok=True)
        if paths:
            sync_folder(self.path)


def evictions(held: Sequence[Held], new: Held, free_disk: int) -> list[Held]:
    """Return the automatic captures that must go for `new` to fit, or raise `NoRoomError`.

    The oldest go first, from the model and kind that take the most room.
    """
    groups: dict[tuple[str, str], list[Held]] = defaultdict(list)
    for each in reversed(held):
        if each.kind != KEPT:
            groups[each.model, each.kind].append(each)
    sizes = {key: sum(each.size for each in group) for key, group in groups.items()}
    over_folder = sum(each.size for each in held) + new.size - MAX_CAPTURE_FOLDER_BYTES
    over_disk = CAPTURE_FREE_DISK_BYTES + new.size - free_disk
    evicted: list[Held] = []
    freed = 0
    while freed < max(over_folder, over_disk) or len(held) - len(evicted) >= MAX_CAPTURES:
        key = max(sizes, key=sizes.__getitem__, default=None)
        if key is None or not groups[key]:
            raise NoRoomError(_why_full(is_disk=freed < over_disk))
        evicted.append(groups[key].pop())
        freed += evicted[-1].size
        sizes[key] -= evicted[-1].size
    return evicted


def _why_full(*, is_disk: bool) -> str:
    if is_disk:
        spare = format_limit(CAPTURE_FREE_DISK_BYTES)
        return f"Captures leave {spare} of the device's disk free, and it has no more. Free some."
    most = f"{MAX_CAPTURES:,} inputs or {format_limit(MAX_CAPTURE_FOLDER_BYTES)}"
    return f"The device's folder of captures is full of kept inputs, at {most}. {_COLLECT}"
