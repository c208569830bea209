import pytest

from agent.state.desired import take_entries
from agent.state.ledger import Ledger
from agent.state.removals import Removals
from agent.state.store_writer import StoreWriter
from sdk.bundle.signing import SigningKey
from sdk.protocol import wire
from sdk.protocol.messages import Entry
from sdk.protocol.records import DEPLOY, Grant
from sdk.protocol.trust import Trust

OWNER, CI = SigningKey(), SigningKey()
GRANTS = (Grant("owner", DEPLOY, OWNER.public), Grant("ci", DEPLOY, CI.public))
A, B = "a" * 64, "b" * 64


class Device:
    def __init__(self, folder):
        self.store, self.ledger, self.refused = StoreWriter(folder), Ledger(), []
        self.store.create()
        self.trust = Trust("fleet", (), GRANTS, number=9)

    def take(self, *entries, key=OWNER):
        """Gives the state of each name in the ledger, once all is done."""
        signed = [wire.sign(each, key, "fleet", "cam-1") for each in entries]
        removals, refuse = Removals(self.store), self.refused.append
        take_entries(self.ledger, removals, signed, self.trust, "cam-1", 0, refuse)
        for each in self.ledger.pending():
            self.ledger.record(each, state="active" if each.entry.version else "removed")
        return {model: each.state for model, each in self.ledger.assignments.items()}


@pytest.fixture
def device(tmp_path):
    return Device(tmp_path)


def test_finished_removals_leave_the_ledger_and_still_refuse_an_old_entry(device):
    device.take(*(Entry(f"m{n}", 100 + n, None) for n in range(20)))
    assert device.take() == {"m19": "removed"}
    assert device.take(Entry("m3", 50, A)) == {"m19": "removed", "m3": "removed"}
    assert "older" in str(device.refused.pop())
    assert device.take(Entry("m4", 104, None)) == {"m19": "removed", "m4": "removed"}
    assert device.take(Entry("m3", 200, A)) == {"m19": "removed", "m3": "active"}
    assert not device.refused


def test_removals_that_cannot_be_put_on_disk_stay_in_the_ledger(device):
    device.store.removals.write_text("not a folder")
    device.take(Entry("m", 1, None), Entry("n", 2, None))
    assert device.take() == {"m": "removed", "n": "removed"}


def test_the_later_entry_wins_unless_its_key_was_revoked(device):
    def version():
        return device.ledger.assignments["m"].entry.version

    device.take(Entry("m", 100, A, epoch=5))
    device.take(Entry("m", 200, B, epoch=2), key=CI)
    device.take(Entry("m", 100, A, epoch=5))
    assert version() == B
    device.take(Entry("m", 2**63, B, epoch=5), key=CI)
    device.trust = device.trust._replace(grants=GRANTS[:1])
    device.take(Entry("m", 100, A, epoch=5))
    assert version() == B
    device.take(Entry("m", 300, A, epoch=9))
    assert version() == A
