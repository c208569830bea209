"""Removed names are forgotten by hosts, and still stay removed."""

import pytest

from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet
from host_tools.fleet.order_store import merge_orders, read_orders
from host_tools.fleet.standing_orders import sign_order, standing_entries
from sdk.protocol.messages import Entry
from sdk.protocol.records import OWNER
from tests.simulation.in_memory import Home, MemoryDevice, Network, patch_in

A, B, NORTH = "a" * 64, "b" * 64, {"site": "north"}


def test_swept_orders_stay_few_and_an_old_copy_brings_none_back():
    fleet = Fleet.open()
    sign_order(fleet, Entry("kept", 0, A), "rpi", {})
    sign_order(fleet, Entry("kept", 0, None), "rpi", NORTH)
    sign_order(fleet, Entry("gone", 0, B), "rpi", {})
    old_copy = read_orders(fleet)
    for name in ("gone", *(f"exp-{number}" for number in range(40))):
        sign_order(fleet, Entry(name, 0, None), None, {})
    assert len(read_orders(fleet)) < 20
    assert "gone" not in {each.model for each in read_orders(fleet)}
    merge_orders(fleet, old_copy)

    def given(tags):
        device = Device("new", A, "rpi", tags)
        return [each.model for each in standing_entries(read_orders(fleet), device)]

    assert (given({}), given(NORTH)) == (["kept"], [])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.time_ns", lambda: 0)
        sign_order(fleet, Entry("gone", 0, B), "rpi", {})
    assert given({}) == ["gone", "kept"]


@pytest.fixture
def ask(monkeypatch):
    """Each entry is one command of the owner. Gives the device."""
    patch_in(monkeypatch)
    network, home, device = Network(), Home(OWNER), MemoryDevice("cam-1")
    device.connect(network)

    def asking(*entries, ordered=()):
        for entry in entries:
            with home.command(network) as session:
                session.desired.ordered = ordered
                session.assign(session.peers["cam-1"], entry)
        return device

    yield asking
    home.close()


def test_a_slow_clock_deploys_a_name_whose_removal_it_has_forgotten(ask, monkeypatch):
    device = ask(*(Entry(name, 0, None) for name in "mnop"))
    assert "m" not in device.ledger.assignments
    monkeypatch.setattr("time.time_ns", lambda: 0)
    assert ask(Entry("m", 0, A)).store.names() == ["m"]


def test_a_removal_stays_listed_while_a_standing_order_would_undo_it(ask):
    device = ask(*(Entry(name, 0, None) for name in "mnopq"), ordered={"m"})
    assert "m" in device.ledger.assignments
    assert "n" not in device.ledger.assignments
