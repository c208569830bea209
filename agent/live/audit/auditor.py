"""Keeps a trial for each lossy variant that apps are calling, and acts on its evidence."""

from __future__ import annotations

import logging
import time
from typing import TYPE_CHECKING, Callable, NamedTuple, Sequence

from msgspec.structs import replace

from agent.live.evaluator import Evaluator
from agent.live.samples import OnDisagreement, Sample
from agent.live.uses import Use
from agent.state.demotions import Demotion, read_demotions
from agent.state.store_writer import StoreWriter
from sdk.base.backoff import Backoff
from sdk.bundle.blob import Blob
from sdk.bundle.manifest import short
from sdk.errors import BundleError
from sdk.hardware.capability import Capability
from sdk.ipc.messages import Subject, Tally
from sdk.store.reader import InstalledVersion

# The audit itself is imported with the first trial, to keep an idle agent small.
if TYPE_CHECKING:
    from agent.live.audit.trial import Trial

log = logging.getLogger("edgeship")
_REVIEW_SECONDS, _IDLE_REVIEW_SECONDS = 5, 60
# Progress is saved soon after a start, since the power may not last, and then seldom.
_FIRST_SAVE_SECONDS, _LONGEST_SAVE_SECONDS = 30, 3600
_METERED = "the device's config says that its link is metered, so the original is not fetched"


class Surroundings(NamedTuple):
    """What the audit needs of the rest of the agent."""

    capabilities: Callable[[], Sequence[Capability]]
    # Asks for a member's files at low priority, and says why they have not come. None declines.
    fetch: Callable[[Subject, Sequence[Blob]], str] | None
    # `HealthWatch.note`.
    note: Callable[..., None]
    disagreed: OnDisagreement = lambda sample, reason: None


