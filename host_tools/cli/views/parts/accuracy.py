"""Shows the accuracy check: as columns of a table, with a legend, or as a sentence."""

from collections.abc import Iterable, Mapping

from host_tools.cli.output import PlainConsole, counted
from sdk.accuracy.noise import EXACT_DB
from sdk.bundle.manifest import Accuracy, Verdict

_DROPS = {
    "accuracy_drop": "drop in accuracy",
    "expected_drop": "expected drop in accuracy",
    "detection_drop": "drop in detections",
    "class_drop": "drop in the worst class",
    "label_drop": "drop in the worst label",
    "sequence_drop": "drop in whole sequences",
    "mask_drop": "drop in the overlap of masks",
    "selection_drop": "drop in the selected results",
    "metric_drop": "drop in your metric",
}
_LOST, _NOISE = "accuracy lost>", "signal to noise>"
_STYLES = {
    Verdict.PASSED: "bold green",
    Verdict.UNPROVEN: "bold yellow",
    Verdict.INACCURATE: "bold red",
}


class AccuracyColumns:
    """Points and decibels get a column each, and a column that no row fills is left out."""

    def __init__(self, checks: Iterable[Accuracy | None]) -> None:
        used = {_column(check) for check in checks if check}
        self.headers = [header for header in (_LOST, _NOISE) if header in used]

    def cells(self, check: Accuracy | None) -> list[str]:
        return [_value(check) if check and _column(check) == each else "" for each in self.headers]


def render_legend(console: PlainConsole, checks: Mapping[str, Accuracy | None]) -> None:
    """Say what the accuracy columns measure, against what, and on which inputs."""
    groups: dict[tuple[str, float, int], dict[str, Accuracy]] = {}
    for variant, check in checks.items():
        if check is not None:
            groups.setdefault((check.measure, check.limit, check.samples), {})[variant] = check
    for group in groups.values():
        check = next(iter(group.values()))
        subject = f"Accuracy lost by {', '.join(group)}" if len(groups) > 1 else "Accuracy lost"
        against = f"against your original model, on {_inputs(check, 'held-out sample')}"
        if check.measure == "snr":
            meaning = f"{subject} is judged by signal to noise {against}."
            limit = (
                f"Higher is better: the limit is {_limit(check)}, "
                f"and {EXACT_DB:g} dB means no difference."
            )
        else:
            meaning = f"{subject} is the {_name(check)} {against}."
            limit = f"The limit is {_limit(check)}.{_intervals(group)}"
        console.say(f"{meaning}\n{limit}", style="dim")


def render_verdict(console: PlainConsole, check: Accuracy, with_reason: bool = True) -> None:
    """Print the check of one file."""
    interval = f" (95% interval {_interval(check)})" if check.interval else ""
    bound = "at least" if check.measure == "snr" else "at most"
    console.say(
        f"Accuracy: {check.verdict}. The {_name(check)} is {_value(check)}{interval}.",
        style=_STYLES[check.verdict],
    )
    console.say(
        f"That is measured against the original model on {_inputs(check, 'sample')}, "
        f"and must be {bound} {_limit(check)}."
    )
    if check.reason and with_reason:
        console.say(f"Why: {check.reason}.")


def _column(check: Accuracy) -> str:
    return _NOISE if check.measure == "snr" else _LOST


def _name(check: Accuracy) -> str:
    """A bundle from a later release may hold a measure that is not listed."""
    return "signal to noise" if check.measure == "snr" else _DROPS.get(check.measure, check.measure)


def _value(check: Accuracy) -> str:
    return f"{check.value:.1f} dB" if check.measure == "snr" else f"{check.value:z.2f} points"


def _limit(check: Accuracy) -> str:
    unit = "dB" if check.measure == "snr" else "point" if check.limit == 1 else "points"
    return f"{check.limit:g} {unit}"


def _interval(check: Accuracy) -> str:
    return " to ".join(f"{end:z.2f}" for end in check.interval or ())


def _intervals(checks: Mapping[str, Accuracy]) -> str:
    each = [f"{_interval(check)} for {name}" for name, check in checks.items() if check.interval]
    return f" The 95% interval is {', '.join(each)}." if each else ""


def _inputs(check: Accuracy, real: str) -> str:
    return counted(check.samples, "synthetic input" if check.synthetic else real)
