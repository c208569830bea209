"""Generated inputs are a stored format: a device must get the very bits that the host had."""

import hashlib

import msgspec
import numpy as np
import pytest

from sdk.accuracy.replay import hash_stream
from sdk.accuracy.replay.generated import (
    ChannelStatistics,
    Distribution,
    Generated,
    InputRecipe,
    Slot,
)
from sdk.accuracy.replay.golden import input_shapes, read_inputs
from sdk.errors import BundleError

COLOURS = (ChannelStatistics(0.5, 0.25, 0, 1, False), ChannelStatistics(-3, 2, -8, 0.5, False))
BINARY = (ChannelStatistics(0.5, 0.5, 0, 1, True),)
INPUTS = {
    "picture": Distribution("float32", "noise", COLOURS, 1, (0.1, 0.2, 0.3), 0.4, 0.75),
    "ids": Distribution("int64", channels=(ChannelStatistics(500, 300, 1, 1024, True),)),
    "mask": Distribution("bool", "ones_first", BINARY),
    "left": Distribution("int32", "ones_last", BINARY),
    "places": Distribution("int64", "ramp", BINARY),
    "rate": Distribution("int64", channels=BINARY),
    "threshold": Distribution("float16", channels=COLOURS[:1]),
    "text": Distribution("str", "words"),
}


def layout(length):
    rows = {name: Slot((2, length)) for name in ("mask", "left", "places", "text")}
    return {
        "picture": Slot((1, 2, 7, length)),
        "ids": Slot((2, length), most=900),
        "rate": Slot((), values=(16000,)),
        "threshold": Slot(()),
        **rows,
    }


RECIPE = InputRecipe(inputs=INPUTS, layouts=(layout(5), layout(12), layout(0)), seeds=(0, 1, 2, 40))


def test_the_stream_is_shake128():
    # FIPS 202's output for the empty message begins 7f 9c 2b a4 e8 8f 82 7d.
    assert hash_stream.integers("", 1, 2**63).tolist() == [0x7D828FE8A42B9C7F]
    expected = np.array([0x9C7F + 0xA42B - 65535, 0x8FE8 + 0x7D82 - 65535]) * 6**0.5 / 65536
    assert hash_stream.noise("", (2,)) == pytest.approx(expected, rel=1e-6)
    noise = hash_stream.noise("key", (100_000,))
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.01)


def test_a_recipe_gives_the_same_bits_everywhere(tmp_path):
    (tmp_path / "recipe").write_bytes(msgspec.json.encode(RECIPE))
    inputs = read_inputs(tmp_path / "recipe")
    text = repr([[(n, x.dtype.name, x.tolist()) for n, x in feeds.items()] for feeds in inputs])
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "53b9b569609a564c"
    assert input_shapes(inputs) == input_shapes(list(inputs))


def test_each_kind_keeps_its_structure():
    feeds = Generated(RECIPE)[1]
    assert all(values.flags.c_contiguous and values.flags.writeable for values in feeds.values())
    assert feeds["picture"][0, 0].min() >= 0 and feeds["picture"][0, 1].max() <= 0.5
    assert 1 <= feeds["ids"].min() < feeds["ids"].max() <= 900
    for mask in (feeds["mask"].astype(int), feeds["left"][:, ::-1]):
        assert mask[:, 0].all() and not mask.all() and (np.diff(mask) <= 0).all()
    assert feeds["places"].tolist() == [list(range(12))] * 2
    assert feeds["rate"] == 16000


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (b'"format":1', b'"format":2', "Upgrade edgeship"),
        (b"[1,2,7,5]", b"[1,2,70000,50000]", "limit of 512 MiB"),
        (b"[0,1,2,40]", str(list(range(65))).encode(), "1 to 64 golden samples"),
        (b'"float16"', b'"object"', "no known type"),
        (b'"rate":{"shape"', b'"other":{"shape"', "other inputs"),
    ],
)
def test_a_bad_recipe_is_refused(tmp_path, old, new, said):
    (tmp_path / "recipe").write_bytes(msgspec.json.encode(RECIPE).replace(old, new))
    with pytest.raises(BundleError, match=said):
        read_inputs(tmp_path / "recipe")
