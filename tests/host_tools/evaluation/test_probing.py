"""The search for a range, on functions whose faults lie at known places."""

import numpy as np
import pytest

from host_tools.evaluation.probing.extents import survey
from host_tools.evaluation.probing.probes import ProbeSamples
from host_tools.evaluation.probing.search import VariantTraits, find_range
from sdk.accuracy.check import Criteria
from sdk.bundle.tensor_file import TensorFile
from sdk.guard.checked_range import RangeCheck
from sdk.interface import TensorSpec

# Bright marks on black.
PICTURES = np.float32(np.random.default_rng(0).uniform(-1, 1.2, (32, 1, 1, 12, 12)).clip(0, 1))


def original(feeds):
    return {"y": feeds["x"].reshape(1, -1) - feeds["x"].mean()}


@pytest.fixture
def search(tmp_path):
    def search(is_wrong):
        feeds = TensorFile.write(tmp_path / "samples", ({"x": each} for each in PICTURES))
        usual = TensorFile.write(tmp_path / "usual", map(original, feeds))
        extents = survey([TensorSpec("x", "float32", (1, 1, 12, 12))], feeds)

        def variant(feeds):
            return {"y": original(feeds)["y"] * np.float32(-1 if is_wrong(feeds["x"]) else 1)}

        samples = ProbeSamples(feeds, usual, extents, Criteria())
        return find_range(
            original, variant, samples=samples, traits=VariantTraits(0), folder=tmp_path
        )

    return search


def test_haze_that_a_variant_gets_wrong_is_outside_its_range(search):
    outside = RangeCheck(search(lambda x: x.min() > 0.1).ranges).outside
    assert "haze" in outside({"x": (PICTURES[0] + 0.11).clip(0, 1)})
    assert not outside({"x": (PICTURES[0] + 0.05).clip(0, 1)})


def test_the_range_ends_at_a_fault_even_if_fainter_inputs_pass_again(search):
    outside = RangeCheck(search(lambda x: 0.03 < np.ptp(x) < 0.15).ranges).outside
    assert "fainter" in outside({"x": PICTURES[0] * 0.14})
    assert not outside({"x": PICTURES[0] * 0.3})


def test_a_fault_that_no_bound_excludes_leaves_no_range(search):
    found = search(lambda x: (x == 1).mean() > 0.25)
    assert not found.ranges and "on stronger copies" in found.fault
