"""The order of a race, on lanes that stand in for a GPU with room for a few engines."""

import pytest
from msgspec.structs import replace

from agent.errors import PostponedError
from agent.job import Job
from agent.race import racer
from sdk.bench.candidates import CandidateSpec
from sdk.bundle.manifest import decode_manifest
from sdk.errors import BusyError
from sdk.runtimes.backends import find_backend
from sdk.store.reader import Store
from tests.bundles import make_version, scaler

MILLISECONDS = {"onnx-fp32": 10.0, "onnx-fp16": 8.0}


class SmallGpu(set):
    def __init__(self, room):
        self.room, self.example_shapes, self.timed_on = room, {}, None

    def call(self, spec, function, *arguments):
        self.add(spec)
        if len(self) > self.room:
            raise BusyError("the GPU is out of memory")
        took = MILLISECONDS[spec.variant.name]
        return (120.0, None, 1.0) if function == "check" else (took, took, took, 0.0)

    unload = set.discard
    close = set.clear


def race(folder, monkeypatch, room):
    variants = {name: scaler(2, padding=name.encode()) for name in MILLISECONDS}
    manifest = decode_manifest(make_version(folder, 2, variants=variants))
    monkeypatch.setattr(racer, "RaceWorkers", lambda *arguments: SmallGpu(room))
    monkeypatch.setattr(racer, "available_memory", lambda: float("inf"))
    backend = find_backend("tensorrt", "tensorrt")
    specs = [CandidateSpec(variant, backend, 1) for variant in manifest.variants]
    return racer.Racer(Job(), Store(folder), manifest, 60).race(specs).candidates


def test_finalists_that_fill_the_gpu_make_way_for_the_next(tmp_path, monkeypatch):
    assert [(each.variant, each.verdict) for each in race(tmp_path, monkeypatch, room=1)] == [
        ("onnx-fp16", "selected"),
        ("onnx-fp32", "slower"),
    ]


def test_a_gpu_that_others_fill_postpones_the_race(tmp_path, monkeypatch):
    with pytest.raises(PostponedError, match="out of memory"):
        race(tmp_path, monkeypatch, room=0)


@pytest.mark.parametrize(("on_host", "verdict"), [(50, "unavailable"), (150, "selected")])
def test_a_replay_that_is_too_exact_for_fp16_is_refused(tmp_path, monkeypatch, on_host, verdict):
    manifest = decode_manifest(make_version(tmp_path, 2, variants={"tflite-fp16": scaler(2)}))
    monkeypatch.setitem(MILLISECONDS, "tflite-fp16", 1.0)
    monkeypatch.setattr(racer, "RaceWorkers", lambda *arguments: SmallGpu(1))
    variant = replace(manifest.variants[0], golden_snr_db=on_host)
    spec = CandidateSpec(variant, find_backend("litert", "cpu"), 1)
    [candidate] = racer.Racer(Job(), Store(tmp_path), manifest, 60).race([spec]).candidates
    assert candidate.verdict == verdict
    assert verdict == "selected" or "computes this model in fp32" in candidate.reason
