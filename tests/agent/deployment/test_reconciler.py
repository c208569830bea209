"""The reconciler, ledger, installer and store under any order of loss, repeat and power cut.

Jobs run when the dice say so, and not on threads, so that a seed always gives the same order.
The link and the race are stand-ins here; tests/system has the real ones.
"""

import contextlib
import random
import shutil
from types import SimpleNamespace

import pytest

from agent.deployment.reconciler import Reconciler
from agent.errors import CancelledError, PostponedError
from agent.job import Finished, Job
from agent.state.ledger_file import read_ledger, write_ledger
from agent.state.store_writer import StoreWriter
from agent.upgrades.upgrader import Upgrader
from sdk.base.files import write_atomically
from sdk.bundle.blob import Blob
from sdk.bundle.signing import SigningKey
from sdk.errors import TrustError
from sdk.hardware.capability import Capability
from sdk.protocol import wire
from sdk.protocol.entries import VerifiedEntry, merged
from sdk.protocol.messages import Entry
from sdk.runtimes.backends import BACKENDS
from tests.bundles import make_version

KEY = SigningKey("01" * 32)
CAPABILITIES = tuple(
    Capability(each.runtime, each.provider, (each.runtime, each.provider) == ("onnxruntime", "cpu"))
    for each in BACKENDS
)


class PowerCut(BaseException):
    pass


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """Four good versions, and one that loses every race."""
    folder = tmp_path_factory.mktemp("host")
    manifests = [make_version(folder, factor) for factor in range(4)]
    manifests.append(make_version(folder, 9, architecture="bad"))
    by_version = {Blob.of_bytes(each).sha256: each for each in manifests}
    return SimpleNamespace(folder=folder, manifests=by_version, bad=list(by_version)[-1])


class Device:
    """What the supervisor does, one step at a time."""

    def __init__(self, root, host, dice, monkeypatch):
        self.store, self.host, self.dice = StoreWriter(root), host, dice
        self.trouble = 0.0
        for name, stand_in in {
            "agent.job.Job.start": lambda job, work, mailbox: self._hold(job, work),
            "agent.race.probe.probe_all": lambda job: CAPABILITIES,
            "agent.deployment.installer.Fetcher": self._fetcher,
            "agent.deployment.member.Racer": self._track,
            "agent.state.store_writer.write_atomically": self._write,
            "agent.state.ledger_file.write_atomically": self._write,
            "os.fsync": lambda descriptor: None,
        }.items():
            monkeypatch.setattr(name, stand_in)
        self.store.create()
        self.restart()

    def restart(self):
        self.ledger, self.work, self.finished = read_ledger(self.store), None, None
        parts = (lambda: None, None, None, 120, Upgrader(None, None, self.store))
        self.reconciler = Reconciler(self.store, self.ledger, *parts)

    def hear(self, offered):
        with contextlib.suppress(TrustError):
            if self.ledger.accept(offered):
                self.reconciler.assigned(offered.entry.model)
        write_ledger(self.store, self.ledger)

    def advance(self):
        """Start a job, or do its work, or take its outcome. False when there is nothing to do."""
        job = self.reconciler.job
        if job is None:
            self.reconciler.retries.hurry()
            self.reconciler.start_what_is_due()
            return self.reconciler.job is not None
        if self.finished is None:
            try:
                self.finished = Finished(job, self.work(job))
            except Exception as error:
                self.finished = Finished(job, error=CancelledError() if job.cancelled else error)
        else:
            self.reconciler.finish(self.finished)
            self.finished = None
            write_ledger(self.store, self.ledger)
        return True

    def served(self, model):
        """The version that apps get, having checked that it and its way back are whole."""
        pointer = self.store.pointer(model)
        for release in pointer.installed if pointer else ():
            assert all(map(self.store.blobs.is_intact, self.store.manifest(release.version).blobs))
        return pointer and pointer.active.version

    def _hold(self, job: Job, work):
        self.work = work
        return job

    def _write(self, path, data):
        if self.dice.random() < self.trouble / 3:
            raise PowerCut
        write_atomically(path, data)

    def _fetcher(self, job, store, puller, trust, version, catalog, source):
        def release():
            store.put_manifest(self.host.manifests[version])
            return store.release(version)

        def files(named):
            for _, blob in named:
                job.check()
                if self.dice.random() < self.trouble:
                    raise PostponedError("The link is down.")
                shutil.copy(self.host.folder / blob.sha256, store.blobs.folder)

        return SimpleNamespace(release=release, files=files)

    def _track(self, job, store, manifest, call_limit):
        def race(specs, fallbacks=None):
            verdict = "inaccurate" if manifest.architecture == "bad" else "selected"
            candidates = [each.candidate(verdict) for each in specs[:1]]
            return SimpleNamespace(candidates=candidates, under_load=False, example_shapes={})

        return SimpleNamespace(race=race)


