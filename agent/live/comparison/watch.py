"""Keeps a comparison going for each shadow, and for each version that a canary wave brought."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Iterator, Sequence

from agent.live.comparison.pairs import Pair, list_pairs
from agent.live.drift import Notes
from agent.live.evaluator import Evaluator
from agent.live.samples import OnDisagreement, Sample
from agent.live.uses import Use
from agent.state.ledger import Ledger
from agent.state.store_writer import StoreWriter
from sdk.base.formats import model_of
from sdk.errors import BundleError
from sdk.hardware.capability import Capability
from sdk.ipc.messages import Subject
from sdk.store.reader import InstalledVersion

if TYPE_CHECKING:
    from agent.live.comparison.trial import Trial


class ComparisonWatch(Use):
    def __init__(
        self,
        store: StoreWriter,
        ledger: Ledger,
        evaluator: Evaluator,
        notes: Notes,
        on_disagreement: OnDisagreement,
    ) -> None:
        self._store, self._ledger, self._evaluator = store, ledger, evaluator
        self._notes, self._on_disagreement = notes, on_disagreement
        self._trials: dict[Pair, Trial] = {}

    def follow(self, capabilities: Sequence[Capability]) -> None:
        """Match the store and the ledger. Call it whenever either has changed."""
        before, self._trials = self._trials, {}
        for pair in self._pairs(capabilities):
            noted = self._notes.findings(pair.subject)
            earlier = noted.shadow if pair.is_shadow else noted.previous
            if pair in before:
                self._trials[pair] = before.pop(pair)
            else:
                from agent.live.comparison.trial import Trial  # Most agents never need it.

                self._trials[pair] = Trial(
                    self._store, self._evaluator, pair, earlier, self._note, self._on_disagreement
                )
        for pair, trial in before.items():
            trial.close()
            self._notes.note(pair.subject, announce=False, **{_field(pair): None})
        for trial in self._trials.values():
            self._note(trial, False)

    def rate(self, subject: Subject, now: float) -> float:
        return max((each.rate(now) for each in self._trials_of(subject)), default=0.0)

    def take(self, sample: Sample, now: float) -> None:
        for trial in self._trials_of(sample.about.subject):
            trial.take(sample, now)

    def _trials_of(self, subject: Subject) -> list[Trial]:
        return [trial for pair, trial in self._trials.items() if pair.subject == subject]

    def _note(self, trial: Trial, announce: bool) -> None:
        pair = trial.pair
        if self._trials.get(pair) is trial:
            self._notes.note(pair.subject, announce=announce, **{_field(pair): trial.found})

    def _pairs(self, capabilities: Sequence[Capability]) -> list[Pair]:
        pairs: list[Pair] = []
        for model, other, is_shadow in self._rivals():
            if (pointer := self._store.sound_pointer(model)) is not None:
                with suppress(BundleError, OSError):  # The store's own check reports damage.
                    pairs += list_pairs(
                        self._store, model, pointer.active, other, capabilities, is_shadow=is_shadow
                    )
        return pairs

    def _rivals(self) -> Iterator[tuple[str, InstalledVersion, bool]]:
        for name in self._store.shadow_names():
            if (shadow := self._store.sound_pointer(name)) is not None:
                yield model_of(name), shadow.active, True
        for model, assignment in self._ledger.assignments.items():
            wave = assignment.entry.wave
            if wave is None or wave.before is None or wave.last or wave.stopped:
                continue
            pointer = self._store.sound_pointer(model)
            is_new = assignment.entry.version != wave.before.version
            has_switched = pointer and pointer.active.version == assignment.entry.version
            # `wave.before` is only what the host last heard of, so the store says what it ran.
            if pointer and pointer.previous and is_new and has_switched:
                yield model, pointer.previous, False


def _field(pair: Pair) -> str:
    return "shadow" if pair.is_shadow else "previous"
