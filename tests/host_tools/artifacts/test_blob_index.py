"""The blob store's index, on stores that do not quite do what they are told."""

from types import SimpleNamespace

import pytest

from host_tools.artifacts import blob_index
from host_tools.artifacts.blob_index import INDEX, LEASE, BlobIndex, UnusableIndexError
from host_tools.artifacts.blob_writers import _HttpWriter
from host_tools.artifacts.retention import Needs
from host_tools.retention.blob_sweep import BlobSweeper
from host_tools.retention.inventory import Inventory
from sdk.base.progress import ignore_progress
from sdk.bundle.blob import Blob
from tests.blob_servers import WebStore

VERSION, BLOB = "a" * 64, Blob.of_bytes(b"weights")


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(blob_index, "_SETTLE_SECONDS", 0.01)
    with WebStore() as started:
        yield started


def uploading(store):
    index = BlobIndex(_HttpWriter(store.url, None, None), "fleet")
    index.enter_upload(VERSION, [BLOB])
    index.enter_written([BLOB])
    return index


def test_a_key_that_cannot_read_leaves_the_index_alone(store):
    uploading(store).save()
    before, blind = store.files[INDEX], uploading(store)
    blind.writer.read = blind.writer.size = lambda *arguments: None  # As S3's 403 is taken.
    with pytest.raises(UnusableIndexError):
        blind.save()
    assert store.files[INDEX] == before


def test_a_dead_lease_that_a_cache_goes_on_showing_is_waited_for_once(store, monkeypatch):
    monkeypatch.setattr(blob_index, "_LEASE_SECONDS", 0)
    index, cleared = uploading(store), []
    index.save()
    store.files[LEASE] = b"of a prune that was killed"

    def write_unseen(name, data):
        assert not cleared, "it waited again"
        cleared.append(name)

    index.writer.write = write_unseen
    index.save_between_prunes(ignore_progress)
    assert cleared == [LEASE]


def test_a_prune_spares_what_a_host_with_a_slow_clock_has_just_entered(store, monkeypatch):
    def upload_at(now):
        with monkeypatch.context() as slow:
            slow.setattr(blob_index, "time", SimpleNamespace(time=lambda: now))
            uploading(store).save()

    inventory = Inventory.__new__(Inventory)
    vars(inventory).update(fleet=SimpleNamespace(id="fleet"), needs=Needs({}), hub=None)
    sweeper = BlobSweeper(inventory, BlobIndex(uploading(store).writer, "fleet"))
    store.files[BLOB.sha256] = b"weights"
    upload_at(1000)
    agreed = sweeper.plan()
    assert agreed.spare == {VERSION}
    upload_at(2000)
    assert not sweeper.sweep(agreed, ignore_progress).blobs and BLOB.sha256 in store.files
    assert sweeper.sweep(sweeper.plan(), ignore_progress).blobs and BLOB.sha256 not in store.files
