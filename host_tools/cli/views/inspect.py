"""Prints what `edge inspect` found."""

from collections.abc import Iterable, Sequence

from host_tools.cli.output import PlainConsole, table
from host_tools.cli.views.parts.accuracy import AccuracyColumns, render_legend
from host_tools.cli.views.parts.units import size_column
from host_tools.inspection.report import (
    BundleReport,
    ModelReport,
    NodeDetail,
    TargetCheck,
    TensorDetail,
)
from sdk.base.text import format_size
from sdk.bundle.manifest import Verdict
from sdk.interface import format_shape

_LABEL_WIDTH = 15
_SHOWN_CHARACTERS = 120
_LINE_WIDTH = 100
_SHOWN_CLASSES = 10


def render(console: PlainConsole, report: ModelReport | BundleReport) -> None:
    if isinstance(report, BundleReport):
        _bundle(console, report)
        if report.members:
            _members(console, report)
            return
        _built(console, report)
        console.line_of(f"\nInside {report.variant} (choose another with --variant)", style="bold")
    if model := report.contents if isinstance(report, BundleReport) else report:
        _model(console, model)
    else:
        console.line_of("`edge inspect` cannot list the operators of this variant's format.")
    if report.on_target is not None:
        _target(console, report.on_target)


def facts(console: PlainConsole, label: str, lines: Iterable[object]) -> None:
    """Print the lines beside one label, or nothing if there are no lines."""
    for line in lines:
        console.line_of(f"{label:<{_LABEL_WIDTH}}{line}")
        label = ""


def _model(console: PlainConsole, report: ModelReport) -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in report.opsets.items())
    onnx = f"ONNX, IR version {report.ir_version}, opset {opsets}"
    facts(console, "Format", [onnx if report.format == "onnx" else "TFLite"])
    facts(console, "Producer", [report.producer or "not recorded"])
    facts(console, "Inputs", report.inputs)
    facts(console, "Outputs", report.outputs)
    facts(console, "Metadata", _pairs(report.metadata))
    size = size_column(row.weight_bytes for row in report.operators)
    rows = table("operator", "nodes>", "weights>", "multiply-adds>", "quantized>")
    for row in report.operators:
        rows.add_row(
            row.operator,
            f"{row.count:,}",
            size(row.weight_bytes),
            f"{row.multiply_adds:,}" if row.multiply_adds else "",
            f"{row.quantized:,}" if row.quantized else "",
        )
    console.print("", rows, "")
    _totals(console, report)
    for node in report.nodes or ():
        console.line_of("\n".join(_node(node)))


def _totals(console: PlainConsole, report: ModelReport) -> None:
    totals = report.totals
    work = f"{totals.multiply_adds:,}"
    if totals.uncounted:
        hint = "; --shape may give their sizes" if report.format == "onnx" else ""
        work = f"at least {work} (operators of unknown size: {totals.uncounted}{hint})"
    quantized = sum(row.quantized for row in report.operators)
    types = ", ".join(f"{format_size(n)} {kind}" for kind, n in report.weight_bytes_by_type.items())
    facts(console, "Operators", [f"{totals.operators:,}"])
    facts(console, "Parameters", [f"{totals.parameters:,}"])
    facts(console, "Multiply-adds", [work])
    facts(console, "Size", [format_size(report.size)])
    facts(console, "Weights", [types or "none"])
    facts(console, "Quantized", [f"{quantized:,} of {totals.operators:,} operators"])


def _node(node: NodeDetail) -> list[str]:
    place = f"  in {node.inside}" if node.inside else ""
    lines = [f"\n{node.name}  {node.operator}{place}"]
    if node.attributes:
        lines.append(
            "  with " + ", ".join(f"{k}={_clipped(v)}" for k, v in node.attributes.items())
        )
    lines += (f"  in   {_tensor(tensor)}" for tensor in node.inputs)
    return lines + [f"  out  {_tensor(tensor)}" for tensor in node.outputs]


