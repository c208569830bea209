"""Fetches a job's blobs from the blob store through a child process, until the store fails."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Callable

from agent.job import Job
from sdk.base.process import Child, again_if_killed
from sdk.base.text import one_line
from sdk.bundle.blob import Blob
from sdk.errors import ChildError
from sdk.protocol.messages import BlobSource

log = logging.getLogger("edgeship")
# These only bound a hung child. The child itself gives up on a slow store.
_SLOWEST_BYTES_A_SECOND, _SPARE_SECONDS = 500, 900


class BlobPuller:
    """Once the store has failed, the rest of the job does not ask it again."""

    def __init__(self, source: BlobSource, device_key: str, child: Callable[[], Child]) -> None:
        self.failure: str | None = None
        self._source = source
        self._device_key = device_key
        self._child = child

    def pull(
        self,
        job: Job,
        blob: Blob,
        index: bytes | None,
        path: Path,
        on_progress: Callable[[int], None],
    ) -> None:
        """Download `blob` to `path`, or set `failure` to the reason why that failed."""
        if self.failure is not None:
            return
        before = job.bytes_received

        def note(counts: str) -> None:
            on_disk, received = map(int, counts.split())
            job.bytes_received = before + received
            on_progress(on_disk)

        def fetch() -> Any:
            return self._child().call(
                "agent.transfer.blob_download:fetch",
                *(self._source, self._device_key, blob, index, path),
                timeout=_SPARE_SECONDS + blob.size / _SLOWEST_BYTES_A_SECOND,
                progress=note,
            )

        try:
            received, failure = again_if_killed(fetch)
            job.bytes_received = before + received
        except ChildError as error:
            job.check()
            failure = str(error)
        if failure is not None:
            url = self._source.url
            self.failure = one_line(f"The blob store {url} failed: {failure.rstrip('.')}.")
            log.warning("%s The broker is asked instead.", self.failure)
