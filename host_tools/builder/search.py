"""Decides whether to run the mixed-precision search, and which accuracy criteria guide it."""

import dataclasses
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from host_tools.builder.options import BuildOptions
from host_tools.converters.base import DEFAULT_TRIALS, SearchPlan
from host_tools.evaluation.criteria import load_metric
from host_tools.evaluation.evaluator import Evaluator
from sdk.bundle.manifest import LeftOut, Variant, Verdict
from sdk.runtimes.runner import RunnerConfig

UNSTEERED_NOTE = (
    "the search went by signal to noise; your metric can steer it if given as module:function"
)


_load_once = cache(load_metric)


def why_not_search(plainer: Iterable[Variant | LeftOut]) -> str | None:
    """Return why the search is not needed, or None if plain int8 applies and has failed."""
    for result in plainer:
        if isinstance(result, Variant):
            return f"not needed: {result.name} is within the limit"
        if result.verdict != Verdict.UNAVAILABLE:
            return None
    return "no int8 variant applies to this model"


def plan_search(config: RunnerConfig, evaluator: Evaluator, options: BuildOptions) -> SearchPlan:
    """Return the accuracy check on the calibration samples, in a way that can be pickled."""
    criteria = evaluator.criteria.select(evaluator.calibrating)
    metric = options.get("metric")
    if isinstance(metric, str):
        criteria = dataclasses.replace(criteria, metric=partial(_call_metric, metric))
    elif metric is not None:  # The caller's own function exists only in the caller's process.
        criteria = dataclasses.replace(criteria, metric=None, labels=None)
    expected = evaluator.expected_whole.select(evaluator.calibrating)
    return SearchPlan(config, expected, criteria, options.get("trials") or DEFAULT_TRIALS)


def _call_metric(name: str, *arguments: Any) -> float:
    return _load_once(name)(*arguments)
