"""Packs a file for the link: compressed, or as a lossless delta against a file the device has.

Format 1. Numbers are little-endian, and a *frame* is a u32 length, then one zstd frame that states
its content size.

1. Header: "EDGZ", u8 format, u64 file size, u64 base size (0 without a base), u32 span count.
2. With spans, a frame of them in file order: u64 bytes since the last span's end, i64 base offset
   minus offset, u64 length, u8 width of one number.
3. The bytes outside the spans, joined, in frames of 4 MiB. A frame's raw dictionary is the same
   stretch of the base's bytes outside the spans, and 2 MiB either side.
4. For widths 1, 2, 4 and 8, the spans of that width, joined, in blocks of 262,144 numbers. A block
   is a u8 mode (0: as in the base; 1: differences; 2: the numbers themselves) and, unless that is
   0, one plane for each byte of a number, lowest first.
5. A plane is a u8 count of 1, 2 or 4, and that many frames. Its bytes, padded with zeros, are taken
   in groups of that count. Frame k has one byte for each group: the k-th 8/count bits of each of
   the group's bytes, lowest first. That lets zstd spend less than one bit on a weight.

A difference is new minus base as wrapping integers, zigzag-coded. That goes for floats too: near
values have near bit patterns, and subtracting those leaves fewer bits than XOR does.
"""

from __future__ import annotations

import io
import struct
from bisect import bisect_right
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, Iterable, Iterator, NamedTuple, Sequence

import zstandard

from sdk.errors import BundleError, InputError
from sdk.limits import KIB, MAX_DELTA_SPANS, MIB
from sdk.transfer.codec_frames import malformed, pack_frame, read_exactly, read_frame

FORMAT = 1

_MAGIC = b"EDGZ"
_HEADER = struct.Struct("<4sBQQI")
_SPAN = struct.Struct("<QqQB")
_WIDTHS = (1, 2, 4, 8)
_FRAME_BYTES = 4 * MIB
_MARGIN_BYTES = 2 * MIB
_BLOCK_NUMBERS = 256 * KIB


class Span(NamedTuple):
    """`length` bytes of `width`-byte numbers, and where their earlier values lie in the base."""

    offset: int
    base_offset: int
    length: int
    width: int


def encode(file: Path, out: Path, base: Path | None = None, spans: Sequence[Span] = ()) -> None:
    """Write `file` to `out`: compressed, or with `base` as a delta. A failure removes `out`.

    Spans decide only the size of the result: any that lie apart and inside both files will do.
    """
    spans = sorted(spans)
    size, base_size = file.stat().st_size, base.stat().st_size if base else 0
    if not _fit(spans, size, base_size):
        raise InputError(
            f"The spans do not fit {file} and its base. Give up to {MAX_DELTA_SPANS} that lie "
            "apart and inside both files, each a whole count of 1, 2, 4 or 8-byte numbers."
        )
    with _opened(file, base, out) as (new, old, packed):
        packed.write(_HEADER.pack(_MAGIC, FORMAT, size, base_size, len(spans)))
        if spans:
            packed.write(pack_frame(_pack_spans(spans), zstandard.ZstdCompressor(level=19)))

        rest, base_rest = _outside(spans, new, size, old, base_size)
        for start, length in rest.pieces(_FRAME_BYTES):
            compressor = _rest_compressor(_dictionary(base_rest, start), rest.size)
            packed.write(pack_frame(rest.read(start, length), compressor))

        for width, numbers, base_numbers in _inside(spans, new, old):
            from sdk.transfer.codec_blocks import pack_block

            for piece in numbers.pieces(_BLOCK_NUMBERS * width):
                packed.write(pack_block(numbers.read(*piece), base_numbers.read(*piece), width))


def decode(encoded: Path, out: Path, size: int, base: Path | None = None) -> None:
    """Write to `out` the `size` bytes that `encoded` stands for. A failure removes `out`.

    Malformed input raises `BundleError`. Damage can also be well-formed, and so can the wrong
    base of the right size: check the hash of the result.
    """
    with _opened(encoded, base, out) as (packed, old, new):
        spans, base_size = _read_head(packed, size, base)

        rest, base_rest = _outside(spans, new, size, old, base_size)
        for start, length in rest.pieces(_FRAME_BYTES):
            rest.write(start, read_frame(packed, length, _dictionary(base_rest, start)))

        for width, numbers, base_numbers in _inside(spans, new, old):
            from sdk.transfer.codec_blocks import read_block

            for start, length in numbers.pieces(_BLOCK_NUMBERS * width):
                numbers.write(start, read_block(packed, base_numbers.read(start, length), width))

        if packed.read(1):
            raise malformed("it goes on past its end")