def _tensor(tensor: TensorDetail | None) -> str:
    if tensor is None:
        return "(left out)"
    text = f"{tensor.name}: {tensor.dtype} {format_shape(tensor.shape)}"
    if tensor.is_weight:
        text += ", weight" if tensor.values is None else f" = [{_numbers(tensor.values)}]"
    if (found := tensor.quantization) is not None:
        text += f", scale {_span(found.scale)}, zero point {_span(found.zero_point)}"
        text += "" if found.axis is None else f", per channel on axis {found.axis}"
    return text


def _numbers(values: Sequence[object]) -> str:
    return ", ".join(f"{value:.6g}" if isinstance(value, float) else str(value) for value in values)


def _span(values: Sequence[float]) -> str:
    low, high = min(values, default=0), max(values, default=0)
    return f"{low:.6g}" if low == high else f"{low:.6g} to {high:.6g}"


def _bundle(console: PlainConsole, report: BundleReport) -> None:
    facts(console, "Bundle", [f"{report.model} {report.version}, {format_size(report.size)}"])
    facts(console, "Target", [report.target])
    facts(console, "Signed by", [report.signer])
    facts(console, "Side files", (f"{it.name}, {format_size(it.size)}" for it in report.files))


def _members(console: PlainConsole, report: BundleReport) -> None:
    for member in report.members:
        console.line_of(f"\n{member.model}", style="bold")
        _built(console, member)
        if member.on_target is not None:
            _target(console, member.on_target)
    console.line_of("\nTo see the operators of one model, add --member NAME.", style="dim")


def _built(console: PlainConsole, report: BundleReport) -> None:
    interface, names = report.interface, report.interface.class_names
    more = f", and {len(names) - _SHOWN_CLASSES} more" if len(names) > _SHOWN_CLASSES else ""
    tools = ", ".join(map(" ".join, report.tools.items()))
    facts(console, "Inputs", interface.inputs)
    facts(console, "Pinned", interface.pinned)
    facts(console, "Outputs", interface.outputs)
    facts(console, "State", [f"{each.output} feeds {each.input}" for each in interface.state])
    facts(console, "Preprocessing", [interface.preparation] if interface.preparation else [])
    facts(console, "Layout", list(filter(None, (interface.head, interface.scores))))
    shown = [name if name.strip() else repr(name) for name in names[:_SHOWN_CLASSES]]
    facts(console, "Classes", [", ".join(shown) + more] if names else [])
    facts(console, "Metadata", _pairs(report.metadata))
    facts(console, "Tools", [tools] if tools else [])
    facts(console, "Notes", report.notes)
    size = size_column(each.size for each in report.variants)
    accuracy = AccuracyColumns(each.accuracy for each in report.variants)
    rows = table("variant", "size>", *accuracy.headers, "verdict", "notes")
    for each in report.variants:
        if each.verdict == Verdict.SHIPPED and each.accuracy:
            verdict, remarks, style = each.accuracy.verdict, "; ".join(each.notes), None
        else:
            verdict, remarks, style = f"left out: {each.verdict}", each.reason or "", "dim"
        measured = accuracy.cells(each.accuracy)
        rows.add_row(each.variant, size(each.size), *measured, verdict, remarks, style=style)
    console.print("", rows, "")
    render_legend(console, {each.variant: each.accuracy for each in report.variants})


def _target(console: PlainConsole, check: TargetCheck) -> None:
    verdict = "" if check.obstacles else ", no obstacle was found."
    console.line_of(f"\nOn {check.target}{verdict}", style="bold")
    for obstacle in check.obstacles:
        facts(console, obstacle.runtime, [obstacle.reason])
    facts(console, "Note", check.notes)


def _pairs(metadata: dict[str, str]) -> list[str]:
    return [
        _clipped(f"{key} = {value}", _LINE_WIDTH - _LABEL_WIDTH) for key, value in metadata.items()
    ]


def _clipped(value: object, width: int = _SHOWN_CHARACTERS) -> str:
    text = " ".join(str(value).split())
    return text if len(text) <= width else f"{text[: width - 3]}..."