@pytest.mark.parametrize(
    "seed", [*range(15), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(15, 200))]
)
def test_any_order_ends_at_the_highest_entries_and_never_breaks_an_app(
    seed, host, tmp_path, monkeypatch
):
    dice = random.Random(seed)
    choices = [*host.manifests, None]
    made = [Entry(dice.choice("mn"), number, dice.choice(choices)) for number in range(1, 9)]
    entries = [VerifiedEntry(each, wire.sign(each, KEY, "fleet", "cam-1")) for each in made]
    device = Device(tmp_path, host, dice, monkeypatch)
    # For each model: what apps get, and the lowest entry that can have asked for it.
    standing = dict.fromkeys("mn", (None, 0))

    def check():
        for model, (before, sequence) in standing.items():
            if (now := device.served(model)) != before:
                asked = [e.sequence for e in made if (e.model, e.version) == (model, now)]
                later = [each for each in asked if each > sequence]
                assert now != host.bad
                assert later, f"'{model}' went to {now}, which no later entry asks for"
                standing[model] = (now, min(later))
            if (held := device.ledger.assignments.get(model)) and held.state != "pending":
                assert (held.state == "rejected") == (held.entry.version == host.bad)
                assert held.state == "rejected" or now == held.entry.version

    device.trouble = 0.15
    for step in range(60):
        try:
            if (throw := dice.random()) < 0.3:  # Some never come, and some come late or twice.
                device.hear(dice.choice(entries[: 1 + step // 7]))
            elif throw < 0.95:
                device.advance()
            else:
                raise PowerCut
        except PowerCut:
            device.restart()
        check()

    # The link holds at last, and the broker's retained document comes.
    device.trouble = 0.0
    highest = merged({}, entries)
    for offered in highest.values():
        device.hear(offered)
    for _ in range(30):
        device.advance()
        check()
    assert not device.advance()

    for model, (entry, signed) in highest.items():
        held = read_ledger(device.store).assignments[model]
        state = {None: "removed", host.bad: "rejected"}.get(entry.version, "active")
        assert (held.signed, held.state) == (signed, state)
        assert state == "rejected" or device.served(model) == entry.version
    pointers = filter(None, map(device.store.pointer, "mn"))
    kept = {release.version for pointer in pointers for release in pointer.installed}
    needed = {blob.sha256 for version in kept for blob in device.store.manifest(version).blobs}
    assert {path.name for path in device.store.blobs.folder.iterdir()} == needed


@pytest.fixture
def device(host, tmp_path, monkeypatch):
    """A device on which the model "m" is active."""
    device = Device(tmp_path, host, SimpleNamespace(random=lambda: 0.5), monkeypatch)
    entry = Entry("m", 1, next(iter(host.manifests)))
    device.hear(VerifiedEntry(entry, wire.sign(entry, KEY, "fleet", "cam-1")))
    while device.advance():
        pass
    return device


def test_a_repair_that_keeps_failing_reports_its_cause_and_one_obstacle(device):
    for blob in device.store.blobs.folder.iterdir():
        blob.unlink()
    device.trouble = 1  # Every download fails, and no write does.
    device.reconciler.check_again()
    for _ in range(3 * 3):  # The check that finds the damage, and two repairs.
        device.advance()
    problem = device.reconciler.problems["m"]
    assert problem.startswith("The stored file of onnx-fp32")
    assert (problem.count("The link is down."), problem.endswith("The link is down.")) == (1, True)


def test_a_cancelled_integrity_check_is_no_failure_and_runs_again(device, caplog):
    for blob in device.store.blobs.folder.iterdir():
        blob.write_bytes(b"damaged")
    device.reconciler.check_again()
    device.advance()
    device.reconciler.job.cancel()
    while device.advance():
        pass
    assert "failed" not in caplog.text

    device.reconciler.check_again()
    for _ in range(3):
        device.advance()
    assert "damaged" in device.reconciler.problems["m"]
