"""Prints what `edge init` and the `edge device` commands did."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from host_tools.cli.output import PlainConsole, counted, table
from host_tools.cli.views.monitor import render_findings
from host_tools.cli.views.parts.agents import describe_agent
from host_tools.enrolment.clones.approval import Approval
from host_tools.enrolment.clones.discovery import Applicant
from host_tools.enrolment.clones.join_tokens import JoinToken
from host_tools.enrolment.fleet_setup import FleetSummary
from host_tools.enrolment.initial_deployment import GivenModel
from host_tools.enrolment.register import DeviceList, RemovedDevice
from host_tools.enrolment.request import Enrolment
from host_tools.enrolment.tagging import Tagging
from sdk.base.states import EntryState
from sdk.protocol.records import OWNER
from sdk.setup.installation import app_advice


def render_fleet(console: PlainConsole, fleet: FleetSummary) -> None:
    if fleet.key == OWNER:
        console.line_of(
            f"The keys of fleet {fleet.fleet} are in {fleet.home}. Keep a backup of them."
        )
    else:
        does = f"uses the key {fleet.key!r} of" if fleet.key else "only watches"
        console.line_of(f"This computer {does} fleet {fleet.fleet}.")
    if fleet.broker is None:
        console.print("Devices are reached through ssh and the embedded broker.")
    else:
        console.line_of(
            f"Devices are reached through {fleet.broker}, on topics under '{fleet.prefix}/'."
        )
    if fleet.blobs is not None:
        console.line_of(f"They fetch models from {fleet.blobs}.")
    for note in fleet.notes:
        console.line_of(note, style="yellow")


def render_enrolment(console: PlainConsole, enrolment: Enrolment) -> None:
    device = enrolment.device
    done = "upgraded" if enrolment.upgraded else "enrolled"
    console.print(f"'{device.name}' is {done}, with the target {device.target}.", style="bold")
    if enrolment.doctor:
        render_findings(console, enrolment.doctor.findings)
    _render_given(console, enrolment.models)
    for note in enrolment.notes:
        console.line_of(note, style="yellow")
    if enrolment.unreachable:
        console.line_of(
            f"Its agent runs, but this computer could not reach it. {enrolment.unreachable}", "red"
        )
    if enrolment.app_command:
        for line in app_advice(enrolment.app_command, device.target):
            console.line_of(line)
    if enrolment.install_command:
        _render_steps(console, "the device", enrolment.files, enrolment.install_command)


def render_tagging(console: PlainConsole, tagging: Tagging) -> None:
    name, tags = tagging.device.name, tagging.device.tags
    listed = ", ".join(f"{key}={value}" for key, value in tags.items()) or "no tags"
    has = "already has" if tags == tagging.previous_tags else "now has"
    console.line_of(f"'{name}' {has} {listed}.", style="bold")
    _render_given(console, tagging.models)
    if not (tagging.models or tagging.notes):
        console.line_of("No standing order gives it anything new.")
    for model in tagging.kept:
        console.line_of(
            f"It keeps '{model}', which its old tags gave it. To take that off, run: "
            f"edge remove {model} --device {name}"
        )
    for note in tagging.notes:
        console.line_of(note, style="yellow")
    if tagging.unpublished:
        console.line_of(f"Other hosts do not know the tags yet. {tagging.unpublished}", style="red")


def render_image(console: PlainConsole, image: JoinToken) -> None:
    console.print(f"Created the join token '{image.token.name}'.", style="bold")
    for note in image.notes:
        console.line_of(note, style="yellow")
    _render_steps(console, "the device that you will clone", image.files, image.install_command)
    console.line_of("Clone its disk, boot the clones, and run: edge device approve")


def _render_steps(console: PlainConsole, where: str, files: Sequence[Path], command: str) -> None:
    console.print(f"Copy these files to one folder on {where}:")
    for path in files:
        console.line_of(f"  {path}")
    console.print("In that folder, run:")
    console.line_of(f"  {command}")
    console.line_of(f"Then delete both copies of {files[0].name}, because it holds secrets.")


def render_approval(console: PlainConsole, approval: Approval) -> None:
    if not (approval.approved or approval.waiting):
        console.print(
            "No device is waiting. A clone must be online, with a config from `edge device image`."
        )
    if approval.approved:
        console.print(f"Approved {counted(len(approval.approved), 'device')}:", style="bold")
        _render_applicants(console, approval.approved)
    _render_given(console, approval.models)
    for note in approval.notes:
        console.line_of(note, style="yellow")
    if approval.waiting:
        console.print(
            f"Waiting for approval: {counted(len(approval.waiting), 'device')}", style="bold"
        )
        _render_applicants(console, approval.waiting)
        console.line_of("Approve them by name, or with: edge device approve --all")


def _render_given(console: PlainConsole, models: Sequence[GivenModel]) -> None:
    for given in models:
        outcomes = Counter((each.state, each.reason or "") for each in given.devices)
        for (state, reason), count in outcomes.most_common(10):
            devices = counted(count, "device")
            subject = "The shadow of " * given.shadow + f"'{given.model}' {given.version}"
            shown = "installed" if state == EntryState.SHADOW else state
            line = f"{subject} is {shown} on {devices}. {reason}"
            style = "yellow" if state == EntryState.PENDING else "red"
            console.line_of(line.strip(), style=None if state in EntryState.INSTALLED else style)


def _render_applicants(console: PlainConsole, applicants: Sequence[Applicant]) -> None:
    rows = table("device", "target", "hostname", "board", "serial")
    for each in applicants:
        rows.add_row(each.name, each.target, each.hostname, each.board, each.serial)
    console.print(rows)


def render_devices(console: PlainConsole, listing: DeviceList) -> None:
    if not listing.devices:
        console.print("No device is enrolled. Start with `edge device add NAME --ssh USER@HOST`.")
        return
    rows = table("device", "target", "link", "ssh", "tags", "key", "agent")
    for each in listing.devices:
        tags = " ".join(f"{key}={value}" for key, value in each.tags.items())
        about = (each.target, each.link, each.ssh or "", tags, each.fingerprint)
        rows.add_row(each.name, *about, describe_agent(each))
    console.print(rows)


def render_removal(console: PlainConsole, device: RemovedDevice) -> None:
    console.print(f"'{device.name}' is no longer enrolled. Its agent and models are still on it.")
    console.line_of("To remove those too, run on the device: sudo edge-agent uninstall --purge")
    if device.unpublished:
        console.line_of(
            f"Other hosts do not know of the removal yet. {device.unpublished}", style="red"
        )
