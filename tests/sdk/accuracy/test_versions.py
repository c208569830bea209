"""Pairing the outputs of two versions whose interfaces differ."""

import numpy as np
import pytest
from msgspec.structs import replace

from sdk.accuracy.versions import VersionPair
from sdk.bundle.manifest import decode_manifest
from sdk.bundle.reading import Reading
from sdk.interface import Head, Interface, Preparation, Table, TensorSpec
from tests.bundles import make_version

BOXES = Reading("y", "boxes", head=Head(Table("y"), corners=True, classes=0))


@pytest.fixture
def version(tmp_path):
    plain = decode_manifest(make_version(tmp_path, 1))

    def make(reading, shape, side=32, fit="letterbox"):
        outputs = (TensorSpec("y", "float32", shape),)
        preparation = Preparation("x", side, side, "nchw", "rgb", fit, 1, (0,), (1,))
        return replace(
            plain,
            interface=Interface((), outputs, preparation),
            readings=(reading,),
            golden=replace(plain.golden, judged=outputs),
        )

    return make


def box(scale=1, score=0.9):
    return [{"y": np.array([[[*(scale * np.array([8, 8, 16, 16])), score, 0]]])}]


def test_boxes_are_compared_in_the_frame_when_the_input_grows(version):
    old = version(BOXES, (1, 1, 6))
    pair = VersionPair(old, version(BOXES, (1, 1, 6), side=64))
    assert [pair.measure(box(), box(scale))[0].total.change for scale in (2, 1)] == [0, 1]
    assert not VersionPair(old, version(BOXES, (1, 1, 6), fit="crop")).readings


def test_a_blind_version_is_read_by_the_other_ones_layout(version):
    seeing, blind = version(BOXES, (1, 1, 6)), version(Reading("y", "values"), (1, 1, 6))
    assert VersionPair(seeing, blind).measure(box(), box(score=0))[0].total.change == 1
    assert VersionPair(blind, seeing).measure(box(score=0), box())[0].total.change == 1


def test_a_mask_may_gain_classes_but_not_pixels(version):
    mask = Reading("y", "highest", axis=1, positions=2)
    old = version(mask, (1, 3, 32, 32))
    assert VersionPair(old, version(mask, (1, 4, 32, 32))).readings == (mask,)
    assert not VersionPair(old, version(mask, (1, 3, 16, 16))).readings
