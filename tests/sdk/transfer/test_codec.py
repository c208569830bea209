import random
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import zstandard

from sdk.errors import BundleError, InputError
from sdk.limits import MIB
from sdk.transfer.codec import Span, decode, encode
from tests.tools import ROOT


@pytest.fixture
def pack(tmp_path):
    """Encode, check that decoding gives the file back, and return the encoded bytes."""

    def pack(new, base=None, spans=()):
        base_path = None if base is None else tmp_path / "base"
        (tmp_path / "new").write_bytes(new)
        (tmp_path / "base").write_bytes(base or b"")
        encode(tmp_path / "new", tmp_path / "packed", base_path, spans)
        decode(tmp_path / "packed", tmp_path / "out", len(new), base_path)
        assert (tmp_path / "out").read_bytes() == new
        return (tmp_path / "packed").read_bytes()

    return pack


@pytest.fixture
def unpack(tmp_path):
    def unpack(packed, size, base=None):
        (tmp_path / "packed").write_bytes(packed)
        (tmp_path / "base").write_bytes(base or b"")
        decode(tmp_path / "packed", tmp_path / "out", size, base and tmp_path / "base")
        return (tmp_path / "out").read_bytes()

    return unpack


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def random_case(seed):
    """Two files and spans of every width: nudged, unchanged, unrelated, and sharing base bytes."""
    rng = random.Random(seed)
    base, new, spans = noise(rng.randrange(2000, 5000), seed), b"", []
    for _ in range(rng.randrange(1, 12)):
        new += base[rng.randrange(len(base)) :][: rng.choice([0, 1, 50])]
        width = rng.choice([1, 2, 4, 8])
        length = width * rng.randrange(1, 200)
        at = rng.randrange(len(base) - length + 1)
        numbers = np.frombuffer(base, f"<i{width}", length // width, at)
        nudged = numbers + np.frombuffer(noise(length, seed + 1), numbers.dtype) % 5 - 2
        spans.append(Span(len(new), at, length, width))
        new += rng.choice([nudged.tobytes(), numbers.tobytes(), noise(length, seed + 2)])
    rng.shuffle(spans)
    return new + noise(rng.choice([0, 7])), base, spans


@pytest.mark.parametrize("seed", range(40))
def test_any_spans_are_lossless_and_repeatable(pack, seed):
    new, base, spans = random_case(seed)
    assert pack(new, base, spans) == pack(new, base, sorted(spans))


@pytest.mark.parametrize("size", [0, 1, 4 * MIB, 4 * MIB + 1])
@pytest.mark.parametrize("base", [None, b"", b"x"])
def test_sizes_at_the_edges(pack, size, base):
    assert len(pack(bytes(size), base)) < 1000


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
def test_differences_wrap_around(pack, dtype):
    limits = np.iinfo(dtype)
    base = np.frombuffer(noise(8000), dtype).copy()
    new = base.copy()
    base[:4], new[:4] = [limits.min, limits.max, 0, -1], [limits.max, limits.min, limits.min, 0]
    assert len(pack(new.tobytes(), base.tobytes(), [Span(0, 0, 8000, base.itemsize)])) < 500


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_nudged_weights_cost_less_with_a_span(pack, dtype):
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 25, 600_000)
    base = weights.astype(dtype).tobytes()
    new = (weights + rng.normal(0, 0.3, weights.size)).astype(dtype).tobytes()
    span = Span(0, 0, len(new), np.dtype(dtype).itemsize)
    assert len(pack(new, base, [span])) < 0.85 * len(pack(new, base))


@pytest.mark.parametrize("size", [100_000, 100_001, 100_003])
def test_weights_that_mostly_stay_cost_under_a_bit_each(pack, size):
    base = np.frombuffer(noise(size), "int8")
    new = base + np.random.default_rng(0).choice([0, 1, -1], size, p=[0.88, 0.06, 0.06])
    delta = pack(new.astype("int8").tobytes(), base.tobytes(), [Span(0, 0, size, 1)])
    assert len(delta) < 0.8 * size / 8


def test_unrelated_weights_cost_no_more_than_without_a_base(pack):
    base, new = np.random.default_rng(0).normal(0, 20, (2, 100_000)).astype("int8")
    delta = pack(new.tobytes(), base.tobytes(), [Span(0, 0, new.size, 1)])
    assert len(delta) < len(pack(new.tobytes())) + 100


