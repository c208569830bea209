"""The format of a release, and that what was stored in it opens for ever."""

import json
import shutil

import pytest

import sdk
from agent.state.ledger_file import read_ledger
from sdk.bundle.archive import open_bundle
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.compatibility import breaking_release_changes
from sdk.bundle.release import decode_release
from sdk.errors import BundleError, TrustError
from sdk.protocol import wire
from sdk.protocol.messages import Catalog
from sdk.store.damage import find_damage
from sdk.store.reader import Store, encode_pointer
from tests.bundles import X, make_version
from tests.formats import FIRST, NEWER, check_document, lost
from tests.release_bundles import make_release

SECOND = FIRST.with_name("2")


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_STORE", str(tmp_path / "store"))
    return Store(shutil.copytree(SECOND / "store", tmp_path / "store"))


@pytest.mark.parametrize(
    ("name", "factors", "text"),
    [
        ("ocr", {"det": 2, "rec": 3}, b"new"),
        (SECOND / "ocr.edge", {"det": 2, "rec": 3}, b"new"),
        ("scaler", {"scaler": 2}, b"single"),
    ],
)
def test_a_stored_release_runs(store, name, factors, text):
    with sdk.load(name, follow=False).snapshot() as held:
        assert {key: model.infer(X).item(0) for key, model in held.items()} == factors
        assert held.files["dict.txt"].read_bytes() == text


@pytest.mark.parametrize(("name", "number"), [("ocr", 2), ("scaler", 1)])
def test_a_stored_pointer_is_written_again_whole_and_in_the_lowest_format(store, name, number):
    written, pointer = json.loads(store.pointer_path(name).read_bytes()), store.pointer(name)
    assert (written["format"], lost(written, json.loads(encode_pointer(pointer)))) == (number, [])
    assert find_damage(store, name) is None
    assert read_ledger(store).trials[name].version == pointer.active.version


def test_a_stored_catalog_of_an_update_names_the_whole_one():
    data = (SECOND / "catalog.json").read_bytes()
    catalog = check_document(data, lambda each: wire.decode(each, Catalog), TrustError)
    assert (len(catalog.parcels), catalog.whole is not None) == (2, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": NEWER}, "Upgrade edgeship"),
        ({"members": {}}, "1 to 16 models"),
        ({"members": {"a/b": {"sha256": "0" * 64, "size": 1}}}, "no valid name"),
        ({"files": {"../x": {"sha256": "0" * 64, "size": 1}}}, "cannot name a side file"),
        ({"files": {"..": {"sha256": "0" * 64, "size": 1}}}, "cannot name a side file"),
        ({"members": {"det": {"sha256": "0" * 64, "size": 1}}}, "'ocr/det' is damaged"),
    ],
)
def test_a_malformed_release_is_refused(change, message):
    with open_bundle(SECOND / "ocr.edge") as bundle:
        data = json.dumps({**json.loads(bundle.manifest_bytes), **change}).encode()
    with pytest.raises(BundleError, match=message):
        decode_release(data, lambda blob: b"{}")


def test_a_single_model_without_side_files_is_its_bare_manifest(tmp_path):
    data = make_release(tmp_path, {"": 2}, name="scaler")
    assert data == make_version(tmp_path, 2)
    release = decode_release(data, read=None)
    assert (release.member().blob, release.manifests) == (Blob.of_bytes(data), ())


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        (["a", "b"], ["b", "c", "a"], []),
        ([""], ["a"], []),
        (["a"], [""], ["model a is gone"]),
        ([""], ["a", "b"], ["there are 2 models, so a call must name one of them"]),
        (["a", "b"], ["a"], ["model b is gone"]),
    ],
)
def test_which_changes_of_members_could_break_an_app(tmp_path, old, new, changes):
    made = (make_release(tmp_path, dict.fromkeys(names, 2)) for names in (old, new))
    releases = (decode_release(data, BlobDirectory(tmp_path).read) for data in made)
    assert breaking_release_changes(*releases) == changes