class Auditor(Use):
    def __init__(self, store: StoreWriter, evaluator: Evaluator, agent: Surroundings) -> None:
        self._store = store
        self._evaluator = evaluator
        self._agent = agent
        self._trials: dict[Subject, Trial] = {}
        # When each version that apps call was last compared with the store.
        self._reviewed_at: dict[Subject, float] = {}
        # The variants that are proven to lose too much, and still serve.
        self._kept: dict[tuple[Subject, str], str] = {}
        self._saving = Backoff(_FIRST_SAVE_SECONDS, _LONGEST_SAVE_SECONDS)

    def rate(self, subject: Subject, now: float) -> float:
        trial = self._trial(subject, now)
        return trial.rate() if trial and (subject, trial.winner.variant) not in self._kept else 0.0

    def count(self, tally: Tally, now: float) -> None:
        # An app whose sdk has no guard runs a float variant.
        if tally.guards and (trial := self._trial(tally.subject, now)):
            trial.budget.earn(tally.latencies)

    def take(self, sample: Sample, now: float) -> None:
        if trial := self._trial(sample.about.subject, now):
            trial.take(sample, now)

    def tick(self, now: float) -> None:
        for subject, at in list(self._reviewed_at.items()):
            # A version that no app calls is looked at seldom, and only to be forgotten.
            if now - at > _IDLE_REVIEW_SECONDS:
                self._reviewed_at[subject] = now - _REVIEW_SECONDS
                if self._serving(subject) is None:
                    self._end(subject)
                    del self._reviewed_at[subject]
        for trial in self._trials.values():
            trial.replay_if_due(now)
        if self._trials and self._saving.is_over(now):
            self._saving.begin(now)
            self._save()

    def stop(self) -> None:
        self._save()

    def _save(self) -> None:
        if self._trials:
            from agent.live.audit.progress import save_progress

            save_progress(self._store, [each.progress() for each in self._trials.values()])

    def _trial(self, subject: Subject, now: float) -> Trial | None:
        if now - self._reviewed_at.get(subject, float("-inf")) >= _REVIEW_SECONDS:
            self._reviewed_at[subject] = now
            try:
                self._review(subject, now)
            except (BundleError, OSError):  # The store's own check reports damage.
                self._end(subject)
        return self._trials.get(subject)

    def _review(self, subject: Subject, now: float) -> None:
        member = self._serving(subject)
        winner, trial = member.race.selected if member else None, self._trials.get(subject)
        if trial is not None and (winner is None or winner.key != trial.winner.key):
            self._end(subject)
            trial = None
        if member is None or winner is None:
            return
        if trial is None:
            manifest = self._store.manifest(subject.version)
            if manifest.variant(winner.variant).precision == "fp32":
                self._agent.note(subject, audit=None)
                return
            from agent.live.audit.trial import Trial

            trial = Trial(
                self._store,
                self._evaluator,
                subject,
                winner,
                manifest,
                self._judge,
                self._agent.disagreed,
            )
            self._trials[subject] = trial
        # A power cut or a full disk may have come between the record and the pointer.
        for demotion in read_demotions(self._store):
            if (demotion.version, demotion.variant) == (subject.version, winner.variant):
                self._demote(trial, demotion)
                return
        if capabilities := self._agent.capabilities():  # A starting agent has not probed them yet.
            trial.choose_reference(member.race, capabilities, now)
            self._note(trial)

    def _judge(self, trial: Trial) -> None:
        if self._trials.get(trial.subject) is not trial or trial.reference is None:
            return
        if (proof := trial.evidence.proof()) is None:
            self._note(trial)
        else:
            version, variant = trial.subject.version, trial.winner.variant
            self._demote(trial, Demotion(version, variant, trial.describe(proof), trial.reference))
        if trial.has_failed:
            self._reviewed_at[trial.subject] = time.monotonic() - _REVIEW_SECONDS

    def _demote(self, trial: Trial, demotion: Demotion) -> None:
        subject, key = trial.subject, (trial.subject, demotion.variant)
        title, is_news = f"'{subject.name}' {short(subject.version)}", key not in self._kept
        try:
            self._store.demote(subject.model, demotion)
            member = self._serving(subject)
            why = f"nothing else can run on {member and member.require}, which --require demands"
        except OSError as error:
            member, why = None, f"the store cannot be written: {error.strerror}"
        trial.close()
        if member is not None and member.race.passing[0].variant != demotion.variant:
            winner = member.race.passing[0].variant
            text = "%s runs as %s now. %s is demoted: %s."
            log.warning(text, title, winner, demotion.variant, demotion.reason)
            self._end(subject)
            self._agent.note(subject, audit=None, announce=True)
            self._reviewed_at[subject] = time.monotonic() - _REVIEW_SECONDS
        else:
            self._kept[key] = f"{demotion.reason}. It still serves, because {why}"
            if is_news:
                log.error("%s gives wrong answers as %s: %s.", title, key[1], self._kept[key])
            self._note(trial, announce=is_news)

    def _note(self, trial: Trial, *, announce: bool = False) -> None:
        fetch, why_lacking = self._agent.fetch, "the original has not been fetched yet"
        if fetch is None:
            why_lacking = _METERED
        # Nothing is fetched for a version that is replaced before any app has used it.
        elif trial.lacking and (trial.evidence.calls or trial.reference is None):
            why_lacking = fetch(trial.subject, trial.lacking)
        kept = self._kept.get((trial.subject, trial.winner.variant))
        findings = replace(trial.findings(why_lacking), undemoted=kept)
        self._agent.note(trial.subject, audit=findings, announce=announce)

    def _serving(self, subject: Subject) -> InstalledVersion | None:
        pointer = self._store.sound_pointer(subject.model)
        return None if pointer is None else subject.within(pointer.active)

    def _end(self, subject: Subject) -> None:
        if (trial := self._trials.pop(subject, None)) is not None:
            trial.close()
            self._kept.pop((subject, trial.winner.variant), None)
