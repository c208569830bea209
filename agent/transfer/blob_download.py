"""Downloads a blob from a blob store, in a child process so that the supervisor stays small."""

from __future__ import annotations

import time
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from agent.transfer.blob_stream import BlobStream
from sdk.base.process import report_progress
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import short
from sdk.errors import TrustError
from sdk.protocol.messages import BlobSource
from sdk.protocol.sealing import unseal
from sdk.transfer.blob_client import BlobClient, BlobStoreError
from sdk.transfer.download import Download
from sdk.transfer.partial import resumed, verify_file

# Give up after this many requests in a row bring no new piece. One cut on a mobile link is no
# reason to fall back to the broker.
_FRUITLESS_TRIES = 3
_PAUSE_SECONDS = 1.0
_SECONDS_FOR_A_PIECE = 120.0


def fetch(
    source: BlobSource, device_key: str, blob: Blob, index: bytes | None, path: Path
) -> tuple[int, str | None]:
    """Download `blob` to `path`, and return the bytes received and any failure's reason.

    Progress is reported as "ON_DISK RECEIVED", both in bytes.
    """
    transfer = _Transfer(Download(blob, index))
    try:
        key = unseal(source.sealed_key, device_key).decode() if source.sealed_key else None
        with resumed(transfer.download, path) as file:
            transfer.run(BlobClient(source.url, source.region, key), file)
        if index is None:  # With an index, each piece has been verified.
            verify_file(path, blob)
    except (BlobStoreError, TrustError) as error:
        return transfer.received, str(error)
    return transfer.received, None


class _Transfer:
    def __init__(self, download: Download) -> None:
        self.download = download
        self.received = 0

    def run(self, client: BlobClient, file: BinaryIO) -> None:
        download, fruitless = self.download, 0
        while not download.complete:
            had = download.done
            try:
                with closing(BlobStream(client, download.blob, had)) as stream:
                    self._take(stream, file)
            except BlobStoreError as error:
                fruitless = 0 if download.done > had else fruitless + 1
                if error.is_refusal or fruitless == _FRUITLESS_TRIES:
                    raise
                time.sleep(_PAUSE_SECONDS * fruitless)

    def _take(self, stream: BlobStream, file: BinaryIO) -> None:
        while not self.download.complete:
            piece = stream.take(_SECONDS_FOR_A_PIECE)
            self.received += len(piece.data)
            if piece.number == self.download.done:
                if not self.download.resume(piece.data):
                    name = short(piece.blob)
                    raise TrustError(f"piece {piece.number} of {name} does not match its hash")
                file.write(piece.data)
                file.flush()
            report_progress(f"{file.tell()} {self.received}")
