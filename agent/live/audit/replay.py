"""In the evaluator: replays sampled calls on the reference, and measures what the variant lost."""

from __future__ import annotations

import time
from functools import lru_cache
from pathlib import Path
from typing import Sequence

import numpy as np
from msgspec.structs import replace

from agent.live.audit.evidence import Loss, OutputLoss
from agent.live.audit.plan import Replayed, audited_readings
from agent.live.audit.repeats import is_repeat, sketch
from agent.live.samples import LiveCall
from sdk.accuracy.agreement import Agreement, is_disagreement, measure_agreement
from sdk.app.deployed import open_stored
from sdk.app.inputs import InputChecker
from sdk.app.metering.meter import holds_nan
from sdk.bundle.guard import Fallback
from sdk.bundle.manifest import Manifest
from sdk.bundle.reading import Reading
from sdk.errors import EdgeError
from sdk.interface import Tensors
from sdk.runtimes.runner import Runner
from sdk.store.reader import Store


def replay(
    root: Path, reference: Fallback, calls: Sequence[LiveCall], seen: list[bytes]
) -> Replayed:
    """Measure each call whose input is unlike those `seen`. Raises if the reference cannot load."""
    about = calls[0].about
    manifest, runner = _load(root, about.subject.version, reference)
    began, readings = time.process_time(), audited_readings(manifest)
    guard = manifest.variant(str(about.variant)).guard
    state = {each.input for each in manifest.interface.state}
    checker = InputChecker(about.subject.name, manifest.interface.inputs)
    sketches: list[bytes] = []
    losses, changed, repeats = [], [], 0
    for place, call in enumerate(calls):
        try:
            feeds = checker.from_mapping(call.feeds)
            if holds_nan(feeds):
                continue
            own = {name: values for name, values in feeds.items() if name not in state}
            cells, steps = sketch(own or feeds, guard.ranges if guard else ())
            if is_repeat(cells, steps, [*seen, *sketches]):
                repeats += 1
                continue
            expected = runner.run(feeds)
        except EdgeError:  # An input that the original cannot answer proves nothing.
            continue
        if not holds_nan(expected):
            sketches.append(cells.tobytes())
            if not manifest.readings:
                readings = [_as_shown(each, expected) for each in readings]
            agreements = measure_agreement(readings, [expected], [call.outputs])
            losses.append(losses_of(agreements))
            changed += [place] * is_disagreement(agreements)
    return Replayed(losses, sketches, repeats, time.process_time() - began, changed)


def _as_shown(reading: Reading, answer: Tensors) -> Reading:
    scores = answer[reading.output]
    return replace(reading, normalised=bool(((scores >= 0) & (scores <= 1)).all()))


def losses_of(agreements: Sequence[Agreement]) -> list[OutputLoss]:
    found = [
        OutputLoss(
            each.reading.output,
            Loss(each.total.worth, each.total.lost),
            {number: Loss(it.worth, it.lost) for number, it in each.by_class.items()},
        )
        for each in agreements
    ]
    return [each for each in found if np.isfinite(each.whole).all()]


@lru_cache(1)
def _load(root: Path, version: str, reference: Fallback) -> tuple[Manifest, Runner]:
    store = Store(root)
    manifest = store.manifest(version)
    config = store.runner_config(manifest, reference.variant, reference.runtime, "cpu", 1, {})
    return manifest, open_stored(store, manifest, reference.variant, config)
