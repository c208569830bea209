"""Reads the kernel's small files, any of which may be absent, forbidden or switched off."""

from __future__ import annotations

import os
from pathlib import Path

from sdk.limits import KIB


def read_text(path: Path, limit: int = 4 * KIB) -> str:
    """The start of the file, or "" when it cannot be read."""
    # A sleeping Orin sensor answers EAGAIN, which a buffered read turns into a TypeError.
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        try:
            data = b""
            while len(data) < limit and (block := os.read(descriptor, limit - len(data))):
                data += block
        finally:
            os.close(descriptor)
    except OSError:
        return ""
    return data.decode(errors="replace").strip("\0 \t\n")


def read_number(path: Path, base: int = 10) -> int | None:
    try:
        return int(read_text(path), base)
    except ValueError:
        return None


def find(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []
