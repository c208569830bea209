"""Deploys real models with samples from one condition, and scores them in others.

`python -m benchmarks.robustness [MODEL]...` runs some of them. Each loss is against the original
in plain ONNX Runtime on the same held-out inputs, and is given with two standard errors. While that
interval holds the target, more inputs are drawn, as long as the study has any.

Where float wins the race, the best lossy variant is deployed by name and scored in its place.

Darker is half the light. Brighter is 1.5 times the light, and full daylight for samples from dusk.
Low contrast is 40% of it, and noise has a deviation of 12 of the 255 levels.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

import host_tools
import sdk
from benchmarks.models.studies import AS_SAMPLED, BRIGHTER, DARKER, STUDIES, Study, plain_session
from benchmarks.report import Row, at_least, at_most, print_report, time_interleaved
from benchmarks.scratch import scratch_home
from sdk.base.paths import local_store
from sdk.bundle.manifest import Variant
from sdk.guard.checked_range import RangeCheck
from sdk.interface import Array, Tensors
from sdk.store.reader import Store

_MAX_LOSS = 1.0


@dataclass(frozen=True)
class Outcome:
    # The points of each input, or group of inputs.
    original: Array
    deployed: Array
    calls: int
    # Those that the float fallback answered.
    unchecked_calls: int

    @property
    def loss(self) -> float:
        return float((self.original - self.deployed).mean())

    @property
    def margin(self) -> float:
        return float(2 * (self.original - self.deployed).std(ddof=1) / len(self.original) ** 0.5)


def measure(
    study: Study, condition: str, original: Callable[[Tensors], Array], model: sdk.Model
) -> Outcome:
    before: list[float] = []
    after: list[float] = []
    output, calls, unchecked_earlier = model.outputs[0].name, 0, model.unchecked_calls
    for number in range(study.rounds):
        held_out = study.conditions[condition](number)
        before.extend(held_out.score([original(feeds) for feeds in held_out.feeds]))
        after.extend(held_out.score([model.infer(feeds)[output] for feeds in held_out.feeds]))
        calls += len(held_out.feeds)
        unchecked = model.unchecked_calls - unchecked_earlier
        outcome = Outcome(np.array(before), np.array(after), calls, unchecked)
        if abs(outcome.loss - _MAX_LOSS) > outcome.margin:
            break
    return outcome


def _deploy(study: Study, name: str, *only: str) -> list[Variant]:
    """The variants that shipped, the fastest here first."""
    result = host_tools.deploy(study.path, name=name, variants=only, **study.options)
    store = Store(local_store())
    pointer = store.pointer(name)
    if pointer is None:
        sys.exit(f"{study.title} was not deployed: {result.devices[0].reason}")
    manifest = store.manifest(pointer.active.version)
    raced = [each.variant for each in pointer.active.race.passing]
    names = dict.fromkeys([*raced, *(each.name for each in manifest.variants)])
    return [manifest.variant(each) for each in names]


def _shipped_row(study: Study, lossy: list[Variant]) -> Row:
    wanted = [each for each in lossy if study.ships != "int8" or each.precision == "int8"]
    names = ", ".join(sorted(each.name for each in lossy)) or "none"
    met = bool(wanted) if study.ships else None
    return Row("Lossy variants that ship", study.ships or "", names, met)


def _loss_row(condition: str, outcome: Outcome) -> Row:
    scores = f"{outcome.original.mean():.2f} to {outcome.deployed.mean():.2f}"
    what = f"{condition.capitalize()}: points lost ({scores}, {outcome.calls:,} calls)"
    measured = f"{outcome.loss:.2f} ± {outcome.margin:.2f}"
    return Row(what, f"at most {_MAX_LOSS:.2f}", measured, outcome.loss <= _MAX_LOSS)


def _share_row(condition: str, outcome: Outcome, is_stated: bool) -> Row:
    left = outcome.unchecked_calls / outcome.calls
    if condition == AS_SAMPLED:
        return at_most("As sampled: calls that leave the checked range", left, 0.01, "{:.2%}")
    what = f"{condition.capitalize()}: calls that the lossy variant answers"
    if is_stated and condition in (DARKER, BRIGHTER):
        return at_least(what, 1 - left, 0.95, "{:.1%}")
    return Row(what, "", f"{1 - left:.1%}")


def _cost_row(check: RangeCheck, model: sdk.Model, feeds: Tensors) -> Row:
    calls = {"call": lambda: model.infer(feeds), "guard": lambda: check.outside(feeds)}
    times = time_interleaved(calls, rounds=5, turn_seconds=0.1)
    call, guard = (1e6 * times[name].seconds for name in calls)
    what = f"The guard's part of a call of {call:,.0f} µs"
    return at_most(what, guard, max(5, 0.02 * (call - guard)), "{:.1f} µs")


def rows(study: Study) -> Iterator[Row]:
    name = "default"
    winner, *others = _deploy(study, name)
    lossy = [each for each in (winner, *others) if each.precision != "fp32"]
    yield _shipped_row(study, lossy)
    yield Row("Variant that wins", "", winner.name)
    if lossy and winner not in lossy:
        # Float loses nothing, and another processor may well choose the lossy variant.
        name = "lossy"
        winner = _deploy(study, name, lossy[0].name)[0]
        yield Row("Variant that is scored, deployed by name", "", winner.name)

    model, original = sdk.load(name, follow=False), plain_session(study.path)
    for condition in study.conditions:
        outcome = measure(study, condition, original, model)
        yield _loss_row(condition, outcome)
        if lossy:
            yield _share_row(condition, outcome, is_stated=model.preparation is not None)
    if winner.guard:
        feeds = study.conditions[AS_SAMPLED](0).feeds[0]
        yield _cost_row(RangeCheck(winner.guard.ranges), model, feeds)
    elif lossy:
        yield Row("The guard", "present", "absent", False)


def report(name: str) -> bool:
    with scratch_home():
        study = STUDIES[name]()
        return print_report(f"Robustness: {study.title}, by {study.measure}", rows(study))


if __name__ == "__main__":
    logging.disable()  # The loaded models would remark on their stores' removal.
    chosen = sys.argv[1:] or list(STUDIES)
    if not set(chosen) <= set(STUDIES):
        sys.exit(f"Choose from: {', '.join(STUDIES)}.")
    verdicts = [report(name) for name in chosen]
    sys.exit(0 if all(verdicts) else 1)
