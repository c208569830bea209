"""The options of the accuracy check."""

from collections.abc import Callable
from typing import TypedDict

from host_tools.base.options import check_choice, flag, is_number
from host_tools.models.pytorch.base import ExportOptions
from host_tools.samples.options import SampleOptions, check_sample_options, require_samples
from sdk.accuracy.check import DEFAULT_MAX_DROP
from sdk.errors import InputError
from sdk.processing.layouts.statement import Statement, parse_statement


class AccuracyOptions(TypedDict, total=False):
    max_drop: float
    min_snr: float | None
    task: str | None
    # How the outputs are read, such as "yolov5" or "split,xyxy".
    layout: str | None
    # "module:function", or the function itself.
    metric: str | Callable[..., float] | None


class EvaluationOptions(SampleOptions, AccuracyOptions, ExportOptions, total=False):
    """The options for running a model and checking its accuracy, as `compare` takes them."""


def check_evaluation_options(options: EvaluationOptions) -> None:
    check_sample_options(options)
    _check_accuracy_options(options)
    for name in ("metric", "task"):
        if options.get(name) is not None:
            require_samples(options, flag(name))
    if max_drop(options) != DEFAULT_MAX_DROP:
        require_samples(options, "--max-drop")


def max_drop(options: AccuracyOptions) -> float:
    return options.get("max_drop", DEFAULT_MAX_DROP)


def stated_layout(options: AccuracyOptions) -> Statement | None:
    text = options.get("layout")
    return None if text is None else parse_statement(text)


def _check_accuracy_options(options: AccuracyOptions) -> None:
    stated_layout(options)
    check_choice(options, "task", ("classify", "detect"))
    drop, min_snr, metric = max_drop(options), options.get("min_snr"), options.get("metric")
    if not (is_number(drop) and 0 <= drop <= 100):
        raise InputError(f"--max-drop is {drop!r}. Give points, from 0 to 100.")
    if min_snr is not None and not (is_number(min_snr) and 0 < min_snr <= 150):
        raise InputError(f"--min-snr is {min_snr!r}. Give decibels, above 0 and up to 150.")
    if isinstance(metric, str) and not all(metric.rpartition(":")):
        raise InputError(f"--metric is {metric!r}. Give it as module:function.")
    if metric and options.get("task"):
        raise InputError("--metric replaces the measure that --task picks. Give only one.")
