"""Renders the live metrics in Prometheus's text format."""

from __future__ import annotations

from typing import Iterable, Iterator, Mapping, Sequence, Tuple

from sdk.base.states import Health
from sdk.bundle.manifest import short
from sdk.hardware.sensors import Sensors
from sdk.metrics import Figures

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Labels = Mapping[str, object]
_Sample = Tuple[_Labels, "float | None"]
_COUNTERS = {
    "calls": "Calls that reached the model, failed ones included.",
    "refused": "Calls whose inputs the model refused.",
    "errors": "Calls that failed in the model.",
    "crashes": "Processes that died in a call.",
    "checked": "Answers that were searched for NaN.",
    "nans": "Searched answers that held a NaN.",
    "unchecked_calls": "Calls outside the checked range, which go to the float fallback.",
    "unguarded_calls": "Unchecked calls for which no fallback could run.",
}


def render_metrics(
    metrics: Mapping[str, Figures], sensors: Sensors, responses: Mapping[int, int]
) -> str:
    models = [
        ({"model": name, "version": short(each.version)}, each)
        for release, figures in metrics.items()
        for name, each in figures.by_model(release).items()
    ]
    lines: list[str] = []
    for field, summary in _COUNTERS.items():
        counts = ((labels, getattr(each, field)) for labels, each in models)
        lines += _family(f"model_{field}_total", "counter", summary, counts)
    lines += _latency(models)
    health = (
        ({**labels, "health": health}, each.health == health)
        for labels, each in models
        for health in Health.ALL
    )
    lines += _family("model_health", "gauge", "1 for the model's health, 0 for the others.", health)
    for name, summary, reading in (
        ("temperature_celsius", "Of the hottest processor.", sensors.temperature_c),
        ("throttled", "1 while heat or a weak supply holds the clocks down.", sensors.throttled),
        ("power_watts", "Drawn by the board.", sensors.power_w),
    ):
        lines += _family(name, "gauge", summary, [({}, reading)])
    codes = (({"code": code}, count) for code, count in sorted(responses.items()))
    lines += _family("http_responses_total", "counter", "By status code.", codes)
    return "".join(f"{line}\n" for line in lines)


def _latency(models: Sequence[tuple[_Labels, Figures]]) -> Iterator[str]:
    """A summary needs its count, or OpenTelemetry's collector drops it."""
    name = "model_latency_seconds"
    if models:
        yield from _heading(name, "summary", "Quantiles of the latest answers.")
    for labels, each in models:
        for quantile, ms in ((0.5, each.p50_ms), (0.95, each.p95_ms), (0.99, each.p99_ms)):
            if ms is not None:
                yield _line(name, {**labels, "quantile": quantile}, round(ms / 1000, 9))
        yield _line(f"{name}_count", labels, each.calls - each.errors - each.unchecked_calls)


def _family(name: str, kind: str, summary: str, samples: Iterable[_Sample]) -> list[str]:
    lines = [_line(name, labels, value) for labels, value in samples if value is not None]
    return lines and _heading(name, kind, summary) + lines


def _heading(name: str, kind: str, summary: str) -> list[str]:
    return [f"# HELP edgeship_{name} {summary}", f"# TYPE edgeship_{name} {kind}"]


def _line(name: str, labels: _Labels, value: float) -> str:
    pairs = ",".join(f'{label}="{_escaped(str(text))}"' for label, text in labels.items())
    return f"edgeship_{name}{f'{{{pairs}}}' if pairs else ''} {+value}"


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
