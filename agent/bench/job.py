"""Runs one benchmark on a job's thread, in a scratch store so that the real one never changes."""

from __future__ import annotations

import os
import shutil
from typing import Iterator, Sequence

from agent.errors import NoSenderError, PostponedError
from agent.job import Job
from agent.state.store_writer import StoreWriter
from agent.transfer.fetcher import Fetcher
from sdk.base.text import suggest
from sdk.bench.results import BenchRequest, Timing
from sdk.bench.series import Series, candidates_of, check_shapes
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import Manifest
from sdk.bundle.release import choose_member
from sdk.errors import EdgeError, ModelNotFoundError
from sdk.hardware.capability import Capability
from sdk.store.reader import InstalledVersion, Store

_NOT_HELD = (
    "its file is not on the device, as after an update of the weights alone. "
    "To send it, bench the model's file or bundle"
)


def active_version(store: Store, model: str) -> InstalledVersion:
    pointer = store.pointer(model)
    if pointer is None:
        raise ModelNotFoundError(f"No model {model!r} is deployed. {suggest(model, store.names())}")
    return pointer.active


class BenchJob:
    def __init__(
        self,
        job: Job,
        order: BenchRequest,
        store: Store,
        scratch: StoreWriter,
        call_limit: float,
    ) -> None:
        self._job = job
        self._order = order
        self._store = store
        self._scratch = scratch
        self._call_limit = call_limit

    def deployed(
        self, installed: InstalledVersion, capabilities: Sequence[Capability]
    ) -> Iterator[Timing]:
        """Time a deployed model. Nothing is fetched: a missing variant gets a row that says so."""
        member = choose_member(installed.each_member(), str(self._order.model), self._order.member)
        manifest = self._store.manifest(member.version)
        candidates, absent = candidates_of(manifest, self._scratch, capabilities, member.race)
        held = self._link_files(manifest)
        if self._inputs(manifest) not in held:
            raise EdgeError("The model's golden inputs are damaged. Deploy it again.")
        lacking = [
            each for each in candidates if not held >= {*manifest.variant(each.variant).blobs}
        ]
        yield from self._series(manifest).run([each for each in candidates if each not in lacking])
        yield from (each.row(reason=_NOT_HELD) for each in lacking)
        yield from absent

    def offered(self, fetcher: Fetcher, capabilities: Sequence[Capability]) -> Iterator[Timing]:
        """Fetch the variants that can run here and that the device does not hold already."""
        try:
            manifest = fetcher.release().member(self._order.member).manifest
            candidates, absent = candidates_of(manifest, self._scratch, capabilities)
            series = self._series(manifest)
            self._link_files(manifest)
            variants = [manifest.variant(each.variant) for each in candidates]
            files = [(variant.name, blob) for variant in variants for blob in variant.blobs]
            fetcher.files([("the golden inputs", self._inputs(manifest)), *files])
        except PostponedError as cause:
            # The advice of a `NoSenderError` is for a deployment.
            why = "no host is sending them." if isinstance(cause, NoSenderError) else cause
            raise EdgeError(f"The files did not arrive: {why}") from cause
        yield from series.run(candidates)
        yield from absent

    def _series(self, manifest: Manifest) -> Series:
        sweep, job = self._order.sweep, self._job
        check_shapes(manifest.interface.inputs, sweep)
        inputs = self._scratch.blobs.path(self._inputs(manifest))
        return Series(sweep, inputs, job.say, self._call_limit, job.spawn, job.accelerator_lent)

    def _inputs(self, manifest: Manifest) -> Blob:
        return manifest.golden.as_held(self._store.blobs.holds).replayed_inputs

    def _link_files(self, manifest: Manifest) -> set[Blob]:
        self._job.say("checking the stored files")
        held = set(filter(self._store.blobs.is_intact, manifest.blobs))
        for blob in held:
            paths = self._store.blobs.path(blob), self._scratch.blobs.path(blob)
            try:
                os.link(*paths)
            except OSError:  # FAT and exFAT have no links.
                self._scratch.require_space(blob.size)
                shutil.copyfile(*paths)
            # Engines are copied, not linked, since one for other shapes must never reach an app.
            if (engines := self._store.cache / blob.sha256).is_dir():
                shutil.copytree(engines, self._scratch.cache / blob.sha256)
        return held
