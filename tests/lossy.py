"""Versions of `y = x * factor` whose lossy variants are guarded, made without a build."""

from msgspec.structs import replace

from sdk.bundle.guard import CheckedRange, Fallback, Guard
from sdk.bundle.manifest import decode_manifest, encode_manifest
from tests.bundles import make_version, scaler

FALLBACK = "onnx-int8-fallback"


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
