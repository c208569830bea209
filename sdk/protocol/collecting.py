"""The queries of `edge collect`. Each needs the right to collect, and its answer is encrypted."""

from __future__ import annotations

from typing import Optional, Tuple

from sdk.protocol.records import COLLECT
from sdk.protocol.requests import Query

# The names in one answer or request, which must get through a slow link in good time.
NAMES_AT_ONCE = 64


class ListCaptures(Query[Tuple[str, ...]], frozen=True):
    """Asks for the file names of the oldest captures whose number is above `after`."""

    action, right, is_sealed = "list captures", COLLECT, True
    model: str
    kind: str
    after: int = -1


class ReadCapture(Query[Optional[bytes]], frozen=True):
    """Asks for part of a capture's file. The answer is None if the file has gone."""

    action, right, is_sealed = "read capture", COLLECT, True
    name: str
    offset: int
    size: int


class DeleteCaptures(Query[bool], frozen=True):
    """Says that the host has these captures safely on its disk."""

    action, right = "delete captures", COLLECT
    names: Tuple[str, ...]