@pytest.mark.parametrize("size", [100_000, 9 * MIB])
def test_bytes_outside_spans_are_found_in_the_base_though_moved(pack, size):
    base = noise(size)
    new = noise(1000, seed=1) + base[:5000] + base[9000:]
    assert len(pack(new, base)) < 1000 + size / 200


def test_memory_does_not_grow_with_the_file(tmp_path):
    new, base, packed = tmp_path / "new", tmp_path / "base", tmp_path / "packed"
    peaks = []
    for size in (16 * MIB, 64 * MIB):
        new.write_bytes(b"\1" * size)
        base.write_bytes(bytes(size))
        tracemalloc.start()
        encode(new, packed, base, [Span(0, 0, size // 4, 4)])
        decode(packed, tmp_path / "out", size, base)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 8 * MIB


def test_plain_decoding_loads_no_numpy(pack, tmp_path):
    pack(b"model")
    script = (
        "import sys, pathlib; from sdk.transfer.codec import decode; "
        "at = pathlib.Path(sys.argv[1]); decode(at / 'packed', at / 'out', 5); "
        "sys.exit('numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT).returncode == 0


def frame(data):
    packed = zstandard.compress(data)
    return struct.pack("<I", len(packed)) + packed


def header(size, base_size=0, spans=0, number=1):
    return struct.pack("<4sBQQI", b"EDGZ", number, size, base_size, spans)


def test_format_one_stays_readable(unpack):
    table = frame(struct.pack("<QqQB", 2, -1, 4, 2))
    block = b"\1" + b"\2" + frame(b"\x12") + frame(b"\0") + b"\1" + frame(b"\0\0")
    packed = header(7, 5, 1) + table + frame(b"abc") + block
    assert unpack(packed, 7, b"-\xff\0\0\0") == b"ab\0\1\xff\xffc"


@pytest.mark.parametrize(
    ("packed", "cause"),
    [
        (b"", "ends early"),
        (bytes(100), "no header"),
        (header(4, number=2), "Upgrade edgeship"),
        (header(5) + frame(b"abcde"), "5 bytes, not 4"),
        (header(4) + frame(bytes(MIB)), "wrong size"),
        (header(4) + b"\xff" * 8, "too long"),
        (header(4) + frame(b"abcd") + b"!", "past its end"),
        (header(4, 9) + frame(b"abcd"), "another base"),
        (header(4, 4, 2**31), "spans"),
        (header(4, 4, 1) + frame(struct.pack("<QqQB", 2, -2, 4, 1)), "do not fit"),
        (header(4, 4, 1) + frame(struct.pack("<QqQB", 0, -1, 4, 1)), "do not fit"),
        (header(4, 4, 1) + frame(struct.pack("<QqQB", 0, 0, 4, 1)) + b"\7", "mode 7"),
        (header(4, 4, 1) + frame(struct.pack("<QqQB", 0, 0, 4, 1)) + b"\1\3", "3 frames"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_input_is_refused_and_leaves_no_file(unpack, tmp_path, packed, cause):
    with pytest.raises(BundleError, match=cause):
        unpack(packed, 4, b"base")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("seed", range(5))
def test_damage_is_refused_or_keeps_the_size(pack, unpack, seed):
    new, base, spans = random_case(seed)
    packed, rng = pack(new, base, spans), random.Random(seed)
    for _ in range(60):
        at = rng.randrange(len(packed))
        with pytest.raises(BundleError):
            unpack(packed[:at], len(new), base)
        damaged = packed[:at] + bytes([rng.randrange(256)]) + packed[at + 1 :]
        try:
            result = unpack(damaged, len(new), base)
        except BundleError:
            continue
        assert len(result) == len(new)


@pytest.mark.parametrize(
    "spans",
    [
        [Span(0, 0, 4, 1), Span(3, 0, 4, 1)],
        [Span(6, 0, 4, 1)],
        [Span(0, 6, 4, 1)],
        [Span(-1, 0, 4, 1)],
        [Span(0, 0, 6, 4)],
        [Span(0, 0, 6, 3)],
    ],
)
def test_spans_that_do_not_fit_are_refused(pack, spans):
    with pytest.raises(InputError, match="do not fit"):
        pack(bytes(8), bytes(8), spans)


def test_the_base_is_never_overwritten(pack, tmp_path):
    pack(b"new", b"old")
    with pytest.raises(InputError, match="also an input"):
        decode(tmp_path / "packed", tmp_path / "base", 3, tmp_path / "base")
    assert (tmp_path / "base").read_bytes() == b"old"
