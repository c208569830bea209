"""Writes that survive a power cut: a reader sees the old file or the new one, never a part."""

from __future__ import annotations

import errno
import hashlib
import os
import secrets
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Iterator

from sdk.limits import MIB

TEMPORARY_SUFFIX = ".tmp"
_IS_WINDOWS = os.name == "nt"


@contextmanager
def replacing(path: Path, mode: int = 0o644) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block ends without an error."""
    # A name may take 255 bytes, and a character four.
    temporary = path.with_name(f".{path.name[:60]}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        move_durably(temporary, path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_atomically(path: Path, data: bytes, mode: int = 0o644) -> None:
    with replacing(path, mode) as file:
        file.write(data)


def move_durably(source: Path, destination: Path) -> None:
    """Flush `source` to disk, rename it, and flush the rename."""
    with source.open("rb+") as file:
        os.fsync(file.fileno())
    _rename(source, destination)
    sync_folder(destination.parent)


def _rename(source: Path, destination: Path) -> None:
    """Rename a file. Windows may refuse briefly, while a reader or virus scanner has it open."""
    for pause in (0.01, 0.05, 0.2, 0.5, 1) if _IS_WINDOWS else ():
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(pause)
    source.replace(destination)


def sync_folder(folder: Path) -> None:
    if _IS_WINDOWS:  # Windows cannot open a folder, and journals renames by itself.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Network shares may lack this.
            raise
    finally:
        os.close(descriptor)


def sha256_of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(MIB // 4):
            digest.update(block)
    return digest.hexdigest()
