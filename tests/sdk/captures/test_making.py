import numpy as np
import pytest
import zstandard
from msgspec.structs import replace

from sdk.captures.capture import Capture
from sdk.captures.making import make_capture
from sdk.captures.record import KEPT, About
from sdk.errors import TrustError
from sdk.interface import FreeSides, Head, Interface, Preparation, Scores, Table
from sdk.limits import MAX_CAPTURE_BYTES
from sdk.processing.images import prepare_image

ABOUT = About(model="m", version="0" * 64, kind=KEPT, reason="why", time=1.0)
FRAME = np.random.RandomState(0).randint(0, 256, (90, 130, 3), np.uint8)
PLAIN = Preparation("x", 28, 28, "nchw", "rgb", "stretch", 1 / 255, (0.5, 0.4, 0.3), (0.2,))


def captured(preparation, feeds, outputs=None, frame=None, **layout):
    interface = Interface((), (), preparation, **layout)
    return Capture.decode(make_capture(ABOUT, interface, feeds, outputs or {}, frame).encode())


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"fit": "letterbox", "antialias": False, "channels": "bgr", "layout": "nhwc"},
        {"fit": "crop", "crop_share": 0.875},
        {"channels": "grey", "mean": (0.0,)},
        {"height": 64, "width": 64, "free": FreeSides(True, True, 8, 8)},
    ],
)
def test_a_tensor_becomes_a_picture_that_prepares_to_it_again(changes):
    preparation = replace(PLAIN, **changes)
    tensor = prepare_image(FRAME, preparation)
    capture = captured(preparation, {"x": tensor})
    assert not capture.inputs
    half_a_level = 0.51 / 255 / 0.2
    assert np.abs(prepare_image(capture.picture, preparation) - tensor).max() <= half_a_level


def test_a_tensor_that_no_picture_gives_stays_a_tensor():
    beyond_white = prepare_image(FRAME, PLAIN) * 3
    assert np.array_equal(captured(PLAIN, {"x": beyond_white}).inputs["x"], beyond_white)
    batch = np.repeat(prepare_image(FRAME, PLAIN), 2, axis=0)
    assert np.array_equal(captured(PLAIN, {"x": batch}).inputs["x"], batch)


def test_answers_become_suggestions_in_the_pictures_own_pixels():
    feeds, scores = {"x": prepare_image(FRAME, PLAIN)}, Scores("y", "none")
    answer = {"y": np.array([[0.25, 0.75]], np.float32)}
    capture = captured(PLAIN, feeds, answer, scores=scores, class_names=("cat", "dog"))
    assert [(it.name, it.score) for it in capture.about.suggestions] == [
        ("dog", 0.75),
        ("cat", 0.25),
    ]
    boxes = {"y": np.array([[[0, 0, 14, 14, 0.5, 2]]], np.float32)}
    capture = captured(PLAIN, feeds, boxes, FRAME, head=Head(Table("y"), corners=True, classes=0))
    [found] = capture.about.suggestions
    assert (found.class_id, found.box) == (2, pytest.approx((0, 0, 65, 45)))
    assert np.array_equal(capture.picture, FRAME) and not capture.outputs


def test_a_damaged_oversized_or_newer_capture_is_refused():
    data = Capture(ABOUT, FRAME, {}, {}).encode()
    line = data.partition(b"\n")[0]
    swollen = b"edgeship tensors 1\n" + bytes(MAX_CAPTURE_BYTES)
    for bad in (
        b"",
        data[:-100],
        line + b"\n" + zstandard.ZstdCompressor(1).compress(swollen),
        data.replace(b'"format":1', b'"format":2'),
        data.replace(b'"model":"m"', b'"model":"m/.."'),
        data.replace(b'"time":1.0', b'"time":1e300'),
        Capture(ABOUT, FRAME[..., :2], {}, {}).encode(),
        Capture(ABOUT, None, {}, {}).encode(),
    ):
        with pytest.raises(TrustError):
            Capture.decode(bad)
