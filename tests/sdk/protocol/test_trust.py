import pytest
from msgspec.structs import replace

from sdk.bundle.signing import SigningKey
from sdk.errors import TrustError
from sdk.protocol import wire
from sdk.protocol.messages import Entry, Request
from sdk.protocol.records import DEPLOY, Grant, KeyList
from sdk.protocol.trust import Trust
from tests.bundles import Keys


def test_a_signature_holds_only_for_its_bytes_type_fleet_and_addressee():
    key, entry = SigningKey(), Entry("m", 1, None)
    signed = wire.sign(entry, key, "fleet", "cam-1")
    right = {"signed": signed, "kind": Entry, "trusted": [key.public], "fleet": "fleet"}
    assert wire.verify(**right, device="cam-1") == entry
    for wrong in (
        {"signed": replace(signed, payload=signed.payload.replace("1", "2"))},
        {"signed": b"{"},
        {"kind": Request},
        {"trusted": [SigningKey().public]},
        {"fleet": "other"},
        {"device": "cam-2"},
    ):
        with pytest.raises(TrustError):
            wire.verify(**{**right, "device": "cam-1", **wrong})


def test_only_a_newer_list_from_the_root_changes_the_deploy_keys():
    keys, second, refused = Keys(), SigningKey(), []
    trust = Trust.pinned(keys.fleet, keys.root.public).updated(keys.chain, refused.append)
    forged = keys.key_list(9, second, signer=keys.deploy)
    assert trust.updated([forged], refused.append) == trust
    assert len(refused) == 1
    trust = trust.updated([keys.key_list(2, second), *keys.chain], refused.append)
    assert (trust.deploy_keys, len(trust.chain)) == ((second.public,), 1)


def test_a_successor_root_takes_over_and_the_chain_leads_to_it():
    keys, heir, refused = Keys(), SigningKey(), []
    pinned = Trust.pinned(keys.fleet, keys.root.public)
    lists = [
        *keys.chain,
        keys.key_list(2, keys.deploy, roots=[heir]),
        keys.key_list(3, keys.deploy, roots=[heir], signer=heir),
        keys.key_list(4, heir, roots=[heir], signer=heir),
        keys.key_list(5, keys.deploy),
    ]
    trust = pinned.updated(lists, refused.append)
    assert (trust.number, trust.deploy_keys, len(refused)) == (4, (heir.public,), 1)
    assert pinned.updated(trust.chain, refused.append) == trust


@pytest.mark.parametrize("number", [2, 3, 4])
def test_a_revocation_outlasts_a_list_that_was_signed_without_knowing_of_it(number):
    keys, ci, lab, refused = Keys(), SigningKey().public, SigningKey().public, []

    def revoking(number, key):
        grants = tuple(Grant(each[:8], DEPLOY, each, each == key) for each in (ci, lab))
        return wire.sign(KeyList(number, grants, (keys.root.public,)), keys.root, keys.fleet)

    pinned = Trust.pinned(keys.fleet, keys.root.public)
    lost, restored = revoking(3, ci), revoking(number, lab)
    trust = pinned.updated([lost], refused.append).updated([restored], refused.append)
    assert (trust.deploy_keys, trust.is_forked) == ((), True)
    assert pinned.updated([restored], refused.append).updated([lost], refused.append) == trust
    assert pinned.updated(trust.chain, refused.append) == trust
    mended = wire.sign(KeyList(5, trust.grants, trust.roots), keys.root, keys.fleet)
    assert trust.updated([mended], refused.append).chain == (mended,)
    assert not refused
