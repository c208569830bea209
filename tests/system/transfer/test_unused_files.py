"""A device is not sent the file of a variant that it will not race."""

import os

import pytest
from msgspec.structs import replace

from sdk.bundle.blob import Blob
from sdk.bundle.manifest import decode_manifest, encode_manifest
from sdk.runtimes.paired_files import weights_line
from tests.bundles import make_version, scaler
from tests.doubles import jetson
from tests.system.rig import deploy

WEIGHTS = os.urandom(300_000)
DOUBLING = b"""7767517
3 3
Input x 0 1 x
MemoryData padding 0 1 padding 0=75000
BinaryOp y 1 1 x y 0=2 1=1 2=2.0
"""


def make_with_ncnn(folder, onnx_factor, **fields):
    """`y = 2 * x` as onnx-fp32, unless the factor is another, and as a large ncnn-fp32."""
    weights = Blob.of_bytes(WEIGHTS)
    (folder / weights.sha256).write_bytes(WEIGHTS)
    files = {"onnx-fp32": scaler(onnx_factor), "ncnn-fp32": DOUBLING + weights_line(weights.sha256)}
    manifest = decode_manifest(make_version(folder, 2, variants=files, **fields))
    onnx, ncnn = manifest.variants
    return encode_manifest(replace(manifest, variants=(onnx, replace(ncnn, weights=weights))))


def for_jetson(rig, onnx_factor):
    fields = {"target": "jetson", "accelerators": ("tensorrt", "cuda")}
    return rig.bundle(onnx_factor, make=make_with_ncnn, **fields)


def verdicts(outcome, variant):
    return {each.verdict for each in outcome.candidates if each.variant == variant}


def test_a_jetson_fetches_its_cpu_variants_only_once_the_gpu_fails(rig):
    rig.device(target="jetson", env=jetson.environment())
    outcome = deploy(for_jetson(rig, 2), max_threads=1)
    assert any(each.p50_ms for each in outcome.candidates if each.provider == "tensorrt")
    assert verdicts(outcome, "ncnn-fp32") == {"skipped"}
    assert outcome.bytes_received < len(WEIGHTS) / 10

    outcome = deploy(for_jetson(rig, 3))
    assert outcome.selected.variant == "ncnn-fp32"
    assert outcome.accelerator_unused.startswith("tensorrt: signal to noise")
    assert len(WEIGHTS) < outcome.bytes_received < 1.1 * len(WEIGHTS)


@pytest.mark.full
def test_a_jetson_without_a_gpu_races_its_cpu_variants_at_once(rig):
    rig.device(target="jetson", env=jetson.environment(gpu=None))
    outcome = deploy(for_jetson(rig, 2))
    assert verdicts(outcome, "ncnn-fp32") <= {"selected", "slower"}
    assert outcome.accelerator_unused


@pytest.mark.full
def test_a_pi_is_not_sent_the_file_of_a_runtime_that_it_lacks(rig):
    rig.device(target="rpi", env={"EDGE_SKIP_RUNTIMES": "ncnn"})
    outcome = deploy(rig.bundle(2, make=make_with_ncnn, target="rpi"))
    assert (outcome.state, verdicts(outcome, "ncnn-fp32")) == ("active", {"unavailable"})
    assert outcome.bytes_received < len(WEIGHTS) / 10
