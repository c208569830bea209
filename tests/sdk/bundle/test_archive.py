import zipfile

import pytest

from sdk.bundle.archive import open_bundle
from sdk.bundle.manifest import decode_manifest
from sdk.errors import BundleError
from tests.bundles import Keys


@pytest.fixture
def bundle(tmp_path):
    return Keys().bundle(tmp_path / "m.edge", 2)


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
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
        (lambda name, data: None if "/" in name else data, "no item named"),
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
