"""One request to a blob store, read on a thread of its own.

A socket's time limit covers neither a name lookup nor a server that sends a byte now and then.
"""

from __future__ import annotations

import queue
import threading
from contextlib import suppress

from sdk.bundle.blob import Blob
from sdk.limits import PIECE_BYTES, PIECES_IN_FLIGHT
from sdk.protocol.wire import Piece
from sdk.transfer.blob_client import BlobClient, BlobStoreError

_POLL_SECONDS = 0.1


class BlobStream:
    """Streams the pieces of `blob` from `first` on, or from 0 if the server ignores ranges."""

    def __init__(self, client: BlobClient, blob: Blob, first: int) -> None:
        self._pieces: queue.Queue[Piece | BlobStoreError] = queue.Queue(PIECES_IN_FLIGHT)
        self._closed = threading.Event()
        arguments = (client, blob, first)
        threading.Thread(target=self._read, args=arguments, name="blob", daemon=True).start()

    def take(self, timeout: float) -> Piece:
        try:
            item = self._pieces.get(timeout=timeout)
        except queue.Empty:
            raise BlobStoreError(f"no piece came in {timeout:g} s") from None
        if isinstance(item, BlobStoreError):
            raise item
        return item

    def close(self) -> None:
        self._closed.set()

    def _read(self, client: BlobClient, blob: Blob, first: int) -> None:
        try:
            with client.get(blob.sha256, first * PIECE_BYTES) as (response, begins):
                for offset in range(begins, blob.size, PIECE_BYTES):
                    size, data = min(PIECE_BYTES, blob.size - offset), bytearray()
                    while len(data) < size:
                        if self._closed.is_set():
                            return
                        if not (more := response.read1(size - len(data))):
                            raise BlobStoreError("its answer ended early")
                        data += more
                    self._pass_on(Piece(blob.sha256, offset // PIECE_BYTES, bytes(data)))
            raise BlobStoreError("its answer ended early")
        except BlobStoreError as error:
            self._pass_on(error)

    def _pass_on(self, item: Piece | BlobStoreError) -> None:
        while not self._closed.is_set():
            with suppress(queue.Full):
                self._pieces.put(item, timeout=_POLL_SECONDS)
                return
