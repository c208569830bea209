"""Prints what `edge collect` brought back."""

from collections import Counter

from host_tools.cli.output import PlainConsole, counted, some_of
from host_tools.collection.collecting import Collection
from host_tools.collection.sample_folder import UNUSABLE
from host_tools.samples.sources import COLLECTED_TABLE
from sdk.base.text import format_size


def render_collection(console: PlainConsole, collection: Collection) -> None:
    idle = []
    for device in collection.devices:
        kinds = Counter(each.kind for each in device.samples)
        taken = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()) or "none"
        left = f" {device.left:,} still to collect." if device.left else ""
        if device.samples or device.left:
            size = format_size(device.bytes_received)
            console.say(f"{device.name}: collected {taken}, in {size}.{left}")
        elif not (device.error or device.notes):
            idle.append(device.name)
        for note in device.notes:
            console.say(f"{device.name}: {note}", "yellow")
        if device.error:
            console.say(f"{device.name}: {device.error}", "red")
    if idle:
        console.say(f"Nothing of the kind waits on {some_of(idle)}.")
    paths = (each.path for device in collection.devices for each in device.samples)
    folders = Counter(path.parent for path in paths if UNUSABLE not in path.parts[-3:])
    for folder, count in folders.items():
        console.say(f"Added {counted(count, 'sample')} to {folder}, for --samples.", "bold")
    if folders:
        console.say(f"The answers in {COLLECTED_TABLE} are model-labelled, so check them.")
    elif len(idle) == len(collection.devices):
        console.say(
            "A device holds what apps pass to `model.keep`, and hard cases if its config has "
            "`capture = true`.",
            "dim",
        )
