"""Files that hold a user's samples are for their owner alone."""

import os

import pytest

from sdk.bundle.archive import open_bundle
from sdk.bundle.blob import Blob
from sdk.bundle.golden import Golden, Replay
from tests.system.rig import deploy


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def is_private(path):
    return not path.stat().st_mode & 0o077


def test_only_generated_golden_inputs_are_no_secret():
    inputs, outputs, recipe, answers = (Blob.of_bytes(bytes([each])) for each in range(4))
    assert Golden(inputs, outputs, (), Replay(recipe, answers)).private_blobs == ()
    samples = Golden(inputs, outputs, (), Replay(inputs, answers))
    assert samples.private_blobs == (inputs, outputs, answers)


def test_samples_are_private_in_a_bundle_and_on_a_device_and_the_model_is_not(rig, agent, tmp_path):
    path = rig.bundle(2)
    assert is_private(path)
    assert deploy(path).state == "active"
    with open_bundle(path) as bundle:
        for blob in bundle.manifest.blobs:
            copies = (agent.store.blobs.path(blob), bundle.extract(blob, tmp_path))
            assert {is_private(each) for each in copies} == {blob in bundle.manifest.golden.blobs}
