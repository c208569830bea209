"""Fetches the original for the audit. No app waits for it, so all other work comes first."""

from __future__ import annotations

import logging
import time
from typing import Callable, Sequence

from agent.errors import CancelledError, NoSenderError
from agent.job import Finished, Job
from agent.state.store_writer import StoreWriter
from agent.transfer.fetcher import Fetcher
from sdk.base.backoff import Backoff
from sdk.base.text import format_size, one_line
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import short
from sdk.ipc.messages import Subject
from sdk.store.reader import InstalledVersion

log = logging.getLogger("edgeship")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 60, 24 * 3600
# The disk must have room for the files this many times over, so that the next update still fits.
_ROOM_FACTOR = 3


class _Extra:
    def __init__(self, blobs: Sequence[Blob]) -> None:
        self.blobs = blobs
        # Each attempt has to be asked for, so that a device whose apps are idle stays quiet.
        self.is_asked = False
        self.backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        self.state = "the original is being fetched"


class Extras:
    """Every method runs on the supervisor's thread."""

    def __init__(self, store: StoreWriter) -> None:
        self._store = store
        self._extras: dict[Subject, _Extra] = {}

    def ask(self, subject: Subject, blobs: Sequence[Blob]) -> str:
        """Ask for a member's original, and return how that stands."""
        extra = self._extras.setdefault(subject, _Extra(blobs))
        extra.blobs, extra.is_asked = blobs, True
        return extra.state

    def next_due(self, now: float) -> tuple[Subject, InstalledVersion] | None:
        """Return a member to fetch for, with the active version that holds it."""
        for subject, extra in list(self._extras.items()):
            if extra.is_asked and extra.backoff.is_over(now) and (active := self._active(subject)):
                return subject, active
        return None

    def unfinished(self) -> set[str]:
        """Return the versions whose downloads must be kept."""
        return {it.version for it in map(self._active, list(self._extras)) if it is not None}

    def work(self, subject: Subject, fetcher: Callable[[Job], Fetcher]) -> Callable[[Job], None]:
        blobs = self._extras[subject].blobs

        def fetch(job: Job) -> None:
            self._store.require_space(_ROOM_FACTOR * sum(blob.size for blob in blobs))
            fetcher(job).files(("the original", blob) for blob in blobs)

        return fetch

    def finish(self, subject: Subject, finished: Finished) -> None:
        title, error = f"'{subject.name}' {short(subject.version)}", finished.error
        if error is None:
            self._extras.pop(subject, None)
            size = format_size(finished.job.bytes_received)
            log.info("The original of %s is fetched for the audit, in %s.", title, size)
        elif (extra := self._extras.get(subject)) is not None:
            extra.is_asked = False
            extra.backoff.begin(time.monotonic(), reset=isinstance(error, CancelledError))
            if isinstance(error, NoSenderError):
                extra.state = "no hub or blob store has sent the original"
            elif not isinstance(error, CancelledError):
                extra.state = f"the original cannot be fetched. {one_line(error)[:300].rstrip('.')}"

    def _active(self, subject: Subject) -> InstalledVersion | None:
        """Return the active version, or forget the member if that no longer holds it."""
        pointer = self._store.sound_pointer(subject.model)
        if pointer is not None and subject.within(pointer.active):
            return pointer.active
        del self._extras[subject]
        return None
