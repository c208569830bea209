"""Where a rollback sends each device, and the order in which its versions are packed."""

from types import SimpleNamespace

import pytest

from host_tools.connection.session.peer import Peer
from host_tools.deployment.rollback_plan import rollback_entries
from host_tools.deployment.upload import Uploader
from host_tools.fleet.devices import Device
from host_tools.fleet.home import Fleet
from sdk.base.progress import ignore_progress
from sdk.bundle.signing import Signed
from sdk.hardware.board import Board
from sdk.protocol.entries import VerifiedEntry
from sdk.protocol.messages import Entry, Installed, Report, ReportedModel, Undone


def peer(name, given, state, held, undoes=None):
    """Versions are hex digits. `held` has the active one, then the previous."""
    entry, signed = Entry("m", 1, given * 64, undoes=undoes), Signed(name, "", b"")
    active, previous, *_ = [*(Installed(each * 64) for each in held), None, None]
    model = ReportedModel(entry=signed, state=state, active=active, previous=previous)
    report = Report((1, 1), "0", Board(), models={"m": model})
    entries = {"m": VerifiedEntry(entry, signed)}
    return Peer(Device(name, "", "rpi", {}), report=report, entries=entries)


@pytest.mark.parametrize("first", [("3", "active", "32"), ("2", "active", "23", Undone("3" * 64))])
def test_all_end_on_one_version_whether_or_not_the_first_has_gone_back(first):
    peers = [
        peer("first", *first),
        peer("unfinished", "3", "pending", "21"),
        peer("refused", "3", "rejected", "21"),
        peer("going-back", "2", "pending", "32", Undone("3" * 64)),
        peer("empty", "3", "pending", ""),
        peer("joined-since", "2", "active", "2"),
        peer("no-way-back", "3", "active", "3"),
    ]
    entries = rollback_entries(peers, "m", named=False)
    assert list(entries) == [each.device.name for each in peers[:-1]]
    assert all(each.version == "2" * 64 and each.undoes for each in entries.values())


@pytest.mark.parametrize(("state", "held"), [("rejected", "21"), ("rolled_back", "2")])
def test_a_deployment_that_serves_nowhere_is_all_that_is_taken_back(state, held):
    [entry] = rollback_entries([peer("only", "3", state, held)], "m", named=False).values()
    assert (entry.version, entry.undoes.version) == ("2" * 64, "3" * 64)


def test_catalogs_are_packed_in_the_order_of_the_devices():
    peers, packed = {base: peer(base, base, "active", base) for base in "918273645"}, []
    store = SimpleNamespace(has=bool, catalog=lambda version, base, _: packed.append(base))
    session = SimpleNamespace(peers=peers, fleet=Fleet.open(), version_store=store)
    Uploader(session, None, "m", dict.fromkeys(peers, "f" * 64), ignore_progress)
    assert packed == [*(base * 64 for base in peers), None]
