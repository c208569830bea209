"""Prints what `edge simplify`, `extract`, `split` and `edit` did."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from host_tools.cli.output import PlainConsole, counted, some_of, table
from host_tools.cli.views.parts.units import size_column
from sdk.base.text import format_size

if TYPE_CHECKING:
    from host_tools.graph.checking.equivalence import Check
    from host_tools.graph.checking.staging import Written
    from host_tools.graph.simplify.passes import Pass
    from host_tools.graph.simplify.simplification import Simplified
    from host_tools.graph.surgery.editing import Edited
    from host_tools.graph.surgery.extraction import Extracted
    from host_tools.graph.surgery.splitting import Split

_SHOWN_NAMES = 20


def render_passes(console: PlainConsole, listing: Mapping[str, Sequence[Pass]]) -> None:
    rows = table("pass", "what it does")
    for entry in listing["passes"]:
        rows.add_row(entry.name, entry.description)
    console.print(rows)


def render_simplified(console: PlainConsole, result: Simplified) -> None:
    rows = table("operator", "before>", "after>", "change>")
    counts = [(row.operator, row.before, row.after) for row in result.by_operator]
    for name, before, after in [*counts, ("All", result.operators_before, result.operators_after)]:
        change = f"{after - before:+,}" if after != before else ""
        rows.add_row(name, f"{before:,}", f"{after:,}", change)
    console.print(rows, "")
    console.say(
        f"The size is {format_size(result.size)}, against {format_size(result.size_before)} before."
    )
    for note in result.notes:
        console.say(note, style="yellow")
    _written(console, result)


def render_extracted(console: PlainConsole, result: Extracted) -> None:
    console.line_of(f"Kept {result.operators_after:,} of {result.operators_before:,} operators.")
    _written(console, result)


def render_split(console: PlainConsole, result: Split) -> None:
    size = size_column(part.size for part in result.parts)
    rows = table("part", "size>", "inputs", "outputs")
    for part in result.parts:
        ends = (
            some_of([spec.name for spec in end], _SHOWN_NAMES)
            for end in (part.inputs, part.outputs)
        )
        rows.add_row(part.file, size(part.size), *ends)
    console.print(rows, "")
    console.line_of(f"Wrote {result.chain}, which says how the parts connect.")
    console.line_of(_checked(result.check))


def render_edited(console: PlainConsole, result: Edited) -> None:
    for removal in result.removed:
        if removal.joined_to is None:
            outcome = f"{removal.reason}, so the nodes that depend on it are dropped too"
        else:
            outcome = f"the nodes that read its output now read {removal.joined_to}"
        console.line_of(f"Removed {removal.node}: {outcome}.")
    for kind, names in (
        ("nodes", result.dropped_nodes),
        ("inputs", result.dropped_inputs),
        ("outputs", result.dropped_outputs),
    ):
        if names:
            console.line_of(f"Dropped {kind}: {some_of(names, _SHOWN_NAMES)}", style="yellow")
    _written(console, result)


def _written(console: PlainConsole, result: Written) -> None:
    weights = f", with its weights in {result.weights}" if result.weights else ""
    console.line_of(f"Wrote {result.path} ({format_size(result.size)}){weights}")
    for label, specs in (("in ", result.inputs), ("out", result.outputs)):
        for spec in specs:
            console.line_of(f"  {label} {spec}")
    console.line_of(_checked(result.check))


def _checked(check: Check) -> str:
    inputs = counted(check.samples, "input")
    return {
        "identical": "The result loads, and computes its outputs exactly as the original does.",
        "ran": f"The result and the original were run on {inputs}. Their largest difference is "
        f"{check.max_error:.2g}.",
        "loaded": "The result loads. Every output was meant to change, so none was compared.",
        "skipped": "The result was not checked.",
    }[check.method]
