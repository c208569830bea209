"""Releases of tiny real models, as bundles and in stores, made without any host package."""

from pathlib import Path

from agent.state.store_writer import StoreWriter
from sdk.bundle.blob import Blob
from sdk.bundle.blob_directory import BlobDirectory
from sdk.bundle.release import decode_release, encode_release
from sdk.store.race_results import Candidate, Race
from sdk.store.reader import InstalledVersion
from tests.bundles import make_version


def make_release(folder, members, *, files=None, name="ocr", target="local"):
    """Write a release's files into `folder`, and give the bytes of its version.

    `members` maps each name to a factor, or to the arguments of `make_version` or of their own
    `make`. `files` maps each name to bytes. It can be the `make` of a bundle.
    """
    blobs, manifests = BlobDirectory(folder), {}
    for member, given in members.items():
        options = dict(given) if isinstance(given, dict) else {"factor": given}
        make = options.pop("make", make_version)
        manifests[member] = make(folder, **{"name": member or name, **options})
        blobs.write(manifests[member])
    stored = {file: blobs.write(data) for file, data in (files or {}).items()}
    return encode_release(name, target, manifests, stored)


def install_release(root, members, files=None, name="ocr"):
    """Put a release straight into a store, as the agent leaves it. Gives the version."""
    store = StoreWriter(Path(root))
    store.create()
    data = make_release(store.blobs.folder, members, files=files, name=name)
    release = decode_release(data, store.blobs.read)
    for each in (*map(store.blobs.read, release.manifests), data):
        store.put_manifest(each)
    for file, blob in release.files.items():
        store.put_side_file(file, blob)
    winner = Candidate(
        variant="onnx-fp32", runtime="onnxruntime", provider="cpu", threads=1, verdict="selected"
    )
    raced = {
        member: InstalledVersion(each.version, Race((winner,)))
        for member, each in release.members.items()
    }
    store.switch(name, InstalledVersion(release.version, Race(), members=raced))
    return Blob.of_bytes(data).sha256
