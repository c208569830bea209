"""Prints what `edge build`, `deploy`, `promote`, `rollback` and `remove` did."""

import json
from collections import Counter
from collections.abc import Sequence

from host_tools.builder.summary import Build
from host_tools.cli.output import PlainConsole, counted, remark, render_notes, some_of, table
from host_tools.cli.views.parts.accuracy import AccuracyColumns
from host_tools.cli.views.parts.outcomes import (
    LISTED_DEVICES,
    has_winners,
    render_outcome,
    render_summary,
    render_warnings,
)
from host_tools.cli.views.parts.units import size_column
from host_tools.cli.views.parts.variants import (
    render_race,
    render_untried,
    render_variant_legend,
    was_tried,
)
from host_tools.deployment.bundles import BuiltBundle
from host_tools.deployment.delivery import DeviceOutcome
from host_tools.deployment.deploy import Deployment
from host_tools.deployment.promote import Promotion
from host_tools.deployment.rollback import Withdrawal
from host_tools.deployment.rollout.controller import Rollout
from host_tools.deployment.upload import Shipment
from sdk.base.states import EntryState
from sdk.base.text import format_size
from sdk.interface import Interface, TensorSpec, format_shape

_SOURCES = {"blobs": "the blob store", "hub": "the hub", "host": "this computer"}
_RETIME = "so the timings are rough. Deploy again to time them anew."


def render_bundle(console: PlainConsole, built: BuiltBundle) -> None:
    for member in built.each_member():
        if built.members:
            console.line_of(f"{member.model}\n", style="bold")
        _render_variants(console, member)
        if built.members:
            console.line()
    _render_files(console, built)
    console.line_of(
        f"\nWrote {built.path}: '{built.model}' {built.version} for {built.target}, "
        f"{format_size(built.size)}.\nSend it with `edge deploy {built.path}`."
    )


def _render_variants(console: PlainConsole, build: Build) -> None:
    _render_preparation(console, build)
    tried = list(filter(was_tried, build.variants))
    size = size_column(each.size for each in tried)
    accuracy = AccuracyColumns(each.accuracy for each in tried)
    rows = table("variant", "size>", *accuracy.headers, "verdict")
    for each in tried:
        verdict = f"{each.verdict}: {each.reason}" if each.reason else each.verdict
        rows.add_row(each.variant, size(each.size), *accuracy.cells(each.accuracy), verdict)
    console.print(rows)
    console.line()
    render_variant_legend(console, build)
    render_untried(console, build)
    _render_notes(console, build)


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
    if shipment.devices > 1:  # A question may follow. The report gives the figures too.
        for comparison in shipment.comparisons:
            remark(str(comparison))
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
            _render_races(console, deployment, device)
            render_outcome(console, subject, device)
            if device.under_load:
                console.say(f"  Other work kept the device busy, {_RETIME}")
    else:
        if example := next(filter(has_winners, devices), None):
            console.line_of(f"The race on {example.name}:\n")
            _render_races(console, deployment, example)
        render_summary(console, subject, devices)
        if busy := sum(device.under_load for device in devices):
            console.say(f"Other work kept {busy} of the devices busy, {_RETIME}")
    active = {device.name for device in devices if device.state in EntryState.INSTALLED}
    for each in deployment.shipment.replaces[:LISTED_DEVICES]:
        if done := [name for name in each.devices if name in active]:
            console.line_of(f"It replaced {each} on {some_of(done)}.")
    for comparison in deployment.shipment.comparisons:
        console.say(str(comparison), style="yellow" if comparison.not_compared else None)
    _render_verdict(console, deployment)
    _render_files(console, deployment)
    _render_notes(console, deployment)
    if active and deployment.shadow:
        console.say(
            "\nNo app gets the shadow's answers. `edge status` compares them with the active "
            f"version's. Then run `edge promote {deployment.model}`, or "
            f"`edge rollback {deployment.model} --shadow`."
        )
    elif active:
        console.print("\nCall it from Python, on the device:\n")
        for line in _usage(deployment):
            console.line_of(f"    {line}")


def render_promotion(console: PlainConsole, promotion: Promotion) -> None:
    name = f"'{promotion.model}'"
    if len(promotion.devices) > LISTED_DEVICES:
        versions = some_of(sorted(set(promotion.versions.values())))
        render_summary(console, f"Promotion of {name} {versions}", promotion.devices)
    else:
        for device in promotion.devices:
            render_outcome(console, f"{name} {promotion.versions[device.name]}", device)
    if promotion.without_shadow:
        where = some_of(promotion.without_shadow)
        console.say(f"Nothing changes on {where}, where {name} has no shadow.", style="yellow")


