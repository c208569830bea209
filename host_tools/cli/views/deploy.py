"""Prints what `edge build`, `deploy`, `rollback` and `remove` did."""

from collections import Counter

from host_tools.builder.summary import Build, VariantSummary
from host_tools.cli.output import PlainConsole, counted, remark, render_notes, some_of, table
from host_tools.cli.views.accuracy import AccuracyColumns, render_legend
from host_tools.cli.views.outcomes import (
    LISTED_DEVICES,
    render_outcome,
    render_summary,
    render_warnings,
)
from host_tools.cli.views.race import describe_lag, describe_placement, describe_threads
from host_tools.cli.views.units import latency_column, size_column
from host_tools.deployment.bundles import BuiltBundle
from host_tools.deployment.delivery import DeviceOutcome
from host_tools.deployment.deploy import Deployment
from host_tools.deployment.rollback import Withdrawal
from host_tools.deployment.rollout.controller import Rollout
from host_tools.deployment.upload import Shipment
from sdk.base.states import EntryState
from sdk.base.text import format_size
from sdk.bundle.manifest import Verdict
from sdk.interface import Interface, format_shape
from sdk.store.race_results import Candidate, RaceVerdict

_SOURCES = {"blobs": "the blob store", "hub": "the hub", "host": "this computer"}
_RETIME = "so the timings are rough. Deploy again to time them anew."


def render_bundle(console: PlainConsole, built: BuiltBundle) -> None:
    _render_preparation(console, built)
    tried = list(filter(_was_tried, built.variants))
    size = size_column(each.size for each in tried)
    accuracy = AccuracyColumns(each.accuracy for each in tried)
    rows = table("variant", "size>", *accuracy.headers, "verdict")
    for each in tried:
        verdict = f"{each.verdict}: {each.reason}" if each.reason else each.verdict
        rows.add_row(each.variant, size(each.size), *accuracy.cells(each.accuracy), verdict)
    console.print(rows)
    console.line()
    _render_legend(console, built)
    _render_untried(console, built)
    _render_notes(console, built)
    console.line_of(
        f"\nWrote {built.path}: '{built.model}' {built.version} for {built.target}, "
        f"{format_size(built.size)}.\nSend it with `edge deploy {built.path}`."
    )


def announce_shipment(shipment: Shipment) -> None:
    least, most = format_size(shipment.least_bytes), format_size(shipment.most_bytes)
    size = most if least == most else f"{least} to {most}"
    devices = counted(shipment.devices, "device")
    if shipment.online < shipment.devices:
        devices += f" ({shipment.devices - shipment.online} offline)"
    line = f"Files to send: {size} in all to {devices}, from {_SOURCES[shipment.source]}."
    if not shipment.most_bytes:
        line = f"No files to send: this version is on {devices} already."
    for each in shipment.replaces[:LISTED_DEVICES]:
        remark(f"This replaces {each} on {some_of(each.devices)}.")
    if len(shipment.replaces) > LISTED_DEVICES:
        remark(f"It also replaces {counted(len(shipment.replaces) - LISTED_DEVICES, 'version')}.")
    remark(line)


def render_deployment(console: PlainConsole, deployment: Deployment) -> None:
    _render_preparation(console, deployment)
    devices, subject = deployment.devices, f"'{deployment.model}' {deployment.version}"

    def accelerator_unused(device: DeviceOutcome) -> str | None:
        rehearsal = "This is a rehearsal: this computer is not the board. " * (
            device.name == "local" and deployment.target != "local"
        )
        return device.accelerator_unused and rehearsal + device.accelerator_unused

    render_warnings(console, devices, "the agent is too old.", lambda each: each.old_agent)
    render_warnings(console, devices, "the accelerator is NOT used.", accelerator_unused)
    render_warnings(
        console, devices, "data came through the broker.", lambda each: each.blob_store_unused
    )
    if len(devices) <= LISTED_DEVICES:
        for device in devices:
            if device.candidates:
                _render_race(console, deployment, device)
            render_outcome(console, subject, device)
            if device.under_load:
                console.say(f"  Other work kept the device busy, {_RETIME}")
    else:
        if example := next((device for device in devices if device.selected), None):
            console.line_of(f"The race on {example.name}:\n")
            _render_race(console, deployment, example)
        render_summary(console, subject, devices)
        if busy := sum(device.under_load for device in devices):
            console.say(f"Other work kept {busy} of the devices busy, {_RETIME}")
    active = {device.name for device in devices if device.state == EntryState.ACTIVE}
    for each in deployment.shipment.replaces[:LISTED_DEVICES]:
        if done := [name for name in each.devices if name in active]:
            console.line_of(f"It replaced {each} on {some_of(done)}.")
    _render_verdict(console, deployment)
    _render_notes(console, deployment)
    if any(device.state == EntryState.ACTIVE for device in devices):
        console.print("\nCall it from Python, on the device:\n")
        for line in _call_lines(deployment.model, deployment.interface):
            console.line_of(f"    {line}")


