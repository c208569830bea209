"""Runs in a child process: uses a model, the socket and HTTP as apps do, or raises why not."""

from __future__ import annotations

import http.client
import time
from contextlib import closing
from pathlib import Path

from agent.race import worker
from sdk.accuracy.replay.golden import read_inputs
from sdk.app.deployed import open_stored
from sdk.bench.stopwatch import yield_to_apps
from sdk.errors import InferenceError, ModelNotFoundError, UnavailableError
from sdk.ipc.client import SharedRunner, read_metrics
from sdk.ipc.messages import Subject
from sdk.store.reader import Store

_REPLAY_SECONDS = 2.0
_HTTP_SECONDS = 30


class _Winner:
    def __init__(self, root: Path, subject: Subject) -> None:
        yield_to_apps()
        self.store = Store(root)
        pointer = self.store.pointer(subject.model)
        installed = pointer and subject.within(pointer.active)
        if not installed or (won := installed.race.selected) is None:
            raise ModelNotFoundError("Its version has changed meanwhile.")
        assert won.runtime and won.provider and won.threads
        self.variant, self.fallback = won.variant, won.fallback
        self.manifest = self.store.manifest(subject.version)
        self.config = self.store.runner_config(
            self.manifest,
            won.variant,
            won.runtime,
            won.provider,
            won.threads,
            installed.example_shapes,
        )
        self.golden = self.manifest.golden.as_held(self.store.blobs.holds)
        self.inputs, self.answers = map(self.store.blobs.path, self.golden.replayed_blobs)


def answer(root: Path, subject: Subject) -> None:
    """Load the winner with its guard, and then judge its answers as the race did."""
    it = _Winner(root, subject)
    with closing(open_stored(it.store, it.manifest, it.variant, it.config, it.fallback)) as runner:
        runner.run(read_inputs(it.inputs)[0])
    del runner
    variant, threads = it.manifest.variant(it.variant), it.config.threads
    worker.load(threads, it.config, variant, it.golden, it.inputs, it.answers, _REPLAY_SECONDS)
    if (reason := worker.check(threads)[1]) is not None:
        raise InferenceError(reason)


def answer_shared(root: Path, subject: Subject) -> None:
    it = _Winner(root, subject)
    with closing(SharedRunner(it.store, subject, it.variant, it.config, it.fallback)) as runner:
        runner.run(read_inputs(it.inputs)[0])


def ask_socket(root: Path) -> None:
    read_metrics(Store(root))


def ask_http(root: Path, address: str, token: str | None) -> None:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    deadline = time.monotonic() + _HTTP_SECONDS
    while True:
        try:
            with closing(http.client.HTTPConnection(address, timeout=10)) as connection:
                connection.request("GET", "/v2/health/live", headers=headers)
                if (status := connection.getresponse().status) != 200:
                    raise UnavailableError(f"{address} answers with the status {status}.")
                return
        except (OSError, http.client.HTTPException) as cause:
            if time.monotonic() > deadline:
                raise UnavailableError(f"{address} does not answer: {cause}.") from cause
            time.sleep(0.5)  # The server may still be starting.
