"""Prints what `edge convert`, `quantize` and `compare` found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from host_tools.cli.output import PlainConsole, render_notes, some_of, table
from sdk.base.text import format_size
from sdk.interface import format_shape

if TYPE_CHECKING:
    from host_tools.toolbox.comparison import Comparison
    from host_tools.toolbox.conversion import Conversion, StoredTensor
    from host_tools.toolbox.layers import LayerReport
    from host_tools.toolbox.quantization import Quantized
    from sdk.bundle.manifest import Accuracy

MEASURES = {
    "accuracy_drop": "drop in accuracy",
    "expected_drop": "expected drop in accuracy",
    "detection_drop": "drop in detections",
    "class_drop": "drop in the worst class",
    "label_drop": "drop in the worst label",
    "sequence_drop": "drop in whole sequences",
    "mask_drop": "drop in the overlap of masks",
    "selection_drop": "drop in the selected results",
    "metric_drop": "drop in your metric",
    "snr": "signal to noise",
}
_STYLES = {"passed": "bold green", "unproven": "bold yellow", "inaccurate": "bold red"}
_SHOWN_LAYERS = 60
_SHOWN_SUSPECTS = 8


def render_conversion(console: PlainConsole, result: Conversion) -> None:
    weights = f", with its weights in {result.weights}" if result.weights else ""
    form = " ".join(filter(None, (result.format, result.precision)))
    console.line_of(f"Wrote {result.path} ({form}, {format_size(result.size)}){weights}")
    for label, specs in (("in ", result.inputs), ("out", result.outputs)):
        for spec in specs:
            console.line_of(f"  {label} {spec}")
    if result.stored:
        console.line_of("sdk.load shows those. Other TFLite callers see:")
        for stored in result.stored:
            console.line_of(f"  {_stored(stored)}")
    if export := result.export:
        console.line_of(
            f"Exported by {export.method}, and checked against the PyTorch model on "
            f"{len(export.input_shapes)} inputs: signal to noise {export.snr_db:.0f} dB."
        )
    if result.accuracy:
        _accuracy(console, result.accuracy)
    render_notes(console, result.notes)


def render_operators(
    console: PlainConsole, listing: Mapping[str, Mapping[str, Sequence[str]]]
) -> None:
    rows = table("Mode", "Operators")
    for mode, names in listing["modes"].items():
        rows.add_row(mode, ", ".join(names))
    console.print(rows)


def render_quantization(console: PlainConsole, result: Quantized) -> None:
    rows = table("Operator", "Nodes>", "Quantized")
    for row in result.operators:
        rows.add_row(
            row.operator, f"{row.count:,}", "yes" if row.quantized else f"no: {row.reason}"
        )
    console.print(rows, "")
    weights = f", with its weights in {result.weights}" if result.weights else ""
    speed = result.speed
    console.line_of(f"Wrote {result.path}{weights}")
    console.line_of(f"Size: {format_size(result.size_before)} -> {format_size(result.size)}")
    console.line_of(
        f"Speed on this computer, cpu x{speed.threads}: {speed.original_ms:g} ms -> "
        f"{speed.result_ms:g} ms, {speed.speedup:.2f}x, for {speed.timed_on}"
    )
    _accuracy(console, result.accuracy, with_reason=False)
    render_notes(console, result.notes)
    for warning in result.warnings:
        console.line_of(f"Warning: {warning}", style="bold yellow")


def render_comparison(console: PlainConsole, result: Comparison) -> None:
    for role, bindings in (("Input", result.inputs), ("Output", result.outputs)):
        for each in bindings:
            if each.tensor != each.name or each.axes:
                console.line_of(
                    f"{role} {each.name} is the second model's {each.tensor}{_moved(each.axes)}."
                )
    if result.layers:
        _layers(console, result.layers)
    _accuracy(console, result.accuracy)
    render_notes(console, result.notes)


def _layers(console: PlainConsole, report: LayerReport) -> None:
    culprit, total = report.first_error, len(report.matched)
    middle = report.matched.index(culprit) if culprit else total
    start = max(0, min(middle - _SHOWN_LAYERS // 2, total - _SHOWN_LAYERS))
    rows = table("Node", "Operator", "In the second model", "Signal to noise>", "")
    for layer in report.matched[start : start + _SHOWN_LAYERS]:
        rows.add_row(
            *(layer.node, layer.operator, layer.counterpart + " (transposed)" * bool(layer.axes)),
            *(f"{layer.snr_db:.0f} dB", "<- first error" * (layer is culprit)),
            style="bold red" if layer is culprit else None,
        )
    console.print(rows, "")
    hidden = f"; {_SHOWN_LAYERS} are shown, and --json has all" * (total > _SHOWN_LAYERS)
    console.line_of(
        f"Compared {total:,} tensors on {report.samples} inputs{hidden}. "
        f"{report.unmatched:,} more have no counterpart."
    )
    if culprit is None:
        console.line_of(f"No error under {report.threshold_db:g} dB reaches an output.")
        return
    console.line_of(
        f"The error first appears at {culprit.node} ({culprit.operator}): {culprit.snr_db:.0f} dB "
        f"in {culprit.tensor}, the first under {report.threshold_db:g} dB.",
        style="bold",
    )
    if report.suspects:
        suspects = some_of(report.suspects, _SHOWN_SUSPECTS)
        console.line_of(f"It may start in what leads there and has no counterpart: {suspects}.")


def _accuracy(console: PlainConsole, accuracy: Accuracy, with_reason: bool = True) -> None:
    unit, bound = ("dB", "at least") if accuracy.measure == "snr" else ("points", "at most")
    low, high = accuracy.interval or (None, None)
    interval = "" if low is None else f" (95% interval {low:.2f} to {high:.2f})"
    inputs = "synthetic inputs" if accuracy.synthetic else "samples"
    console.line_of(
        f"Accuracy: {accuracy.verdict}. The {MEASURES[accuracy.measure]} is {accuracy.value:.2f} "
        f"{unit}{interval} on {accuracy.samples} {inputs}, and must be {bound} {accuracy.limit:g}.",
        style=_STYLES[accuracy.verdict],
    )
    if accuracy.reason and with_reason:
        console.line_of(f"Why: {accuracy.reason}.")


def _stored(stored: StoredTensor) -> str:
    spec = stored.tensor
    line = f"{stored.name} as {spec.name}: {spec.dtype} {format_shape(spec.shape)}"
    line += _moved(stored.axes)
    if stored.scale is not None:
        line += f", scale {stored.scale:.9g}, zero point {stored.zero_point}"
    return line


def _moved(axes: tuple[int, ...] | None) -> str:
    return f", transposed by {format_shape(axes)}" if axes else ""
