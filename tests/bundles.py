"""Tiny real models, bundles and stores, made without any host package."""

import struct
import tempfile
from pathlib import Path

import numpy as np

from agent.state.store_writer import StoreWriter
from sdk.accuracy.replay.golden import write_tensors
from sdk.bundle.archive import write_bundle
from sdk.bundle.blob import Blob
from sdk.bundle.golden import Golden
from sdk.bundle.manifest import Accuracy, Manifest, Variant, encode_manifest
from sdk.bundle.seal import Seal
from sdk.bundle.signing import SigningKey
from sdk.interface import Interface, TensorSpec
from sdk.protocol import wire
from sdk.protocol.records import DEPLOY, Grant, KeyList
from sdk.setup.device_config import DeviceConfig
from sdk.store.race_results import Candidate, Race
from sdk.store.reader import InstalledVersion

X = np.arange(1, 5, dtype=np.float32).reshape(1, 4)


def _number(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _number(value >> 7)


def _fields(*pairs):
    """Protobuf: an int is a varint; text and bytes carry their length."""
    encoded = b""
    for field, value in pairs:
        if isinstance(value, int):
            encoded += _number(field << 3) + _number(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += _number(field << 3 | 2) + _number(len(data)) + data
    return encoded


def scaler(factor, input_name="x", padding=b""):
    """The ONNX file of `y = x * factor`, for float32 (N, 4). `padding` only makes it larger."""
    shape = _fields((1, _fields((2, "N"))), (1, _fields((1, 4))))
    kind = _fields((1, _fields((1, 1), (2, shape))))
    unused = [(5, _fields((1, len(padding)), (2, 2), (8, "padding"), (9, padding)))]
    graph = _fields(
        (1, _fields((1, input_name), (1, "factor"), (2, "y"), (4, "Mul"))),
        (2, "scaler"),
        (5, _fields((2, 1), (8, "factor"), (9, struct.pack("<f", factor)))),
        *(unused if padding else ()),
        (11, _fields((1, input_name), (2, kind))),
        (12, _fields((1, "y"), (2, kind))),
    )
    return _fields((1, 8), (7, graph), (8, _fields((2, 13))))


def make_version(folder, factor, *, variants=None, input_name="x", padding=b"", **manifest):
    """Write a version's files into `folder` and give its manifest's bytes.

    `variants` maps a name to a model file; by default there is a right `onnx-fp32`.
    """

    def keep(data):
        (folder / Blob.of_bytes(data).sha256).write_bytes(data)
        return Blob.of_bytes(data)

    def keep_tensors(tensors):
        write_tensors(folder / "tensors", [tensors])
        data = (folder / "tensors").read_bytes()
        (folder / "tensors").unlink()
        return keep(data)

    accuracy = Accuracy("passed", "snr", 120.0, None, 30.0, 1, 120.0)
    files = variants or {"onnx-fp32": scaler(factor, input_name, padding)}
    x, y = (TensorSpec(name, "float32", ("N", 4)) for name in (input_name, "y"))
    fields = {
        "name": "scaler",
        "target": "local",
        "interface": Interface((x,), (y,)),
        "architecture": "scaler",
        "variants": tuple(
            Variant(name, name.split("-")[1], keep(data), accuracy, 120.0, opset=13, ir_version=8)
            for name, data in files.items()
        ),
        "golden": Golden(keep_tensors({input_name: X}), keep_tensors({"y": X * factor}), (y,)),
    }
    return encode_manifest(Manifest(**{**fields, **manifest}))


def install(root, factor, name="scaler", **options):
    """Put a version straight into a store, as the agent leaves it. Gives the version."""
    store = StoreWriter(Path(root))
    store.create()
    data = make_version(store.blobs.folder, factor, **options)
    store.put_manifest(data)
    version = Blob.of_bytes(data).sha256
    candidates = tuple(
        Candidate(
            variant=variant.name,
            runtime="litert" if variant.name.startswith("tflite") else "onnxruntime",
            provider="cpu",
            threads=2,
            verdict="slower" if place else "selected",
        )
        for place, variant in enumerate(store.manifest(version).variants)
    )
    store.switch(name, InstalledVersion(version, Race(candidates)))
    return version


class Keys:
    """A fleet's keys, for tests that have no host."""

    def __init__(self, fleet="fleet"):
        self.fleet = fleet
        self.root, self.deploy = SigningKey(), SigningKey()
        self.chain = (self.key_list(1, self.deploy),)

    def key_list(self, number, *deploy_keys, roots=None, signer=None):
        keys = tuple(Grant("test", DEPLOY, key.public) for key in deploy_keys)
        listed = KeyList(number, keys, tuple(key.public for key in roots or [self.root]))
        return wire.sign(listed, signer or self.root, self.fleet)

    def config(self, store, **settings):
        return DeviceConfig(
            name="cam-1",
            fleet=self.fleet,
            root_key=self.root.public,
            device_key=SigningKey().reveal(),
            store=str(store),
            **settings,
        )

    def bundle(self, path, factor, **options):
        return write_scaler_bundle(path, factor, self.fleet, self.deploy, self.chain, **options)


def write_scaler_bundle(path, factor, fleet, key, chain, make=make_version, **options):
    with tempfile.TemporaryDirectory() as folder:
        data = make(Path(folder), factor, **options)
        seal = Seal.of(Blob.of_bytes(data).sha256, fleet, key, chain)
        write_bundle(path, data, seal, Path(folder))
    return path
