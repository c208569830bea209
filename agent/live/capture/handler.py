"""Answers the queries of `edge collect`. `Requests` has checked the asker's right."""

from __future__ import annotations

from typing import Any, Callable

from agent.live.capture.capturer import Capturer
from sdk.captures.record import Held
from sdk.errors import InputError
from sdk.limits import PIECE_BYTES
from sdk.protocol.collecting import NAMES_AT_ONCE, DeleteCaptures, ListCaptures, ReadCapture
from sdk.protocol.requests import Query


def collection_handlers(capturer: Capturer) -> dict[type[Query[Any]], Callable[[Any], object]]:
    folder = capturer.folder

    def list_captures(query: ListCaptures) -> list[str]:
        later = (each for each in folder.held() if each.number > query.after)
        wanted = (each for each in later if each.is_of(query.model) and each.kind == query.kind)
        return [each.file_name for each in wanted][:NAMES_AT_ONCE]

    def read(query: ReadCapture) -> bytes | None:
        if query.offset < 0 or not 0 < query.size <= PIECE_BYTES or query.offset >= 2**32:
            raise InputError("That part of a capture is out of range.")
        try:
            return folder.read(_named(query.name), query.offset, query.size)
        except FileNotFoundError:
            return None

    def delete(query: DeleteCaptures) -> bool:
        folder.delete([_named(name) for name in query.names])
        capturer.fault = None  # There may be room again.
        return True

    return {ListCaptures: list_captures, ReadCapture: read, DeleteCaptures: delete}


def _named(file_name: str) -> Held:
    if (capture := Held.parse(file_name)) is None:
        raise InputError(f"{file_name[:80]!r} names no capture.")
    return capture
