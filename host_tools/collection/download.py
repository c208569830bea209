"""Lists, fetches and deletes one device's captures, with one small request at a time."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from host_tools.connection.session.peer import Peer
from host_tools.connection.session.session import Session
from sdk.captures.folder import id_of
from sdk.captures.record import Held
from sdk.errors import TrustError
from sdk.limits import KIB, MAX_CAPTURE_BYTES, MAX_CAPTURES, MAX_MESSAGES_PER_SECOND, PIECE_BYTES
from sdk.protocol.collecting import DeleteCaptures, ListCaptures, ReadCapture
from sdk.protocol.requests import Query

T = TypeVar("T")

# Under the device's limit, which other commands share.
_REQUEST_GAP_SECONDS = 1 / (0.8 * MAX_MESSAGES_PER_SECOND)
# A part is sized to take about this long. That is all that a report or a want can be held up by.
_PART_SECONDS = 1.5
_LEAST_PART, _FIRST_PART = 2 * KIB, 16 * KIB
# Long enough for a device to restart or reconnect.
_ANSWER_SECONDS = 90


class DamagedError(Exception):
    """The device's own copy does not match its hash, so it can never be collected."""


class Download:
    def __init__(self, session: Session, peer: Peer) -> None:
        self.received = 0
        self._session, self._peer = session, peer
        self._part = _FIRST_PART
        self._asked_at = 0.0

    def listed(self, model: str, kind: str) -> Iterator[Held]:
        """Yield the captures of that kind, oldest first."""
        after, count = -1, 0
        while count < MAX_CAPTURES and (names := self._ask(ListCaptures(model, kind, after))):
            for name in names:
                capture = Held.parse(name)
                is_asked_for = capture and capture.is_of(model) and capture.kind == kind
                if not (capture and is_asked_for and capture.size <= MAX_CAPTURE_BYTES):
                    raise TrustError(f"It lists a capture that is not valid: {name[:80]!r}.")
                after, count = capture.number, count + 1
                yield capture

    def fetch(self, capture: Held, partial: Path, progress: Callable[[], None]) -> bytes | None:
        """Return the capture's file, or None if it has gone. `partial` holds what has arrived."""
        resumed = partial.exists()
        with partial.open("ab", buffering=0) as file:
            while (left := capture.size - file.tell()) > 0:
                size = min(left, self._part)
                part = self._ask(ReadCapture(capture.file_name, file.tell(), size))
                if part is None:
                    return None
                file.write(part[:size])
                self.received += len(part)
                self._adapt(size)
                progress()
                if len(part) != size:
                    break
        if id_of(data := partial.read_bytes()) == capture.id:
            return data
        partial.unlink()
        if not resumed:
            raise DamagedError
        return self.fetch(capture, partial, progress)  # A power cut here may have spoilt the start.

    def delete(self, captures: Sequence[Held]) -> None:
        if captures:
            self._ask(DeleteCaptures(tuple(each.file_name for each in captures)))

    def _ask(self, query: Query[T]) -> T:
        time.sleep(max(0, self._asked_at + _REQUEST_GAP_SECONDS - time.monotonic()))
        self._asked_at = time.monotonic()
        return self._session.ask(self._peer, query, _ANSWER_SECONDS)

    def _adapt(self, size: int) -> None:
        seconds = time.monotonic() - self._asked_at
        if seconds > 2 * _PART_SECONDS:
            self._part = max(_LEAST_PART, self._part // 2)
        elif seconds < _PART_SECONDS and size == self._part:
            self._part = min(PIECE_BYTES, self._part * 2)