def render_withdrawal(console: PlainConsole, withdrawal: Withdrawal) -> None:
    name = f"'{withdrawal.model}'"
    if withdrawal.untouched:
        console.line_of(
            "The last deployment was a rollout that did not pass. Nothing changes on the "
            f"{counted(withdrawal.untouched, 'device')} that it never reached."
        )
    if withdrawal.already_back:
        console.line_of(
            f"Nothing changes on {withdrawal.already_back} of {len(withdrawal.devices)} devices, "
            "because they were already rolled back. To run another version, deploy it.",
            style="yellow",
        )
    if not withdrawal.devices:
        console.line_of(f"No device has {name}, and those that join later no longer get it.")
    if len(withdrawal.devices) > LISTED_DEVICES:
        counts = Counter(withdrawal.versions.values()).most_common()
        versions = [f"{version} ({count})" for version, count in counts[:3]] + ["..."] * (
            len(counts) > 3
        )
        subject = f"{name} back to {', '.join(versions)}" if counts else f"Removal of {name}"
        render_summary(console, subject, withdrawal.devices)
        return
    for device in withdrawal.devices:
        subject = f"{name} {withdrawal.versions.get(device.name, '')}".strip()
        render_outcome(console, subject, device)


def _render_verdict(console: PlainConsole, deployment: Deployment) -> None:
    states, rollout = Counter(device.state for device in deployment.devices), deployment.rollout
    if rollout is not None:
        console.line_of(_describe_rollout(rollout), None if rollout.state == "passed" else "red")
    if rollout is not None and rollout.state != "passed":
        return
    if states[EntryState.PENDING] and deployment.served_later:
        source = _SOURCES[deployment.shipment.source]
        console.line_of(
            f"Pending devices catch up from {source}. `edge status` shows their progress."
        )
    elif states[EntryState.PENDING]:
        console.line_of(
            "No hub or blob store serves the pending devices. Repeat this command for them."
        )
    active = states[EntryState.ACTIVE]
    if len(deployment.devices) > 1 and active < deployment.min_active:
        console.line_of(
            f"The model is active on {counted(active, 'device')}, and must be active on "
            f"{deployment.min_active} (--min-active).",
            style="red",
        )


def _describe_rollout(rollout: Rollout) -> str:
    subject = "The resumed rollout" if rollout.resumed else "The rollout"
    waves = f" Devices in each wave: {', '.join(map(str, rollout.waves))}." * bool(rollout.waves)
    if rollout.state == "stopped":
        return (
            f"{subject} was STOPPED, and its devices were rolled back. {rollout.reason}{waves} "
            "Repeating the command would try this version again."
        )
    if rollout.state == "unfinished":
        return (
            f"{subject} is UNFINISHED: {rollout.reason}.{waves} "
            "The devices that it reached keep this version. Repeat the command to go on."
        )
    return f"{subject} passed.{waves}"


def _render_race(console: PlainConsole, build: Build, device: DeviceOutcome) -> None:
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
    _render_legend(console, build)
    for reason, subjects in remarks.items():
        console.say(f"{', '.join(dict.fromkeys(subjects))}: {reason}", style="dim")
    _render_untried(console, build)
    console.line()


def _rows_and_remarks(
    build: Build, device: DeviceOutcome
) -> tuple[list[Candidate], dict[str, list[str]]]:
    """Choose the candidates that get a row, and list those that each reason applies to."""
    untried = {each.variant for each in build.variants if not _was_tried(each)}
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


def _was_tried(variant: VariantSummary) -> bool:
    may_be_untried = variant.verdict in (Verdict.UNAVAILABLE, Verdict.UNPROVEN)
    return variant.size is not None or not may_be_untried


def _render_untried(console: PlainConsole, build: Build) -> None:
    """List the variants that were not built. In the table they would look like failures."""
    names: dict[str | None, list[str]] = {}
    for each in build.variants:
        if not _was_tried(each):
            names.setdefault(each.reason, []).append(each.variant)
    for reason, variants in names.items():
        console.say(f"Not built: {', '.join(variants)} ({reason})", style="dim")


def _render_legend(console: PlainConsole, build: Build) -> None:
    render_legend(console, {each.variant: each.accuracy for each in build.variants})
    for each in build.variants:
        if each.fallbacks:
            fallbacks = " or ".join(each.fallbacks)
            line = f"{each.variant} is guarded: outside its checked range, {fallbacks} answers."
            console.say(line, style="dim")


def _render_preparation(console: PlainConsole, build: Build) -> None:
    if build.interface.preparation is not None:
        console.print(f"Images are preprocessed as follows: {build.interface.preparation}.\n")


def _render_notes(console: PlainConsole, build: Build) -> None:
    subjects: dict[str, list[str]] = {}
    for each in build.variants:
        for note in each.notes:
            subjects.setdefault(note, []).append(each.variant)
    render_notes(console, (f"{', '.join(names)}: {note}" for note, names in subjects.items()))
    render_notes(console, build.notes)


def _call_lines(name: str, interface: Interface) -> list[str]:
    def variable(text: str, otherwise: str) -> str:
        return text if text.isidentifier() and text.islower() and text != "sdk" else otherwise

    inputs, outputs = interface.inputs, interface.outputs
    if len(inputs) == 1:
        result = variable(outputs[0].name, "output") if len(outputs) == 1 else "outputs"
        call = f'{result} = sdk.infer("{name}", {variable(inputs[0].name, "array")})'
        lines = ["import sdk", f"{call}  # {inputs[0].dtype} {format_shape(inputs[0].shape)}"]
        if interface.preparation is not None:
            call = f'{result} = sdk.load("{name}").infer_image(frame, channels="bgr")'
            lines.append(f"{call}  # or from a camera's frame")
        return lines
    entries = [
        f"    {spec.name!r}: {variable(spec.name, f'array{n}')},"
        f"  # {spec.dtype} {format_shape(spec.shape)}"
        for n, spec in enumerate(inputs)
    ]
    return ["import sdk", f'outputs = sdk.infer("{name}", {{', *entries, "})"]
