"""Taking in a version, within the disk's limit. There is no broker: the tests pass the pieces."""

import os
import random
import time

import pytest

from host_tools.artifacts.version_store import VersionStore
from host_tools.deployment.bundles import store_bundle
from host_tools.fleet.home import Fleet
from host_tools.hub.pull import Pull
from host_tools.hub.storage import HubStorage
from sdk.base.progress import ignore_progress
from sdk.errors import EdgeError, TrustError
from sdk.limits import PIECE_BYTES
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
    stock.tidy(frozenset({one[0]}))  # The entries of the second are yet to come.
    with pytest.raises(EdgeError, match="Raise its `max_disk`"):
        feed(Pull(stock, *three), version_store)
    assert held(folder) >= {one[0], two[0]}

    stock.tidy(frozenset({two[0]}))
    feed(Pull(stock, *three), version_store)
    assert held(folder) == {two[0], three[0]}
    on_disk = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    assert on_disk == stock.used <= stock.limit


def test_a_version_goes_a_week_after_its_last_use(tmp_path, version_store, packed):
    folder = tmp_path / "stock"
    stock = HubStorage(folder, 10 * SIZE)
    ages = {packed(1): 8, packed(2): 6, (used := packed(3)): 30}
    for (version, catalog), days in ages.items():
        feed(Pull(stock, version, catalog), version_store)
        os.utime(folder / version, (0, time.time() - days * 24 * 3600))
    stock.tidy(frozenset({used[0]}))
    assert held(folder) == {version for (version, _), days in ages.items() if days != 8}
