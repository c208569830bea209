import random
import zipfile
from types import SimpleNamespace

import pytest

from sdk.bundle.archive import open_bundle
from sdk.bundle.manifest import decode_manifest
from sdk.errors import BundleError, EdgeError
from tests.bundles import Keys, scaler


@pytest.fixture
def bundle(tmp_path):
    return Keys().bundle(tmp_path / "m.edge", 2)


def rewrite(path, change, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(name, data)


def extract_all(path, folder):
    with open_bundle(path) as opened:
        return [opened.extract(blob, folder) for blob in opened.manifest.blobs]


def test_the_same_input_gives_the_same_file(tmp_path):
    keys = Keys()
    first, second = (keys.bundle(tmp_path / name, 2) for name in ("a.edge", "b.edge"))
    assert first.read_bytes() == second.read_bytes()
    assert len(extract_all(first, tmp_path)) == 3


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda name, data: data.replace(b'"local"', b'"coral"'), "does not match its signature"),
        (lambda name, data: data[:-1] + b"!" if "/" in name else data, "does not match its hash"),
        (lambda name, data: None if "/" in name else data, "it has no files/"),
        (lambda name, data: b"{" if name == "seal.json" else data, "seal is malformed"),
    ],
)
def test_a_changed_bundle_is_refused_and_leaves_no_file(bundle, tmp_path, change, said):
    rewrite(bundle, change)
    with pytest.raises(BundleError, match=said):
        extract_all(bundle, tmp_path)
    assert list(tmp_path.iterdir()) == [bundle]


def test_a_truncated_bundle_is_refused(bundle, tmp_path):
    bundle.write_bytes(bundle.read_bytes()[:-40])
    with pytest.raises(BundleError, match="not a whole bundle"):
        extract_all(bundle, tmp_path)


def test_an_added_field_is_ignored_and_a_newer_format_is_refused(bundle):
    with open_bundle(bundle) as opened:
        data = opened.manifest_bytes
    assert decode_manifest(b'{"later":1,' + data[1:]) == decode_manifest(data)
    with pytest.raises(BundleError, match="Upgrade edgeship"):
        decode_manifest(data.replace(b'"format":1', b'"format":2'))
    digest = decode_manifest(data).golden.inputs.sha256.encode()
    with pytest.raises(BundleError, match="not a SHA-256"):
        decode_manifest(data.replace(digest, b"../../etc/passwd"))


@pytest.mark.parametrize("seed", range(10))
def test_any_files_come_back_as_they_went_in(tmp_path, seed):
    dice = random.Random(seed)
    sizes = [dice.choice([0, 1, 1000, 2**20 + 1]) for _ in range(dice.randint(1, 4))]
    files = {f"v{n}-fp32": bytes([dice.randrange(2)]) * size for n, size in enumerate(sizes)}
    with open_bundle(Keys().bundle(tmp_path / "m.edge", 2, variants=files)) as opened:
        variants = opened.manifest.variants
        found = {each.name: opened.extract(each.file, tmp_path) for each in variants}
    assert {name: path.read_bytes() for name, path in found.items()} == files


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_any_damage_is_refused_or_changes_no_file(bundle, tmp_path, method, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    rewrite(bundle, lambda name, data: data, method)
    whole, dice = bundle.read_bytes(), random.Random(method)
    files = [path.read_bytes() for path in extract_all(bundle, tmp_path)]
    # The zip's own records have no checksum, and most of them lie at its end.
    places = [*range(len(whole) - 22, len(whole)), *dice.sample(range(len(whole)), 40)]
    for at in places + dice.sample(range(whole.index(b"PK\1\2"), len(whole)), 60):
        bundle.write_bytes(whole[:at] + bytes([dice.randrange(256)]) + whole[at + 1 :])
        try:
            found = extract_all(bundle, tmp_path)
        except BundleError:
            continue
        assert [path.read_bytes() for path in found] == files


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_compression_that_unpacks_without_bound_is_refused(bundle, tmp_path, method):
    rewrite(bundle, lambda name, data: data, method)
    with pytest.raises(BundleError, match="other than deflate"):
        extract_all(bundle, tmp_path)


def test_a_file_never_unpacks_beyond_its_signed_size(bundle, tmp_path):
    rewrite(bundle, lambda name, data: data + bytes(2**20) * ("/" in name), zipfile.ZIP_DEFLATED)
    assert extract_all(bundle, tmp_path)[-1].read_bytes() == scaler(2)


def test_a_file_that_the_disk_cannot_hold_is_refused_unread(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=10))
    with pytest.raises(EdgeError, match="no room"):
        extract_all(bundle, tmp_path)
    assert list(tmp_path.iterdir()) == [bundle]
