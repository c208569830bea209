"""Taking in a version, within the disk's limit. There is no broker: the tests pass the pieces."""

import os
import random
import time

import pytest

from host_tools.artifacts.retention import ASKED, HELD, Deployed, Needs
from host_tools.artifacts.version_store import VersionStore
from host_tools.deployment.bundles import store_bundle
from host_tools.fleet.home import Fleet
from host_tools.hub.pull import Pull
from host_tools.hub.storage import HubStorage
from sdk.base.progress import ignore_progress
from sdk.errors import EdgeError, TrustError
from sdk.limits import KEPT_VERSIONS, PIECE_BYTES
from tests.system.rig import scaler_bundle

SIZE = 400_000


@pytest.fixture
def version_store():
    return VersionStore(Fleet.open())


@pytest.fixture
def packed(tmp_path, version_store):
    def pack(seed):
        bundle = scaler_bundle(tmp_path, seed, padding=random.Random(seed).randbytes(SIZE))
        version = store_bundle(Fleet.open(), bundle)
        return version, version_store.catalog(version, None, ignore_progress)

    return pack


def feed(pull, version_store, stop_after=float("inf")):
    """Gives the bytes that were sent."""
    sent = 0
    while not pull.complete:
        for piece in version_store.pieces(pull.next_want()):
            pull.take(piece)
            if (sent := sent + len(piece.data)) >= stop_after:
                return sent
    return sent


def held(folder):
    return {each.name for each in folder.iterdir()}


def test_an_interrupted_pull_sends_no_byte_twice_and_a_damaged_file_comes_again(
    tmp_path, version_store, packed
):
    version, catalog = packed(1)
    folder = tmp_path / "stock"
    first = feed(
        Pull(HubStorage(folder, 10 * SIZE), version, catalog), version_store, 3 * PIECE_BYTES
    )
    stock = HubStorage(folder, 10 * SIZE)
    pull = Pull(stock, version, catalog)
    assert 0 < first < pull.total == first + feed(pull, version_store) == pull.done
    files = {path.name: path for path in (folder / version / "parcels").iterdir()}
    assert {name: path.read_bytes() for name, path in files.items()} == {
        path.name: path.read_bytes() for path in version_store.files(version, catalog).values()
    }
    assert Pull(stock, version, catalog).complete

    largest = max(files.values(), key=lambda path: path.stat().st_size)
    good = largest.read_bytes()
    largest.write_bytes(bytes(len(good)))
    assert feed(Pull(stock, version, catalog), version_store) == len(good)
    assert largest.read_bytes() == good


def test_a_piece_that_does_not_match_its_hash_is_not_kept(tmp_path, version_store, packed):
    version, catalog = packed(1)
    stock = HubStorage(tmp_path / "stock", 10 * SIZE)
    pull = Pull(stock, version, catalog)
    [piece] = version_store.pieces(pull.next_want())
    with pytest.raises(TrustError, match="does not match its hash"):
        pull.take(piece._replace(data=piece.data[::-1]))
    assert not stock.holds(version, catalog)


def test_room_is_made_only_from_versions_that_no_device_is_to_get(tmp_path, version_store, packed):
    folder = tmp_path / "stock"
    stock = HubStorage(folder, round(2.5 * SIZE))
    one, two, three = map(packed, (1, 2, 3))
    for version, catalog in (one, two):
        stock.offered(version)
        feed(Pull(stock, version, catalog), version_store)
    stock.tidy(Needs({one[0]: ASKED}))  # The entries of the second are yet to come.
    with pytest.raises(EdgeError, match="Raise its `max_disk`"):
        feed(Pull(stock, *three), version_store)
    assert held(folder) >= {one[0], two[0]}

    stock.tidy(Needs({two[0]: ASKED, one[0]: HELD}))
    feed(Pull(stock, *three), version_store)
    assert held(folder) == {two[0], three[0]}
    on_disk = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    assert on_disk == stock.used <= stock.limit


def test_the_hub_keeps_by_the_rule_and_offers_only_what_is_whole(tmp_path, version_store, packed):
    folder, long_ago = tmp_path / "stock", time.time() - 90 * 24 * 3600
    stock = HubStorage(folder, 20 * SIZE)
    versions = dict(map(packed, range(KEPT_VERSIONS + 3)))
    for number, (version, catalog) in enumerate(versions.items()):
        feed(Pull(stock, version, catalog), version_store)
        when = {"first": long_ago + number, "last": long_ago + number}
        stock.note(Deployed(model="m", target="rpi", version=version, catalog=catalog, **when))
        os.utime(folder / version, (0, long_ago))
    on_device, handed_again, unneeded, damaged, *_ = versions
    stock.prune(versions)
    assert held(folder) == set(versions), "it has not heard from the devices yet"

    stock.offered(handed_again)
    stock.tidy(Needs({on_device: HELD}, frozenset({"m"})))
    assert held(folder) == set(versions) - {unneeded}
    max((folder / damaged / "parcels").iterdir(), key=lambda it: it.stat().st_size).unlink()
    offered = {each.version for each in stock.listing("") if each.deployed[0].catalog}
    assert offered == held(folder) - {damaged}