class _Joined:
    """Ranges of a file, each a start and a length, read and written as if they were one."""

    def __init__(self, file: BinaryIO, ranges: Iterable[tuple[int, int]]) -> None:
        self._file = file
        self._ranges = list(ranges)
        self._ends = list(accumulate(length for _, length in self._ranges))
        self.size = self._ends[-1] if self._ends else 0

    def pieces(self, length: int) -> Iterator[tuple[int, int]]:
        return ((start, min(length, self.size - start)) for start in range(0, self.size, length))

    def read(self, start: int, length: int) -> bytes:
        return b"".join(self._file.read(count) for count in self._seek(start, length))

    def write(self, start: int, data: bytes) -> None:
        remaining = memoryview(data)
        for count in self._seek(start, len(data)):
            self._file.write(remaining[:count])
            remaining = remaining[count:]

    def _seek(self, start: int, length: int) -> Iterator[int]:
        """Seek to each part of a stretch in turn, and yield its length."""
        stop = min(start + length, self.size)
        while start < stop:
            index = bisect_right(self._ends, start)
            self._file.seek(sum(self._ranges[index]) - (self._ends[index] - start))
            end = min(stop, self._ends[index])
            yield end - start
            start = end


@contextmanager
def _opened(
    source: Path, base: Path | None, out: Path
) -> Iterator[tuple[BinaryIO, BinaryIO, BinaryIO]]:
    if out.exists() and any(out.samefile(path) for path in (source, base) if path):
        raise InputError(f"{out} is also an input, and would be lost. Write to another file.")
    try:
        with ExitStack() as stack:
            yield (
                stack.enter_context(source.open("rb")),
                stack.enter_context(base.open("rb")) if base else io.BytesIO(),
                stack.enter_context(out.open("wb")),
            )
    except BaseException:
        out.unlink(missing_ok=True)
        raise


def _fit(spans: Sequence[Span], size: int, base_size: int) -> bool:
    return len(spans) <= MAX_DELTA_SPANS and all(
        span.width in _WIDTHS
        and span.length > 0
        and span.length % span.width == 0
        and end <= span.offset <= size - span.length
        and 0 <= span.base_offset <= base_size - span.length
        for end, span in _with_previous_end(spans)
    )


def _with_previous_end(spans: Sequence[Span]) -> Iterator[tuple[int, Span]]:
    return zip([0, *(span.offset + span.length for span in spans)], spans)


def _outside(
    spans: Sequence[Span], new: BinaryIO, size: int, old: BinaryIO, base_size: int
) -> tuple[_Joined, _Joined]:
    return (
        _Joined(new, _gaps([(span.offset, span.length) for span in spans], size)),
        _Joined(old, _gaps([(span.base_offset, span.length) for span in spans], base_size)),
    )


def _gaps(ranges: list[tuple[int, int]], size: int) -> Iterator[tuple[int, int]]:
    end = 0
    for start, length in [*sorted(ranges), (size, 0)]:
        if start > end:
            yield end, start - end
        end = max(end, start + length)


def _inside(
    spans: Sequence[Span], new: BinaryIO, old: BinaryIO
) -> Iterator[tuple[int, _Joined, _Joined]]:
    for width in sorted({span.width for span in spans}):
        alike = [span for span in spans if span.width == width]
        yield (
            width,
            _Joined(new, [(span.offset, span.length) for span in alike]),
            _Joined(old, [(span.base_offset, span.length) for span in alike]),
        )


def _dictionary(base_rest: _Joined, start: int) -> zstandard.ZstdCompressionDict | None:
    first = max(0, start - _MARGIN_BYTES)
    data = base_rest.read(first, start + _FRAME_BYTES + _MARGIN_BYTES - first)
    return zstandard.ZstdCompressionDict(data, zstandard.DICT_TYPE_RAWCONTENT) if data else None


def _rest_compressor(
    dictionary: zstandard.ZstdCompressionDict | None, size: int
) -> zstandard.ZstdCompressor:
    if dictionary is None:
        return zstandard.ZstdCompressor(level=1)
    # A graph is worth the slowest level. Bulk needs a fast one, with tables that reach the base.
    tuning = zstandard.ZstdCompressionParameters.from_level(
        19 if size <= MIB else 3, window_log=24, hash_log=22, chain_log=22
    )
    return zstandard.ZstdCompressor(dict_data=dictionary, compression_params=tuning)


def _pack_spans(spans: Sequence[Span]) -> bytes:
    return b"".join(
        _SPAN.pack(span.offset - end, span.base_offset - span.offset, span.length, span.width)
        for end, span in _with_previous_end(spans)
    )


def _read_head(packed: BinaryIO, size: int, base: Path | None) -> tuple[list[Span], int]:
    magic, number, stated_size, base_size, count = _HEADER.unpack(
        read_exactly(packed, _HEADER.size)
    )
    if magic != _MAGIC or number == 0:
        raise malformed("it has no header")
    if number > FORMAT:
        raise BundleError(
            f"The encoded file has format {number}, and this edgeship reads up to {FORMAT}. "
            "Upgrade edgeship."
        )
    if stated_size != size:
        raise malformed(f"it holds {stated_size} bytes, not {size}")
    if base_size and (base is None or base.stat().st_size != base_size):
        raise BundleError(f"The delta needs another base, of {base_size} bytes. Fetch the file.")
    if count > MAX_DELTA_SPANS:
        raise malformed(f"it has {count} spans, over the limit of {MAX_DELTA_SPANS}")

    spans, end = [], 0
    table = read_frame(packed, count * _SPAN.size) if count else b""
    for gap, shift, length, width in _SPAN.iter_unpack(table):
        spans.append(Span(end + gap, end + gap + shift, length, width))
        end += gap + length
    if not _fit(spans, size, base_size):
        raise malformed("its spans do not fit the files")
    return spans, base_size
