"""The audit of one serving variant: its waiting samples, its budget and its evidence."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Callable, Sequence

from agent.live.audit.budget import Budget
from agent.live.audit.evidence import Estimate, Evidence
from agent.live.audit.plan import Replayed, is_original, limits_of, list_references, why_not_audited
from agent.live.audit.progress import Progress, read_progress
from agent.live.evaluator import Evaluator, Outcome, Process, Task, fits_in_memory
from agent.live.samples import OnDisagreement, Sample
from sdk.base.backoff import Backoff
from sdk.bundle.blob import Blob
from sdk.bundle.guard import Fallback
from sdk.bundle.manifest import Manifest
from sdk.findings import AuditFindings
from sdk.hardware.capability import Capability
from sdk.ipc.messages import Subject
from sdk.limits import MAX_AUDIT_SKETCHES, MIB
from sdk.store.race_results import Candidate, Race
from sdk.store.reader import Store

_SAMPLES_A_SECOND = 8.0
# While its process is not running, samples wait until a start is worth it.
_BATCH, _BATCH_BYTES, _BATCH_SECONDS = 16, 8 * MIB, 600
_IDLE_SECONDS = 20
# The original has one thread and only spare time, so it may be far slower than the winner.
_CALL_SECONDS = 120
# What a sample costs outside the evaluator, in its copies and messages.
_SAMPLE_SECONDS, _BYTES_A_SECOND = 0.0005, 1e9
# An input that is still in view after this long counts again. So a hard night demotes nothing, and
# a scene that is answered wrongly for days does.
_REPEAT_SECONDS = 3 * 3600
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 600, 24 * 3600


class Trial:
    """Runs on the supervisor's thread, and outlasts the evaluator's process."""

    def __init__(
        self,
        store: Store,
        evaluator: Evaluator,
        subject: Subject,
        winner: Candidate,
        manifest: Manifest,
        on_result: Callable[[Trial], None],
        on_disagreement: OnDisagreement,
    ) -> None:
        self.subject = subject
        self.winner = winner
        self.manifest = manifest
        self.budget = Budget(winner)
        self.evidence = Evidence(limits_of(manifest, manifest.variant(winner.variant)))
        # What the calls are replayed on, or else why there is nothing.
        self.reference: Fallback | None = None
        self._obstacle: str | None = None
        # The original's files, if only they are lacking.
        self.lacking: tuple[Blob, ...] = ()
        # Whether the last batch could not be replayed.
        self.has_failed = False
        self._store = store
        self._evaluator = evaluator
        self._on_result, self._on_disagreement = on_result, on_disagreement
        self._process = Process(f"audit of {subject}", _IDLE_SECONDS)
        self._waiting: list[Sample] = []
        self._waiting_since = 0.0
        self._replaying = 0
        self._has_run = False
        # Each with the time at which it was counted.
        self._sketches: deque[tuple[float, bytes]] = deque(maxlen=MAX_AUDIT_SKETCHES)
        self._repeats = 0
        self._cpu_seconds = 0.0
        # The references that could not be run lately.
        self._pauses: dict[Fallback, Backoff] = {}
        self._key = " ".join(map(str, (subject.name, subject.version, *winner.key)))
        if (saved := read_progress(store).get(self._key)) is not None:
            self.evidence.resume(saved.evidence)
            self.budget.resume(saved.budget)
            self._repeats, self._cpu_seconds = saved.repeats, saved.cpu_seconds

    def progress(self) -> Progress:
        evidence, budget = self.evidence.saved(), self.budget.saved()
        return Progress(self._key, evidence, budget, self._repeats, self._cpu_seconds)

    def choose_reference(self, race: Race, capabilities: Sequence[Capability], now: float) -> None:
        """Take the best float variant that is on the device, and can run now."""
        references = list_references(self.manifest, race, capabilities)
        held = [each for each in references if all(map(self._store.blobs.holds, self._files(each)))]
        originals = list(filter(is_original, references))
        is_lacking = originals and not any(map(is_original, held))
        self.lacking = self._files(originals[0]) if is_lacking else ()
        faults = {each: self._why_not(each, now) for each in held}
        best = next((each for each in held if faults[each] is None), None)
        self._obstacle = why_not_audited(self.manifest) or next(iter(faults.values()), None)
        if self._obstacle is None and not originals:
            self._obstacle = "the bundle has no float variant with its weights that runs here"
        if why_not_audited(self.manifest):
            best, self.lacking = None, ()
        if best != self.reference:
            self.close()
            self.reference = best

    def rate(self) -> float:
        size, running = sum(each.size for each in self._waiting), self._is_running
        has_room = len(self._waiting) < _BATCH and size < _BATCH_BYTES
        affords = self.budget.affords(len(self._waiting) + self._replaying, running=running)
        return _SAMPLES_A_SECOND if self.reference and has_room and affords else 0.0

    def take(self, sample: Sample, now: float) -> None:
        # The fallback's answers, and those of an app that runs another variant, are not on trial.
        if sample.about.variant == self.winner.variant and not sample.about.unchecked:
            self._waiting_since = self._waiting_since if self._waiting else now
            self._waiting.append(sample)

    def replay_if_due(self, now: float) -> None:
        if not self._waiting or self._replaying or self.reference is None:
            return
        has_waited = not self.rate() or now - self._waiting_since > _BATCH_SECONDS
        if self._is_running or has_waited or not self._has_run:
            samples, self._waiting, self._has_run = self._waiting, [], True
            self._replaying = len(samples)
            copying = sum(_SAMPLE_SECONDS + each.size / _BYTES_A_SECOND for each in samples)
            seen = [sketch for at, sketch in self._sketches if now - at < _REPEAT_SECONDS]
            arguments = (self._store.root, self.reference, samples, seen)
            done = partial(
                self._replayed, self.reference, now, copying, not self._is_running, samples
            )
            function = "agent.live.audit.replay:replay"
            timeout = _CALL_SECONDS * (len(samples) + 2)
            self._evaluator.submit(Task(function, arguments, done, self._process, timeout))

    def close(self) -> None:
        self._evaluator.end(self._process)
        self._waiting, self._replaying = [], 0

    def findings(self, why_lacking: str) -> AuditFindings:
        worst = self.evidence.worst() if self.evidence.calls else None
        against = self.reference and ("original" if is_original(self.reference) else "fallback")
        return AuditFindings(
            variant=self.winner.variant,
            reference=against or None,
            why_not_original=self._obstacle or (why_lacking if self.lacking else None),
            calls=self.evidence.calls,
            repeats=self._repeats,
            output=worst.output if worst else None,
            loss=round(worst.loss, 2) if worst else None,
            limit=round(worst.limit, 2) if worst else None,
            cpu_seconds=round(self._cpu_seconds, 1),
        )

    def describe(self, proof: Estimate) -> str:
        assert self.reference is not None
        where, names = f"'{proof.output[:80]}'", self.manifest.interface.class_names
        if (number := proof.class_id) is not None:
            named = f"'{names[number][:80]}'" if 0 <= number < len(names) else number
            where = f"class {named} of {where}"
        against = "the original" if is_original(self.reference) else "its float fallback"
        return (
            f"in an audit of {self.evidence.calls:,} live calls, {where} lost {proof.loss:.3g} "
            f"points against {against}, over the limit of {proof.limit:.3g}"
        )

    @property
    def _is_running(self) -> bool:
        return self._evaluator.is_running(self._process)

    def _files(self, reference: Fallback) -> tuple[Blob, ...]:
        return self.manifest.variant(reference.variant).blobs

    def _why_not(self, reference: Fallback, now: float) -> str | None:
        if reference in self._pauses and not self._pauses[reference].is_over(now):
            return f"{reference.variant} failed, crashed or hung on {reference.runtime}"
        is_loaded = reference == self.reference and self._is_running
        if not is_loaded and not fits_in_memory(self.manifest.variant(reference.variant).size):
            return f"too little memory is free to load {reference.variant}"
        return None

    def _replayed(
        self,
        reference: Fallback,
        began: float,
        copying: float,
        started: bool,
        samples: Sequence[Sample],
        outcome: Outcome,
    ) -> None:
        calls, self._replaying = max(1, self._replaying), 0
        result: Replayed = outcome.value or Replayed([], [], 0, 0.0)
        seconds = outcome.cpu_seconds + copying
        self._cpu_seconds += seconds
        self.budget.spend(seconds, calls, result.seconds + copying, started=started)
        self.has_failed = outcome.error is not None
        if self.has_failed:
            pause = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            self._pauses.setdefault(reference, pause).begin(began)
        self._sketches.extend((began, sketch) for sketch in result.sketches)
        self._repeats += result.repeats
        for losses in result.losses:
            self.evidence.add(losses)
        for place in result.changed:
            self._on_disagreement(
                samples[place], f"the audit, with {reference.variant}, decided otherwise"
            )
        self._on_result(self)
