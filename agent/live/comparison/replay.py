"""In the evaluator: replays a sampled call on another version, and compares the two answers."""

from __future__ import annotations

import resource
import time
from functools import lru_cache
from pathlib import Path
from typing import Sequence

from agent.live.audit.repeats import sketch_if_new
from agent.live.comparison.counts import ComparedCall
from agent.live.comparison.inputs import Translator
from agent.live.comparison.pairs import Pair, Side
from agent.live.samples import LiveCall
from sdk.accuracy.agreement import Agreement, is_disagreement
from sdk.accuracy.versions import VersionPair
from sdk.app.deployed import open_stored
from sdk.app.metering.meter import holds_nan
from sdk.errors import EdgeError
from sdk.hardware.load import available_memory
from sdk.interface import Tensors
from sdk.runtimes.litert.state import has_own_state
from sdk.runtimes.runner import Runner, RunnerConfig
from sdk.store.reader import Store

_MOST_OUTPUTS, _LONGEST_NAME = 8, 64


def load(root: Path, pair: Pair) -> tuple[str | None, bool]:
    """Return why the versions cannot be compared, if so, and whether they have a state."""
    replayer = _replayer(root, pair)
    if not (obstacle := replayer.obstacle()):
        replayer.load()
    return obstacle, replayer.has_state


def compare(root: Path, pair: Pair, call: LiveCall, seen: Sequence[bytes]) -> ComparedCall | None:
    """Return None for a call that proves nothing. `seen` are the sketches of earlier inputs."""
    return _replayer(root, pair).compare(call, seen)


class _Replayer:
    def __init__(self, store: Store, pair: Pair) -> None:
        self._store, self._pair = store, pair
        called, other = (store.manifest(it.version) for it in (pair.called, pair.other))
        self._called, self._other = called, other
        self._old = called if pair.is_shadow else other
        self._versions = VersionPair(self._old, other if pair.is_shadow else called)
        self._to_other = Translator(called.interface, other.interface)
        self._afresh = Translator(called.interface, called.interface)
        self._runners: dict[Side, Runner] = {}
        runnable = (it for it in (pair.called, pair.other) if it.candidate)
        self.has_state = bool(called.interface.state or other.interface.state) or any(
            has_own_state(self._config(it)) for it in runnable
        )

    def obstacle(self) -> str | None:
        outputs = {each.name for each in self._old.interface.plain_outputs}
        if self.has_state and self._pair.called.candidate is None:
            return "the model has a state, and the active version has no variant for the CPU"
        if obstacle := self._to_other.obstacle():
            return obstacle
        if not any(each.output in outputs for each in self._versions.readings):
            return "they have no output that can be read in the same way"
        return None

    def load(self) -> None:
        for side in (self._pair.other, self._pair.called)[: 1 + self.has_state]:
            if side.candidate is not None and side not in self._runners:
                manifest, winner = self._store.manifest(side.version), side.candidate
                self._runners[side] = open_stored(
                    self._store, manifest, winner.variant, self._config(side), winner.fallback
                )

    def compare(self, call: LiveCall, seen: Sequence[bytes]) -> ComparedCall | None:
        pair, served = self._pair, call.outputs
        if holds_nan(call.feeds):
            return None
        self.load()  # The process may have been replaced since it was loaded.
        # One version's state means nothing to another, so both answer as at a sequence's start.
        if self.has_state:
            served = self._runners[pair.called].run(self._afresh.translate(call.feeds))
        replayed, milliseconds = self._replay(call.feeds)
        old, new = (served, replayed) if pair.is_shadow else (replayed, served)
        if not old or holds_nan(old):  # There is no answer to agree with.
            return None
        found = self._versions.measure([old], [new])
        found.sort(key=lambda each: self._versions.readings.index(each.reading))
        return ComparedCall(
            changes={
                f"{each.reading.output[:_LONGEST_NAME]} as {each.reading.rule}": each.total.change
                for each in found[:_MOST_OUTPUTS]
                if each.total.decisions
            },
            classes=self._classes(found),
            sketch=sketch_if_new(self._called, call.feeds, seen),
            failed=not replayed or holds_nan(replayed),
            milliseconds=milliseconds,
            disagrees=is_disagreement(found),
        )

    def _replay(self, feeds: Tensors) -> tuple[Tensors, float | None]:
        try:
            own = self._to_other.translate(feeds)
            began = time.process_time()
            answer = self._runners[self._pair.other].run(own)
        except EdgeError:
            return {}, None
        return answer, 1000 * (time.process_time() - began)

    def _classes(self, found: Sequence[Agreement]) -> dict[str, tuple[int, int]]:
        names = self._old.interface.class_names
        by_class = next((each.by_class for each in found if each.by_class), {})
        return {
            names[number][:_LONGEST_NAME] if 0 <= number < len(names) else f"class {number}": (
                round(tally.decisions),
                round(tally.changed),
            )
            for number, tally in by_class.items()
        }

    def _config(self, side: Side) -> RunnerConfig:
        assert side.candidate and side.candidate.runtime
        manifest, winner = self._store.manifest(side.version), side.candidate
        return self._store.runner_config(
            manifest, winner.variant, str(winner.runtime), "cpu", 1, {}
        )


@lru_cache(1)
def _replayer(root: Path, pair: Pair) -> _Replayer:
    _limit_memory()
    return _Replayer(Store(root), pair)


def _limit_memory() -> None:
    """Let a version that eats memory fail here, while half of what is free is left to the apps."""
    free, hard = available_memory(), resource.getrlimit(resource.RLIMIT_DATA)[1]
    if free < float("inf") and hard == resource.RLIM_INFINITY:
        pages = int(Path("/proc/self/statm").read_text("ascii").split()[5])
        limit = pages * resource.getpagesize() + int(free) // 2
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
