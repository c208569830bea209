"""Tracks which pieces of one blob to request and which to append. It does no I/O."""

from __future__ import annotations

import hashlib

from sdk.bundle.blob import Blob
from sdk.errors import TrustError
from sdk.limits import PIECE_BYTES

_DIGEST_BYTES = 32


class Download:
    def __init__(self, blob: Blob, index: bytes | None) -> None:
        """Without an `index` of piece hashes, only the whole blob can be checked, at the end."""
        self.blob = blob
        self.total = -(-blob.size // PIECE_BYTES)
        self.done = 0
        self._index = bytes.fromhex(blob.sha256) if self.total == 1 else index
        self._requested = 0
        self._early: dict[int, bytes] = {}

    @property
    def complete(self) -> bool:
        return self.done == self.total

    def is_genuine(self, number: int, data: bytes) -> bool:
        if len(data) != min(PIECE_BYTES, self.blob.size - number * PIECE_BYTES):
            return False
        start = number * _DIGEST_BYTES
        expected = self._index and self._index[start : start + _DIGEST_BYTES]
        return expected is None or hashlib.sha256(data).digest() == expected

    def resume(self, data: bytes) -> bool:
        """Count the next piece as done if `data`, from disk or from a stream, is that piece."""
        if self.complete or not self.is_genuine(self.done, data):
            return False
        self.done = self._requested = self.done + 1
        return True

    def next_request(self, window: int) -> range | None:
        """Pieces to ask for, in twos where the window is wide: that halves the requests."""
        wanted = range(self._requested, min(self.done + window, self.total))
        if not wanted or (len(wanted) < window // 4 and wanted.stop < self.total):
            return None
        self._requested = wanted.stop
        return wanted

    def ask_again(self) -> None:
        self._requested = self.done
        self._early.clear()

    def accept(self, number: int, data: bytes) -> list[bytes]:
        """The pieces that can now be appended, in order. Repeats give none."""
        if not self.done <= number < self._requested:
            return []
        if not self.is_genuine(number, data):
            raise TrustError(f"piece {number} of {self.blob.sha256[:8]} does not match its hash")
        self._early[number] = data
        ready = []
        while self.done in self._early:
            ready.append(self._early.pop(self.done))
            self.done += 1
        return ready
