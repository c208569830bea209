"""Downloads or resumes one blob, from a blob store if there is one, or else over MQTT."""

from __future__ import annotations

import contextlib
import queue
import time
from pathlib import Path
from typing import BinaryIO, Callable

from agent.errors import NoSenderError, PostponedError
from agent.job import Job
from agent.transfer.blob_puller import BlobPuller
from agent.transfer.pace import Pace
from sdk.base.process import Child
from sdk.bundle.blob import Blob
from sdk.errors import TrustError
from sdk.limits import PIECES_IN_FLIGHT
from sdk.protocol.messages import BlobSource, Want
from sdk.protocol.trust import Refuse
from sdk.protocol.wire import Piece
from sdk.transfer.download import Download
from sdk.transfer.partial import resumed, verify_file

# After a nudge, pieces that are still on their way get this long before they are asked for again.
_GRACE_SECONDS = 1.0


class Puller:
    """The supervisor calls `deliver` and `nudge`; the job's thread calls `pull`."""

    def __init__(
        self, send: Callable[[Want], object], refuse: Refuse, device_key: str = ""
    ) -> None:
        self._device_key = device_key
        self._send = send
        self._refuse = refuse
        self._pieces: queue.Queue[Piece] = queue.Queue(4 * PIECES_IN_FLIGHT)
        self._wanted: str | None = None
        self._nudged_at: float | None = None
        self._pace = Pace()

    def deliver(self, piece: Piece) -> None:
        if piece.blob == self._wanted:
            with contextlib.suppress(queue.Full):  # More than was asked for.
                self._pieces.put_nowait(piece)

    def nudge(self) -> None:
        """Ask again soon for outstanding pieces, which a reconnection may have lost."""
        self._nudged_at = time.monotonic()

    def open_store(self, source: BlobSource, child: Callable[[], Child]) -> BlobPuller:
        return BlobPuller(source, self._device_key, child)

    def pull(
        self,
        job: Job,
        version: str,
        blob: Blob,
        index: bytes | None,
        path: Path,
        on_progress: Callable[[int], None] = lambda done: None,
        store: BlobPuller | None = None,
    ) -> None:
        if store is not None:
            store.pull(job, blob, index, path, on_progress)
        download, detour = Download(blob, index), store.failure if store else None
        self._wanted = blob.sha256
        try:
            with resumed(download, path, job.check) as file:
                self._receive(job, version, download, file, on_progress, detour)
            if index is None:  # With an index, each piece has been verified.
                verify_file(path, blob)
        except TrustError as cause:
            raise PostponedError(f"The download failed: {cause}.") from cause
        finally:
            self._wanted = None

    def _receive(
        self,
        job: Job,
        version: str,
        download: Download,
        file: BinaryIO,
        on_progress: Callable[[int], None],
        detour: str | None,
    ) -> None:
        pace, last_piece = self._pace, time.monotonic()
        pace.restart()
        while not download.complete:
            job.check()
            on_progress(file.tell())
            now = time.monotonic()
            if wanted := download.next_request(pace.window):
                pace.asked(wanted, now)
                self._send(Want(version, download.blob.sha256, wanted.start, len(wanted)))
            if self._nudged_at is not None and now - self._nudged_at > _GRACE_SECONDS:
                self._nudged_at, last_piece = None, now
                download.ask_again()
                pace.restart()
            # On a board that has stalled, the piece may have come meanwhile.
            elif now - last_piece > pace.timeout and self._pieces.empty():
                pace.gave_up()
                if detour is not None:
                    raise PostponedError(f"{detour} No host or hub sends the files either.")
                raise NoSenderError(
                    "No host is sending the model's files. Run the same `edge deploy` again: it "
                    "carries on from where it stopped."
                )
            elif pieces := self._take(job, download):
                file.writelines(pieces)
                file.flush()
                job.detour = detour
                now = time.monotonic()
                pace.arrived(download.done - 1, now - last_piece, now)
                self._nudged_at, last_piece = None, now

    def _take(self, job: Job, download: Download) -> list[bytes]:
        try:
            piece = self._pieces.get(timeout=0.1)
            if piece.blob != download.blob.sha256:
                return []
            job.bytes_received += piece.size_on_link
            return download.accept(piece.number, piece.data)
        except TrustError as error:
            self._refuse(error)
            self.nudge()
        except queue.Empty:
            pass
        return []
