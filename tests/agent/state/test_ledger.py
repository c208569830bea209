import contextlib
import random

import msgspec
import pytest

from agent.state.ledger import Ledger, Retries
from sdk.bundle.signing import SigningKey
from sdk.errors import TrustError
from sdk.limits import MAX_MODELS_PER_DEVICE
from sdk.protocol import wire
from sdk.protocol.entries import VerifiedEntry, merged, next_sequence
from sdk.protocol.messages import Entry

KEY = SigningKey()


def entry(sequence, model="m", digit="a"):
    made = Entry(model, sequence, digit * 64)
    return VerifiedEntry(made, wire.sign(made, KEY, "fleet", "cam-1"))


def test_a_rejected_entry_stays_so_until_a_higher_one_comes():
    ledger = Ledger()
    assert ledger.accept(entry(5))
    ledger.record(ledger.assignments["m"], state="rejected")
    assert not ledger.accept(entry(5))
    with pytest.raises(TrustError, match="older"):
        ledger.accept(entry(4))
    assert ledger.pending() == []
    assert ledger.accept(entry(6))
    assert len(ledger.pending()) == 1


def test_the_outcome_of_overtaken_work_is_not_the_new_entrys():
    ledger = Ledger()
    ledger.accept(entry(1))
    begun = ledger.assignments["m"]
    ledger.accept(entry(2))
    ledger.record(begun, state="active")
    assert ledger.assignments["m"].state == "pending"


def test_a_bundle_loaded_by_hand_stands_until_a_higher_entry():
    ledger = Ledger()
    ledger.accept(entry(5))
    ledger.load_by_hand(Entry("m", 0, "b" * 64), "ticket")
    assert not ledger.accept(entry(5))
    assert ledger.assignments["m"].entry.version == "b" * 64
    assert ledger.accept(entry(6))


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_repeats_and_restarts_ends_where_the_hosts_do(seed):
    dice = random.Random(seed)
    entries = [entry(dice.randrange(4), dice.choice("mn"), dice.choice("abc")) for _ in range(8)]
    ledger = Ledger()
    for offered in dice.sample(entries * 2, 16):
        with contextlib.suppress(TrustError):
            ledger.accept(offered)
        if dice.random() < 0.3:
            ledger = msgspec.json.decode(msgspec.json.encode(ledger), type=Ledger)
    highest = {model: each.signed for model, each in merged({}, entries).items()}
    assert {model: each.signed for model, each in ledger.assignments.items()} == highest


def test_a_host_whose_clock_is_behind_still_outranks_what_it_saw():
    assert next_sequence(1000, entry(5)) == 1000
    assert next_sequence(0, entry(5000)) == 5001


def test_one_model_too_many_is_rejected():
    ledger = Ledger()
    for number in range(MAX_MODELS_PER_DEVICE + 1):
        ledger.accept(entry(1, f"m{number}"))
    ledger.accept(entry(2, "m0"))
    assert len(ledger.pending()) == MAX_MODELS_PER_DEVICE


def test_retries_back_off_to_a_bound_and_hurry_when_a_host_returns():
    retries = Retries()
    for _ in range(50):
        retries.postpone("m", now=0)
    assert (retries.is_due("m", 299), retries.is_due("m", 300)) == (False, True)
    retries.hurry()
    assert retries.is_due("m", 0)
