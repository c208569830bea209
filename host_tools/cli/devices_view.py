"""How the fleet, its devices and an enrolment are shown."""

from host_tools.cli.output import PlainConsole, table
from host_tools.enrolment.adding import Enrolment
from host_tools.enrolment.brokers import FleetSummary
from host_tools.enrolment.register import DeviceList, EnrolledDevice
from host_tools.fleet.home import OWNER
from sdk.diagnosis import format_findings
from sdk.installation import app_advice


def render_fleet(console: PlainConsole, fleet: FleetSummary) -> None:
    if fleet.key == OWNER:
        console.line_of(f"Fleet {fleet.fleet}. Its keys are in {fleet.home}: keep a backup.")
    else:
        console.line_of(f"Fleet {fleet.fleet}, {f'as {fleet.key!r}' if fleet.key else 'watched'}.")
    if fleet.broker is None:
        console.print("Devices are reached through ssh and the embedded broker.")
    else:
        console.line_of(f"Devices are reached through {fleet.broker}, under '{fleet.prefix}/'.")
    if fleet.blobs is not None:
        console.line_of(f"They fetch models from {fleet.blobs}.")
    for note in fleet.notes:
        console.line_of(note, style="yellow")


def render_enrolment(console: PlainConsole, enrolment: Enrolment) -> None:
    device = enrolment.device
    done = "upgraded" if enrolment.upgraded else "enrolled"
    console.print(f"'{device.name}' is {done}, as a {device.target} device.", style="bold")
    for line in format_findings(enrolment.doctor.findings) if enrolment.doctor else ():
        console.line_of(f"  {line}", style="red" if line.startswith("problem") else None)
    for note in enrolment.notes:
        console.line_of(note, style="yellow")
    if enrolment.unreachable:
        console.line_of(f"Its agent runs, but was not reached. {enrolment.unreachable}", "red")
    if enrolment.app_command:
        for line in app_advice(enrolment.app_command, device.target):
            console.line_of(line)
    if enrolment.install_command:
        console.print("Copy these to one folder on the device:")
        for path in enrolment.files:
            console.line_of(f"  {path}")
        console.print("There, run:")
        console.line_of(f"  {enrolment.install_command}")
        console.line_of(f"Then delete both copies of {enrolment.files[0].name}: it holds secrets.")


def render_devices(console: PlainConsole, listing: DeviceList) -> None:
    if not listing.devices:
        console.print("No device is enrolled. Start with `edge device add NAME --ssh USER@HOST`.")
        return
    rows = table("device", "target", "link", "ssh", "tags", "key")
    for each in listing.devices:
        tags = " ".join(f"{key}={value}" for key, value in each.tags.items())
        rows.add_row(each.name, each.target, each.link, each.ssh or "", tags, each.fingerprint)
    console.print(rows)


def render_removal(console: PlainConsole, device: EnrolledDevice) -> None:
    console.print(f"'{device.name}' is no longer enrolled. Its agent and models are still on it.")
    console.line_of("To remove those too, run there: sudo edge-agent uninstall --purge")
