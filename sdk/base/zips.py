"""Reads a zip file in bounded memory, whatever it claims of itself."""

from __future__ import annotations

import io
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Iterator

from sdk.base.text import format_limit
from sdk.limits import MAX_ZIP_INDEX_BYTES

# What a damaged member raises. An encrypted one gives a `RuntimeError`.
ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError)


class _Guarded(io.BufferedReader):
    """Bounds the size of the index, which zipfile reads whole and turns into objects."""

    is_at_index = True

    def read(self, size: int | None = -1) -> bytes:
        if self.is_at_index and (size or 0) > MAX_ZIP_INDEX_BYTES:
            limit = format_limit(MAX_ZIP_INDEX_BYTES)
            raise zipfile.BadZipFile(f"its list of files is over the limit of {limit}")
        return super().read(size)


@contextmanager
def open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open a zip file. Raises `OSError` if it cannot be opened, or `BadZipFile` if damaged."""
    with _Guarded(io.FileIO(str(path))) as file:
        try:
            archive = zipfile.ZipFile(file)
        # A damaged offset can cause any of these.
        except (*ZIP_DAMAGE, OSError, ValueError, OverflowError) as cause:
            raise zipfile.BadZipFile(str(cause)) from cause
        file.is_at_index = False
        with archive:
            yield archive


def open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Open one member, which never yields more bytes than the index states."""
    try:
        member = archive.getinfo(name)
    except KeyError:
        raise zipfile.BadZipFile(f"it has no {name}") from None
    # zipfile unpacks bzip2 and LZMA whole, so a few bytes of either could fill the memory.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"its {name} has a compression other than deflate")
    if not 0 <= member.header_offset < archive.start_dir:
        raise zipfile.BadZipFile(f"its {name} lies outside it")
    return archive.open(member)
