"""The hub's history, which every operator reads."""

import pytest

import host_tools
from host_tools.monitoring.history import history
from tests.processes import Hub, eventually
from tests.released import as_released


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A hub that a busy computer holds up is not taken for dead."""
    monkeypatch.setattr("host_tools.connection.hub.history_client._PATIENCE_SECONDS", (3, 10, 90))
    for name in ("_FIRST_ANSWER_SECONDS", "_SILENCE_SECONDS"):
        monkeypatch.setattr(f"host_tools.connection.hub.client.{name}", 90)


def requests(found):
    return [(each.version[:8], each.key) for each in found.events if each.action == "deploy"][::-1]


def test_everyone_reads_the_same_with_what_was_done_without_the_hub(rig, operator, tmp_path):
    fleet = rig.simulate(1)

    def send(factor):
        bundle = rig.bundle(factor, metadata={"commit": f"c{factor}"})
        return host_tools.deploy(bundle, devices=fleet.names, timeout=300).version

    asked = [(send(2), "owner"), (send(3), "owner")]
    hub = rig.enter_context(Hub(rig.folder))
    with operator("ci"):
        asked.append((send(4), "ci"))
    hub.stop()
    with operator("lab", tmp_path / "lab"):
        asked += [(send(5), "lab"), (send(6), "lab")]
        alone = history()
        assert not alone.from_hub and "hub does not answer" in alone.notes[0]
    hub.start()
    with operator("lab", tmp_path / "lab"):
        eventually(lambda: history().from_hub)

    owners = history()
    assert (requests(owners), owners.from_hub, owners.notes) == (asked, True, ())
    assert [each.action for each in owners.events] == ["activated", "deploy"] * 5
    assert [each.meta["commit"] for each in owners.events[::2]] == ["c6", "c5", "c4", "c3", "c2"]
    fleet.stop()
    for name, options in (("ci", {}), ("viewer", {"watch": True})):
        with operator(name, **options):
            assert eventually(lambda: history().from_hub)
            assert history().events == owners.events
            [running] = history(at=owners.events[4].time).running
            assert (running.version[:8], running.key) == asked[2]
    assert "Traceback" not in hub.log


def test_answers_without_the_root_keys_grant_are_not_believed(rig):
    """Such a hub, whose config is from an earlier release, could be anyone on the broker."""
    hub = Hub(rig.folder)
    lines = hub.config.read_text().splitlines()
    hub.config.write_text("\n".join(each for each in lines if not each.startswith("signer")))
    rig.enter_context(hub)
    found = history()
    assert not found.from_hub and "edge hub init" in found.notes[0]

    host_tools.init_hub(hub.config)
    assert hub.config.read_text().splitlines() == lines


@pytest.mark.full
def test_a_watch_key_reads_the_history_at_the_hubs_own_broker(tmp_path, operator):
    with Hub(tmp_path, own_broker=True), operator("viewer", watch=True):
        assert eventually(lambda: history().from_hub)


@pytest.mark.full
def test_an_old_hub_takes_a_new_config_and_is_named_as_the_cause(rig):
    rig.enter_context(as_released(Hub(rig.folder)))
    fleet, bundle = rig.simulate(1), rig.bundle(2, metadata={"commit": "4f2a"})
    fleet.stop()
    version = host_tools.deploy(bundle, devices=fleet.names, min_active=0).version
    fleet.start()  # The hub serves an entry with a field that it does not know.
    eventually(lambda: (fleet.versions().get(fleet.names[0]) or "").startswith(version))
    found = history()
    assert [each.meta for each in found.events] == [{"commit": "4f2a"}] * 2
    assert not found.from_hub and "too old to keep a history" in found.notes[0]
