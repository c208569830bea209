"""The race replays generated inputs on a real runtime, for as long as it can afford."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from agent.errors import PostponedError
from agent.job import Job
from agent.race import worker
from agent.race.racer import Racer
from agent.state.store_writer import StoreWriter
from sdk.accuracy.replay.generated import (
    ChannelStatistics,
    Distribution,
    Generated,
    InputRecipe,
    Slot,
)
from sdk.accuracy.replay.verdict import Answers, Outline, OutputPart
from sdk.bench.candidates import CandidateSpec
from sdk.bundle.blob import Blob
from sdk.bundle.golden import Replay
from sdk.bundle.manifest import decode_manifest
from sdk.runtimes.backends import find_backend
from tests.bundles import make_version, scaler
from tests.doubles import jetson

RECIPE = InputRecipe(
    inputs={"x": Distribution("float32", channels=(ChannelStatistics(0, 1, -3, 3, False),))},
    layouts=({"x": Slot((1, 4))}, {"x": Slot((9, 4))}),
    seeds=tuple(range(32)),
)
# The host is said to have measured 30 dB on each int8 variant, which is an error of 3.2%.
FILES = {
    "onnx-fp32": scaler(2.001),
    "onnx-int8": scaler(2 * 1.04),
    "onnx-int8-dynamic": scaler(2 * 1.06),
}
FULL_DISK = """
import errno, os
def fsync(descriptor):
    raise OSError(errno.ENOSPC, "No space left on device")
os.fsync = fsync
"""


@pytest.fixture
def store(tmp_path):
    store = StoreWriter(tmp_path)
    store.create()
    return store


@pytest.fixture
def manifest(store):
    """Of `y = 2 * x`."""

    def keep(write):
        write(store.blobs.folder / "new")
        blob = Blob.of_file(store.blobs.folder / "new")
        (store.blobs.folder / "new").rename(store.blobs.path(blob))
        return blob

    part, expected = OutputPart("y", "'y'", 16, 4), [2 * each["x"] for each in Generated(RECIPE)]
    shapes = {"y": tuple(each.shape for each in expected)}
    values = [part.pick(number, each) for number, each in enumerate(expected)]
    answers = Answers(Outline(parts=(part,), shapes=shapes, finite=("y",)), [values])
    recipe = keep(lambda path: path.write_bytes(msgspec.json.encode(RECIPE)))
    whole = decode_manifest(make_version(store.blobs.folder, 2, variants=FILES))
    variants = tuple(
        replace(each, golden_snr_db=db, replay_snr_db=(db,), replay_chance_db=(0,))
        for each, db in zip(whole.variants, (150, 30, 30))
    )
    golden = replace(whole.golden, replay=Replay(recipe, keep(answers.write)))
    return replace(whole, variants=variants, golden=golden)


def race(store, manifest, job=None):
    specs = [
        CandidateSpec(each, find_backend("onnxruntime", "cpu"), 1) for each in manifest.variants
    ]
    results = Racer(job or Job(), store, manifest, 60).race(specs)
    return {each.variant for each in results.candidates if not each.reason}, results


def test_candidates_are_held_to_the_hosts_error(store, manifest):
    passed, results = race(store, manifest)
    assert passed == {"onnx-int8"}
    assert results.example_shapes == {"x": ((1, 4), (9, 4))}
    assert "the host measured 30.0 dB" in results.candidates[-1].reason


def test_a_version_from_before_an_upgrade_is_raced_on_the_files_that_it_has(store, manifest):
    store.blobs.path(manifest.golden.replay.answers).unlink()
    assert race(store, replace(manifest, variants=manifest.variants[:1]))[0] == {"onnx-fp32"}


@pytest.mark.parametrize(("seconds", "rows"), [(-1, [1, 9]), (600, [1, 9] * 16)])
def test_a_slow_candidate_still_answers_the_smallest_and_largest(store, manifest, seconds, rows):
    seen = []

    class Doubler:
        def run(self, feeds):
            seen.append(len(feeds["x"]))
            return {"y": np.float32(2) * feeds["x"]}

    files = map(store.blobs.path, manifest.golden.replayed_blobs)
    exam = worker._Replay(manifest.variants[0], manifest.golden, *files, seconds)
    assert (exam.judge(Doubler()), seen) == ((150, None), rows)


@pytest.mark.parametrize(("kills", "passed"), [(1, {"onnx-int8"}), (2, set())])
def test_a_candidate_loses_only_if_it_is_killed_twice(store, manifest, kills, passed):
    class Unlucky(Job):
        left = kills

        def call(self, child, function, *arguments, timeout):
            if function.endswith(":check") and self.left:
                self.left -= 1
                child.kill()
            return super().call(child, function, *arguments, timeout=timeout)

    assert race(store, replace(manifest, variants=manifest.variants[1:2]), Unlucky())[0] == passed


def test_an_engine_that_finds_the_disk_full_postpones_the_race(store, manifest, monkeypatch):
    (store.root / "sitecustomize.py").write_text(FULL_DISK)
    monkeypatch.setenv("PYTHONPATH", str(store.root))
    for name, value in jetson.environment().items():
        monkeypatch.setenv(name, value)
    spec = CandidateSpec(manifest.variants[0], find_backend("tensorrt", "tensorrt"), 1)
    with pytest.raises(PostponedError, match="disk is too full"):
        Racer(Job(), store, manifest, 60).race([spec])
