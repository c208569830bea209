"""Versions of `y = x * factor` whose lossy variants are guarded, made without a build."""

import numpy as np
from msgspec.structs import replace

from sdk.bundle.blob import Blob
from sdk.bundle.guard import CheckedRange, Fallback, Guard
from sdk.bundle.manifest import decode_manifest, encode_manifest
from sdk.store.race_results import Candidate, Race
from sdk.store.reader import InstalledVersion
from tests.bundles import make_version, scaler
from tests.serving import clipping

FALLBACK = "onnx-int8-fallback"
INSIDE, OUTSIDE = np.float32([[0, 1, 9, 10]]), np.float32([[1, 2, 3, 50]])


def make_guarded_version(folder, factor, racing=("onnx-fp32", "onnx-int8"), weights=b"", **fields):
    """As `make_version`. The int8 variants were checked from 0 to 10, and have one fallback."""
    files = {
        # Each has its name as the model's doc string, so that the files differ.
        name: scaler(factor, padding=weights) + bytes([0x32, len(name)]) + name.encode()
        for name in (*racing, FALLBACK)
    }
    manifest = decode_manifest(make_version(folder, factor, variants=files, **fields))
    *variants, fallback = manifest.variants
    guard = Guard((CheckedRange("x", (), (0.0,), (10.0,)),), (Fallback(FALLBACK, "onnxruntime"),))
    guarded = (replace(each, guard=guard) if "int8" in each.name else each for each in variants)
    fallback = replace(fallback, precision="fp32")
    return encode_manifest(replace(manifest, variants=tuple(guarded), fallbacks=(fallback,)))


def make_clipping(folder, factor, files=None, fallbacks=None, **fields):
    """As `make_version`, with variants that really are wrong outside 0 to 10.

    Of `files`, those that have "fallback" in their name do not race. By default they are the
    `fallbacks`, on ONNX Runtime.
    """
    files = files or {"onnx-int8": clipping(factor), FALLBACK: scaler(factor)}
    manifest = decode_manifest(make_version(folder, factor, variants=files, **fields))
    spare = [replace(it, precision="fp32") for it in manifest.variants if "fallback" in it.name]
    named = fallbacks or [Fallback(each.name, "onnxruntime") for each in spare]
    guard = Guard((CheckedRange("x", (), (0.0,), (10.0,)),), tuple(named))
    racing = (
        replace(each, guard=guard) if each.precision == "int8" else each
        for each in manifest.variants
        if "fallback" not in each.name
    )
    return encode_manifest(replace(manifest, variants=tuple(racing), fallbacks=tuple(spare)))


def install_clipping(store, factor, runtime="onnxruntime", **options):
    """Put such a version straight into a store, as the agent leaves it. Gives the version."""
    store.create()
    data = make_clipping(store.blobs.folder, factor, **options)
    store.put_manifest(data)
    [variant], version = decode_manifest(data).variants, Blob.of_bytes(data).sha256
    winner = Candidate(
        variant=variant.name,
        runtime=runtime,
        provider="cpu",
        threads=1,
        verdict="selected",
        fallback=variant.guard.fallbacks[0],
    )
    store.switch("scaler", InstalledVersion(version, Race((winner,))))
    return version


def flip_a_bit(store, version, variant):
    path = store.blobs.path(store.manifest(version).variant(variant).file)
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
