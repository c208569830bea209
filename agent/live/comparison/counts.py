"""Adds up the calls on which two versions were compared. It does no I/O and reads no clock."""

from __future__ import annotations

from collections import deque
from statistics import median
from typing import Mapping, NamedTuple

from msgspec.structs import replace

from sdk.findings import Changes, ClassChanges, LiveComparison
from sdk.limits import MAX_COMPARED_CLASSES, MAX_REPORTED_CLASSES

_TIMED_CALLS = 101


class ComparedCall(NamedTuple):
    """How two versions' answers to one call differ."""

    # By output, the share of its decisions that differ. One where neither decides is left out.
    changes: Mapping[str, float] = {}
    # By class name, the decisions and how many of them differ.
    classes: Mapping[str, tuple[int, int]] = {}
    # None if the input repeats an earlier one. A sketch is a live input, however coarse.
    sketch: bytes | None = None
    # The replayed version raised an error, or answered with NaN.
    failed: bool = False
    # The processor time of the replayed version, unless it failed.
    milliseconds: float | None = None
    # The answers differ by enough for the input to be worth capturing.
    disagrees: bool = False


class Counts:
    def __init__(self, found: LiveComparison) -> None:
        """It goes on from `found`, which may be from before the agent restarted."""
        self.found = found
        self._classes = {each.name: each for each in found.classes}
        self._times: deque[float] = deque(maxlen=_TIMED_CALLS)

    def add(self, call: ComparedCall) -> None:
        found, is_new = self.found, call.sketch is not None
        outputs = dict(found.outputs)
        for name, share in call.changes.items():
            outputs[name] = outputs.get(name, Changes()) + Changes(
                1, share, int(is_new), share * is_new
            )
        for name, (decisions, changed) in call.classes.items():
            if name in self._classes or len(self._classes) < MAX_COMPARED_CLASSES:
                was = self._classes.get(name, ClassChanges(name, 0, 0))
                self._classes[name] = ClassChanges(
                    name, was.decisions + decisions, was.changed + changed
                )
        if call.milliseconds is not None:
            self._times.append(call.milliseconds)
        ranked = sorted(self._classes.values(), key=lambda it: (-it.changed, -it.decisions))
        self.found = replace(
            found,
            calls=found.calls + 1,
            repeats=found.repeats + (not is_new),
            errors=found.errors + call.failed,
            p50_ms=float(f"{median(self._times):.3g}") if self._times else found.p50_ms,
            outputs=outputs,
            classes=tuple(ranked[:MAX_REPORTED_CLASSES]),
        )

    def add_fault(self, kind: str) -> None:
        """Count a task that came to no result. `kind` is an `Outcome.error`."""
        field = {"crashed": "crashes", "hung": "hangs"}.get(kind, "errors")
        self.found = replace(self.found, **{field: getattr(self.found, field) + 1})
