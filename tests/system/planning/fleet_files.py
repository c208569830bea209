"""Writes fleet files, and watches what commands do to a broker."""

import json

from host_tools.connection.blocking_link import BlockingLink
from sdk.bundle.archive import open_bundle

NORTH, SOUTH = {"site": "north"}, {"site": "south"}


def write(rig, *tables):
    """Each table is a bundle and its keys."""

    def toml(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key} = {toml(each)}" for key, each in value.items()) + "}"
        return json.dumps(value)

    lines = []
    for bundle, keys in tables:
        lines += ["[[deploy]]", f"bundle = '{bundle.name}'"]
        lines += [f"{key} = {toml(value)}" for key, value in keys.items()]
    (path := rig.folder / "fleet.toml").write_text("\n".join(lines))
    return path


def version_of(bundle):
    with open_bundle(bundle) as opened:
        return opened.version


def actions(changes):
    return {(each.device, each.model + "@shadow" * each.shadow): each.action for each in changes}


def signed_by_hosts(rig):
    """All that the broker retains of the devices' entries, the roster, the keys and the orders."""
    with BlockingLink(rig.mosquitto.broker, rig.fleet.id, lambda _: ["edgeship/#"]) as link:
        retained = {each.topic: each.payload for each in link.catch_up() if each.retained}
    of_devices = ("report", "presence", "status")
    return {topic: it for topic, it in retained.items() if not topic.endswith(of_devices)}


def fresh_home(rig, monkeypatch):
    """Start the next run of a CI job."""
    monkeypatch.setenv("EDGE_HOME", str(home := rig.folder / f"job-{len([*rig.folder.iterdir()])}"))
    home.mkdir()
