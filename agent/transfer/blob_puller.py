"""Takes a download's pieces from a blob store, for as long as that works."""

from __future__ import annotations

import logging
import time
from contextlib import closing
from typing import BinaryIO, Callable

from agent.job import Job
from agent.transfer.blob_stream import BlobStream
from sdk.errors import TrustError
from sdk.protocol.blob_client import BlobClient, BlobStoreError
from sdk.protocol.download import Download
from sdk.protocol.messages import Source
from sdk.protocol.sealing import unseal
from sdk.text import one_line

log = logging.getLogger("edgeship")
# Requests in a row that bring no new piece. A cut on a mobile link is no reason to load the broker.
_FRUITLESS_TRIES = 3
_PAUSE_SECONDS = 1.0
_SECONDS_FOR_A_PIECE = 120.0


class BlobPuller:
    """Serves one job. Once the store has failed, the rest of that job does not ask it again."""

    def __init__(self, source: Source, device_key: str | None) -> None:
        self.failure: str | None = None
        self._url = source.url
        key = None
        try:
            if source.sealed_key is not None:
                key = unseal(source.sealed_key, device_key or "").decode()
        except TrustError as error:
            self.fail(error)
        self._client = BlobClient(source.url, source.region, key)

    def pull(
        self, job: Job, download: Download, file: BinaryIO, on_progress: Callable[[int], None]
    ) -> None:
        """Returns with the download complete, or with `failure` set."""
        fruitless = 0
        while self.failure is None and not download.complete:
            had = download.done
            try:
                self._request(job, download, file, on_progress)
            except TrustError as error:
                self.fail(error)
            except BlobStoreError as error:
                fruitless = 0 if download.done > had else fruitless + 1
                if error.is_refusal or fruitless == _FRUITLESS_TRIES:
                    self.fail(error)
                else:
                    time.sleep(_PAUSE_SECONDS * fruitless)

    def fail(self, cause: object) -> None:
        self.failure = one_line(f"The blob store {self._url} failed: {str(cause).rstrip('.')}.")
        log.warning("%s The broker is asked instead.", self.failure)

    def _request(
        self, job: Job, download: Download, file: BinaryIO, on_progress: Callable[[int], None]
    ) -> None:
        with closing(BlobStream(self._client, download.blob, download.done)) as stream:
            last_piece = time.monotonic()
            while not download.complete:
                job.check()
                on_progress(file.tell())
                if (piece := stream.take()) is None:
                    if time.monotonic() - last_piece > _SECONDS_FOR_A_PIECE:
                        raise BlobStoreError(f"no piece came in {_SECONDS_FOR_A_PIECE:g} s")
                    continue
                last_piece = time.monotonic()
                job.bytes_received += len(piece.data)
                if piece.number < download.done:
                    continue
                if not download.resume(piece.data):
                    name = piece.blob[:8]
                    raise TrustError(f"piece {piece.number} of {name} does not match its hash")
                file.write(piece.data)
                file.flush()
