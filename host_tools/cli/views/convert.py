"""Prints what `edge convert`, `quantize` and `compare` found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from host_tools.cli.output import PlainConsole, counted, render_notes, some_of, table
from host_tools.cli.views.parts.accuracy import render_verdict
from sdk.base.text import format_size
from sdk.interface import format_shape

if TYPE_CHECKING:
    from host_tools.toolbox.comparing.comparison import Comparison
    from host_tools.toolbox.comparing.layers import LayerReport
    from host_tools.toolbox.conversion import Conversion, StoredTensor
    from host_tools.toolbox.quantization import Quantized

_SHOWN_LAYERS = 60
_SHOWN_SUSPECTS = 8


def render_conversion(console: PlainConsole, result: Conversion) -> None:
    weights = f", with its weights in {result.weights}" if result.weights else ""
    kind = " ".join(filter(None, (result.format, result.precision)))
    console.line_of(f"Wrote {result.path} ({kind}, {format_size(result.size)}){weights}")
    for label, specs in (("in ", result.inputs), ("out", result.outputs)):
        for spec in specs:
            console.line_of(f"  {label} {spec}")
    if result.stored:
        console.line_of("sdk.load presents the tensors as above. Other TFLite callers see these:")
        for stored in result.stored:
            console.line_of(f"  {_stored(stored)}")
    if export := result.export:
        console.say(
            f"The model was exported by {export.method}. Against the PyTorch model, its signal to "
            f"noise is {export.snr_db:.0f} dB on {counted(len(export.input_shapes), 'input')}."
        )
    if result.accuracy:
        render_verdict(console, result.accuracy)
    render_notes(console, result.notes)


def render_operators(
    console: PlainConsole, listing: Mapping[str, Mapping[str, Sequence[str]]]
) -> None:
    rows = table("mode", "operators")
    for mode, names in listing["modes"].items():
        rows.add_row(mode, ", ".join(names))
    console.print(rows)


def render_quantization(console: PlainConsole, result: Quantized) -> None:
    rows = table("operator", "nodes>", "quantized")
    for row in result.operators:
        rows.add_row(
            row.operator, f"{row.count:,}", "yes" if row.quantized else f"no: {row.reason}"
        )
    console.print(rows, "")
    weights = f", with its weights in {result.weights}" if result.weights else ""
    speed = result.speed
    console.line_of(f"Wrote {result.path}{weights}")
    console.say(
        f"Size: {format_size(result.size)}, against {format_size(result.size_before)} before."
    )
    console.say(
        f"Latency: {speed.result_ms:g} ms, against {speed.original_ms:g} ms before, which is "
        f"{speed.speedup:.2f}x the speed.\nThat is measured on this computer's CPU with "
        f"{counted(speed.threads, 'thread')}, for {speed.timed_on}."
    )
    render_verdict(console, result.accuracy, with_reason=False)
    render_notes(console, result.notes)
    for warning in result.warnings:
        console.say(f"Warning: {warning}", style="bold yellow")


def render_comparison(console: PlainConsole, result: Comparison) -> None:
    for role, bindings in (("Input", result.inputs), ("Output", result.outputs)):
        for each in bindings:
            if each.tensor != each.name or each.axes:
                console.line_of(
                    f"{role} {each.name} is the second model's {each.tensor}{_moved(each.axes)}."
                )
    if result.layers:
        _layers(console, result.layers)
    render_verdict(console, result.accuracy)
    render_notes(console, result.notes)


def _layers(console: PlainConsole, report: LayerReport) -> None:
    culprit, total = report.first_error, len(report.matched)
    middle = report.matched.index(culprit) if culprit else total
    start = max(0, min(middle - _SHOWN_LAYERS // 2, total - _SHOWN_LAYERS))
    rows = table("node", "operator", "in the second model", "signal to noise>", "")
    for layer in report.matched[start : start + _SHOWN_LAYERS]:
        rows.add_row(
            *(layer.node, layer.operator, layer.counterpart + " (transposed)" * bool(layer.axes)),
            *(f"{layer.snr_db:.0f} dB", "<- first error" * (layer is culprit)),
            style="bold red" if layer is culprit else None,
        )
    console.print(rows, "")
    hidden = f"; {_SHOWN_LAYERS} are shown, and --json has all" * (total > _SHOWN_LAYERS)
    console.say(
        f"Compared {total:,} tensors on {report.samples} inputs{hidden}. "
        f"{report.unmatched:,} more have no counterpart in the second model."
    )
    if culprit is None:
        console.line_of(f"No tensor that leads to an output is under {report.threshold_db:g} dB.")
        return
    console.say(
        f"The error first appears at {culprit.node} ({culprit.operator}). Its output "
        f"{culprit.tensor} has {culprit.snr_db:.0f} dB, and is the first under "
        f"{report.threshold_db:g} dB.",
        style="bold",
    )
    if report.suspects:
        suspects = some_of(report.suspects, _SHOWN_SUSPECTS)
        console.say(f"It may start in these earlier nodes, which have no counterpart: {suspects}.")


def _stored(stored: StoredTensor) -> str:
    spec = stored.tensor
    line = f"{stored.name} as {spec.name}: {spec.dtype} {format_shape(spec.shape)}"
    line += _moved(stored.axes)
    if stored.scale is not None:
        line += f", scale {stored.scale:.9g}, zero point {stored.zero_point}"
    return line


def _moved(axes: tuple[int, ...] | None) -> str:
    return f", transposed by {format_shape(axes)}" if axes else ""
