"""Keeps a copy of the store's state during a trial, so that the old agent can always open it."""

from __future__ import annotations

import json
import stat
from contextlib import suppress
from pathlib import Path
from typing import Dict, Iterable, Tuple

import msgspec

from sdk.base.files import write_atomically
from sdk.store.reader import Store


def save(checkpoint: Path, store: Store, others: Iterable[Path]) -> None:
    folders = (store.models, store.shadows, store.agent, store.removals)
    paths = [
        path for each in folders for end in ("json", "spare") for path in each.glob(f"*.{end}")
    ]
    copies = {
        str(path): (data, stat.S_IMODE(path.stat().st_mode))
        for path in (*paths, *others)
        if _format_of(data := _read(path))
    }
    write_atomically(checkpoint, msgspec.json.encode(copies), 0o600)


def restore(checkpoint: Path) -> list[Path]:
    """Put back each file that was migrated, broken or deleted, and return those.

    The others stay as they are, since they may hold a newer entry or a rollback.
    """
    try:
        copies = msgspec.json.decode(_read(checkpoint), type=Dict[str, Tuple[bytes, int]])
    except msgspec.DecodeError:  # The trial never began.
        return []
    restored = []
    for name, (data, mode) in copies.items():
        path = Path(name)
        if _format_of(_read(path)) != _format_of(data):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data, mode)
            restored.append(path)
    return restored


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _format_of(data: bytes) -> object:
    """Return the document's format number, or None if it is no document."""
    with suppress(ValueError, AttributeError, RecursionError):
        return json.loads(data).get("format", 1)
    return None
