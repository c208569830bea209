"""Keeps the summaries of a version's recent calls, and gives the verdict on them. No numpy."""

from __future__ import annotations

from collections import deque
from typing import Sequence

from sdk.bundle.baseline import Baseline, TensorKind
from sdk.drift.figures import CallSummary
from sdk.drift.shifts import FEWEST_CALLS, LONG_WINDOW, Key, find_shifts
from sdk.drift.wording import blank_change, describe, frozen_change
from sdk.findings import Change, Drift, DriftState

# A look costs more than a summary does, and one more call seldom changes the verdict.
_CALLS_PER_LOOK = 4
# This many blank or equal calls in a row are no accident. Equal ones must also last a while,
# because an app may well run the model several times on one frame.
_BLANK_CALLS, _FROZEN_CALLS, _FROZEN_SECONDS = 6, 12, 45
_FROM_SENSORS = (TensorKind.PICTURE, TensorKind.AUDIO, TensorKind.COLUMNS)


class DriftWindow:
    def __init__(self, baseline: Baseline | None, class_names: Sequence[str] = ()) -> None:
        self.baseline, self._class_names = baseline or Baseline(0), class_names
        self._calls: deque[CallSummary] = deque(maxlen=LONG_WINDOW)
        self._count = self._repeats = 0
        self._repeated_since = 0.0
        self._standing: set[Key] = set()
        self._shifted: list[Change] = []
        state = DriftState.TOO_FEW_CALLS if self.baseline.tensors else DriftState.TOO_FEW_SAMPLES
        self.verdict = Drift(DriftState.NO_SAMPLES if baseline is None else state)

    def add(self, call: CallSummary, now: float) -> None:
        """Take a sampled call that was made at `now` seconds, and update `verdict`."""
        baseline = self.baseline
        if not baseline.tensors or len(call.tensors) != len(baseline.tensors):
            return
        if not self._calls or call.fingerprint != self._calls[-1].fingerprint:
            self._repeats, self._repeated_since = 0, now
        self._repeats += 1
        self._count += 1
        self._calls.append(call)
        calls = list(self._calls)
        has_enough = len(calls) >= FEWEST_CALLS
        if has_enough and (self._count - FEWEST_CALLS) % _CALLS_PER_LOOK == 0:
            shifts = find_shifts(baseline, calls, self._standing)
            self._standing = {each.key for each in shifts}
            self._shifted = describe(shifts, baseline, self._class_names)
        # A dead sensor explains every other change.
        changes = self._blank(calls[-_BLANK_CALLS:]) or self._frozen(now) or self._shifted
        if changes and len(calls) >= _BLANK_CALLS:
            state = DriftState.DRIFTED
        else:
            state = DriftState.STEADY if has_enough else DriftState.TOO_FEW_CALLS
        self.verdict = Drift(state, len(calls), tuple(changes))

    def _blank(self, newest: Sequence[CallSummary]) -> list[Change]:
        changes = []
        for index, tensor in enumerate(self.baseline.tensors):
            blanks = [blank for call in newest if (blank := call.tensors[index].blank)]
            if len(blanks) == len(newest) and not tensor.is_often_blank:
                changes.append(blank_change(tensor, blanks[-1], self.baseline))
        return changes

    def _frozen(self, now: float) -> list[Change]:
        if self._repeats < _FROZEN_CALLS or now - self._repeated_since < _FROZEN_SECONDS:
            return []
        sensors = (
            tensor
            for tensor, last in zip(self.baseline.tensors, self._calls[-1].tensors)
            if tensor.kind in _FROM_SENSORS and not last.blank
        )
        return [frozen_change(tensor) for tensor in sensors][:1]
