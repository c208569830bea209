"""Prints one model's variants: how each fared in the build, and in a device's race."""

from host_tools.builder.summary import Build, VariantSummary
from host_tools.cli.output import PlainConsole, table
from host_tools.cli.views.parts.accuracy import AccuracyColumns, render_legend
from host_tools.cli.views.parts.race import describe_lag, describe_threads
from host_tools.cli.views.parts.units import latency_column, size_column
from host_tools.deployment.delivery import DeviceOutcome, MemberOutcome
from sdk.bundle.manifest import Verdict
from sdk.store.race_results import Candidate, RaceVerdict, describe_placement


def render_race(console: PlainConsole, build: Build, device: DeviceOutcome | MemberOutcome) -> None:
    candidates, remarks = _rows_and_remarks(build, device)
    sizes = {each.variant: each.size for each in build.variants}
    checks = {each.variant: each.accuracy for each in build.variants}
    size = size_column(sizes.get(each.variant) for each in candidates)
    accuracy = AccuracyColumns(checks.get(each.variant) for each in candidates)
    time = latency_column(each.p50_ms for each in candidates)
    timing = ("runs on", "threads>", "latency>", "CPU time>")
    rows = table("variant", "size>", *accuracy.headers, *timing, "verdict")
    for each in candidates:
        rows.add_row(
            *(each.variant, size(sizes.get(each.variant))),
            *accuracy.cells(checks.get(each.variant)),
            *(describe_placement(each), describe_threads(each)),
            *(time(each.p50_ms), time(each.cpu_ms)),
            describe_lag(each, device.selected)
            or ("not selected" if each.verdict == RaceVerdict.SLOWER else each.verdict),
            style="bold green" if each.verdict == RaceVerdict.SELECTED else None,
        )
    console.print(rows)
    console.line()
    render_variant_legend(console, build)
    for reason, subjects in remarks.items():
        console.say(f"{', '.join(dict.fromkeys(subjects))}: {reason}", style="dim")
    render_untried(console, build)
    console.line()


def _rows_and_remarks(
    build: Build, device: DeviceOutcome | MemberOutcome
) -> tuple[list[Candidate], dict[str, list[str]]]:
    """Choose the candidates that get a row, and list those that each reason applies to."""
    untried = {each.variant for each in build.variants if not was_tried(each)}
    # Only the best thread count of each variant and backend is shown. --json has them all.
    best: dict[tuple[str | None, ...], Candidate] = {}
    for each in device.candidates:
        if each.variant not in untried:
            best.setdefault((each.variant, each.runtime, each.provider), each)
    rows: list[Candidate] = []
    remarks: dict[str, list[str]] = {}
    for each in best.values():
        place = describe_placement(each)
        # A missing runtime is missing for every variant, so it gets one remark and no more rows.
        no_runtime = each.verdict == RaceVerdict.UNAVAILABLE and each.runtime is not None
        if each.reason and not describe_lag(each, device.selected):
            subject = place if no_runtime else " on ".join(filter(None, (each.variant, place)))
            remarks.setdefault(each.reason, []).append(subject)
        if not (no_runtime and any(row.variant == each.variant for row in rows)):
            rows.append(each)
    return rows, remarks


def was_tried(variant: VariantSummary) -> bool:
    may_be_untried = variant.verdict in (Verdict.UNAVAILABLE, Verdict.UNPROVEN)
    return variant.size is not None or not may_be_untried


def render_untried(console: PlainConsole, build: Build) -> None:
    """List the variants that were not built. In the table they would look like failures."""
    names: dict[str | None, list[str]] = {}
    for each in build.variants:
        if not was_tried(each):
            names.setdefault(each.reason, []).append(each.variant)
    for reason, variants in names.items():
        console.say(f"Not built: {', '.join(variants)} ({reason})", style="dim")


def render_variant_legend(console: PlainConsole, build: Build) -> None:
    render_legend(console, {each.variant: each.accuracy for each in build.variants})
    for each in build.variants:
        if each.fallbacks:
            fallbacks = " or ".join(each.fallbacks)
            line = f"{each.variant} is guarded: outside its checked range, {fallbacks} answers."
            console.say(line, style="dim")
