"""Reads the tables of a TFLite file, since tflite-runtime comes without the schema."""

from __future__ import annotations

import mmap
import struct
from typing import Any


class Table:
    """The flatbuffer table that the offset at `pointer` leads to."""

    def __init__(self, data: mmap.mmap | bytes, pointer: int) -> None:
        self._data = data
        self.start = pointer + self._read("I", pointer)

    def number(self, field: int, kind: str) -> int:
        place = self._place(field)
        return self._read(kind, place) if place else 0

    def target(self, field: int) -> int:
        """Where the field's table, vector or string begins, or 0 if the field is left out."""
        place = self._place(field)
        return place + self._read("I", place) if place else 0

    def table(self, field: int) -> Table | None:
        place = self._place(field)
        return Table(self._data, place) if place else None

    def vector(self, field: int) -> tuple[int, int]:
        """Return where a vector's items begin, and their count. Both are 0 if it is left out."""
        place = self.target(field)
        return (place + 4, self._read("I", place)) if place else (0, 0)

    def tables(self, field: int) -> list[Table]:
        start, count = self.vector(field)
        return [Table(self._data, start + 4 * item) for item in range(count)]

    def numbers(self, field: int, kind: str) -> tuple[Any, ...]:
        start, count = self.vector(field)
        return struct.unpack_from(f"<{count}{kind}", self._data, start)

    def text(self, field: int) -> bytes:
        start, length = self.vector(field)
        return self._data[start : start + length]

    def _place(self, field: int) -> int:
        """Return the position of a field, or 0 if it is left out."""
        layout, entry = self.start - self._read("i", self.start), 4 + 2 * field
        offset = self._read("H", layout + entry) if entry < self._read("H", layout) else 0
        return self.start + offset if offset else 0

    def _read(self, kind: str, place: int) -> int:
        return int(struct.unpack_from(f"<{kind}", self._data, place)[0])
