"""The file of a download that may have been begun before."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Callable, Iterator

from sdk.limits import PIECE_BYTES
from sdk.transfer.download import Download


@contextmanager
def resumed(
    download: Download, path: Path, check: Callable[[], None] = lambda: None
) -> Iterator[BinaryIO]:
    """Open for appending after its last sound piece, up to which `download` is brought."""
    path.touch()
    with path.open("r+b") as file:
        while download.resume(file.read(PIECE_BYTES)):
            check()
        file.truncate(file.seek(min(download.done * PIECE_BYTES, download.blob.size)))
        yield file
