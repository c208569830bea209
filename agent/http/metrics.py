"""The live figures, in Prometheus's text format."""

from __future__ import annotations

from typing import Iterable, Iterator, Mapping, Tuple

from sdk.figures import Figures
from sdk.hardware.sensors import Sensors

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Sample = Tuple[Mapping[str, object], "float | None"]
_COUNTERS = {
    "calls": "Calls that reached the model, failed ones included.",
    "refused": "Calls with a wrong name, type or shape.",
    "errors": "Calls that failed in the model.",
    "crashes": "Processes that died in a call.",
    "checked": "Answers that were searched for NaN.",
    "nans": "Searched answers that held a NaN.",
}


def render_metrics(
    figures: Mapping[str, Figures], sensors: Sensors, responses: Mapping[int, int]
) -> str:
    models = [({"model": name, "version": each.version}, each) for name, each in figures.items()]
    lines: list[str] = []
    for field, summary in _COUNTERS.items():
        counts = ((labels, getattr(each, field)) for labels, each in models)
        lines += _family(f"model_{field}_total", "counter", summary, counts)
    latencies = [
        ({**labels, "quantile": quantile}, milliseconds and round(milliseconds / 1000, 9))
        for labels, each in models
        for quantile, milliseconds in ((0.5, each.p50_ms), (0.95, each.p95_ms), (0.99, each.p99_ms))
    ]
    lines += _family("model_latency_seconds", "summary", "Of the latest answers.", latencies)
    health = (({**labels, "health": each.health}, 1) for labels, each in models)
    lines += _family("model_health", "gauge", "1, with the model's health as a label.", health)
    for name, summary, reading in (
        ("temperature_celsius", "Of the hottest processor.", sensors.temperature_c),
        ("throttled", "1 while heat or a weak supply holds the clocks down.", sensors.throttled),
        ("power_watts", "Drawn by the board.", sensors.power_w),
    ):
        lines += _family(name, "gauge", summary, [({}, reading)])
    codes = (({"code": code}, count) for code, count in sorted(responses.items()))
    lines += _family("http_responses_total", "counter", "By status code.", codes)
    return "".join(f"{line}\n" for line in lines)


def _family(name: str, kind: str, summary: str, samples: Iterable[_Sample]) -> Iterator[str]:
    known = [(labels, value) for labels, value in samples if value is not None]
    if known:
        yield f"# HELP edgeship_{name} {summary}"
        yield f"# TYPE edgeship_{name} {kind}"
    for labels, value in known:
        pairs = ",".join(f'{label}="{_escaped(str(text))}"' for label, text in labels.items())
        yield f"edgeship_{name}{f'{{{pairs}}}' if pairs else ''} {+value}"


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