def render_withdrawal(console: PlainConsole, withdrawal: Withdrawal) -> None:
    shadow = f"the shadow of '{withdrawal.model}'"
    is_only_shadow = withdrawal.only_shadow or 0 < len(withdrawal.only_shadow_on) == len(
        withdrawal.devices
    )
    name = shadow if is_only_shadow else f"'{withdrawal.model}'"
    if also := [each for each in withdrawal.shadows if each not in withdrawal.only_shadow_on]:
        console.line_of(f"This also drops {shadow} on {some_of(also)}.")
    if withdrawal.untouched:
        console.line_of(
            "The last deployment was a rollout that did not pass. Nothing changes on the "
            f"{counted(withdrawal.untouched, 'device')} that it never reached."
        )
    if withdrawal.already_back:
        console.line_of(
            f"Nothing changes on {withdrawal.already_back} of {len(withdrawal.devices)} devices, "
            "because they were already rolled back. To run another version, give it to --to.",
            style="yellow",
        )
    render_notes(console, withdrawal.notes)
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
        subject = shadow if device.name in withdrawal.only_shadow_on else subject
        render_outcome(console, subject, device)


def _render_verdict(console: PlainConsole, deployment: Deployment) -> None:
    states, rollout = Counter(device.state for device in deployment.devices), deployment.rollout
    if rollout is not None:
        console.line_of(_describe_rollout(rollout), None if rollout.state == "passed" else "red")
        if answers := rollout.live_answers:
            console.say(str(answers), style="yellow" if answers.notes else None)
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
    active = sum(states[each] for each in EntryState.INSTALLED)
    done = "installed" if deployment.shadow else "active"
    if len(deployment.devices) > 1 and active < deployment.min_active:
        console.line_of(
            f"The model is {done} on {counted(active, 'device')}, and must be {done} on "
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


def _render_races(console: PlainConsole, build: Build, device: DeviceOutcome) -> None:
    if device.candidates:
        render_race(console, build, device)
    built = {each.model: each for each in build.members}
    for member in device.members:
        if member.model in built and not member.unchanged:
            console.line_of(f"{member.model}\n", style="bold")
            _render_preparation(console, built[member.model])
            render_race(console, built[member.model], member)


def _render_files(console: PlainConsole, build: Build) -> None:
    if build.files:
        listed = ", ".join(f"{each.name} ({format_size(each.size)})" for each in build.files)
        console.say(f"Side files: {listed}.")


def _render_preparation(console: PlainConsole, build: Build) -> None:
    if build.interface.preparation is not None:
        console.print(f"Images are preprocessed as follows: {build.interface.preparation}.\n")


def _render_notes(console: PlainConsole, build: Build) -> None:
    subjects: dict[str, list[str]] = {}
    for each in build.variants:
        for note in each.notes:
            subjects.setdefault(note, []).append(each.variant)
    for member in build.members:
        for each in member.variants:
            for note in each.notes:
                subjects.setdefault(note, []).append(f"{member.model} {each.variant}")
        for note in member.notes:
            subjects.setdefault(note, []).append(member.model)
    render_notes(console, (f"{', '.join(names)}: {note}" for note, names in subjects.items()))
    render_notes(console, build.notes)


def _usage(build: Build) -> list[str]:
    if not (build.members or build.files):
        return _call_lines(build.model, build.interface)
    lines = ["import sdk", f'with sdk.load("{build.model}").snapshot() as release:']
    for member in build.each_member():
        name = member.model.rpartition("/")[2]
        lines.append(f'    release["{name}"].{_infer_line(member.interface.inputs)}')
    return lines + [
        f"    release.files[{json.dumps(it.name, ensure_ascii=False)}].read_bytes()"
        for it in build.files[:1]
    ]


def _infer_line(inputs: Sequence[TensorSpec]) -> str:
    given = "array" if len(inputs) == 1 else "arrays_by_name"
    return f"infer({given})  # {'; '.join(map(str, inputs))}"


def _call_lines(name: str, interface: Interface) -> list[str]:
    def variable(text: str, otherwise: str) -> str:
        return text if text.isidentifier() and text.islower() and text != "sdk" else otherwise

    inputs, outputs = interface.inputs, interface.outputs
    if interface.state:
        return [
            "import sdk",
            f'with sdk.load("{name}").stream() as stream:',
            f"    outputs = stream.{_infer_line(interface.plain_inputs)}",
        ]
    if len(inputs) == 1:
        result = variable(outputs[0].name, "output") if len(outputs) == 1 else "outputs"
        call = f'{result} = sdk.infer("{name}", {variable(inputs[0].name, "array")})'
        lines = ["import sdk", f"{call}  # {inputs[0].dtype} {format_shape(inputs[0].shape)}"]
        if interface.preparation is not None:
            method = "detect" if interface.head else "infer_image"
            method = "classify" if interface.scores and interface.class_names else method
            result = {"detect": "objects", "classify": "classes"}.get(method, result)
            call = f'{result} = sdk.load("{name}").{method}(frame, channels="bgr")'
            lines.append(f"{call}  # or from a camera's frame")
        return lines
    entries = [
        f"    {spec.name!r}: {variable(spec.name, f'array{n}')},"
        f"  # {spec.dtype} {format_shape(spec.shape)}"
        for n, spec in enumerate(inputs)
    ]
    return ["import sdk", f'outputs = sdk.infer("{name}", {{', *entries, "})"]
