"""Adds or removes the metadata entry that makes XNNPACK compute a float model in fp16.

The interpreter has no switch for that. The entry is changed in memory, so one stored file serves
both precisions.
"""

from __future__ import annotations

import mmap
import struct
from pathlib import Path

from sdk.runtimes.litert.flatbuffer import Table

_NAME, _VALUE = b"reduced_precision_support", b"fp16accfp16"
# The numbers of fields in TFLite's schema. All of a model's fields but the first are offsets.
_VERSION, _BUFFERS, _METADATA, _MODEL_FIELDS = 0, 4, 6, 8
_METADATA_NAME = 0
# Weights must stay as aligned as they were.
_ALIGNMENT = 64


def has_hint(path: Path) -> bool:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return bool(_find_hint(data))
    except (OSError, ValueError, struct.error):  # The interpreter says better what is wrong.
        return False


def _find_hint(model: mmap.mmap | bytes) -> int:
    """Where the entry's name begins, or 0 if the model has no such entry."""
    entries = Table(model, 0).tables(_METADATA)
    named = (each for each in entries if each.text(_METADATA_NAME) == _NAME)
    return next((each.target(_METADATA_NAME) + 4 for each in named), 0)


def without_hint(model: bytes) -> bytes:
    """The entry stays, under a name that means nothing."""
    place = _find_hint(model)
    return b"%s_%s" % (model[:place], model[place + 1 :]) if place else model


def with_hint(model: bytes) -> bytes:
    """Offsets only point forwards, so a new root goes in front and points into the old file."""
    root, front = Table(model := without_hint(model), 0), _Front()
    buffers, entries = root.tables(_BUFFERS), root.tables(_METADATA)
    fields = {field: root.target(field) for field in range(1, _MODEL_FIELDS)}
    value = front.table(front.string(_VALUE))
    entry = front.table(front.string(_NAME), _Number(len(buffers)))
    fields[_BUFFERS] = front.vector(*(each.start for each in buffers), value)
    fields[_METADATA] = front.vector(*(each.start for each in entries), entry)
    start = front.table(_Number(root.number(_VERSION, "I")), *fields.values())
    front.put(bytes(-(len(front.data) + 8) % _ALIGNMENT))
    return b"".join((struct.pack("<I", start + len(front.data) + 8), b"TFL3", front.data, model))


class _Number(int):
    """A field that holds its value, where the others hold an offset."""


class _Front:
    """Grows backwards from the old file. A place counts from that file's start, so is negative."""

    def __init__(self) -> None:
        self.data = b""

    def put(self, data: bytes) -> int:
        self.data = data + bytes(-len(data) % 4) + self.data
        return -len(self.data)

    def string(self, text: bytes) -> int:
        return self.put(struct.pack("<I", len(text)) + text + b"\0")

    def vector(self, *places: int) -> int:
        return self._words(_Number(len(places)), *places)

    def table(self, *fields: int) -> int:
        """A field of 0 is left out. The table's layout comes right before it."""
        count = len(fields)
        slots = (4 + 4 * index if field else 0 for index, field in enumerate(fields))
        layout = struct.pack(f"<{2 + count}H", 4 + 2 * count, 4 + 4 * count, *slots)
        start = self._words(_Number(len(layout) + -len(layout) % 4), *fields)
        self.put(layout)
        return start

    def _words(self, *words: int) -> int:
        start = -len(self.data) - 4 * len(words)
        stored = (
            word if isinstance(word, _Number) else word - (start + 4 * index)
            for index, word in enumerate(words)
        )
        return self.put(struct.pack(f"<{len(words)}I", *stored))
